"""Do pairs from a run's own mistakes help it more than the same time spent on further supervised steps?

    python benchmarks/own_mistakes.py TRAIN_FILE TEST_FILE

Finding the mistakes counts as part of the pairs' time.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

from ft_notebooks.evaluation import Comparison
from ft_notebooks.recipes import lora, preference
from ft_notebooks.runs import Run


def seconds_in_steps(run: Run) -> float:
    """From the checkpoint, which has the time without the measuring around it."""
    manifest = run.folder / f"checkpoint-{run.report['train']['steps']}" / "checkpoint.json"
    return float(json.loads(manifest.read_bytes())["throughput"]["seconds"])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--steps", type=int, default=120, help="of the first run")
    parser.add_argument("--asked", type=int, default=400, help="training rows in which to look for mistakes")
    parser.add_argument("--test-rows", type=int, default=300)
    options = parser.parse_args()
    # Each run measures itself on two rows only. They are all measured alike at the end.
    brief = {
        "eval_data": options.test,
        "max_eval_rows": 2,
        "prompted": False,
        "validation": 0,
        "max_new_tokens": 96,
    }
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        first = lora.train(options.train, out=folder / "first", max_steps=options.steps, **brief)
        further = brief | {"start_from": first.folder, "learning_rate": 3e-4}
        started = time.perf_counter()
        pairs = preference.pairs_from_mistakes(first, options.train, max_rows=options.asked)
        finding = time.perf_counter() - started
        runs = {
            f"pairs, sft_weight={weight}": preference.train(
                pairs,
                out=folder / f"pairs-{weight}",
                epochs=1,
                sft_weight=weight,
                beta=0.1,
                profile="quick",
                **further,
            )
            for weight in (0, 1)
        }
        spent = finding + seconds_in_steps(runs["pairs, sft_weight=1"])
        steps = round(spent / seconds_in_steps(first) * options.steps)
        baseline = lora.train(
            options.train, out=folder / "more", max_steps=steps, seed=1, profile="quick", **further
        )
        print(f"{len(pairs)} pairs, found in {finding:.0f} s, and {spent:.0f} s with their training.")
        print(f"{steps} further supervised steps took {seconds_in_steps(baseline):.0f} s.")
        scoring = {"max_eval_rows": options.test_rows, "seed": 0, "metrics": ["exact_match"]}
        scores = {}
        for name, run in ({"further supervised steps": baseline, "first run": first} | runs).items():
            scores[name] = run.evaluate(options.test, **scoring)
            low, high = Comparison(scores["further supervised steps"], scores[name]).intervals["exact_match"]
            figures = scores[name].metrics
            print(
                f"{name}: exact match {figures['exact_match']:.1%}, loss {figures['loss']:.3f}; "
                f"against further steps {low:+.1%} to {high:+.1%}"
            )


if __name__ == "__main__":
    main()
