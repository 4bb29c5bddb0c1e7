"""The time to encode one conversation, a few turns at a time and with each answer rendered after all before it.

python benchmarks/long_conversations.py
"""

import time
from unittest.mock import patch

from ft_notebooks.templates import ChatRenderer, Example, load_tokenizer, turns


def timed(renderer: ChatRenderer, count: int) -> tuple[float, list[Example]]:
    messages = [
        {
            "role": ("user", "assistant")[number % 2],
            "content": f"This is turn {number}, of about a dozen tokens.",
        }
        for number in range(count)
    ]
    start = time.perf_counter()
    examples = renderer.examples(messages)
    return time.perf_counter() - start, examples


def main() -> None:
    renderer = ChatRenderer(load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct"))
    for count in (20, 200, 2000):
        seconds, examples = min((timed(renderer, count) for _ in range(3)), key=lambda trial: trial[0])
        with patch.multiple(turns, _FEW_ANSWERS=count, MOST_ANSWERS_APART=count):
            apart, same = min((timed(renderer, count) for _ in range(3)), key=lambda trial: trial[0])
        assert examples == same
        print(f"{count:>5,} turns: {1000 * seconds:,.0f} ms, and {1000 * apart:,.0f} ms apart")


if __name__ == "__main__":
    main()
