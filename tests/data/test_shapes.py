"""Every shape becomes the one internal form, and a row that cannot is dropped with its reason."""

import pytest

from ft_notebooks.data import iter_rows, read_data, translation_prompt
from ft_notebooks.errors import InputError
from ft_notebooks.settings import DataOptions


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


ASK, ANSWER, SYSTEM = turn("user", "a"), turn("assistant", "b"), turn("system", "s")
UK_FR = {"source_language": "uk", "target_language": "fr"}


def shape(*rows, **options):
    loaded = read_data(list(rows), DataOptions(**options))
    return list(iter_rows(loaded.rows)), [(finding.kind, finding.line) for finding in loaded.findings]


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        ({"Prompt ": "a", "COMPLETION": "b", "id": "x1"}, [ASK, ANSWER]),
        ({"question": "a", "answer": "b", "url": "wiki"}, [ASK, ANSWER]),
        ({"source": "a", "target": "b"}, [ASK, ANSWER]),
        ({"input_text": "a", "targets": "b"}, [ASK, ANSWER]),
        ({"text": "a", "extracted": "b"}, [ASK, ANSWER]),
        ({"text": "a", "summary": "b", "title": "news"}, [ASK, ANSWER]),
        ({"instruction": "a", "input": "", "output": "b"}, [ASK, ANSWER]),
        ({"instruction": "a", "context": "c", "response": "b"}, [turn("user", "a\n\nc"), ANSWER]),
        ({"System prompt": "s", "question": "a", "response": "b"}, [SYSTEM, ASK, ANSWER]),
        ({"instruction": "a", "output": "b", "history": [["a", "b"]]}, [ASK, ANSWER] * 2),
        ({"prompt": [SYSTEM, ASK], "completion": [ANSWER]}, [SYSTEM, ASK, ANSWER]),
        ({"system": "s", "messages": [ASK, ANSWER]}, [SYSTEM, ASK, ANSWER]),
        ({"messages": str([ASK, ANSWER])}, [ASK, ANSWER]),
        (
            {"messages": [turn("developer", "s"), turn("User.", "a"), {"Role": "AI", "Content": "b"}]},
            [SYSTEM, ASK, ANSWER],
        ),
        ([ASK, turn("assistant", [{"type": "text", "text": "b"}])], [ASK, ANSWER]),
        ([ASK, turn("assistant", "b", thinking="t")], [ASK, turn("assistant", "b", reasoning_content="t")]),
    ],
)
def test_shapes(row, messages):
    rows, findings = shape(row)
    assert (rows[0]["messages"], rows[0]["text"], rows[0]["languages"], findings) == (
        messages,
        None,
        None,
        [],
    )


@pytest.mark.parametrize(
    ("row", "kind"),
    [
        ({"messages": [ASK]}, "no_answer"),
        ({"messages": [SYSTEM, ANSWER]}, "no_prompt"),
        ({"messages": []}, "empty"),
        ({"messages": [ASK, turn("assistant", " \n"), ASK, ANSWER]}, "empty"),
        ({"prompt": "a"}, "empty"),
        ({"prompt": "a", "completion": float("nan")}, "empty"),
        ({"messages": [turn("narrator", "a"), ANSWER]}, "unknown_role"),
        ({"messages": ["a", "b"]}, "unknown_role"),
        ({"messages": [turn("user", [{"type": "image_url"}]), ANSWER]}, "not_text"),
        ({"prompt": "a", "completion": ["b", "c"]}, "not_text"),
        ({"prompt": "a\ud83d", "completion": "b"}, "bad_text"),
        ({"messages": [ASK, turn("assistant", "", tool_calls=[{"name": "f", "arguments": "{x"}])]}, "broken"),
        ({"vraag": "a"}, "unknown_columns"),
    ],
)
def test_bad_rows_are_dropped_with_their_line(row, kind):
    rows, findings = shape(row, {"prompt": "a", "completion": "b"})
    assert ([row["line"] for row in rows], findings) == ([2], [(kind, 1)])


@pytest.mark.parametrize(
    ("messages", "kind"),
    [
        ([ASK, ANSWER, turn("user", "")], "unanswered"),
        ([turn("system", ""), ASK, ANSWER], "empty_system"),
        ([ASK, turn("assistant", "b", weight=2)], "ignored"),
    ],
)
def test_changes_to_kept_rows_are_reported(messages, kind):
    rows, findings = shape({"messages": messages})
    assert (rows[0]["messages"], findings) == ([ASK, ANSWER], [(kind, 1)])


def test_odd_characters_are_kept_and_reported():
    rows, findings = shape({"text": "a\0"})
    assert (rows[0]["text"], findings) == ("a\0", [("odd_characters", 1)])


