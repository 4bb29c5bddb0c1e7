import random

import pytest

from ft_notebooks.errors import InputError
from ft_notebooks.recipes.seq2seq import locate_span, score_spans
from ft_notebooks.recipes.seq2seq._transcripts import _split_windows
from ft_notebooks.recipes.seq2seq.sponsors import Span, merge_spans


def span(start, end):
    return Span(start, end, "")


@pytest.mark.parametrize("seed", range(40))
def test_windows_fit_advance_and_cover_every_character(seed):
    rng = random.Random(seed)
    text = "".join("字" * rng.choice([1, 2, 5, 9, 70]) + rng.choice([" ", "\n", "   "]) for _ in range(60))
    limit, overlap = rng.randint(4, 60), rng.choice([0, 0.25, 0.5, 0.9])
    windows = _split_windows(text, lambda part: len(part) + 3, max_tokens=limit, overlap=overlap)
    assert all(
        len(window.text) + 3 <= limit and window.text == text[window.start : window.end] for window in windows
    )
    assert all(a.start < b.start and a.end < b.end for a, b in zip(windows, windows[1:], strict=False))
    covered = {index for window in windows for index in range(window.start, window.end)}
    assert all(index in covered for index, char in enumerate(text) if not char.isspace())


def test_a_passage_of_half_a_window_is_whole_in_some_window():
    words = [f"w{n:03}" for n in range(200)]
    windows = _split_windows(" ".join(words), lambda part: len(part.split()), max_tokens=20)
    for first in range(190):
        assert any(" ".join(words[first : first + 10]) in window.text for window in windows)


@pytest.mark.parametrize("unit", ["word ", "没有空格"])
def test_the_work_per_window_does_not_grow_with_the_text(unit):
    lengths = []
    _split_windows(unit * 5000, lambda part: lengths.append(len(part)) or len(part), max_tokens=100)
    assert max(lengths) < 300


def test_window_limits():
    assert _split_windows(" \n", len, max_tokens=5) == []
    with pytest.raises(InputError, match="holds no text"):
        _split_windows("some text", lambda part: len(part) + 10, max_tokens=10)
    with pytest.raises(InputError, match="overlap"):
        _split_windows("some text", len, max_tokens=10, overlap=1)


@pytest.mark.parametrize(
    ("quote", "source", "expected"),
    [
        (
            "buy the big kettle now",
            "The end. Buy the big, red kettle now! Bye.",
            "Buy the big, red kettle now!",
        ),
        (
            "the kettle is half price",
            "the cat sat on my mat all day. A kettle is half price",
            "kettle is half price",
        ),
        ("save 20% (today)", "You can save 20% (today) only", "save 20% (today)"),
        ("КУПІТЬ чайник", "Ось. Купіть чайник сьогодні", "Купіть чайник"),
        ("本视频由茶壶赞助", "大家好本视频由小茶壶赞助今天做饭", "本视频由小茶壶赞助"),
        ("Café Noir", "try cafe\u0301 noir today", "cafe\u0301 noir"),
        ("art", "start the party", None),
        ("the kettle is on sale in the shop", "the cat is in the garden", None),
        ("...", "wait... what", None),
        ("anything", "", None),
    ],
)
def test_locating(quote, source, expected):
    found = locate_span(quote, source)
    assert (found and found.text) == expected
    assert not found or source[found.start : found.end] == expected


def test_a_repeated_passage_is_found_in_turn():
    source = "buy tea. talk. buy tea."
    assert [locate_span("buy tea.", source, after=after).start for after in (0, 8, 20)] == [0, 15, 0]


def test_merging_joins_what_touches_and_nothing_else():
    source = "aa bb, cc dd ee"
    merged = merge_spans([span(13, 15), span(7, 9), span(0, 5), span(1, 2)], source)
    assert [each.text for each in merged] == ["aa bb, cc", "ee"]


def test_scores_by_hand():
    found = [[span(0, 10), span(0, 9)], [span(0, 100)], [None], [], []]
    true = [[span(0, 10)], [span(0, 40), span(60, 100)], [], [], []]
    assert score_spans(found, true) == pytest.approx(
        {
            "span_precision": 1 / 4,
            "span_recall": 1 / 3,
            "span_f1": 2 / 7,
            "false_alarm_rate": 1 / 3,
            "unlocated_rate": 1 / 4,
        }
    )
    assert set(score_spans([[]], [[]]).values()) == {0}
    with pytest.raises(InputError, match="2 texts"):
        score_spans([[], []], [[]])
