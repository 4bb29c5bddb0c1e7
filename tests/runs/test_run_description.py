"""What a run records about itself, moving it, and the stored folder that pins format 1."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from tiny import CHATML, SMOL, save_tiny_model
from tiny_runs import contents, options, save_bases, train, weights_of

from ft_notebooks.errors import InputError
from ft_notebooks.preparation import prepare_data
from ft_notebooks.recipes import full, translation
from ft_notebooks.run_folder import open_run_folder
from ft_notebooks.run_folder.files import write_json
from ft_notebooks.run_folder.model_card import card_text
from ft_notebooks.runs import load_run

FORMAT_1 = Path(__file__).parents[1] / "format_1"


def read(path):
    return json.loads(Path(path).read_bytes())


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A folder with base models and, beside them, a finished adapter run."""
    root = tmp_path_factory.mktemp("project")
    train("translation", save_bases(root, dropout=0.0), root / "run", load_in_4bit=False)
    return root


@pytest.fixture
def moved(project):
    """A copy of the project, as on a machine where its first path does not exist."""
    root = Path(shutil.copytree(project, "moved"))
    description = read(root / "run/run.json")
    description["settings"]["model"] = str(root.resolve() / "gone" / "llama")
    write_json(root / "run/run.json", description)
    return root


def test_a_run_records_what_it_was_made_from(project):
    description = read(project / "run/run.json")
    assert (description["format_version"], description["recipe"]) == (1, "translation")
    assert (
        description["base_model"]["name"] == "llama" and len(description["base_model"]["fingerprint"]) == 16
    )
    assert description["settings"]["learning_rate"] == 1e-2 and description["settings"]["data"] == "10 rows"
    assert description["chat_template"] == CHATML and description["added_tokens"]["<|im_end|>"] == 2
    assert description["rope"]["rope_parameters"]["rope_theta"] == 10_000
    assert description["versions"]["transformers"] == transformers.__version__
    assert not (project / "run/README.md").exists()  # TRL's card, which has no figures


def test_the_rope_on_record_is_the_trained_models(project):
    rope = read(train("long-context", project, "run", max_steps=1).folder / "run.json")["rope"]
    assert (rope["rope_parameters"]["rope_theta"], rope["max_position_embeddings"]) == (5e4, 512)


def test_a_hub_model_is_pinned_to_its_commit(project):
    settings = full.PROFILES["quick"].replace(**options("full", project, model=SMOL))
    data = prepare_data(settings)
    base = read(open_run_folder("full", settings, data, out="run") / "run.json")["base_model"]
    assert base["name"] == SMOL and len(base["revision"]) == 40
    open_run_folder("full", settings.replace(revision=base["revision"]), data, out="run")
    with pytest.raises(InputError, match=f"different revision .'{base['revision']}' there"):
        open_run_folder("full", settings.replace(revision="0" * 40), data, out="run")

    shutil.copytree(project / "run/model", "run/model")
    shutil.copy(project / "run/report.json", "run")
    assert load_run("run").settings.revision == base["revision"]
    assert load_run("run", model="another/model").settings.revision is None


def test_the_card_has_the_figures_and_no_paths_or_rows(project):
    card, run = ModelCard.load(project / "run/model/README.md"), load_run(project / "run")
    assert card.data.library_name == "peft" and card.data.base_model is None
    for name, before in run.before.items():
        assert f"| {name} | {before:.3f} | {run.after[name]:.3f} |" in card.text
    assert project.name not in card.content and "What is" not in card.content


def test_text_stays_text_in_a_card(project):
    description, report = read(project / "run/run.json"), read(project / "run/report.json")
    description["base_model"] = {"name": "a: b/<img>|[c]", "revision": "abc", "fingerprint": None}
    description["prompt_prefix"] = "<script>\n# Title"
    card = ModelCard(card_text(description, report))
    assert card.data.base_model == "a: b/<img>|[c]" and r"| base model | a: b/\<img\>\|\[c\] |" in card.text
    assert "<script>" not in card.text and "\n# Title" not in card.text


def test_a_run_finds_a_base_that_moved_with_it(project, moved):
    run = load_run(moved / "run")
    assert Path(run.settings.model) == (moved / "llama").resolve()
    assert run.generate("Hi", max_new_tokens=4) == load_run(project / "run").generate("Hi", max_new_tokens=4)


def test_a_base_that_is_gone_or_changed_is_named(moved, capsys):
    (moved / "llama").rename("elsewhere")
    run = load_run(moved / "run")
    assert run.after["loss"] < run.before["loss"]  # the report needs no base
    with pytest.raises(InputError, match="needs its base model.*does not exist.*--model"):
        run.generate("Hi")
    assert load_run(moved / "run", model="elsewhere").model and "other weights" not in capsys.readouterr().out

    sizes = {"hidden_size": 32, "intermediate_size": 32, "initializer_range": 0.1}
    other = save_tiny_model(moved / "gone" / "llama", "llama", **sizes)
    with pytest.raises(InputError, match="now holds other weights"):
        load_run(moved / "run").generate("Hi")
    assert load_run(moved / "run", model=other).model and "other weights" in capsys.readouterr().out
    with pytest.raises(InputError, match="different model"):
        train("translation", moved / "gone", moved / "run", load_in_4bit=False)


def test_a_moved_run_continues_on_a_moved_base(project, moved):
    for name in ("model", "checkpoint-6"):
        shutil.rmtree(moved / "run" / name)
    run = train("translation", moved, moved / "run", load_in_4bit=False)
    torch.testing.assert_close(weights_of(run.folder), weights_of(project / "run"), rtol=0, atol=0)
    assert Path(read(run.folder / "model/adapter_config.json")["base_model_name_or_path"]).samefile(
        moved / "llama"
    )


@pytest.mark.parametrize("name", ["run.json", "checkpoint-6/checkpoint.json"])
def test_a_newer_format_is_refused_and_left_alone(moved, name):
    (moved / "run/report.json").unlink()
    write_json(moved / "run" / name, {"format_version": 2})
    before = contents(moved / "run/checkpoint-6")
    with pytest.raises(InputError, match="newer ft-notebooks .format 2"):
        train("translation", moved, moved / "run", load_in_4bit=False)
    assert contents(moved / "run/checkpoint-6") == before


# Never make tests/format_1 again to get these to pass: it stands for the folders that users have.
def test_a_stored_format_1_run_still_opens():
    run = load_run(FORMAT_1 / "run", device="cpu")
    assert run.recipe == "translation" and run.after["loss"] < run.before["loss"] - 0.05
    assert run.evaluate(FORMAT_1 / "held_out.jsonl").metrics == pytest.approx(run.after, abs=1e-4)
    sample = run.report["samples"]["after"][0]
    assert run.generate(sample["prompt"], max_new_tokens=4) == sample["output"]


def test_a_stored_format_1_checkpoint_still_continues(capsys):
    shutil.copytree(FORMAT_1 / "run", "run", ignore=lambda *_: ["model", "report.json"])
    places = {
        "model": FORMAT_1 / "base",
        "data": FORMAT_1 / "train.jsonl",
        "eval_data": FORMAT_1 / "held_out.jsonl",
    }
    run = translation.train(out="run", **read("run/run.json")["settings"] | places)
    assert "Continuing from checkpoint-2" in capsys.readouterr().out
    stored = read(FORMAT_1 / "run/report.json")
    assert run.report["train"]["losses"] == pytest.approx(stored["train"]["losses"], abs=1e-3)
