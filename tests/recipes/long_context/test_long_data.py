"""Mixing, filtering, sampling and caching long data, and the generated retrieval rows."""

import re
from collections import Counter
from pathlib import Path

import pytest
from tiny import chat, tiny_tokenizer

from ft_notebooks.checks import Checker
from ft_notebooks.errors import InputError
from ft_notebooks.recipes.long_context import LongContextSettings, prepare_data
from ft_notebooks.recipes.long_context._data import _retrieval_rows
from ft_notebooks.recipes.long_context._evaluation import _FILLER
from ft_notebooks.templates import IGNORED, ChatRenderer


@pytest.fixture
def prepare(tiny_llama):
    tokenizer = tiny_tokenizer()

    def prepared(data, tokenizer=tokenizer, **changes):
        usual = {"model": tiny_llama, "eval_data": [{"text": "Iets anders."}], "max_length": 200}
        settings = LongContextSettings(**usual | {"data": data, "cache_dir": "cache"} | changes)
        return prepare_data(settings, tokenizer=tokenizer)

    return prepared


def texts(*sizes):
    return [{"text": f"Tekst {number}:" + " de" * size} for number, size in enumerate(sizes)]


def kinds(data):
    return Counter(finding.kind for finding in data.report.findings)


def test_text_and_conversations_are_mixed_and_each_example_knows_its_row(prepare, jsonl):
    books, chats = jsonl(texts(20, 300, 30), "books.jsonl"), jsonl([chat("Hoi?", "Dag.")], "chats.jsonl")
    data = prepare([f"{books}[3]", chats, "generated:retrieval[2]"])
    assert (len(data.train_rows), len(data.train)) == (6, 7) and max(data.train["tokens"]) == 200
    for example in data.train:
        row, text = data.train_rows[example["row"]], data.tokenizer.decode(example["input_ids"])
        if row["text"]:
            assert text.removesuffix("<|im_end|>") in row["text"] and IGNORED not in example["labels"][1:]
        else:
            assert row["messages"][0]["content"] in text and example["trained_tokens"] < example["tokens"] / 2


def test_what_is_too_short_or_too_long_is_counted_with_its_line(prepare, jsonl):
    rows = [*texts(5, 100, 210), chat("de " * 300, "Ja."), chat("de " * 100, "Ja.")]
    with pytest.raises(InputError, match="2 of the 5 training rows"):
        prepare(jsonl(rows), min_length=50)
    data = prepare(jsonl(rows), min_length=50, allow_dropped=True)
    found = {(finding.kind, finding.line) for finding in data.report.findings}
    assert found == {("too_short", 1), ("split", 3), ("short_part", 3), ("too_long", 4)}
    assert list(data.train_rows["line"]) == [2, 3, 5] and list(data.train["row"]) == [0, 1, 2]


def test_a_sample_is_seeded_and_taken_after_filtering(prepare, jsonl, capsys):
    path = jsonl(texts(*[5, 100] * 10))
    lines = [list(prepare(f"{path}[4]", min_length=50, seed=seed).train_rows["line"]) for seed in (0, 0, 1)]
    assert lines[0] == lines[1] != lines[2]
    assert all(len(each) == 4 and not any(line % 2 for line in each) for each in lines)
    assert "10 of its 20 rows were dropped before sampling" in capsys.readouterr().out
    assert len(prepare(f"{path}[99]").train) == 20
    assert "only 20 rows are usable" in capsys.readouterr().out


def test_a_file_whose_name_ends_in_brackets_is_read_whole(prepare, jsonl):
    assert len(prepare(jsonl(texts(1, 2, 3), "rows[1]")).train) == 3


@pytest.mark.parametrize("source", ["rows.jsonl[0]", "rows.jsonl[-2]", "generated:retrieval"])
def test_a_sample_needs_a_size(prepare, source):
    with pytest.raises(InputError, match="how many rows"):
        prepare(source)