def test_tool_calls():
    arguments = '{"crate": 4, "kg": 0.30000000000000004, "bin": "007"}'
    function = {"name": "weigh", "arguments": {"crate": 4, "kg": 0.30000000000000004, "bin": "007"}}
    call = {"id": "c1", "type": "function", "function": {"name": "weigh", "arguments": arguments}}
    openai = [
        ASK,
        turn("assistant", None, tool_calls=[call]),
        turn("tool", {"kg": 9}, tool_call_id="c1"),
        ANSWER,
    ]
    sharegpt = [ASK, {"from": "function_call", "value": f'{{"name": "weigh", "arguments": {arguments}}}'}]
    (first, second), findings = shape(
        {"messages": openai}, {"conversations": sharegpt, "tools": '[{"name": "weigh"}]'}
    )
    assert first["messages"][1] == turn("assistant", "", tool_calls=[{**call, "function": function}])
    assert first["messages"][2] == turn("tool", '{"kg": 9}', tool_call_id="c1")
    assert second["messages"][1]["tool_calls"] == [{"type": "function", "function": function}]
    assert (second["tools"], findings) == ([{"type": "function", "function": {"name": "weigh"}}], [])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"vraag": "a", "antwoord": "b"}, "'vraag', 'antwoord'"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "a chosen and a rejected answer"),
        ({"prompt": "a", "answer": "b", "response": "c"}, "'answer', 'response' could be the completion"),
        ({"text": "a", "vertaling": "b"}, "both 'text' and 'vertaling'"),
        ({"translation": "b"}, "'translation'"),
    ],
)
def test_unclear_columns_are_listed(row, message):
    with pytest.raises(InputError, match=rf"{message}.*columns=\{{.*\(--columns "):
        shape(row)


def test_named_columns():
    row = {"text": "a", "vertaling": "b", "rol": "s", "answer": "c"}
    assert shape(row, columns={"text": "text"})[0][0]["text"] == "a"
    assert shape(row, columns={"completion": "Vertaling", "system": "rol"})[0][0]["messages"] == [
        SYSTEM,
        ASK,
        ANSWER,
    ]
    with pytest.raises(InputError, match="no column 'Q'. Its columns are 'text', 'vertaling'"):
        shape(row, columns={"prompt": "Q"})


@pytest.mark.parametrize(
    "row",
    [{"text": "a", "title": "T"}, {"text": "a", "stars": 1}, {"prompt": "a", "answer": "b", "why": "c"}],
)
def test_unused_columns_are_reported_once(row):
    rows, findings = shape(row, row)
    assert (len(rows), findings) == (2, [("ignored", None)])


@pytest.mark.parametrize(
    ("row", "options", "languages"),
    [
        ({"text": "Так", "translation": "b"}, UK_FR, ["Ukrainian", "French"]),
        ({"translation": {"fr": "b", "en": "c", "uk": "Так"}}, UK_FR, ["Ukrainian", "French"]),
        ({"id": 1, "French": "b", "Ukrainian": "Так"}, {"target_language": "fr"}, ["Ukrainian", "French"]),
        (
            {"prompt": "Так", "completion": "b"},
            UK_FR | {"target_language": "pt-BR"},
            ["Ukrainian", "Brazilian Portuguese"],
        ),
        ({"deu_Latn": "b", "bel_Cyrl": "Так"}, {"source_language": "be"}, ["Belarusian", "German"]),
        ({"id": "b", "uk": "Так"}, {"target_language": "id"}, ["Ukrainian", "Indonesian"]),
        (
            {"text": "Так", "translation": "b", "src_lang": "be", "tgt_lang": "nl"},
            {},
            ["Belarusian", "Dutch"],
        ),
        (
            {"x": "Так", "y": "b"},
            UK_FR | {"columns": {"source": "x", "translation": "y"}},
            ["Ukrainian", "French"],
        ),
    ],
)
def test_translation_pairs(row, options, languages):
    (row,), findings = shape(row, **options)
    assert row["messages"] == [turn("user", translation_prompt("Так", *languages)), ANSWER]
    assert (row["source"], row["languages"], findings) == ("Так", languages, [])


def test_a_pair_with_a_side_missing_is_not_plain_text():
    rows, findings = shape(
        {"text": "Ні"}, {"translation": "Non"}, {"text": "Так", "translation": "Oui"}, **UK_FR
    )
    assert (len(rows), findings) == (1, [("empty", 1), ("empty", 2)])


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"translation": {"en": "a", "de": "b"}}, {}),
        ({"en": "a", "fr": "b"}, {"translate": True}),
        ({"translation": {"uk": "a", "fr": "b"}}, {"source_language": "en"}),
        ({"text": "a", "translation": "b"}, {"source_language": "fr"}),
    ],
)
def test_an_unclear_direction_is_refused(row, options):
    with pytest.raises(InputError, match=r"source_language= \(--source-language\) and target_language="):
        shape(row, **options)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("asked, text", [("Arabic", "نعم"), ("arb_Arab", "نعم"), ("arb_Latn", "naam")])
def test_a_language_in_two_scripts_is_read_in_the_usual_one_unless_asked(asked, text, order, nested):
    row = dict([("arb_Arab", "نعم"), ("arb_Latn", "naam"), ("fra_Latn", "oui")][::order])
    [read], _ = shape({"translation": row} if nested else row, source_language=asked, target_language="fr")
    assert read["source"] == text
