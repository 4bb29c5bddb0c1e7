"""Losses, gradients and generation against one-example-at-a-time references."""

from unittest.mock import patch

import pytest
import torch
from tiny import save_tiny_model, sums
from transformers import AutoModelForCausalLM

from ft_notebooks.batching import Collator
from ft_notebooks.errors import InputError
from ft_notebooks.evaluation import Comparison, Evaluation, held_out_loss
from ft_notebooks.generation import generate
from ft_notebooks.models import load_model, trainable_summary
from ft_notebooks.preparation import prepare_data
from ft_notebooks.qlora import add_adapters, load_base
from ft_notebooks.recipes import full
from ft_notebooks.settings import LoraSettings, Settings
from ft_notebooks.templates import IGNORED, load_tokenizer
from ft_notebooks.training import fit, make_trainer


@pytest.fixture
def settings(tiny_llama):
    return Settings(model=tiny_llama, data=sums(8), held_out=2, batch_size=6, max_steps=1, device="cpu")


def reference_loss(model, examples):
    total = tokens = 0
    for example in examples:
        count = sum(label != IGNORED for label in example["labels"])
        total, tokens = total + model(**Collator(0)([example])).loss * count, tokens + count
    return total / tokens


@pytest.mark.parametrize("micro_batch_tokens, checkpointing", [(1, False), (110, True), (9999, False)])
def test_the_update_does_not_depend_on_how_a_step_is_cut(settings, micro_batch_tokens, checkpointing):
    plain_descent = {"optimizer": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "schedule": "constant"}
    settings = settings.replace(
        micro_batch_tokens=micro_batch_tokens, activation_checkpointing=checkpointing, **plain_descent
    )
    data, model, reference = prepare_data(settings), full.load_base(settings), full.load_base(settings)
    (loss := reference_loss(reference, data.train)).backward()

    trainer = make_trainer(model, data, settings, "run")
    assert fit(trainer).losses == pytest.approx([loss.item()], abs=1e-4)
    assert trainer.throughput.tokens == sum(len(ids) for ids in data.train["input_ids"])
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(theirs - ours, theirs.grad, atol=1e-5, rtol=1e-3)


def test_held_out_loss_is_the_mean_per_trained_token(settings):
    data, model = prepare_data(settings), full.load_base(settings).train()
    assert held_out_loss(model, data.train) == pytest.approx(
        reference_loss(model, data.train).item(), abs=1e-5
    )
    assert model.training


def test_a_model_that_pads_with_its_stop_token_learns_to_stop(tiny_llama):
    rows = [{"question": f"Crate {number}?", "answer": "Full."} for number in range(24)]
    run = full.train(rows, model=tiny_llama, max_steps=40, batch_size=2, learning_rate=3e-3, max_new_tokens=8)
    assert run.tokenizer.pad_token == run.tokenizer.eos_token
    assert (run.before["stop_rate"], run.after["stop_rate"], run.generate("Crate 99?")) == (0, 1, "Full.")


def test_batched_generation_is_greedy_and_in_order():
    name = save_tiny_model("model", "llama", initializer_range=0.5)
    model, tokenizer = load_model(name), load_tokenizer(name)
    prompts = ["Hi", "A much longer question than that one?", "Де клей?"]
    alone = [generate(model, tokenizer, [prompt], max_new_tokens=6)[0] for prompt in prompts]
    model.generation_config.update(do_sample=True, repetition_penalty=9.0)
    assert generate(model, tokenizer, prompts, max_new_tokens=6) == alone and len(set(alone)) == 3


def test_nothing_trainable_is_an_error(settings):
    with pytest.raises(InputError, match="Nothing in this model is trainable"):
        make_trainer(full.load_base(settings).requires_grad_(False), prepare_data(settings), settings, "run")


def test_nf4_weights_are_counted_whole_and_adapters_stay_fp32_under_bf16(settings):
    model = add_adapters(
        load_base(qlora := LoraSettings(model=settings.model, load_in_4bit=True, lora_rank=2)), qlora
    )
    summary = trainable_summary(model)
    assert summary.total - summary.trainable == load_model(settings.model).num_parameters()
    make_trainer(model, prepare_data(settings), settings.replace(precision="bf16"), "run")
    assert {weight.dtype for weight in model.parameters() if weight.requires_grad} == {torch.float32}


def test_a_loss_that_is_not_a_number_stops_the_run(settings):
    model = full.load_base(settings)
    model.model.norm.weight.data.fill_(float("nan"))
    with pytest.raises(InputError, match="nan at step 1"):
        fit(make_trainer(model, prepare_data(settings), settings, "run"))


def test_trainer_arguments_pass_through(settings):
    data, model = prepare_data(settings), full.load_base(settings)
    assert (
        make_trainer(model, data, settings.replace(trainer_args={"adam_beta2": 0.9}), "run").args.adam_beta2
        == 0.9
    )
    with pytest.raises(InputError, match="warmup_ratio"):
        make_trainer(model, data, settings, "run", warmup_ratio=0.1)


def test_model_output_stays_text_in_a_comparison():
    sample = {"prompt": "<b>", "reference": "&", "output": "<script>\x1b[2J", "stopped": False}
    comparison = Comparison(*[Evaluation({"loss": 1.0}, [sample])] * 2)
    assert "<script>" not in comparison._repr_html_() and "&lt;script&gt;" in comparison._repr_html_()
    assert "\x1b" not in repr(comparison) and "[did not stop]" in repr(comparison)


def test_a_run_shorter_than_its_warm_up_still_learns(tiny_llama, capsys):
    run = full.train(
        sums(8), model=tiny_llama, max_steps=1, warmup=100, learning_rate=1.5e-4, max_new_tokens=1
    )
    assert (
        run.after["loss"] < run.before["loss"] - 0.01
        and "warm-up is 0 steps, not 100" in capsys.readouterr().out
    )


def test_no_helper_loads_t5_in_fp16():
    with pytest.raises(InputError, match="overflows in fp16"):
        load_model("google/flan-t5-small", dtype=torch.float16)


@pytest.mark.parametrize("trusted", [False, True])
def test_kernels_come_from_the_hub_only_if_remote_code_is_trusted(tiny_llama, trusted):
    with (
        patch.object(AutoModelForCausalLM, "from_pretrained", side_effect=KeyboardInterrupt) as load,
        pytest.raises(KeyboardInterrupt),
    ):
        load_model(tiny_llama, trust_remote_code=trusted)
    assert (load.call_args.kwargs.get("use_kernels") is False) != trusted


def test_the_launchers_precision_does_not_overrule_the_settings(settings, monkeypatch, capsys):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    trainer = make_trainer(full.load_base(settings), prepare_data(settings), settings, "run")
    assert trainer.accelerator.mixed_precision == "no" and "bf16 is not used" in capsys.readouterr().out
