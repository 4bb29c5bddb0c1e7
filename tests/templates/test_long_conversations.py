"""A long conversation is rendered a few turns at a time, where that gives the very same examples."""

from pathlib import Path

import pytest
import trl
from tiny import CHATML, chat, tiny_tokenizer

from ft_notebooks.checks import check_data
from ft_notebooks.templates import ChatRenderer, turns
from ft_notebooks.templates.turns import Template

NUMBERED = CHATML.replace("{{ m.role }}", "{{ m.role }} {{ loop.index }}").replace(
    "assistant{{", "assistant {{ messages | length + 1 }}{{"
)
REAL = sorted(Path(trl.__file__).with_name("chat_templates").glob("*.jinja"))


def conversation(answers):
    return chat(*(f"Turn {number}." for number in range(2 * answers)))["messages"]


def with_template(template):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    return tokenizer


@pytest.mark.parametrize(
    "template", [CHATML, NUMBERED, *REAL[::5]], ids=lambda each: getattr(each, "stem", "own")
)
def test_either_way_gives_the_same_examples(template, monkeypatch):
    tokenizer = with_template(template if isinstance(template, str) else template.read_text(encoding="utf-8"))
    messages = [{"role": "system", "content": "Count."}, *conversation(5)]
    messages[4]["weight"] = 0
    renderer = ChatRenderer(tokenizer)
    apart = renderer.examples(messages)
    monkeypatch.setattr(turns, "_FEW_ANSWERS", 1)
    assert renderer.examples(messages) == apart


def test_the_turns_rendered_grow_in_step_with_the_conversation(monkeypatch):
    rendered, render, totals = [], Template.render, []
    monkeypatch.setattr(
        Template,
        "render",
        lambda self, given, *a, **k: rendered.append(len(given)) or render(self, given, *a, **k),
    )
    renderer = ChatRenderer(tiny_tokenizer())
    for answers in (30, 300):
        rendered.clear()
        assert len(renderer.examples(conversation(answers))) == 1
        totals.append(sum(rendered))
    assert totals[1] < 11 * totals[0]


def test_a_template_that_allows_no_shortcut_has_a_stated_limit(tiny_llama, monkeypatch):
    monkeypatch.setattr(turns, "MOST_ANSWERS_APART", 18)
    report = check_data(
        [{"messages": conversation(20)}], model=tiny_llama, tokenizer=with_template(NUMBERED), max_length=9999
    )
    assert [each.kind for each in report.findings] == ["cut"] and "done for 18" in report.findings[0].message
    assert report.examples[0]["labels"].count(2) == 18
