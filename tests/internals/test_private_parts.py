"""Each unpublished name of a library that we rely on. When a release changes one, the test of that name fails."""

import ast
import inspect
import re
from pathlib import Path

import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from datasets import Dataset
from sacrebleu.metrics import BLEU, CHRF
from transformers import (
    AutoModelForCausalLM,
    GenerationConfig,
    LlamaForCausalLM,
    T5Config,
    T5ForConditionalGeneration,
    Trainer,
    TrainingArguments,
)
from trl import DPOTrainer, SFTTrainer

import ft_notebooks
from ft_notebooks import _internals
from ft_notebooks._internals import models
from ft_notebooks._internals.trainers import OpenTrainer

PACKAGE = Path(ft_notebooks.__file__).parent


@pytest.fixture
def model(tiny_llama):
    return AutoModelForCausalLM.from_pretrained(tiny_llama)


def test_torch_linear_pointwise():
    if not torch.backends.mkldnn.is_available():
        pytest.skip("This PyTorch was built without oneDNN.")
    x, weight = torch.randn(5, 8), torch.randn(3, 8)
    assert models.has_onednn_product()
    torch.testing.assert_close(models.onednn_product(x, weight), x @ weight.T)


def test_torch_softmax_backward_data():
    scores, outer = torch.randn(3, 4, requires_grad=True), torch.randn(3, 4)
    scores.softmax(-1).backward(outer)
    torch.testing.assert_close(models.softmax_slopes(outer, scores.detach().softmax(-1)), scores.grad)


def test_torch_forward_pre_hooks_and_forward_hooks():
    layer = torch.nn.Linear(1, 1)
    assert models.forward_hooks(layer) == []
    layer.register_forward_pre_hook(min)
    layer.register_forward_hook(max)
    assert models.forward_hooks(layer) == [min, max]


def test_torch_version():
    tensor = torch.zeros(2)
    before = models.version_of(tensor)
    assert models.version_of(tensor.add_(1)) == before + 1
    with torch.inference_mode():
        assert models.version_of(torch.zeros(2)) == 0


def test_torch_compiled_call_impl():
    layer = torch.nn.Linear(1, 1)
    assert models.is_compiled(torch.compile(layer, backend="eager")) and not models.is_compiled(layer)
    layer.compile(backend="eager")
    assert models.is_compiled(layer)


def test_torch_parameters(model):
    models.empty(model)
    assert list(model.parameters()) == []


def test_transformers_attn_implementation(model):
    assert models.attention_of(model.config) == "sdpa"
    with models.attending_with(model.config, "eager"):  # only this one can give its weights
        assert len(model(torch.tensor([[3, 4]]), output_attentions=True).attentions) == 2
    assert models.attention_of(model.config) == "sdpa"


def test_transformers_no_split_modules(model):
    assert set(models.unsplit_classes(model)) == {"LlamaDecoderLayer"}


def test_transformers_keep_in_fp32_modules():
    with torch.device("meta"):
        t5 = T5ForConditionalGeneration(T5Config(num_layers=1))
    assert set(models.kept_in_fp32(t5)) == {"wo"}


def test_transformers_from_model_config():
    config = GenerationConfig.from_model_config(LlamaForCausalLM.config_class())
    assert config.to_dict()[models.MADE_FROM_CONFIG] is True
    models.mark_as_chosen(config)
    assert config.to_dict()[models.MADE_FROM_CONFIG] is False


def test_transformers_n_gpu():
    arguments = TrainingArguments("out", use_cpu=True)
    arguments._n_gpu = 4
    assert arguments.n_gpu == 4
    models.forbid_data_parallel(arguments)
    assert arguments.n_gpu == 1


def test_accelerate_old_forward():
    class Doubling(torch.nn.Identity):
        def forward(self, x):
            return 2 * x

    layer = add_hook_to_module(torch.nn.Identity(), ModelHook())
    layer.__class__ = Doubling
    assert layer(1) == 1
    models.follow_new_class(layer)
    assert layer(1) == 2


TRAINER_METHODS = {
    "_save_checkpoint": ["model", "trial"],
    "_save": ["output_dir", "state_dict"],
    "_save_rng_state": ["output_dir"],
    "_get_output_dir": ["trial"],
    "_load_from_checkpoint": ["resume_from_checkpoint", "model"],
    "_load_best_model": [],
    "_load_callback_state": [],
    "_get_train_sampler": ["train_dataset"],
    "_prepare_inputs": ["inputs"],
}


@pytest.mark.parametrize("name", TRAINER_METHODS)
def test_trainer(name):
    for trainer in (Trainer, SFTTrainer):
        assert list(inspect.signature(getattr(trainer, name)).parameters)[1:] == TRAINER_METHODS[name]
    assert re.search(rf"self\.{name}\b", inspect.getsource(Trainer)), (
        "it is still there, but no longer called"
    )


@pytest.mark.parametrize("scorer", [BLEU(), CHRF()], ids=["BLEU", "chrF"])
def test_sacrebleu_extract_corpus_statistics_and_compute_score_from_stats(scorer):
    outputs, references = ["the cat sat on a mat", "it rains"], [["the cat sat on the mat", "it pours"]]
    totals = [sum(each) for each in zip(*_internals.row_statistics(scorer, outputs, references), strict=True)]
    assert 0 < _internals.score_from(scorer, totals) == scorer.corpus_score(outputs, references).score


def test_trl_prepare_dataset():
    assert list(inspect.signature(DPOTrainer._prepare_dataset).parameters)[1] == "dataset"
    assert "self._prepare_dataset(" in inspect.getsource(DPOTrainer.__init__)


def test_datasets_fingerprint():
    one, same, other = (_internals.fingerprint_of(Dataset.from_dict({"a": [value]})) for value in (1, 1, 2))
    assert one == same != other


def private_names(tree):
    """The names with one leading underscore that code reads as attributes, or imports from other packages."""
    for node in ast.walk(tree):
        names = []
        if isinstance(node, ast.Attribute):
            names = [node.attr]
        elif isinstance(node, ast.Call) and re.fullmatch("(get|set|has)attr", ast.unparse(node.func)):
            names = [str(getattr(node.args[1], "value", ""))]
        elif isinstance(node, ast.ImportFrom) and not node.level and "ft_notebooks" not in node.module:
            names = [*node.module.split("."), *(each.name for each in node.names)]
        elif isinstance(node, ast.FunctionDef) and hasattr(Trainer, node.name):
            names = [node.name]
        yield from (name for name in names if re.match("_[^_]", name))


def own_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and not hasattr(Trainer, node.name):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr if ast.unparse(node.value) == "self" else ""


def test_they_are_used_in_one_area_and_each_has_its_test():
    trees = {path: ast.parse(path.read_text(encoding="utf-8")) for path in PACKAGE.rglob("*.py")}
    ours = {name for tree in trees.values() for name in own_names(tree)}
    ours |= {"_replace", "_asdict", "_fields", "_exit"}  # Python documents these
    used = {(path, name) for path, tree in trees.items() for name in private_names(tree) if name not in ours}
    assert [(path.name, name) for path, name in used if path.parent.name != "_internals"] == []
    tested = " ".join([*(name for name in globals() if name.startswith("test_")), *TRAINER_METHODS])
    assert len(used) > 15 and [name for _, name in used if name not in tested] == []
    assert {name for name in vars(OpenTrainer) if re.match("_[^_]", name)} <= TRAINER_METHODS.keys()
