"""One's own data gets values that suit it, in every profile."""

import random

import pytest
from tiny import chat, save_tiny_model, sums

import ft_notebooks as ft
from ft_notebooks.recipes import RECIPES, find_recipe, lora
from ft_notebooks.settings import with_config


@pytest.mark.parametrize("recipe", RECIPES)
def test_no_sample_sized_value_reaches_other_data(recipe):
    usual = ft.Settings()
    for profile in find_recipe(recipe).profiles.values():
        own = profile.replace(seed=1).replace(data="mine.csv")
        assert own.min_steps and not (own.max_steps or own.task or own.eval_data or own.source_language)
        assert own.metrics is None
        assert (own.max_new_tokens, own.held_out, own.validation) == (usual.max_new_tokens, 0.1, 0.1)


def test_what_you_chose_stays():
    chosen = lora.PROFILES["t4"].replace(max_steps=5, max_new_tokens=9).replace(data="mine.csv")
    assert (chosen.max_steps, chosen.min_steps, chosen.max_new_tokens) == (5, 0, 9)
    assert lora.PROFILES["t4"].replace(data="mine.csv").replace(epochs=1).min_steps == 0


@pytest.mark.parametrize(
    ("rows", "batch", "epochs", "validates"),
    [(20, 16, 3, False), (72, 16, 10, True), (100, 1, 3, True), (500, 1, 1, True)],
)
def test_few_rows_are_repeated_within_a_bound(tiny_llama, rows, batch, epochs, validates):
    settings = lora.PROFILES["t4"].replace(data=sums(rows), batch_size=batch, model=tiny_llama, device="cpu")
    model = ft.add_adapters(ft.load_base(settings), settings)
    trainer = ft.make_trainer(model, ft.prepare_data(settings), settings, "run")
    assert (trainer.args.max_steps, trainer.args.num_train_epochs) == (-1, epochs)
    assert trainer.args.load_best_model_at_end == (validates and epochs > 1)
    assert (
        not trainer.early_stopping.patience or trainer.args.eval_steps >= len(trainer.train_dataset) / batch
    )
    assert bool(trainer.early_stopping.patience) == (validates and epochs > 1)


def test_training_ends_when_validation_stops_improving_and_says_why(learner):
    rows = [chat(f"Row {n}", "".join(random.Random(n).choices("qwxyz#@", k=6))) for n in range(45)]
    run = ft.train(
        rows, recipe="full", model=learner, learning_rate=1e-2, warmup=2, batch_size=4, prompted=False
    )
    assert run.report["train"]["best_step"] < run.report["train"]["steps"] < 90
    assert "overfitting" in run.report["advice"][0]


def test_the_answer_limit_follows_the_references(tiny_llama):
    rows = [chat(f"Count to {n}", "one two three " * 10) for n in range(4)]
    run = ft.train(rows, recipe="full", model=tiny_llama, max_steps=1, held_out=1, prompted=False)
    tokens = len(run.tokenizer.encode(rows[0]["messages"][1]["content"]))
    assert 64 < tokens < run.settings.max_new_tokens < 3 * tokens and "stop_rate" not in run.report["notes"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "learning_rate: 1\nlearning-rate: 2", "learning_rate is given twice"),
        ("a.yaml", "trainer_args: {seed: 1, seed: 2}", "seed is given twice"),
        ("a.json", '{"epochs": 1, "epochs": 2}', "epochs is given twice"),
        ("a.yaml", "a: " + "[" * 10_000 + "]" * 10_000, "Cannot read the config"),
        ("a.json", "[" * 10_000 + "]" * 10_000, "config|must hold"),
        ("a.toml", "a = " + "[" * 10_000 + "]" * 10_000, "Cannot read the config"),
    ],
    ids=lambda value: value[:12],
)
def test_a_doubtful_config_is_refused(tmp_path, name, text, message):
    (tmp_path / name).write_text(text, encoding="utf-8")
    with pytest.raises(ft.InputError, match=message):
        with_config({"config": name})


def test_a_plan_takes_a_config_and_the_argument_wins(tmp_path, tiny_llama):
    (tmp_path / "a.toml").write_text('profile = "full"\nmax_length = 77\nout = "run"', encoding="utf-8")
    by_hand = ft.plan("lora", profile="quick", model=tiny_llama, max_length=77)
    assert ft.plan("lora", profile="quick", model=tiny_llama, config="a.toml").total_gb == by_hand.total_gb


def test_answers_that_the_tokenizer_would_lose_are_refused():
    rows = [{"source": f"Crate {n}", "target": f"{{crate: {n}}}"} for n in range(9)]
    with pytest.raises(ft.InputError, match="In 9 of the 9 examples.*Choose a model"):
        ft.prepare_data(ft.Settings(model="google/flan-t5-small", data=rows))


@pytest.mark.parametrize(
    ("width", "given", "rate"), [(64, {}, 1e-3), (704, {}, 2e-4), (704, {"learning_rate": 1e-3}, 1e-3)]
)
def test_the_quick_learning_rate_reaches_only_very_small_models(width, given, rate):
    model = save_tiny_model("model", "llama", hidden_size=width, num_hidden_layers=1)
    rows = [{"prompt": f"Crate {number}?", "completion": f"Krat {number}"} for number in range(6)]
    short = {"max_steps": 1, "max_new_tokens": 1, "prompted": False, "out": "run"}
    assert ft.train(rows[:4], rows[4:], model=model, **short, **given).settings.learning_rate == rate
    assert ft.train(rows[:4], rows[4:], model=model, **short).settings.learning_rate == rate
