"""What only a card would meet in training, brought about on a CPU."""

import math
import shutil
import weakref
from types import SimpleNamespace

import pytest
import torch
from tiny_runs import CHATS, StopAt, save_bases, train
from transformers import AutoConfig, TrainerCallback

from ft_notebooks import models, runtime
from ft_notebooks.batching import Collator, attention, micro_batches
from ft_notebooks.errors import InputError
from ft_notebooks.models import fused
from ft_notebooks.planning import plan
from ft_notebooks.preparation import prepare_data
from ft_notebooks.qlora import add_adapters, load_base
from ft_notebooks.recipes import RECIPES, find_recipe
from ft_notebooks.settings import LoraSettings
from ft_notebooks.training import fit, make_trainer
from ft_notebooks.training.trainers import ChatTrainer, FastSteps

BRIEF = {"max_steps": 3, "prompted": False}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return save_bases(tmp_path_factory.mktemp("bases"), dropout=0.0)


def trainer_for(name, **changes):
    given = {"max_steps": 8, "batch_size": 2, "validation": 0, "precision": "fp32", "learning_rate": 1e-2}
    settings = LoraSettings(model=name, data=CHATS[:10], eval_data=CHATS[10:], **given | changes)
    return make_trainer(add_adapters(load_base(settings), settings), prepare_data(settings), settings, "run")


@pytest.mark.parametrize("case", ["lora", "seq2seq", "router"])
def test_a_trial_that_agrees_changes_nothing(case, bases, monkeypatch):
    usual = train(case, bases, "usual", **BRIEF).report["train"]
    monkeypatch.setattr(FastSteps, "_is_proven_device", lambda self: False)
    tried = train(case, bases, "tried", **BRIEF).report["train"]
    assert (tried["losses"], tried["path"]) == (usual["losses"], usual["path"]) and "fast path" in tried[
        "path"
    ]


def broken_kernel(*_):
    raise RuntimeError("no kernel image is available")


def wrong_slopes(ctx, outer, usual=fused._Gated.backward):
    return usual(ctx, 3 * outer)


@pytest.mark.parametrize(
    "owner, name, fault, said",
    [
        (fused._Gated, "forward", staticmethod(broken_kernel), "no kernel image"),
        (fused._Gated, "backward", staticmethod(wrong_slopes), "gradients were off"),
        (
            fused._Normed,
            "forward",
            staticmethod(lambda ctx, *given, usual=fused._Normed.forward: 9 * usual(ctx, *given)),
            "its loss was",
        ),
    ],
    ids=["failure", "gradients", "loss"],
)
def test_a_trial_that_does_not_leads_to_the_stock_path(
    tiny_llama, monkeypatch, capsys, owner, name, fault, said
):
    torch.manual_seed(0)
    stock = trainer_for(tiny_llama, fast_path=False, max_steps=2, trainer_args={"save_strategy": "no"})
    expected = fit(stock).losses
    monkeypatch.setattr(FastSteps, "_is_proven_device", lambda self: False)
    monkeypatch.setattr(owner, name, fault)
    torch.manual_seed(0)
    history = fit(trainer_for(tiny_llama, max_steps=2))
    assert history.losses == pytest.approx(expected) and "failed a trial" in history.path
    assert said in str(capsys.readouterr())


def test_router_packs_need_no_mask(bases, monkeypatch):
    layouts, usual = [], attention.Layout.__call__
    monkeypatch.setattr(
        attention.Layout,
        "__call__",
        lambda self, *given: layouts.append(torch.is_grad_enabled()) or usual(self, *given),
    )
    assert "packing" in train("router", bases, "run", **BRIEF).report["train"]["path"] and any(layouts)


