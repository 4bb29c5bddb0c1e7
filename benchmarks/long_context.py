"""SmolLM-135M-Instruct from 2,048 to 4,096 tokens: the base model, reading less, a new theta, and training.

python benchmarks/long_context.py TRAIN TEST OUT

TRAIN and TEST hold SQuALITY stories as conversations whose first turn is the story, a blank line and a
question. Each row's figures go to OUT/results.json as soon as it is measured, and OUT/figure.png shows them.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

from ft_notebooks.data import load_data
from ft_notebooks.evaluation import Comparison, Evaluation
from ft_notebooks.recipes import long_context
from ft_notebooks.recipes.long_context import Grid, needle_grid
from ft_notebooks.templates import load_tokenizer
from ft_notebooks.training import fit

LENGTH, TRAIN_STORIES, RETRIEVAL_ROWS, TEST_STORIES = 4096, 6, 8, 10
QUICK = long_context.PROFILES["quick"]


def write_stories(source: str, count: int | None, path: Path) -> Path:
    """The first stories as `text` rows, each shortened to one example, so that every position has them all."""
    tokenizer = load_tokenizer(QUICK.model)
    with path.open("w", encoding="utf-8") as file:
        for messages in list(load_data(source)["messages"])[:count]:
            ids = tokenizer.encode(messages[0]["content"], verbose=False)[: LENGTH - 1]  # then the stop token
            file.write(json.dumps({"text": tokenizer.decode(ids)}) + "\n")
    return path


def draw(rows: dict[str, Any], path: Path) -> None:
    names = ["base", "new theta", "new theta, trained"]
    layout: Any = [["all"] * 3, names, [f"{name} needle" for name in names]]
    figure, axes = plt.subplot_mosaic(
        layout, figsize=(10, 7.5), height_ratios=[4, 3, 1.5], layout="constrained"
    )
    for name in names:
        bands = rows[name]["perplexity_up_to"]
        edges = [0, *map(int, bands)]
        axes["all"].stairs(list(bands.values()), edges, baseline=None, label=name, linewidth=2)
        Grid(rows[name]["grids"]["passkey"]).plot(title=f"Passkeys, {name}", ax=axes[name])
        Grid(rows[name]["grids"]["needle"]).plot(title="Needles", ax=axes[f"{name} needle"])
        axes[name].title.set_fontsize(10)
        axes[f"{name} needle"].title.set_fontsize(10)
    axes["all"].axvline(2048, color="0.5", linestyle=":")
    axes["all"].set(xlabel="position in the story", ylabel="perplexity", yscale="log")
    axes["all"].legend(frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("train", "test", "out"):
        parser.add_argument(name)
    arguments = parser.parse_args()
    out = Path(arguments.out)
    out.mkdir(parents=True, exist_ok=True)
    stories = write_stories(arguments.train, None, out / "train.jsonl")
    settings = QUICK.replace(
        data=[f"{stories}[{TRAIN_STORIES}]", f"generated:retrieval[{RETRIEVAL_ROWS}]"],
        eval_data=write_stories(arguments.test, TEST_STORIES, out / "test.jsonl"),
        max_length=LENGTH,
        validation=0,
        epochs=1,
        group_by_length=False,  # so that stories and conversations take turns at random
        activation_checkpointing=False,
        max_eval_rows=TEST_STORIES,
        grid_lengths=3,
        grid_depths=4,
        backend="transformers",
    )
    data = long_context.prepare_data(settings)
    haystack = data.tokenizer.decode(data.held_out[0]["input_ids"], skip_special_tokens=True)
    rows: dict[str, Any] = {}

    def measure(name: str, model: Any, **extra: Any) -> Evaluation:
        start = time.perf_counter()
        evaluation = long_context.measure(model, data, settings)
        needles = needle_grid(
            model,
            data.tokenizer,
            haystack,
            lengths=[3072, LENGTH],
            depths=[0.25, 0.75],
            distractors=settings.grid_distractors,
        )
        rows[name] = {
            **evaluation.metrics,
            "needles_found": needles.score,
            "seconds_measuring": time.perf_counter() - start,
            **extra,
        }
        print(name, json.dumps(rows[name]), flush=True)
        rows[name]["perplexity_up_to"] = evaluation.by_position.in_bands(256)
        rows[name]["grids"] = {"passkey": evaluation.grids["passkey"].trials, "needle": needles.trials}
        (out / "results.json").write_text(json.dumps(rows, indent=1), encoding="utf-8")
        return evaluation

    model = long_context.add_adapters(long_context.load_extended(settings), settings)
    start = time.perf_counter()
    history = fit(long_context.make_trainer(model, data, settings, out))
    training = {"seconds_training": time.perf_counter() - start, **vars(history)}
    trained = measure("new theta, trained", model, **training)
    theta = measure("new theta", long_context.load_extended(settings))
    base = measure("base", long_context.load_base(settings))
    print("What training adds to the new theta:", Comparison(theta, trained), sep="\n")
    # The same tokens, so the two scores can be paired story by story.
    baseline = base.tallies["perplexity_reading_less"]
    base.add_tally("perplexity_past", baseline)
    print("Against the base model, which reads less past its window:", Comparison(base, trained), sep="\n")
    draw(rows, out / "figure.png")


if __name__ == "__main__":
    main()
