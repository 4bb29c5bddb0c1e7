"""Reading the saved notebooks."""

import json
import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
NBS = ROOT / "nbs"
NOTEBOOKS = sorted(path for path in NBS.rglob("*.ipynb") if ".ipynb_checkpoints" not in path.parts)
LESSONS = [path for path in NOTEBOOKS if path.parent.name == "lessons"]
API = [path for path in NOTEBOOKS if path.is_relative_to(NBS / "api")]


def cells(path):
    return json.loads(path.read_text(encoding="utf-8"))["cells"]


def code_cells(path):
    return ["".join(cell["source"]) for cell in cells(path) if cell["cell_type"] == "code"]


def prose(path):
    return "\n\n".join("".join(cell["source"]) for cell in cells(path) if cell["cell_type"] == "markdown")


def colab_cell(**filled_in):
    """The first lesson's first cell, with the values that a user would type into it."""
    cell = code_cells(LESSONS[0])[0]
    for name, value in filled_in.items():
        cell, count = re.subn(rf"^{name} = \S+", f"{name} = {value!r}".replace("\\", r"\\"), cell, flags=re.M)
        assert count == 1
    return cell