def in_fp16(name, overflowing_steps):
    """Accelerate gives a CPU no gradient scaler, so this does."""
    trainer = trainer_for(name)
    trainer.model.get_base_model().model.embed_tokens.half()
    trainer.args.fp16, trainer.accelerator.native_amp = True, True
    trainer.accelerator.state._mixed_precision = "fp16"
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu")
    layer, weights = trainer.model.get_base_model().model.layers[0].mlp, []

    def overflow(_, __, output):
        assert output.dtype == torch.float16 or not torch.is_grad_enabled()
        return output * 6e4 * 6e4 if trainer.state.global_step + 1 in overflowing_steps else output

    class Note(TrainerCallback):
        def on_step_end(self, *_, **__):
            weights.append(layer.up_proj.lora_B["default"].weight.detach().clone())

    layer.register_forward_hook(overflow)
    trainer.add_callback(Note())
    return trainer, weights


@pytest.fixture
def fresh_accelerator():
    from accelerate.state import AcceleratorState

    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def test_an_overflow_in_fp16_costs_one_step(tiny_llama, capsys, fresh_accelerator):
    trainer, weights = in_fp16(tiny_llama, {3, 4})
    history = fit(trainer)
    losses = history.losses
    assert history.skipped_steps == [3, 4] and trainer.accelerator.scaler.get_scale() == 256
    moved = [not torch.equal(one, other) for one, other in zip(weights, weights[1:], strict=False)]
    assert moved == [True, False, False, True, True, True, True]
    assert all(map(math.isfinite, losses)) and losses[1] == losses[2] == losses[3] > losses[-1]
    assert "Step 3 overflowed in fp16" in str(capsys.readouterr())


def test_many_end_the_run_with_advice_that_a_t4_can_follow(tiny_llama, fresh_accelerator):
    with pytest.raises(InputError, match=r"at step 6.*\(--precision\) set to fp32"):
        fit(in_fp16(tiny_llama, range(2, 9))[0])


def test_a_resumed_optimizer_is_no_longer_marked_as_paged(bases):
    class Mark(TrainerCallback):
        def on_step_end(self, *_, optimizer, **__):
            for state in optimizer.state.values():
                state["exp_avg"].is_paged = True

    class Look(TrainerCallback):
        def on_step_begin(self, *_, optimizer, **__):
            self.marks = {getattr(state["exp_avg"], "is_paged", None) for state in optimizer.state.values()}

    with pytest.raises(KeyboardInterrupt):
        train("lora", bases, "run", callbacks=[Mark(), StopAt(2)], **BRIEF)
    train("lora", bases, "run", callbacks=[look := Look()], **BRIEF)
    assert look.marks == {False}


def test_arguments_that_another_library_rewrites_are_put_back_or_refused(tiny_llama, monkeypatch, capsys):
    usual, changes = ChatTrainer.__init__, {"gradient_accumulation_steps": 2, "weight_decay": 0.001}
    monkeypatch.setattr(
        ChatTrainer,
        "__init__",
        lambda self, **given: (usual(self, **given), vars(self.args).update(changes))[0],
    )
    history = fit(trainer_for(tiny_llama, max_steps=None, epochs=1))
    assert history.steps == 5 and "gradient_accumulation_steps to 2. It is 1 again" in capsys.readouterr().out
    changes["bf16"] = True
    with pytest.raises(InputError, match="made the trainer compute in bf16"):
        trainer_for(tiny_llama)


def test_short_sources_with_long_targets_keep_to_the_targets_budget():
    examples = [{"input_ids": [5] * (3 + at % 2), "labels": [6] * (100 - 10 * at)} for at in range(8)]
    pieces = micro_batches(Collator(0)(examples), 5120, encoder_decoder=True, max_target_tokens=200)
    assert max(piece["labels"].numel() for piece in pieces) <= 200
    assert sum(int(piece["attention_mask"].sum()) for piece in pieces) == 28


@pytest.mark.parametrize("name", RECIPES)
def test_a_cards_profiles_measure_a_sample_and_do_not_dequantise_for_a_few_tokens(name):
    for profile in find_recipe(name).profiles.keys() - {"quick"}:
        settings = find_recipe(name).profiles[profile]
        assert (settings.max_eval_rows or (settings.held_out if settings.held_out >= 1 else math.inf)) <= 500
        assert (
            not getattr(settings, "load_in_4bit", False)
            or max(settings.micro_batch_tokens, settings.max_length) >= 2048
        )


