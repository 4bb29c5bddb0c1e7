"""Losses and answers in batches against the model's own code, one example at a time."""

import importlib
import random
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest
import torch
from tiny import save_tiny_model, tiny_tokenizer
from tiny_architectures import ARCHITECTURES, load_in, with_lora

from ft_notebooks import generation
from ft_notebooks.batching import Collator
from ft_notebooks.batching.attention import placed
from ft_notebooks.constraints import Constraint
from ft_notebooks.evaluation import held_out_loss
from ft_notebooks.generation import AnswerCache, decoding, generate
from ft_notebooks.models import load_model
from ft_notebooks.recipes.router._depth import add_depth_routers, record_gates
from ft_notebooks.templates import IGNORED

PROMPTS = [
    "Say " + "la " * size + word for size, word in enumerate(["een", "twee", "drie", "vier", "vijf", "zes"])
]
EXAMPLES = [
    {"input_ids": [5, 6, 7, *range(9 * size, 11 * size)], "labels": [IGNORED] * 3 + [*range(size, 3 * size)]}
    for size in (1, 12, 4, 4, 7)
]


def lively(kind="llama", **config):
    """With large weights and an untied head, every token of the prompt has a say in the answer."""
    config = config | {"tie_word_embeddings": False}
    return load_model(save_tiny_model("model", kind, initializer_range=0.15, **config))


def assert_same_answers(model, prompts=PROMPTS, *, tokenizer=None, packed=True, max_new_tokens=5, **options):
    tokenizer = tokenizer or tiny_tokenizer()
    with (
        patch.object(generation, "decode_packed", wraps=generation.decode_packed) as packs,
        patch.object(generation, "_decoding_fault", return_value=None),  # a card's trial would hide a fault
    ):
        alone = generate(
            model, tokenizer, prompts, max_new_tokens=max_new_tokens, **options | {"batch_size": 1}
        )
        assert not packs.called
        assert generate(model, tokenizer, prompts, max_new_tokens=max_new_tokens, **options) == alone
        assert packs.called == packed
    assert len(set(alone)) > 1
    return alone


def assert_same_loss(model):
    with torch.no_grad():
        batches = (placed(Collator(0)([each]), model.device) for each in EXAMPLES)
        losses = [model.eval()(**each, use_cache=False).loss.item() for each in batches]
    counts = [len(each["labels"]) - 3 for each in EXAMPLES]
    expected = sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)
    assert held_out_loss(model, EXAMPLES, micro_batch_tokens=40) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("kind, config, reason", ARCHITECTURES, ids=[each[0] for each in ARCHITECTURES])
@pytest.mark.gpu
def test_loss_and_answers_match_for_each_architecture(kind, config, reason):
    model = lively(kind, **config)
    assert_same_loss(model)
    assert_same_answers(model, [*PROMPTS[:3], "Ящик? " * 9], packed=not reason)


@pytest.mark.parametrize("kind, config, reason", ARCHITECTURES, ids=[each[0] for each in ARCHITECTURES])
@pytest.mark.gpu
def test_beams_read_a_shared_prefix_once_and_give_the_same_answers(kind, config, reason):
    # Capped logits are so close that rounding decides between beams.
    config = {name: value for name, value in config.items() if name != "final_logit_softcapping"}
    model, prompts = lively(kind, **config), [*PROMPTS[:3], "Ящик? " * 9]
    with patch.object(generation, "_shared_prefix", wraps=generation._shared_prefix) as shared:
        assert_same_answers(model, prompts, packed=False, num_beams=2)
    assert shared.called == (not reason)


@pytest.mark.parametrize("load_in_4bit", [False, True])
@pytest.mark.gpu
def test_adapters_match(load_in_4bit):
    name = save_tiny_model("model", "qwen2", initializer_range=0.3)
    model = with_lora(load_in(name, load_in_4bit=load_in_4bit), dropout=0.5)
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(weight)
    assert_same_loss(model)
    assert_same_answers(model.train())
    assert_same_answers(model, packed=False, num_beams=3)
    assert model.training and not any("forward" in vars(layer) for layer in model.modules())


