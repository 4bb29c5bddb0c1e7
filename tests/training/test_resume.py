"""Kills, interrupts, damage and a full disk: the same call must end with the weights of an unbroken run."""

import errno
import json
import os
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from tiny_runs import CASES, assert_same_run, contents, in_children, options, save_bases, train
from transformers import PreTrainedTokenizerFast, TrainerCallback, set_seed

from ft_notebooks import run_folder
from ft_notebooks.errors import InputError
from ft_notebooks.preparation import prepare_data
from ft_notebooks.recipes import full
from ft_notebooks.run_folder import checkpoints, files_of, open_run_folder, save_run
from ft_notebooks.training import _resuming, fit, make_trainer
from ft_notebooks.training._resuming import Monitor
from ft_notebooks.training.steps import MicroBatching

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and limits")


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return save_bases(tmp_path_factory.mktemp("bases"), dropout=0.1)


@pytest.fixture(scope="module")
def unbroken(bases, tmp_path_factory):
    return cache(lambda case: train(case, bases, tmp_path_factory.mktemp(case)))


@pytest.fixture(autouse=True)
def _hear_ctrl_c():
    """A test run that was started in the background inherits an ignored SIGINT."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def steps_in(folder):
    return sorted(checkpoints.checkpoints_in(Path(folder)))


def unfinished_copy(run, out="run"):
    return Path(shutil.copytree(run.folder, out, ignore=lambda *_: ["model", "report.json"]))


def after_call(owner, name, action, when=lambda *args: True):
    """Patch `owner.name` so that `action` follows each call whose arguments satisfy `when`."""
    original = getattr(owner, name)

    def patched(*args, **kwargs):
        result = original(*args, **kwargs)
        if when(*args):
            action()
        return result

    return patch.object(owner, name, patched)


def after_step(step, action):
    return after_call(
        Monitor, "on_step_end", action, lambda _, args, state, control: state.global_step == step
    )


def within_step(step, action):
    return after_call(
        MicroBatching, "compute_loss", action, lambda self, *_: self.state.global_step == step - 1
    )


def kill():
    os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))  # on Windows any signal kills outright


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


MOMENTS = {
    "in step 1": lambda: within_step(1, kill),
    "while saving": lambda: after_call(torch, "save", kill, lambda _, path: "checkpoint-4" in str(path)),
    "before renaming": lambda: after_call(
        _resuming, "seal", kill, lambda path, _: path.name == "checkpoint-4"
    ),
    "before pruning": lambda: after_call(checkpoints, "flush_to_disk", kill),
    "saving the result": lambda: after_call(run_folder, "flush_to_disk", kill),
    "SIGTERM": lambda: within_step(4, lambda: os.kill(os.getpid(), signal.SIGTERM)),
}


def train_until(moment, case, bases):
    with MOMENTS[moment]():
        train(case, bases, "run", keep_checkpoints=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case, moment, left",
    [
        *((case, "while saving", [2]) for case in CASES if case != "router-experts"),
        ("router", "in step 1", []),
        ("router", "before renaming", [2]),
        ("router", "before pruning", [2, 4]),
        ("router", "saving the result", [6]),
    ],
)
def test_a_killed_run_continues_to_the_same_weights(bases, unbroken, case, moment, left):
    assert in_children(train_until, moment, case, bases) == [
        signal.SIGTERM if sys.platform == "win32" else -9
    ]
    assert steps_in("run") == left and not Path("run", "model").exists()
    Path("run").rename("moved")
    assert_same_run(train(case, bases, "moved"), unbroken(case))
    assert not Path("moved", ".saving").exists()


@posix_only
@pytest.mark.slow
def test_sigterm_saves_the_last_whole_step(bases, unbroken):
    assert in_children(train_until, "SIGTERM", "full", bases) == [143]
    assert steps_in("run") in ([3], [4])  # 4 if the signal came in the step's last piece
    assert_same_run(train("full", bases, "run"), unbroken("full"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "case, steps",
    [
        ("translation", [3]),
        ("long-context", [3]),
        ("router", [1, 3]),
        ("seq2seq", [4]),
    ],  # an epoch is 4 steps
)
def test_ctrl_c_saves_the_step_that_has_just_ended(bases, unbroken, case, steps):
    for step in steps:
        with after_step(step, ctrl_c), pytest.raises(KeyboardInterrupt):
            train(case, bases, "run", save_steps=500)
        assert steps_in("run")[-1] == step
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert_same_run(train(case, bases, "run"), unbroken(case))


def test_ctrl_c_abandons_a_step_that_has_pieces_left(bases):
    cut_small = {"micro_batch_tokens": 1, "max_steps": 3}
    with within_step(2, ctrl_c), pytest.raises(KeyboardInterrupt):
        train("router", bases, "run", **cut_small)
    assert steps_in("run") == [1]
    assert_same_run(train("router", bases, "run", **cut_small), train("router", bases, "whole", **cut_small))


def test_ctrl_c_in_the_last_step_keeps_it_and_still_stops(bases, unbroken):
    with after_step(6, ctrl_c), pytest.raises(KeyboardInterrupt):
        train("full", bases, "run")
    assert steps_in("run") == [4, 6] and not Path("run", "report.json").exists()
    assert_same_run(train("full", bases, "run"), unbroken("full"))


def test_a_second_ctrl_c_stops_at_once(bases):
    with within_step(4, lambda: (ctrl_c(), ctrl_c())), pytest.raises(KeyboardInterrupt):
        train("full", bases, "run")
    assert steps_in("run") == [2]


def by_hand(bases, folder=None, **changes):
    """A lesson's cells, up to `fit`."""
    settings = full.PROFILES["quick"].replace(**options("full", bases, **changes))
    data = prepare_data(settings)
    set_seed(0)
    folder = folder or open_run_folder("full", settings, data, out="run")
    return make_trainer(full.load_base(settings), data, settings, folder), data, settings


