"""Plans, their advice, and runs that consult them."""

import json
from functools import cache

import pytest
import torch
from tiny import save_tiny_model, sums

from ft_notebooks.errors import InputError
from ft_notebooks.planning import plan, preflight
from ft_notebooks.preparation import prepare_data
from ft_notebooks.recipes import RECIPES, find_recipe, full
from ft_notebooks.training import make_trainer
from ft_notebooks.training.trainers import ChatTrainer

GIB = 2**30 / 1e9
PUBLISHED_COUNTS = {
    "Qwen/Qwen3-0.6B": 596_049_920,
    "Qwen/Qwen3-4B-Instruct-2507": 4_022_468_096,
    "ibm-granite/granite-4.0-350m": 352_379_904,
    "google/flan-t5-base": 247_577_856,
    "HuggingFaceTB/SmolLM-135M-Instruct": 134_515_008,
    "HuggingFaceTB/SmolLM2-135M-Instruct": 134_515_008,
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": 1_711_376_384,
    "Qwen/Qwen2.5-1.5B-Instruct": 1_543_714_304,
    "Qwen/Qwen2.5-7B-Instruct": 7_615_616_512,
    "meta-llama/Meta-Llama-3-8B-Instruct": 8_030_261_248,
    "Zyphra/Zamba2-1.2B-instruct": 1_215_064_704,
    "google/flan-t5-small": 76_961_152,
    "google/t5gemma-s-s-ul2-it": 312_517_632,
}


@pytest.fixture(autouse=True)
def _no_hub_and_no_gpu(monkeypatch):
    def local_only(model, **options):
        if model in PUBLISHED_COUNTS or model == "nobody/nothing":
            raise InputError(f"The model {model!r} was not found.")
        return real(model, **options)

    real = preflight.load_config
    monkeypatch.setattr(preflight, "load_config", local_only)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)


@cache
def profile_plan(recipe, profile):
    return plan(recipe, profile=profile)


@pytest.mark.parametrize(
    ("recipe", "profile"), [(name, each) for name in RECIPES for each in find_recipe(name).profiles]
)
def test_every_profile_fits_its_card_with_no_download(recipe, profile):
    made = profile_plan(recipe, profile)
    assert "bundled" in str(made)
    if profile != "quick":
        assert made.fits and made.device == "cuda" and "gpu-check" in str(made)
    whole = made.parameters - PUBLISHED_COUNTS[made.model]
    if recipe == "full":
        assert whole == 0 and made.trainable_parameters == made.parameters
    elif not getattr(find_recipe(recipe).profiles[profile], "trained_modules", ()):
        assert whole == made.trainable_parameters


def test_cards_and_precisions():
    assert (
        profile_plan("full", "full").memory_gb == 24 and profile_plan("translation", "full").memory_gb == 16
    )
    assert profile_plan("router", "full").trainable_parameters == 209_784_832
    assert [profile_plan(name, "t4").precision for name in ("full", "seq2seq")] == ["fp16", "fp32"]
    assert plan("seq2seq", memory_gb=16, precision="fp16").precision == "fp32"
    assert profile_plan("full", "quick").device == "cpu" and "GPU" not in str(profile_plan("full", "quick"))


def test_memory_gb_means_a_gpu_unless_the_device_is_named(tiny_llama):
    assert plan("full", model=tiny_llama, memory_gb=8).device == "cuda"
    laptop = plan("full", model=tiny_llama, memory_gb=8, device="cpu", precision="fp32")
    assert (laptop.device, laptop.precision, laptop.memory_gb, laptop.notes) == ("cpu", "fp32", 8, [])
    assert json.loads(json.dumps(laptop.to_dict()))["total_gb"] == sum(laptop.parts_gb.values())


def test_the_cards_that_are_here_are_the_ones_planned_for(tiny_llama, monkeypatch):
    pretended = {
        "is_available": lambda: True,
        "is_bf16_supported": lambda **_: False,
        "get_device_name": lambda *_: "Old card",
        "device_count": lambda: 2,
        "get_per_process_memory_fraction": lambda card: 1.0,
        "current_device": lambda: 0,
        "mem_get_info": lambda card: ([5e9, 11e9][card], 11e9),  # another program has 2 GB of the first
        "memory_reserved": lambda card: [4e9, 0][card],
        "memory_allocated": lambda card: [3e9, 0][card],  # and another model of ours has 3
    }
    for name, function in pretended.items():
        monkeypatch.setattr(torch.cuda, name, function)
    machine = preflight.machine_for(24, "full", "auto", "auto", None)
    assert (machine.precision, machine.memory_gb) == ("fp16", 17)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    assert preflight._memory("cuda") == 6e9


