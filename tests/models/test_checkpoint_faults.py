"""Traits of real checkpoints that would spoil a run, each on a tiny model."""

import json
from pathlib import Path

import pytest
from tiny import SMOL, save_tiny_model, tiny_tokenizer
from tiny_families import save_family
from tiny_runs import StopAt
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, MarianTokenizer, NllbTokenizer

from ft_notebooks import adapters
from ft_notebooks.checks import check_data
from ft_notebooks.errors import InputError
from ft_notebooks.export import export_run
from ft_notebooks.models import cannot_stop
from ft_notebooks.recipe import Recipe
from ft_notebooks.recipes import full, lora, seq2seq
from ft_notebooks.runs import load_run
from ft_notebooks.settings import LoraSettings
from ft_notebooks.templates import PairRenderer

ROWS = [
    {"prompt": f"Is {number}{'0' * (number % 3)} een getal?", "completion": "Ja."} for number in range(12)
]
BRIEF = {"max_steps": 2, "batch_size": 4, "max_new_tokens": 4, "prompted": False, "out": "run"}


def train(recipe, **changes):
    return recipe.train(ROWS[:9], ROWS[9:], **BRIEF | {"model": "base"} | changes)


def edit(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_bytes()) | changes), encoding="utf-8")


def with_tokens(**tokens):
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens(tokens)
    if "<over>" in tokenizer.get_vocab():
        tokenizer.chat_template = tokenizer.chat_template.replace("<|im_end|>", "<over>")
    return tokenizer


def base_without_a_trained_stop():
    tokenizer = with_tokens(extra_special_tokens=["<a>", "<b>", "<over>", "<c>"])
    save_tiny_model("base", "llama", vocab_size=len(tokenizer), initializer_range=0.1)
    model = AutoModelForCausalLM.from_pretrained("base")
    assert not cannot_stop(model, [1, 50, 602])
    model.lm_head.weight.data[600:] = model.lm_head.weight.data[600].clone()
    assert cannot_stop(model, [1, 50, 602]) and not cannot_stop(model, [1, 50, 2])
    model.save_pretrained("base")
    tokenizer.save_pretrained("base")


@pytest.mark.slow
def test_a_base_model_learns_a_stop_token_that_it_has_never_seen(capsys):
    base_without_a_trained_stop()
    run = train(lora, max_steps=40, learning_rate=5e-3, load_in_4bit=True)
    assert "never learned to stop, so the embeddings of <|im_start|>, <over> train" in capsys.readouterr().out
    assert run.after["stop_rate"] == 1 and run.generate("Is 7 een getal?") == "Ja."
    assert export_run(run, "merged").difference < 1e-5


@pytest.mark.slow
def test_a_chat_model_whose_stop_row_resembles_its_reserved_ones_is_left_alone():
    settings = LoraSettings(model=SMOL)
    assert adapters._untrained_markers(lora.load_base(settings), settings) == []


@pytest.mark.slow
def test_a_stopped_run_keeps_the_adapters_that_it_began_with(monkeypatch):
    base_without_a_trained_stop()
    with monkeypatch.context() as earlier, pytest.raises(KeyboardInterrupt):
        earlier.setattr(adapters, "_untrained_markers", lambda *_: [])  # as in the first release
        train(lora, callbacks=[StopAt(1)])
    assert train(lora).model.peft_config["default"].trainable_token_indices is None


@pytest.mark.parametrize("settings", [{"temperature": 0.7}, {"pad_token_id": -1}], ids=str)
def test_generation_settings_that_cannot_be_saved_cost_no_training(settings, capsys):
    edit(Path(save_tiny_model("base", "llama"), "generation_config.json"), **settings)
    export_run(train(full), "merged")
    assert f"could not be saved with {next(iter(settings))}=" in capsys.readouterr().out


def test_saving_is_tried_before_the_first_step(tiny_llama):
    def fails(model, folder):
        raise TypeError("a set is not JSON")

    recipe = Recipe(name="unsavable", profiles={"quick": LoraSettings()}, save_model=fails)
    with pytest.raises(InputError, match="cannot be saved.*a set is not JSON.*Nothing has been trained"):
        train(recipe, model=tiny_llama, save_steps=1)
    assert not list(Path("run").glob("checkpoint-*"))


