"""Our code for cards, on a CPU that pretends to be one: where tensors are, what waits, and which kernels."""

from unittest.mock import patch

import pytest
import torch
from pretend_card import CARD, PretendCard
from tiny import save_tiny_model, sums, tiny_tokenizer
from tiny_architectures import with_lora

from ft_notebooks import generation
from ft_notebooks.batching import Collator, attention, pack_batch
from ft_notebooks.batching.attention import attending_in_packs, placed, with_layout
from ft_notebooks.evaluation import held_out_loss
from ft_notebooks.models import load_model
from ft_notebooks.models.fused import fused_layers
from ft_notebooks.models.loss import summed_loss
from ft_notebooks.preparation import prepare_data
from ft_notebooks.recipes.long_context._evaluation import losses_by_position
from ft_notebooks.settings import Settings
from ft_notebooks.training import fit, make_trainer

EXAMPLES = [
    {"input_ids": ids, "labels": ids} for ids in ([3, 4, *range(size, 2 * size)] for size in range(8, 16))
]
PROMPTS = ["Goedemorgen", "Wat is een fiets?", "Hoe laat is het nu in Utrecht?"]


@pytest.fixture
def model():
    return with_lora(load_model(save_tiny_model("model", "qwen2", initializer_range=0.1))).eval()


@pytest.fixture
def attention_calls(monkeypatch):
    calls, usual = [], torch.nn.functional.scaled_dot_product_attention

    def noting(query, key, value, attn_mask=None, *args, **options):
        cudnn = torch.backends.cuda.cudnn_sdp_enabled()
        calls.append({"mask": attn_mask is not None, "cudnn": cudnn, **options})
        return usual(query, key, value, attn_mask, *args, **options)

    for module in (torch.nn.functional, attention, generation.decoding):
        monkeypatch.setattr(module, "scaled_dot_product_attention", noting)
    return calls


def test_the_pretence_notices_two_devices_and_waits(model):
    with PretendCard(model) as card:
        assert model.device == CARD and torch.ones(2).to(CARD).sum().item() == 2
        with pytest.raises(RuntimeError, match="two devices"):
            model(torch.tensor([[1, 2]]))
    assert card.waits == ["copy to the card", "item"]


def test_a_row_never_waits_and_takes_one_attention_call_a_layer(model, attention_calls):
    (row,) = pack_batch(Collator(0)(EXAMPLES), 1024)
    expected = summed_loss(model, Collator(0)(EXAMPLES))
    with fused_layers(model), attending_in_packs(model), PretendCard(model) as card:
        piece = placed(with_layout(row), CARD)
        attention_calls.clear(), card.waits.clear()
        loss = summed_loss(model, piece)
    assert card.waits == []
    assert [(call["mask"], call["enable_gqa"]) for call in attention_calls] == [(False, False)] * 2
    torch.testing.assert_close(loss, expected)


def test_measuring_and_answering_give_what_the_cpu_gives(model, attention_calls):
    def results():
        answers = generation.generate(model, tiny_tokenizer(), PROMPTS, max_new_tokens=6)
        return answers, held_out_loss(model, EXAMPLES), losses_by_position(model, EXAMPLES[:2]).loss

    answers, *losses = results()
    with (
        PretendCard(model),
        patch.object(generation, "decode_packed", wraps=generation.decode_packed) as rows,
    ):
        attention_calls.clear()
        found = results()
    assert rows.called and found[0] == answers and found[1:] == pytest.approx(losses, abs=1e-5)
    assert not any(call.get("enable_gqa") for call in attention_calls), "only the math kernel could do that"
    assert not any(call["cudnn"] for call in attention_calls) and torch.backends.cuda.cudnn_sdp_enabled()


def test_training_leaves_cudnn_out_too(tiny_llama, attention_calls):
    rows = sums(6)
    settings = Settings(model=tiny_llama, data=rows[:4], eval_data=rows[4:], max_steps=1, fast_path=False)
    fit(make_trainer(load_model(tiny_llama), prepare_data(settings), settings, "run"))
    assert attention_calls and not any(call["cudnn"] for call in attention_calls)


def test_decoding_that_goes_wrong_on_a_card_is_not_used(model, monkeypatch, capsys):
    monkeypatch.setattr(generation.decoding._Pass, "attend", lambda _, query, *__: 9 * query)
    with torch.no_grad(), PretendCard(model):
        assert generation._longest_written_packed(model) == 0
    assert "it chose other tokens. Answers are written without it" in str(capsys.readouterr())
