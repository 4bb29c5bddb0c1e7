"""One's own data gets its own languages and columns, or a question, and other tools' forms are read."""

import csv
import json
from pathlib import Path

import pytest
from tiny import CASES, chat

from ft_notebooks.checks import check_data
from ft_notebooks.data import iter_rows, load_data, read_data, read_held_out, sample_path
from ft_notebooks.data.records import columns_flag
from ft_notebooks.errors import InputError
from ft_notebooks.settings import DataOptions

ASKS = r"source_language= \(--source-language\) and target_language="
UK_FR = [
    json.loads(line) for line in sample_path("uk_fr_train.jsonl").read_text(encoding="utf-8").splitlines()
]
FR_UK = [{"text": row["translation"], "translation": row["text"]} for row in UK_FR]
TINY = [{"text": f"Crate {n} is full.", "translation": f"Krat {n} is vol."} for n in range(3)]
ASK, SAY, _, WRONG = chat("Spell owl.", "O-W-L.", "Again.", "A-U-L.")["messages"]


def turns(data, **options):
    return [row["messages"] for row in iter_rows(load_data(data, **options))]


def as_table(rows, name="rows.csv"):
    with Path(name).open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(
            {k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()} for row in rows
        )
    return name


@pytest.mark.parametrize("name", ["phrases.csv", "my_it_phrases.csv", "en-ru.csv", "uk_fr.csv"])
def test_the_text_gives_the_languages_whatever_the_file_is_called(name):
    Path(name).write_bytes((CASES / "russian_english.csv").read_bytes())
    loaded = read_data(name)
    assert loaded.rows[0]["messages"][0]["content"].startswith("Translate from Russian to English:\n")
    assert "from Russian to English" in loaded.findings[0].message


def test_names_give_the_languages():
    assert read_data(CASES / "russian_english.csv").languages == ("Russian", "English")
    assert read_data(as_table(TINY, "en_to_nl.csv")).languages == ("English", "Dutch")
    rows = [{"text_en": row["text"], "Dutch": row["translation"]} for row in TINY]
    options = DataOptions(columns={"source": "text_en", "translation": "Dutch"})
    assert read_data(rows, options).languages == ("English", "Dutch")


@pytest.mark.parametrize("name", ["uk_fr_train.jsonl", "uk_fr_train_2.jsonl", "uk_fr_test.jsonl"])
def test_the_samples_are_ukrainian_to_french(name):
    assert turns(sample_path(name)) == turns(sample_path(name), source_language="uk", target_language="fr")


def test_one_option_leaves_the_other_side_to_the_text():
    assert read_data(FR_UK, DataOptions(source_language="fr-CA")).languages == (
        "Canadian French",
        "Ukrainian",
    )


@pytest.mark.parametrize(
    "rows",
    [TINY, UK_FR[:30] + FR_UK[:30], UK_FR * 2 + FR_UK],
    ids=["too little", "mixed", "mixed further down"],
)
def test_unclear_languages_are_asked_for(rows):
    with pytest.raises(InputError, match=ASKS):
        read_data(rows)


def test_a_direction_that_the_file_does_not_state_is_said():
    (finding,) = read_data([{"fr": "Oui", "uk": "Так"}]).findings
    assert "from Ukrainian to French" in finding.message


def test_a_few_held_out_rows_have_the_training_rows_languages():
    for few in (
        [{"text": "Oui", "translation": "Спасибо за помощь, это очень любезно."}],
        [{"fr": "Oui", "uk": "Так"}],
    ):
        assert read_held_out(few, DataOptions(), read_data(FR_UK[:30])).languages == ("French", "Ukrainian")
    assert read_held_out(UK_FR[:30], DataOptions(), read_data(FR_UK[:30])).languages == (
        "Ukrainian",
        "French",
    )


@pytest.mark.parametrize(
    ("header", "cells", "wanted"),
    [
        ("source,title,summary", "BBC,Big storm,A storm came", "title"),
        ("source,headline,label", "Associated Press,Storm,weather", "headline"),
        ("source,text,target", "BBC,Big storm,weather", "text"),
        ("user,comment,reply", "ida,Nice work,Thanks", "comment"),
        ("document,title,summary", "a.pdf,Big storm,A storm came", "title"),
        ("question,passage,answer", "When?,It shuts at six.,At six", "passage"),
        ("question,source,answer", "When?,It shuts at six.,At six", "source"),
        ("question,choices,answer", "Which?,a) tea b) milk,b", "choices"),
        ("text,text_pair,label", "It rains.,It is wet.,follows", "text_pair"),
    ],
)
def test_a_column_that_could_be_the_prompt_is_asked_about(header, cells, wanted):
    Path("a.csv").write_text(f"{header}\n{cells}\n")
    for columns in (None, {"completion": header.split(",")[2]}):
        with pytest.raises(InputError, match=f"'{wanted}'.* could be the prompt"):
            load_data("a.csv", columns=columns)
    assert turns("a.csv", columns={"prompt": wanted}) == [chat(*cells.split(",")[1:])["messages"]]