def test_the_plan_counts_on_measuring(tiny_llama):
    sizes = {"model": tiny_llama, "memory_gb": 16, "max_length": 64, "micro_batch_tokens": 64}
    short, long = (plan("lora", **sizes, max_new_tokens=each).parts_gb for each in (1, 1001))
    assert long["measuring"] - short["measuring"] == pytest.approx(48 * 1000 * 2 * 2 * 32 * 2 / 1e9)


@pytest.mark.parametrize("planned, placed", [(None, {"": 0}), (8e9, {"": 0}), (14e9, "auto")])
def test_a_model_is_spread_over_cards_only_if_one_is_too_small(monkeypatch, tiny_llama, planned, placed):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(models, "card_bytes", lambda card: 16e9)
    monkeypatch.setattr(models, "planned_bytes", SimpleNamespace(get=lambda: planned))
    tiny, large = AutoConfig.from_pretrained(tiny_llama), AutoConfig.for_model("llama")
    assert models._device_map("cuda", lambda: models._bytes_needed(tiny, torch.float32, False)) == placed
    assert (
        planned
        or models._device_map("cuda", lambda: models._bytes_needed(large, torch.bfloat16, False)) == "auto"
    )


def test_a_card_that_pytorch_cannot_see_is_mentioned(bases, monkeypatch, capsys):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(runtime, "shutil", SimpleNamespace(which=lambda name: name))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    train("lora", bases, "run", device="auto", **BRIEF)
    assert "NVIDIA card" in str(capsys.readouterr())


@pytest.mark.parametrize("in_4_bits", [False, True])
@pytest.mark.parametrize("factor, dtype", [(1, torch.float16), (1e4, torch.float32)])
def test_a_model_with_no_room_in_fp16_takes_fp32(tiny_llama, monkeypatch, factor, dtype, in_4_bits):
    model = models.load_model(tiny_llama)
    with torch.no_grad():
        for layer in (model.model.layers[1].mlp.up_proj, model.model.layers[1].mlp.gate_proj):
            layer.weight *= factor
    shutil.copytree(tiny_llama, "model")
    model.save_pretrained("model")
    monkeypatch.setattr(runtime, "cpu_precisions", lambda: ["fp16", "fp32"])
    settings = LoraSettings(model="model", data=CHATS[:10], eval_data=CHATS[10:], load_in_4bit=in_4_bits)
    base = load_base(settings)
    assert base.dtype == getattr(base.model.layers[0].mlp.up_proj, "compute_dtype", dtype) == dtype
    assert load_base(settings.replace(precision="fp16")).dtype == torch.float16
    if dtype == torch.float32:
        trainer = make_trainer(add_adapters(base, settings), prepare_data(settings), settings, "run")
        assert not trainer.args.fp16


def test_the_trial_is_kept_out_of_a_count_of_activations(tiny_llama, monkeypatch):
    def kept():
        sizes, trainer = [], trainer_for(tiny_llama, max_steps=1)
        with torch.autograd.graph.saved_tensors_hooks(
            lambda each: sizes.append(each.nbytes) or each, lambda each: each
        ):
            fit(trainer)
        shutil.rmtree("run")
        return sum(sizes)

    usual = kept()
    monkeypatch.setattr(FastSteps, "_is_proven_device", lambda self: False)
    assert kept() == usual > 0


@pytest.mark.parametrize("case", ["lora", "router"])
@pytest.mark.parametrize("kind", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_a_stopped_run_leaves_no_model_behind_even_while_its_error_is_kept(case, kind, bases):
    class Stop(TrainerCallback):
        def on_step_begin(self, _, state, *__, model, **___):
            self.weights = weakref.ref(model.get_input_embeddings().weight)
            if state.global_step:
                raise kind

    with pytest.raises((KeyboardInterrupt, InputError)) as kept:
        train(case, bases, "run", callbacks=[stop := Stop()], **BRIEF)
    assert kept.value.__traceback__ and stop.weights() is None
