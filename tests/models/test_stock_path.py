"""`fast_path=False` learns the same through the libraries' own layers and loss."""

import sys
from pathlib import Path

import pytest
from tiny_runs import CASES, CHATS, StopAt, save_bases, train

from ft_notebooks import batching, generation
from ft_notebooks.batching import attention
from ft_notebooks.cli import main
from ft_notebooks.models import fused, loss
from ft_notebooks.runs import load_run

BRIEF = {"max_steps": 3, "max_new_tokens": 3, "prompted": False}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return save_bases(tmp_path_factory.mktemp("bases"), dropout=0.0)


@pytest.fixture
def ours(monkeypatch):
    """The names of our own layers, attention, packs and loss that have run."""
    ran = set()
    watched = [
        *(fused.FusedLayers, fused.product, loss._chunked, loss.logits_at),
        *(attention.attending_in_packs, generation.decode_packed, batching.pack_batch),
    ]
    for module in [each for name, each in sys.modules.items() if name.startswith("ft_notebooks.")]:
        for name, function in vars(module).items():
            if any(function is each for each in watched):

                def noting(*args, function=function, **kwargs):
                    ran.add(function.__name__)
                    return function(*args, **kwargs)

                monkeypatch.setattr(module, name, noting)
    return ran


@pytest.mark.parametrize(
    "case",
    [case if case in ("lora", "router") else pytest.param(case, marks=pytest.mark.slow) for case in CASES],
)
def test_every_recipe_has_the_same_losses_either_way(case, bases, ours):
    brief = BRIEF | ({"lora_dropout": 0.0} if case in ("translation", "seq2seq", "long-context") else {})
    stock = train(case, bases, "stock", fast_path=False, **brief)
    stock.generate("What is 2 plus 2?")
    assert ours == set()
    fast = train(case, bases, "fast", **brief)
    assert ours
    assert stock.report["train"]["losses"] == pytest.approx(fast.report["train"]["losses"], abs=1e-4)
    for side in ("before", "after"):
        assert stock.report[side] == pytest.approx(fast.report[side], rel=1e-3)


def test_a_stopped_run_may_go_on_the_other_way_and_a_finished_one_be_used_so(bases, ours, jsonl):
    unbroken = train("lora", bases, "unbroken", **BRIEF)
    with pytest.raises(KeyboardInterrupt):
        train("lora", bases, "run", callbacks=[StopAt(2)], **BRIEF)
    assert Path("run/checkpoint-2").is_dir()
    ours.clear()
    run = train("lora", bases, "run", fast_path=False, **BRIEF)
    assert run.report["train"]["losses"] == pytest.approx(unbroken.report["train"]["losses"], abs=1e-4)
    assert main(["evaluate", "unbroken", "--eval-data", str(jsonl(CHATS[10:])), "--no-fast-path"]) == 0
    assert ours == set()
    load_run("unbroken").evaluate(CHATS[10:])
    assert ours
