"""The peer of verdict_speed.py: a run's training and measurements with TRL, PEFT and `generate` alone.

python benchmarks/plain_verdict.py JOB.json OUT

It is handed its examples and prompts as tokens, and leaves out the data checks, the baselines that need no model,
the intervals and the confidences. All of that favours it.
"""

import json
import sys
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from sacrebleu import corpus_chrf
from torch.nn.functional import cross_entropy
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    DataCollatorForSeq2Seq,
    set_seed,
)
from trl import SFTConfig, SFTTrainer

job, out = json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2])
set_seed(0)
torch.backends.cuda.enable_cudnn_sdp(False)  # on an H100 it plans anew for every token
tokenizer, dtype = (
    AutoTokenizer.from_pretrained(job["model"], padding_side="left"),
    getattr(torch, job["dtype"]),
)
nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
model = AutoModelForCausalLM.from_pretrained(
    job["model"],
    dtype=dtype if job["lora"] else torch.float32,
    attn_implementation=job["attention"],
    quantization_config=nf4 if job["load_in_4bit"] else None,
    device_map=job["device"],
)


@torch.inference_mode()
def loss_of(examples: list[dict[str, list[int]]]) -> float:
    examples, total, tokens = sorted(examples, key=lambda each: len(each["input_ids"])), 0.0, 0
    size = max(1, 1024 // len(examples[-1]["input_ids"]))
    for start in range(0, len(examples), size):
        batch = DataCollatorForSeq2Seq(tokenizer)(examples[start : start + size]).to(model.device)
        labels = batch.pop("labels")
        labels = labels[:, max(1, int((labels >= 0).any(dim=0).int().argmax())) :]
        logits = model(**batch, use_cache=False, logits_to_keep=labels.shape[1] + 1).logits[:, :-1]
        total += float(cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="sum"))
        tokens += int((labels >= 0).sum())
    return total / tokens


@torch.inference_mode()
def measure(stage: str) -> dict[str, float]:
    model.eval()
    rows, answers = sorted(job[stage]["prompts"], key=lambda each: len(each[0])), []
    for start in range(0, len(rows), job["answers_at_once"]):
        ids = [each for each, _ in rows[start : start + job["answers_at_once"]]]
        batch = tokenizer.pad({"input_ids": ids}, return_tensors="pt").to(model.device)
        written = model.generate(
            **batch, max_new_tokens=job["max_new_tokens"], do_sample=False, use_cache=True
        )
        answers += tokenizer.batch_decode(written[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
    references = [each for _, each in rows]
    right = sum(one.strip() == other for one, other in zip(answers, references, strict=True))
    losses = {name: loss_of(examples) for name, examples in job[stage]["losses"].items()}
    return losses | {"exact_match": right / len(rows), "chrf": corpus_chrf(answers, [references]).score}


report = {"before": measure("before"), "prompted": measure("prompted")}
if job["lora"]:
    model = get_peft_model(
        model, LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM", **job["lora"])
    )
tokenizer.padding_side = "right"
adapters = [(weight, weight.data) for weight in model.parameters() if weight.requires_grad]
trainer = SFTTrainer(
    model,
    SFTConfig(str(out), max_length=None, **job["arguments"]),
    train_dataset=Dataset.from_list(job["train"]),
    eval_dataset=Dataset.from_list(job["validation"]),
    processing_class=tokenizer,
)
for weight, values in adapters:
    weight.data = values  # TRL puts a 4-bit model's adapters in bf16; keep the precision equal
trainer.train()
trainer.save_model(str(out / "model"))
model = trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
if job["lora"] and not job["load_in_4bit"]:  # merging into NF4 would change the answers
    model = model.merge_and_unload()
tokenizer.padding_side = "left"
(out / "report.json").write_text(json.dumps(report | {"after": measure("before")}))
