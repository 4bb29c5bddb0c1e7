"""What each part of the fast path gains on a CPU: one training step with it and without it.

python benchmarks/ablation.py FILE --method lora
"""

import time
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from unittest.mock import patch

import torch
from turns import OURS, parser_for, take_turns

import ft_notebooks as ft
from ft_notebooks.batching import Collator, attention, pack_batch
from ft_notebooks.cli.speed import load
from ft_notebooks.models import fused, load_model, loss
from ft_notebooks.training import trainers

WITHOUT: dict[str, tuple[object, str, object]] = {  # what to replace, and with what
    "attention in blocks": (attention, "LONGEST", 0),
    "fused adapters": (fused, "_is_plain_lora", lambda _: False),
    "fused norms": (fused, "_NORMS", ()),
    "fused MLPs": (fused, "_MLP_PARTS", {}),
    "the loss in chunks": (loss, "logit_scale", lambda _: None),
    "keeping freed memory": (trainers, "_keeping_freed_memory", nullcontext),
}


def main() -> None:
    parser = parser_for(__doc__, turns=7)
    parser.add_argument("file", help="training rows, of which the first 8 make the step")
    parser.add_argument("--method", choices=["lora", "full"], default="lora")
    parser.add_argument("--parts", nargs="+", choices=WITHOUT, default=list(WITHOUT))
    options = parser.parse_args()
    settings = ft.Settings(
        data=options.file, max_length=512, allow_dropped=True, precision="fp32", device="cpu"
    )
    model = (
        load(settings, None) if options.method == "lora" else load_model(settings.model, dtype=torch.float32)
    )
    packs = pack_batch(Collator(0)(list(ft.prepare_data(settings).train.select(range(8)))), 1024)
    optimizer = torch.optim.AdamW(
        [each for each in model.parameters() if each.requires_grad], 1e-5, fused=True
    )

    def step() -> None:
        for pack in packs:
            loss.summed_loss(model, pack).backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        optimizer.zero_grad()

    def turn(name: str) -> tuple[float, None]:
        change: AbstractContextManager[object] = (
            patch.object(*WITHOUT[name]) if name in WITHOUT else nullcontext()
        )
        with (
            change,
            trainers._keeping_freed_memory(),
            fused.fused_layers(model),
            attention.attending_in_packs(model),
        ):
            if name in (OURS, "keeping freed memory"):  # these follow a change in how memory is kept
                step()
            start = time.process_time()
            step()
            return time.process_time() - start, None

    model.train()
    sides = {name: partial(turn, name) for name in (OURS, *options.parts)}
    take_turns("A step's processor time, without each part", sides, options.turns, lambda *_: "")


if __name__ == "__main__":
    main()