def test_a_padding_token_past_the_embedding_is_replaced():
    with_tokens(pad_token="<filler>").save_pretrained(save_tiny_model("base", "llama"))
    train(full)
    assert isinstance(load_run("run").generate("Hoi", max_new_tokens=2), str)


def test_a_stop_token_past_the_embedding_is_named_with_a_remedy_that_works():
    with_tokens(eos_token="<over>").save_pretrained(save_tiny_model("base", "llama"))
    with pytest.raises(InputError, match="line 1 needs the token <over>.*--new-tokens '<over>'"):
        check_data(ROWS, model="base")
    assert len(train(lora, new_tokens=["<over>"]).model.get_input_embeddings().weight) == 601


@pytest.mark.parametrize("bits", [4, 8])
def test_quantised_weights_are_refused_for_full_fine_tuning(tiny_llama, bits, capsys):
    stored = BitsAndBytesConfig(**{f"load_in_{bits}bit": True})
    model = AutoModelForCausalLM.from_pretrained(tiny_llama, quantization_config=stored, device_map="cpu")
    model.save_pretrained("base")
    tiny_tokenizer().save_pretrained("base")
    with pytest.raises(InputError, match=rf"stored quantised \(bitsandbytes, {bits} bits\)"):
        train(full)
    assert "Measuring" not in capsys.readouterr().out
    assert train(lora).report["train"]["steps"] == 2


def test_a_quantisation_that_cannot_be_loaded_is_named():
    edit(
        Path(save_tiny_model("base", "llama"), "config.json"),
        quantization_config={"quant_method": "gptq", "bits": 4},
    )
    with pytest.raises(InputError, match=r"stored quantised \(gptq, 4 bits\)"):
        train(lora)


def test_experts_that_stay_unquantised_are_announced(capsys):
    train(lora, model=save_family("base", "qwen3_moe"), load_in_4bit=True, max_steps=1)
    assert "no NF4" in capsys.readouterr().out


@pytest.mark.slow
def test_a_summariser_learns_answers_shorter_than_its_own_minimum():
    habits = {"forced_bos_token_id": 1, "forced_eos_token_id": 2, "min_length": 30, "num_beams": 4}
    edit(Path(save_family("base", "bart"), "generation_config.json"), **habits, length_penalty=2.0)
    assert check_data(ROWS, model="base").examples[0]["labels"][0] == 1
    run = train(seq2seq, max_steps=40, learning_rate=1e-2, max_new_tokens=40)
    assert run.generate("Is 7 een getal?") == "Ja." == "".join(run.stream("Is 7 een getal?"))
    assert run.evaluate(ROWS[9:]).metrics["loss"] == pytest.approx(run.after["loss"], abs=1e-5)
    export_run(run, "merged")
    assert not json.loads(Path("merged/generation_config.json").read_bytes()).get("min_length")


def test_a_model_that_needs_language_tags_is_refused():
    vocabulary = {token: number for number, token in enumerate(["<s>", "<pad>", "</s>", "<unk>", *"▁abc"])}
    NllbTokenizer(vocab=vocabulary, merges=[], extra_special_tokens=["eng_Latn"]).save_pretrained("base")
    with pytest.raises(InputError, match="language tag"):
        check_data(ROWS, model="base")


@pytest.mark.filterwarnings("ignore:Recommended")
def test_marian_targets_are_cut_by_the_target_side():
    sentencepiece, pieces = pytest.importorskip("sentencepiece"), ["</s>", "<unk>", "<pad>"]
    for side, text, kind in [("source", "ja nee", "char"), ("target", "ja nee", "word")]:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([text]),
            model_prefix=side,
            model_type=kind,
            vocab_size=5 + 3 * (kind == "char"),
            minloglevel=2,
        )
    pieces += [*"▁jane", "▁ja", "▁nee"]
    Path("vocab.json").write_text(json.dumps({piece: number for number, piece in enumerate(pieces)}))
    tokenizer = MarianTokenizer("source.model", "target.model", "vocab.json")
    [example] = PairRenderer(tokenizer).examples(
        [{"role": role, "content": "ja"} for role in ("user", "assistant")]
    )
    assert [pieces[each] for each in example["input_ids"]] == ["▁", "j", "a", "</s>"]
    assert [pieces[each] for each in example["labels"]] == ["▁ja", "</s>"]
