"""Preference pairs in every form that people keep them in, and what the check finds in them."""

import csv
import json

import pytest

from ft_notebooks.checks import check_data
from ft_notebooks.cli import main
from ft_notebooks.data import load_data
from ft_notebooks.errors import InputError
from ft_notebooks.recipes import lora, preference


def user(text):
    return {"role": "user", "content": text}


def bot(text):
    return {"role": "assistant", "content": text}


ASKED, GOOD, BAD = [user("The sky is")], bot("blue."), bot("black.")
TEXTS = {"prompt": "The sky is", "chosen": "blue.", "rejected": "black."}
WHOLE = {"chosen": [*ASKED, GOOD], "rejected": [*ASKED, BAD]}
FORMS = {
    "texts": TEXTS,
    "messages": {"prompt": ASKED, "chosen": [GOOD], "rejected": [BAD]},
    "mixed": {"prompt": ASKED, "chosen": "blue.", "rejected": "black."},
    "implicit texts": {"chosen": "The sky is blue.", "rejected": "The sky is black."},
    "implicit messages": WHOLE,
    "with a source": WHOLE | {"source": "wiki"},
    "ultrafeedback": WHOLE | {"prompt": "The sky is", "messages": WHOLE["chosen"], "score_chosen": 8},
    "transcripts": {side: f"\n\nHuman: The sky is\n\nAssistant: {TEXTS[side]}" for side in WHOLE},
    "alpaca": {"instruction": "The sky is", "input": "", "chosen": "blue.", "rejected": "black."},
    "sharegpt": {
        "conversations": [{"from": "human", "value": "The sky is"}],
        **{side: {"from": "gpt", "value": TEXTS[side]} for side in WHOLE},
    },
    "headings": {"Question": "The sky is", "Chosen response": "blue.", "Rejected response": "black."},
}


@pytest.mark.parametrize("kind", ["jsonl", "csv"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_pair(form, kind, jsonl):
    row, path = FORMS[form], jsonl([FORMS[form]])
    if kind == "csv":
        with open(path := "pairs.csv", "w", encoding="utf-8-sig", newline="") as file:
            cells = [each if isinstance(each, str) else json.dumps(each) for each in row.values()]
            csv.writer(file).writerows([row, cells])
    rows = load_data(path, preferences=True)
    assert rows[0]["messages"] == [*ASKED, GOOD | {"rejected": BAD}]
    assert load_data(rows, preferences=True)[0]["messages"] == rows[0]["messages"]


def test_earlier_turns_are_context_and_both_answers_are_shown(tiny_llama, jsonl, capsys):
    row = {"system": "Be brief.", "history": [["Hi", "Hello"]], "instruction": "Name", "input": "a colour"}
    assert (
        main(
            [
                "check",
                str(jsonl([row | {"chosen": "Red", "rejected": "Dog"}])),
                "--model",
                tiny_llama,
                "--json",
            ]
        )
        == 0
    )
    examples = json.loads(capsys.readouterr().out)["examples"]
    assert [each["trained"] for each in examples] == [["Red<|im_end|>"], ["Dog<|im_end|>"]]
    assert all(
        part in each["text"] for each in examples for part in ("Be brief.", "Hello", "Name\n\na colour")
    )
    assert "black." in str(check_data([TEXTS], model=tiny_llama)).partition("rejected answer")[2]


def test_columns_of_other_names():
    rows = load_data(
        [{"q": "The sky is", "a": "blue.", "b": "black."}],
        columns={"prompt": "q", "chosen": "a", "rejected": "b"},
    )
    assert rows[0]["messages"][-1] == GOOD | {"rejected": BAD}


@pytest.mark.parametrize(
    "row, kind, kept",
    [
        (TEXTS | {"rejected": "blue."}, "identical", 1),
        (TEXTS | {"chosen": "black.", "rejected": "blue."}, "contradiction", 2),
        (TEXTS, "duplicate", 2),
        (TEXTS | {"rejected": "no " * 100}, "too_long", 1),
        (TEXTS | {"chosen": "so " * 100 + "yes", "rejected": "so " * 100 + "no"}, "differs_past_limit", 1),
        (TEXTS | {"rejected": None}, "empty", 1),
        (TEXTS | {"chosen": " "}, "empty", 1),
        ({"prompt": "Hi", "completion": "Hello"}, "no_answer", 1),
        ({"chosen": [user("A"), GOOD], "rejected": [user("B"), BAD]}, "broken", 1),
        (TEXTS | {"chosen": [GOOD, user("Sure?"), bot("Yes")]}, "broken", 1),
        ({"chosen": "Yes", "rejected": "No"}, "no_prompt", 1),
    ],
)
def test_findings_name_the_line(row, kind, kept, tiny_llama, jsonl):
    report = check_data(jsonl([TEXTS, row]), model=tiny_llama, max_length=64, preferences=True)
    assert [(each.kind, each.line) for each in report.findings] == [(kind, 2)]
    assert (report.rows_kept, len(report.examples)) == (kept, 2 * kept)


@pytest.mark.parametrize(
    "longer, said",
    [(12, "longer answer is right for 100%"), (2, "shorter answer is right for 83%"), (6, None)],
)
def test_a_preference_that_length_explains(longer, said, tiny_llama):
    sides = [("yes yes yes", "no") if number < longer else ("no", "yes yes yes") for number in range(12)]
    rows = [{"prompt": f"Q{number}", "chosen": a, "rejected": b} for number, (a, b) in enumerate(sides)]
    found = [
        each.message for each in check_data(rows, model=tiny_llama).findings if each.kind == "length_bias"
    ]
    assert [said in message for message in found] == [True] * bool(said)


def test_a_file_with_conversations_beside_its_pairs_still_serves_other_recipes():
    assert load_data([FORMS["ultrafeedback"]])[0]["messages"] == WHOLE["chosen"]
    assert load_data([TEXTS], columns={"completion": "chosen"})[0]["messages"] == WHOLE["chosen"]


def test_data_and_recipe_have_to_agree(tiny_llama):
    single = [{"prompt": f"Q{number}", "completion": "A"} for number in range(3)]
    for recipe, rows, changes, said in [
        (lora, [TEXTS], {}, "preference recipe.*completion=chosen"),
        (lora, load_data([TEXTS], preferences=True), {}, "preference recipe"),
        (lora, [TEXTS], {"preferences": True}, "one answer to each prompt"),
        (preference, single, {}, "preferences need two"),
        (preference, [TEXTS], {"train_on_prompts": True}, "does not apply"),
        (preference, [TEXTS], {"trainer_args": {"loss_type": "ipo"}}, "make_trainer, as pair_loss"),
    ]:
        with pytest.raises(InputError, match=said):
            recipe.train(rows, model=tiny_llama, **changes)
