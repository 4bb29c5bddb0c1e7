"""Reading less, and distractors."""

import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer

from ft_notebooks.errors import InputError
from ft_notebooks.recipes import long_context
from ft_notebooks.recipes.long_context import _evaluation, losses_by_position, losses_reading_less


def test_reading_less_scores_the_same_tokens_and_never_reads_more(tiny_llama):
    model, ids, window = AutoModelForCausalLM.from_pretrained(tiny_llama), torch.arange(5, 32), 16
    examples = [{"input_ids": ids}, {"input_ids": ids[:9]}]
    less = losses_reading_less(model, examples, window)
    assert less.counts.tolist() == [0] * window + losses_by_position(model, examples).counts[window:].tolist()
    for place, end in [(16, 20), (19, 20), (20, 24), (26, 27)]:
        logits = model(ids[None, end - window : place]).logits[0, -1]
        assert less.sums[place] == pytest.approx(cross_entropy(logits, ids[place]).item(), abs=1e-4)
    with pytest.raises(InputError, match="No example is longer"):
        losses_reading_less(model, examples[1:], window)


def test_every_prompt_holds_each_distractor_and_its_own_key_once(tiny_llama, monkeypatch):
    tokenizer, seen = AutoTokenizer.from_pretrained(tiny_llama), []
    monkeypatch.setattr(
        _evaluation, "_continuations", lambda _, prompts, *__: [seen.append(each) or [] for each in prompts]
    )
    grid = long_context.passkey_grid(None, tokenizer, lengths=[900, 1200], distractors=3)
    texts = [tokenizer.decode(each) for each in seen]
    assert all(
        text.count(words) == 1 for text in texts for words in ("door code", "ticket number", "postcode")
    )
    assert all("".join(texts).count(trial["key"]) == 1 for trial in grid.trials)
    assert max(map(len, seen)) <= 1200


def test_the_profile_trains_only_past_the_old_window_and_other_data_or_lengths_forget_that():
    quick = long_context.PROFILES["quick"].replace(cache_data=False)
    assert min(long_context.prepare_data(quick).train["tokens"]) > 2048
    assert max(long_context.prepare_data(quick.replace(max_length=1024)).train["tokens"]) <= 1024
    assert not quick.replace(data="mine.jsonl").past_window_only
