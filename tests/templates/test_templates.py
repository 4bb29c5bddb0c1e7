"""Masks and prompts, on every original template that TRL ships."""

import json
import random
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from tiny import SMOL, chat, tiny_tokenizer
from tokenizers import AddedToken

from ft_notebooks.checks import check_data
from ft_notebooks.errors import InputError
from ft_notebooks.templates import IGNORED, ChatRenderer, PairRenderer, load_tokenizer
from ft_notebooks.viewer import show_tokens

FOLDER = Path(find_spec("trl").origin).with_name("chat_templates")
TEMPLATES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
INPUTS = Path(__file__).parents[1] / "inputs"
MARKER = r"<[^<>\s'\"]+>|\[/?[A-Z_]+\]"
# What each family's model card or generation config stops at. Only the tests know this.
STOPS = {
    "cohere": "<|END_OF_TURN_TOKEN|>",
    "deepseek": "<｜end▁of▁sentence｜>",
    "gemma4|diffusion": "<turn|>",
    "gemma": "<end_of_turn>",
    "glm": "<|user|>",
    "gptoss": "<|return|>",
    "idefics|smolvlm": "<end_of_utterance>",
    "inkling": "<|content_model_end_sampling|>",
    "laguna": "</assistant>",
    "llama3": "<|eot_id|>",
    "llava": "</s>",
    "muse": "<|eot|>",
    "phi3|phi4_mini": "<|end|>",
    "": "<|im_end|>",
}


def with_template(name, *, knows_markers=True, edit=lambda source: source):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = edit((FOLDER / f"{name}.jinja").read_text(encoding="utf-8"))
    tokenizer.add_special_tokens({"bos_token": "<BOS>"})
    if knows_markers:
        markers = set(re.findall(MARKER, tokenizer.chat_template)) | {stop_of(name)}
        tokenizer.add_tokens([AddedToken(marker, special=True) for marker in sorted(markers)])
    return tokenizer


def stop_of(name):
    return next(stop for pattern, stop in STOPS.items() if re.match(pattern, name))


def answers_in(examples):
    """(context ids, answer ids) for each run of trained tokens."""
    for example in examples:
        ids, labels = example["input_ids"], [IGNORED, *example["labels"], IGNORED]
        edges = [
            index
            for index in range(len(ids) + 1)
            if (labels[index] == IGNORED) != (labels[index + 1] == IGNORED)
        ]
        for start, end in zip(edges[::2], edges[1::2], strict=True):
            assert example["labels"][start:end] == ids[start:end]
            yield ids[:start], ids[start:end]


def trained(tokenizer, examples):
    return [tokenizer.decode(answer) for _, answer in answers_in(examples)]


def library_prompt(tokenizer, messages, name=""):
    if re.match("idefics|llava|smolvlm$", name):
        messages = [{**each, "content": [{"type": "text", "text": each["content"]}]} for each in messages]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def test_there_are_templates_to_try():
    assert len(TEMPLATES) > 30


@pytest.mark.parametrize("knows_markers", [True, False])
@pytest.mark.parametrize("name", TEMPLATES)
def test_only_answers_and_their_stop_are_trained_after_the_inference_prompt(name, knows_markers):
    tokenizer = with_template(
        name, knows_markers=knows_markers, edit=lambda source: "{#- edited -#}" + source
    )
    messages = chat("Which shelf?", "Top one.", "And the nails?", "Below it.", "Top one.", "Top one.")[
        "messages"
    ]
    found = list(answers_in(ChatRenderer(tokenizer).examples(messages)))
    assert len(found) == 3
    for index, (context, answer) in zip([1, 3, 5], found, strict=True):
        assert context == library_prompt(tokenizer, messages[:index], name)
        assert context.count(tokenizer.bos_token_id) <= 1
        text = tokenizer.decode(answer)
        assert text.endswith(stop_of(name)) and text.count(stop_of(name)) == 1
        # Beside the answer there is only markup that the model itself has to write, such as its channel.
        assert re.sub(rf"{MARKER}|final|to=user", "", text).strip() == messages[index]["content"]


