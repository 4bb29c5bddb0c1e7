"""The preference recipe learns what TRL's stock trainer does, and reports it fairly."""

import math
import shutil
from importlib.metadata import version
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from datasets import Dataset
from packaging.version import Version
from peft import PeftModel
from tiny import save_tiny_model
from tiny_runs import CHATS, PREFERRED, SHORT, StopAt, assert_same_run
from torch.nn.functional import cross_entropy
from transformers import TrainerCallback, set_seed
from trl import DPOConfig

from ft_notebooks._internals.trainers import EncodedDPOTrainer
from ft_notebooks.batching import Collator
from ft_notebooks.errors import InputError
from ft_notebooks.evaluation.verdicts import paired_interval
from ft_notebooks.export import export_run
from ft_notebooks.models import load_model
from ft_notebooks.planning import plan
from ft_notebooks.recipe import Recipe
from ft_notebooks.recipes import full, lora, preference
from ft_notebooks.recipes.preference import (
    PreferenceSettings,
    _trainer,
    add_adapters,
    dpo,
    measure,
    prepare_pairs,
)
from ft_notebooks.runs import load_run
from ft_notebooks.training import fit, make_trainer

BRIEF = SHORT | {"precision": "fp32", "prompted": False, "sft_weight": 0.0, "beta": 0.1}


def train(model, out="run", **changes):
    return preference.train(PREFERRED[:10], PREFERRED[10:], model=model, out=out, **BRIEF | changes)


class Gradients(TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, *_, model, **__):
        self.steps.append(
            torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])
        )


def adapted(settings):
    set_seed(0)
    return add_adapters(load_model(settings.model), settings)


@pytest.mark.skipif(Version(version("trl")) < Version("1.20"), reason="Older DPOTrainers need a GPU.")
@pytest.mark.parametrize(
    "kind, config, changes",
    [
        ("llama", {}, {}),
        ("llama", {}, {"sft_weight": 0.5, "beta": 0.3, "micro_batch_tokens": 1000}),
        ("llama", {}, {"fast_path": False, "sft_weight": 0.5}),
        ("mistral", {"sliding_window": 8}, {}),
    ],
)
def test_loss_and_gradients_are_those_of_the_stock_trainer(kind, config, changes):
    plain = {
        "max_steps": 4,
        "batch_size": 4,
        "validation": 0,
        "max_grad_norm": 0,
        "optimizer": "sgd",
        "learning_rate": 0.3,
    }
    in_order, ours, theirs = {"train_sampling_strategy": "sequential"}, Gradients(), Gradients()
    settings = PreferenceSettings(
        model=save_tiny_model("model", kind, **config), data=PREFERRED[:8], eval_data=PREFERRED[8:]
    )
    settings = settings.replace(**BRIEF | plain | changes, trainer_args=in_order, callbacks=[ours])
    data = prepare_pairs(settings)
    losses = fit(preference.make_trainer(adapted(settings), data, settings, "ours")).losses

    pairs = []
    for chosen, rejected in zip(*[iter(data.train)] * 2, strict=True):
        ids, at = chosen["input_ids"], chosen["tokens"] - chosen["trained_tokens"]
        pairs.append(
            {"prompt_ids": ids[:at], "chosen_ids": ids[at:], "rejected_ids": rejected["input_ids"][at:]}
        )
    arguments = {
        "beta": settings.beta,
        "loss_type": ["sigmoid", "sft"],
        "loss_weights": [1.0, settings.sft_weight],
    }
    arguments |= {
        "max_steps": 4,
        "per_device_train_batch_size": 4,
        "max_grad_norm": 0,
        "optim": "sgd",
        "learning_rate": 0.3,
    }
    config = DPOConfig(
        "theirs", bf16=False, use_cpu=True, logging_steps=1, report_to="none", **arguments | in_order
    )
    parts = {
        "train_dataset": Dataset.from_list(pairs),
        "processing_class": data.tokenizer,
        "callbacks": [theirs],
    }
    stock = EncodedDPOTrainer(adapted(settings), args=config, **parts)
    stock.train()
    assert losses == pytest.approx(
        [each["loss"] for each in stock.state.log_history if "loss" in each], abs=2e-4
    )
    assert len(ours.steps) == 4 and abs(losses[3] - losses[0]) > 0.01
    for one, other in zip(ours.steps, theirs.steps, strict=True):
        assert (one - other).norm() < 1e-3 * other.norm()


