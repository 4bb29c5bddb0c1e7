"""Every public name is a promise. `public_api.txt` lists them, so that none is made or broken by accident.

After a deliberate change, write that file again with `python tests/test_public_api.py`, and read its diff.
The source is parsed, not imported: the listing is then the same under every version of every library.
"""

import ast
import difflib
import io
import json
import re
from contextlib import redirect_stdout, suppress
from pathlib import Path

import pytest

from ft_notebooks import cli

PACKAGE = Path(__file__).resolve().parents[1] / "ft_notebooks"
PINNED = Path(__file__).resolve().with_name("public_api.txt")
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path
    for path in sorted(PACKAGE.rglob("*.py"), key=Path.as_posix)
    if not any(part.startswith("_") for part in path.relative_to(PACKAGE).parts)
}
each_module = pytest.mark.parametrize("module", MODULES)


def name_of(node):
    target = node.targets[0] if isinstance(node, ast.Assign) else getattr(node, "target", None)
    return getattr(node, "name", None) or getattr(target, "id", "_")


def public(body):
    """The definitions in a module or class that its users may rely on."""
    return [node for node in body if name_of(node)[0] != "_" or name_of(node) in ("__init__", "__call__")]


def parse(path):
    return ast.parse(path.read_text(encoding="utf-8")).body


def imported(body, name):
    """The definition of a name that a module takes from another of the package's, if it does."""
    for node in body:
        if isinstance(node, ast.ImportFrom) and node.level and name in [each.name for each in node.names]:
            origin = PACKAGE / f"{node.module.replace('.', '/')}.py"
            return [each for each in parse(origin) if name_of(each) == name]
    return []


def with_private_base(node, body):
    """What a class inherits from a private module is promised as its own."""
    for base in getattr(node, "bases", []):
        name = ast.unparse(base).partition("[")[0]
        if any(
            (getattr(each, "module", None) or "").startswith("_") and imported([each], name) for each in body
        ):
            (inherited,) = imported(body, name)
            node.bases, node.body = inherited.bases, [node.body[0], *inherited.body, *node.body[1:]]
    return node


def definitions(module):
    """A module's own public definitions, and those of private modules that its `__all__` passes on."""
    body = parse(MODULES[module])
    (listed,) = (ast.literal_eval(node.value) for node in body if name_of(node) == "__all__")
    passed_on = []
    for node in body:
        if isinstance(node, ast.ImportFrom) and (names := {each.name for each in node.names} & set(listed)):
            origin = parse(PACKAGE / f"{node.module.removeprefix('ft_notebooks.').replace('.', '/')}.py")
            passed_on += [each for each in origin if name_of(each) in names]
    return passed_on + [with_private_base(node, body) for node in public(body)]


def default_of(value):
    """A field's default, without the help and limits that may be reworded."""
    if isinstance(value, ast.Call) and ast.unparse(value.func) in ("setting", "_option", "field"):
        given = [each.value for each in value.keywords if each.arg in ("default", "default_factory")]
        if ast.unparse(value.func) == "_option":  # its help comes first
            return [*value.args[1:], *given, ast.Constant(None)][0]
        return [*value.args, *given, None][0]
    return value


def describe(node, indent="  "):
    marks = "".join(f"@{ast.unparse(each)} " for each in getattr(node, "decorator_list", []))
    if isinstance(node, ast.FunctionDef):
        return [f"{indent}{marks}def {node.name}({ast.unparse(node.args)}) -> {ast.unparse(node.returns)}"]
    if isinstance(node, ast.ClassDef):
        head = f"{indent}{marks}class {node.name}({', '.join(map(ast.unparse, node.bases))})"
        return [head, *(line for member in public(node.body) for line in describe(member, indent * 2))]
    line = indent + name_of(node)
    if isinstance(
        node.value, ast.Dict
    ):  # such as the profiles, whose names are promised but not their values
        return [f"{line} with keys {', '.join(ast.unparse(key) for key in node.value.keys)}"]
    if isinstance(node, ast.AnnAssign):
        line += f": {ast.unparse(node.annotation)}"
    default = default_of(node.value)
    return [f"{line} = {ast.unparse(default)}" if default else line]


def help_entries(*command):
    """What `--help` lists, one entry a line, without the explanations."""
    with redirect_stdout(io.StringIO()) as shown, suppress(SystemExit):
        cli.main([*command, "--help"])
    sections = shown.getvalue().split("\n\n", 1)[1]  # after the usage
    return re.findall(r"^( {2}| {4})(\S+(?: \S+)*)", sections, re.MULTILINE)


