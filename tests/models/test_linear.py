"""Each library's matrix products against PyTorch's own, whichever this processor would choose."""

import os
import random
import subprocess
import sys

import pytest
import torch
from tiny import save_tiny_model
from tiny_architectures import load_in, with_lora

from ft_notebooks.models import fused
from ft_notebooks.models.fused import fused_layers
from ft_notebooks.models.loss import summed_loss


@pytest.fixture(params=[False, True], ids=["MKL", "oneDNN"])
def either_library(request, monkeypatch):
    if request.param and not hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        pytest.skip("This PyTorch was built without oneDNN.")
    monkeypatch.setattr(fused, "_prefers_onednn", lambda: request.param)


def laid_out_any_way(chance, rows, columns):
    return chance.choice(
        [
            torch.randn(rows, columns),
            torch.randn(columns, rows).T,
            torch.randn(rows + 1, columns + 3)[1:, 2:-1],
            torch.randn(rows + 1, columns)[1:],
            torch.randn(1, columns).expand(rows, columns),
        ]
    )


def test_products_match_for_any_shape_and_layout(either_library):
    chance = random.Random(0)
    torch.manual_seed(0)
    for _ in range(400):
        tokens, inputs, outputs = chance.choices([0, 1, 2, 4, 17, 65], k=3)
        x, weight = laid_out_any_way(chance, tokens, inputs), laid_out_any_way(chance, outputs, inputs)
        torch.testing.assert_close(fused.product(x, weight), x @ weight.T, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("method", ["full", "lora", "qlora"])
def test_loss_and_gradients_match(either_library, method):
    name = save_tiny_model("model", "qwen2", initializer_range=0.1)
    model, ids = load_in(name, load_in_4bit=method == "qlora"), torch.arange(3, 90)[None]
    model = model if method == "full" else with_lora(model)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    usual = model(input_ids=ids, labels=ids).loss
    with fused_layers(model):
        ours = summed_loss(model, {"input_ids": ids, "labels": ids}) / 86
        gradients = [each.to_dense() for each in torch.autograd.grad(ours, weights)]
    torch.testing.assert_close([ours, *gradients], [usual, *torch.autograd.grad(usual, weights)])


def test_autocast_is_obeyed(either_library):
    with torch.autocast("cpu", torch.bfloat16):
        assert fused._linear_forward(torch.nn.Linear(8, 5), torch.randn(6, 8)).dtype == torch.bfloat16


@pytest.mark.parametrize(
    "name, instructions, expected",
    [("AMD EPYC", "AVX512", True), ("AMD EPYC", "AVX2", False), ("Intel Xeon", "AVX512", False)],
)
def test_onednn_is_chosen_only_where_it_measured_faster(name, instructions, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": name}, raising=False)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: instructions)
    assert fused._prefers_onednn.__wrapped__() == (expected and torch.backends.mkldnn.is_available())


MANY_LENGTHS = """
import psutil, torch
from ft_notebooks.models.fused import product
x, weight = torch.randn(1000, 576), torch.randn(32, 576)
before = psutil.Process().memory_info().rss
for length in range(1000, 100, -1):
    product(x[:length], weight)
print(psutil.Process().memory_info().rss - before)
"""


@pytest.mark.slow
def test_packs_of_many_lengths_do_not_fill_the_memory_with_kernels():
    fresh = {name: value for name, value in os.environ.items() if not name.endswith("CACHE_CAPACITY")}
    assert int(subprocess.check_output([sys.executable, "-c", MANY_LENGTHS], env=fresh)) < 200e6
