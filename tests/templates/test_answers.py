"""What a model is trained to write reads back as its reference, under every template that TRL ships."""

import json
import random
import re

import pytest
from test_templates import FOLDER, TEMPLATES, sentencepiece_style, with_template
from tiny import CASES, chat, tiny_tokenizer

from ft_notebooks.checks import check_data
from ft_notebooks.errors import InputError
from ft_notebooks.generation import Generation, expected
from ft_notebooks.templates import IGNORED, ChatRenderer, load_tokenizer
from ft_notebooks.templates.answers import reader_for

UNREAD_CALLS = "deepseekv4|inkling|muse"
KINDS = {"city": "string", "code": "string", "days": "integer"}
PROPERTIES = {name: {"type": kind, "description": name} for name, kind in KINDS.items()}
SCHEMA = {
    "name": "look_up",
    "description": "Finds.",
    "parameters": {"type": "object", "properties": PROPERTIES},
}
TOOLS = [{"type": "function", "function": SCHEMA}]
CALLS = tuple(
    {"type": "function", "function": {"name": "look_up", "arguments": arguments}}
    for arguments in ({"city": "Malmö, SE", "days": 3}, {"code": "7"})
)


def read_back(tokenizer, turn, tools=None):
    """A perfect model's answer, from the tokens that it is trained on. None if the template refuses the turn."""
    renderer, reader = ChatRenderer(tokenizer), reader_for(tokenizer)
    try:
        [example] = renderer.examples(
            [*chat("Which?")["messages"], {"role": "assistant", **turn}], tools=tools
        )
    except InputError as error:
        assert "chat template" in str(error)
        return None
    start = example["labels"].count(IGNORED)
    opened, written = (
        reader.opens_reasoning(example["input_ids"][:start]),
        reader.decode(example["labels"][start:]),
    )
    written = written.removesuffix(next(filter(written.endswith, renderer.stop_tokens)))
    text, reasoning, calls = reader.read(written, True, opened, tools)
    for end in range(
        0, len(written), 1 if len(written) < 90 else 3
    ):  # a stream never shows what it would have to take back
        assert text.startswith(reader.settled(written[:end], opened, tools))
    return Generation(text, True, reasoning, calls)


def quick_or_slow(name):
    """The later editions of a family's template are left to the slow tests."""
    return pytest.param(name, marks=[pytest.mark.slow] * bool(re.search(r"_v\d+$", name)))


@pytest.mark.parametrize("name", [quick_or_slow(name) for name in TEMPLATES])
def test_a_reference_reads_back(name):
    tokenizer = with_template(name, knows_markers=len(name) % 2)
    turns = [
        ({"content": "billing"}, "billing"),
        ({"content": '{"name": "a", "parameters": {}}'}, '{"name": "a", "parameters": {}}'),
        ({"content": "Try a, f(x), g(y)."}, "Try a, f(x), g(y)."),
        ({"content": "<think>An invoice.</think>\n\nbilling"}, "billing"),
        ({"content": "billing", "reasoning_content": "An invoice."}, "billing"),
    ]
    for turn, text in turns:
        found, wanted = read_back(tokenizer, turn), expected(tokenizer, turn)
        assert found == wanted and found.answer == text and found.reasoning in ("", "An invoice.")
    code = {"content": "    s = 1\n    return s\n"}
    assert read_back(tokenizer, code) == expected(tokenizer, code)
    assert read_back(tokenizer, code).text in (
        code["content"],
        code["content"].strip(),
        code["content"].rstrip(),
    )

    for calls in (CALLS[:1], CALLS):
        turn = {"content": "", "tool_calls": [{**each, "id": f"call0000{n}"} for n, each in enumerate(calls)]}
        if (found := read_back(tokenizer, turn, TOOLS)) is None:
            continue
        try:
            assert found == expected(tokenizer, turn, TOOLS) == Generation("", True, "", calls)
        except InputError as error:
            # The oldest TRL describes fewer families.
            assert "cannot be read back" in str(error) and re.match(f"{UNREAD_CALLS}|deepseekv3$", name)