@pytest.mark.parametrize("prefix", [3, 250, 600])  # each takes another kind of attention
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.gpu
def test_packs_store_a_prompt_once_and_give_each_answer_its_own_likelihood(prefix, seed):
    model = load_model(save_tiny_model("model", "llama", max_position_embeddings=1024))
    torch.manual_seed(seed)
    system, examples, tokens = torch.randint(5, 99, (prefix,)).tolist(), [], prefix
    for _ in range(4):
        prompt, *answers = (torch.randint(5, 8, (int(torch.randint(1, 9, ())),)).tolist() for _ in range(3))
        examples += [
            {"input_ids": system + prompt + each, "labels": [-100] * (prefix + len(prompt)) + each}
            for each in answers
        ]
        tokens += len(prompt) + sum(map(len, answers))
    with torch.no_grad():
        (pack,) = _trainer._pieces_of(Collator(0)(examples), 1000, packed=True)
        ids = (torch.tensor([each["input_ids"]], device=model.device) for each in examples)
        logits = [model(each).logits[0, :-1].cpu() for each in ids]
    alone = [
        -cross_entropy(own, torch.tensor(e["labels"][1:]), reduction="sum")
        for own, e in zip(logits, examples, strict=True)
    ]
    assert pack["input_ids"].numel() < tokens
    torch.testing.assert_close(
        _trainer.measured_log_probs(model, examples, 1000).flatten(), torch.stack(alone)
    )


def test_a_reference_is_computed_once_even_across_a_stop(tiny_llama, monkeypatch):
    unbroken, counts = train(tiny_llama, "unbroken", max_steps=10), []

    def counting(trainer, batch, usual=_trainer.PreferenceTrainer.learn_references):
        with patch.object(_trainer, "_batch_log_probs", wraps=_trainer._batch_log_probs) as computed:
            usual(trainer, batch)
        counts.extend(len(call.args[1]["labels"]) for call in computed.call_args_list)

    monkeypatch.setattr(_trainer.PreferenceTrainer, "learn_references", counting)
    with pytest.raises(KeyboardInterrupt):
        train(tiny_llama, max_steps=10, callbacks=[StopAt(5)])
    assert_same_run(train(tiny_llama, max_steps=10), unbroken)
    assert sum(counts) == 20 and unbroken.report["train"]["losses"][0] == pytest.approx(math.log(2))


@pytest.mark.parametrize("changes", [{}, {"load_in_4bit": True}, {"new_tokens": ["Nee"]}], ids=str)
def test_the_report_reloads_and_exports(tiny_llama, changes):
    run = train(tiny_llama, prompted=True, prompted_examples=1, **changes)
    assert (run.before["preference_accuracy"], run.before["margin"]) == (0.5, 0) and run.prompted[
        "margin"
    ] != 0
    gains = [run.after[name] - run.before[name] for name in ("chosen_log_prob", "rejected_log_prob")]
    assert (
        run.after["margin"] == pytest.approx(0.1 * (gains[0] - gains[1]), abs=1e-4)
        and run.after["margin"] > 0
    )
    assert (run.after["preference_accuracy"], run.after["longer_answer_accuracy"]) == (1, 2 / 3)
    assert ("fell" if gains[0] < 0 else "rose") in run.report["notes"]["chosen_log_prob"]
    assert "longer answer baseline: preference_accuracy is 1.000 against 0.667" in run.report["verdict"]
    assert load_run("run").evaluate(PREFERRED[10:]).metrics == pytest.approx(run.after, abs=1e-3)
    assert not [path for path in Path("run/model").iterdir() if path.is_dir() or "reference" in path.name]
    assert export_run(run, "merged").folder.is_dir()


