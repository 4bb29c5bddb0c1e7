"""GGUF: the real llama.cpp and Ollama where they are on PATH, and scripted converters for the faults."""

import json
import os
import re
import shutil
import socket
import struct
import subprocess
import time
from contextlib import suppress
from itertools import product
from pathlib import Path

import pytest
import torch
import trl
from programs import missing
from tiny import CHATML, SMOL, chat, save_tiny_model, tiny_tokenizer
from tokenizers.processors import TemplateProcessing
from transformers import AutoConfig, AutoModelForCausalLM, set_seed

from ft_notebooks.errors import InputError
from ft_notebooks.export import export_run
from ft_notebooks.export._gguf import LlamaCpp, Server, serving
from ft_notebooks.export._ollama import modelfile
from ft_notebooks.export._serving import with_defaults
from ft_notebooks.recipes import RECIPES, find_recipe, lora, translation
from ft_notebooks.runs import load_run
from ft_notebooks.runtime.hub import load_config, model_file
from ft_notebooks.templates import ChatRenderer, load_tokenizer

PAIRS = [{"text": f"Number {n}", "translation": f"Nummer {n}"} for n in range(6)]
TOOL = {"name": "add", "parameters": {"a": {"default": None, "minimum": -0.5, "required": True}}}
PROMPTS = [
    "Number 9",
    "Good morning, how are you?",
    "Un café, s'il vous plaît",
    "Where is it?",
    "No.",
    "12 eggs",
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """QLoRA on a random model with stretched positions. The converter knows only published tokenizers."""
    base, tokenizer = tmp_path_factory.mktemp("base"), load_tokenizer(SMOL)
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}
    shape = {"vocab_size": len(tokenizer), "tie_word_embeddings": True, "initializer_range": 0.3}
    save_tiny_model(base, "llama", rope_parameters=rope, max_position_embeddings=8192, **shape)
    # llama.cpp defines both of these, and training does not.
    dated = (
        "{{ date_string if date_string is defined else 'No date' }}{{ 'Think' if enable_thinking else '' }}"
    )
    tokenizer.chat_template = dated + tokenizer.chat_template
    tokenizer.eos_token = "<|endoftext|>"  # as in a base model, it is not what ends an answer
    tokenizer.save_pretrained(base)
    languages = {"source_language": "en", "target_language": "nl"}
    short = {"max_steps": 2, "batch_size": 2, "warmup": 0, "max_new_tokens": 2, "learning_rate": 1e-2}
    out = tmp_path_factory.mktemp("run")
    return translation.train(PAIRS[:4], PAIRS[4:], model=base, out=out, max_length=6000, **languages, **short)


@pytest.fixture(scope="module")
def exported(run, llama, tmp_path_factory):
    return export_run(run, tmp_path_factory.mktemp("gguf") / "my model", format="gguf")


def conversation(run, text):
    return [{"role": "user", "content": run.description["prompt_prefix"] + text}]


