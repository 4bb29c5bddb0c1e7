"""The fast path against the model's own forward pass, one example at a time."""

import copy
import random

import pytest
import torch
from tiny import chat, save_tiny_model
from tiny_architectures import ARCHITECTURES, EXPERTS, load_in, with_lora

from ft_notebooks.batching import Collator, attention, pack_batch, pack_of
from ft_notebooks.models import load_model, loss
from ft_notebooks.models.fast_path import longest_measured_packed, why_not_packed
from ft_notebooks.models.fused import fused_layers
from ft_notebooks.planning.preflight import plan_training
from ft_notebooks.preparation import prepare_data
from ft_notebooks.runtime import detect_runtime
from ft_notebooks.settings import Settings
from ft_notebooks.templates import IGNORED
from ft_notebooks.training import fit, make_trainer

ROWS = [chat(f"Say it back to me: {'la ' * size}", "la " * size + "done") for size in (9, 1, 4, 2, 6)]


def assert_one_step_is_exact(model, settings):
    """Plain descent at a rate of 1 moves each weight by exactly its gradient."""
    settings = settings.replace(optimizer="sgd", learning_rate=1.0, max_grad_norm=0, schedule="constant")
    data, reference = prepare_data(settings), copy.deepcopy(model).train()
    counts = [sum(label != IGNORED for label in labels[1:]) for labels in data.train["labels"]]
    expected = 0
    for example, count in zip(data.train, counts, strict=True):
        part = reference(**attention.placed(Collator(0)([example]), model.device), use_cache=False).loss
        part = part * count / sum(counts)
        part.backward()
        expected += part.item()

    usual = model.config._attn_implementation
    assert fit(make_trainer(model, data, settings, "run")).losses == pytest.approx([expected], abs=1e-4)
    assert model.config._attn_implementation == usual
    pairs = [
        pair
        for pair in zip(model.parameters(), reference.parameters(), strict=True)
        if pair[1].grad is not None
    ]
    assert max(theirs.grad.abs().max() for _, theirs in pairs) > 1e-3
    for ours, theirs in pairs:
        torch.testing.assert_close(theirs - ours, theirs.grad, atol=2e-5, rtol=2e-3)


def one_step(model, **changes):
    basics = {
        "data": ROWS,
        "eval_data": [chat("Hi", "Yes")],
        "precision": "fp32",
        "batch_size": 5,
        "micro_batch_tokens": 110,
    }
    return Settings(model=model, max_steps=1, max_length=200, **(basics | changes))


@pytest.mark.parametrize("kind, config, reason", ARCHITECTURES, ids=[each[0] for each in ARCHITECTURES])
@pytest.mark.gpu
def test_loss_and_gradients_match_for_each_architecture(kind, config, reason, capsys):
    name = save_tiny_model("model", kind, initializer_range=0.1, **config)
    assert_one_step_is_exact(load_model(name), one_step(name))
    said = capsys.readouterr().out
    assert reason in said if reason else "grouped by length" not in said


@pytest.mark.parametrize("load_in_4bit", [False, True])
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.gpu
def test_lora_matches_peft(load_in_4bit, checkpointing, monkeypatch):
    monkeypatch.setattr(loss, "chunk_size", lambda device: 7)
    name = save_tiny_model("model", "qwen2", initializer_range=0.1)
    model = with_lora(load_in(name, load_in_4bit=load_in_4bit))
    assert_one_step_is_exact(model, one_step(name, activation_checkpointing=checkpointing))


@pytest.mark.parametrize("block, longest", [(5, 512), (64, 0)], ids=["several blocks", "long examples"])
def test_each_kind_of_attention_matches(tiny_llama, monkeypatch, block, longest):
    monkeypatch.setattr(attention, "QUERY_BLOCK", block)
    monkeypatch.setattr(attention, "LONGEST", longest)
    assert_one_step_is_exact(load_model(tiny_llama), one_step(tiny_llama, activation_checkpointing=True))


def test_an_expert_balance_loss_is_added_once(capsys):
    name = save_tiny_model("model", "mixtral", **EXPERTS | {"router_aux_loss_coef": 0.5})
    settings = one_step(name, micro_batch_tokens=9999, trainer_args={"router_aux_loss_coef": 0.25})
    model, data = load_model(name), prepare_data(settings)
    batch = Collator(0)(list(data.train))
    expected = model(**batch).loss + 0.25 * model(**batch, output_router_logits=True).aux_loss
    assert fit(make_trainer(model, data, settings, "run")).losses == pytest.approx(
        [expected.item()], abs=1e-4
    )
    assert "balance loss" in capsys.readouterr().out


