"""Train only the routers of a mixture of experts, and plot its expert load before and after.

python benchmarks/router_experts.py TRAIN TEST --out runs/granite --figure load.png
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch

from ft_notebooks.preparation import prepare_data
from ft_notebooks.recipes import router
from ft_notebooks.recipes.router import expert_load, plot_expert_load


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--out", required=True)
    parser.add_argument("--figure", type=Path, required=True)
    arguments = parser.parse_args()

    # Short conversations only, and few of them, so that this takes minutes on a CPU.
    run = router.train(
        arguments.train,
        arguments.test,
        out=arguments.out,
        model=arguments.model,
        max_length=256,
        allow_dropped=True,
        max_steps=16,
        validation=0,
        batch_size=2,
        balance=0.01,
        max_eval_rows=10,
        max_new_tokens=8,
    )
    settings: Any = run.settings.replace(eval_data=arguments.test)
    examples, base = prepare_data(settings).held_out, router.load_base(settings)
    trained = run.model.state_dict()
    changed = [name for name, weight in base.state_dict().items() if not torch.equal(weight, trained[name])]
    before, after = expert_load(base, examples), expert_load(run.model, examples)
    plot_expert_load(before, after).savefig(arguments.figure, dpi=90)
    figures = {
        "before": run.before,
        "after": run.after,
        "held_out_tokens": sum(examples["tokens"]),
        "tensors_changed": len(changed),
        "weights_in_changed_tensors": sum(trained[name].numel() for name in changed),
        "load_moved": float((after - before).abs().sum(dim=1).mean() / 2),
        "tokens_per_second": run.report["train"]["tokens_per_second"],
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