@pytest.mark.parametrize("name", TEMPLATES)
def test_system_text_and_tool_calls_are_trained_right_or_reported(name):
    tokenizer = with_template(name)
    call = {
        "type": "function",
        "id": "call00001",
        "function": {"name": "weigh", "arguments": {"crate": "oak"}},
    }
    with_tool = chat("Weigh it.", "")["messages"] + [
        {"role": "tool", "content": "9 kg", "name": "weigh", "tool_call_id": "call00001"},
        {"role": "assistant", "content": "Nine kilos."},
    ]
    with_tool[1]["tool_calls"] = [call]
    with_system = [
        {"role": "system", "content": "Be brief."},
        *chat("Shelf?", "Top.", "Nails?", "Below.")["messages"],
    ]
    report = check_data(
        [{"messages": with_system}, {"messages": with_tool}], tokenizer=tokenizer, max_length=4096
    )

    found = [[tokenizer.decode(ids) for ids in pair] for pair in answers_in(report.examples)]
    assert all("Be brief." in context and "brief" not in answer for context, answer in found[:2])
    assert "Top." in found[0][1] and "Below." in found[1][1]
    if report.rows_kept == 1:
        assert [finding.line for finding in report.findings if finding.kind == "template"] == [2]
    else:
        (_, called), (context, answer) = found[2:]
        assert "weigh" in called and "oak" in called and "9 kg" not in called + answer
        assert "9 kg" in context and "Nine kilos." in answer


def test_qwen_trains_the_call_and_the_answer_but_not_the_reply():
    tokenizer = with_template("qwen2_5")
    called, answered, *_ = trained(
        tokenizer, check_data(INPUTS / "21_tool_calls.jsonl", tokenizer=tokenizer).examples
    )
    assert called == '<tool_call>\n{"name": "weigh", "arguments": {"crate": 4}}\n</tool_call><|im_end|>'
    assert answered == "Nine kilos.<|im_end|>"


@pytest.mark.parametrize(
    "name, stop",
    [("gptoss", "<|call|>"), ("deepseekv3", stop_of("deepseek")), ("glm4moe", "<|observation|>")],
)
def test_a_tool_call_ends_with_its_own_stop(name, stop):
    tokenizer = with_template(name)
    assert trained(tokenizer, check_data(INPUTS / "21_tool_calls.jsonl", tokenizer=tokenizer).examples)[
        0
    ].endswith(stop)
    assert stop in ChatRenderer(tokenizer).stop_tokens


@pytest.mark.parametrize("name", ["gemma", "gemma3"])
def test_gemma_gets_the_system_text_in_the_first_user_turn(name):
    report = check_data(INPUTS / "22_system_role.jsonl", tokenizer=with_template(name))
    assert "user\nBe brief.\n\nWhich shelf?" in report.show().as_text()
    assert [finding.kind for finding in report.findings] == ["system_folded"]


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill"])
def test_each_answer_keeps_its_reasoning_and_the_history_loses_it(name):
    tokenizer = with_template(name)
    report = check_data(INPUTS / "23_thinking_history.jsonl", tokenizer=tokenizer)
    messages = json.loads((INPUTS / "23_thinking_history.jsonl").read_text(encoding="utf-8"))["messages"]
    (_, first), (context, second) = answers_in(report.examples)
    assert "pair plus pair\n</think>\n\nFour." in tokenizer.decode(
        first
    ) and "four twice" in tokenizer.decode(second)
    assert context == library_prompt(tokenizer, messages[:3]) and "pair plus" not in tokenizer.decode(context)
    assert [finding.kind for finding in report.findings] == ["reasoning_left_out"]


def test_text_that_the_template_drops_is_reported():
    row = {**chat("Weigh it.", "I cannot."), "tools": [{"type": "function", "function": {"name": "weigh"}}]}
    row["messages"][1]["reasoning_content"] = "There are no scales."
    [finding] = check_data([row], tokenizer=tiny_tokenizer()).findings
    assert "reasoning and the tool definitions" in finding.message


@pytest.mark.parametrize("source", ["{{ 1 / 0 }}", "{% for %}", "no messages here"])
def test_a_broken_template_is_refused(source):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = source
    with pytest.raises(InputError, match="--chat-template"):
        ChatRenderer(tokenizer)


def test_a_tokenizer_with_no_template_gets_a_plain_one():
    tokenizer = load_tokenizer("openai-community/gpt2")
    examples = ChatRenderer(tokenizer).examples(chat("Shelf?", "Top.", "Nails?", "Below.")["messages"])
    assert show_tokens(examples[-1], tokenizer).as_text() == (
        "User: Shelf?\n\nAssistant:[[ Top.<|endoftext|>]]\n\nUser: Nails?\n\nAssistant:[[ Below.<|endoftext|>]]"
    )


