"""Folders, data sets, the Hub and options. The Hub is always a stand-in."""

import json
from dataclasses import asdict, fields
from pathlib import Path

import datasets
import huggingface_hub
import pytest
from datasets import ClassLabel, Dataset, DatasetDict
from datasets.exceptions import DatasetNotFoundError
from huggingface_hub.errors import LocalEntryNotFoundError

from ft_notebooks.data import iter_rows, load_data, read_data, sample_path
from ft_notebooks.errors import InputError
from ft_notebooks.settings import DataOptions

INPUTS = Path(__file__).parents[1] / "inputs"
SPLITS = DatasetDict(train=Dataset.from_dict({"text": ["a", "b"]}), test=Dataset.from_dict({"text": ["c"]}))


@pytest.fixture(autouse=True)
def hub_calls(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    calls = []

    def load_dataset(name, config, split):
        calls.append((name, config, split))
        return SPLITS[split] if split else SPLITS

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    return calls


def write_all(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text, encoding="utf-8")


def test_folder():
    write_all({"d/b.md": "one\n\ntwo", "d/c/a.jsonl": '{"text": "three"}', "d/.x": "no", "d/README.md": "no"})
    write_all({"d/e.txt": "", "d/f.pdf": "%PDF-1.7"})
    loaded = read_data("d")
    assert list(loaded.rows["text"]) == ["one\n\ntwo", "three"]
    assert list(loaded.rows["file"]) == [str(Path("d/b.md")), str(Path("d/c/a.jsonl"))]
    found = [(finding.kind, Path(finding.file).name) for finding in loaded.findings]
    assert found == [("skipped", "README.md"), ("skipped", "f.pdf"), ("empty", "e.txt")]


def test_a_folder_never_trains_on_its_test_file():
    write_all(
        {
            "d/train-0.jsonl": '{"text": "a"}',
            "d/train-1.jsonl": '{"text": "b"}',
            "d/test.jsonl": '{"text": "c"}',
        }
    )
    with pytest.raises(InputError, match="both training and held-out"):
        load_data("d")
    assert list(load_data("d/train-*.jsonl")["text"]) == ["a", "b"]


@pytest.mark.parametrize(
    "name", ["other/train.jsonl", "data/train", "train", "a/b/c", Path("org/name"), "x/y.json.gz"]
)
def test_a_missing_path_does_not_reach_the_hub(name, hub_calls):
    Path("data").mkdir()
    with pytest.raises(InputError, match="no file or folder"):
        load_data(name)
    assert not hub_calls


def test_a_typo_gets_a_suggestion():
    write_all({"train.jsonl": ""})
    with pytest.raises(InputError, match="Did you mean train.jsonl"):
        load_data("trian.jsonl")


def test_hub_names(hub_calls):
    loaded = read_data(["org/name", "org/name:test", "org/name.v2:nl:test"])
    assert hub_calls == [("org/name", None, None), ("org/name", None, "test"), ("org/name.v2", "nl", "test")]
    assert list(loaded.rows["text"]) == ["a", "b", "c", "c"]
    assert [(finding.kind, finding.file) for finding in loaded.findings] == [("skipped", "org/name")]


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (DatasetNotFoundError("Dataset 'org/name' doesn't exist on the Hub"), "Check the spelling"),
        (DatasetNotFoundError("Dataset 'org/name' is a gated dataset on the Hub."), "Accept its terms"),
        (ConnectionError("Couldn't reach 'org/name' on the Hub (OfflineModeIsEnabled)"), "cannot be reached"),
        (LocalEntryNotFoundError("not in the cache"), "cannot be reached"),
        (ValueError("Unknown split \"x\". Should be one of ['train_sft']."), "train_sft.*org/name:SPLIT"),
    ],
)
def test_hub_errors(error, message, monkeypatch):
    def fail(*args, **kwargs):
        raise error

    monkeypatch.setattr(datasets, "load_dataset", fail)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail)
    for name in ("org/name:x", "hf://datasets/org/name/a.json"):
        with pytest.raises(InputError, match=message):
            load_data(name)


