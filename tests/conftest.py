"""Tiny random models with a small tokenizer of their own, so that tests are quick and need no download."""

import json

import pytest
from tiny import save_learner, save_tiny_model


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture(scope="session")
def learner(tmp_path_factory):
    return save_learner(tmp_path_factory.mktemp("learner"))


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
