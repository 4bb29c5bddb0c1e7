"""Time and peak memory of preparing chat rows, beside TRL's SFTTrainer on the same file.

    python benchmarks/data_preparation.py --rows 30000 300000

Each measurement runs in a process of its own, with an empty cache. Imports and loading the tokenizer
are not timed. Both sides read the file, render it, tokenize it and mask everything but the answers.
"""

import json
import multiprocessing
import random
import resource
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from transformers import PreTrainedTokenizerBase
from turns import OURS, clocked, parser_for, take_turns

from ft_notebooks.data import load_data, sample_path
from ft_notebooks.templates import load_tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_rows(path: Path, count: int) -> None:
    """Distinct conversations of one to three exchanges, drawn from the bundled Dutch sample."""
    exchanges = [row["messages"][-2:] for row in load_data(sample_path("dutch_chat_train.jsonl"))]
    rng = random.Random(0)
    with path.open("w", encoding="utf-8") as file:
        for number in range(count):
            first, *rest = [
                turn for exchange in rng.sample(exchanges, rng.randint(1, 3)) for turn in exchange
            ]
            messages = [{**first, "content": f"{number}. {first['content']}"}, *rest]
            file.write(json.dumps({"messages": messages}, ensure_ascii=False) + "\n")


def ours(path: Path, tokenizer: PreTrainedTokenizerBase, scratch: str) -> Callable[[], int]:
    from ft_notebooks.checks import check_data

    return lambda: len(check_data(path, tokenizer=tokenizer).examples)


def trl(path: Path, tokenizer: PreTrainedTokenizerBase, scratch: str) -> Callable[[], int]:
    from datasets import Dataset
    from transformers import LlamaConfig, LlamaForCausalLM
    from trl import SFTConfig, SFTTrainer

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes))
    config = SFTConfig(scratch, assistant_only_loss=True, bf16=False, use_cpu=True)

    def prepare() -> int:
        rows = Dataset.from_json(str(path), cache_dir=scratch)
        return len(SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer).train_dataset)

    return prepare


def measure(side: str, path: Path, count: int) -> tuple[float, float]:
    """The seconds, and the peak in GB."""
    with tempfile.TemporaryDirectory() as scratch:
        seconds, examples = clocked((ours if side == OURS else trl)(path, load_tokenizer(MODEL), scratch))
    assert examples == count
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return seconds, peak / 1e9


def in_a_new_process(side: str, path: Path, count: int) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, side, path, count).result()


def main() -> None:
    parser = parser_for(__doc__, turns=1)
    parser.add_argument("--rows", nargs="+", type=int, default=[30_000, 300_000])
    options = parser.parse_args()
    for count in options.rows:
        with tempfile.TemporaryDirectory() as scratch:
            write_rows(path := Path(scratch, "rows.jsonl"), count)
            sides = {side: partial(in_a_new_process, side, path, count) for side in (OURS, "TRL")}
            take_turns(f"{count:,} rows", sides, options.turns, lambda peak, _: f"{peak:.2f} GB")


if __name__ == "__main__":
    main()
