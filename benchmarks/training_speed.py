"""Training speed, peak memory and held-out loss beside TRL at its best, on the same encoded examples.

    python benchmarks/training_speed.py FILE --method lora qlora full

TRL's settings are searched first: precision and attention, then batching, then with --compile torch.compile.
The fastest then takes turns with ft-notebooks, each trial in a new process. On a CUDA card Unsloth joins in,
if it is installed. An encoder-decoder's peer is transformers' Seq2SeqTrainer.
"""

import argparse
import importlib.util
import random
import tempfile
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from datasets import Dataset
from turns import OURS, parser_for, take_turns

import ft_notebooks as ft
from ft_notebooks.cli.speed import Peer, Result, apart, load, timed, trainer_for
from ft_notebooks.runtime import Runtime

if TYPE_CHECKING:  # Unsloth has to come before transformers, and each trial imports this file again
    from transformers import PreTrainedModel, Trainer


@dataclass(frozen=True)
class Work:
    """What every trainer is given. The first step warms up, and is not timed."""

    method: str
    steps: "list[list[ft.Example]]"
    held_out: "list[ft.Example]"
    settings: "ft.Settings"
    encoder_decoder: bool

    def tokens(self, steps: slice) -> int:
        examples = [each for step in self.steps[steps] for each in step]
        return sum(len(each["input_ids"]) + self.encoder_decoder * len(each["labels"]) for each in examples)


def model_for(work: Work, peer: Peer | None) -> "PreTrainedModel":
    from ft_notebooks.models import load_model

    options: dict[str, Any] = {"dropout_rate": 0.0} if work.encoder_decoder else {}
    if work.method == "qlora":
        dtype = ft.detect_runtime(precision=(peer or work.settings).precision).dtype
        options["quantization_config"] = ft.nf4_config(dtype)
    if work.method != "full":
        return load(work.settings, peer, **options)
    if peer and peer.unsloth:
        unsloth = importlib.import_module("unsloth").FastLanguageModel
        return unsloth.from_pretrained(work.settings.model, load_in_4bit=False, full_finetuning=True)[0]
    options |= {"attn_implementation": peer.attention} if peer else {}
    return load_model(
        work.settings.model, dtype=torch.float32, **options
    )  # both sides keep fp32 master weights


def trainer_of(work: Work, folder: str, peer: Peer | None) -> "Trainer":
    from transformers import DataCollatorForSeq2Seq, Seq2SeqTrainer, Seq2SeqTrainingArguments

    examples = Dataset.from_list([each for step in work.steps for each in step])
    data, model = replace(ft.prepare_data(work.settings), train=examples), model_for(work, peer)
    if peer and work.encoder_decoder:  # TRL has no trainer for these
        arguments = Seq2SeqTrainingArguments(folder, **peer.arguments(work.settings, model))
        columns = examples.select_columns(["input_ids", "labels"])
        return Seq2SeqTrainer(model, arguments, DataCollatorForSeq2Seq(data.tokenizer), columns)
    weights = [(weight, weight.data) for weight in model.parameters() if peer and weight.requires_grad]
    trainer = trainer_for(model, data, work.settings, folder, peer)
    for weight, values in weights:
        weight.data = values  # TRL puts a 4-bit model's adapters in bf16; keep the precision equal
    return trainer


def trial(work: Work, peer: Peer | None) -> Result:
    """Train once through `work`: with ft-notebooks if there is no `peer`."""
    with tempfile.TemporaryDirectory() as folder:
        return timed(trainer_of(work, folder, peer), work.tokens(slice(1, None)), work.held_out)


