"""Moving an export into place, and pushing it to a mock of the Hub."""

import errno
import json
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import create_autospec

import pytest
from huggingface_hub import HfApi, RepoUrl
from huggingface_hub.utils import filter_repo_objects
from safetensors import SafetensorError

from ft_notebooks.errors import InputError
from ft_notebooks.export import _folder, push_to_hub
from ft_notebooks.export._folder import staged, write_manifest


def export(out="out", overwrite=False, files=None):
    with staged(Path(out), overwrite) as draft:
        for name, text in (files or {"model.safetensors": "weights", "README.md": "card"}).items():
            (draft / name).write_text(text)
        write_manifest(draft, {})


def everything():
    return {path.as_posix(): path.is_file() and path.read_text() for path in Path().rglob("*")}


@pytest.mark.parametrize("out", ["out", "a/b/out", "empty", "."])
def test_an_export_lands_in_a_new_or_an_empty_folder(out):
    if out == "empty":
        Path(out).mkdir()
    export(out)
    assert {path.name for path in Path(out).iterdir()} == {"model.safetensors", "README.md", "export.json"}
    assert not list(Path().rglob(".exporting*"))


@pytest.mark.parametrize(
    ("error", "raised"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), InputError),
        (SafetensorError("I/O error: No space left on device (os error 28)"), InputError),
        (Exception("No space left on device (os error 28)"), InputError),
        (KeyboardInterrupt(), KeyboardInterrupt),
        (RuntimeError("out of memory"), RuntimeError),
    ],
)
@pytest.mark.parametrize("out", ["new/out", "earlier"])
def test_a_failure_leaves_everything_as_it_was(out, error, raised):
    export("earlier")
    before = everything()
    with pytest.raises(raised), staged(Path(out), overwrite=True) as draft:
        (draft / "model.safetensors").write_text("half")
        raise error
    assert everything() == before


def test_an_earlier_export_survives_a_move_that_fails_halfway(monkeypatch):
    export()
    before, rename = everything(), Path.rename

    def locked(path, target):
        if path.name == "b":
            raise PermissionError(errno.EACCES, "The file is in use")
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", locked)
    with pytest.raises(InputError, match="in use"):
        export(overwrite=True, files={"a": "", "b": "", "c": ""})
    assert everything() == before


def test_only_an_export_is_ever_overwritten_and_only_when_asked():
    export()
    with pytest.raises(InputError, match="overwrite=True"):
        export()
    export(overwrite=True, files={"model.gguf": "new"})
    assert everything().keys() == {"out", "out/model.gguf", "out/export.json"}

    Path("out/notes.txt").write_text("mine")
    Path("mine").mkdir()
    Path("mine/export.json").write_text("[1]")
    before = everything()
    for out, reason in [
        ("out", "holds notes.txt"),
        ("mine", "is not an export"),
        ("out/notes.txt", "is not an export"),
        ("out/notes.txt/below", "Cannot write"),
    ]:
        with pytest.raises(InputError, match=reason):
            export(out, overwrite=True)
    assert everything() == before


def test_a_folder_that_was_filled_meanwhile_is_not_touched():
    with pytest.raises(InputError, match="not an export"), staged(Path("out"), overwrite=False):
        Path("out").mkdir()
        Path("out/theirs").write_text("x")
    assert everything() == {"out": False, "out/theirs": "x"}


def test_what_a_killed_export_left_does_not_block_the_next():
    Path("out/.exporting-abc/draft").mkdir(parents=True)
    Path("out/.exporting-abc/draft/model.safetensors").write_text("half")
    export()
    assert Path("out/model.safetensors").read_text() == "weights"


@pytest.fixture
def hub(monkeypatch):
    """A mock with the real client's signatures. `hub.model_info.return_value` is the repository."""
    api = create_autospec(HfApi, instance=True)
    api.create_repo.return_value = RepoUrl("https://huggingface.co/owner/name", "https://huggingface.co")
    api.model_info.return_value = SimpleNamespace(
        private=True, siblings=[SimpleNamespace(rfilename=".gitattributes")]
    )
    monkeypatch.setattr(_folder, "HfApi", lambda: api)
    monkeypatch.setattr(_folder, "get_token", lambda: "hf_not_a_token")
    return api


def test_a_push_is_private_and_sends_only_the_export(hub, capsys):
    export(files={"model.safetensors": "weights", "README.md": "card", "odd[1].txt": ""})
    Path("out/README.md").write_text("edited")
    Path("out/customers.csv").write_text("secret")
    assert push_to_hub("out", "name") == "https://huggingface.co/owner/name"

    hub.create_repo.assert_called_once_with("name", private=True, exist_ok=True)
    sent = hub.upload_folder.call_args.kwargs
    present = [path.name for path in Path("out").iterdir()]
    chosen = set(filter_repo_objects(present, allow_patterns=sent["allow_patterns"]))
    assert chosen == set(present) - {"customers.csv"}
    assert (sent["repo_id"], sent["delete_patterns"]) == ("owner/name", None)
    said = capsys.readouterr().out
    assert "customers.csv" in said and "private" in said and "hf_not_a_token" not in said


def test_a_public_or_used_repository_needs_saying_so(hub):
    export()
    hub.model_info.return_value = SimpleNamespace(private=False, siblings=[SimpleNamespace(rfilename="a")])
    for options, reason in [({"overwrite": True}, "is public"), ({"private": False}, "already has files")]:
        with pytest.raises(InputError, match=reason):
            push_to_hub("out", "owner/name", **options)
    hub.upload_folder.assert_not_called()

    push_to_hub("out", "owner/name", private=False, overwrite=True)
    old = ["adapter_config.json", "adapter_model.safetensors", "LICENSE"]
    deleted = filter_repo_objects(old, allow_patterns=hub.upload_folder.call_args.kwargs["delete_patterns"])
    assert list(deleted) == old[:2]


def test_nothing_unverified_is_pushed(hub, monkeypatch):
    for name in ("changed", "short", "newer", "fine"):
        export(name)
    Path("changed/model.safetensors").write_text("wEights")
    Path("short/README.md").unlink()
    Path("newer/export.json").write_text('{"format_version": 2}')
    for folder, reason in [
        ("changed", "has changed"),
        ("short", "missing"),
        ("newer", "newer"),
        (".", "not an export"),
    ]:
        with pytest.raises(InputError, match=reason):
            push_to_hub(folder, "owner/name")
    monkeypatch.setattr(_folder, "get_token", lambda: None)
    with pytest.raises(InputError, match="HF_TOKEN"):
        push_to_hub("fine", "owner/name")
    assert not hub.mock_calls


def test_a_failed_push_is_explained(hub):
    export()
    hub.upload_folder.side_effect = OSError("403 Forbidden\nand many more lines")
    with pytest.raises(InputError, match=r"\(403 Forbidden\).*token may write"):
        push_to_hub("out", "owner/name")


def test_an_adapter_on_a_local_base_is_pushed_with_a_warning(hub, capsys):
    export(files={"adapter_config.json": json.dumps({"base_model_name_or_path": str(Path.cwd())})})
    push_to_hub("out", "owner/name")
    assert "which others may lack" in capsys.readouterr().out