def interrupt():
    raise KeyboardInterrupt


class StopAfterStepThree(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 3:
            interrupt()


def test_a_lesson_that_runs_off_the_main_thread_continues_with_the_same_trainer(bases, unbroken):
    trainer, data, settings = by_hand(bases)
    trainer.add_callback(StopAfterStepThree())
    with ThreadPoolExecutor(1) as thread:
        assert isinstance(thread.submit(fit, trainer).exception(), KeyboardInterrupt) and steps_in("run") == [
            2,
            3,
        ]
        with within_step(6, interrupt):
            assert isinstance(thread.submit(fit, trainer).exception(), KeyboardInterrupt)
        assert steps_in("run") == [4, 5]
        history = thread.submit(fit, trainer).result()
    measured = full.measure(trainer.model, data, settings)
    save_run("run", trainer.model, data, history, measured, measured)
    assert_same_run(train("full", bases, "run"), unbroken("full"))
    assert (
        trainer.throughput.tokens
        == json.loads((unbroken("full").folder / "checkpoint-6" / "checkpoint.json").read_bytes())[
            "throughput"
        ]["tokens"]
    )


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize("damage", [Path.unlink, truncate, flip_a_byte])
def test_damage_to_any_file_is_noticed(unbroken, damage):
    folder = unfinished_copy(unbroken("full"))
    files = [
        path
        for path in (folder / "checkpoint-6").iterdir()
        if damage != flip_a_byte or "checkpoint" not in path.name
    ]
    assert {"optimizer.pt", "scheduler.pt", "model.safetensors"} < {path.name for path in files}
    for path in files:
        intact = path.read_bytes()
        damage(path)
        assert checkpoints.newest_checkpoint(folder)["step"] == 4, path
        path.write_bytes(intact)
    assert checkpoints.newest_checkpoint(folder)["step"] == 6


@pytest.mark.parametrize(
    "case, damaged, said",
    [
        ("full", ["checkpoint-6/optimizer.pt"], "Continuing from checkpoint-4"),
        ("router", ["checkpoint-6/routers.safetensors"], "Continuing from checkpoint-4"),
        ("translation", ["checkpoint-4/scheduler.pt", "checkpoint-6/trainer_state.json"], "starts again"),
    ],
)
def test_a_damaged_checkpoint_is_named_set_aside_and_made_again(bases, unbroken, capsys, case, damaged, said):
    folder = unfinished_copy(unbroken(case))
    for name in damaged:
        truncate(folder / name)
    assert_same_run(train(case, bases, folder), unbroken(case))
    printed = capsys.readouterr().out
    assert said in printed and all(f"its {Path(name).name} is cut short" in printed for name in damaged)
    assert all((folder / f"damaged-{name}").is_file() for name in damaged)


@pytest.mark.slow
def test_the_best_epoch_survives_a_move_and_is_trained_again_if_lost(bases):
    rising = {"max_steps": 8, "save_steps": 3, "keep_checkpoints": 3}

    def scripted():  # the first epoch is the best
        return patch("ft_notebooks.training.steps.held_out_loss", side_effect=[1.0, 2.0])

    with scripted():
        whole = train("seq2seq", bases, "whole", **rising)
    assert steps_in("whole") == [4, 6, 8]
    shutil.rmtree(unfinished_copy(whole, "moved") / "checkpoint-8")
    shutil.rmtree(unfinished_copy(whole, "lost") / "checkpoint-4")
    shutil.rmtree("whole/checkpoint-4")
    with patch("ft_notebooks.training.steps.held_out_loss", return_value=2.0):
        assert_same_run(train("seq2seq", bases, "moved", **rising), whole)
    with scripted():
        assert_same_run(train("seq2seq", bases, "lost", **rising), whole)


def train_with_little_room(bases, most_bytes):
    import resource

    def limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, most_bytes))

    with (
        after_step(3, limit),
        open(os.devnull, "w") as silence,
        patch.multiple(sys, stdout=silence, stderr=silence),
    ):
        try:
            train("full", bases, "run", keep_checkpoints=1)
        except InputError as error:
            Path("message").write_text(str(error))