def survey(options: argparse.Namespace) -> tuple[Work, Runtime]:
    from ft_notebooks.batching import common_prefix

    given = {
        "batch_size": options.batch_size,
        "precision": options.precision,
        "max_length": options.max_length,
        "validation": 0,
    }
    settings = ft.Settings(model=options.model, data=options.file, allow_dropped=True, **given)
    data, runtime = ft.prepare_data(settings), ft.detect_runtime(precision=options.precision)
    size, count = options.batch_size, (options.steps + 1) * options.batch_size
    chosen = [data.train[index] for index in random.Random(0).sample(range(len(data.train)), count)]
    chosen += list(data.held_out)[: options.held_out]
    cut = common_prefix([torch.tensor(each["input_ids"]) for each in chosen]) if options.no_prefix else 0
    columns = [
        {**each, "input_ids": each["input_ids"][cut:], "labels": each["labels"][cut:]} for each in chosen
    ]
    examples: list[ft.Example] = columns  # type: ignore[assignment]
    steps = [
        sorted(examples[at : at + size], key=lambda each: -len(each["input_ids"]))
        for at in range(0, count, size)
    ]
    few_rows = {
        "data": list(data.train_rows.select_columns("messages"))[:4],
        "held_out": 1,
    }  # for the tokenizer
    work = Work("lora", steps, examples[count:], settings.replace(**few_rows), data.encoder_decoder)
    return work, runtime


def search(work: Work, runtime: Runtime, with_compile: bool) -> Peer:
    """The peer's fastest settings, found one kind at a time, on a warm-up of one step and one more."""
    short, speeds = (
        replace(work, steps=work.steps[: 4 if runtime.device == "cuda" else 2], held_out=[]),
        dict[Peer, float](),
    )

    def fastest(*peers: Peer) -> Peer:
        for peer in [each for each in peers if each not in speeds]:
            speeds[peer] = apart(trial, short, peer).tokens_per_second
            print(f"{work.method} search: {peer}: {speeds[peer]:.0f} tokens/s", flush=True)
        return max(speeds, key=speeds.__getitem__)

    precisions = ["bf16", "fp32"] if runtime.bf16_products else [runtime.precision]
    best = fastest(*map(Peer, precisions), Peer(precisions[0], "eager"))
    best = fastest(*(replace(best, micro_batch=size) for size in (2, work.settings.batch_size)))
    if not work.encoder_decoder:
        best = fastest(
            *(
                replace(best, layout="packed", micro_batch=size)
                for size in (best.micro_batch, work.settings.batch_size)
            )
        )
    return fastest(replace(best, compiled=True)) if with_compile else best


def compare(work: Work, runtime: Runtime, best: Peer, turns: int) -> None:
    peers, tokens = {OURS: None, f"TRL, {best}": best}, work.tokens(slice(1, None))
    if runtime.device == "cuda" and importlib.util.find_spec("unsloth"):
        peers["Unsloth"] = replace(best, unsloth=True, compiled=False)

    def turn(peer: Peer | None) -> tuple[float, Result]:
        result = apart(trial, work, peer, unsloth=bool(peer and peer.unsloth))
        return tokens / result.tokens_per_second, result

    take_turns(
        f"{work.method}: {tokens:,} tokens on {runtime}",
        {name: partial(turn, peer) for name, peer in peers.items()},
        turns,
        lambda result, _: f"{result.peak_gb:.2f} GB, held-out loss {result.held_out_loss:.3f}",
    )


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("file", help="training rows, in any format that ft-notebooks reads")
    parser.add_argument(
        "--method", dest="methods", nargs="+", choices=["lora", "qlora", "full"], default=["lora"]
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--steps", type=int, default=2, help="timed steps in a trial; use 20 or more on a GPU"
    )
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--max-length", type=int, default=512)
    parser.add_argument("--held-out", type=int, default=4, help="rows that the loss is measured on")
    parser.add_argument("--precision", default="auto", help="fp32 holds both sides to that")
    parser.add_argument("--no-prefix", action="store_true", help="cut off the prefix that all examples share")
    parser.add_argument("--compile", action="store_true", help="also try torch.compile, which takes minutes")
    parser.add_argument(
        "--peer", nargs=4, metavar=("PRECISION", "ATTENTION", "MICRO_BATCH", "LAYOUT"), help="skip the search"
    )
    options = parser.parse_args()
    work, runtime = apart(survey, options)
    for method in options.methods:
        work = replace(work, method=method)
        given = options.peer and Peer(*options.peer[:2], int(options.peer[2]), options.peer[3])  # type: ignore[call-arg]
        compare(work, runtime, given or search(work, runtime, options.compile), options.turns)


if __name__ == "__main__":
    main()