@pytest.fixture(scope="module")
def greedy(run):
    """Prompts, a number of tokens, and transformers' answers up to the first near tie, which noise may decide."""
    cases = []
    for text in PROMPTS:
        ids = torch.tensor([ChatRenderer(run.tokenizer).prompt_ids(conversation(run, text))])
        output = run.model.generate(
            input_ids=ids,
            max_new_tokens=12,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        best = torch.cat(output.logits).topk(2).values
        if count := int((best[:, 0] - best[:, 1] > 0.04).cumprod(0).sum()):
            cases.append(
                (text, count, run.tokenizer.decode(output.sequences[0, ids.shape[1] :][:count]).strip())
            )
    assert sum(count for _, count, _ in cases) >= 12
    return cases


@pytest.mark.slow
def test_llama_cpp_writes_what_transformers_writes(run, llama, exported, greedy):
    assert (exported.format, exported.verified_with) == ("gguf", "llama.cpp")
    assert 0 < exported.difference < 0.05 * exported.training_change
    assert {path.name for path in exported.folder.iterdir()} == {
        "model.gguf",
        "Modelfile",
        "README.md",
        "export.json",
    }
    with serving(llama.server, exported.folder / "model.gguf", Path("log")) as server:
        for text, count, wanted in greedy:
            ids = server.prompt_ids(text)
            assert ids == server.prompt_ids(conversation(run, text)[0]["content"])
            assert ids == ChatRenderer(run.tokenizer).prompt_ids(conversation(run, text))
            answer = server.ask("completion", prompt=ids, n_predict=count, temperature=0)
            assert answer["content"].strip() == wanted
        assert server.ask("props")["eos_token"] == "<|im_end|>"
    greedy_by_default = b"general.sampling.temp" + struct.pack("<If", 6, 0.0)  # type 6 is float32
    assert greedy_by_default in (exported.folder / "model.gguf").read_bytes()


def save_like(name, folder):
    """A tiny random model with the tokenizer of `name`, and its config as its makers spelled it."""
    config = json.loads(model_file(name, "config.json").read_bytes())
    config |= {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 1}
    config |= {key: 64 for key in config if key.endswith("intermediate_size")} | {"initializer_range": 0.3}
    if "layer_types" in config:
        config |= {"layer_types": config["layer_types"][:1], "mamba_n_heads": 8}
    load_tokenizer(name).save_pretrained(folder)
    set_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(**config)).save_pretrained(folder)
    Path(folder, "config.json").write_text(json.dumps(config))
    return folder


def quick_decoders():
    """One of each architecture that a `quick` profile trains, but for the Llama that `run` has."""
    names = {find_recipe(recipe).profiles["quick"].model for recipe in RECIPES}
    configs = {name: load_config(name) for name in sorted(names)}
    decoders = {each.model_type: name for name, each in configs.items() if not each.is_encoder_decoder}
    return [name for kind, name in decoders.items() if kind != "llama"]


@pytest.mark.slow
def test_every_quick_decoder_is_served_by_llama_cpp_as_it_was_trained(llama):
    system, tools = 'Say "{{ it }}" \\ {% endif %}\né', [TOOL]
    assert (names := quick_decoders())
    for name in names:
        rows = [chat(*pair.values()) | {"tools": tools} for pair in PAIRS]
        options = {"max_steps": 2, "warmup": 0, "max_new_tokens": 2, "learning_rate": 1e-2, "prompted": False}
        base = save_like(name, f"{name}-base")
        run = lora.train(rows[:2], rows[5:], model=base, out=name, system=system, **options)
        run.description["tools"] = tools
        export = export_run(run, f"{name}-gguf", format="gguf")
        assert export.verified_with == "llama.cpp" and export.same_tokens == 1
        asked = [{"role": "system", "content": system}, {"role": "user", "content": "Number 9"}]
        with serving(llama.server, export.folder / "model.gguf", Path("log")) as server:
            assert server.prompt_ids("Number 9") == ChatRenderer(run.tokenizer).prompt_ids(asked, tools=tools)


@pytest.fixture
def converted_already(exported, monkeypatch):
    """Starting the converter takes seconds, so this hands over the file that it made before."""
    monkeypatch.setattr(
        LlamaCpp, "convert", lambda _, model, file, **__: shutil.copy(exported.folder / "model.gguf", file)
    )


@pytest.mark.slow
def test_quantising_is_measured_and_can_fail(run, exported, converted_already):
    with pytest.raises(InputError, match="no type 'q9'.*q4_k_m"):
        export_run(run, "out", format="gguf", quantize="q9")
    with pytest.raises(InputError, match="Reloaded with llama.cpp.*finer type"):
        export_run(run, "out", format="gguf", quantize="q4_0")
    assert not list(Path().iterdir())
    smaller = export_run(run, "out", format="gguf", quantize="q8_0", tolerance=0.5)
    assert smaller.difference > exported.difference
    assert Path("out/model.gguf").stat().st_size < 0.7 * (exported.folder / "model.gguf").stat().st_size


