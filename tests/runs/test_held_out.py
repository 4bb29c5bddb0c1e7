"""Held-out rows are never trained on, and never choose anything."""

import csv
import json
import shutil

import pytest
from tiny import CASES, chat, sums
from tiny_runs import StopAt

import ft_notebooks as ft

SHORT = {"max_steps": 1, "max_new_tokens": 1, "lora_rank": 2, "prompted": False, "validation": 0}
with (CASES / "random_labels.csv").open(encoding="utf-8") as file:
    ROWS = list(csv.DictReader(file))


def prompts(rows):
    return {turns[-2]["content"] for turns in rows["messages"]}


def prepared(model, data, **settings):
    return ft.prepare_data(ft.Settings(model=model, data=data, **settings))


@pytest.fixture(scope="module")
def first(tiny_llama, tmp_path_factory):
    path = tmp_path_factory.mktemp("first") / "rows.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in ROWS[:160]), encoding="utf-8")
    return ft.train(path, out=path.with_name("run"), model=tiny_llama, held_out=10, **SHORT)


def seen_by(run):
    return {row["prompt"] for row in ROWS[:160]} - {each["prompt"] for each in run.evaluation().samples}


def test_training_rows_that_are_held_out_are_taken_out_with_a_count(tiny_llama, capsys):
    data = prepared(tiny_llama, sums(30), eval_data=[chat("what is 3  PLUS 3?", "Six."), *sums(30)[20:]])
    assert len(data.train) == 19 and not prompts(data.train_rows) & prompts(data.held_out_rows)
    assert "11 of the 30 training rows" in capsys.readouterr().out
    with pytest.raises(ft.InputError, match="Every training row overlaps"):
        prepared(tiny_llama, sums(5), eval_data=sums(5))


def test_no_row_of_an_earlier_run_in_the_chain_is_held_out(first, tiny_llama):
    second = ft.train(ROWS[160:180], start_from=first.folder, held_out=2, **SHORT)
    third = prepared(tiny_llama, ROWS, start_from=second.folder / "checkpoint-1", held_out=25, seed=1)
    seen = seen_by(first) | {row["prompt"] for row in ROWS[160:180]}
    seen -= {each["prompt"] for each in second.evaluation().samples}
    assert len(third.held_out) == 25 and not prompts(third.held_out_rows) & seen
    assert len(prepared(tiny_llama, sums(4), eval_data=ROWS, start_from=second.folder).held_out) == 200 - len(
        seen
    )
    with pytest.raises(ft.InputError, match="none can be held out"):
        prepared(tiny_llama, [row for row in ROWS if row["prompt"] in seen], start_from=second.folder)


def test_a_run_without_its_list_of_rows_has_its_data_read_again(first, tiny_llama):
    shutil.copytree(first.folder, "old", ignore=shutil.ignore_patterns("trained.json"))
    data = prepared(tiny_llama, sums(4), eval_data=ROWS, start_from="old")
    assert prompts(data.held_out_rows) == {row["prompt"] for row in ROWS} - seen_by(first)


def test_evaluate_and_compare_leave_out_what_the_run_trained_on(first, capsys):
    assert not {each["prompt"] for each in first.evaluate(ROWS).samples} & seen_by(first)
    assert "150 of the 200 held-out rows are left out" in capsys.readouterr().out
    assert len(first.compare(first, ROWS).after.samples) == 50


def test_a_passage_in_the_system_prompt_is_part_of_the_question(tiny_llama):
    rows = [json.loads(line) for line in (CASES / "passage_in_system.jsonl").read_bytes().splitlines()][::2]
    data = prepared(tiny_llama, rows, held_out=5)
    assert (len(data.train), len(data.held_out)) == (15, 5)
    report = ft.check_data(rows[:11], eval_data=rows[10:], model=tiny_llama)
    assert [each.line for each in report.findings if each.kind == "overlap"] == [11]


def test_a_greeting_is_not_a_question(tiny_llama):
    rows = [chat("Hello", "How can I help?", f"Shelf {n}?", "Top.") for n in range(30)]
    assert len(prepared(tiny_llama, rows, held_out=5).held_out) == 5
    assert len(prepared(tiny_llama, rows[:21], eval_data=rows[20:]).train) == 20


def test_a_group_stays_on_one_side_of_every_split(tiny_llama):
    from ft_notebooks.training.validation import split_for_validation

    rows = [row | {"video": n // 5} for n, row in enumerate(ROWS)]
    data = prepared(tiny_llama, rows, group_by="video")
    sides = [*split_for_validation(data, data.settings), data.held_out]
    videos = [{row // 5 for row in side["row"]} for side in sides]
    assert [len(each) for each in videos] == [33, 3, 4] and len(set().union(*videos)) == 40
    assert len(prepared(tiny_llama, rows[:102], eval_data=rows[102:], group_by="video").train) == 100


def test_held_out_rows_get_the_system_prompt_of_the_training_rows(tiny_llama):
    data = prepared(tiny_llama, [row | {"system": "Be brief."} for row in ROWS[:9]], eval_data=ROWS[9:12])
    assert {turns[0]["content"] for turns in data.held_out_rows["messages"]} == {"Be brief."}


@pytest.mark.parametrize(
    "choosing", [{"patience": 1}, {"trainer_args": {"load_best_model_at_end": True}}], ids=str
)
def test_held_out_rows_choose_no_step(tiny_llama, choosing):
    watching = {"eval_strategy": "steps", "eval_steps": 1} | choosing.get("trainer_args", {})
    with pytest.raises(ft.InputError, match="needs validation rows"):
        ft.train(sums(8), model=tiny_llama, **SHORT | choosing | {"trainer_args": watching})


def test_a_run_stored_with_an_overlap_keeps_its_split(tiny_llama, jsonl, tmp_path):
    files, brief = (jsonl(sums(12)), jsonl(sums(12)[8:], "held.jsonl")), SHORT | {"max_steps": 2}
    with pytest.raises(KeyboardInterrupt):
        ft.train(*files, out="run", model=tiny_llama, strict_split=False, callbacks=[StopAt(1)], **brief)
    stored = json.loads((path := tmp_path / "run" / "run.json").read_bytes())
    del stored["settings"]["strict_split"]
    path.write_text(json.dumps(stored), encoding="utf-8")
    assert ft.train(*files, out="run").report["data"]["train_rows"] == 12
