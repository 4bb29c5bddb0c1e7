"""The GPU checks' own code, run on the CPU with tiny models."""

import json
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from tiny import save_tiny_model
from tiny_pairs import save_tiny_pair_model
from transformers import PreTrainedModel

from ft_notebooks.cli import _gpu_check, main, speed
from ft_notebooks.cli._gpu_check import Check, Limits, check_gpu, check_recipe
from ft_notebooks.errors import InputError
from ft_notebooks.planning.preflight import BUNDLED
from ft_notebooks.recipes import RECIPES, find_recipe
from ft_notebooks.runtime import Runtime

SMALL = {"device": "cpu", "max_length": 160, "max_target_length": 24, "batch_size": 2, "max_steps": 2}


@pytest.fixture
def in_this_process(monkeypatch):
    """A new process would take longer to import torch than every check takes to run."""
    monkeypatch.setattr(
        _gpu_check, "subprocess", SimpleNamespace(run=lambda argv, **_: _gpu_check._answer(argv[-1]))
    )


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.slow
def test_each_recipe_is_checked_on_examples_as_long_as_planned(
    name, tiny_llama, tmp_path, in_this_process, capsys, monkeypatch
):
    changes = SMALL | {"model": tiny_llama}
    if name == "seq2seq":
        changes["model"] = save_tiny_pair_model(tmp_path / "t5", "t5")
    if name == "long-context":
        changes |= {
            "model": save_tiny_model(tmp_path / "short", "llama", max_position_embeddings=64),
            "backend": "transformers",
        }
    loaded, load = weakref.WeakSet(), PreTrainedModel.from_pretrained.__func__

    def alone(cls, *args, **kwargs):
        assert not any(list(each.parameters()) for each in loaded), "a card would hold two models"
        model, info = load(cls, *args, **kwargs)
        loaded.add(model)
        return model, info

    monkeypatch.setattr(PreTrainedModel, "from_pretrained", classmethod(alone))
    check = check_recipe(name, "quick", **changes)

    assert check.problem is None and check.precision in ("fp32", "mixed")
    assert min(check.estimate_gb, check.measured_gb, check.tokens_per_second) > 0
    said = capsys.readouterr().out
    assert any(f"examples of up to {length} tokens" in said for length in range(152, 161))


def test_a_crash_is_a_failure_with_its_reason(monkeypatch):
    monkeypatch.setattr(_gpu_check, "_CHILD", "import sys; sys.exit('illegal memory access')")
    assert check_recipe("full", "quick").problem == "Its process ended with status 1.\nillegal memory access"


def test_so_is_a_refusal(in_this_process):
    assert "max_length must be at least" in check_recipe("full", "quick", max_length=0).problem


def test_the_real_process_answers_and_leaves_unsloth_room_to_come_before_transformers(monkeypatch):
    looked = "import sys, ft_notebooks.cli._gpu_check; assert 'transformers' not in sys.modules\n"
    monkeypatch.setattr(_gpu_check, "_CHILD", looked + _gpu_check._CHILD)
    assert "no recipe 'fool'" in check_recipe("fool", "quick").problem


@pytest.mark.parametrize(
    ("after", "reloaded", "problem"),
    [(float("nan"), 1, "not finite"), (2.0, 2.0, "did not fall"), (1.0, 1.9, "reloaded")],
)
def test_a_run_that_went_wrong_fails(after, reloaded, problem):
    run = SimpleNamespace(
        steps=find_recipe("full"),
        before={"loss": 2.0},
        after={"loss": after},
        report={"train": {"losses": [2.0]}},
        evaluate=lambda _: SimpleNamespace(metrics={"loss": reloaded}),
    )
    assert problem in _gpu_check._problem(run, [])


def test_without_a_gpu_it_is_skipped_not_passed(monkeypatch):
    monkeypatch.setattr(_gpu_check, "detect_runtime", lambda **_: Runtime("cpu", "fp32", "CPU"))
    report = check_gpu()
    assert (
        report.to_dict()["status"] == "skipped" and "skipped" in str(report) and "passed" not in str(report)
    )
    with pytest.raises(InputError, match="no recipe"):
        check_gpu(["fool"])
    with pytest.raises(InputError, match="no profile"):
        check_gpu(profile="huge")


