"""Depth-routed layers: the formula, the fast path, the cache and the files."""

import copy
import random

import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tiny import tiny_tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, set_seed

from ft_notebooks.errors import InputError
from ft_notebooks.generation.decoding import decode_packed
from ft_notebooks.models import trainable_summary
from ft_notebooks.models.fast_path import longest_measured_packed
from ft_notebooks.recipes.router import (
    add_depth_routers,
    force_gates,
    load_routers,
    measure_skipping,
    plot_skips,
    record_gates,
    save_routers,
)
from ft_notebooks.runtime.messages import log

KINDS = {
    "llama": {},
    "mistral": {"sliding_window": 5},
    "qwen2": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 3},
    "qwen3": {"head_dim": 8},
}
IDS = torch.randint(3, 99, (3, 17), generator=torch.Generator().manual_seed(0))


def dense(kind="llama", attention="sdpa", seed=0, **changes):
    set_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4, "num_attention_heads": 4}
    more = {
        "vocab_size": 99,
        "num_key_value_heads": 2,
        "initializer_range": 0.1,
        "pad_token_id": 0,
        "eos_token_id": None,
    }
    config = AutoConfig.for_model(kind, **(sizes | more | KINDS.get(kind, {}) | changes))
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


def routed(*args, **changes):
    """A model whose routers skip about half the time, and whose adapters do something."""
    model = add_depth_routers(dense(*args, **changes))
    for layer in model.model.layers[2:]:
        torch.nn.init.normal_(layer.router.head.weight, std=3)
        torch.nn.init.normal_(layer.adapter.down_proj.weight)
    return model