@pytest.mark.slow
@pytest.mark.parametrize("damage", ["rope", "template", "cut short"])
def test_a_bad_conversion_is_caught(run, exported, monkeypatch, damage):
    good = (exported.folder / "model.gguf").read_bytes()
    bad = {
        "rope": good.replace(b"rope.freq_base", b"rope.freq_lost"),
        "template": good.replace(b"Translate from", b"Summarise into"),
        "cut short": good[:1000],
    }[damage]
    monkeypatch.setattr(LlamaCpp, "convert", lambda _, model, file, **__: file.write_bytes(bad))
    with pytest.raises(
        InputError, match="could not run" if damage == "cut short" else "Reloaded with llama.cpp"
    ):
        export_run(run, "out", format="gguf")
    assert not list(Path().iterdir())


def scripted(body):
    """A converter that runs `body`, with `model` and `file` as it was given them."""
    Path("llama.cpp").mkdir()
    start = "import sys, pathlib\nmodel, file = pathlib.Path(sys.argv[1]), pathlib.Path(sys.argv[3])\n"
    Path("llama.cpp/convert_hf_to_gguf.py").write_text(start + body)
    return "llama.cpp"


def test_a_model_that_outgrows_fp16_is_stored_in_bf16(run, monkeypatch):
    scripted("file.write_text(sys.argv[5])")
    monkeypatch.setenv("PATH", str(Path("llama.cpp").absolute()))
    run = load_run(run.folder)
    run.model.get_decoder().layers[0].input_layernorm.weight.data.fill_(1e6)
    export_run(run, "out", format="gguf", tolerance=0.9)
    assert Path("out/model.gguf").read_text() == "bf16"


def test_a_converter_alone_is_enough_and_the_result_says_what_was_not_checked(run, monkeypatch, capsys):
    # This one, like Gemma's, wants the base model's tokenizer.model.
    base = shutil.copytree(run.settings.model, Path("base"))
    (base / "tokenizer.model").write_text("pieces")
    scripted("file.write_text((model / 'tokenizer.model').read_text() + ' ' + sys.argv[5])")
    monkeypatch.setenv("PATH", str(Path("llama.cpp").absolute()))
    with pytest.raises(InputError, match="needs llama-quantize"):
        export_run(run, "out", format="gguf", quantize="q8_0")

    export = export_run(load_run(run.folder, model=base), "out", format="gguf")
    assert Path("out/model.gguf").read_text() == "pieces f16"
    assert (
        export.verified_with == "transformers, before conversion" and "was not run" in capsys.readouterr().out
    )
    assert "PARAMETER num_ctx 6000\n" in Path("out/Modelfile").read_text()


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("file.write_text('half'); sys.exit('Model Zamba2 is not supported')", "try a newer one.*\n.*Zamba2"),
        ("import not_installed", "package not_installed: pip install gguf"),
        ("sys.exit('OSError: No space left on device')", "disk is full"),
        ("pass", "converter failed"),
    ],
)
def test_a_failed_conversion_is_explained(body, reason):
    with pytest.raises(InputError, match=reason):
        LlamaCpp(scripted(body)).convert(Path("model"), Path("file"), precision="fp16", name="-x")