@pytest.mark.parametrize(
    "row",
    [
        {
            "instruction": "Why?",
            "input": "",
            "output": "So.",
            "text": "### Instruction: Why? ### Response: So.",
        },
        {"question": "Why?", "answer": "So.", "explanation": "Because that is how it is.", "source": "wiki"},
        {"source": "Why?", "target": "So.", "title": "A long title", "paper_id": "a1"},
        {"source": "Why?", "summary": "So.", "url": "https://example.org/why"},
    ],
)
def test_columns_that_only_describe_a_row_raise_no_question(row):
    assert turns([row]) == [chat("Why?", "So.")["messages"]]


def test_each_remedy_works():
    choices = [{"question": "Which?", "choices": ["tea", "milk"], "answer": "tea"}]
    assert turns(choices, columns={"context": "choices"})[0][0]["content"] == "Which?\n\ntea\nmilk"
    apart = [{"messages": [ASK, SAY, ASK], "answer": "O-W-L."}]
    with pytest.raises(InputError, match="prompt=messages completion=answer"):
        load_data(apart)
    assert turns(apart, columns={"prompt": "messages", "completion": "answer"})[0][-2:] == [ASK, SAY]
    with pytest.raises(InputError, match="both 'text' and 'sentiment'"):
        load_data([{"text": "Late.", "sentiment": 0}])
    voted = [{"prompt": f"{n} + 1?", "completion": str(n + n % 2), "label": n % 2} for n in range(6)]
    with pytest.raises(InputError, match="'label' is 0 or 1"):
        load_data(voted)
    assert len(load_data(voted, columns={"completion": "completion"})) == 6


@pytest.mark.parametrize("name", ["openai_dpo.jsonl", "swift_dpo.jsonl"])
def test_other_tools_preference_pairs(name, tiny_llama):
    first = turns(CASES / name, preferences=True)[0]
    assert [turn["content"] for turn in first[-2:]] == [
        "Ticket 100: my invoice",
        "I will pass this to billing.",
    ]
    assert first[-1]["rejected"] == {"role": "assistant", "content": "Not my job."}
    rows = [json.loads(line) for line in (CASES / name).read_text().splitlines()]
    assert turns(as_table(rows), preferences=True)[0] == first
    report = check_data(CASES / name, model=tiny_llama)
    assert report.preferences and report.rows_kept == len(rows)


def test_relatives_of_those_pairs():
    for row in (
        {"messages": [ASK, SAY], "rejected_messages": [ASK, WRONG]},
        {"query": "Spell owl.", "response": "O-W-L.", "rejected_response": "A-U-L."},
    ):
        assert turns([row], preferences=True) == [[ASK, SAY | {"rejected": WRONG}]]
    request = {"messages": [ASK], "tools": [{"name": "spell"}], "parallel_tool_calls": True}
    rows = [{"input": request, "preferred_output": [SAY], "non_preferred_output": [WRONG]}]
    with pytest.raises(InputError, match="completion=preferred_output"):
        load_data(rows)
    (row,) = load_data(rows, columns={"completion": "preferred_output"})
    assert row["messages"] == [ASK, SAY] and row["tools"][0]["function"] == {"name": "spell"}


def test_lists_of_labels_are_json():
    def answers(data, **options):
        return [each[-1]["content"] for each in turns(data, **options)]

    assert answers(CASES / "doccano_multilabel.jsonl") == ['["shipping"]', '["shipping", "billing"]', "[]"]
    assert answers([{"text": "Ida", "label": [[0, 3, "PER"]]}, {"text": "Hi", "label": []}]) == [
        '[[0, 3, "PER"]]',
        "[]",
    ]
    assert answers([{"text": "Late.", "tags": ["a", "b"]}], columns={"completion": "tags"}) == ['["a", "b"]']
    assert answers([{"text": "Late.", "label": ["shipping"]}]) == ["shipping"]


@pytest.mark.parametrize(
    "mark", [{"loss_mask": [0, 0, 0, 1]}, {"weight": [0, 1]}, {"masked": [1, 1, 1, 0]}], ids=str
)
def test_marks_beside_the_turns(mark):
    rows = [{"messages": [ASK, WRONG, ASK, SAY]} | mark]
    assert turns(rows) == turns(as_table(rows)) == [[ASK, WRONG | {"weight": 0}, ASK, SAY]]


def test_advice_on_columns_can_be_pasted_into_python_or_a_shell():
    rows = [{"Theirs": "The parcel is late.", "Ours": "We will look for it."}]
    with pytest.raises(
        InputError, match=r"columns=\{'prompt': 'NAME', 'completion': 'NAME'\} \(--columns prompt="
    ):
        read_data(rows)
    assert (
        columns_flag(prompt="Our words") == "columns={'prompt': 'Our words'} (--columns 'prompt=Our words')"
    )
