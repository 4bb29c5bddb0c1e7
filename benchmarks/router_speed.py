"""Prefill and decoding speed of a depth-routed model, as a ratio to its base model in the same run.

python benchmarks/router_speed.py TEST RUN

Both models read the same held-out conversations, with the routers deciding for themselves. They take
turns, and each one's best time on each conversation counts.
"""

import argparse
import json
import random
import time
from collections.abc import Callable
from typing import Any

import torch

from ft_notebooks.preparation import prepare_data
from ft_notebooks.recipes import router
from ft_notebooks.recipes.router import record_gates
from ft_notebooks.runs import load_run
from ft_notebooks.templates import IGNORED

DECODED = 32


def prefill(model: Any, example: Any) -> tuple[float, int]:
    """Seconds to read a whole conversation into the cache, and its tokens."""
    ids = torch.tensor([example["input_ids"]], device=model.device)
    start = time.perf_counter()
    model(ids, use_cache=True, logits_to_keep=1).logits.cpu()
    return time.perf_counter() - start, ids.shape[1]


def decode(model: Any, example: Any) -> tuple[float, int]:
    """Seconds to step through the start of the first answer with the cache, and its tokens."""
    ids = torch.tensor([example["input_ids"]], device=model.device)
    answer = next(place for place, label in enumerate(example["labels"]) if label != IGNORED)
    outputs = model(ids[:, :answer], use_cache=True, logits_to_keep=1)
    name = "cache" if "cache" in outputs else "past_key_values"
    tokens = torch.split(ids[:, answer : answer + DECODED], 1, dim=1)
    start = time.perf_counter()
    for token in tokens:
        model(token, use_cache=True, **{name: outputs[name]}).logits.cpu()
    return time.perf_counter() - start, len(tokens)


def compare(
    job: Callable[[Any, Any], tuple[float, int]], base: Any, routed: Any, examples: list[Any], repeats: int
) -> dict[str, Any]:
    seconds, ratios, tokens, skips = torch.zeros(2), [], 0, 0
    for example in examples:
        with record_gates(routed) as gates:  # this also warms up
            _, count = job(routed, example)
        layers = sum(hasattr(layer, "router") for layer in routed.get_decoder().layers)
        timed = torch.cat(
            [torch.cat(gates[start : start + layers]) for start in range(0, len(gates), layers)], dim=1
        )
        best = torch.tensor(
            [[job(model, example)[0] for model in (base, routed)] for _ in range(repeats)]
        ).amin(dim=0)
        seconds, tokens, skips = seconds + best, tokens + count, skips + int((timed[:, -count:] <= 0.5).sum())
        ratios.append(round(float(best[0] / best[1]), 2))
    return {
        "job": job.__name__,
        "tokens": tokens,
        "skipped_layers": round(skips / tokens, 2),
        "base_tokens_per_second": round(tokens / float(seconds[0]), 1),
        "routed_tokens_per_second": round(tokens / float(seconds[1]), 1),
        "speed_up": round(float(seconds[0] / seconds[1]), 3),
        "speed_up_by_conversation": ratios,
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("test")
    parser.add_argument("run")
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)

    run = load_run(arguments.run)
    settings: Any = run.settings.replace(eval_data=arguments.test)
    held_out = prepare_data(settings).held_out.to_list()
    examples = random.Random(0).sample(held_out, min(arguments.rows, len(held_out)))
    base = router.load_base(settings)
    for job in (prefill, decode):
        print(json.dumps(compare(job, base, run.model, examples, arguments.repeats)), flush=True)


if __name__ == "__main__":
    main()
