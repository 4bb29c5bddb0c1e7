"""The time to a verdict, from start to exit, beside a plain script that does the same training and measuring.

    python benchmarks/verdict_speed.py lora --peer fp32 sdpa 4 packed

Ours is `ft-notebooks train RECIPE`, and the peer is plain_verdict.py. Take --peer from training_speed.py's search.
"""

import json
import math
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import TypeAlias

from transformers import PreTrainedModel
from turns import OURS, clocked, parser_for, take_turns

import ft_notebooks as ft
from ft_notebooks.cli.speed import Peer
from ft_notebooks.data import iter_rows
from ft_notebooks.recipes import find_recipe, full
from ft_notebooks.templates import ChatRenderer
from ft_notebooks.training.validation import split_for_validation

Report: TypeAlias = dict[str, dict[str, float]]


def job_for(recipe: str, settings: ft.Settings, peer: Peer, answers_at_once: int) -> dict[str, object]:
    """What the plain script has to do, with every example and prompt encoded as ours are."""
    steps, stages = find_recipe(recipe), []
    data, model = steps.prepare(settings), steps.load_base(settings)
    renderer, tokens = ChatRenderer(data.tokenizer), ["input_ids", "labels"]

    def note_stage(_: PreTrainedModel, data: ft.PreparedData, settings: ft.Settings) -> ft.Evaluation:
        chats = [row["messages"] or [] for row in iter_rows(data.held_out_rows)]
        prompts = [(renderer.prompt_ids(data.as_prompted(each[:-1])), each[-1]["content"]) for each in chats]
        losses = {"loss": data.held_out.select_columns(tokens).to_list()}
        losses |= {"english_loss": full._english(data, settings)} if recipe == "full" else {}
        stages.append({"prompts": prompts, "losses": losses})
        return ft.Evaluation({})

    note_stage(model, data, settings)
    ft.measure_prompted(model, data, settings, note_stage)
    train, validation = split_for_validation(data, settings)
    assert validation and settings.max_steps
    with tempfile.TemporaryDirectory() as folder:
        ours = ft.make_trainer(steps.adapt(model, settings), data, settings, folder).args
    same = (
        "max_steps",
        "warmup_steps",
        "weight_decay",
        "eval_strategy",
        "eval_steps",
        "load_best_model_at_end",
    )
    arguments = peer.arguments(settings, model) | {name: getattr(ours, name) for name in same}
    if ours.load_best_model_at_end:
        arguments |= {"save_strategy": "best", "metric_for_best_model": "eval_loss", "save_total_limit": 1}
    arguments |= {"padding_free": peer.layout == "packed", "train_sampling_strategy": "random"}
    lora = settings if isinstance(settings, ft.LoraSettings) else None
    return {
        "model": settings.model,
        "device": model.device.type,
        "dtype": {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}[peer.precision],
        "attention": peer.attention,
        "load_in_4bit": lora and lora.load_in_4bit,
        "lora": lora and {"r": lora.lora_rank, "lora_alpha": lora.lora_alpha},
        "arguments": arguments,
        "train": train.select_columns(tokens).to_list(),
        "validation": validation.select_columns(tokens).to_list(),
        "max_new_tokens": data.answer_limit(settings.max_new_tokens),
        "answers_at_once": answers_at_once,
        **dict(zip(("before", "prompted"), stages, strict=True)),
    }


def from_start_to_exit(*arguments: str) -> tuple[float, Report]:
    """Run Python with these arguments and a new folder, in which it leaves a report."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, *arguments, f"{folder}/run"]
        seconds, _ = clocked(lambda: subprocess.run(command, check=True, stdout=sys.stderr))
        return seconds, json.loads(Path(folder, "run", "report.json").read_text())


def scores(report: Report, _: Report) -> str:
    found = (
        (name, stage) for name in ("loss", "exact_match", "chrf") for stage in ("before", "prompted", "after")
    )
    return ", ".join(
        f"{name} {stage} {report[stage][name]:.3f}" for name, stage in found if name in report[stage]
    )


def main() -> None:
    parser = parser_for(__doc__, turns=1)
    parser.add_argument("recipe", choices=["lora", "full", "translation"])
    parser.add_argument(
        "--peer", nargs=4, required=True, metavar=("PRECISION", "ATTENTION", "MICRO_BATCH", "LAYOUT")
    )
    parser.add_argument("--answers-at-once", type=int, default=32, help="the peer's batch for `generate`")
    parser.add_argument("--share", type=float, default=1, help="of the profile's steps and held-out rows")
    options = parser.parse_args()
    precision, attention, micro_batch, layout = options.peer
    settings = find_recipe(options.recipe).profile("quick")
    sizes = {
        "max_steps": settings.max_steps or 0,
        "max_eval_rows": len(ft.prepare_data(settings).held_out_rows),
    }
    sizes = (
        {name: math.ceil(size * options.share) for name, size in sizes.items()} if options.share < 1 else {}
    )
    settings, peer = settings.replace(**sizes), Peer(precision, attention, int(micro_batch), layout)
    flags = [f"--{name.replace('_', '-')}={size}" for name, size in sizes.items()]
    with tempfile.TemporaryDirectory() as folder:
        job = Path(folder, "job.json")
        job.write_text(json.dumps(job_for(options.recipe, settings, peer, options.answers_at_once)))
        sides = {
            OURS: partial(from_start_to_exit, "-m", "ft_notebooks", "train", options.recipe, *flags, "--out"),
            "TRL and generate": partial(
                from_start_to_exit, str(Path(__file__).with_name("plain_verdict.py")), str(job)
            ),
        }
        take_turns(f"{options.recipe} {' '.join(flags)}", sides, options.turns, scores)


if __name__ == "__main__":
    main()