@posix_only
@pytest.mark.slow
@pytest.mark.parametrize("too_large", ["model.safetensors", "optimizer.pt"])
def test_a_full_disk_costs_no_checkpoint(bases, unbroken, too_large):
    size = (unbroken("full").folder / "checkpoint-4" / too_large).stat().st_size
    assert in_children(train_with_little_room, bases, size - 100) == [0]
    message = Path("message").read_text()
    assert "Cannot write" in message and "Free some space" in message and "checkpoint-2 is kept" in message
    names = {path.name for path in Path("run").iterdir()} - {
        ".lock",
        *files_of("before"),
        *files_of("prompted"),
    }
    assert names == {"run.json", "trained.json", "checkpoint-2"}
    assert_same_run(train("full", bases, "run"), unbroken("full"))


def test_a_full_disk_at_the_end_leaves_no_half_result(bases, unbroken):
    folder, full_disk = unfinished_copy(unbroken("full")), OSError(errno.ENOSPC, "No space left on device")
    before = contents(folder)
    with (
        patch.object(PreTrainedTokenizerFast, "save_pretrained", side_effect=full_disk),
        pytest.raises(InputError, match="No space left.*Free some space"),
    ):
        train("full", bases, folder)
    assert {path for path, content in contents(folder).items() if before.get(path) != content} <= {
        folder / "run.json"
    }
    assert_same_run(train("full", bases, folder), unbroken("full"))


@pytest.mark.parametrize(
    "step, message",
    [
        (3, "loss became nan at step 4.*learning_rate"),
        (4, "weights became NaN or infinite at step 4.*learning_rate"),
    ],
)
def test_nan_stops_the_run_and_never_reaches_a_checkpoint(bases, step, message):
    trainer, _, _ = by_hand(bases, keep_checkpoints=1)
    poison = after_step(step, lambda: trainer.model.model.norm.weight.data.fill_(float("nan")))
    with poison, pytest.raises(InputError, match=f"{message}.*checkpoint-2 is kept"):
        fit(trainer)
    assert steps_in("run") == [2] and checkpoints.newest_checkpoint(Path("run"))["step"] == 2


def try_to_write(bases):
    with pytest.raises(InputError, match="Another run is writing to run"):
        train("full", bases, "run")
    with pytest.raises(InputError, match="Another run is writing to run"):
        fit(by_hand(bases, "run")[0])


@pytest.mark.slow
def test_a_second_writer_is_refused_and_the_first_is_unharmed(bases, unbroken):
    statuses = []
    with after_step(3, lambda: statuses.extend(in_children(try_to_write, bases))):
        history = fit(by_hand(bases)[0])
    assert statuses == [0] and history.losses == unbroken("full").report["train"]["losses"]


@pytest.mark.parametrize("case, fate", [("full", "kept"), ("full-experts", "deleted")])
def test_fit_on_a_finished_run_loads_it_and_trains_no_further(bases, unbroken, case, fate):
    run = unbroken(case)
    ignore = shutil.ignore_patterns("checkpoint-*") if fate == "deleted" else None
    folder = Path(shutil.copytree(run.folder, "run", ignore=ignore))
    before = contents(folder)
    trainer, _, _ = by_hand(bases, model=options(case, bases)["model"])
    assert fit(trainer).losses == run.report["train"]["losses"] and trainer.state.global_step == 6
    torch.testing.assert_close(trainer.model.state_dict(), run.model.state_dict(), rtol=0, atol=0)
    assert contents(folder) == before


def test_a_trainer_refuses_checkpoints_that_are_not_its_own(bases, unbroken):
    folder = unfinished_copy(unbroken("full"))
    Path("theirs", "checkpoint-2").mkdir(parents=True)
    Path("theirs", "checkpoint-2", "model.safetensors").write_bytes(b"theirs")
    before = contents(".")
    with pytest.raises(InputError, match=r"different learning_rate \(0.01 there, 0.5 now\)"):
        fit(by_hand(bases, folder, learning_rate=0.5)[0])
    with pytest.raises(InputError, match="would overwrite.*fit"):
        by_hand(bases, folder)[0].train()
    with pytest.raises(InputError, match="ft-notebooks did not write"):
        fit(by_hand(bases, "theirs")[0])
    assert contents(".") == before


def test_a_changed_setting_gets_a_new_folder_which_refuses_the_used_model(bases):
    settings = full.PROFILES["quick"].replace(**options("full", bases, max_steps=1))
    data, model = prepare_data(settings), full.load_base(settings)
    for _ in range(2):
        folder = open_run_folder("full", settings, data)
        assert fit(make_trainer(model, data, settings, folder)).steps == 1
    other = open_run_folder("full", bolder := settings.replace(learning_rate=1e-3), data)
    assert other != folder
    with pytest.raises(InputError, match="has already been trained"):
        fit(make_trainer(model, data, bolder, other))
