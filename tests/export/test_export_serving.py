"""What other tools read of an export: its template, its decoding and the spelling of its settings."""

import json
from pathlib import Path

import pytest
import trl
from tiny import CHATML, chat, save_tiny_model, tiny_tokenizer
from transformers import AutoConfig, AutoTokenizer, pipeline

from ft_notebooks.export import export_run
from ft_notebooks.export._serving import with_defaults
from ft_notebooks.export._spelling import respell_config, respell_tokenizer
from ft_notebooks.recipes import translation
from ft_notebooks.settings import Settings
from ft_notebooks.templates import ChatRenderer

AWKWARD = 'Say "{{ 7 * 7 }}" \\ {% endif %} {# é 😀 #}:\n'
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"a": {"default": None}}}}]
NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + CHATML
PARTS = CHATML.replace("{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}")
QWEN = Path(trl.__file__).with_name("chat_templates").joinpath("qwen2_5.jinja").read_text("utf-8")
TEMPLATES = {
    "chatml": CHATML,
    "no system role": NO_SYSTEM,
    "parts": PARTS,
    "tools": QWEN,
    "named": {"default": CHATML, "tool_use": QWEN},
}


def read(path):
    return json.loads(Path(path).read_bytes())


@pytest.mark.parametrize("style", TEMPLATES)
def test_the_template_supplies_only_what_a_conversation_lacks(style):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = TEMPLATES[style]
    trained, served = ChatRenderer(tokenizer), ChatRenderer(with_defaults(tokenizer, AWKWARD, AWKWARD, TOOLS))
    asked = chat(AWKWARD + "One", "Een", AWKWARD + "{{ two }}")["messages"]
    typed = chat(AWKWARD + "One", "Een", "{{ two }}")["messages"]
    own, other = ({"role": "system", "content": text} for text in (AWKWARD, "Other"))
    assert served.prompt_ids(typed) == trained.prompt_ids([own, *asked], tools=TOOLS)
    tools = [{"name": "other"}]
    assert served.prompt_ids([other, *typed], tools=tools) == trained.prompt_ids([other, *asked], tools=tools)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    base = save_tiny_model(tmp_path_factory.mktemp("base"), "llama", initializer_range=0.3)
    sampling = {"do_sample": True, "temperature": 0.6, "top_k": 20, "repetition_penalty": 1.3}
    Path(base, "generation_config.json").write_text(json.dumps(sampling))
    pairs = [{"text": f"Number {n}", "translation": f"Nummer {n}"} for n in range(6)]
    options = {"source_language": "en", "target_language": "nl", "lora_rank": 24, "max_length": 700}
    options |= {"max_steps": 2, "warmup": 0, "max_new_tokens": 2, "learning_rate": 1e-2, "num_beams": 1}
    options |= {"load_in_4bit": False, "prompted": False, "out": tmp_path_factory.mktemp("run")}
    return translation.train(pairs[:4], pairs[4:], model=base, **options)


@pytest.mark.parametrize("format", ["merged", "adapter"])
def test_an_export_is_served_as_the_run_was_measured(run, format):
    export_run(run, "out", format=format)
    decoding = read("out/generation_config.json")
    vllm_reads = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "max_new_tokens")
    assert [decoding.get(name) for name in vllm_reads] == [0, None, None, None, 1, 700]
    card = Path("out/README.md").read_text("utf-8")
    if format == "adapter":
        assert "--max-lora-rank 32 --lora-modules my-model=. --tokenizer . --generation-config ." in card
    else:
        assert "vllm serve .\n" in card
        served = pipeline("text-generation", "out", clean_up_tokenization_spaces=False)
        answer = served(chat("Number 9")["messages"], max_new_tokens=6)[0]["generated_text"][-1]["content"]
        assert answer.strip() == run.generate("Number 9", max_new_tokens=6).strip()
    assert len({path.stat().st_mode for path in Path("out").iterdir()}) == 1


LINEAR = {"rope_type": "linear", "factor": 2.0}


@pytest.mark.parametrize(
    ("written", "trained", "wanted"),
    [
        (
            {"model_type": "llama", "rope_theta": 500.0, "rope_scaling": None, "torch_dtype": "bfloat16"},
            {"rope_parameters": LINEAR | {"rope_theta": 900.0}, "dtype": "float32"},
            {"rope_theta": 900.0, "rope_scaling": LINEAR, "torch_dtype": "float32"},
        ),
        (
            {"model_type": "llama", "rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
            {},
            {"rope_theta": 500.0, "rope_scaling": None},
        ),
        (
            {"model_type": "granitemoehybrid", "num_hidden_layers": 2, "mamba_d_conv": 4}
            | {"layer_types": ["linear_attention", "full_attention"]},
            {},
            {"layer_types": ["mamba", "attention"]},
        ),
        (
            {"model_type": "gemma3", "text_config": {"rope_local_base_freq": 7.0, "rope_scaling": LINEAR}},
            {},
            {"rope_local_base_freq": 7.0, "rope_scaling": LINEAR},
        ),
        ({"model_type": "gpt_neox", "rotary_pct": 0.5}, {}, {"rotary_pct": 0.5}),
        ({"model_type": "t5", "tie_word_embeddings": False}, {}, {"tie_word_embeddings": False}),
        (
            {"model_type": "bart", "min_length": 56, "vocab_size": 8},
            {"vocab_size": 9},
            {"vocab_size": 9, "min_length": None},
        ),
    ],
)
def test_a_config_has_the_old_names_and_reads_as_before(written, trained, wanted):
    Path("base").mkdir()
    Path("base/config.json").write_text(json.dumps(written))
    AutoConfig.from_pretrained("base", **trained).save_pretrained("out")
    before = AutoConfig.from_pretrained("out").to_dict()
    respell_config(Path("out"), Settings(model="base"))
    config = read("out/config.json")
    assert {name: config.get("text_config", config).get(name) for name in wanted} == wanted
    assert before.items() <= AutoConfig.from_pretrained("out").to_dict().items()


def test_a_tokenizer_has_the_old_names_and_reads_as_before():
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|im_start|>"]})
    tokenizer.save_pretrained("out")
    respell_tokenizer(Path("out"))
    config = read("out/tokenizer_config.json")
    assert config["tokenizer_class"] == "PreTrainedTokenizerFast" and "extra_special_tokens" not in config
    assert AutoTokenizer.from_pretrained("out").all_special_tokens == tokenizer.all_special_tokens
