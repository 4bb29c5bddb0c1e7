"""Files that look like something that they are not."""

import json
from pathlib import Path

import openpyxl
import pytest

from ft_notebooks.data import read_data
from ft_notebooks.data._tables import displayed
from ft_notebooks.errors import InputError
from ft_notebooks.recipes.seq2seq import read_transcript
from ft_notebooks.settings import DataOptions

SBV = "0:00:01.000,0:00:02.500\nGood morning\n\n0:00:03.000,0:00:04.000\nall\n"


def read(name, text=None, **options):
    if text is not None:
        Path(name).write_text(text, encoding="utf-8")
    loaded = read_data(name, DataOptions(**options))
    answers = [row["text"] or row["messages"][-1]["content"] for row in loaded.rows]
    return answers, [(each.kind, each.line) for each in loaded.findings if each.kind != "ignored"]


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("padding", [0, 300_000], ids=["short", "longer than the head"])
def test_a_list_inside_a_row_is_not_the_file(count, padding):
    row = {"question": "Why?", "answer": "So.", "items": [{"input": "a" * padding, "output": "b"}]}
    assert read("a.jsonl", f"{json.dumps(row)}\n" * count) == (["So."] * count, [])
    wrapped = {"text": "A note.", "items": [{"input": "a" * (padding + 1), "output": "b"}] * count}
    assert read("a.json", json.dumps(wrapped)) == (["b"] * count, [])


def test_prose_that_lists_languages_is_no_table():
    lines = ["The inn was full.", "Its guests spoke Greek, Polish, Czech, and some Welsh."]
    assert read("a.txt", "\n".join(lines)) == (lines, [])


def test_rows_inside_a_stray_quote_are_never_one_answer():
    assert read("a.csv", 'question,answer\nA?,"Go\nB?,Up\nC?,It is 9"\nD?,Me\n') == (["Me"], [("broken", 2)])
    assert read("a.csv", 'question,answer\nA?,"Go\nB?,9"\n') == (["Go\nB?,9"], [("quotes", 2)])
    assert read("a.csv", 'question,answer\nA?,"Dear Ida\nThanks, Jo"\n') == (["Dear Ida\nThanks, Jo"], [])


def test_a_header_is_neither_found_among_the_rows_nor_trained():
    words = "word,rhyme\nmoon,spoon\ninput,output\nlight,night\n"
    with pytest.raises(InputError, match="line 1 .*'rhyme'.* or line 3"):
        read("a.csv", words)
    assert read("a.csv", columns={"prompt": "word", "completion": "rhyme"})[0] == ["spoon", "output", "night"]
    joined = "question,answer\nA?,a\n\ufeffQuestion,ANSWER\nB?,b\n"
    assert read("a.csv", joined) == (["a", "b"], [("skipped", 3)])
    with pytest.raises(InputError, match="line 3: the header comes again with its columns in another order"):
        read("a.csv", "question,answer\nA?,a\nanswer,question\nb,B?\n")
    assert read("a.csv", joined, header_row=0, columns={"prompt": "1", "completion": "2"})[1] == [
        ("header", 1)
    ]


@pytest.mark.parametrize(
    ("value", "code", "shown"),
    [
        *((0.25, "# ?/?", "1/4"), (2.75, "# ??/??", "2 3/4"), (3, "# ?/?", "3"), (0.5, "?/8", "4/8")),
        *((2_450_000, '0.0,,"M"', "2.5M"), (18_400, '#,##0,"k"', "18k")),
        *((201234567, "000-000-0000", "020-123-4567"), (5551234, r"\(000\)\ 000\-0000", "(000) 555-1234")),
        *((3.5, 'General" l"', "3.5 l"), (0, '0.0;-0.0;"none"', "none"), (7, '"No. 0"0', "No. 07")),
    ],
)
def test_numbers_keep_their_displayed_form(value, code, shown):
    assert displayed(value, code) == shown


def test_a_format_that_is_not_understood_is_named():
    book = openpyxl.Workbook()
    book.active.append(["question", "answer"])
    book.active.append(["How many?", 1200])
    book.active["B2"].number_format = '[>999]0,"k";0'
    book.save("a.xlsx")
    assert read("a.xlsx") == (["1200"], [("format", 2)])


def test_scripts_and_backups_beside_the_data_are_skipped_but_a_folder_of_code_is_read():
    Path("data").mkdir()
    for name, text in [("tidy.py", "print(1)"), ("run.sh", "ls"), ("notes.md", "Notes.")]:
        Path("data", name).write_text(text, encoding="utf-8")
    assert len(read("data")[0]) == 3
    Path("data/notes.md").unlink()
    for name, answer in [("faq.csv", "New"), ("faq.csv.bak", "Old"), ("faq.csv~", "Old")]:
        Path("data", name).write_text(f"question,answer\nWhich?,{answer}\n", encoding="utf-8")
    assert read("data") == (["New"], [("skipped", None)] * 4)


@pytest.mark.parametrize(
    "text",
    [
        SBV,
        "1\n00:00:01,000 --> 00:00:02,500\nGood morning all\n",
        "WEBVTT\n\n00:01.000 --> 00:02.500\nGood morning all\n",
    ],
)
def test_timestamps_are_never_text(text):
    with pytest.raises(InputError, match="is subtitles.*read_transcript"):
        read("a.txt", text)
    transcript = read_transcript("a.txt")
    assert transcript.text == "Good morning all" and transcript.times(0, 4) == (1, 2.5)
