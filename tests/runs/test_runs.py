"""Whole runs on tiny models: the folder, reloading, and continuing."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tiny import chat, save_tiny_model, sums
from transformers import AutoModelForCausalLM, AutoTokenizer

from ft_notebooks.errors import InputError
from ft_notebooks.generation import generate
from ft_notebooks.recipes import full, translation
from ft_notebooks.runs import load_run

SHORT = {"max_steps": 4, "batch_size": 4, "learning_rate": 1e-2, "max_new_tokens": 6, "max_eval_rows": 4}


@pytest.fixture(scope="module")
def finished(tiny_llama, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    return full.train(sums(20), model=tiny_llama, out=out, save_steps=2, **SHORT)


@pytest.fixture
def copy(finished):
    return Path(shutil.copytree(finished.folder, "a copy"))


def test_the_folder_holds_what_the_interface_promises(finished):
    report = json.loads((finished.folder / "report.json").read_text(encoding="utf-8"))
    assert report["format_version"] == 1
    metrics = {"loss", "stop_rate", "english_loss", "chrf", "same_language", "loop_rate"}
    assert set(report["before"]) == set(report["after"]) == metrics
    assert report["after"]["loss"] < report["before"]["loss"]
    assert report["train"]["steps"] == len(report["train"]["losses"]) == 4
    assert report["train"]["tokens_per_second"] > 0
    names = {path.name for path in finished.folder.iterdir()}
    assert {"checkpoint-2", "checkpoint-4", "model"} <= names


def test_plain_transformers_gives_the_same_answer(finished):
    model = AutoModelForCausalLM.from_pretrained(finished.folder / "model")
    tokenizer = AutoTokenizer.from_pretrained(finished.folder / "model")
    prompt = tokenizer.apply_chat_template(
        chat("One?")["messages"], add_generation_prompt=True, return_tensors="pt"
    )
    new = model.generate(**prompt, max_new_tokens=6)[0, prompt["input_ids"].shape[1] :]
    assert model.config.use_cache
    assert tokenizer.decode(new, skip_special_tokens=True) == finished.generate("One?", max_new_tokens=6)


def test_a_finished_run_trains_no_further(tiny_llama, copy):
    written = (copy / "model" / "model.safetensors").stat().st_mtime_ns
    assert full.train(sums(20), model=tiny_llama, out=copy, **SHORT).report["train"]["steps"] == 4
    assert (copy / "model" / "model.safetensors").stat().st_mtime_ns == written


@pytest.mark.parametrize("lost", [None, "optimizer.pt", "checkpoint.json"])
@pytest.mark.slow
def test_an_unfinished_run_continues_to_the_same_weights(tiny_llama, finished, copy, lost, capsys):
    (copy / "report.json").unlink()
    shutil.rmtree(copy / "model")
    if lost:
        (copy / "checkpoint-4" / lost).unlink()
    run = full.train(sums(20), model=tiny_llama, out=copy, save_steps=2, **SHORT)
    assert f"Continuing from checkpoint-{2 if lost else 4}" in capsys.readouterr().out
    assert run.report["train"]["losses"] == finished.report["train"]["losses"]
    ours, unbroken = (load_file(each.folder / "model" / "model.safetensors") for each in (run, finished))
    assert all(torch.equal(ours[name], unbroken[name]) for name in unbroken)


@pytest.mark.parametrize("change, named", [({"seed": 1}, "seed"), ({"data": sums(21)}, "data")])
def test_another_run_is_refused_and_nothing_is_overwritten(tiny_llama, copy, change, named):
    report = (copy / "report.json").read_bytes()
    with pytest.raises(InputError, match=f"different .*{named}"):
        full.train(**{"data": sums(20), "model": tiny_llama, "out": copy, **SHORT, **change})
    assert (copy / "report.json").read_bytes() == report


def test_somebody_elses_folder_is_refused(tiny_llama):
    Path("notes.txt").write_text("mine")
    with pytest.raises(InputError, match="not a run's folder"):
        full.train(sums(20), model=tiny_llama, out=".", **SHORT)


def test_a_failed_start_does_not_block_the_folder(tiny_llama):
    with pytest.raises(InputError, match="no layer 'q'.*q_proj"):
        translation.train(model=tiny_llama, out="run", lora_targets=["q"], **SHORT)
    assert {path.name for path in Path("run").iterdir()} <= {".lock"}


def test_a_newer_format_is_refused(copy):
    (copy / "report.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="newer ft-notebooks"):
        load_run(copy)


def test_a_stored_run_cannot_switch_on_remote_code(copy):
    stored = json.loads((copy / "run.json").read_text(encoding="utf-8"))
    stored["settings"]["trust_remote_code"] = True
    (copy / "run.json").write_text(json.dumps(stored))
    assert not load_run(copy).settings.trust_remote_code


def test_tokens_reach_no_file(tiny_llama, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", secret := "hf_notARealToken")
    run = full.train(sums(20), model=tiny_llama, **SHORT)
    assert not any(secret.encode() in path.read_bytes() for path in run.folder.rglob("*") if path.is_file())
    with pytest.raises(InputError, match="HF_TOKEN"):
        full.train(trainer_args={"hub_token": secret})


def test_too_many_dropped_rows_are_refused_unless_allowed(tiny_llama):
    rows = sums(7) + [chat(f"Empty {number}?", "") for number in range(3)]
    with pytest.raises(InputError, match="3 of the 10 .*--allow-dropped"):
        full.train(rows, model=tiny_llama, **SHORT)
    assert full.train(rows, model=tiny_llama, allow_dropped=True, **SHORT).report["data"]["findings"] == {
        "empty": 3
    }


def test_plain_text_trains(tiny_llama):
    run = full.train(
        [{"text": f"Crate {number} holds pears."} for number in range(10)], model=tiny_llama, **SHORT
    )
    assert run.after["loss"] < run.before["loss"] and "stop_rate" not in run.after


def test_a_tracker_gets_the_losses(tiny_llama):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = full.train(sums(20), model=tiny_llama, report_to="tensorboard", **SHORT)
    [events] = run.folder.rglob("events.out.*")
    logged = [event.value for event in EventAccumulator(str(events)).Reload().Scalars("train/loss")]
    assert logged == pytest.approx(run.report["train"]["losses"])


def test_zamba2_trains_saves_and_reloads_with_the_full_profile(jsonl):
    layers = {
        "num_hidden_layers": 3,
        "layers_block_type": ["mamba", "hybrid", "hybrid"],
        "num_key_value_heads": 4,
    }
    mamba = {"mamba_d_state": 8, "n_mamba_heads": 2, "chunk_size": 16}
    model = save_tiny_model(
        "zamba2", "zamba2", use_shared_attention_adapter=True, adapter_rank=4, **layers, **mamba
    )
    # Dolly's columns. Only the length of the run differs from the profile.
    rows = [{"prompt": row["messages"][0]["content"], "prompt_id": "a1", **row} for row in sums(12)]
    held_out = jsonl(rows[8:])
    run = full.train(rows[:8], held_out, profile="full", model=model, warmup=0, max_new_tokens=4)

    assert run.model.config.model_type == "zamba2" and run.report["train"]["steps"] == 3
    assert run.after["loss"] < run.before["loss"]
    assert run.evaluate(held_out).metrics == pytest.approx(run.after, abs=1e-5)
    # At the profile's learning rate, bf16 would leave most weights as they were.
    base, trained = (load_file(Path(folder, "model.safetensors")) for folder in (model, run.folder / "model"))
    name = "model.layers.0.mamba.in_proj.weight"
    assert trained[name].dtype == torch.float32 and (trained[name] != base[name]).float().mean() > 0.99
    prompts = ["Hi", "A longer question than that?"]
    alone = [generate(run.model, run.tokenizer, [prompt], max_new_tokens=4)[0] for prompt in prompts]
    assert generate(run.model, run.tokenizer, prompts, max_new_tokens=4) == alone
