"""The site's list of pages, and the check on its links. `python dev.py site` builds it."""

import ast
import json
import re
import subprocess

import finish_site
import pytest
import site_pages
from build_site import broken_links
from saved_notebooks import API, LESSONS, NBS, NOTEBOOKS, code_cells, prose
from site_pages import PAGES

import ft_notebooks as ft
from ft_notebooks.recipes import RECIPES


def test_the_sidebar_lists_every_lesson_guide_and_recipe_and_no_private_module():
    assert set(NOTEBOOKS) - set(API) <= set(PAGES) <= set(NOTEBOOKS) and len(set(PAGES)) == len(PAGES)
    modules = site_pages.modules_with_a_page()
    assert {f"ft_notebooks.recipes.{name.replace('-', '_')}" for name in RECIPES} <= modules
    assert [module for module in modules if "._" in module] == []


def reference(page):
    return [each for cell in code_cells(page) for each in site_pages.entries_of(cell, page)]


def test_every_function_and_class_of_the_root_has_an_entry():
    listed = {each.node.name for page in PAGES if page in API for each in reference(page)}
    assert set(ft.__all__) - listed == {"adapters", "course"}  # which are modules


def test_an_entry_has_the_signature_and_the_docstring_and_nothing_private():
    cell = '#| export\ndef double(x: int) -> int:\n    """Twice `x`."""\n    return 2 * x\n\ndef _own(): ...'
    entry = site_pages.as_reference(cell, NBS / "api" / "errors.ipynb")
    assert "def double(x: int) -> int\n" in entry and "Twice `x`." in entry
    assert "return" not in entry and "_own" not in entry
    assert "| `lora_rank` | `16` |" in site_pages.settings_table("ft_notebooks.settings", "LoraSettings")


def test_a_class_lists_the_methods_of_its_private_bases():
    entry = site_pages.entry(*site_pages.find_definition("ft_notebooks", "Run"))
    assert "class Run\n" in entry
    assert all(entry.count(f"#### Run.{name} ") == 1 for name in ("generate", "evaluate", "before", "export"))


def test_a_recipes_page_lists_the_names_that_it_passes_on():
    page = NBS / "api" / "recipes" / "long_context" / "long_context.ipynb"
    assert {"import_unsloth", "extended_rope"} <= {each.node.name for each in reference(page)}


def test_a_name_is_linked_once_and_only_in_prose():
    text = "[`a_b`](x)\n```\n`a_b`\n```\n`c` and `a_b` and `a_b`"
    linked = site_pages.linked(text, {"a_b": "p.html#a_b"})
    assert linked == text.replace("and `a_b` and", "and [`a_b`](/p.html#a_b) and")
    assert site_pages.linked("`ft.a_b`", {"a_b": "p.html#a_b"}) == "[`ft.a_b`](/p.html#a_b)"
    addresses = site_pages.addresses()
    assert addresses["load_run"] == "api/runs.html#load_run" and "train" not in addresses
    assert addresses["load_data"] == "api/data/data.html#load_data"  # of a package's __init__
    assert "load_base" not in addresses  # which several recipes have


def test_pages_link_only_to_notebooks_that_are_on_the_site():
    for page in PAGES:
        linked = {
            (page.parent / name).resolve() for name in re.findall(r"\]\(([^):#\s]+\.ipynb)", prose(page))
        }
        assert linked <= set(PAGES), page.name


@pytest.mark.parametrize(
    ("link", "works"),
    [
        *(
            (link, True)
            for link in ["b.html#x%20y", "#top", "#", "..", "../a.png?v=2", "https://example.invalid/x"]
        ),
        *(
            (link, False)
            for link in ["c.html", "b.html#z", "#z", "/index.html", "b.ipynb", "../../outside.html"]
        ),
    ],
)
def test_a_broken_link_or_anchor_is_found(tmp_path, link, works):
    (tmp_path / "site" / "api").mkdir(parents=True)
    for name in ("outside.html", "site/index.html", "site/a.png", "site/api/b.ipynb"):
        (tmp_path / name).touch()
    (tmp_path / "site/api/b.html").write_text('<h2 id="x y">')
    (tmp_path / "site/api/a.html").write_text(f'<a id="top" href="{link}">')
    assert broken_links(tmp_path / "site") == ([] if works else [f"api/a.html: {link}"])


def test_an_empty_site_fails(tmp_path):
    assert broken_links(tmp_path) == ["There is no index.html."]


@pytest.mark.parametrize(
    ("remote", "repo"),
    [
        ("https://user:a-made-up-token@github.com/owner/course.git", "owner/course"),
        ("git@github.com:owner/course.git", "owner/course"),
        ("https://example.invalid/owner/course.git", None),
    ],
)
def test_lessons_link_to_the_repository_that_builds_the_site(tmp_path, monkeypatch, remote, repo):
    monkeypatch.delenv("GITHUB_REPOSITORY", raising=False)
    for command in (["init", "-q"], ["remote", "add", "origin", remote]):
        subprocess.run(["git", *command], cwd=tmp_path, check=True)
    assert finish_site.repository(tmp_path) == repo

    (tmp_path / "lessons").mkdir()
    page = tmp_path / "lessons" / "first_fine_tune.html"
    page.write_text("<header>title</header>text")
    finish_site.add_ways_to_run(tmp_path, LESSONS[:1], repo)
    download = tmp_path / "lessons" / "download" / LESSONS[0].name
    assert ("colab.research.google.com/github/owner/course/" in page.read_text()) == bool(repo)
    source = "git+https://github.com/owner/course" if repo else ""
    assert f'SOURCE = "{source}"' in code_cells(download)[0] and ast.parse(code_cells(download)[0])


def test_the_lessons_keep_their_released_addresses():
    # A page's address is its notebook's name without the number, so lessons can move but not be renamed.
    released = {"what_fine_tuning_does", "full_fine_tuning", "qlora_translation", "seq2seq", "router"}
    released |= {"long_context", "memory_and_speed", "your_own_data", "first_fine_tune", "preferences"}
    assert released <= {path.stem.partition("_")[2] for path in LESSONS}


def test_settings_get_their_own_search_entries(tmp_path):
    (tmp_path / "api").mkdir()
    row = "<td><code>max_length</code></td><td><code>1024</code></td><td>most tokens</td></tr>"
    (tmp_path / "api" / "settings.html").write_text(row)
    (tmp_path / "search.json").write_text(json.dumps([{"href": "api/settings.html#x", "title": "Settings"}]))
    finish_site.index_names(tmp_path)
    added = json.loads((tmp_path / "search.json").read_text())[1]
    assert (added["title"], added["href"]) == ("max_length", "api/settings.html")
