"""Metrics against their libraries, intervals against their promise, and the few-shot baseline."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import sacrebleu
import torch
from tiny import chat, sums

from ft_notebooks.data import load_data, sample_path
from ft_notebooks.errors import InputError
from ft_notebooks.evaluation import Comparison, Evaluation, _example_losses, held_out_loss, measure_answers
from ft_notebooks.evaluation.verdicts import paired_interval
from ft_notebooks.generation import generate
from ft_notebooks.metrics import score_answers, tally_of
from ft_notebooks.models import load_model
from ft_notebooks.preparation import prepare_data
from ft_notebooks.prompting import measure_prompted
from ft_notebooks.recipes import lora
from ft_notebooks.runs import load_run
from ft_notebooks.settings import Settings

SHORT = {"max_steps": 3, "batch_size": 2, "max_new_tokens": 4, "lora_rank": 2, "device": "cpu"}


def scored(outputs, references, prompts=None, metrics=("exact_match",)):
    rows = zip(prompts or map(str, range(len(outputs))), references, outputs, strict=True)
    evaluation = Evaluation(
        {}, [{"prompt": p, "reference": r, "output": o, "stopped": True} for p, r, o in rows]
    )
    evaluation.add_scores(metrics)
    return evaluation


def test_bleu_and_chrf_are_sacrebleus_with_any_number_of_references():
    outputs = ["The Eagle is a cheap coffee shop.", "It lies near the river bank", "no"]
    references = [
        ["the eagle is a cheap coffee shop.", "A cheap coffee shop is The Eagle."],
        ["It lies by the river bank"],
        ["yes", "maybe so", "not at all"],
    ]
    streams = [[each[n] if n < len(each) else None for each in references] for n in range(3)]
    assert score_answers(outputs, references, ["bleu", "bleu_uncased", "chrf"]) == pytest.approx(
        {
            "bleu": sacrebleu.corpus_bleu(outputs, streams).score,
            "bleu_uncased": sacrebleu.corpus_bleu(outputs, streams, lowercase=True).score,
            "chrf": sacrebleu.corpus_chrf(outputs, streams).score,
        }
    )


@pytest.mark.parametrize(
    ("output", "scores"),
    [
        (' {"b":[2,3],"a":1.0}\n', (1, 1, 1)),
        ('{"a": 1, "b": [3, 2]}', (0, 1, 1)),
        ('{"a": true, "b": [2, 3]}', (0, 1, 2 / 3)),
        ('{"a": "1"}', (0, 1, 0)),
        ('```json\n{"a": 1, "b": [2, 3]}\n```', (0, 0, 0)),
        ("", (0, 0, 0)),
    ],
)
def test_json_is_scored_as_json(output, scores):
    assert tuple(score_answers([output], ['{"a": 1, "b": [2, 3]}']).values()) == pytest.approx(scores)


def test_the_default_metrics_suit_the_answers():
    assert list(score_answers(["a"] * 4, ["yes", "no"] * 2)) == ["exact_match", "macro_f1"]
    assert list(score_answers(["a"], ["This is a whole sentence."])) == ["chrf"]
    assert list(score_answers(["a"], [["This is a whole sentence.", "And another."]])) == ["bleu", "chrf"]


def test_a_share_gets_newcombes_published_interval():
    old, new = [1] * 36 + [0] * 12 + [1] * 2, [1] * 48 + [0] * 2
    tallies = (tally_of(map(str, range(50)), [(each, 1) for each in side]) for side in (old, new))
    low, high = paired_interval("exact_match", *tallies)
    assert 0 < low < 0.2 < high
    # His Table III: 36 both right, 12 and 2 where one alone is, and 0 neither.
    assert (low, high) == pytest.approx((0.0569, 0.3404), abs=5e-4)


@pytest.mark.parametrize("kind", ["share", "ratio"])
def test_intervals_hold_the_true_gain_95_times_in_100(kind):
    random, held = np.random.default_rng(0), 0
    for _ in range(300):
        if kind == "share":
            ease, sizes = random.random(30), np.ones(30)
            old, new, truth = (
                ease < 0.7,
                np.where(random.random(30) < 0.5, ease, random.random(30)) < 0.9,
                0.2,
            )
        else:
            sizes = random.integers(5, 40, 30)
            old = sizes * random.gamma(4, 0.5, 30)
            new, truth = old + sizes * random.normal(-0.1, 0.3, 30), -0.1
        tallies = (tally_of(map(str, range(30)), zip(side * 1.0, sizes, strict=True)) for side in (old, new))
        low, high = paired_interval(kind, *tallies)
        held += low <= truth <= high
    assert 0.92 <= held / 300 <= 0.99


def test_repeating_rows_adds_no_certainty():
    old, new, prompts = ["a"] * 6 + ["b"] * 6, ["a"] * 9 + ["b"] * 3, list("abcdefghijkl")
    once, often = (
        Comparison(*(scored(each * n, ["a"] * 12 * n, prompts * n) for each in (old, new))) for n in (1, 20)
    )
    assert often.intervals["exact_match"] == pytest.approx(once.intervals["exact_match"])
    assert often.verdict.startswith("Too few rows to tell")


def test_the_verdict_is_against_the_better_baseline():
    before, after, prompted = (
        scored(["a"] * right + ["b"] * (40 - right), ["a"] * 40) for right in (0, 20, 36)
    )
    assert Comparison(before, after).verdict.startswith(
        "The trained model is better than the zero-shot baseline"
    )
    comparison = Comparison(before, after, prompted=prompted)
    assert (
        "is worse than the few-shot baseline" in repr(comparison)
        and comparison.intervals["exact_match"][1] < 0
    )


def test_the_tables_name_the_baselines_or_the_runs():
    before, after, prompted = (
        scored(["a"] * right + ["b"] * (40 - right), ["a"] * 40) for right in (0, 36, 9)
    )
    prompted.notes["prompted"] = "what it was given"
    comparison = Comparison(before, after, prompted=prompted)
    assert repr(comparison).split()[:5] == ["held", "out", "zero-shot", "few-shot", "trained"]
    assert all(
        "few-shot: what it was given" in shown for shown in (repr(comparison), comparison._repr_html_())
    )
    assert comparison.notes_by_metric() == {"prompted": "what it was given"}
    assert Comparison(before, after, names=("A", "B")).verdict.startswith("Run B is better than run A")


@pytest.mark.slow
def test_a_few_examples_halve_a_real_models_loss():
    settings = Settings(
        data=sample_path("hotel_test.csv"), held_out=3, max_new_tokens=32, prompted_examples=4
    )
    data, model = prepare_data(settings), load_model(settings.model)
    few_shot, zero_shot = measure_prompted(model, data, settings), measure_answers(model, data, settings)
    assert few_shot.metrics["loss"] < zero_shot.metrics["loss"] / 2


def test_mistakes_name_the_fields_and_stay_text():
    wrong = ['{"to": "<b>x</b>", "n": 1}', '{"to": "<b>x</b>", "n": 1}', "Sure!", '{"n": 1, "to": "y"}']
    mistakes = scored(wrong, ['{"to": "y", "n": 1}'] * 4).mistakes()
    assert mistakes.confusions.most_common() == [
        (('to: "y"', 'to: "<b>x</b>"'), 2),
        (("JSON", "not valid JSON"), 1),
    ]
    assert "3 of 4" in repr(mistakes) and "<b>" not in mistakes._repr_html_()


def test_references_come_from_a_list_or_a_cell_and_survive_a_split():
    rows = [{"prompt": f"p{n}", "completion": "a", "references": ["b", "a"]} for n in range(4)]
    for data in (
        rows,
        [row | {"references": '["b", "a"]'} for row in rows],
        load_data(rows).select(range(3)),
    ):
        assert load_data(data)[0]["messages"][-1]["references"] == ["a", "b"]


def test_citations_are_not_taken_for_answers(capsys):
    rows = [{"prompt": "p", "completion": "a", "references": ["Smith, 1999"]}]
    assert "references" not in load_data(rows)[0]["messages"][-1] and "not used" in capsys.readouterr().out
    assert (
        load_data(rows, columns={"references": "references"})[0]["messages"][-1]["references"][1]
        == "Smith, 1999"
    )


@pytest.mark.parametrize("prefix", [1, 40])
def test_each_examples_loss_and_answer_are_its_own_after_any_shared_prefix(tiny_llama, prefix):
    system = "Wees kort en duidelijk. " * prefix
    data = prepare_data(
        Settings(model=tiny_llama, data=sums(20), held_out=12, system=system, max_length=2000)
    )
    model = load_model(tiny_llama)
    assert (data.held_out[0]["tokens"] > 250) == (prefix > 1)
    with torch.no_grad():
        alone = [
            model(torch.tensor([each["input_ids"]]), labels=torch.tensor([each["labels"]])).loss.item()
            for each in data.held_out
        ]
    assert [total / tokens for total, tokens in _example_losses(model, data.held_out, 200)] == pytest.approx(
        alone, abs=1e-5
    )
    prompts = [messages[:-1] for messages in data.held_out_rows["messages"]]
    together, apart = (
        generate(model, data.tokenizer, prompts, max_new_tokens=5, batch_size=size) for size in (32, 1)
    )
    assert together == apart


def test_the_few_shot_baseline_is_shown_each_label_but_no_held_out_row_and_is_scored_on_the_same_answers(
    tiny_llama,
):
    rows = [chat(f"text {n}", "rare" if n == 30 else "ab"[n % 2]) for n in range(40)]
    held_out = [*rows[:6], chat("two", "a", "turns", "b")]
    settings = Settings(
        model=tiny_llama, data=rows, eval_data=held_out, prompted_examples=3, max_new_tokens=2
    )
    data, model, seen = prepare_data(settings), load_model(tiny_llama), []
    evaluation = measure_prompted(
        model, data, settings, lambda *given: seen.append(given[1]) or measure_answers(*given)
    )
    [told] = seen
    system, *shown, question = told.as_prompted([{"role": "user", "content": "?"}])
    assert system["content"].endswith("a, b, rare.") and question["content"] == "?"
    assert {turn["content"] for turn in shown[1::2]} == {"a", "b", "rare"}
    assert not {turn["content"] for turn in shown} & {f"text {n}" for n in range(6)}
    trained = [
        [label for each in side.held_out for label in each["labels"] if label != -100]
        for side in (data, told)
    ]
    assert trained[0] == trained[1]
    assert evaluation.metrics["loss"] == pytest.approx(held_out_loss(model, told.held_out))
    assert [each["prompt"] for each in evaluation.samples] == [*(f"text {n}" for n in range(6)), "two"]


def test_the_report_the_card_and_the_folder_hold_the_evidence(tiny_llama):
    run = lora.train(sums(70), model=tiny_llama, held_out=55, metrics=["rouge_l", "bleu"], **SHORT)
    report, card = run.report, (run.folder / "model" / "README.md").read_text(encoding="utf-8")
    assert (
        set(report["intervals"])
        == set(run.prompted)
        == set(run.after)
        == {"loss", "stop_rate", "rouge_l", "bleu"}
    )
    low, high = report["intervals"]["loss"]
    assert low < run.after["loss"] - min(run.before["loss"], run.prompted["loss"]) < high
    assert (
        report["verdict"] in card
        and f"{low:+.3f} to {high:+.3f}" in card
        and "rouge_l is" in report["verdict"]
    )
    assert report["verdict"] in " ".join(repr(load_run(run.folder)).split())
    for stage in ("before", "prompted", "after"):
        assert len((run.folder / f"predictions-{stage}.jsonl").read_bytes().splitlines()) == 55
    assert run.mistakes().total == 55


def test_plain_text_has_no_few_shot_baseline_and_takes_no_metric(tiny_llama):
    rows = [{"text": f"Dit is zin {n}."} for n in range(8)]
    run = lora.train(rows, model=tiny_llama, **SHORT)
    assert "prompted" not in run.report and list(run.after) == ["loss"]
    with pytest.raises(InputError, match="plain text"):
        lora.train(rows, model=tiny_llama, out="other", metrics="chrf", **SHORT)


def test_a_bad_metric_is_refused_before_training(tiny_llama):
    for metric, message in [
        ("accuracy", "Choose from: exact_match"),
        (lambda output: 1, "TypeError"),
        ("field_f1", "JSON"),
    ]:
        with pytest.raises(InputError, match=message):
            lora.train(sums(8), model=tiny_llama, out="run", metrics=[metric], **SHORT)
        assert not list(Path("run").glob("[!.]*"))


def test_a_metric_that_fails_late_loses_no_training_and_no_measuring(tiny_llama, capsys):
    def fussy(output, reference):
        return 1 / (not Path("run/checkpoint-3").exists())

    with pytest.raises(InputError, match="fussy failed.*ZeroDivisionError"):
        lora.train(sums(8), model=tiny_llama, out="run", metrics=[fussy], **SHORT)

    def fussy(output, reference):
        return 7

    capsys.readouterr()
    run = lora.train(sums(8), model=tiny_llama, out="run", metrics=[fussy], **SHORT)
    said = capsys.readouterr().out
    assert "0 steps to go" in said and not re.search("Measuring the (base|zero-shot|few-shot)", said)
    assert run.before["fussy"] == run.prompted["fussy"] == run.after["fussy"] == 7


def test_a_finished_run_is_scored_again_with_other_metrics_and_not_trained_again(tiny_llama):
    first = lora.train(sums(8), model=tiny_llama, **SHORT)
    weights = (first.folder / "model" / "adapter_model.safetensors").read_bytes()
    second = lora.train(sums(8), model=tiny_llama, metrics=["valid_json"], **SHORT)
    assert second.folder == first.folder and "valid_json" in second.before.keys() & second.after.keys()
    assert (first.folder / "model" / "adapter_model.safetensors").read_bytes() == weights
    assert json.loads((first.folder / "run.json").read_bytes())["settings"]["metrics"] == ["valid_json"]


def test_language_and_loops_are_counted():
    references = [
        "Een konijn eet vooral hooi, gras en groente.",
        "De hoofdstad van Portugal is Lissabon.",
    ] * 2
    outputs = ["Het konijn eet graag wortels uit de tuin.", "The capital of Portugal is Lisbon.", ""]
    outputs.append("Dat zijn de boeren, de boeren, de boeren, de boeren, de boeren")
    scores = score_answers(outputs, references, ["same_language", "loop_rate"])
    assert scores == {"same_language": 0.5, "loop_rate": 0.25}