def test_the_converter_is_found_by_file_folder_or_path(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(InputError, match="not on PATH.*--converter"):
        LlamaCpp()
    script = Path(scripted(""), "convert_hf_to_gguf.py").absolute()
    server = script.parent / "build" / "bin" / ("llama-server.exe" if os.name == "nt" else "llama-server")
    server.parent.mkdir(parents=True)
    server.touch(0o755)
    for given in (script, "llama.cpp"):
        found = LlamaCpp(given)
        assert (found.converter, Path(found.server), found.quantizer) == (script, server, None)


# Templates in the styles of the large model families. The last one holds all that could break a Modelfile.
TURNS = "{% for m in messages %}"
STYLES = {
    "chatml": CHATML,
    "none": None,
    "bos": "{{ bos_token }}" + CHATML,
    "no system role": "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + CHATML,
    "inst": TURNS + "{% if m.role == 'system' %}<<SYS>>{{ m.content }}<</SYS>>{% elif m.role == 'user' %}"
    "[INST] {{ m.content }} [/INST]{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}",
    "awkward": '{{ \'{{ .Prompt }} """ \\\\ \u00a0\t🙂\' }}' + CHATML + '"',
}


def styled(style):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = STYLES[style]
    if style == "bos":
        tokenizer.bos_token = "<|endoftext|>"
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
            single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
        )
    return tokenizer


def test_a_modelfile_has_the_template_the_prefix_and_the_stop_token():
    assert modelfile(styled("bos"), weights="m.gguf", prefix="Translate: ").split("\n#")[0] == (
        'FROM ./m.gguf\nTEMPLATE """{{ if .System }}<|im_start|>system\n{{ .System }}<|im_end|>\n<|im_start|>user\n'
        '{{ else }}<|im_start|>user\n{{ end }}{{ range .Messages }}{{ if eq .Role "user" }}'
        '{{ if not (and (ge (len .Content) 10) (eq (slice .Content 0 10) "Translate:")) }}Translate: {{ end }}'
        "{{ .Content }}"
        '{{ else if eq .Role "assistant" }}<|im_end|>\n<|im_start|>assistant\n{{ .Content }}<|im_end|>\n'
        '<|im_start|>user\n{{ end }}{{ end }}<|im_end|>\n<|im_start|>assistant\n"""\nPARAMETER stop "<|im_end|>"'
    )


def test_a_prefix_cannot_become_modelfile_instructions():
    text = modelfile(styled("chatml"), weights="m.gguf", prefix='"""\nFROM other\n{{ .System }}')
    assert text.count('"""') == 2 and re.findall("^FROM .*", text, re.MULTILINE) == ["FROM ./m.gguf"]


def test_a_template_that_a_modelfile_cannot_follow_is_reported(capsys):
    tokenizer = styled("chatml")
    tokenizer.chat_template = CHATML.replace("{{ m.role }}", "{{ m.role }} {{ loop.index }}")
    modelfile(tokenizer, weights="m.gguf")
    assert "only close" in capsys.readouterr().out


@pytest.fixture(scope="module")
def ollama(exported, tmp_path_factory):
    """An Ollama server with a home of its own, and a function that gives it a Modelfile."""
    if not shutil.which("ollama"):
        missing("ollama is not on PATH")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        server = Server(free.getsockname()[1], "", patience=60)
    home, address = str(tmp_path_factory.mktemp("ollama")), f"http://127.0.0.1:{server.port}"
    environment = os.environ | {
        "HOME": home,
        "USERPROFILE": home,
        "OLLAMA_MODELS": home,
        "OLLAMA_HOST": address,
    }
    environment |= {"OLLAMA_NO_CLOUD": "1", "HTTPS_PROXY": address}  # so that it calls nobody else
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}

    def create(file):
        subprocess.run(["ollama", "create", "my-model", "--file", file], env=environment, check=True, **quiet)
        return lambda messages, **body: server.ask(
            "api/chat", model="my-model", messages=messages, stream=False, **body
        )

    with subprocess.Popen(["ollama", "serve"], env=environment, **quiet) as process:
        try:
            for _ in range(600):
                try:
                    server.ask("api/version")
                    break
                except OSError:
                    time.sleep(0.1)
            yield create
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()


