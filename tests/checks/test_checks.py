"""The check: the files in inputs/ through the command line, then each kind of finding."""

import json
import random
from pathlib import Path

import pytest
from tiny import chat, sums, tiny_tokenizer

from ft_notebooks.checks import check_data
from ft_notebooks.cli import main
from ft_notebooks.errors import InputError
from ft_notebooks.preparation import prepare_data
from ft_notebooks.settings import Settings
from ft_notebooks.templates import IGNORED
from ft_notebooks.viewer import show_tokens

INPUTS = Path(__file__).parents[1] / "inputs"
CASES = [json.loads(line) for line in (INPUTS / "expected.jsonl").read_text(encoding="utf-8").splitlines()]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["file"])
def test_inputs_as_users_bring_them(case, capsys, monkeypatch):
    monkeypatch.chdir(INPUTS)
    status = main(["check", case["file"], "--json", *case.get("args", [])])
    printed = capsys.readouterr()
    result = json.loads(printed.out)
    if "refusal_naming" in case:
        assert status == 2 and case["refusal_naming"] in printed.err
        return
    assert status == 0
    examples, findings = result["examples"], result["findings"]
    if "answers" in case:
        trained = [text.strip() for example in examples for text in example["trained"]]
        assert trained == [answer + "<|im_end|>" for answer in case["answers"]]
    assert set(case.get("finding_lines", [])) <= {finding["line"] for finding in findings}
    if "finding_naming" in case:
        assert any(case["finding_naming"] in finding["message"] for finding in findings)
    if "text_holds" in case:
        assert case["text_holds"] in examples[0]["text"]
    if "end_of_turn_ids" in case:
        assert examples[0]["input_ids"].count(2) == case["end_of_turn_ids"]


def test_at_any_limit_a_conversation_ends_after_a_whole_answer():
    tokenizer, rng = tiny_tokenizer(), random.Random(0)
    row = chat(*["word " * rng.randint(1, 6) + "end" for _ in range(8)])
    [whole] = check_data([row], tokenizer=tokenizer).examples
    ends = [index + 1 for index, label in enumerate(whole["labels"]) if label == tokenizer.eos_token_id]
    for limit in [end + step for end in ends for step in (-1, 0, 1)]:
        report = check_data([row], tokenizer=tokenizer, max_length=limit)
        kept = max((end for end in ends if end <= limit), default=0)
        assert list(report.examples["labels"]) == [whole["labels"][:kept]] * bool(kept)
        expected = [] if kept == ends[-1] else ["cut" if kept else "too_long"]
        assert [finding.kind for finding in report.findings] == expected


def test_long_text_is_split_and_every_token_is_trained_once():
    tokenizer, text = tiny_tokenizer(), "Het krat zit vol peren. " * 9
    for limit in (2, 7, 32):
        report = check_data([{"text": text}], tokenizer=tokenizer, max_length=limit)
        trained = [label for labels in report.examples["labels"] for label in labels if label != IGNORED]
        assert trained == tokenizer.encode(text)[1:] + [tokenizer.eos_token_id]
        assert max(report.examples["tokens"]) == limit and report.findings[0].kind == "split"


def test_duplicates_and_overlap_name_both_places(jsonl):
    train, held_out = jsonl(sums(3) + sums(1)), jsonl([chat("what is 2  plus 2?", "Four.")], "held.jsonl")
    findings = {
        each.kind: each for each in check_data(train, tokenizer=tiny_tokenizer(), eval_data=held_out).findings
    }
    assert findings["duplicate"].line == 4 and "rows.jsonl, line 1" in findings["duplicate"].message
    assert findings["overlap"].line == 3 and "held.jsonl, line 1" in findings["overlap"].message


def test_an_encoder_decoder_reports_unknown_tokens_and_each_limit():
    rows = [("Де клей?", "Top."), ("Shelf? " * 30, "Top."), ("Shelf?", "Top. " * 9), ("Shelf?", "Top.")]
    rows = [{"source": source, "target": target} for source, target in rows]
    report = check_data(rows, model="google/flan-t5-small", max_length=32, max_target_length=8)
    unknown, source, target = report.findings
    assert unknown.kind == "unknown_tokens" and "<unk>" in unknown.message and report.rows_kept == 2
    assert "--max-length" in source.message and "--max-target-length" in target.message
    with pytest.raises(InputError, match="labels would equal its inputs"):
        check_data([{"text": "Only text."}], model="google/flan-t5-small")


def test_users_text_stays_text_in_the_report(jsonl):
    path = jsonl([chat("<script>alert(1)</script>", "\x1b[2J&amp;")] * 2, "a&b.jsonl")
    report = check_data(path, tokenizer=tiny_tokenizer())
    page = report._repr_html_()
    assert "<script" not in page and "&lt;" in page and "a&amp;b.jsonl" in page
    assert "\x1b" not in repr(report) and "\\x1b[2J&amp;" in repr(report)


def test_the_terminal_view_colours_only_the_answer():
    tokenizer = tiny_tokenizer()
    [example] = check_data([chat("Де 🙂?", "Тут.")], tokenizer=tokenizer).examples
    assert show_tokens(example, tokenizer).as_text(colour=True) == (
        "<|im_start|>user\nДе 🙂?<|im_end|>\n<|im_start|>assistant\n\x1b[30;42mТут.<|im_end|>\x1b[0m"
    )


def test_the_automatic_split_is_seeded_and_its_examples_follow_their_rows(tiny_llama):
    def held_out(seed):
        data = prepare_data(Settings(model=tiny_llama, data=sums(30) + sums(10), seed=seed, max_eval_rows=3))
        for rows, examples in [(data.train_rows, data.train), (data.held_out_rows, data.held_out)]:
            for row, ids in zip(rows, examples["input_ids"], strict=True):
                assert row["messages"][0]["content"] in data.tokenizer.decode(ids)
        assert not {tuple(ids) for ids in data.train["input_ids"]} & {
            tuple(ids) for ids in data.held_out["input_ids"]
        }
        return list(data.held_out_rows["line"])

    assert held_out(0) == held_out(0) != held_out(1)


def test_an_example_longer_than_the_models_window_is_refused(tiny_llama):
    with pytest.raises(InputError, match="reads 2,048 at most"):
        prepare_data(Settings(model=tiny_llama, data=[*sums(3), chat("Long?", "§" * 1500)], max_length=9000))


def test_a_huge_turn_is_dropped_or_cut_without_being_encoded():
    huge = "pears " * 20_000
    report = check_data(
        [chat(huge, "Yes."), chat("Full?", "Yes.", "Of what?", huge)], tokenizer=tiny_tokenizer()
    )
    assert [(each.kind, "characters" in each.message) for each in report.findings] == [
        ("too_long", True),
        ("cut", True),
    ]
    assert report.show().as_text().endswith("[[Yes.<|im_end|>]]")


def test_a_book_gets_the_tokens_it_would_get_in_one_piece():
    tokenizer, book = tiny_tokenizer(), "Het krat zit vol peren.\n" * 9000
    [example] = check_data([{"text": book}], tokenizer=tokenizer, max_length=10**6).examples
    assert example["input_ids"][:-1] == tokenizer.encode(book)