def test_unreadable_calls_are_refused_by_the_templates_name(tiny_llama):
    tokenizer = load_tokenizer(tiny_llama, chat_template=FOLDER / "muse_glimmer.jinja")
    with pytest.raises(InputError, match="muse_glimmer.jinja"):
        expected(tokenizer, {"content": "", "tool_calls": CALLS}, TOOLS)


@pytest.mark.parametrize("text", ["x", " x", "    x\n", "\tx", "\nx", "Close it with </think>, then go on."])
@pytest.mark.parametrize("make", [tiny_tokenizer, sentencepiece_style])
def test_text_comes_back_as_trained_without_the_templates_space(make, text):
    tokenizer, turn = make(), {"content": text}
    assert read_back(tokenizer, turn).text == expected(tokenizer, turn).text == text


@pytest.mark.parametrize(
    ("name", "written", "opened"),
    [
        ("qwen3", "<think>\nbilling", False),
        ("qwen3_5_think", "billing", True),
        ("gptoss", "<|channel|>analysis<|message|>billing", False),
    ],
)
def test_reasoning_that_never_closes_is_no_answer(name, written, opened):
    for stopped in (True, False):
        assert reader_for(with_template(name)).read(written, stopped, opened) == ("", "billing", ())


@pytest.mark.parametrize(
    "broken",
    ['{"name": ', "7", '{"name": 7}', '{"name": "a", "arguments": [1]}', '{"name": "\\ud800"}', "[" * 5000],
    ids=lambda text: text[:12],
)
def test_a_broken_call_stays_in_the_text_beside_a_good_one(broken):
    bad, good = (f"<tool_call>{each}</tool_call>" for each in (broken, json.dumps(CALLS[0]["function"])))
    assert reader_for(with_template("qwen2_5")).read(f"Well. {bad}{good}", True) == (
        f"Well. {bad}",
        "",
        CALLS[:1],
    )


@pytest.mark.parametrize("name", ["qwen3_5_think", "gemma4", "glm4moe", "gptoss", "lfm2_2_5", "llama3_1"])
def test_a_damaged_answer_never_raises_and_half_a_call_is_none(name):
    reader, rng = reader_for(with_template(name)), random.Random(0)
    written = reader.perfect({"content": "", "tool_calls": CALLS[:1]}, TOOLS)[1]
    assert reader.read(written[: written.index("3", written.index("days"))], False, tools=TOOLS)[2] == ()
    for _ in range(100):
        first, second = sorted(rng.choices(range(len(written)), k=2))
        damaged = written[:first] + rng.choice(["", '"', "{", "\x01", written]) + written[second:]
        json.dumps(reader.read(damaged, True, tools=TOOLS), allow_nan=False)


def test_a_new_token_that_would_not_come_back_as_typed_is_refused(tiny_llama):
    with pytest.raises(InputError, match="'Malmö'"):
        check_data(CASES / "new_tokens_accents.csv", model=tiny_llama, new_tokens=["Malmö", "Brno"])
    assert (
        check_data([chat("Malmö?", "Brno.")], model=tiny_llama, new_tokens=["Malmö", "Brno"]).rows_kept == 1
    )
    t5 = {"model": "google/flan-t5-small", "new_tokens": ["<"]}
    with pytest.raises(InputError, match="'<'"):
        check_data([chat("Small?", "a<=5")], **t5)
    assert check_data([chat("a<5?", "<")], **t5).rows_kept == 1


@pytest.mark.parametrize(
    ("name", "written"),
    [
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.",
        ),
        ("gemma4", "<|channel>thought\nHm.\n<channel|>Yes."),
    ],
)
def test_a_familys_own_way_to_reason_is_read(name, written):
    assert reader_for(with_template(name)).read(written, True) == ("Yes.", "Hm.", ())
