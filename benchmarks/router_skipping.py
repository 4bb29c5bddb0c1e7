"""Learned routers against the best fixed layers, with the same adapters and the same training.

python benchmarks/router_skipping.py TRAIN TEST RUN [--search]

RUN is the folder of a `router` run on a dense model, trained on TRAIN and measured on TEST. The fixed layers are
the first of its `routed_layers`, which are in order of cost. With --search, they are looked for again.
"""

import argparse
import json
import random
import tempfile
from typing import cast

from transformers import set_seed

from ft_notebooks.evaluation import Comparison
from ft_notebooks.preparation import prepare_data
from ft_notebooks.recipes import router
from ft_notebooks.recipes.router import cheapest_layers, force_gates
from ft_notebooks.runs import load_run
from ft_notebooks.templates import IGNORED, Example
from ft_notebooks.training import fit

SEARCH_ROWS, SEARCH_LENGTH = 5, 256


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in ("train", "test", "run"):
        parser.add_argument(name)
    parser.add_argument("--search", action="store_true")
    arguments = parser.parse_args()

    run = load_run(arguments.run)
    settings = cast(router.RouterSettings, run.settings).replace(
        data=arguments.train, eval_data=arguments.test
    )
    data, model, order = prepare_data(settings), router.load_base(settings), settings.routed_layers
    count = round((settings.target_skip or 0) * model.config.num_hidden_layers)
    if arguments.search or not order:
        openings = [
            Example(input_ids=each["input_ids"][:SEARCH_LENGTH], labels=each["labels"][:SEARCH_LENGTH])
            for each in data.train
            if len(each["labels"]) >= SEARCH_LENGTH and max(each["labels"][:SEARCH_LENGTH]) != IGNORED
        ]
        order = cheapest_layers(model, random.Random(0).sample(openings, SEARCH_ROWS), 2 * count)
        print("the cheapest layers:", order)

    fixed = settings.replace(routed_layers=order[:count], skip_penalty=0)
    set_seed(fixed.seed)
    router.choose_routers(model, fixed)
    with tempfile.TemporaryDirectory() as folder, force_gates(model, lambda layer, gates: 0.0):
        fit(router.make_trainer(model, data, fixed, folder))
        baseline = router.measure(model, data, fixed)

    print(json.dumps({"base model": run.before, "routers": run.after, "fixed layers": baseline.metrics}))
    print("routers minus fixed layers:", Comparison(baseline, run.evaluation()).intervals["loss"])


if __name__ == "__main__":
    main()
