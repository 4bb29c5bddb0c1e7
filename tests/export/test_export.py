"""Exports of tiny random models: what they keep, what they refuse, and that the comparison can fail."""

import gc
import json
import re
import shutil
import weakref
from functools import cache
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from tiny import OWN_CODE, save_tiny_model, sums, tiny_tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, PreTrainedModel, set_seed

from ft_notebooks.errors import InputError
from ft_notebooks.export import _loading, _weights, export_run
from ft_notebooks.export._weights import Predictions, Probe, _make_probes, _predict, merge
from ft_notebooks.recipes import full, long_context, router, seq2seq, translation
from ft_notebooks.runs import load_run

PAIRS = [{"text": f"Це число {n}", "translation": f"C'est le nombre {n}"} for n in range(10)]
SHORT = {"max_steps": 2, "batch_size": 4, "warmup": 0, "max_new_tokens": 2}
LORA = {**SHORT, "source_language": "uk", "target_language": "fr", "lora_rank": 4, "lora_alpha": 8}
SHARP = {"initializer_range": 0.15}  # as in a real model, a few tokens get most of the probability
IDS = {"vocab_size": 600, "pad_token_id": 0, "eos_token_id": 2}
GEMMA = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "head_dim": 16,
    "bos_token_id": 1,
}
GEMMA |= {**IDS, **SHARP, "num_attention_heads": 1, "num_key_value_heads": 1}
FLAN = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
FLAN |= {**IDS, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
ZAMBA = {"num_hidden_layers": 2, "layers_block_type": ["hybrid"] * 2, "num_key_value_heads": 4}
ZAMBA |= {"mamba_d_state": 8, "n_mamba_heads": 2, "chunk_size": 16, **SHARP}


def save_pair_model(folder, model_type, **config):
    set_seed(0)
    model = AutoModelForSeq2SeqLM.from_config(AutoConfig.for_model(model_type, **config))
    tokenizer = tiny_tokenizer()
    if (
        model_type == "t5"
    ):  # like Flan-T5: no template, and a head of its own under a config that claims a tie
        tokenizer.chat_template = None
        model.lm_head.weight = torch.nn.Parameter(torch.randn(600, 32) * 0.3)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def train(name, base, out):
    pairs, chats = (PAIRS[:8], PAIRS[8:]), (sums(8), sums(10)[8:])
    if name in ("qlora", "weak", "lora", "zamba2", "gpt2"):
        model_type = name if name in ("zamba2", "gpt2") else "qwen2" if name == "qlora" else "llama"
        # The base does not know the stop token of its own template, as is common.
        config = ZAMBA if name == "zamba2" else {**SHARP, "tie_word_embeddings": True, "eos_token_id": 0}
        extra = {"lora_targets": ["gate_up_proj", "down_proj", "linear"]} if name == "zamba2" else {}
        return translation.train(
            *pairs,
            model=save_tiny_model(base, model_type, **config),
            out=out,
            load_in_4bit=name in ("qlora", "weak"),
            learning_rate={"weak": 3e-6, "qlora": 1e-3}.get(name, 1e-2),
            **LORA | extra,
        )
    if name in ("t5gemma", "t5"):
        config = FLAN if name == "t5" else {"encoder": GEMMA, "decoder": GEMMA, "vocab_size": 600}
        model = save_pair_model(base, name, **config)
        options = {"instruction": 'Say "it":', "validation": 0, "learning_rate": 1e-2, "attention": "eager"}
        return seq2seq.train(*chats, model=model, out=out, **options, **SHORT)
    if name in ("long", "long, untied"):
        tied = name == "long"
        model = save_tiny_model(base, "llama", max_position_embeddings=32, tie_word_embeddings=tied, **SHARP)
        options = {
            "max_length": 64,
            "rope_theta": 50_000,
            "grids": [],
            "trained_modules": ["embed_tokens", "norm"],
        }
        return long_context.train(*chats, model=model, out=out, load_in_4bit=not tied, **options, **SHORT)
    if name == "experts":
        model = save_tiny_model(base, "mixtral", num_local_experts=4, **SHARP)
        return router.train(*chats, model=model, out=out, learning_rate=1e-2, **SHORT)
    if name == "whole zamba2":
        return full.train(*chats, model=save_tiny_model(base, "zamba2", **ZAMBA), out=out, **SHORT)
    model = save_tiny_model(base, "llama", **SHARP)
    if name == "depth":
        skipping = {"skip_penalty": 1, "max_steps": 16, "learning_rate": 0.03}  # or it would equal its base
        return router.train(*chats, model=model, out=out, **SHORT | skipping)
    texts = [{"text": f"Dit is zin nummer {n} van de tekst."} for n in range(10)]
    return full.train(texts[:8], texts[8:], model=model, out=out, **SHORT)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The folder of a run by its name, trained when it is first asked for."""

    @cache
    def folder(name):
        return train(name, tmp_path_factory.mktemp("base"), tmp_path_factory.mktemp(name)).folder

    return folder


@pytest.fixture(autouse=True)
def _quick_collections():
    """An export collects garbage three times, and each would walk every object of every imported library."""
    gc.freeze()
    yield
    gc.unfreeze()


def logits(model):
    ids = torch.arange(3, 60).unsqueeze(0)
    with torch.no_grad():
        return model(input_ids=ids, **{"labels": ids} if model.config.is_encoder_decoder else {}).logits


def run_its_code(export):
    """The variables of the program that an export tells its user to run."""
    names = {}
    with patch("bitsandbytes.nn.modules.has_avx512bf16", return_value=True):  # where NF4 would be rounded
        exec(export.code.replace("max_new_tokens=256", "max_new_tokens=6"), names)
    return names


def refused(run, **options):
    """The message of an export that fails, having checked that it leaves nothing."""
    before = set(Path().rglob("*"))
    with pytest.raises(InputError) as caught:
        export_run(run, "deep/down/out", **options)
    assert set(Path().rglob("*")) == before
    return str(caught.value)


def share_lost(message):
    moved, trained = re.search(r"it moves (?:under )?([\d.]+)%.*training moved ([\d.]+)%", message).groups()
    return float(moved) / float(trained)


@pytest.mark.parametrize(
    ("name", "format", "library"),
    [
        ("full", "merged", "transformers"),
        ("qlora", "merged", "transformers"),
        ("qlora", "adapter", "peft"),
        ("weak", "merged", "transformers"),
        ("gpt2", "merged", "transformers"),
        ("zamba2", "adapter", "peft"),
        ("whole zamba2", "merged", "transformers"),
        ("t5", "merged", "transformers"),
        ("t5", "adapter", "peft"),
        ("t5gemma", "merged", "transformers"),
        ("experts", "merged", "transformers"),
        ("depth", "adapter", "ft-notebooks"),
        ("long", "merged", "transformers"),
        ("long", "adapter", "peft"),
        ("long, untied", "merged", "transformers"),
    ],
)
@pytest.mark.slow
def test_the_code_of_an_export_gives_the_trained_model(runs, capsys, name, format, library):
    run = load_run(runs(name))
    wanted, answer = logits(run.model), run.generate("Your text", max_new_tokens=6)
    export = export_run(run, "out", format=format)

    assert (export.format, export.verified_with, export.same_tokens) == (format, library, 1)
    assert export.difference < 1e-5 < export.training_change
    assert torch.equal(logits(run.model), wanted)  # the caller's model was not the one used up
    capsys.readouterr()
    assert torch.allclose(logits(run_its_code(export)["model"]), wanted, atol=1e-4)
    assert capsys.readouterr().out == answer.replace("<|im_start|>", "").strip() + "\n"
    assert ("ft_notebooks" in export.code) == (name == "depth")
    assert name != "depth" or "from ft_notebooks.recipes.router import load_routers\n" in export.code
    assert [path.name for path in Path().iterdir()] == ["out"]
    assert json.loads(Path("out/export.json").read_text("utf-8"))["difference"] == export.difference


def test_checking_an_export_takes_no_kernel_from_the_hub(runs):
    run = load_run(runs("full"))
    with patch.object(
        AutoModelForCausalLM, "from_pretrained", wraps=AutoModelForCausalLM.from_pretrained
    ) as load:
        export_run(run, "out")
    assert {call.kwargs.get("use_kernels") for call in load.call_args_list} == {False}


def test_a_merged_model_stands_alone(runs):
    export_run(runs("qlora"), "out")
    config = json.loads(Path("out/config.json").read_text("utf-8"))
    assert "quantization_config" not in config and config["tie_word_embeddings"]
    assert not Path("out/adapter_config.json").exists()
    assert not any("lora" in name or "base_layer" in name for name in load_file("out/model.safetensors"))
    assert AutoModelForCausalLM.from_pretrained("out").generation_config.eos_token_id == [2, 0]
    for file in Path("out").glob("*"):  # neither this machine's folders nor the user's rows
        assert str(runs("qlora").parent).encode() not in file.read_bytes(), file
        assert "Це число".encode() not in file.read_bytes(), file


# Each known way of losing a fine-tune, with its protection taken away.


def merge_as_peft_does(trained, dtype):
    return trained.merge_and_unload()


@pytest.mark.filterwarnings("ignore:Merge lora module to 4-bit")
@pytest.mark.parametrize("name", ["qlora", "weak"])
def test_a_merge_that_rounds_back_to_4_bits_is_caught(runs, monkeypatch, name):
    monkeypatch.setattr(_weights, "merge", merge_as_peft_does)
    assert share_lost(refused(runs(name))) > 0.5


def test_a_merge_into_weights_that_were_never_quantised_is_caught(runs, monkeypatch):
    unquantised = load_run(runs("qlora"), load_in_4bit=False).model
    monkeypatch.setattr(_weights, "merge", lambda *_: unquantised.merge_and_unload())
    assert share_lost(refused(runs("qlora"))) > 0.5


@pytest.mark.filterwarnings("ignore:Input and output embeddings are no longer tied")
def test_t5gemma_losing_its_head_is_caught(runs, monkeypatch):
    monkeypatch.setattr(_weights, "merge", merge_as_peft_does)
    message = refused(runs("t5gemma"))
    assert share_lost(message) > 0.5 and "lm_head" in message


def test_zamba2_is_not_merged_and_would_be_caught_if_it_were(runs, monkeypatch):
    assert re.search("share one weight.*format='adapter'", refused(runs("zamba2")))
    monkeypatch.setattr(_weights, "merge", merge_as_peft_does)
    assert share_lost(refused(runs("zamba2"))) > 0.2


def test_an_adapter_that_loses_its_rope_is_caught(runs, monkeypatch, capsys):
    export = export_run(runs("long"), "out", format="adapter")
    assert "A plain PEFT load loses them" in capsys.readouterr().out
    assert "'rope_theta': 50000" in export.code and "'rope_theta': 50000" in Path("out/README.md").read_text(
        "utf-8"
    )

    monkeypatch.setattr(_loading, "_changed_positions", lambda *_: {})
    message = refused(runs("long"), format="adapter")
    assert share_lost(message) > 0.2 and "Its rope_parameters is" in message


def test_a_window_that_shrank_is_caught_although_short_rows_cannot_show_it(runs, monkeypatch):
    def forget_the_window(trained, dtype):
        trained.config.max_position_embeddings = 63
        return merge(trained, dtype)

    monkeypatch.setattr(_weights, "merge", forget_the_window)
    message = refused(runs("long"))
    assert share_lost(message) < 0.01 and "is 63, and was 64" in message


def test_embeddings_that_were_trained_without_their_tied_head_are_untied():
    base = save_tiny_model("base", "llama", tie_word_embeddings=True, **SHARP)
    for config in (
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]},
        {"target_modules": ["lm_head"]},
    ):
        model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), LoraConfig(**config))
        for weight in model.parameters():
            weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
        wanted = logits(model)
        merge(model, None).save_pretrained("out")
        assert torch.allclose(logits(AutoModelForCausalLM.from_pretrained("out")), wanted, atol=1e-4)


def test_the_tolerance_is_a_share_of_what_training_changed(runs, monkeypatch):
    # The same rounding is harmless to a strong fine-tune, and drowns a weak one.
    strong = export_run(runs("lora"), "strong", precision="bf16")
    assert {each.dtype for each in load_file("strong/model.safetensors").values()} == {torch.bfloat16}
    assert 1e-4 < strong.difference < 0.1 * strong.training_change
    assert "precision='fp32'" in refused(runs("weak"), precision="bf16")

    # An export that is simply the base model is off by less than that harmless rounding, and is still caught.
    assert export_run(runs("weak"), "weak").training_change < strong.difference

    def forget(trained, dtype):
        for name, weight in trained.named_parameters():
            if "lora_B" in name:
                weight.data.zero_()
        return merge(trained, dtype)

    monkeypatch.setattr(_weights, "merge", forget)
    assert share_lost(refused(runs("weak"), tolerance=0.9)) == pytest.approx(1, abs=0.1)


def test_the_allowance_for_rounding_does_not_excuse_a_model_with_no_favourite_tokens():
    def uniform(probability):
        return Predictions(torch.arange(32)[None], torch.full((1, 32), probability), torch.tensor([0]))

    flat = uniform(1 / 50_000)
    assert flat.rounding < flat.distance(uniform(1.01 / 50_000)) < uniform(1 / 32).rounding


def test_a_model_loaded_in_16_bits_is_compared_without_their_noise(runs):
    run = load_run(runs("qlora"), precision="bf16")
    assert export_run(run, "exact", precision="fp32").difference < 1e-5
    assert export_run(run, "adapter", format="adapter").difference < 1e-5
    export_run(run, "own", tolerance=0.9)
    assert {each.dtype for each in load_file("own/model.safetensors").values()} == {torch.bfloat16}


@pytest.mark.parametrize("fault", ["template", "nan"])
def test_other_damage_is_caught(runs, monkeypatch, fault):
    def damaged(run, library, folder, dtype):
        trained = _weights.write_weights(run, library, folder, dtype)
        if fault == "template":
            (folder / "chat_template.jinja").unlink()
        else:
            weights = load_file(folder / "model.safetensors")
            weights["model.norm.weight"] = weights["model.norm.weight"] * torch.nan
            save_file(weights, folder / "other")
            (folder / "other").replace(folder / "model.safetensors")
        return trained

    monkeypatch.setattr("ft_notebooks.export.write_weights", damaged)
    assert {"template": "chat template", "nan": "it moves 100%"}[fault] in refused(runs("lora"))


def test_the_distance_is_total_variation():
    def predictions(*rows):
        return Predictions(
            torch.tensor([[7, 8]] * len(rows)), torch.tensor(rows), torch.tensor([7] * len(rows))
        )

    wanted = predictions([0.5, 0.25], [1.0, 0.0])
    assert wanted.distance(predictions([0.25, 0.25], [0.0, 1.0])) == (0.25 + 1) / 2
    theirs = wanted.at_same_tokens([{9: 0.5, 8: 0.25, 7: 0.25}, {7: 1.0}])
    assert (wanted.distance(theirs), wanted.agreement(theirs)) == (0.25 / 2, 0.5)


def test_probes_fit_a_small_window_and_keep_both_ends_of_a_prompt():
    tokenizer, sample = tiny_tokenizer(), {"prompt": "woord " * 500, "reference": "ja " * 500}
    [probe] = _make_probes(tokenizer, AutoConfig.for_model("gpt2", n_positions=64), [sample], "")
    assert len(probe.prompt) + len(probe.answer) == 64
    text = tokenizer.decode(probe.prompt)
    assert text.startswith("<|im_start|>user") and text.endswith("<|im_start|>assistant\n")


def test_predicting_leaves_a_16_bit_model_as_it_was(tiny_llama):
    model = AutoModelForCausalLM.from_pretrained(tiny_llama, dtype=torch.bfloat16)
    before, probes = dict(model.named_parameters()), [Probe([1, 5, 9], [4, 2])]
    narrow = _predict(model, probes)
    assert all(
        weight is before[name] and weight.dtype == torch.bfloat16 for name, weight in model.named_parameters()
    )
    assert torch.equal(narrow.probabilities, _predict(model.float(), probes).probabilities)


@pytest.mark.parametrize("name", ["full", "qlora"])
def test_only_one_model_is_in_memory_at_a_time(runs, monkeypatch, name):
    folder, loaded, load = runs(name), [], PreTrainedModel.from_pretrained.__func__

    def watched(cls, *args, **kwargs):
        assert not any(each() is not None for each in loaded)
        model, info = load(cls, *args, **kwargs)
        loaded.append(weakref.ref(model.get_input_embeddings().weight))
        return model, info

    monkeypatch.setattr(PreTrainedModel, "from_pretrained", classmethod(watched))
    export_run(folder, "out")
    assert len(loaded) == {"full": 3, "qlora": 2}[name]


def test_a_whole_model_is_exported_without_its_base_only_if_it_is_exact(runs, capsys):
    Path("gone").mkdir()
    run = load_run(runs("full"), model="gone")
    assert "not the trained model" in refused(run, precision="bf16")
    export = export_run(run, "out")
    assert export.training_change is None and "training moved" not in repr(export)
    assert "has to be exact" in capsys.readouterr().out


def test_a_model_with_its_own_code_is_exported_only_with_that_code():
    base = Path(save_tiny_model("base", "llama", auto_map={"AutoModelForCausalLM": "own.OwnModel"}))
    (base / "own.py").write_text(OWN_CODE, encoding="utf-8")
    own = AutoModelForCausalLM.from_pretrained(base, trust_remote_code=True)
    own.save_pretrained("own")
    tiny_tokenizer().save_pretrained("own")
    options = {"router_pattern": "router", "trust_remote_code": True, "learning_rate": 0.1}
    run = router.train(sums(4), sums(6)[4:], model="own", out="run", **options, **SHORT)

    assert "trust_remote_code=True" in refused("run")
    export = export_run(run, "out")
    assert Path("out/own.py").exists() and "trust_remote_code=True" in export.code
    assert any("router" in name for name in load_file("out/model.safetensors"))


def test_a_moved_run_and_base_are_exported(runs):
    shutil.copytree(runs("lora"), "moved run")
    base = str(shutil.copytree(load_run("moved run").settings.model, Path("moved base").absolute()))
    export_run(load_run("moved run", model=base), "één map", format="adapter")
    assert (
        json.loads(Path("één map/adapter_config.json").read_text("utf-8"))["base_model_name_or_path"]
        == "moved base"
    )


def test_contradictory_generation_settings_of_the_base_do_not_stop_a_merge(runs, capsys):
    base = shutil.copytree(load_run(runs("lora")).settings.model, Path("base"))
    (base / "generation_config.json").write_text(
        '{"do_sample": false, "temperature": 0.6, "eos_token_id": 0}'
    )
    export_run(load_run(runs("lora"), model=base), "out")
    assert json.loads(Path("out/generation_config.json").read_text("utf-8"))["eos_token_id"] == [2, 0]
    assert "could not be saved with temperature" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("depth", {}, "Depth routers cannot be merged"),
        ("depth", {"format": "gguf"}, "Depth routers cannot be merged"),
        ("full", {"format": "adapter"}, "has no adapter"),
        ("experts", {"format": "adapter"}, "has no adapter"),
        ("t5", {"format": "gguf"}, "decoder-only"),
        ("t5", {"precision": "fp16"}, "overflows in fp16"),
        ("lora", {"format": "onnx"}, "merged, adapter, gguf"),
        ("lora", {"precision": "int8"}, "auto, fp32"),
        ("lora", {"format": "adapter", "precision": "bf16"}, "Leave precision out"),
        ("lora", {"quantize": "q8_0"}, "format='gguf'"),
        ("lora", {"tolerance": 1}, "below 1"),
        ("lora", {"tolerance": float("nan")}, "below 1"),
        ("lora", {"format": "gguf", "converter": "nowhere"}, "not at nowhere"),
    ],
)
def test_what_cannot_be_done_is_refused_with_the_reason(runs, name, options, reason):
    assert reason in refused(runs(name), **options)


def test_a_run_is_not_exported_into_its_own_model(runs):
    with pytest.raises(InputError, match="its own model"):
        export_run(runs("lora"), runs("lora") / "model" / "merged")
