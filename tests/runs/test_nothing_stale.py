"""A run knows by content what it was made from, and an old result never passes for a new one."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from tiny import sums
from tiny_runs import StopAt, contents

import ft_notebooks as ft
from ft_notebooks import pipeline

SHORT = {"max_steps": 2, "max_new_tokens": 2, "lora_rank": 2, "prompted": False, "validation": 0}


def test_a_start_is_known_by_its_weights(tiny_llama):
    for name, rate in [("start", 1e-3), ("other", 1e-2)]:
        ft.train(sums(8), out=name, model=tiny_llama, learning_rate=rate, **SHORT)
    first = ft.train(sums(20), start_from="start", **SHORT)
    Path("start").rename("moved")
    assert ft.train(sums(20), start_from="moved", **SHORT).folder == first.folder
    shutil.copytree("other", "start")
    assert ft.train(sums(20), start_from="start", **SHORT).after != first.after
    with pytest.raises(ft.InputError, match="different weights in start_from"):
        ft.train(sums(20), start_from="start", out=first.folder, **SHORT)


def test_edited_references_are_measured_again(tiny_llama):
    def run(*others):
        held_out = [{"prompt": "Why?", "completion": "So.", "references": ["So.", "Thus.", *others]}]
        return ft.train(sums(4), held_out, model=tiny_llama, metrics=["exact_match"], **SHORT)

    first = run()
    second = run(first.evaluation().samples[0]["output"])
    assert second.folder == first.folder and (first.after["exact_match"], second.after["exact_match"]) == (
        0,
        1,
    )
    assert len(second.evaluation("before").samples[0]["references"]) == 3


def test_an_edited_loss_is_noticed(tiny_llama):
    def train(source, **more):
        exec(
            f"def loss(model, batch):\n    return {source}",
            names := {"__name__": "mine", "SCALE": more.pop("scale", 2)},
        )
        recipe = ft.Recipe(name="mine", profiles={"quick": ft.LoraSettings(**SHORT)}, loss=names["loss"])
        return recipe.train(sums(8), model=tiny_llama, out="run", **more)

    with pytest.raises(KeyboardInterrupt):
        train("SCALE * model(**batch).loss", callbacks=[StopAt(1)])
    for source, scale in [("SCALE + model(**batch).loss", 2), ("SCALE * model(**batch).loss", 3)]:
        with pytest.raises(ft.InputError, match="different code"):
            train(source, scale=scale)
    assert train("SCALE*model(**batch).loss  # the same").report["train"]["steps"] == 2


def test_a_finished_result_stands_until_the_new_one_is_whole(tiny_llama, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    first = ft.train(sums(8), model=tiny_llama, **SHORT)
    files = contents(first.folder)
    monkeypatch.setattr(pipeline, "write_result", stop)
    with pytest.raises(KeyboardInterrupt):
        ft.train(sums(8), model=tiny_llama, metrics=["rouge_l"], **SHORT)
    assert contents(first.folder) == files
    if os.name == "posix":
        assert len({path.stat().st_mode for path in files}) == 1


def test_a_lessons_cells_out_of_order_save_nothing_wrong(tiny_llama):
    settings = ft.LoraSettings(model=tiny_llama, data=sums(8), **SHORT)
    data = ft.prepare_data(settings)

    def begun(settings):
        model, folder = (
            ft.add_adapters(ft.load_base(settings), settings),
            ft.open_run_folder("lora", settings, data),
        )
        return model, folder, ft.make_trainer(model, data, settings, folder)

    trained, finished, trainer = begun(settings)
    history, scores = ft.fit(trainer), ft.measure_answers(trained, data, settings)
    model, folder, trainer = begun(longer := settings.replace(max_steps=3, callbacks=[StopAt(1)]))
    with pytest.raises(KeyboardInterrupt):
        ft.fit(trainer)
    mixed = [(folder, model, history), (folder, trained, history), (finished, model, history)]
    for place, weights, log in [*mixed, (folder, model, replace(history, folder=folder.resolve()))]:
        with pytest.raises(ft.InputError, match="not those of a finished run"):
            ft.save_run(place, weights, data, log, scores, scores)

    for changed in (longer.replace(data=sums(9)), longer.replace(seed=1), longer.replace(system="Be brief.")):
        with pytest.raises(ft.InputError, match="prepared with another value"):
            ft.open_run_folder("lora", changed, data)
    bolder = settings.replace(learning_rate=0.1)
    with pytest.raises(ft.InputError, match="already been trained"):
        ft.fit(ft.make_trainer(trained, data, bolder, ft.open_run_folder("lora", bolder, data)))