def test_hub_file(monkeypatch):
    def download(repository, filename, *, repo_type, revision):
        assert (repository, filename, repo_type, revision) == ("org/name", "data/a.json", "dataset", "v1")
        return str(INPUTS / "00_clean.jsonl")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    name = "hf://datasets/org/name@v1/data/a.json"
    assert list(load_data(name)["file"]) == [name] * 3


def test_saved_data_sets():
    SPLITS.save_to_disk("both")
    SPLITS["test"].save_to_disk("one")
    assert list(load_data(["both", "both:test", "one", SPLITS["test"]])["text"]) == list("abccc")
    with pytest.raises(InputError, match="no split 'dev', only 'train', 'test'"):
        load_data("both:dev")


def test_class_labels_give_their_names():
    rows = Dataset.from_dict({"text": ["a"], "label": [1]}).cast_column(
        "label", ClassLabel(names=["bad", "good"])
    )
    assert (
        load_data(rows, columns={"prompt": "text", "completion": "label"})[0]["messages"][1]["content"]
        == "good"
    )


def test_loaded_rows_come_back_unchanged():
    pair = load_data([{"text": "Так", "translation": "Oui"}], source_language="uk", target_language="fr")
    rows = load_data([INPUTS / "21_tool_calls.jsonl", INPUTS / "24_double_bos.jsonl", pair])
    changed = rows.shuffle(seed=1).filter(lambda row: row["line"] == 1).select([2, 0, 1])
    assert list(iter_rows(changed)) == list(changed)
    assert list(load_data(changed, columns={"prompt": "Q", "completion": "A"})) == list(changed)
    changed.save_to_disk("saved")
    assert list(load_data("saved")) == list(changed)


def test_the_fingerprint_follows_the_rows():
    first, same, other = (load_data([{"text": text}])._fingerprint for text in "aab")
    assert first == same != other


def test_no_usable_row(capsys):
    loaded = read_data([{"prompt": "a", "completion": None}])
    assert (len(loaded.rows), loaded.rows_read, len(loaded.findings)) == (0, 1, 1)
    assert list(iter_rows(loaded.rows)) == [] and capsys.readouterr() == ("", "")
    write_all({"empty.jsonl": "\n"})
    with pytest.raises(InputError, match="(?s)No row is usable.*empty.jsonl: The file holds no rows"):
        load_data("empty.jsonl")


def test_load_data_logs_findings(capsys):
    load_data(INPUTS / "26_empty_answer.jsonl")
    assert "26_empty_answer.jsonl, line 2: " in capsys.readouterr().out


@pytest.mark.parametrize("source", [None, 3, b"a.csv", {"text": ["a"]}, [], ""])
def test_other_things_are_not_data(source):
    with pytest.raises(InputError, match="Give a"):
        load_data(source)


def test_samples():
    assert load_data(str(sample_path("uk_fr_test.jsonl")))[0]["file"] == "uk_fr_test.jsonl"
    with pytest.raises(InputError, match="uk_fr_test.jsonl"):
        sample_path("../errors.py")


@pytest.mark.parametrize(
    "options",
    [
        {"columns": ["prompt"]},
        {"columns": {"Q": "prompt"}},
        {"columns": {"prompt": "a", "source": "b"}},
        {"columns": {"prompt": "a", "completion": "a"}},
        {"encoding": "hex"},
        {"separator": ";;"},
        {"header_row": -1},
        {"text_rows": "word"},
        {"aligned": "no"},
        {"source_language": " "},
        {"source_language": "qq"},
        {"seperator": ";"},
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        load_data([{"text": "a"}], **options)


def test_options_survive_json_and_have_help():
    options = DataOptions(columns={"prompt": "Q"}, separator="tab", header_row=0)
    assert DataOptions(**json.loads(json.dumps(asdict(options)))) == options
    assert all(field.metadata["help"] for field in fields(options))


def test_a_misspelt_option_gets_a_suggestion():
    with pytest.raises(InputError, match="no data option 'seperator'. Did you mean 'separator'"):
        load_data([{"text": "a"}], seperator=";")
