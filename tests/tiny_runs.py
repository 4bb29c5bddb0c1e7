"""A tiny run of every recipe, and real child processes that need not import torch again."""

import gc
import importlib
import multiprocessing
import os
from pathlib import Path

import torch
from safetensors.torch import load_file
from tiny import chat, save_tiny_model, tiny_tokenizer
from transformers import AutoConfig, AutoModelForSeq2SeqLM, TrainerCallback, set_seed

from ft_notebooks.recipes import RECIPES

MODULES = {
    name: importlib.import_module(f"ft_notebooks.recipes.{name.replace('-', '_')}") for name in RECIPES
}

# Ten rows of uneven length make epochs of 3 + 3 + 3 + 1 examples, cut into differing numbers of pieces.
ANSWERS = [
    (f"What is {number} plus {number}?", f"It is {2 * number}." + " Ja" * (number * 7 % 23))
    for number in range(13)
]
CHATS = [chat(*pair) for pair in ANSWERS]
PAIRS = [{"text": question, "translation": answer} for question, answer in ANSWERS]
PREFERRED = [
    {"prompt": one, "chosen": two, "rejected": "Nee" + " nee" * (len(two) % 7)} for one, two in ANSWERS
]
SHORT = {
    **{"max_steps": 6, "batch_size": 3, "micro_batch_tokens": 100, "save_steps": 2, "warmup": 0},
    **{"learning_rate": 1e-2, "max_new_tokens": 1, "device": "cpu", "activation_checkpointing": False},
}
LANGUAGES = {"source_language": "en", "target_language": "nl"}
LONG = {
    **{
        "backend": "transformers",
        "cache_data": False,
        "grid_lengths": 0,
        "max_length": 512,
        "rope_theta": 5e4,
    },
    **{"trained_modules": ["embed_tokens", "norm"], "activation_checkpointing": True},
}
# case: recipe, base model, rows, settings
CASES = {
    "lora": ("lora", "llama", CHATS, {}),
    "full": ("full", "llama", CHATS, {}),
    "full-experts": ("full", "mixtral", CHATS, {}),
    "translation": ("translation", "llama", PAIRS, LANGUAGES),
    "seq2seq": ("seq2seq", "t5", [{"source": one, "target": two} for one, two in ANSWERS], {}),
    "router": ("router", "llama", CHATS, {"target_skip": 0.3}),
    "router-experts": ("router", "mixtral", CHATS, {"balance": 0.1}),
    "long-context": ("long-context", "llama", CHATS, LONG),
    "preference": ("preference", "llama", PREFERRED, {}),
}


class StopAt(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == self.step:
            raise KeyboardInterrupt


def save_bases(folder, *, dropout):
    """The base models of all the cases, in `folder`."""
    small = {"hidden_size": 32, "intermediate_size": 32, "attention_dropout": dropout}
    save_tiny_model(folder / "llama", "llama", max_position_embeddings=400, tie_word_embeddings=True, **small)
    save_tiny_model(
        folder / "mixtral",
        "mixtral",
        num_local_experts=4,
        num_experts_per_tok=2,
        router_aux_loss_coef=0.0,
        **small,
    )
    sizes = {"vocab_size": 600, "d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    ids = {"pad_token_id": 0, "eos_token_id": 2, "decoder_start_token_id": 0}
    set_seed(0)
    t5 = AutoModelForSeq2SeqLM.from_config(AutoConfig.for_model("t5", dropout_rate=dropout, **sizes, **ids))
    t5.save_pretrained(folder / "t5")
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = None
    tokenizer.save_pretrained(folder / "t5")
    return folder


def options(case, bases, **changes):
    recipe, base, rows, own = CASES[case]
    keep_dropout = {"dropout_rate": None} if recipe == "seq2seq" else {}
    given = {"model": str(bases / base), "data": rows[:10], "eval_data": rows[10:]}
    return SHORT | given | keep_dropout | own | changes


def train(case, bases, out, **changes):
    return MODULES[CASES[case][0]].train(out=out, **options(case, bases, **changes))


def weights_of(folder):
    files = sorted(Path(folder, "model").glob("*.safetensors"))
    assert files
    return {(path.name, name): values for path in files for name, values in load_file(path).items()}


def assert_same_run(run, unbroken):
    assert run.report["train"]["losses"] == unbroken.report["train"]["losses"]
    torch.testing.assert_close(weights_of(run.folder), weights_of(unbroken.folder), rtol=0, atol=0)


def contents(folder):
    return {
        path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"
    }


def _start(function, arguments, environment):
    os.environ.update(environment)
    torch.set_num_threads(1)
    gc.freeze()  # or each collection would walk, and so copy, all that was imported
    function(*arguments)


def in_children(function, *arguments, environments=({},)):
    """Call `function` in a new process for each of the `environments`, and return their exit statuses."""
    forks = "forkserver" in multiprocessing.get_all_start_methods()
    context = multiprocessing.get_context("forkserver" if forks else "spawn")
    if forks:
        recipes = [module.__name__ for module in MODULES.values()]
        models = [f"transformers.models.{name}.modeling_{name}" for name in ("mixtral", "t5")]
        context.set_forkserver_preload(["pytest", "torch._dynamo", *recipes, *models])
    children = [context.Process(target=_start, args=(function, arguments, each)) for each in environments]
    try:
        for child in children:
            child.start()
        for child in children:
            child.join(300)
            assert child.exitcode is not None, "a child process hangs"
        return [child.exitcode for child in children]
    finally:
        for child in children:
            if child.is_alive():
                child.kill()