def sentencepiece_style():
    """Like Llama 2's: a space is added at the start of a text, and BOS before it."""
    from transformers import LlamaTokenizer

    pieces = ["<unk>", "<s>", "</s>", "▁", *(f"<0x{byte:02X}>" for byte in range(256)), "[", "▁["]
    tokenizer = LlamaTokenizer(
        vocab={piece: id for id, piece in enumerate(pieces)}, merges=[("▁", "[")], add_bos_token=True
    )
    tokenizer.chat_template = (
        "{{ bos_token }}{% for m in messages %}"
        "{{ ' [INST] ' + m.content + ' [/INST]' if m.role == 'user' else ' ' + m.content + eos_token }}"
        "{% endfor %}"
    )
    return tokenizer


@pytest.mark.parametrize("make", [lambda: load_tokenizer(SMOL), sentencepiece_style])
def test_random_conversations_keep_their_text_and_their_prompts(make):
    tokenizer, rng = make(), random.Random(0)
    renderer = ChatRenderer(tokenizer)
    plain = ["glue", " ", "\n", "\n\n", "клей", "🙂", "{{ 1 }}", "<", "|>", "'", "\\n", "007"]
    for typed in [[], [tokenizer.eos_token, tokenizer.bos_token]] * 40:
        turns = [
            "".join(rng.choices(plain + typed, k=rng.randint(0, 5))) + "x"
            for _ in range(2 * rng.randint(1, 3))
        ]
        messages = chat(*turns)["messages"]
        found = list(answers_in(renderer.examples(messages)))
        assert len(found) == len(turns) // 2
        for number, (context, answer) in enumerate(found):
            history = messages[: 2 * number + 1]
            assert context == renderer.prompt_ids(history)
            harmless = library_prompt(tokenizer, chat(*["x"] * len(history))["messages"])
            for special in (tokenizer.eos_token_id, tokenizer.bos_token_id):
                assert context.count(special) == harmless.count(special)
            assert typed or context == library_prompt(tokenizer, history)
            assert answer.index(tokenizer.eos_token_id) == len(answer) - 1
            assert tokenizer.decode(answer[:-1]).strip() == turns[2 * number + 1].strip()


@pytest.mark.parametrize("text", ["Plain.", "<s>Plain.", "<s><s>Plain.</s>"])
def test_plain_text_gets_one_bos_and_one_stop(text):
    [example] = check_data([{"text": text}], tokenizer=sentencepiece_style()).examples
    ids = example["input_ids"]
    assert (ids[0], ids.count(1), ids[-1], ids.count(2)) == (1, 1, 2, 1)


def test_a_typed_stop_token_stays_text_for_t5():
    tokenizer = load_tokenizer("google/flan-t5-small")
    [example] = PairRenderer(tokenizer).examples(
        chat("What is </s> for?", "Both </s> and <extra_id_0>.")["messages"]
    )
    for ids in example.values():
        assert ids.index(tokenizer.eos_token_id) == len(ids) - 1
    assert tokenizer.convert_tokens_to_ids("<extra_id_0>") not in example["labels"]


@pytest.mark.parametrize("name", ["qwen3_8", "laguna_v4", "deepseekv4_1_flash"])
def test_inline_reasoning_goes_into_the_templates_own_block(name):
    if name not in TEMPLATES:
        pytest.skip("this version of TRL does not ship that template")
    tokenizer = with_template(name)
    first = check_data(INPUTS / "23_thinking_history.jsonl", tokenizer=tokenizer).show().as_text()
    assert re.search(r"<think>\s*\[\[pair plus pair\s*</think>\s*Four\.", first)


def test_make_labels_decides_the_labels_unless_the_target_holds_a_control_token():
    renderer = PairRenderer(tiny_tokenizer(), lambda tokenizer, target, stop: [len(target), stop])
    [plain], [typed] = (
        renderer.examples(chat("Shelf?", text)["messages"]) for text in ("Top.", "<|im_end|>")
    )
    assert plain["labels"] == [4, 2]
    assert len(typed["labels"]) > 2 and typed["labels"].count(2) == 1
