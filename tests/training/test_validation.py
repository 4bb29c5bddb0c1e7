"""Validation, the best step, early stopping, and runs that were begun before any of them existed."""

from pathlib import Path

import pytest
from tiny import chat, sums
from tiny_runs import CASES, StopAt, assert_same_run, save_bases, train

from ft_notebooks.errors import InputError
from ft_notebooks.evaluation import held_out_loss
from ft_notebooks.preparation import prepare_data
from ft_notebooks.recipes import full, lora
from ft_notebooks.settings import Settings
from ft_notebooks.training.trainers import ChatTrainer
from ft_notebooks.training.validation import split_for_validation

TESTS = Path(__file__).parents[1]
QUIET = {"max_new_tokens": 1, "prompted": False, "device": "cpu"}


def test_validation_rows_are_neither_trained_on_nor_held_out(tiny_llama):
    rows = [chat(f"question {n % 50}", f"answer {n}") for n in range(150)]
    settings = Settings(model=tiny_llama, data=rows)
    data = prepare_data(settings)
    sides = [*split_for_validation(data, settings), data.held_out]
    questions = [{row % 50 for row in side["row"]} for side in sides]
    assert sum(map(len, questions)) == len(set().union(*questions)) == 50
    assert [len(side) for side in sides] == [123, 12, 15]


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in CASES if case != "seq2seq"])
def test_every_recipe_validates_without_disturbing_its_training(case, tmp_path):
    bases = save_bases(tmp_path, dropout=0.1)
    often, once = (
        train(case, bases, f"every-{n}", validation=2, validate_steps=n, keep_best=False) for n in (4, 9)
    )
    assert [each["step"] for each in often.report["validation"]] == [4, 6]
    assert often.report["validation"][-1] == once.report["validation"][0]
    assert_same_run(often, once)


# Each answer is a word of its own, so that learning the training rows soon harms the others.
WORDS = "de het een van ik je dat is niet op en te"
UNRELATED = [chat(f"row {n}", word) for n, word in enumerate(WORDS.split())]


def overfit(model, out, **changes):
    given = {
        "max_steps": 60,
        "batch_size": 8,
        "learning_rate": 1e-2,
        "validation": 3,
        "validate_steps": 2,
        "patience": 3,
    }
    return full.train(UNRELATED, UNRELATED[:2], model=model, out=out, **QUIET | given | changes)


def test_an_overfitting_run_stops_early_with_its_best_weights_and_resumes_exactly(tiny_llama):
    unbroken = overfit(tiny_llama, "unbroken")
    best, steps = (
        min(unbroken.report["validation"], key=lambda each: each["loss"]),
        unbroken.report["train"]["steps"],
    )
    assert unbroken.report["train"]["best_step"] == best["step"] == steps - 6 and steps < 60
    settings = unbroken.settings.replace(data=UNRELATED, eval_data=UNRELATED[:2])
    validation = split_for_validation(prepare_data(settings), settings)[1]
    assert held_out_loss(unbroken.model, validation) == pytest.approx(best["loss"], abs=1e-5)

    for step in (best["step"] - 1, best["step"] + 3):  # the second time, with some patience used up
        with pytest.raises(KeyboardInterrupt):
            overfit(tiny_llama, "broken", callbacks=[StopAt(step)])
    resumed = overfit(tiny_llama, "broken")
    assert_same_run(resumed, unbroken)
    assert resumed.report["validation"] == unbroken.report["validation"]

    Path("broken/report.json").unlink()  # as if it was killed between stopping and saving
    assert_same_run(overfit(tiny_llama, "broken"), unbroken)


@pytest.mark.parametrize("steps, patience, goes_back", [(7, None, False), (7, 9, True), (14, None, True)])
def test_one_pass_ends_with_its_last_step(tiny_llama, monkeypatch, steps, patience, goes_back):
    monkeypatch.setattr(ChatTrainer, "validation_loss", lambda self, _: float(self.state.global_step))
    run = overfit(tiny_llama, "run", batch_size=1, max_steps=steps, patience=patience)
    assert run.report["train"]["best_step"] == (2 if goes_back else None)


def test_patience_without_validation_rows_is_refused(tiny_llama):
    with pytest.raises(InputError, match="patience needs validation rows"):
        lora.train(sums(8), model=tiny_llama, patience=2, **QUIET)


def test_a_quick_run_repeats_your_few_rows_and_says_how_long(tiny_llama, capsys):
    run = lora.train(sums(18), model=tiny_llama, held_out=2, **QUIET)
    assert run.report["train"]["steps"] == 6 and run.settings.task is None
    assert "the remaining steps will take" in capsys.readouterr().out