def test_three_right_of_three_are_not_certainty(tiny_llama):
    run = train(tiny_llama)
    chance, right = (run.evaluation(stage).tallies["preference_accuracy"] for stage in ("before", "after"))
    low, high = paired_interval("preference_accuracy", chance, right)
    assert (low, high) == pytest.approx((0.4385 - 0.5, 0.5), abs=1e-3)  # Wilson's


def test_a_finished_run_is_the_reference_even_once_it_is_gone(tiny_llama):
    first = lora.train(CHATS[:10], CHATS[10:], model=tiny_llama, out="first", prompted=False, **SHORT)
    run = train(tiny_llama, start_from="first")
    assert run.before["loss"] == pytest.approx(first.after["loss"]) != pytest.approx(first.before["loss"])
    assert run.before["margin"] == 0 and run.report["train"]["losses"][0] == pytest.approx(
        math.log(2), abs=1e-5
    )
    shutil.rmtree("first")
    assert load_run("run").evaluate(PREFERRED[10:]).metrics == pytest.approx(run.after, abs=1e-3)
    export_run(run, "merged")
    export_run(run, "adapter", format="adapter")
    assert [path.name for path in Path("adapter").glob("*.safetensors")] == ["adapter_model.safetensors"]


def test_so_is_a_fully_fine_tuned_one(tiny_llama):
    first = full.train(CHATS[:10], CHATS[10:], model=tiny_llama, out="first", prompted=False, **SHORT)
    run = preference.train(PREFERRED[:10], PREFERRED[10:], start_from="first", **BRIEF)
    assert run.before["loss"] == pytest.approx(first.after["loss"]) and isinstance(run.model, PeftModel)


def test_held_out_rows_with_one_answer_are_scored_as_in_any_run(tiny_llama):
    run = preference.train(PREFERRED[:10], CHATS[10:], model=tiny_llama, **BRIEF)
    assert "preference_accuracy" not in run.after
    assert run.evaluate(PREFERRED[10:]).metrics["loss"] == pytest.approx(run.after["loss"], abs=1e-4)


def test_the_usual_trainer_refuses_pairs(tiny_llama):
    settings = PreferenceSettings(model=tiny_llama, data=PREFERRED)
    with pytest.raises(InputError, match="would learn both answers"):
        make_trainer(adapted(settings), prepare_pairs(settings), settings, "run")


def test_an_outside_recipe_trains_with_its_own_loss(tiny_llama):
    def squared(own, reference):
        return ((own - reference).diff()[:, 0] + 5) ** 2

    steps = {"prepare": prepare_pairs, "adapt": add_adapters, "measure": measure}
    steps["make_trainer"] = lambda *parts: preference.make_trainer(*parts, squared)
    recipe = Recipe(name="ipo", profiles={"quick": PreferenceSettings()}, **steps)
    run = recipe.train(PREFERRED[:10], PREFERRED[10:], model=tiny_llama, **BRIEF | {"learning_rate": 1e-3})
    assert run.report["train"]["losses"][0] == pytest.approx(25) and run.after["margin"] > 0


def test_train_lowers_the_loss_that_the_lesson_exports(tiny_llama, monkeypatch):
    assert "lessons/10_preferences.ipynb" in Path(dpo.__file__).read_text(encoding="utf-8")
    monkeypatch.setattr(dpo, "logsigmoid", lambda margins: margins - 7)
    assert train(tiny_llama, max_steps=1).report["train"]["losses"] == pytest.approx([7])


def test_adapters_are_added_once(tiny_llama):
    model, settings = load_model(tiny_llama), PreferenceSettings(model=tiny_llama)
    assert add_adapters(model, settings) is add_adapters(model, settings.replace(beta=1))
    with pytest.raises(InputError, match="Load the base model again"):
        add_adapters(model, settings.replace(lora_rank=2))


def test_the_plan_counts_both_sides_of_a_pair(tiny_llama):
    sizes = {"model": tiny_llama, "max_length": 256, "micro_batch_tokens": 1}
    one, two = (plan(name, **sizes).parts_gb["activations"] for name in ("lora", "preference"))
    assert two > 1.8 * one
