"""Set up .venv/ if need be, then do one job in it. Needs nothing but Python.

demo     teach a small model to turn requests into JSON, with the lora recipe
lab      open the course in JupyterLab
test     run the tests and every cell of the notebooks, with the lessons shortened. In its place,
           --fast runs the tests alone,
           --slow what CI adds: the slow tests, the first lesson at full size, and some lessons in 16 bits,
           --full every notebook at full size, with the asserts on results, and every family of models,
           --gpu the fast path against the stock one on your card, and the shortened lessons
lint     ruff, mypy, import-linter, and a check that the package and README match the notebooks
export   rebuild the package and README from the notebooks
site     build the website into _docs/, check its links and try it in Chromium; needs Quarto on PATH
unsloth  test Unsloth and the fast path in a second environment, .venv-unsloth/ (6 GB); --full adds all fast tests
oldest   train on Colab's package versions, and on the oldest that settings.ini allows
"""

from __future__ import annotations  # so that an old Python gets as far as being told so

import argparse
import hashlib
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import venv
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent
FIRST_LESSON = "nbs/lessons/00_first_fine_tune.ipynb"
LONG_LESSON = "nbs/lessons/08_long_context.ipynb"
DEVELOPING = "gguf,nbdev,schema,serve,site,test"
EXTRAS = {
    "demo": "",
    "lab": "jupyterlab,serve",
    "test": DEVELOPING,
    "lint": DEVELOPING,
    "export": DEVELOPING,
    "site": DEVELOPING,
    "unsloth": "unsloth",
    "oldest": DEVELOPING,
}


@dataclass(frozen=True)
class Environment:
    """A virtual environment, the file that pins its versions, and what else pip is told."""

    folder: Path
    constraints: str
    pip_arguments: tuple[str, ...] = ()

    @property
    def programs(self) -> Path:
        return self.folder / ("Scripts" if os.name == "nt" else "bin")

    def run(self, program: str, *arguments: str, folder: Path = ROOT, **variables: str) -> int:
        """Run one of its programs, and return the exit status."""
        return subprocess.call(
            [str(self.programs / program), *arguments], cwd=folder, env={**os.environ, **variables}
        )

    def set_up(self, extras: str) -> None:
        """Install the package with `extras`, unless that was done since the requirements last changed."""
        inputs = b"".join(
            (ROOT / name).read_bytes() for name in ("settings.ini", "pyproject.toml", self.constraints)
        )
        stamp = (
            self.folder / f"installed-{hashlib.sha256(inputs + f'{ROOT}{extras}'.encode()).hexdigest()[:12]}"
        )
        if stamp.exists():
            return
        if not any(self.programs.glob("pip*")):
            venv.create(self.folder, with_pip=True, symlinks=os.name != "nt")
        print(
            f"Installing into {self.folder.name}/. The first time, this takes a few minutes.",
            file=sys.stderr,
            flush=True,
        )
        pip = ["python", "-m", "pip", "install", "--quiet", "--constraint", self.constraints]
        if self.run(*pip, "--editable", f".[{extras}]" if extras else ".", *self.pip_arguments):
            sys.exit("The installation failed. pip's reason is above.")
        stamp.touch()


MAIN = Environment(ROOT / ".venv", "constraints.txt")
# Few of this one's modules are ever imported, so they are compiled then.
UNSLOTH = Environment(
    ROOT / ".venv-unsloth",
    "constraints-unsloth.txt",
    ("--no-compile", "pytest", "pytest-xdist", "tensorboard", "ipykernel", "ipywidgets", "nbclient"),
)
run = MAIN.run


def export(root: Path) -> int:
    """Rebuild the package from nothing, since nbdev leaves the modules of renamed notebooks behind."""
    for module in (root / "ft_notebooks").rglob("*.py"):
        module.unlink()
    cells = json.loads((root / "nbs" / "index.ipynb").read_text(encoding="utf-8"))["cells"]
    text = "\n\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")
    text = re.sub(r"\]\((lessons|guides|api)/", r"](nbs/\1/", text)
    (root / "README.md").write_text(f"<!-- Made from nbs/index.ipynb. -->\n\n{text}\n", "utf-8", newline="\n")
    return run("nbdev-export", folder=root)


def generated(root: Path) -> dict[Path, str]:
    paths = [root / "README.md", *(root / "ft_notebooks").rglob("*.py")]
    return {path.relative_to(root): path.read_text(encoding="utf-8") for path in paths}


def check_export() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch)
        for name in ("nbs", "ft_notebooks"):
            shutil.copytree(ROOT / name, copy / name)
        shutil.copy(ROOT / "pyproject.toml", copy)
        if export(copy):
            return 1
        ours, fresh = generated(ROOT), generated(copy)
    stale = sorted(str(path) for path in ours.keys() | fresh.keys() if ours.get(path) != fresh.get(path))
    print(
        f"Out of date: {', '.join(stale)}. Run `python dev.py export`."
        if stale
        else "The export is up to date."
    )
    return len(stale)


def pytest(environment: Environment, *selection: str) -> int:
    # Tiny models gain nothing from a second thread, so the cores go to separate workers.
    workers = ["-n", "auto", "--maxprocesses", "4", "--dist", "loadfile"]
    variables = {"OMP_NUM_THREADS": "1", "UNSLOTH_DISABLE_STATISTICS": "1", "PYTHONDONTWRITEBYTECODE": ""}
    return environment.run("pytest", "-q", *workers, *selection, folder=ROOT, **variables)


