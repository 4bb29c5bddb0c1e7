"""How fast a depth-routed model answers, beside its dense model.

    python benchmarks/router_speed.py RUN

Both answer the run's held-out prompts, from text to text. Each turn starts with nothing to draft from, and with one
other prompt that is not timed. Token by token is `model.generate`, which drafts nothing.
"""

from functools import partial

from transformers import PreTrainedModel
from turns import OURS, clocked, parser_for, take_turns

import ft_notebooks as ft
from ft_notebooks.generation import AnswerCache
from ft_notebooks.recipes import router


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("run")
    parser.add_argument("--batch", type=int, default=48, help="prompts that are answered at once")
    parser.add_argument("--singles", type=int, default=12, help="prompts that are answered one by one")
    options = parser.parse_args()
    run = ft.load_run(options.run)
    assert isinstance(run.settings, router.RouterSettings)
    models = {OURS: run.model, "the dense model": router.load_base(run.settings)}
    first, *prompts = [sample["prompt"] for sample in run.evaluation().samples]

    def turn(model: PreTrainedModel, calls: list[list[str]], drafts: bool) -> tuple[float, int]:
        cache = AnswerCache() if drafts else None
        answers = partial(ft.generate, model, run.tokenizer, max_new_tokens=64, cache=cache)
        answers(first)
        return clocked(lambda: sum(len(each.tokens) for call in calls for each in answers(call)))

    singles = [[each] for each in prompts[: options.singles]]
    jobs = [("At once", [prompts[: options.batch]], True), ("One by one", singles, True)]
    for title, calls, drafts in [*jobs, ("Token by token", singles, False)]:
        sides = {name: partial(turn, model, calls, drafts) for name, model in models.items()}
        take_turns(title, sides, options.turns, lambda tokens, _: f"{tokens:,} tokens")


if __name__ == "__main__":
    main()
