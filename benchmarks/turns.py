"""What the speed benchmarks share: the sides take turns, and the result is a ratio within one run."""

import argparse
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

OURS = "ft-notebooks"
T = TypeVar("T")


def parser_for(description: str | None, turns: int = 3) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--turns", type=int, default=turns, help="how often each side is measured")
    return parser


def clocked(work: Callable[[], T]) -> tuple[float, T]:
    """The seconds that `work` takes, and its result."""
    start, result = time.perf_counter(), work()
    return time.perf_counter() - start, result


def take_turns(
    title: str, sides: Mapping[str, Callable[[], tuple[float, T]]], turns: int, note: Callable[[T, T], str]
) -> None:
    """Each side gives its seconds and a result. `note` describes a side's first result, beside ours."""
    found: dict[str, list[tuple[float, T]]] = {name: [] for name in sides}
    for _ in range(turns):
        for name, side in sides.items():
            found[name].append(side())
    print(title)
    for name, own in found.items():
        ratios = [theirs[0] / ours[0] for theirs, ours in zip(own, found[OURS], strict=True)]
        ratio = "" if name == OURS else f", {_middle(ratios)} times ours"
        seconds = _middle([each[0] for each in own])
        print(f"  {name}: {seconds} s{ratio}. {note(own[0][1], found[OURS][0][1])}", flush=True)


def _middle(values: Sequence[float]) -> str:
    spread = f" ({min(values):.2f} to {max(values):.2f})" if values[1:] else ""
    return f"{statistics.median(values):.2f}{spread}"
