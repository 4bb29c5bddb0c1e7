"""How fast a run answers, beside CTranslate2 and `model.generate` on its merged model, all in fp32.

    pip install ctranslate2
    python benchmarks/answer_speed.py RUN

The prompts are held-out ones whose answers are not among those that the run drafts from, and it forgets what it
has learned before each turn. Every side first answers one other prompt, untimed. CTranslate2 keeps the prompts'
shared prefix between calls, as we do.
"""

import tempfile
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TypeAlias

import torch
from turns import OURS, clocked, parser_for, take_turns

import ft_notebooks as ft
from ft_notebooks.batching import common_prefix
from ft_notebooks.models import load_model
from ft_notebooks.templates import stop_options

Answers: TypeAlias = Callable[[list[str]], list[str]]


def encoded(run: ft.Run, prompts: list[str]) -> list[list[int]]:
    return [run.prompt_ids(each, run.tools) for each in run.conversations(prompts, {})]


def with_generate(run: ft.Run, merged: Path) -> Answers:
    model, tokenizer = load_model(merged, dtype=torch.float32), run.tokenizer

    def answers(prompts: list[str]) -> list[str]:
        batch = tokenizer.pad({"input_ids": encoded(run, prompts)}, padding_side="left", return_tensors="pt")
        written = model.generate(
            **batch.to(model.device), max_new_tokens=run.token_limit(None), max_length=None
        )
        return list(
            tokenizer.batch_decode(written[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
        )

    return answers


def with_ctranslate2(run: ft.Run, merged: Path, prefix: int, precision: str) -> Answers:
    library, tokenizer, folder = import_module("ctranslate2"), run.tokenizer, merged.with_name("ctranslate2")
    if not folder.exists():
        library.converters.TransformersConverter(str(merged)).convert(str(folder), quantization="float32")
    engine = library.Generator(
        str(folder), run.model.device.type, compute_type=precision, intra_threads=torch.get_num_threads()
    )

    def answers(prompts: list[str]) -> list[str]:
        tokens = [tokenizer.convert_ids_to_tokens(ids) for ids in encoded(run, prompts)]
        results = engine.generate_batch(
            [each[prefix:] for each in tokens],
            static_prompt=tokens[0][:prefix],
            max_length=run.token_limit(None),
            include_prompt_in_result=False,
            end_token=stop_options(run.model, tokenizer)["eos_token_id"],
        )
        return [tokenizer.decode(each.sequences_ids[0]) for each in results]

    return answers


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("run")
    parser.add_argument("--batch", type=int, default=48, help="prompts that are answered at once")
    parser.add_argument("--singles", type=int, default=12, help="prompts that are answered one by one")
    options = parser.parse_args()
    torch.backends.cuda.enable_cudnn_sdp(False)  # or on an H100 `generate` plans anew for every token
    run = ft.load_run(options.run)
    known = {each["prompt"] for each in run.report["samples"]["after"]}
    first, *prompts = [each["prompt"] for each in run.evaluation().samples if each["prompt"] not in known]
    prefix = common_prefix([torch.tensor(ids) for ids in encoded(run, [first, *prompts])])

    def turn(answers: Answers, calls: list[list[str]]) -> tuple[float, list[str]]:
        vars(run).pop("cache", None)
        answers([first])
        seconds, found = clocked(lambda: [text.strip() for call in calls for text in answers(call)])
        return seconds / len(calls), found

    def same(theirs: list[str], ours: list[str]) -> str:
        return f"{sum(one == other for one, other in zip(theirs, ours, strict=True))} of {len(ours)} answers are ours"

    with tempfile.TemporaryDirectory() as folder:
        merged = run.export(Path(folder) / "merged", precision="fp32").folder
        sides: dict[str, Answers] = {
            OURS: run.generate,
            "CTranslate2": with_ctranslate2(run, merged, prefix, "float32"),
            "CTranslate2 in int8": with_ctranslate2(run, merged, prefix, "int8"),
            "model.generate": with_generate(run, merged),
        }
        jobs = {
            "At once": [prompts[: options.batch]],
            "One by one": [[each] for each in prompts[: options.singles]],
        }
        for title, calls in jobs.items():
            take_turns(
                title, {name: partial(turn, each, calls) for name, each in sides.items()}, options.turns, same
            )


if __name__ == "__main__":
    main()