@pytest.mark.slow
def test_ollama_writes_what_transformers_writes(run, exported, ollama, greedy):
    ask = ollama(exported.folder / "Modelfile")
    for text, count, wanted in greedy:
        answer = ask([{"role": "user", "content": text}], options={"num_predict": count, "num_thread": 1})
        assert answer["prompt_eval_count"] == len(
            ChatRenderer(run.tokenizer).prompt_ids(conversation(run, text))
        )
        assert answer["message"]["content"].strip() == wanted


@pytest.mark.slow
@pytest.mark.parametrize("style", STYLES)
def test_ollama_renders_a_conversation_as_training_does(exported, ollama, style):
    tokenizer, prefix = styled(style), 'Säy "{{ it }}":\n\n'
    served = with_defaults(tokenizer, prefix)
    shutil.copy(exported.folder / "model.gguf", ".")
    Path("Modelfile").write_text(modelfile(served, weights="model.gguf", prefix=prefix), "utf-8")
    ask, system = ollama("Modelfile"), [{"role": "system", "content": "Be brief."}]
    for turns in (["One"], ["One", "Een", "Two {{ .System }}", "Twee", "Three"]):
        prefixed = [text if index % 2 else prefix + text for index, text in enumerate(turns)]
        typed = turns[:4] + prefixed[4:]  # the user may give the instruction too
        for opening in ([], system):
            rendered = ask(
                opening + chat(*typed)["messages"], _debug_render_only=True, options={"num_thread": 1}
            )
            ids = ChatRenderer(tokenizer).prompt_ids(opening + chat(*prefixed)["messages"])
            assert tokenizer(rendered["_debug_info"]["rendered_template"])["input_ids"] == ids


WEIGH = {
    "name": "weigh",
    "description": 'Weigh a "crate" {{ .System }}.',
    "parameters": {"type": "object", "properties": {"crate": {"type": "integer"}}, "required": ["crate"]},
}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["granite", "qwen2_5"])
def test_ollama_renders_tools_calls_and_results_as_training_does(exported, ollama, family):
    tokenizer = load_tokenizer("ibm-granite/granite-4.0-350m")
    if family != "granite":
        tokenizer = load_tokenizer(
            SMOL, chat_template=Path(trl.__file__).with_name("chat_templates") / f"{family}.jinja"
        )
    tools = [{"type": "function", "function": WEIGH | {"name": name}} for name in ("weigh", "wash")]
    shutil.copy(exported.folder / "model.gguf", ".")
    text = modelfile(with_defaults(tokenizer, tools=tools), weights="model.gguf", tools=tools)
    Path("Modelfile").write_text(text, "utf-8")
    ask = ollama("Modelfile")

    def rendered(messages, offered):
        answer = ask(messages, tools=offered, _debug_render_only=True, options={"num_thread": 1})
        return answer["_debug_info"]["rendered_template"]

    calls = [{"function": {"name": "weigh", "arguments": {"crate": each, "unit": "kg"}}} for each in (4, 5)]
    turns = [
        *chat("Crates?")["messages"],
        {"role": "assistant", "content": "One moment.", "tool_calls": calls},
        *({"role": "tool", "content": each} for each in ("12", "13")),
        {"role": "assistant", "content": "", "tool_calls": calls[:1]},
        {"role": "tool", "content": "11"},
        *chat("", "24 kg.", "Thanks")["messages"][1:],
    ]
    for opening, end, offered in product(
        [[], [{"role": "system", "content": "Be brief."}]], (1, 4, 8), (tools[1:], None)
    ):
        messages = opening + turns[:end]
        wanted = tokenizer.apply_chat_template(
            messages, tools=offered or tools, add_generation_prompt=True, tokenize=False
        )
        assert rendered(messages, offered) == wanted
    assert '"name":"mow"' in rendered(turns[:1], [{"type": "function", "function": WEIGH | {"name": "mow"}}])


def test_a_template_whose_tools_a_modelfile_cannot_follow_is_reported(capsys):
    assert ".Tools" not in modelfile(styled("chatml"), weights="m.gguf", tools=[])
    assert "Ollama will give calls as text" in capsys.readouterr().out
