"""Writing held-out answers, beside a batched `model.generate` at its best precision.

    python benchmarks/evaluation_speed.py FILE

The model has LoRA adapters, as after training, or with --examples none and a long shared prefix, as the few-shot
baseline has. Both sides get the same batches of prompts, and take turns.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ft_notebooks.generation import generate
from ft_notebooks.models import load_model
from ft_notebooks.preparation import prepare_data
from ft_notebooks.qlora import add_adapters, nf4_config
from ft_notebooks.runtime import detect_runtime
from ft_notebooks.settings import LoraSettings, Settings
from ft_notebooks.templates import renderer_for

Prompt = list[dict[str, object]]


def plain(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, prompts: list[Prompt], tokens: int
) -> list[str]:
    ids, pairs = (
        [renderer_for(tokenizer, model.config).prompt_ids(each) for each in prompts],
        model.config.is_encoder_decoder,
    )
    batch = tokenizer.pad({"input_ids": ids}, padding_side="right" if pairs else "left", return_tensors="pt")
    written = model.generate(**batch.to(model.device), max_new_tokens=tokens, do_sample=False)
    answers = tokenizer.batch_decode(
        written[:, 1 if pairs else max(map(len, ids)) :], skip_special_tokens=True
    )
    return [each.strip() for each in answers]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file", help="rows of one turn each")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--load-in-4bit", action="store_true")
    parser.add_argument("--examples", type=int, default=0, help="rows that every prompt shows first")
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--max-new-tokens", type=int, default=24)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    data, runtime = prepare_data(Settings(model=options.model, data=options.file)), detect_runtime()
    turns = [
        [{"role": turn["role"], "content": turn["content"]} for turn in row]
        for row in data.train_rows[: options.examples + options.rows]["messages"]
    ]
    shown = [turn for row in turns[: options.examples] for turn in row]
    prompts, tokens = [shown + row[:-1] for row in turns[options.examples :]], options.max_new_tokens

    def load(dtype: torch.dtype) -> PreTrainedModel:
        model = load_model(
            options.model,
            dtype=dtype,
            quantization_config=nf4_config(dtype) if options.load_in_4bit else None,
        )
        lora = LoraSettings(model=options.model, lora_rank=32, lora_alpha=64)
        return model if options.examples else add_adapters(model, lora).eval()

    model = load(runtime.dtype)
    ways: dict[str, Callable[[], list[str]]] = {
        "ft-notebooks": lambda: [
            each.text
            for each in generate(
                model, data.tokenizer, prompts, max_new_tokens=tokens, batch_size=len(prompts)
            )
        ],
        f"model.generate, {runtime.precision}": partial(plain, model, data.tokenizer, prompts, tokens),
    }
    if runtime.bf16_products:
        ways["model.generate, bf16"] = partial(plain, load(torch.bfloat16), data.tokenizer, prompts, tokens)
    seconds, answers = {name: list[float]() for name in ways}, {}
    for _ in range(options.repeats):
        for name, write in ways.items():
            started = time.perf_counter()
            answers[name] = write()
            seconds[name].append(time.perf_counter() - started)
    print(runtime.hardware)
    for name, times in seconds.items():
        ratio = statistics.median(times) / statistics.median(seconds["ft-notebooks"])
        same = sum(one == other for one, other in zip(answers[name], answers["ft-notebooks"], strict=True))
        print(
            f"{name}: {statistics.median(times):.1f} s, {ratio:.2f} times ours; {same} of {len(prompts)} as ours"
        )


if __name__ == "__main__":
    main()
