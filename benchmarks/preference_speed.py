"""Preference training beside TRL's stock `DPOTrainer` at its best, on the same encoded pairs.

    python benchmarks/preference_speed.py FILE

TRL's precision, attention and micro-batch are searched first. The fastest then takes turns with ft-notebooks,
each trial in a new process. Every pair is new, so both sides compute its reference within the timed steps.
"""

import random
import tempfile
from dataclasses import replace
from functools import partial

import torch
from datasets import Dataset
from transformers import Trainer
from trl import DPOConfig
from turns import OURS, parser_for, take_turns

from ft_notebooks._internals.trainers import EncodedDPOTrainer
from ft_notebooks.cli.speed import IN_ORDER, Peer, apart, timed
from ft_notebooks.models import load_model
from ft_notebooks.preparation import PreparedData
from ft_notebooks.recipes.preference import (
    PROFILES,
    PreferenceSettings,
    add_adapters,
    make_trainer,
    prepare_pairs,
)
from ft_notebooks.runtime import detect_runtime


def some_steps(settings: PreferenceSettings) -> PreparedData:
    """A seeded sample of pairs. Those of each step are sorted by length, so that TRL pads little."""
    data, size = prepare_pairs(settings), settings.batch_size
    tokens = list(data.train["tokens"])
    chosen = random.Random(0).sample(range(0, len(tokens), 2), size * (settings.max_steps or 1))
    steps = (
        sorted(chosen[at : at + size], key=lambda i: max(tokens[i : i + 2]))
        for at in range(0, len(chosen), size)
    )
    return replace(
        data, train=data.train.select([at + side for step in steps for at in step for side in (0, 1)])
    )


def trainer_for(settings: PreferenceSettings, data: PreparedData, folder: str, peer: Peer | None) -> Trainer:
    runtime = detect_runtime(precision=peer.precision if peer else settings.precision)
    model = load_model(
        settings.model, runtime=runtime, attn_implementation=peer.attention if peer else "sdpa"
    )
    torch.manual_seed(0)
    model = add_adapters(model, settings)
    if not peer:
        return make_trainer(model, data, settings, folder)
    pairs = []
    for chosen, rejected in zip(*[iter(data.train)] * 2, strict=True):
        ids, at = chosen["input_ids"], chosen["tokens"] - chosen["trained_tokens"]
        pairs.append(
            {"prompt_ids": ids[:at], "chosen_ids": ids[at:], "rejected_ids": rejected["input_ids"][at:]}
        )
    config = DPOConfig(folder, **peer.arguments(settings, model), max_length=None)
    return EncodedDPOTrainer(
        model, args=config, train_dataset=Dataset.from_list(pairs), processing_class=data.tokenizer
    )


def trial(settings: PreferenceSettings, peer: Peer | None) -> tuple[float, float, float]:
    """Tokens a second after the first step, peak GB, and the last step's loss."""
    data = some_steps(settings)
    with tempfile.TemporaryDirectory() as folder:
        trainer = trainer_for(settings, data, folder, peer)
        result = timed(trainer, sum(list(data.train["tokens"])[2 * settings.batch_size :]))
    loss = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry][-1]
    return result.tokens_per_second, result.peak_gb, loss


def best_peer(settings: PreferenceSettings) -> Peer:
    runtime, speeds = detect_runtime(), dict[Peer, float]()

    def fastest(*peers: Peer) -> Peer:
        for peer in peers:
            if peer not in speeds:
                speeds[peer] = apart(trial, settings, peer)[0]
                print(f"TRL, {peer}: {speeds[peer]:.0f} tokens a second", flush=True)
        return max(speeds, key=speeds.__getitem__)

    precisions = ["bf16", "fp32"] if runtime.bf16_products else [runtime.precision]
    best = fastest(*(Peer(each, "sdpa", 1) for each in precisions))
    best = fastest(replace(best, attention="eager"))
    return fastest(*(replace(best, micro_batch=size) for size in (2, 4) if settings.batch_size % size == 0))


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("file", help="preference pairs, in any form that ft-notebooks reads")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--steps", type=int, default=1, help="timed steps in a trial; use 20 or more on a GPU"
    )
    parser.add_argument("--batch-size", type=int, default=8, help="pairs in a step")
    parser.add_argument("--max-length", type=int, default=1024)
    parser.add_argument(
        "--peer", nargs=3, metavar=("PRECISION", "ATTENTION", "MICRO_BATCH"), help="skip the search"
    )
    options = parser.parse_args()
    settings = PreferenceSettings(
        model=options.model,
        data=options.file,
        max_steps=options.steps + 1,
        batch_size=options.batch_size,
        max_length=options.max_length,
        allow_dropped=True,
        lora_rank=32,
        lora_alpha=64,
        micro_batch_tokens=PROFILES["quick"].micro_batch_tokens,
        validation=0,
        trainer_args=IN_ORDER,
    )
    peer = (
        Peer(options.peer[0], options.peer[1], int(options.peer[2])) if options.peer else best_peer(settings)
    )

    def turn(side: Peer | None) -> tuple[float, str]:
        speed, peak, loss = apart(trial, settings, side)
        return 1000 / speed, f"{peak:.2f} GB, last loss {loss:.4f}"

    sides = {OURS: partial(turn, None), f"TRL, {peer}": partial(turn, peer)}
    take_turns("A thousand tokens", sides, options.turns, lambda note, _: note)


if __name__ == "__main__":
    main()