@pytest.mark.gpu
def test_trained_tokens_inside_the_shared_prefix_count_once_per_example(tiny_llama, monkeypatch):
    monkeypatch.setattr(loss, "chunk_size", lambda device: 7)
    settings = one_step(tiny_llama, data=[*ROWS[:4], ROWS[1]], train_on_prompts=True)
    assert_one_step_is_exact(load_model(tiny_llama), settings)


def test_lora_dropout_gives_pefts_gradients_for_the_same_draws(tiny_llama):
    model = with_lora(load_model(tiny_llama), dropout=0.3).train()
    ids, weights = torch.arange(3, 20)[None], [each for each in model.parameters() if each.requires_grad]

    def gradients():
        torch.manual_seed(0)
        return torch.autograd.grad(model(input_ids=ids, labels=ids).loss, weights)

    with fused_layers(model):
        ours = gradients()
    torch.testing.assert_close(ours, gradients())


@pytest.mark.parametrize("load_in_4bit", [False, True])
@pytest.mark.gpu
def test_mixed_precision_stays_close_to_fp32(tiny_llama, load_in_4bit):
    losses = []
    for precision, dtype in [("fp32", torch.float32), ("bf16", torch.bfloat16)]:
        torch.manual_seed(0)
        model = with_lora(load_in(tiny_llama, dtype=dtype, load_in_4bit=load_in_4bit))
        settings = one_step(tiny_llama, precision=precision, learning_rate=1e-2).replace(max_steps=3)
        trainer = make_trainer(model, prepare_data(settings), settings, precision)
        losses.append(fit(trainer).losses)
        assert trainer.packed
    assert losses[1] == pytest.approx(losses[0], abs=0.03) and losses[0][0] - losses[0][-1] > 0.1


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("prefix, lengths", [(0, [70]), (9, [3, 40, 17]), (0, [600, 5]), (300, [3, 9, 5, 7])])
def test_attention_in_16_bits_is_that_of_each_example_alone(prefix, lengths, dtype):
    torch.manual_seed(0)
    pack = pack_of([torch.tensor([0] * prefix + [own] * own) for own in lengths])
    layout, device = attention.Layout(pack["places"], pack["lengths"]), detect_runtime().device
    given = [torch.randn(pack["input_ids"].numel(), heads, 64).to(dtype) for heads in (6, 2, 2)]
    slopes = torch.randn(given[0].shape)

    def outcome(attend, *where):
        inputs = [each.detach().to(*where).requires_grad_() for each in given]
        output = attend(*inputs).cpu().double()
        return [output, *(each.cpu().double() for each in torch.autograd.grad(output, inputs, slopes))]

    def alone(*inputs):
        examples = ([each[places][None] for each in inputs] for places in layout.examples)
        return torch.cat([attention._causal(*each, 0.125, 0) for each in examples])[layout.owners]

    found = outcome(lambda *inputs: layout(*inputs, 0.125, 0), device)
    for ours, exact in zip(found, outcome(alone, torch.float64), strict=True):
        assert (ours - exact).norm() < 2 * torch.finfo(dtype).eps * exact.norm()


def test_logits_altered_without_a_word_in_the_config_are_noticed(tiny_llama):
    model, ids = load_model(tiny_llama), torch.arange(3, 20)[None]
    model.register_forward_hook(lambda _, __, output: type(output)(logits=output.logits * 9))
    expected = torch.nn.functional.cross_entropy(model(ids).logits[0, :-1], ids[0, 1:], reduction="sum")
    torch.testing.assert_close(loss.summed_loss(model, {"input_ids": ids, "labels": ids}), expected)


@pytest.mark.parametrize(
    "kind, config", [("llama", {}), ("granite", {"logits_scaling": 3.0}), ("cohere", {})]
)
def test_the_head_never_scores_more_than_a_chunk(kind, config):
    model, ids, sizes = load_model(save_tiny_model("model", kind, **config)), torch.arange(600)[None], []
    usual = model.lm_head.forward
    model.lm_head.forward = lambda hidden: sizes.append(hidden.shape[:-1].numel()) or usual(hidden)
    loss.summed_loss(model, {"input_ids": ids, "labels": ids}).backward()
    assert max(sizes) == 256 and sum(sizes) == 599 + 1


