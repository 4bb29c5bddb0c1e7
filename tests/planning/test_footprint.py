"""The estimate of a step's tensors, against the tensors that the real trainers make."""

import weakref

import pytest
import torch
from tiny import save_tiny_model
from tiny_pairs import save_tiny_pair_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ft_notebooks.planning import plan
from ft_notebooks.planning._footprint import footprint
from ft_notebooks.planning.preflight import plan_training
from ft_notebooks.recipes import find_recipe

DENSE = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 3}
MODELS = {
    "llama": DENSE,
    "qwen3": DENSE | {"head_dim": 32},
    "mixtral": DENSE | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "zamba2": DENSE
    | {
        "layers_block_type": ["hybrid", "mamba", "hybrid"],
        "num_key_value_heads": 4,
        "mamba_d_state": 16,
        "chunk_size": 64,
        "adapter_rank": 4,
    },
}
LENGTH, TARGET = 256, 64


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")

    def folder(kind):
        if not (path := root / kind).exists() and "t5" in kind:
            save_tiny_pair_model(path, kind)
        elif not path.exists():
            save_tiny_model(path, kind, **MODELS[kind])
        return str(path)

    return folder


def storages(values):
    for each in tree_leaves(values):
        if isinstance(each, torch.Tensor):
            yield each.untyped_storage()


class TensorMemory(TorchDispatchMode):
    """The peak of the bytes in tensors that were made inside."""

    def __init__(self):
        super().__init__()
        self.live, self.now, self.peak = set(), 0, 0

    def _free(self, address, size):
        self.live.discard(address)
        self.now -= size

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        given = {storage.data_ptr() for storage in storages(args)}
        result = operation(*args, **(kwargs or {}))
        for storage in storages(result):
            if (address := storage.data_ptr()) not in self.live and address not in given:
                self.live.add(address)
                self.now += storage.nbytes()
                weakref.finalize(storage, self._free, address, storage.nbytes())
        self.peak = max(self.peak, self.now)
        return result


CASES = [
    ("full", "llama", {}),
    ("full", "llama", {"activation_checkpointing": True}),
    ("full", "llama", {"precision": "bf16"}),
    ("full", "qwen3", {}),
    ("full", "zamba2", {"activation_checkpointing": True}),
    ("translation", "llama", {}),
    ("translation", "llama", {"lora_dropout": 0.1, "load_in_4bit": False}),
    ("seq2seq", "t5", {}),
    ("seq2seq", "t5", {"dropout_rate": 0.1}),
    ("seq2seq", "t5gemma", {"attention": "eager", "activation_checkpointing": True}),
    ("router", "llama", {}),
    ("router", "mixtral", {}),
]


@pytest.mark.parametrize(("name", "kind", "changes"), CASES, ids=str)
@pytest.mark.slow
def test_a_step_takes_what_was_planned(folder_of, name, kind, changes):
    recipe = find_recipe(name)
    changes = {"activation_checkpointing": False, **changes, "model": folder_of(kind), "device": "cpu"}
    changes |= {
        "batch_size": 4,
        "micro_batch_tokens": 2 * LENGTH,
        "max_length": LENGTH,
        "max_target_length": TARGET,
    }
    rows = [{"prompt": f"de {number}", "completion": "het"} for number in range(2)]
    settings = recipe.profiles["quick"].replace(**changes, data=rows[:1], eval_data=rows[1:], translate=False)
    data, model = recipe.prepare(settings), recipe.load_base(settings)
    model = recipe.adapt(model, settings) if recipe.adapt else model
    trainer = recipe.make_trainer(model, data, settings, "out")
    if settings.activation_checkpointing:
        (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()
    trainer.current_gradient_accumulation_steps, trainer.state.max_steps = 1, 1  # as `train` would
    model = trainer.accelerator.prepare_model(model).train()
    ids = torch.randint(3, 600, (4, LENGTH), generator=torch.Generator().manual_seed(0))
    labels, mask = ids[:, :TARGET].clone() if data.encoder_decoder else ids.clone(), torch.ones_like(ids)
    mask[1:, -1], labels[1:, -1] = 0, -100  # real examples differ in length

    with TensorMemory() as memory:
        trainer.training_step(model, {"input_ids": ids, "attention_mask": mask, "labels": labels})

    assert kind != "llama" or name == "router" or "packing" in trainer.paths[0]
    parts = plan(name, **changes).parts_gb
    planned = 1e9 * (parts["gradients"] + parts["activations"] + parts["logits"])
    assert planned == pytest.approx(memory.peak, rel=0.2)
    # The skeleton is the model that the recipe really makes.
    real = footprint(plan_training(model, data, settings)[1])
    for part in ("weights", "gradients", "optimizer"):
        assert real[part] == pytest.approx(1e9 * parts[part])
