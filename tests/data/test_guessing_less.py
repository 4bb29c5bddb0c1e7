"""What a file says about its rows is obeyed, and what was taken from it is said."""

import io
import json
from pathlib import Path

import pytest
from tiny import chat

import ft_notebooks as ft
from ft_notebooks.checks import check_data
from ft_notebooks.data import read_data
from ft_notebooks.errors import InputError
from ft_notebooks.preparation import prepare_data
from ft_notebooks.settings import DataOptions, Settings

ASK, SAY = chat("Spell owl.", "O-W-L.")["messages"]
WRONG = SAY | {"content": "A-U-L."}


def read(data, name=None, **options):
    """The turns of each row that is kept, and the kind and line of each finding."""
    if name:
        Path(name).write_text(data, encoding="utf-8")
    loaded = read_data(name or data, DataOptions(**options))
    return list(loaded.rows["messages"]), [(each.kind, each.line) for each in loaded.findings]


def trained(model, rows, **settings):
    check_data(rows, model=model, **settings).write_json(written := io.StringIO())
    return "|".join(run for each in json.loads(written.getvalue())["examples"] for run in each["trained"])


def test_the_columns_are_always_named(tiny_llama, capsys):
    rows = [
        {"id": n, "Question": f"Why {n}?", "Answer": "So.", "system": None if n else "Hush."}
        for n in range(4)
    ]
    said = "Columns of rows: prompt = 'Question', completion = 'Answer', system = 'system'. Not used: 'id'."
    report = check_data(rows, model=tiny_llama)
    assert said in repr(report) and report.findings == [] and report.columns[0]["unused"] == ["id"]
    prepare_data(Settings(model=tiny_llama, data=rows))
    assert said in capsys.readouterr().out


@pytest.mark.parametrize("other", ["source", "user"])
def test_columns_that_compete_are_named_or_asked_about(other):
    with pytest.raises(InputError, match=f"'input', '{other}' could be the prompt"):
        read([{other: "forum", "input": "Why?", "target": "So."}])
    beside = read_data([{other: "The forum", "question": "When?", "answer": "At six."}])
    assert len(beside.rows) == 1 and repr(other) in beside.findings[0].message
    named = read([{other: "forum", "input": "Why?", "target": "So."}], columns={"prompt": "input"})
    assert named[0] == [chat("Why?", "So.")["messages"]]


def test_a_files_own_direction_is_never_contradicted_in_silence():
    row = [{"source": "Owl", "target": "Uil", "src_lang": "en", "tgt_lang": "nl"}]
    for chosen in ({"source_language": "nl", "target_language": "en"}, {"target_language": "en"}):
        assert read(row, **chosen) == (
            [chat("Translate from Dutch to English:\nUil", "Owl")["messages"]],
            [("languages", 1)],
        )
    assert read(row, source_language="de", target_language="nl") == ([], [("other_languages", 1)])
    assert read(row, source_language="en-GB", target_language="nl")[1] == []


@pytest.mark.parametrize(
    "mark", [{"label": False}, {"Label": "FALSE"}, {"kto_tag": 0}, {"weight": "0.0"}], ids=str
)
def test_rows_that_are_labelled_bad_are_left_out(mark):
    for row in ({"messages": [ASK, WRONG]}, {"prompt": "Spell owl.", "completion": "A-U-L."}):
        assert read([row | mark, {"messages": [ASK, SAY], "label": True}]) == ([[ASK, SAY]], [("marked", 1)])


def test_labelled_rows_do_not_count_as_unusable_and_a_class_number_is_no_verdict(tiny_llama):
    rows = [chat(f"Is {n} even?", "Yes.") | {"label": n % 2 == 0} for n in range(10)]
    assert prepare_data(Settings(model=tiny_llama, data=rows)).report.rows_kept == 5
    assert read_data(rows).columns[0]["used"] == {"messages": "messages", "mark 1": "label"}
    assert read([{"messages": [ASK, SAY], "label": 0}]) == ([[ASK, SAY]], [("ignored", 1)])


@pytest.mark.parametrize(
    "mark",
    [{"weight": 0}, {"loss_weight": 0.0}, {"loss_mask": 0}, {"mask": 0}, {"train": False}, {"masked": True}],
    ids=str,
)
def test_a_masked_turn_is_only_context(tiny_llama, mark):
    rows = [{"messages": [ASK, WRONG | mark, ASK, SAY, ASK, WRONG | mark]}]
    assert trained(tiny_llama, rows) == "O-W-L.<|im_end|>" == trained(tiny_llama, read_data(rows).rows)
    everything = trained(tiny_llama, rows, train_on_prompts=True)
    assert "Spell owl." in everything and "A-U-L" not in everything
    assert read([{"messages": [ASK, WRONG | mark]}]) == ([], [("marked", 1)])


