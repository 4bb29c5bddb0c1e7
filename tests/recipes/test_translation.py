"""The translation recipe on a tiny Qwen2."""

import json
from pathlib import Path

import pytest
import torch
from bitsandbytes.nn import Linear4bit
from safetensors.torch import load_file
from tiny import save_tiny_model

from ft_notebooks import runs
from ft_notebooks.errors import InputError
from ft_notebooks.recipes import translation

PAIRS = [
    {"text": f"Crate {number} is full.", "translation": f"Krat {number} is vol."} for number in range(20)
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("translation")
    (folder / "pairs.json").write_text(json.dumps(PAIRS))
    return translation.train(
        folder / "pairs.json",
        profile="full",
        model=save_tiny_model(folder / "qwen2", "qwen2"),
        out=folder / "run",
        source_language="en",
        target_language="Dutch",
        max_steps=3,
        max_new_tokens=5,
    )


def test_the_full_profile_trains_fp32_adapters_on_nf4_weights(run):
    quantised = [module for module in run.model.modules() if isinstance(module, Linear4bit)]
    assert len(quantised) == 14
    assert all(
        each.weight.quant_state.quant_type == "nf4" and each.weight.quant_state.nested for each in quantised
    )
    config = run.model.peft_config["default"]
    assert (config.r, config.lora_alpha, config.lora_dropout) == (32, 64, 0.02)
    adapters = load_file(run.folder / "model" / "adapter_model.safetensors")
    assert len(adapters) == 28 and all(
        each.dtype == torch.float32 and each.any() for each in adapters.values()
    )
    assert run.after["loss"] < run.before["loss"]


def test_scores_come_with_signatures_and_survive_reloading(run):
    assert (
        "nc:6" in run.report["notes"]["chrf_signature"] and "tok:13a" in run.report["notes"]["bleu_signature"]
    )
    asked = {sample["prompt"] for sample in run.report["samples"]["after"]}
    again = runs.load_run(run.folder).evaluate([pair for pair in PAIRS if pair["text"] in asked])
    assert again.metrics == pytest.approx(run.after, abs=1e-5)
    assert {"chrf", "bleu", "chrf_of_copying"} <= again.metrics.keys() and run.after["chrf_of_copying"] > 10


def test_a_list_is_asked_in_the_languages_of_the_run(run, monkeypatch):
    asked, real = [], runs.generate
    monkeypatch.setattr(
        runs, "generate", lambda *args, **options: asked.extend(args[2]) or real(*args, **options)
    )
    answers = translation.translate(run, ["Hello.", " ", "{braces}"], max_new_tokens=3)
    prompts = ["Translate from English to Dutch:\nHello.", "Translate from English to Dutch:\n{braces}"]
    assert asked == [[{"role": "user", "content": prompt}] for prompt in prompts]
    assert len(answers) == 3 and answers[1] == ""


def test_a_file_keeps_its_lines_and_is_never_overwritten(run):
    Path("in.txt").write_text("Hello.\r\n\r\nCafé\r\nYes, thanks.", encoding="utf-16", newline="")
    lines = run.predict("in.txt", "out.txt", max_new_tokens=3).read_text("utf-8").split("\n")
    expected = translation.translate(run, ["Hello.", "", "Café", "Yes, thanks."], max_new_tokens=3)
    assert lines == [*(" ".join(text.split()) for text in expected), ""]
    with pytest.raises(InputError, match="in.txt exists already"):
        run.predict("in.txt", "in.txt")


def test_the_full_profile_asks_for_data():
    with pytest.raises(InputError, match="--data"):
        translation.train(profile="full")


def test_languages_that_came_from_the_file_hold_for_later_evaluation(tiny_llama):
    rows = [{**pair, "source_language": "English", "target_language": "Dutch"} for pair in PAIRS]
    run = translation.train(rows, rows[:2], model=tiny_llama, max_steps=1, max_new_tokens=2)
    assert run.evaluate(PAIRS[:2]).metrics == pytest.approx(run.after, abs=1e-5)