def test_one_failure_fails_the_whole_and_stops_no_other(monkeypatch):
    def pretended(name, profile, limits, device):
        assert device == "cuda" and profile in find_recipe(name).profiles
        return Check(name, "It broke.") if name == "seq2seq" else Check(name, None, "fp16", 6.25, 7.0, 1234.0)

    monkeypatch.setattr(_gpu_check, "detect_runtime", lambda **_: Runtime("cuda", "fp16", "Tesla T4"))
    monkeypatch.setattr(_gpu_check, "check_recipe", pretended)
    report = check_gpu(profile="t4")
    assert [each["recipe"] for each in json.loads(json.dumps(report.to_dict()))["checks"]] == list(RECIPES)
    assert report.status == "failed" and "seq2seq: It broke." in str(report)
    assert "router passed fp16 6.2 GB 7.0 GB 1,234" in " ".join(str(report).split())
    assert check_gpu(["full"]).status == "passed"


def test_a_cards_peak_includes_what_pytorch_does_not_see(monkeypatch):
    figures = {
        "device_count": 1,
        "mem_get_info": (13e9, 16e9),
        "max_memory_reserved": 5e9,
        "memory_reserved": 2e9,
        "reset_peak_memory_stats": None,
    }
    for name, value in figures.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    assert _gpu_check._with_peak("cuda", lambda: "done") == ("done", 6.0)


@pytest.fixture
def small_shapes(monkeypatch):
    """The bundled architectures, with fewer and narrower layers."""
    half = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    half |= {"num_key_value_heads": 2, "vocab_size": 2000}
    own = {
        "t5": {"num_layers": 1, "d_model": 32, "d_ff": 32, "vocab_size": 2000},
        "t5gemma": {
            "encoder": half | {"head_dim": 16},
            "decoder": half | {"head_dim": 16},
            "vocab_size": 2000,
        },
        "granitemoehybrid": half
        | {"layer_types": ["attention"] * 2, "shared_intermediate_size": 32, "mamba_n_heads": 4},
        "zamba2": half
        | {
            "layers_block_type": ["mamba", "hybrid"],
            "n_mamba_heads": 4,
            "mamba_d_state": 8,
            "chunk_size": 16,
        },
    }
    for name, shapes in BUNDLED.items():
        monkeypatch.setitem(BUNDLED, name, shapes | own.get(shapes["model_type"], half))


@pytest.mark.slow
@pytest.mark.parametrize("name, profile", [(name, each) for name in RECIPES for each in ("t4", "full")])
def test_each_profile_runs_on_random_weights(name, profile, small_shapes, in_this_process, tmp_path, capsys):
    changes = SMALL | {"max_steps": 4, "learning_rate": 3e-3, "precision": "fp32"}
    changes |= {"backend": "transformers"} if name == "long-context" else {}
    check = check_recipe(name, profile, Limits(models=str(tmp_path)), **changes)
    assert check.problem is None and check.path
    assert "Continuing from checkpoint-2" in capsys.readouterr().out


@pytest.mark.slow
def test_the_command_writes_one_report_with_a_benchmark(small_shapes, in_this_process, monkeypatch, capsys):
    monkeypatch.setattr(speed, "apart", lambda function, *arguments, **_: function(*arguments))
    assert main(["gpu-check", "lora", "--random-weights", "--device", "cpu"]) == 0
    report = json.loads(Path("gpu-check.json").read_text())
    assert report["status"] == "passed" and report["setup"]["versions"]["torch"]
    ours, *peers = report["benchmark"]
    assert [each["held_out_loss"] for each in peers] == pytest.approx([ours["held_out_loss"]] * 2, rel=0.01)
    assert "ft-notebooks: " in capsys.readouterr().out


def test_a_t4s_limits_reach_the_card_and_the_plan(monkeypatch):
    from ft_notebooks.planning.preflight import _memory

    shares = {}
    pretended = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "get_device_properties": lambda card: SimpleNamespace(total_memory=80e9),
        "set_per_process_memory_fraction": lambda share, card: shares.update({card: share}),
        "get_per_process_memory_fraction": shares.get,
        "mem_get_info": lambda card: (79e9, 80e9),
        "memory_reserved": lambda card: 0,
        "memory_allocated": lambda card: 0,
    }
    for name, function in pretended.items():
        monkeypatch.setattr(torch.cuda, name, function)
    with torch.nn.attention.sdpa_kernel(list(torch.nn.attention.SDPBackend.__members__.values())[1:5]):
        Limits(memory_gb=16, like_t4=True).impose()
        assert not torch.backends.cuda.flash_sdp_enabled()
    assert _memory("cuda") == 16e9
