"""Peak memory of whole runs on the CPU, beside what `plan` estimates from the config.

python benchmarks/memory.py [--recipes full translation seq2seq] [--lengths 256 512] [--settings JSON]

Each case is the quick profile in a new process: it loads, measures, takes two steps of two examples of that
length, measures again and saves. Its peak is the most resident memory seen. Exits 1 if a plan is 20% off.
"""

import argparse
import json
import sys

from ft_notebooks.cli._gpu_check import check_recipe


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--recipes", nargs="+", default=["full", "translation", "seq2seq"])
    parser.add_argument("--lengths", nargs="+", type=int, default=[256, 512])
    parser.add_argument("--settings", type=json.loads, default={}, help="further settings for every case")
    arguments = parser.parse_args()

    status = 0
    for recipe in arguments.recipes:
        for length in arguments.lengths:
            sizes = {"max_length": length, "micro_batch_tokens": length, "batch_size": 2, "max_steps": 2}
            model = (
                {"model": "HuggingFaceTB/SmolLM2-135M-Instruct"} if recipe in ("full", "translation") else {}
            )
            check = check_recipe(recipe, "quick", device="cpu", **sizes | model | arguments.settings)
            if check.estimate_gb is None or check.measured_gb is None:
                sys.exit(f"{recipe} at {length} tokens did not run. {check.problem}")
            error = check.estimate_gb / check.measured_gb - 1
            figures = {"plan_gb": check.estimate_gb, "measured_gb": check.measured_gb, "error": error}
            rounded = {name: round(value, 3) for name, value in figures.items()}
            print(
                json.dumps({"recipe": recipe, "length": length, **arguments.settings, **rounded}), flush=True
            )
            status |= abs(error) > 0.2
    return status


if __name__ == "__main__":
    sys.exit(main())
