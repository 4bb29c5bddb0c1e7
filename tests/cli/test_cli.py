"""The command line: its JSON, its exit status, and one clear message for each common mistake."""

import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from tiny import sums

import ft_notebooks as ft
from ft_notebooks.cli import main

SHORT = ["--max-steps", "2", "--batch-size", "2", "--max-eval-rows", "3", "--max-new-tokens", "4"]


def command(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *arguments], capture_output=True, encoding="utf-8", env={**os.environ, **environment}
    )


@pytest.mark.parametrize("recipe", ["full", "translation"])
def test_train_then_move_evaluate_and_generate(recipe, tiny_llama, jsonl, capsys):
    rows = [{"Vraag": f"Ящик {number}?", "Antwoord": f"Caisse {number}."} for number in range(12)]
    train, held_out = str(jsonl(rows[:6], "дані 1.jsonl")), str(jsonl(rows[6:], "held.jsonl"))
    data = ["--data", train, "--eval-data", held_out, "--columns", "source=Vraag", "target=Antwoord"]
    data += ["--source-language", "uk", "--target-language", "fr"]
    assert main(["train", recipe, "--model", tiny_llama, "--out", "my run", *data, *SHORT]) == 0
    assert "zero-shot" in capsys.readouterr().out

    shutil.move("my run", "moved")
    assert main(["evaluate", "moved", "--eval-data", held_out, "--json"]) == 0
    report = json.loads(Path("moved/report.json").read_text(encoding="utf-8"))
    assert json.loads(capsys.readouterr().out) == pytest.approx(report["after"], abs=1e-5)
    assert main(["generate", "moved", "Ящик?", "--max-new-tokens", "3"]) == 0
    assert "had not ended after 3 tokens" in capsys.readouterr().err
    assert main(["export", "moved", "--format", "merged", "--out", "shipped", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["format"] == "merged" and Path("shipped/config.json").exists()


def test_plan_answers_in_json_whether_or_not_the_run_fits(tiny_llama, capsys):
    for memory, fits in [("0.001", False), ("80", True)]:
        assert main(["plan", "full", "--model", tiny_llama, "--memory-gb", memory, "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["fits"] is fits


def test_an_argument_overrules_the_config_in_python_as_on_the_command_line(monkeypatch):
    given = []
    monkeypatch.setattr("ft_notebooks.pipeline.run_recipe", lambda recipe, settings: given.append(settings))
    Path("run.toml").write_text('profile = "full"\nseed = 3', encoding="utf-8")
    ft.train(profile="quick", config="run.toml", group_by="id")
    assert main(["train", "lora", "--profile", "quick", "--config", "run.toml", "--group-by", "id"]) == 0
    assert given == [{"profile": "quick", "seed": 3, "group_by": "id"}] * 2


def test_gpu_check_is_skipped_without_a_gpu(monkeypatch, capsys):
    for backend in ("torch.cuda", "torch.backends.mps"):
        monkeypatch.setattr(f"{backend}.is_available", lambda: False)
    assert main(["gpu-check", "full", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["status"] == "skipped"


def test_long_context_is_evaluated_with_no_training(tiny_llama, jsonl, capsys):
    rows = jsonl([{"text": "One two three four five. " * 4}])
    flags = ["--model", tiny_llama, "--backend", "transformers", "--rope-theta", "5e4", "--max-length", "300"]
    assert main(["evaluate", "long-context", "--eval-data", str(rows), *flags, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["loss"] > 0


@pytest.mark.parametrize(
    "arguments, named",
    [
        (["train", "full", "--data", "missing.jsonl"], "missing.jsonl"),
        (["train", "full", "--data", "odd.jsonl"], "colour"),
        (["train", "full", "--data", "rows.jsonl", "--columns", "prompt=Q", "completion=A"], "messages"),
        (["train", "full", "--model", "./no/such/folder"], "./no/such/folder"),
        (["train", "full", "--model", "rows.jsonl"], "is a file"),
        (["train", "full", "--model", "."], "'.'"),
        (["train", "full", "--lora-rank", "4"], "lora_rank"),
        (["train", "full", "--max-steps", "many"], "--max-steps"),
        (["train", "full", "--colour"], "--colour"),
        (["train", "full", "--profile", "huge"], "quick"),
        (["train", "baking"], "translation"),
        (["evaluate", ".", "--eval-data", "rows.jsonl"], "run.json"),
        (["generate", "nowhere", "Hi"], "does not exist"),
        (["check", "rows.jsonl", "--chat-template", "missing.jinja"], "missing.jinja"),
        (["check", "rows.jsonl", "--group-by", "customer"], "customer"),
        (["plan", "full", "--memory-gb", "-1"], "--memory-gb"),
        (["plan", "router", "--target-skip", "2"], "target_skip"),
        (["export", "nowhere", "--out", "model"], "does not exist"),
        (["export", "."], "--out"),
        (["gpu-check", "baking"], "translation"),
        ([], "COMMAND"),
    ],
)
def test_a_mistake_gets_one_message_and_status_2(arguments, named, jsonl, capsys):
    jsonl(sums(4))
    jsonl([{"colour": "red", "size": "big", "shape": "round"}], "odd.jsonl")
    assert main(arguments) == 2
    printed = capsys.readouterr()
    assert (
        printed.out == "" and printed.err.count("error:") == 1 and named in printed.err.partition("error:")[2]
    )
    assert not Path("runs").exists()


def test_a_models_own_code_needs_an_opt_in(tiny_llama, capsys):
    shutil.copytree(tiny_llama, "custom")
    Path("custom/own.py").write_text("open('ran', 'w')")
    Path("custom/config.json").write_text(
        json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}})
    )
    assert main(["train", "full", "--model", "custom"]) == 2
    assert "--trust-remote-code" in capsys.readouterr().err and not Path("ran").exists()


class PretendHub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD


@pytest.mark.slow
@pytest.mark.parametrize("model, named", [("acme/gated", "is gated"), ("acme/unknown", "was not found")])
def test_gated_and_unknown_models(model, named, jsonl):
    with ThreadingHTTPServer(("127.0.0.1", 0), PretendHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{hub.server_port}"
        result = command(
            "-m",
            "ft_notebooks",
            "check",
            jsonl(sums(2)),
            "--model",
            model,
            HF_ENDPOINT=address,
            HF_HUB_OFFLINE="0",
        )
        hub.shutdown()
    assert result.returncode == 2 and named in result.stderr and "HF_TOKEN" in result.stderr
    assert len(result.stderr.splitlines()) == 1


@pytest.mark.slow
def test_json_is_all_there_is_on_standard_output(tiny_llama):
    # cp1252 is what a pipe gets on Windows.
    result = command(
        "-m",
        "ft_notebooks",
        "train",
        "translation",
        "--model",
        tiny_llama,
        "--json",
        *SHORT,
        PYTHONIOENCODING="cp1252",
    )
    assert json.loads(result.stdout)["train"]["steps"] == 2


def test_help_and_reading_import_no_torch_and_no_jupyter():
    code = """
import contextlib, sys
from ft_notebooks import checks, cli, data

data.load_data(data.sample_path("uk_fr_test.jsonl"))
for command in ([], ["train"], ["check"]):
    with contextlib.suppress(SystemExit), contextlib.redirect_stdout(None):
        cli.main([*command, "--help"])
print({"torch", "nbdev", "IPython"} & set(sys.modules))
"""
    assert command("-c", code).stdout.strip() == "set()"


def help_of(capsys, *arguments):
    with pytest.raises(SystemExit, match="0"):
        main([*arguments, "--help"])
    return " ".join(capsys.readouterr().out.split())


def test_a_recipes_help_has_its_own_flags_and_its_profiles_defaults(capsys):
    lora, router = help_of(capsys, "train", "lora"), help_of(capsys, "train", "router")
    assert "--lora-rank N rank of each adapter (default: 32)" in lora and "--target-skip" not in lora
    assert "--target-skip" in router and "--lora-rank" not in router
    assert "--rope-theta" in help_of(capsys, "plan", "long-context")
    assert "Zamba2" not in help_of(capsys, "train", "full")
    assert "Zamba2" in help_of(capsys, "train", "full", "--profile", "full")
