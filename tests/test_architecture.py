"""The package's shape, beyond the order of the areas, which import-linter checks."""

import ast
import re
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import ft_notebooks
from ft_notebooks.recipes import RECIPES

PACKAGE = Path(ft_notebooks.__file__).parent
TREES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): ast.parse(path.read_bytes())
    for path in PACKAGE.rglob("*.py")
    if path.stem not in ("__init__", "_modidx")
}


def imported_by(module):
    """Also inside functions, and for type checking."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.ImportFrom):
            origin = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            yield from {origin, *(f"{origin}.{each.name}" for each in node.names)} & TREES.keys()


def test_no_modules_import_each_other():
    graph = {module: set(imported_by(module)) for module in TREES}
    order = list(TopologicalSorter(graph).static_order())  # raises on a cycle, and names it
    assert order.index("ft_notebooks.errors") < order.index("ft_notebooks.data")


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
