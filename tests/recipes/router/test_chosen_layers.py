"""Routers on chosen layers, priced in answers alone, and their file's format 2."""

from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from tiny_runs import options, save_bases, train, weights_of
from transformers import AutoModelForCausalLM, LlamaConfig, set_seed

from ft_notebooks import cli
from ft_notebooks.errors import InputError
from ft_notebooks.recipes import router
from ft_notebooks.recipes.router import (
    add_depth_routers,
    cheapest_layers,
    force_gates,
    load_routers,
    save_routers,
)
from ft_notebooks.runs import load_run

STORED, IDS = Path(__file__).parents[2] / "routers_format_2", torch.arange(10)[None]
SIZES = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}


def dense():
    set_seed(0)
    return AutoModelForCausalLM.from_config(
        LlamaConfig(**SIZES, num_hidden_layers=4, initializer_range=0.5)
    ).eval()


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return save_bases(tmp_path_factory.mktemp("bases"), dropout=0.0)


def test_the_stored_format_2_gives_its_logits():
    model = load_routers(AutoModelForCausalLM.from_pretrained(STORED / "base"), STORED)
    with safe_open(STORED / "logits.safetensors", "pt") as file:
        torch.testing.assert_close(model(IDS).logits, file.get_tensor("logits"), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("given", [{}, {"layers": [3, 0]}, {"scale_by_gate": False}])
def test_a_file_keeps_its_layers_and_scaling(tmp_path, given):
    model = add_depth_routers(dense(), **given)
    with safe_open(save_routers(model, tmp_path), "pt") as file:
        assert file.metadata()["format_version"] == "2"
    assert torch.equal(load_routers(dense(), tmp_path)(IDS).logits, model(IDS).logits)


def test_unscaled_routers_compute_in_use_what_they_did_in_training():
    model = add_depth_routers(dense(), layers=[1], scale_by_gate=False)
    torch.nn.init.normal_(model.model.layers[1].adapter.down_proj.weight)
    gates = torch.tensor([0.6, 0.4] * 5)
    with force_gates(model, lambda *_: gates):
        used = model(IDS).logits
    with force_gates(model.train(), lambda *_: gates.round()):
        torch.testing.assert_close(model(IDS).logits, used, atol=1e-4, rtol=1e-4)


def test_the_cheapest_layer_is_one_that_does_nothing():
    model = dense()
    for name in ("self_attn.o_proj", "mlp.down_proj"):
        model.model.layers[2].get_submodule(name).weight.data.zero_()
    ids = model.generate(IDS[:, 3:5], max_new_tokens=20, do_sample=False, min_new_tokens=20)[0].tolist()
    assert cheapest_layers(model, [{"input_ids": ids, "labels": [-100, -100, *ids[2:]]}], 2)[0] == 2


def test_pricing_answers_does_not_depend_on_how_a_step_is_cut(bases, tmp_path):
    whole, cut = (
        train(
            "router",
            bases,
            tmp_path / str(size),
            skip_in_answers=True,
            routed_layers=[0],
            micro_batch_tokens=size,
        )
        for size in (1000, 1)
    )
    torch.testing.assert_close(weights_of(cut.folder), weights_of(whole.folder), atol=2e-3, rtol=0)
    assert all(".layers.0." in name for _, name in weights_of(whole.folder))
    assert load_run(whole.folder).settings.routed_layers == (0,)
    assert set(whole.after) == {"loss", "skipped_layers", "skipped_layers_in_answers"}


def test_bad_layers_are_refused_and_another_model_forgets_them(bases, capsys):
    assert router.PROFILES["quick"].replace(model="another").routed_layers is None
    with pytest.raises(InputError, match="whole numbers"):
        router.PROFILES["quick"].replace(routed_layers="5,12")
    with pytest.raises(InputError, match="only 2 have a router"):
        settings = router.RouterSettings(**options("router", bases, target_skip=0.49))
        model = add_depth_routers(
            AutoModelForCausalLM.from_config(LlamaConfig(**SIZES, num_hidden_layers=8)), layers=[0, 1]
        )
        router.make_trainer(model, None, settings, "unused")
    assert cli.main(["train", "router", "--model", str(bases / "llama"), "--routed-layers", "0", "9"]) == 2
    assert "[0, 9] cannot be routed" in capsys.readouterr().err


def test_a_target_beyond_the_chosen_layers_routes_the_upper_half_too():
    model = AutoModelForCausalLM.from_config(LlamaConfig(**SIZES, num_hidden_layers=8))
    router.choose_routers(model, router.RouterSettings(routed_layers=[1], target_skip=0.25))
    assert [hasattr(layer, "router") for layer in model.model.layers] == [False, True, False, False] + [
        True
    ] * 4