def test_masks_that_cannot_be_obeyed_are_named(tiny_llama):
    assert read([{"messages": [ASK, SAY | {"mask": False}]}]) == ([], [("broken", 1)])
    assert read([{"messages": [ASK, WRONG, ASK, SAY], "loss_mask": [0, 0, 1]}]) == ([], [("broken", 1)])
    assert read([{"messages": [ASK, SAY | {"weight": 0.5}]}]) == ([[ASK, SAY]], [("ignored", 1)])
    cut = check_data([{"messages": [ASK, WRONG | {"weight": 0}, ASK, SAY]}], model=tiny_llama, max_length=45)
    assert not cut.rows_kept and [each.kind for each in cut.findings] == ["too_long"]


def test_only_the_answer_that_continues_a_prompt_is_trained_and_scored(tiny_llama):
    rows = [
        {"prompt": [ASK | {"content": f"Spell owl {n}."}, WRONG, ASK], "completion": [SAY]} for n in range(5)
    ]
    assert trained(tiny_llama, rows[:1]) == "O-W-L.<|im_end|>"
    run = ft.train(rows[:3], eval_data=rows[3:], model=tiny_llama, max_steps=1, max_new_tokens=1)
    for stage in ("prompted", "after"):
        assert [each["reference"] for each in run.evaluation(stage).samples] == ["O-W-L."] * 2
    assert "shown 0 training examples" in str(run.report["notes"])


def test_geminis_format_with_a_tool():
    call, reply = {"name": "spell", "args": {"word": "owl"}}, {"name": "spell", "response": {"letters": 3}}
    row = {
        "systemInstruction": {"parts": [{"text": "Hush."}]},
        "tools": [{"functionDeclarations": [{"name": "spell"}]}],
        "contents": [
            {"role": "user", "parts": [{"text": "Spell "}, {"text": "owl."}]},
            {"role": "model", "parts": [{"functionCall": call}]},
            {"role": "user", "parts": [{"functionResponse": reply}]},
            {"role": "model", "parts": [{"text": "Three letters.", "thought": True}, {"text": "O-W-L."}]},
        ],
    }
    called = {"type": "function", "function": {"name": "spell", "arguments": {"word": "owl"}}}
    assert read([row])[0] == [
        [
            *({"role": "system", "content": "Hush."}, ASK),
            {"role": "assistant", "content": "", "tool_calls": [called]},
            {"role": "tool", "content": '{"letters": 3}', "name": "spell"},
            SAY | {"reasoning_content": "Three letters."},
        ]
    ]
    assert read_data([row]).rows[0]["tools"] == [{"type": "function", "function": {"name": "spell"}}]


@pytest.mark.parametrize(
    "thought", [{"type": "reasoning", "value": "Hm."}, {"type": "thinking", "thinking": "Hm."}], ids=str
)
def test_parts_with_a_value_and_reasoning(thought):
    answer = SAY | {"content": [thought, {"type": "text", "value": "O-W-L."}]}
    assert read([{"messages": [ASK, answer]}]) == ([[ASK, SAY | {"reasoning_content": "Hm."}]], [])


@pytest.mark.parametrize(
    "answer",
    [
        {"type": "bring", "count": 2},
        {"from": "Gdańsk", "text": "Hi"},
        [{"a": 1.5}],
        {"parts": ["wheel"]},
        {"text": "a"},
    ],
    ids=str,
)
def test_an_answer_that_is_data_is_trained_as_json(answer):
    wanted = [[ASK, SAY | {"content": json.dumps(answer, ensure_ascii=False)}]], [("json_answer", 1)]
    assert read(json.dumps({"prompt": "Spell owl.", "completion": answer}), "a.jsonl") == wanted
    assert read([{"messages": [ASK, SAY | {"content": answer}]}]) == wanted


def test_a_label_answers_a_text():
    assert read("text,label\nSpell owl.,O-W-L.\n", "a.csv") == ([[ASK, SAY]], [])
    assert read([{"text": "Late.", "label": False}])[0] == [chat("Late.", "false")["messages"]]


def test_turns_in_cells_are_turns_only_where_both_sides_fit():
    assert read([{"prompt": json.dumps([ASK]), "completion": repr([SAY])}])[0] == [[ASK, SAY]]
    dialogue = json.dumps([ASK, SAY])
    for pair in [(dialogue, "They spell."), ("Write a dialogue.", dialogue)]:
        assert read([dict(zip(("prompt", "completion"), pair, strict=True))])[0] == [chat(*pair)["messages"]]
