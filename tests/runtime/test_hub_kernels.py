"""No library runs code from the Hub unless the user opts in."""

import os
import re
import subprocess
import sys
from importlib import metadata
from unittest.mock import patch

import pytest

from ft_notebooks import _keep_kernels_local
from ft_notebooks.course import start_lesson


def kernels_that_bitsandbytes_asks_for():
    sources = [path.read_text("utf-8") for path in metadata.files("bitsandbytes") if path.suffix == ".py"]
    return re.findall(r'get_kernel\(\s*"([^"]+)"', "\n".join(sources))


@pytest.mark.parametrize("opted_in", [False, True])
def test_the_hub_is_asked_only_after_opting_in(opted_in, monkeypatch):
    kernels = pytest.importorskip("kernels")
    monkeypatch.delenv("LOCAL_KERNELS", raising=False)
    monkeypatch.setenv("FT_NOTEBOOKS_HUB_KERNELS", "1" if opted_in else "")
    _keep_kernels_local()
    names = kernels_that_bitsandbytes_asks_for()
    assert names
    for name in names:
        with (
            patch("kernels._internals.resolver.HubResolver.resolve", side_effect=LookupError) as hub,
            patch("kernels._internals.resolver.HubCacheResolver.resolve", hub),
            pytest.raises((LookupError, OSError)),
        ):
            kernels.get_kernel(name, version=1)
        assert hub.called == opted_in, name


def test_importing_the_package_is_enough_and_imports_nothing_heavy():
    script = (
        "import os, sys, ft_notebooks; assert 'torch' not in sys.modules; "
        "import bitsandbytes; print(os.environ['LOCAL_KERNELS'])"
    )
    variables = {name: value for name, value in os.environ.items() if not name.endswith("_KERNELS")}
    variables["HF_HUB_OFFLINE"] = "1"
    done = subprocess.run([sys.executable, "-c", script], env=variables, capture_output=True, text=True)
    assert done.returncode == 0 and "kernels-community" not in done.stderr, done.stderr
    assert all(name in done.stdout for name in kernels_that_bitsandbytes_asks_for())


@pytest.mark.parametrize("opted_in", [False, True])
def test_a_lessons_plain_cells_get_no_kernel_either(opted_in, monkeypatch):
    from transformers.integrations import hub_kernels

    if not callable(getattr(hub_kernels, "_kernels_enabled", None)):
        pytest.skip("this version of transformers fetches kernels only when asked to")
    monkeypatch.setattr(os, "environ", {"FT_NOTEBOOKS_HUB_KERNELS": "1" if opted_in else ""})
    start_lesson()
    assert hub_kernels._kernels_enabled() == opted_in
