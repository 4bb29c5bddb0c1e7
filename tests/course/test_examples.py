"""The examples of the reference pages run as they are shown."""

import re
from dataclasses import fields

import peft
import pytest
import site_pages
import transformers
import trl
from saved_notebooks import NBS, code_cells, prose
from tiny_runs import MODULES, save_bases

PAGES = [page for page in site_pages.PAGES if page.is_relative_to(NBS / "api")]


def blocks(page):
    return re.findall(r"```python\n(.*?)```", prose(page), re.S)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_shown_cells_need_only_the_imports_that_are_shown(page):
    exec(site_pages.example_imports(code_cells(page)), {})  # nbdev_test runs the cells themselves


def test_the_imports_are_those_that_an_example_lacks():
    page = [
        "#| default_exp m.__init__",
        "#| export\nimport math\nimport re\n\ndef f(): ...",
        "x = f(math.pi)",
    ]
    assert site_pages.example_imports(page) == "import math\nfrom ft_notebooks.m import f"


def test_an_example_on_a_private_name_is_refused():
    with pytest.raises(LookupError, match="_own"):
        site_pages.example_imports(["#| default_exp m", "#| export\ndef _own(): ...", "_own()"])


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return save_bases(tmp_path_factory.mktemp("bases"), dropout=0.0)


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.stem)
def test_written_examples_run_with_tiny_profiles(page, bases, monkeypatch):
    brief = {"max_steps": 2, "batch_size": 2, "max_eval_rows": 2, "max_new_tokens": 2, "prompted": False}
    for name, module in MODULES.items():
        own = {"model": str(bases / ("t5" if name == "seq2seq" else "llama")), "validation": 0}
        if name == "long-context":
            own |= {
                "max_length": 2560,
                "min_length": 0,
                "grid_lengths": 1,
                "grid_depths": 1,
                "cache_data": False,
            }
        if name == "seq2seq":
            own |= {"max_target_length": 512, "max_length": 1024}
        monkeypatch.setitem(module.PROFILES, "quick", module.PROFILES["quick"].replace(**brief | own))
    shown = [each for each in code_cells(page) if not each.startswith("#|")] if page.stem == "recipe" else []
    imports = site_pages.example_imports(code_cells(page)) if shown else ""
    exec("\n".join([imports, *shown, *blocks(page)]), {})


def test_the_libraries_have_the_names_that_the_recipe_pages_give():
    for kind, names in site_pages.LIBRARY_NAMES.items():
        config = next(getattr(each, kind) for each in (trl, peft, transformers) if hasattr(each, kind))
        known = set(dir(config)) | {each.name for each in fields(config)}
        assert set(names.values()) - known <= (
            {"activation_checkpointing"} if "gradient_checkpointing" in known else set()
        )
    table = site_pages.profiles_table("ft_notebooks.recipes.translation")
    assert "| `lora_rank` | `32` | `32` | `32` | `LoraConfig.r` |" in table
