"""Tiny random models with a small tokenizer of their own, so that tests are quick and need no download."""

import gc
import importlib.util
import json
import os

import pytest
from programs import missing
from tiny import save_learner, save_tiny_model


def pytest_configure(config):
    """The tests compare exactly, so they are kept from a card's 16 bits. `-m gpu` runs some on it, in fp32."""
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        return
    from ft_notebooks import runtime

    if runtime.detect_runtime().device != "cuda":
        raise pytest.UsageError("PyTorch finds no CUDA card here.")
    precisions = runtime.card_precisions()[::-1]
    runtime.card_precisions = lambda: precisions


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture(scope="session")
def learner(tmp_path_factory):
    return save_learner(tmp_path_factory.mktemp("learner"))


@pytest.fixture(scope="session")
def llama():
    from ft_notebooks.errors import InputError
    from ft_notebooks.export._gguf import LlamaCpp

    try:
        found = LlamaCpp()
    except InputError:
        missing("llama.cpp's convert_hf_to_gguf.py is not on PATH")
    if not (found.server and found.quantizer):
        missing("llama-server or llama-quantize is not on PATH")
    if not all(map(importlib.util.find_spec, ["gguf", "sentencepiece"])):
        missing("llama.cpp's converter needs the gguf extra")
    return found


@pytest.fixture
def jsonl(tmp_path):
    """Writes rows to a JSON Lines file, and returns its path."""

    def write(rows, name="rows.jsonl"):
        path = tmp_path / name
        path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
        return path

    return write


@pytest.fixture(autouse=True)
def _work_in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True, scope="module")
def _collect_what_a_module_leaves():
    yield
    gc.unfreeze()
    gc.collect()


def pytest_runtest_setup():
    """A run collects garbage several times, and would walk all that was imported at each: half a test's time."""
    gc.collect()
    gc.freeze()
