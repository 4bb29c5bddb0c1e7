"""The lessons' first cell, with stand-ins for Colab's modules and for pip. test_installs.py uses the real pip."""

import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest
from saved_notebooks import LESSONS, code_cells, colab_cell

from ft_notebooks import course
from ft_notebooks.course import start_lesson
from ft_notebooks.errors import InputError

URL = "git+https://example.invalid/course.git"


class SecretNotFoundError(Exception):
    pass


class NotebookAccessError(Exception):
    pass


@pytest.fixture(autouse=True)
def own_variables(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))  # start_lesson sets some


@pytest.fixture
def pip(monkeypatch):
    """Records what pip is asked for, and answers with its `returncode` and `stderr`."""
    state = SimpleNamespace(asked=[], returncode=0, stdout="", stderr="")

    def run(command, **_):
        state.asked += command[command.index("install") + 1 :]
        return state

    monkeypatch.setattr(subprocess, "run", run)
    return state


@pytest.fixture
def colab(monkeypatch, tmp_path, pip):
    state = SimpleNamespace(secret=SecretNotFoundError(), mounted=[])

    def get(name):
        if isinstance(state.secret, Exception):
            raise state.secret
        return {"HF_TOKEN": state.secret}[name]

    errors = {each.__name__: each for each in (SecretNotFoundError, NotebookAccessError)}
    userdata = SimpleNamespace(get=get, TimeoutException=TimeoutError, **errors)
    monkeypatch.setitem(sys.modules, "google.colab", SimpleNamespace())
    monkeypatch.setitem(sys.modules, "google.colab.userdata", userdata)
    monkeypatch.setitem(sys.modules, "google.colab.drive", SimpleNamespace(mount=state.mounted.append))
    monkeypatch.setattr(course, "_DRIVE", tmp_path / "drive")
    monkeypatch.setenv("HF_TOKEN", "")
    return state


def run_cell(SOURCE, USE_DRIVE=False):
    exec(colab_cell(SOURCE=SOURCE), {})
    start_lesson(use_drive=USE_DRIVE)


@pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)
def test_every_lesson_starts_with_the_same_cell(path):
    assert code_cells(path)[0] == colab_cell()


def test_elsewhere_it_does_nothing(pip):
    run_cell(SOURCE=URL, USE_DRIVE=True)
    assert not pip.asked and not any(Path().iterdir())


@pytest.mark.parametrize("source", ["", "ft-notebooks", "missing.whl"])
def test_it_never_installs_by_a_bare_name(colab, pip, source):
    with pytest.raises(AssertionError, match="Set SOURCE"):
        run_cell(SOURCE=source)
    assert not pip.asked


@pytest.mark.parametrize("source", [URL, f"ft-notebooks[unsloth] @ {URL}", "./a clone"])
def test_it_installs_from_the_source_and_keeps_torch(colab, pip, source):
    run_cell(SOURCE=source)
    course, torch = pip.asked
    assert course == source
    assert torch == f"torch=={metadata.version('torch')}"


def test_a_failed_installation_stops_the_notebook(colab, pip):
    pip.returncode, pip.stderr = 1, "ERROR: no such repository"
    with pytest.raises(AssertionError, match="no such repository"):
        run_cell(SOURCE=URL)


def test_a_library_replaced_after_its_import_asks_for_a_restart(colab, monkeypatch):
    monkeypatch.setitem(sys.modules, "numpy", SimpleNamespace(__version__="1.0"))
    with pytest.raises(RuntimeError, match="replaced numpy.*Restart"):
        run_cell(SOURCE=URL)


@pytest.mark.parametrize(
    ("secret", "token", "said"),
    [
        ("made-up\n", "made-up", ""),
        (SecretNotFoundError(), "", "no secret named HF_TOKEN"),
        (NotebookAccessError(), "", "Give this notebook access"),
    ],
)
def test_the_token_is_read_if_it_is_there_and_never_shown(colab, capsys, secret, token, said):
    colab.secret = secret
    run_cell(SOURCE=URL)
    printed = capsys.readouterr().out
    assert os.environ["HF_TOKEN"] == token and said in printed and "made-up" not in printed
    assert "use_drive" in printed and not colab.mounted


@pytest.mark.skipif(os.name == "nt", reason="Colab is Linux, where anyone may make a symbolic link")
def test_runs_go_to_drive_and_the_cell_can_run_again(colab, tmp_path):
    run_cell(SOURCE=URL, USE_DRIVE=True)
    Path("runs", "a-run").mkdir()
    run_cell(SOURCE=URL, USE_DRIVE=True)
    assert colab.mounted[0] == str(tmp_path / "drive")
    assert (tmp_path / "drive/MyDrive/ft-notebooks/runs/a-run").is_dir()


def test_runs_made_before_drive_was_asked_for_are_left_alone(colab):
    Path("runs", "a-run").mkdir(parents=True)
    with pytest.raises(InputError, match="outside Drive"):
        run_cell(SOURCE=URL, USE_DRIVE=True)
    assert Path("runs", "a-run").is_dir()
