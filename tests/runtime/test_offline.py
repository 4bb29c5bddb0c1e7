"""A cached model loads at once when there is no network, without HF_HUB_OFFLINE being set."""

import socket

import pytest
from hub_cache import put_in_cache
from huggingface_hub import close_session, constants

from ft_notebooks.models import load_model
from ft_notebooks.runtime import hub as _hub
from ft_notebooks.templates import load_tokenizer

NAME = "someone/tiny"


@pytest.fixture
def lookups(monkeypatch, tmp_path, tiny_llama):
    """Caches a model under `NAME`, takes the network away, and records each attempt to use it."""
    attempts = []

    def fail(*address, **_):
        attempts.append(address)
        raise socket.gaierror("There is no network.")

    close_session()  # a connection that an earlier test left open would need no lookup
    monkeypatch.setattr(socket, "getaddrinfo", fail)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", put_in_cache(tiny_llama, NAME, tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    _hub._hub_answers.cache_clear()
    return attempts


def test_a_cached_model_loads_without_retries(lookups, capsys):
    assert load_model(NAME).config.vocab_size == len(load_tokenizer(NAME))
    assert 1 <= len(lookups) <= 2  # the second, if a new minute began
    assert "the cached copy of someone/tiny is used" in capsys.readouterr().out
    assert not constants.HF_HUB_OFFLINE


def test_folders_and_models_that_need_a_download_are_left_to_the_client(lookups, tiny_llama):
    for model in (tiny_llama, "someone/else"):
        with _hub.explained(model):
            assert not constants.HF_HUB_OFFLINE
    assert not lookups