def test_a_containers_limit_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(
        preflight, "_CONTAINER_LIMITS", [tmp_path / "v2", tmp_path / "v1", tmp_path / "absent"]
    )
    (tmp_path / "v2").write_text("max\n")
    (tmp_path / "v1").write_text("50000000\n")
    assert preflight._this_machine("cpu", "auto").memory_gb == 0.05


@pytest.mark.parametrize(("card", "tokens"), [(12, 21_848), (80, 342_733)])
def test_unsloths_published_contexts_fill_their_cards(card, tokens):
    every_layer = {"trained_modules": (), "lora_targets": None, "optimizer": "adamw_8bit"}
    made = plan("long-context", profile="full", backend="unsloth", max_length=tokens, **every_layer)
    training = made.total_gb - made.parts_gb.get("measuring", 0)  # their figures are for training alone
    assert training == pytest.approx(card * GIB, rel=0.1)
    assert "main memory" in str(made)


@pytest.mark.parametrize(
    ("recipe", "memory_gb", "settings", "changed"),
    [
        (
            "full",
            20,
            {"activation_checkpointing": False, "micro_batch_tokens": 4096},
            ["activation_checkpointing", "micro_batch_tokens"],
        ),
        ("full", 19, {"optimizer": "adamw_torch_fused"}, ["micro_batch_tokens", "optimizer"]),
        ("translation", 12, {"load_in_4bit": False}, ["load_in_4bit"]),
        ("seq2seq", 4, {}, ["micro_batch_tokens", "max_length", "max_target_length"]),
    ],
)
@pytest.mark.slow
def test_following_the_advice_makes_it_fit(recipe, memory_gb, settings, changed):
    before = plan(recipe, profile="full", memory_gb=memory_gb, **settings)
    assert not before.fits and list(before.changes) == changed
    assert all(f"--{name.replace('_', '-')}" in " ".join(before.advice) for name in changed)
    after = plan(recipe, profile="full", memory_gb=memory_gb, **settings | before.changes)
    assert after.fits and not after.advice and f"{after.total_gb:.1f} GB" in before.advice[-1]


def test_no_change_is_offered_when_none_would_do():
    made = plan("full", profile="full", memory_gb=8)
    assert not made.fits and not made.changes and "smaller model" in made.advice[0]


@pytest.mark.parametrize(
    ("recipe", "options", "message"),
    [
        ("fool", {}, "no recipe"),
        ("full", {"profile": "huge"}, "no profile"),
        *[
            ("full", {"memory_gb": bad}, "memory_gb")
            for bad in (0, -1, float("nan"), float("inf"), "16", True)
        ],
        ("full", {"max_lenght": 5}, "max_length"),
        ("full", {"device": "tpu"}, "no device"),
        ("full", {"memory_gb": 8, "precision": "fp8"}, "no precision"),
        ("full", {"model": "nobody/nothing"}, "not found"),
        ("full", {"revision": "v2"}, "not found"),  # bundled shapes are not another revision's
        ("full", {"optimizer": "adamw_9bit"}, "optimizer"),
        ("translation", {"lora_targets": ["q"]}, "no layer 'q'"),
        ("seq2seq", {"model": "Qwen/Qwen2.5-7B-Instruct"}, "decoder-only"),
        ("router", {"model": "google/flan-t5-small"}, "encoder-decoder"),
    ],
)
def test_bad_input(recipe, options, message):
    with pytest.raises(InputError, match=message):
        plan(recipe, **options)


def test_planning_draws_no_random_numbers(tiny_llama):
    state = torch.get_rng_state()
    plan("translation", model=tiny_llama), plan("router", model=tiny_llama)
    assert torch.equal(state, torch.get_rng_state())


