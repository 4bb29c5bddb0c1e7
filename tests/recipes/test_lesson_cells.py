"""`train` runs the cells that lessons 2 and 3 export: an edit to one of them changes the run."""

import sys

import pytest
import torch
from bitsandbytes.nn import Linear4bit
from saved_notebooks import LESSONS, code_cells
from tiny import sums
from transformers import TrainerCallback

import ft_notebooks as ft
from ft_notebooks.recipes import full

SHORT = {"max_steps": 3, "batch_size": 3, "max_new_tokens": 2, "prompted": False, "device": "cpu"}


@pytest.fixture
def edit(monkeypatch):
    """Gives a function the code that it would have if its lesson's cell were edited and exported."""

    def edited(lesson, function, old, new):
        [cell] = [each for each in code_cells(LESSONS[lesson]) if f"def {function.__name__}(" in each]
        assert cell.startswith("#| export") and old in cell
        names = dict(vars(sys.modules[function.__module__]))
        exec(cell.replace(old, new), names)
        monkeypatch.setattr(function, "__code__", names[function.__name__].__code__)

    return edited


class Watch(TrainerCallback):
    def on_train_begin(self, *_, model, optimizer, **__):
        self.dtype, self.optimizer = model.dtype, optimizer.optimizer


def test_lesson_2_decides_the_dtype_and_the_optimizer(edit, tiny_llama):
    edit(2, full.load_base, "torch.float32", "torch.bfloat16")
    edit(2, full.make_trainer, "torch.optim.AdamW", "torch.optim.Adam")
    ft.train(sums(8), recipe="full", model=tiny_llama, callbacks=[seen := Watch()], **SHORT)
    assert seen.dtype == torch.bfloat16 and type(seen.optimizer) is torch.optim.Adam


@pytest.mark.parametrize(
    ("changes", "kind"),
    [
        ({"trainer_args": {"adam_beta2": 0.9, "adam_epsilon": 1e-3}}, torch.optim.AdamW),
        ({"optimizer": "sgd"}, torch.optim.SGD),
        ({"trainer_args": {"optim": "sgd"}}, torch.optim.SGD),
    ],
    ids=str,
)
def test_lesson_2s_optimizer_is_the_one_that_the_settings_ask_for(tiny_llama, changes, kind):
    settings = ft.Settings(model=tiny_llama, data=sums(8), weight_decay=0.1, **SHORT, **changes)
    data, losses, groups = ft.prepare_data(settings), [], []
    for folder, make_trainer in [("lesson", full.make_trainer), ("usual", ft.make_trainer)]:
        trainer = make_trainer(full.load_base(settings), data, settings, folder)
        losses.append(ft.fit(trainer).losses)
        groups.append(trainer.optimizer.state_dict()["param_groups"])
        assert type(trainer.optimizer.optimizer) is kind
    assert losses[0] == losses[1] and groups[0] == groups[1]


@pytest.mark.parametrize("recipe", ["lora", "translation"])
def test_lesson_3_decides_the_quantisation_and_the_adapters(edit, tiny_llama, recipe):
    edit(3, ft.nf4_config, '"nf4"', '"fp4"')
    edit(3, ft.load_base, "if settings.load_in_4bit else", "if True else")
    edit(3, ft.add_adapters, "r=settings.lora_rank", "r=3")
    rows = [{"text": f"Crate {n}.", "translation": f"Krat {n}."} for n in range(8)]
    rows = [row | {"source_language": "en", "target_language": "nl"} for row in rows]
    model = ft.train(rows, recipe=recipe, model=tiny_llama, load_in_4bit=False, **SHORT).model
    kinds = {each.weight.quant_type for each in model.modules() if isinstance(each, Linear4bit)}
    assert kinds == {"fp4"} and model.peft_config["default"].r == 3