def listing():
    lines = []
    for module in MODULES:
        lines += [module, *(line for node in definitions(module) for line in describe(node))]
    for command in (entry.split()[0] for indent, entry in help_entries() if len(indent) == 4):
        lines += [f"ft-notebooks {command}", *(f"  {entry}" for _, entry in help_entries(command))]
    return "\n".join(lines) + "\n"


def test_the_public_interface_is_the_pinned_one():
    pinned, now = PINNED.read_text(encoding="utf-8").splitlines(), listing().splitlines()
    changes = "\n".join(difflib.unified_diff(pinned, now, "pinned", "now", n=0, lineterm=""))
    assert not changes, f"If this is meant, run `python tests/test_public_api.py`.\n{changes}"


def test_the_listing_sees_signatures_settings_and_flags():
    lines = [line.strip() for line in listing().splitlines()]
    assert "def sample_path(name: str) -> Path" in lines
    assert "batch_size: int = 8" in lines
    assert {"ft-notebooks train", "--max-steps N"} <= set(lines)


RECIPE_STEPS = {
    "prepare_data": "settings, *, tokenizer",
    "load_base": "settings",
    "add_adapters": "model, settings",
    "make_trainer": "model, data, settings, folder, **trainer_args",
    "measure": "model, data, settings",
}


@pytest.mark.parametrize("module", [name for name in MODULES if ".recipes." in name])
def test_recipes_are_called_alike(module):
    ours, first = (
        {name_of(node): node for node in definitions(each)} for each in (module, "ft_notebooks.recipes.full")
    )
    assert describe(ours["train"]) == describe(first["train"]) and ast.unparse(ours["train"].returns) == "Run"
    assert {"quick", "t4", "full"} <= {key.value for key in ours["PROFILES"].value.keys}
    assert "load_base" in ours and ast.unparse(ours["measure"].returns).endswith("Evaluation")
    for step in RECIPE_STEPS.keys() & ours.keys():
        arguments = re.sub(r": [^,]+", "", ast.unparse(ours[step].args))
        assert arguments == RECIPE_STEPS[step], step


@each_module
def test_public_names_have_docstrings(module):
    nodes = definitions(module)
    nodes += [member for node in nodes if isinstance(node, ast.ClassDef) for member in public(node.body)]
    assert [
        node.name
        for node in nodes
        if isinstance(node, ast.FunctionDef | ast.ClassDef)
        and not ast.get_docstring(node)
        and not node.name.startswith("__")  # the class's docstring speaks for these
        and "overload" not in map(ast.unparse, node.decorator_list)
    ] == []


def example_code(module):
    """The code that a reader of the module's notebook sees in use: its other cells and its Python blocks."""
    path = MODULES[module]
    notebook = path.parent / re.search(r"File to edit: (\S+\.ipynb)", path.read_text(encoding="utf-8"))[1]
    recipe_page = PACKAGE.parent / "nbs" / "api" / "recipes" / f"{path.stem}.ipynb"
    notebooks = [notebook, recipe_page] if ".recipes." in module else [notebook]
    for cell in (
        cell for each in notebooks for cell in json.loads(each.read_text(encoding="utf-8"))["cells"]
    ):
        source = "".join(cell["source"])
        if cell["cell_type"] == "markdown":
            yield from re.findall(r"```python\n(.*?)```", source, re.DOTALL)
        elif not re.search(r"^#\| *(export|hide)", source, re.MULTILINE):
            yield source


def types_named_by(node):
    hints = (getattr(each, key, None) for each in ast.walk(node) for key in ("annotation", "returns"))
    return {word for hint in hints if hint for word in re.findall(r"\w+", ast.unparse(hint))}


@each_module
def test_public_names_have_examples(module):
    nodes = {name_of(node): node for node in definitions(module)}
    shown = set(re.findall(r"\w+", "\n".join(example_code(module))))
    for _ in nodes:  # a type is shown by an example of whatever takes, returns or holds it
        shown |= {word for name in shown & nodes.keys() for word in types_named_by(nodes[name])}
    assert sorted(nodes.keys() - shown) == []


if __name__ == "__main__":
    PINNED.write_text(listing(), encoding="utf-8", newline="\n")