def test_the_variable_length_kernel_is_told_where_examples_end(tiny_llama, monkeypatch):
    def stand_in(query, key, value, ends, key_ends, longest, longest_key, window_size):
        assert window_size == (-1, 0) and ends.dtype == torch.int32 and longest == ends.diff().max()
        example = torch.bucketize(torch.arange(len(query)), ends, right=True)
        heads = (each.transpose(0, 1) for each in (query, key, value))
        mask = (example[:, None] == example).tril()
        return torch.nn.functional.scaled_dot_product_attention(*heads, mask, enable_gqa=True).transpose(0, 1)

    asked = []
    monkeypatch.setattr(attention, "_on_cpu", attention._on_card)
    monkeypatch.setattr(attention, "_varlen_kernel", lambda *_: asked.append(True) or stand_in)
    assert_one_step_is_exact(load_model(tiny_llama), one_step(tiny_llama))
    assert asked


@pytest.mark.parametrize("seed", range(30))
def test_packs_hold_every_example_once_and_keep_to_the_budget(seed):
    chance = random.Random(seed)
    prefix, budget = [1] * chance.randint(0, 12), chance.randint(1, 40)
    inputs = [prefix + chance.choices([2, 3], k=chance.randint(1, 9)) for _ in range(chance.randint(1, 9))]
    examples = [
        {"input_ids": ids, "labels": [chance.choice([each, IGNORED]) for each in ids]} for ids in inputs
    ]
    found, trained = [], 0
    for pack in pack_batch(Collator(0)(examples), budget):
        assert pack["input_ids"].numel() <= budget or len(pack["lengths"]) == 1
        for places in pack["places"].split(pack["lengths"].tolist()):
            assert pack["position_ids"][0, places].tolist() == list(range(len(places)))
            found.append(pack["input_ids"][0, places].tolist())
        trained += len(pack["targets"])
    # An example ends at the token that predicts its last trained one.
    ends = [
        max([1, *(at for at, label in enumerate(each["labels"]) if label != IGNORED)]) for each in examples
    ]
    assert sorted(found) == sorted(ids[:end] for ids, end in zip(inputs, ends, strict=True))
    assert trained == sum(label != IGNORED for each in examples for label in each["labels"][1:])


@pytest.mark.parametrize("budget", [110, 9999])
@pytest.mark.gpu
def test_a_cards_padded_attention_matches(tiny_llama, monkeypatch, budget):
    monkeypatch.setattr(attention, "_on_cpu", attention._on_card)
    rows = [*ROWS, chat("Say it back to me: " + "la " * 40, "done")]
    settings = one_step(tiny_llama, data=rows, batch_size=6, micro_batch_tokens=budget)
    assert_one_step_is_exact(load_model(tiny_llama), settings)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.gpu
def test_a_long_prefix_is_computed_once_in_a_step_and_is_planned_for(tiny_llama, monkeypatch, checkpointing):
    packs, real = [], attention._with_mask
    monkeypatch.setattr(
        attention, "_with_mask", lambda layout, *rest: packs.append(layout) or real(layout, *rest)
    )
    system = " ".join(f"tool{number}" for number in range(60))
    settings = one_step(
        tiny_llama, system=system, micro_batch_tokens=300, activation_checkpointing=checkpointing
    )
    settings = settings.replace(max_length=1000)
    assert_one_step_is_exact(load_model(tiny_llama), settings)
    _, job = plan_training(load_model(tiny_llama), prepare_data(settings), settings)
    assert job.prefix > settings.micro_batch_tokens and len(packs[-1].lengths) == 5
    assert len(packs[-1].owners) <= job.tokens


def test_a_layer_of_the_users_own_is_packed_only_if_it_says_so(tiny_llama):
    class Doubled(torch.nn.Module):
        def forward(self, x):
            return 2 * x

    model = load_model(tiny_llama)
    model.model.norm = Doubled()
    assert why_not_packed(model) == "runs code from outside transformers"
    model.model.norm.reads_packs = True
    assert why_not_packed(model) is None and longest_measured_packed(model) > 0
