"""The kinds of model on which packs are compared with one example at a time."""

import torch
from peft import LoraConfig, get_peft_model

from ft_notebooks.adapters import lora_targets
from ft_notebooks.models import load_model
from ft_notebooks.qlora import nf4_config
from ft_notebooks.runtime import detect_runtime

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.0}
ZAMBA = {"layers_block_type": ["mamba", "hybrid"], "mamba_d_state": 8, "n_mamba_heads": 4, "chunk_size": 8}
DENSE_GRANITE = {
    **{"layer_types": ["attention"] * 2, "num_local_experts": 0, "num_experts_per_tok": 0},
    **{"logits_scaling": 4, "position_embedding_type": "rope", "shared_intermediate_size": 48},
}

# architecture, changes to its config, and why it cannot be packed
ARCHITECTURES = [
    ("llama", {}, None),
    ("llama", {"tie_word_embeddings": True}, None),
    ("qwen2", {}, None),
    ("qwen3", {"head_dim": 8}, None),
    ("mistral", {"sliding_window": 4096}, None),
    ("phi3", {}, None),
    ("phi", {}, None),
    ("olmo2", {}, None),
    ("granite", {"logits_scaling": 4.0, "attention_multiplier": 0.5}, None),
    ("granitemoehybrid", DENSE_GRANITE, None),
    ("gemma", {"head_dim": 8}, None),
    ("gemma3_text", {"head_dim": 8, "final_logit_softcapping": 0.5}, None),
    ("gpt2", {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}, None),
    ("mixtral", EXPERTS, None),
    ("mistral", {"sliding_window": 20}, "past 20 tokens"),
    ("gemma3_text", {"head_dim": 8, "sliding_window": 20}, "past 20 tokens"),
    ("gemma2", {"head_dim": 8}, "caps its attention"),
    ("gpt_oss", EXPERTS | {"head_dim": 8}, "attention sinks"),
    ("lfm2", {"layer_types": ["conv", "full_attention"]}, "affect each other"),
    ("zamba2", ZAMBA, "grouped by length"),
    ("bloom", {}, "grouped by length"),
]


def load_in(name, *, load_in_4bit, dtype=None):
    dtype = dtype or detect_runtime().dtype
    return load_model(name, dtype=dtype, quantization_config=nf4_config(dtype) if load_in_4bit else None)


def with_lora(model, dropout=0.0, targets=None):
    kind = "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    config = LoraConfig(
        r=4, lora_alpha=32, lora_dropout=dropout, target_modules=lora_targets(model, targets), task_type=kind
    )
    model = get_peft_model(model, config)
    for name, weight in model.named_parameters():
        if "lora_B" in name:  # at zero, it would hide every mistake in the gradient of A
            torch.nn.init.normal_(weight, std=0.1)
    return model