def lessons_in_bf16(*paths: str) -> int:
    native = "from ft_notebooks.runtime import detect_runtime; exit(not detect_runtime(device='cpu').bf16_products)"
    if run("python", "-c", native):
        print("The lessons were not run in bf16: this processor would take ten times as long over it.")
        return 0
    return run("nbdev_test", "--bf16", "--path", *paths)


def lessons_like_a_t4(*paths: str) -> int:
    return run("nbdev_test", "--short", "--first", "tests/like_t4.py", "--path", *paths)


def test(tier: str | None) -> list[int]:
    if tier == "gpu":
        return [pytest(MAIN, "-m", "gpu"), run("nbdev_test", "--short", "--path", "nbs/lessons")]
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the others check what a CPU gives
    if tier == "full":
        return [
            run("nbdev_test"),
            run("nbdev_test", "--twice", "--path", "nbs/lessons"),
            lessons_in_bf16("nbs/lessons"),
            lessons_like_a_t4("nbs/lessons"),
            pytest(MAIN, "-m", "sweep"),
        ]
    if tier == "slow":
        return [
            pytest(MAIN, "-m", "slow"),
            run("nbdev_test", "--path", FIRST_LESSON),
            lessons_in_bf16(FIRST_LESSON, "nbs/lessons/06_your_own_data.ipynb"),
            lessons_like_a_t4(FIRST_LESSON, "nbs/lessons/05_memory_and_speed.ipynb"),
        ]
    return [
        pytest(MAIN, "-m", "not (slow or sweep or oldest or browser)"),
        0 if tier == "fast" else run("nbdev_test", "--short"),
    ]


def test_with_unsloth(tier: str | None) -> int:
    # The tests are skipped where Unsloth is missing, which here would be a failure.
    missing = UNSLOTH.run("python", "-m", "pip", "--quiet", "show", "unsloth")
    # These folders lean on the libraries' insides, which differ between the two sets of versions.
    folders = (
        []
        if tier == "full"
        else [
            f"tests/{name}" for name in ("recipes/long_context", "recipes/preference", "internals", "models")
        ]
    )
    if tier == "full" and not missing and UNSLOTH.run("nbdev_test", "--short", "--path", LONG_LESSON):
        return 1
    return missing or pytest(
        UNSLOTH,
        "-m",
        "unsloth or not (slow or sweep or oldest or browser)",
        "--ignore",
        "tests/course/test_notebook_runner.py",
        *folders,
    )


def obstacle(job: str) -> str | None:
    """Why the installation cannot work here. pip would take minutes to say so, and less clearly."""
    version = tuple(sys.version_info[:3])
    if not (3, 11) <= version < (3, 15):
        return "ft-notebooks needs Python 3.11 to 3.14, for which PyTorch is built. Run dev.py with one of those."
    if job == "lab" and version < (3, 11, 5):
        return "JupyterLab's packages need Python 3.11.5 or newer. Delete .venv/, and run dev.py with a newer one."
    if (sys.platform, platform.machine()) == ("darwin", "x86_64"):
        return "PyTorch is no longer built for Intel Macs. Use Colab or, on an Apple chip, a Python built for arm64."
    return None


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("job", choices=EXTRAS)
    tiers = parser.add_mutually_exclusive_group()
    for tier in ("fast", "slow", "full", "gpu"):
        tiers.add_argument(
            f"--{tier}",
            dest="tier",
            action="store_const",
            const=tier,
            help="with test; --full also with unsloth",
        )
    arguments, passed_on = parser.parse_known_args()
    if passed_on and arguments.job not in ("demo", "lab"):
        parser.error(f"unrecognized arguments: {' '.join(passed_on)}")
    if reason := obstacle(arguments.job):
        sys.exit(reason)
    if os.name == "nt" and shutil.which("nvidia-smi") and not MAIN.folder.exists():
        print(
            "On Windows this installs PyTorch for the CPU alone. See the hardware guide, in nbs/guides/.",
            file=sys.stderr,
        )
    (UNSLOTH if arguments.job == "unsloth" else MAIN).set_up(EXTRAS[arguments.job])

    if arguments.job == "demo":
        return run("ft-notebooks", "train", "lora", *passed_on, folder=Path.cwd())
    if arguments.job == "lab":
        return run("jupyter-lab", FIRST_LESSON, "--notebook-dir=nbs", *passed_on)
    if arguments.job == "export":
        return export(ROOT)
    if arguments.job == "site":
        return run("python", "tools/build_site.py") or run("pytest", "-q", "tests/course/test_browser.py")
    if arguments.job == "unsloth":
        return test_with_unsloth(arguments.tier)
    if arguments.job == "oldest":
        return pytest(MAIN, "-m", "oldest")
    if arguments.job == "test":
        return int(any(test(arguments.tier)))
    linters = [("ruff", "check"), ("ruff", "format", "--check"), ("mypy",), ("lint-imports", "--no-cache")]
    return int(any([*(run(*linter) for linter in linters), check_export()]))


if __name__ == "__main__":
    sys.exit(main())
