"""The choice of device and precision, on pretended hardware, and the checks on settings."""

import pytest
import torch

from ft_notebooks.errors import InputError
from ft_notebooks.runtime import detect_runtime
from ft_notebooks.settings import LoraSettings


@pytest.fixture
def pretend(monkeypatch):
    def pretend(hardware):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: hardware in ("A100", "T4"))
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda: hardware)
        monkeypatch.setattr(
            torch.cuda,
            "is_bf16_supported",
            lambda including_emulation=True: including_emulation or hardware == "A100",
        )
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: hardware == "Apple")

    return pretend


@pytest.mark.parametrize(
    "hardware, device, precision",
    [("A100", "cuda", "bf16"), ("T4", "cuda", "fp16"), ("Apple", "mps", "fp32"), ("CPU", "cpu", "fp32")],
)
def test_the_hardware_decides(pretend, hardware, device, precision):
    pretend(hardware)
    runtime = detect_runtime()
    assert (runtime.device, runtime.precision) == (device, precision)
    assert hardware in str(runtime) and precision in str(runtime)


@pytest.mark.parametrize("hardware, wish", [("T4", {"precision": "bf16"}), ("CPU", {"device": "cuda"})])
def test_what_the_hardware_lacks_is_refused(pretend, hardware, wish):
    pretend(hardware)
    with pytest.raises(InputError, match="Choose from"):
        detect_runtime(**wish)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"max_steps": 2.5}, "a whole number"),
        ({"max_steps": True}, "a whole number"),
        ({"learning_rate": float("nan")}, "finite"),
        ({"learning_rate": "1e-4"}, "a number"),
        ({"lora_dropout": 1}, "below 1"),
        ({"epochs": 1, "max_steps": 5}, "not both"),
        ({"learningrate": 1}, "Did you mean 'learning_rate'"),
    ],
)
def test_bad_settings_are_named(change, message):
    with pytest.raises(InputError, match=message):
        LoraSettings().replace(**change)