def test_a_plan_reads_no_tokenizer_and_leaves_warnings_about_adapters_to_the_run(tmp_path, capsys):
    folder = save_tiny_model(tmp_path / "m", "mixtral", num_local_experts=2, num_experts_per_tok=1)
    for file in (tmp_path / "m").iterdir():
        if file.name != "config.json":
            file.unlink()
    capsys.readouterr()
    assert plan("lora", model=folder, load_in_4bit=True).trainable_parameters > 0
    assert capsys.readouterr().out == ""


def train(model, **settings):
    return full.train(sums(4), sums(5)[4:], model=model, max_steps=1, max_new_tokens=1, out="run", **settings)


@pytest.mark.parametrize(
    ("memory", "asked", "expected"), [(64e9, None, False), (1e8, None, True), (1e8, False, False)]
)
def test_checkpointing_is_on_only_when_memory_needs_it(
    tiny_llama, monkeypatch, capsys, memory, asked, expected
):
    monkeypatch.setattr(preflight, "_memory", lambda _: memory)
    settings = full.PROFILES["quick"].replace(model=tiny_llama, data=sums(4), activation_checkpointing=asked)
    arguments = make_trainer(full.load_base(settings), prepare_data(settings), settings, "run").args
    assert (
        bool(getattr(arguments, "activation_checkpointing", None) or arguments.gradient_checkpointing)
        == expected
    )
    assert ("Gradient checkpointing is on" in capsys.readouterr().out) == expected


def test_a_run_is_warned_by_its_longest_example_and_goes_on(tiny_llama, monkeypatch, capsys):
    monkeypatch.setattr(preflight, "_memory", lambda _: 1e8)
    run = train(tiny_llama)
    said, longest = (
        capsys.readouterr().out,
        max(prepare_data(run.settings.replace(data=sums(4), eval_data=sums(1))).train["tokens"]),
    )
    assert f"up to {longest} tokens" in said and "will probably not fit" in said
    assert run.report["train"]["steps"] == 1 and run.settings.activation_checkpointing is None


def test_a_plan_that_cannot_be_made_blocks_nothing(tiny_llama, monkeypatch, capsys):
    monkeypatch.setattr(preflight, "total_gb", lambda job: {}["no such layer"])
    assert train(tiny_llama).report["train"]["steps"] == 1
    assert "goes on without a plan" in capsys.readouterr().out


def test_a_run_that_runs_out_of_memory_gives_advice(tiny_llama, monkeypatch):
    # No address space is this large, so the real allocator refuses at once and nothing is used.
    monkeypatch.setattr(ChatTrainer, "micro_batch_loss", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(InputError, match=r"^The run ran out of memory \(OOM\). The estimate was [\d.]+ GB"):
        train(tiny_llama)


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("MPS backend out of memory (MPS allocated: 17.9 GB)"),
        RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes."),
        MemoryError(),
    ],
    ids=["cuda", "cublas", "mps", "windows", "python"],
)
def test_each_way_of_running_out_gets_the_plans_advice(error):
    settings = full.PROFILES["quick"].replace(max_length=2048)
    machine = preflight.machine_for(24, "quick", "auto", "auto", 80)
    made = preflight.job_without_weights(
        preflight.find_config(settings)[0], settings, machine, (2048, 0), None
    )
    with pytest.raises(InputError, match="--activation-checkpointing"), preflight.out_of_memory_advice(made):
        raise error


def test_other_errors_pass_through():
    with pytest.raises(RuntimeError, match="shapes"), preflight.out_of_memory_advice(None):
        raise RuntimeError("mat1 and mat2 shapes cannot be multiplied")


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_t4_profile_has_public_data_and_takes_about_a_quarter_of_an_hour(recipe):
    settings = find_recipe(recipe).profiles["t4"]
    source = settings.data[0] if isinstance(settings.data, list | tuple) else settings.data
    assert isinstance(source, str) and "/" in source
    assert 12 < profile_plan(recipe, "t4").minutes < 18 and profile_plan(recipe, "quick").minutes is None


def test_the_time_grows_with_the_steps_and_needs_their_number():
    short, long = (plan("lora", profile="t4", max_steps=steps).minutes for steps in (1000, 2000))
    assert 1.5 < long / short < 2 and plan("lora", profile="t4", epochs=1).minutes is None