@pytest.mark.gpu
def test_16_bits_stay_close_to_fp32():
    model, tokenizer = lively(), tiny_tokenizer()
    loss, answers = held_out_loss(model, EXAMPLES), generate(model, tokenizer, PROMPTS, max_new_tokens=2)
    with patch.object(generation, "decode_packed", wraps=generation.decode_packed) as packs:
        narrow = generate(model.bfloat16(), tokenizer, PROMPTS, max_new_tokens=2)
    assert packs.called and held_out_loss(model, EXAMPLES) == pytest.approx(loss, abs=0.02)
    same = sum(ours == theirs for ours, theirs in zip(narrow, answers, strict=True))
    assert same >= 4  # near ties may flip


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.gpu
def test_answers_that_end_at_different_times_leave_the_others_alone(seed, monkeypatch):
    monkeypatch.setattr(decoding, "_SPARE", 2)
    chance, model = random.Random(seed), lively()
    model.generation_config.eos_token_id = chance.sample(range(600), 40)
    prompts = chance.choices(PROMPTS, k=3) + ["la " * chance.randint(0, 400) + "?" for _ in range(6)]
    answers = assert_same_answers(model, prompts, max_new_tokens=10, batch_size=chance.randint(4, 9))
    assert {answer.stopped for answer in answers} == {False, True}


@pytest.mark.gpu
def test_a_long_prefix_is_kept_once_and_takes_no_room_from_the_batch(monkeypatch):
    monkeypatch.setattr(decoding, "_SPARE", 2)
    monkeypatch.setattr(generation, "MOST_PROMPT_TOKENS_IN_A_BATCH", 1200)
    model, prompts = lively(), ["la " * 200 + prompt for prompt in PROMPTS]
    model.generation_config.eos_token_id = random.Random(0).sample(range(600), 40)
    with patch.object(decoding, "_step", wraps=decoding._step) as steps:
        assert_same_answers(model, prompts, max_new_tokens=10)
    [slots] = {id(call.args[1]): call.args[1] for call in steps.call_args_list}.values()
    assert slots.apart > 200 > slots.room


@pytest.fixture
def passes(monkeypatch):
    """How many tokens each forward pass of a pack has."""
    sizes, real = [], decoding.logits_at
    monkeypatch.setattr(
        decoding, "logits_at", lambda *args: sizes.append(args[1]["input_ids"].numel()) or real(*args)
    )
    return sizes


def test_no_padding_and_no_ended_answer_is_computed(passes):
    prompts = [[1, 2, 3], [1, 2, 4, 5], [1, 2, 6, 7, 8]]
    with patch.object(decoding.Drafter, "draft", return_value=()):
        generation.decode_packed(lively(), prompts, lambda prompt, answer: len(prompt + answer) == 6)
    assert passes == [2, 1 + 2 + 3, 2, 1]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.gpu
def test_drafts_and_kept_prefixes_never_change_an_answer(seed, monkeypatch):
    monkeypatch.setattr(decoding, "_SPARE", 2)
    chance, model, tokenizer = random.Random(seed), lively(), tiny_tokenizer()
    model.generation_config.eos_token_id = chance.sample(range(600), 20)
    prompts = ["la " * chance.choice([0, 30, 250, 700]) + chance.choice(PROMPTS) for _ in range(6)]
    alone = {each: generate(model, tokenizer, each, max_new_tokens=12)[0] for each in prompts}
    partly_right = [
        [each if chance.random() < 0.8 else 7 for each in answer.tokens] for answer in alone.values()
    ]
    cache = AnswerCache(([], each) for each in partly_right * 9)
    for _ in range(6):
        asked = chance.sample(prompts, chance.choice([1, 1, 2, 5]))
        found = generate(model, tokenizer, asked, max_new_tokens=12, cache=cache)
        assert [each.tokens for each in found] == [alone[each].tokens for each in asked]


def test_a_known_answer_takes_one_pass_and_a_known_prefix_is_not_read_again(passes):
    model, tokenizer = lively(), tiny_tokenizer()
    [answer] = generate(model, tokenizer, "la " * 300 + "een", max_new_tokens=8)
    cache = AnswerCache([([], answer.tokens)] * 20)
    assert generate(model, tokenizer, "la " * 300 + "een", max_new_tokens=8, cache=cache) == [answer]
    assert len(passes) == 1 and passes.pop() > 300
    generate(model, tokenizer, "la " * 300 + "twee", max_new_tokens=8, cache=cache)
    generate(model, tokenizer, ["la " * 300 + "drie", "la " * 300 + "vier"], max_new_tokens=8, cache=cache)
    assert 0 < max(passes) < 60


def test_drafting_stops_where_it_keeps_failing(passes):
    model = lively()
    prompts = [[number, number + 1] for number in range(9, 57)]
    reuse = decoding.Reuse(decoding.Drafter([([], [3] * 30)] * 50))
    decoding.decode_packed(model, prompts, lambda _, answer: len(answer) == 20, reuse=reuse)
    assert passes[0] > 10 * 48 and sum(passes[-10:]) < 1.1 * 10 * 48