def by_the_formula(model):
    """A copy that computes both branches for every token, with the model's own attention."""

    def plain(layer, args, inputs, _):
        normed = layer.input_layernorm(args[0])
        gate = layer.router(normed).sigmoid()
        run = (gate > 0.5).float()
        states = args[0] + run * layer.self_attn(normed, **inputs)[0]
        normed = layer.post_attention_layernorm(states)
        return states + run * gate * layer.mlp(normed) + (1 - run) * (1 - gate) * layer.adapter(normed)

    model = copy.deepcopy(model)
    for layer in model.model.layers[2:]:
        layer.register_forward_hook(plain, with_kwargs=True)
    return model


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_open_gates_give_the_base_logits(kind, training):
    model = routed(kind).train(training)
    with force_gates(model, lambda layer, gates: 1.0):
        assert torch.equal(model(IDS).logits, dense(kind)(IDS).logits)
    assert not model(IDS).logits.allclose(dense(kind)(IDS).logits, atol=0.01)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_fast_path_follows_the_formula(kind, attention):
    model, chance = routed(kind, attention), random.Random(0)
    plain, shares = by_the_formula(model), []
    for _ in range(6):
        rows, length = chance.randint(1, 3), chance.randint(1, 17)
        mask = torch.arange(length) >= torch.tensor(
            [[chance.choice([0, 0, length // 2])] for _ in range(rows)]
        )
        inputs = {"input_ids": IDS[:rows, :length], "attention_mask": mask.long(), "use_cache": False}
        with record_gates(model) as gates:
            torch.testing.assert_close(
                model(**inputs).logits[mask], plain(**inputs).logits[mask], atol=1e-4, rtol=0
            )
        shares += [(each > 0.5).float().mean() for each in gates]
    assert any(0.2 < share < 0.8 for share in shares)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", KINDS)
def test_cached_and_uncached_generation_agree(kind, cache):
    model = routed(kind)
    for padding in ([0], [0, 3, 6]):
        mask = (torch.arange(9) >= torch.tensor(padding)[:, None]).long()
        options = {
            "attention_mask": mask,
            "max_new_tokens": 8,
            "output_logits": True,
            "return_dict_in_generate": True,
        }
        with record_gates(model) as gates:
            cached = model.generate(IDS[: len(mask), :9], cache_implementation=cache, **options)
        uncached = model.generate(IDS[: len(mask), :9], use_cache=False, **options)
        torch.testing.assert_close(cached.logits, uncached.logits, atol=1e-4, rtol=0)
        assert 0 < (torch.cat(gates[2:]) > 0.5).float().mean() < 1


@pytest.mark.parametrize("kind", ["llama", "qwen3"])
def test_a_routed_model_writes_in_packs_what_it_writes_alone(kind):
    model, prompts = routed(kind), [IDS[row, :length].tolist() for row, length in enumerate([9, 5, 12])]
    assert longest_measured_packed(model) > 20
    alone = [model.generate(torch.tensor([ids]), max_new_tokens=8)[0, -8:].tolist() for ids in prompts]
    with torch.no_grad():
        assert decode_packed(model, prompts, lambda _, answer: len(answer) == 8) == alone


def test_a_prompt_can_be_read_in_two_parts():
    model = routed()
    first = model(IDS[:, :7], use_cache=True)
    name = "cache" if "cache" in first else "past_key_values"
    second = model(IDS[:, 7:], **{name: first[name]})
    torch.testing.assert_close(second.logits, model(IDS).logits[:, 7:], atol=1e-4, rtol=0)


@pytest.mark.parametrize("length", [1, 17])
def test_a_skipped_token_pays_for_no_mlp_and_no_query(length):
    model = routed()
    layer, seen = model.model.layers[3], {}
    for name in (
        "mlp",
        "adapter",
        "self_attn.q_proj",
        "self_attn.o_proj",
        "self_attn.k_proj",
        "self_attn.v_proj",
    ):
        layer.get_submodule(name).register_forward_hook(
            lambda _, args, __, name=name: seen.update({name[-6:]: args[0].numel() // 64})
        )
    with force_gates(model, lambda layer, gates: torch.tensor([[1.0], [0.0], [0.0]])):
        model(IDS[:, :length])
    rows = {"mlp": 1, "q_proj": 1, "o_proj": 1, "dapter": 2, "k_proj": 3, "v_proj": 3}
    assert seen == {name: count * length for name, count in rows.items()}


def test_training_tosses_a_coin_and_estimates_the_gradient_of_the_choice():
    model = routed().train()
    layer, states = model.model.layers[2], torch.randn(1, 2, 64)
    inputs = {
        "position_embeddings": model.model.rotary_emb(states, torch.arange(2)[None]),
        "attention_mask": None,
    }
    kept = []
    layer.router.register_forward_hook(lambda _, __, scores: kept.append(scores))
    layer.mlp.register_forward_hook(
        lambda _, __, output: output * 0
    )  # so that the layer is linear in the choice
    layer.adapter.register_forward_hook(lambda _, __, output: output * 0)
    values, slopes = [], []
    for draw in (0.0, 1.0):  # run, then skip
        values.append(
            layer(states, gate_draws=torch.full((4, 1, 2), draw), **inputs).sum(dim=-1, keepdim=True)
        )
        slopes.append(torch.autograd.grad(values[-1].sum(), kept[-1])[0])
    gate = kept[0].sigmoid()
    torch.testing.assert_close(
        gate * slopes[0] + (1 - gate) * slopes[1], gate * (1 - gate) * (values[0] - values[1])
    )


def test_llama_3_8b_gets_the_published_parameter_count():
    sizes = {
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
    }
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            LlamaConfig(vocab_size=128256, num_key_value_heads=8, **sizes)
        )
    assert trainable_summary(add_depth_routers(model)).trainable == 209_784_832


def test_routing_survives_the_hooks_that_spread_a_model_over_cards():
    model = dense()
    for layer in model.model.layers:
        add_hook_to_module(layer, ModelHook())
    with record_gates(add_depth_routers(model)) as gates:
        model(IDS)
    assert len(gates) == 2


def test_routers_stay_in_fp32_in_a_16_bit_model():
    save_routers(routed(), "saved")
    model = load_routers(dense().bfloat16(), "saved")
    assert {weight.dtype for weight in model.parameters() if weight.requires_grad} == {torch.float32}
    assert model.generate(IDS, max_new_tokens=2).shape == (3, 19)


def test_misuse_is_explained():
    with pytest.raises(InputError, match="already has depth routers"):
        add_depth_routers(routed())
    with pytest.raises(InputError, match="this is a GemmaForCausalLM"):
        add_depth_routers(dense("gemma"))
    with pytest.raises(InputError, match="no depth routers"), record_gates(dense()):
        pass
    with pytest.raises(InputError, match="between 0 and 1"), force_gates(model := routed(), lambda *_: 2.0):
        model(IDS)
    with pytest.raises(InputError, match="no examples"):
        measure_skipping(model, [])
    with pytest.raises(InputError, match="No routers are marked"):
        save_routers(dense(), "saved")


def test_the_heat_map_draws_any_text():
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["$\\oops{$"])
    ax = plot_skips(routed(vocab_size=len(tokenizer)), tokenizer, tokenizer("a\n$\\oops{$").input_ids)
    ax.figure.canvas.draw()
    assert [label.get_text() for label in ax.get_xticklabels()] == ["a", "\\n", "$\\\\oops{$"]


@pytest.mark.parametrize("kind", KINDS)
def test_routers_load_onto_the_base_model(kind):
    model = routed(kind).requires_grad_(False)
    path = save_routers(model, "run/model")
    assert len(load_file(path)) == 2 * 7
    for place in (path, "run/model", "run"):
        assert torch.equal(load_routers(dense(kind), place)(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize("other", [{"hidden_size": 32}, {"num_hidden_layers": 6}, {"kind": "mistral"}])
def test_routers_for_another_model_leave_it_untouched(other):
    path, model = save_routers(routed(), "saved"), dense(**other)
    names = list(model.state_dict())
    with pytest.raises(InputError, match="do not fit"):
        load_routers(model, path)
    assert list(model.state_dict()) == names and all(weight.requires_grad for weight in model.parameters())


def test_other_weights_of_the_same_shape_are_noticed(monkeypatch):
    path, warnings = save_routers(routed(), "saved"), []
    monkeypatch.setattr(log, "warning", warnings.append)
    load_routers(dense().bfloat16(), path)
    assert not warnings
    load_routers(dense(seed=1), path)
    assert "other weights" in warnings[0]


def test_bad_files_are_explained():
    with pytest.raises(InputError, match="There is no routers.safetensors"):
        load_routers(dense(), "nowhere")
    path = save_routers(routed(), "saved")
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    for name, changed, message in [
        ("new", metadata | {"format_version": "3"}, "newer"),
        ("bare", None, "not a file of"),
    ]:
        save_file(load_file(path), name, changed)
        with pytest.raises(InputError, match=message):
            load_routers(dense(), name)
    (cut := path.with_name("cut")).write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match="damaged"):
        load_routers(dense(), cut)


def test_a_file_of_format_1_is_for_the_upper_half_scaled():
    model = routed()
    with safe_open(path := save_routers(model, "saved"), "pt") as file:
        metadata = {name: value for name, value in file.metadata().items() if name != "routing"}
    save_file(load_file(path), "first", metadata | {"format_version": "1"})
    assert torch.equal(load_routers(dense(), "first")(IDS).logits, model(IDS).logits)
    with pytest.raises(InputError, match="do not fit"):
        load_routers(dense(num_hidden_layers=6), "first")