def test_held_out_rows_have_limits_of_their_own(prepare):
    held_out = [chat("een " * size, "Ja.") for size in (5, 250, 500)]
    data = prepare(texts(20, 30), eval_data=held_out, eval_min_length=100, eval_max_length=400)
    assert len(data.train) == 2 and list(data.held_out_rows["line"]) == [2]
    assert kinds(data) == {"too_short": 1, "too_long": 1}


def test_nothing_usable_is_one_clear_error(prepare):
    with pytest.raises(InputError, match=r"(?s)none of its 2 rows.*min_length of 150"):
        prepare(texts(5, 6), min_length=150)


def test_the_cache_is_used_only_while_nothing_has_changed(prepare, jsonl, monkeypatch):
    encode, calls = Checker.encode_rows, []
    monkeypatch.setattr(Checker, "encode_rows", lambda *given: calls.append(1) or encode(*given))
    rows = [chat("Hoi?", "Dag."), *texts(300)]

    def encodes(rows=rows, **changes):
        calls.clear()
        data = prepare(jsonl(rows), **changes)
        return bool(calls), data.train[:], data.report.findings

    first, second = encodes(), encodes()
    assert (first[0], second[0]) == (True, False) and first[1:] == second[1:] and first[2]
    other = tiny_tokenizer()
    other.chat_template = other.chat_template.replace("{{ m.content }}", "{{ m.content }}!")
    edited = [chat("Hoi?", "Nee."), *texts(300)]
    for change in [{"max_length": 99}, {"train_on_prompts": True}, {"tokenizer": other}, {"rows": edited}]:
        again = encodes(**change)
        assert again[0] and again[1] != first[1], change
    assert encodes(cache_data=False)[0]


def test_a_damaged_or_unwritable_cache_loses_nothing(prepare, capsys):
    expected = prepare(texts(20, 30)).train[:]
    for notes in Path("cache").rglob("notes.json"):
        notes.write_text("{")
    Path("file").write_text("")
    assert prepare(texts(20, 30)).train[:] == expected == prepare(texts(20, 30), cache_dir="file").train[:]
    assert re.search("(?s)is damaged.*is not cached", capsys.readouterr().out)


@pytest.mark.parametrize(("least", "most"), [(0, 150), (0, 700), (1400, 1500)])
def test_retrieval_rows_fit_and_can_be_answered_from_their_text_alone(least, most):
    tokenizer = tiny_tokenizer()
    rows = _retrieval_rows(6, tokenizer=tokenizer, min_length=least, max_length=most)
    assert rows == _retrieval_rows(6, tokenizer=tokenizer, min_length=least, max_length=most)
    for row in rows:
        [example] = ChatRenderer(tokenizer).examples(row["messages"])
        assert least <= len(example["input_ids"]) <= most
        logbook = row["messages"][0]["content"]
        for answer in row["messages"][1::2]:
            lock, _ = answer["content"].rsplit(" ", 1)
            assert logbook.count(answer["content"]) == logbook.count(lock) == 1
        # Nothing that the grids ask for or hide their keys in.
        assert not re.search(r"\b\d{5}\b|passkey|ferryman", logbook)
        assert not any(sentence in logbook for sentence in _FILLER.strip(" .").split(". "))


def test_generated_held_out_rows_are_not_the_training_rows(prepare):
    data = prepare("generated:retrieval[3]", eval_data="generated:retrieval[3]")
    codes = [
        {row[1]["content"] for row in rows["messages"]} for rows in (data.train_rows, data.held_out_rows)
    ]
    assert not codes[0] & codes[1]


def test_a_source_with_nothing_long_enough_adds_only_its_findings(prepare, jsonl):
    short, long = jsonl(texts(1, 2), "short.jsonl"), jsonl(texts(3, 100, 110), "long.jsonl")
    data = prepare([f"{short}[2]", long], min_length=50, allow_dropped=True)
    assert list(data.train_rows["line"]) == [2, 3] and list(data.train["row"]) == [0, 1]
    assert kinds(data) == {"too_short": 3}