def test_a_label_is_settled_by_the_token_that_tells_it_from_the_others(passes):
    labels = Constraint(labels=["krat een twee drie vier", "Ящик vijf zes la la"])
    model, tokenizer, cache = lively(), tiny_tokenizer(), AnswerCache()
    found = generate(model, tokenizer, PROMPTS[0], constraint=labels, cache=cache)
    assert len(passes) == 1 and found == generate(model, tokenizer, PROMPTS[0], constraint=labels)


def scale_adapters(model):
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data *= -3


@pytest.mark.parametrize(
    "change",
    [
        scale_adapters,
        lambda model: model.disable_adapter_layers(),
        lambda model: model.get_input_embeddings().weight[:-1].neg_(),
        lambda model: setattr(model.generation_config, "suppress_tokens", list(range(3, 590))),
        lambda model: model.get_input_embeddings().register_forward_hook(lambda *given: -given[2]),
    ],
)
@pytest.mark.gpu
def test_a_cache_notices_that_its_model_has_changed(change):
    model, tokenizer, cache = with_lora(lively()), tiny_tokenizer(), AnswerCache()
    before = generate(model, tokenizer, PROMPTS[3], max_new_tokens=6, cache=cache)
    change(model)
    after = generate(model, tokenizer, PROMPTS[3], max_new_tokens=6, cache=cache)
    assert before != after == generate(model, tokenizer, PROMPTS[3], max_new_tokens=6)


def test_one_conversation_is_one_prompt():
    model, tokenizer = lively(), tiny_tokenizer()
    conversation = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Say la"}]
    one = generate(model, tokenizer, conversation, max_new_tokens=3)
    assert one == generate(model, tokenizer, [conversation], max_new_tokens=3) and len(one) == 1


def test_a_stop_that_is_plain_text_ends_the_answer():
    model, tokenizer = lively(), tiny_tokenizer()
    first = generate(model, tokenizer, PROMPTS[:1], max_new_tokens=8)[0].text
    stop = next(letter for letter in first[2:] if letter.isascii() and letter.isalpha())
    with patch.object(generation, "stop_options", return_value={"eos_token_id": [2], "stop_strings": [stop]}):
        answers = assert_same_answers(model, max_new_tokens=8)
    assert answers[0] == generation.Generation(first.partition(stop)[0].strip(), True)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_each_answer_may_fill_the_window(kind):
    model = lively(kind, max_position_embeddings=36, head_dim=8)
    assert_same_answers(model, PROMPTS[:4], max_new_tokens=10**9, packed=kind == "llama")


def test_banned_tokens_stay_banned():
    model = lively()
    model.generation_config.suppress_tokens = list(range(3, 400))
    assert_same_answers(model, packed=False)


def test_a_models_sampling_settings_do_not_cost_it_the_packs():
    model = lively()
    vars(model.generation_config).update(do_sample=True, temperature=0.6, top_p=0.9, repetition_penalty=1.1)
    assert_same_answers(model)


def test_hooks_see_the_examples_and_nothing_else():
    model, seen = lively(), []
    with model.model.embed_tokens.register_forward_pre_hook(lambda _, ids: seen.extend(ids[0].tolist())):
        held_out_loss(model, EXAMPLES[2:4])
    assert seen == [each["input_ids"] for each in EXAMPLES[2:4]]

    assert_same_answers(add_depth_routers(model))
    with record_gates(model) as gates:
        held_out_loss(model, EXAMPLES[2:4])
    assert [each.shape for each in gates] == [(2, 11)]


@pytest.mark.parametrize("recipe", ["full", "translation"])
def test_a_run_is_measured_in_packs_before_and_after_training(recipe, tiny_llama):
    pairs = [{"en": f"Crate {number}", "nl": f"Krat {number}"} for number in range(6)]
    languages = {"source_language": "en", "target_language": "nl"}
    short = {"max_steps": 1, "max_new_tokens": 2, "activation_checkpointing": True, "device": "cpu"}
    short |= {"num_beams": 1}
    train = importlib.import_module(f"ft_notebooks.recipes.{recipe}").train
    with patch.object(generation, "decode_packed", wraps=generation.decode_packed) as packs:
        train(pairs[:4], eval_data=pairs[4:], model=tiny_llama, out="run", **languages, **short)
    assert packs.call_count == 3  # before, prompted and after


def test_threads_can_share_a_model():
    model, jobs = lively(), [PROMPTS, PROMPTS[:1]] * 3

    def answer(prompts):
        return generate(model, tiny_tokenizer(), prompts, max_new_tokens=4)

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(answer, jobs)) == [answer(PROMPTS), answer(PROMPTS[:1])] * 3
