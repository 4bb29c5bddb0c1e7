"""The package's shape, beyond the order of the homes, which import-linter checks."""

import ast
import re
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import ft_notebooks
from ft_notebooks.recipes import RECIPES

PACKAGE = Path(ft_notebooks.__file__).parent
PATHS = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
    if path.stem != "_modidx"
}
TREES = {module: ast.parse(path.read_bytes()) for module, path in PATHS.items()}


def home_of(module):
    parts = module.split(".")[1:]
    return ".".join(parts[:2] if parts[:1] == ["recipes"] else parts[:1])


def imports_in(module, nodes):
    """The full name of each thing that these statements of `module` import from the package."""
    package = module if PATHS[module].stem == "__init__" else module.rpartition(".")[0]
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            origin = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{origin}.{each.name}" for each in node.names if origin.startswith("ft_notebooks"))


def test_no_modules_import_each_other():
    graph = {
        module: {name if name in TREES else name.rpartition(".")[0] for name in imports_in(module, tree.body)}
        for module, tree in TREES.items()
    }
    order = list(TopologicalSorter(graph).static_order())  # raises on a cycle, and names it
    assert order.index("ft_notebooks.errors") < order.index("ft_notebooks.data")


def test_no_home_imports_a_private_name_of_another():
    private = [
        (module, name)
        for module, tree in TREES.items()
        for name in imports_in(module, ast.walk(tree))
        if re.search(r"\._(?!_|internals\b)", name)
    ]
    assert private and [(module, name) for module, name in private if home_of(name) != home_of(module)] == []


def test_no_home_reaches_for_a_private_attribute_of_another():
    defined, used = set(), set()
    for module, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute):
                (defined if isinstance(node.ctx, ast.Store) else used).add((home_of(module), node.attr))
            elif isinstance(node, ast.FunctionDef | ast.ClassDef):
                defined.add((home_of(module), node.name))
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                defined.add((home_of(module), node.id))
    ours = {name for _, name in defined if re.match("_[^_]", name)}
    assert (
        ours
        and [(home, name) for home, name in used - defined if name in ours and home != "_internals"] == []
    )


def test_no_folder_shadows_a_home():
    names = [path.stem.strip("_") for path in PACKAGE.iterdir() if path.stem[:2] != "__"]
    assert len(names) == len(set(names))
    assert [path.name for path in PACKAGE.glob("_[!_]*/") if path.is_dir()] == ["_internals"]


def test_shared_code_never_asks_which_recipe_it_serves():
    shared = {name: tree for name, tree in TREES.items() if ".recipes." not in name}
    comparisons = [
        (name, ast.unparse(node))
        for name, tree in shared.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Compare)
    ]
    named = re.compile("|".join(f"'{recipe}'" for recipe in RECIPES))
    about_recipes = [(name, code) for name, code in comparisons if re.search(r"recipe|\bname\b", code)]
    assert about_recipes and [(name, code) for name, code in about_recipes if named.search(code)] == []
