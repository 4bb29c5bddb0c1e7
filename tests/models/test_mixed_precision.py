"""Large products in bf16: as close to fp32 as rounding allows, and kept by a run that is resumed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tiny import save_tiny_model
from tiny_architectures import DENSE_GRANITE, load_in, with_lora
from tiny_runs import CHATS, SHORT, StopAt, assert_same_run
from transformers import T5Config, T5ForConditionalGeneration, TrainerCallback

from ft_notebooks import runtime
from ft_notebooks.models import fused, load_model
from ft_notebooks.models.loss import summed_loss
from ft_notebooks.recipes import full, lora

WIDE = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "initializer_range": 0.1}
WIDE_GRANITE = {"shared_intermediate_size": 128, "num_hidden_layers": 2, "attention_multiplier": 0.1}
IDS = torch.arange(3, 40)[None]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Wide enough for bf16 products, and stored in bf16 as real checkpoints are."""
    name = save_tiny_model(tmp_path_factory.mktemp("wide"), "llama", tie_word_embeddings=True, **WIDE)
    load_model(name, dtype=torch.bfloat16).save_pretrained(name)
    return name


@pytest.fixture
def native(monkeypatch):
    return lambda has: monkeypatch.setattr(runtime, "multiplies_in_bf16", lambda: has)


def train(recipe, model, out, **changes):
    given = SHORT | {"max_steps": 4, "prompted": False, "learning_rate": 1e-3} | changes
    return recipe.train(CHATS[:10], CHATS[10:], model=model, out=out, **given)


def gradient_error(model, bf16_products):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    usual = model(input_ids=IDS, labels=IDS).loss * (IDS.numel() - (not model.config.is_encoder_decoder))
    with fused.fused_layers(model, bf16_products=bf16_products):
        found = torch.autograd.grad(summed_loss(model, {"input_ids": IDS, "labels": IDS}), weights)
    assert all(each.dtype == torch.float32 for each in found)
    ours, theirs = (
        torch.cat([each.to_dense().flatten() for each in side])
        for side in (found, torch.autograd.grad(usual, weights))
    )
    return float((ours - theirs).norm() / theirs.norm())


@pytest.mark.parametrize("method", ["full", "lora", "qlora"])
@pytest.mark.parametrize(
    "kind, config",
    [
        ("qwen2", {}),
        ("phi3", {}),
        ("gemma3_text", {"head_dim": 32}),
        ("granitemoehybrid", DENSE_GRANITE | WIDE_GRANITE),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_gradients_are_rounded_and_no_more(kind, config, method):
    model = load_in(save_tiny_model("model", kind, **WIDE | config), load_in_4bit=method == "qlora")
    kinds = {type(layer).__name__ for layer in model.modules() if fused.fused_forward(layer)}
    assert any("MLP" in name for name in kinds) and any("Norm" in name for name in kinds)
    model = model if method == "full" else with_lora(model)
    assert gradient_error(model, False) < 1e-4 < gradient_error(model, True) < 0.1


def test_an_encoder_decoders_gradients_too():
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "d_model": 128, "d_kv": 64, "d_ff": 128, "num_layers": 1, "num_heads": 2}
    config = T5Config(**sizes, feed_forward_proj="gated-gelu", dropout_rate=0.0, decoder_start_token_id=0)
    model = T5ForConditionalGeneration(config)
    assert gradient_error(model, False) < 1e-4 < gradient_error(model, True) < 0.1


def test_an_update_of_less_than_half_a_gap_reaches_the_product():
    torch.manual_seed(0)
    layer = torch.nn.Linear(300, 200)
    layer.weight.data = (1 + torch.rand(200, 300)).bfloat16().float()  # the gap is 1/128
    start = layer.weight.data.clone()
    assert torch.equal(fused._weight_of(layer, torch.bfloat16).float(), start)
    layer.weight.data += 1e-3
    assert (fused._weight_of(layer, torch.bfloat16).float() - start).mean() == pytest.approx(1e-3, rel=0.05)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It forks.")
def test_a_process_can_still_fork_after_importing_the_trainer():
    code = (
        "import os, signal, torch, ft_notebooks.training\n"
        "if not os.fork():\n    signal.alarm(20)\n    os._exit(int(torch.ones(2**20).mul(2).sum() < 0))\n"
        "exit(os.waitstatus_to_exitcode(os.wait()[1]))"
    )
    assert subprocess.call([sys.executable, "-c", code], env=os.environ | {"OMP_NUM_THREADS": "2"}) == 0


def test_so_does_an_adapters(wide):
    layer = with_lora(load_model(wide)).base_model.model.model.layers[0].mlp.up_proj
    layer.lora_B["default"].weight.data *= 1e-3
    x = torch.randn(200, 128).bfloat16()
    with torch.no_grad():
        change, ours = layer(x.float()) - layer.base_layer(x.float()), fused._lora_forward(layer, x)
        seen = ours.float() - layer.base_layer(x.float())
    assert (seen * change).sum() / change.square().sum() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("recipe", [lora, full], ids=["lora", "full"])
def test_auto_learns_what_fp32_does_and_resumes_exactly(recipe, wide, native, capsys):
    native(True)
    mixed, exact = train(recipe, wide, "mixed"), train(recipe, wide, "fp32", precision="fp32")
    assert "bf16 products" in mixed.report["train"]["path"] and "bf16" not in exact.report["train"]["path"]
    assert mixed.report["before"] == exact.report["before"]
    assert mixed.report["train"]["losses"] != exact.report["train"]["losses"]
    assert mixed.after["loss"] == pytest.approx(exact.after["loss"], rel=0.01)
    with pytest.raises(KeyboardInterrupt):
        train(recipe, wide, "stopped", callbacks=[StopAt(2)])
    assert_same_run(train(recipe, wide, "stopped"), mixed)


def test_between_steps_the_model_computes_in_fp32_and_afterwards_is_stored_so(wide, native):
    class Look(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            self.model, self.stored = model, {weight.dtype for weight in model.parameters()}
            with torch.no_grad(), model.disable_adapter():
                self.logits = model(IDS).logits

    native(True)
    train(lora, wide, "run", callbacks=[look := Look()])
    torch.testing.assert_close(look.logits, load_model(wide)(IDS).logits)
    assert torch.bfloat16 in look.stored
    assert {weight.dtype for weight in look.model.parameters()} == {torch.float32}
    assert not any("forward" in vars(layer) for layer in look.model.base_model.model.model.modules())


@pytest.mark.parametrize("noted", [True, False], ids=["noted", "released"])
def test_a_run_begun_in_fp32_goes_on_in_fp32(wide, native, noted):
    native(False)
    unbroken = train(lora, wide, "unbroken")
    with pytest.raises(KeyboardInterrupt):
        train(lora, wide, "run", callbacks=[StopAt(2)])
    manifest = json.loads((path := Path("run/checkpoint-2/checkpoint.json")).read_text())
    assert manifest.pop("precision") == "fp32"
    if not noted:
        path.write_text(json.dumps(manifest))
    native(True)
    assert_same_run(train(lora, wide, "run"), unbroken)


def test_hardware_without_the_precision_says_so(wide, native, capsys):
    native(True)
    with pytest.raises(KeyboardInterrupt):
        train(lora, wide, "run", callbacks=[StopAt(2)])
    native(False)
    assert "bf16" not in train(lora, wide, "run").report["train"]["path"]
    assert "began in mixed precision, which this hardware lacks. It goes on in fp32" in str(
        capsys.readouterr()
    )
