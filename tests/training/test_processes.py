"""Two CPU processes on loopback against one, and the launcher configs."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from tiny import save_tiny_model
from tiny_runs import CASES, CHATS, assert_same_run, in_children, options, save_bases, train, weights_of

from ft_notebooks.errors import InputError
from ft_notebooks.models import load_model
from ft_notebooks.runs import load_run
from ft_notebooks.runtime.processes import is_main, on_main, process_index
from ft_notebooks.training import steps
from ft_notebooks.training._resuming import Monitor
from ft_notebooks.training.steps import MicroBatching

CONFIGS = Path(__file__).parents[2] / "accelerate_configs"
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
launches = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def two_processes(**more):
    shared = LOOPBACK | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": "2"} | more
    return [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"]


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return save_bases(tmp_path_factory.mktemp("bases"), dropout=0.0)


@pytest.fixture(scope="module")
def alone(bases, tmp_path_factory):
    return cache(lambda case: train(case, bases, tmp_path_factory.mktemp(case)))


def history_of(folder):
    return json.loads(Path(folder, "trainer_state.json").read_bytes())["log_history"][:-1]


def assert_like_one_process(folder, one):
    run = load_run(folder)
    assert run.report["processes"] == 2 and run.report["train"]["steps"] == 6
    assert run.after == pytest.approx(one.after, rel=1e-3, abs=1e-3)
    # Adam hides a gradient that is wrongly scaled, so compare its norm too, and the routers' own figures.
    for ours, theirs in zip(history_of(folder), history_of(one.folder), strict=True):
        compared = {"loss", "eval_loss", "grad_norm", "extra_loss", "skipped_layers", "penalty"} & set(theirs)
        assert compared and {name: ours[name] for name in compared} == pytest.approx(
            {name: theirs[name] for name in compared}, rel=1e-3, abs=1e-5
        )
    ours, theirs = (
        torch.cat([each.flatten() for each in weights_of(path).values()]) for path in (folder, one.folder)
    )
    assert (ours - theirs).abs().mean() < 1e-5


@contextmanager
def ctrl_c_in_the_second_process(step):
    on_step_end = Monitor.on_step_end

    def interrupting(self, args, state, control, **_):
        on_step_end(self, args, state, control)
        if state.global_step == step and not is_main():
            signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with patch.object(Monitor, "on_step_end", interrupting), pytest.raises(KeyboardInterrupt):
        yield


def everything_in_one_launch(bases, root):
    """What each of the two processes does. It leaves a note of what it printed, wrote and computed."""
    os.chdir(root)
    written, passes, compute_loss = [], [], MicroBatching.compute_loss

    def watch(event, arguments):
        if (
            event == "open"
            and arguments[2] & (os.O_WRONLY | os.O_RDWR)
            or event in ("os.rename", "os.remove")
        ):
            written.append(str(arguments[0]))

    def counted(self, *args, **kwargs):
        passes.append("filler" if self.filling else "real")
        return compute_loss(self, *args, **kwargs)

    with (
        open(f"printed-{process_index()}", "w", encoding="utf-8") as printed,
        patch.object(sys, "stdout", printed),
        patch.object(MicroBatching, "compute_loss", counted),
    ):
        sys.addaudithook(watch)
        for case in CASES:
            assert train(case, bases, f"out/{case}").report["train"]["steps"] == 6
        with ctrl_c_in_the_second_process(3):
            train("router", bases, "out/interrupted")
        on_main(lambda: shutil.copytree("out/interrupted", "out/left"))
        train("router", bases, "out/interrupted")
        with pytest.raises(InputError, match="different seed"):
            train("router", bases, "out/router", seed=1)
        with pytest.raises(InputError, match="NaN|nan"):
            train("full", bases, "out/nan", learning_rate=1e30)
    note = {"written": [path for path in written if "out/" in path], "passes": passes}
    Path(f"note-{process_index()}").write_text(json.dumps(note))


def from_a_notebook(*arguments):
    from accelerate import notebook_launcher

    notebook_launcher(everything_in_one_launch, arguments, num_processes=2, use_port=free_port())


@pytest.fixture(scope="module")
def launched(bases, tmp_path_factory):
    root = tmp_path_factory.mktemp("two")
    assert in_children(from_a_notebook, bases, root, environments=[LOOPBACK]) == [0]
    return root


@launches
@pytest.mark.slow
def test_two_processes_from_notebook_launcher_train_every_recipe_like_one(launched, bases, alone):
    for case in CASES:
        assert_like_one_process(launched / "out" / case, alone(case))

    main, other = (json.loads((launched / f"note-{rank}").read_text()) for rank in "01")
    assert main["written"] and not other["written"]
    assert "shared by 2 processes" in (launched / "printed-0").read_text("utf-8")
    assert not (launched / "printed-1").read_text("utf-8")
    assert len(main["passes"]) == len(other["passes"]) and set(other["passes"]) == {"real", "filler"}

    # One process was interrupted. Both saved and stopped, and two processes or one can go on from there.
    assert_same_run(load_run(launched / "out/interrupted"), load_run(launched / "out/router"))
    assert (launched / "out/left/checkpoint-3").is_dir()
    continued = train("router", bases, launched / "out/left").report["train"]["losses"]
    assert continued == pytest.approx(alone("router").report["train"]["losses"], rel=1e-4)


@launches
@pytest.mark.slow
def test_accelerate_launch_runs_the_command(bases, alone, jsonl):
    given = options(
        "full", bases, data=jsonl(CHATS[:10]), eval_data=jsonl(CHATS[10:], "held.jsonl"), out="run"
    )
    del given["activation_checkpointing"]
    flags = [text for name, value in given.items() for text in ("--" + name.replace("_", "-"), str(value))]
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", CONFIGS / "ddp.yaml"]
    command = [
        *launch,
        "--main_process_port",
        free_port(),
        "-m",
        "ft_notebooks",
        "train",
        "full",
        *flags,
        "--json",
    ]
    done = subprocess.run(command, env=os.environ | LOOPBACK, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["processes"] == 2  # one object, from one process
    assert_like_one_process("run", alone("full"))


def environment_of(config):
    """The variables that `accelerate launch` would set for this config."""
    from accelerate.commands import launch
    from accelerate.utils.launch import prepare_deepspeed_cmd_env, prepare_multi_gpu_env

    words = [
        "--config_file",
        str(CONFIGS / f"{config}.yaml"),
        "--main_process_port",
        free_port(),
        "script.py",
    ]
    args = launch._validate_launch_command(launch.launch_command_parser().parse_args(words))[0]
    args.deepspeed_fields_from_accelerate_config = ""
    variables = prepare_deepspeed_cmd_env(args)[1] if args.use_deepspeed else prepare_multi_gpu_env(args)
    return {name: value for name, value in variables.items() if name.startswith(("ACCELERATE_", "FSDP_"))}


FSDP_CASES = ["full", "long-context"]  # every weight, and adapters


def with_fsdp_on_the_cpu(bases):
    """PyTorch can shard over CPU processes. Accelerate, and so this package, allows that only on GPUs."""
    from accelerate.state import AcceleratorState, DistributedType, PartialState

    start, problem = AcceleratorState.__init__, steps._problem

    def as_on_gpus(self, *args, fsdp_plugin=None, **kwargs):
        start(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState._shared_state["distributed_type"] = DistributedType.FSDP

    with (
        patch.object(AcceleratorState, "__init__", as_on_gpus),
        patch.object(steps, "_problem", lambda settings, device: problem(settings, "cuda")),
    ):
        for case in FSDP_CASES:
            with ctrl_c_in_the_second_process(3):
                train(case, bases, case)
            train(case, bases, case)


@launches
@pytest.mark.slow
def test_fsdp_on_two_cpu_processes_stops_continues_and_ends_like_one(bases, alone):
    assert in_children(with_fsdp_on_the_cpu, bases, environments=two_processes(**environment_of("fsdp"))) == [
        0,
        0,
    ]
    for case in FSDP_CASES:
        assert Path(case, "checkpoint-6", "pytorch_model_fsdp.bin").is_file()
        assert_like_one_process(case, alone(case))

    for name in ("report.json", "checkpoint-6/checkpoint.json"):
        Path("full", name).unlink()
    with pytest.raises(InputError, match="written with FSDP.*Launch the run as before"):
        train("full", bases, "full")


@pytest.mark.parametrize(
    "config, case, changes, message",
    [
        *((config, "router", {}, "Routers cannot be trained with") for config in ("fsdp", "zero2", "zero3")),
        *((config, "translation", {}, "cannot shard 4-bit") for config in ("fsdp", "zero3")),
        *((config, "full", {}, "needs CUDA cards") for config in ("fsdp", "zero2", "zero3")),
        ("zero2", "translation", {}, "needs CUDA cards"),  # it has passed every other check
        ("zero2", "long-context", {"backend": "unsloth"}, "Unsloth"),
        ("fsdp", "full", {"optimizer": "paged_adamw_8bit"}, "Set optimizer to adamw_torch_fused"),
        ("ddp", "full", {"trainer_args": {"deepspeed": "config.json"}}, "accelerate launch --config_file"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(bases, config, case, changes, message):
    with patch.dict(os.environ, environment_of(config)), pytest.raises(InputError, match=message):
        train(case, bases, "run", **changes)
    assert not Path("run").exists()


def test_fsdp_refuses_layers_that_share_weights(bases):
    layers = {
        "num_hidden_layers": 3,
        "layers_block_type": ["mamba", "hybrid", "hybrid"],
        "num_key_value_heads": 4,
    }
    zamba = load_model(save_tiny_model("zamba2", "zamba2", mamba_d_state=8, n_mamba_heads=2, **layers))
    llama, t5 = (load_model(bases / name) for name in ("llama", "t5"))
    with patch.dict(os.environ, environment_of("fsdp")):
        steps.check_shardable(llama)
        for model in (zamba, t5):
            with pytest.raises(InputError, match="share .*FSDP cannot shard"):
                steps.check_shardable(model)


@pytest.mark.parametrize(
    "launch, placed", [({}, "auto"), ({"RANK": "3", "LOCAL_RANK": "1", "WORLD_SIZE": "4"}, {"": 1})]
)
def test_each_of_several_processes_takes_one_card(launch, placed):
    from ft_notebooks.models import _device_map

    with patch.dict(os.environ, launch), patch.object(torch.cuda, "device_count", return_value=2):
        assert _device_map("cuda") == placed
