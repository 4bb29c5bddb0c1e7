"""What each way of storing a run costs: its size, and how far it is from the trained model.

    python benchmarks/export_fidelity.py RUN_FOLDER

The run must be of a decoder-only model, and llama.cpp must be on PATH. Each export also answers the
held-out prompts of the run's report, in transformers or in llama.cpp with its own template and tokenizer.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

from ft_notebooks.errors import InputError
from ft_notebooks.export import Export, export_run
from ft_notebooks.export._gguf import LlamaCpp, serving
from ft_notebooks.generation import generate
from ft_notebooks.models import load_model
from ft_notebooks.runs import Run, load_run

VARIANTS: dict[str, dict[str, Any]] = {
    "merged-fp32": {"precision": "fp32"},
    "merged-bf16": {"precision": "bf16"},
    "gguf-fp16": {"format": "gguf"},
    "gguf-q8_0": {"format": "gguf", "quantize": "q8_0"},
    "gguf-q4_k_m": {"format": "gguf", "quantize": "q4_k_m"},
}


def answers(run: Run, export: Export) -> list[str]:
    prompts = [run.description["prompt_prefix"] + each["prompt"] for each in run.report["samples"]["after"]]
    limit = run.settings.max_new_tokens
    if export.format == "merged":
        return [
            each.text.strip()
            for each in generate(load_model(export.folder), run.tokenizer, prompts, max_new_tokens=limit)
        ]
    with serving(str(LlamaCpp().server), export.folder / "model.gguf", export.folder / "log") as server:
        replies = [
            server.ask("completion", prompt=server.prompt_ids(text), n_predict=limit, temperature=0)
            for text in prompts
        ]
    return [reply["content"].strip() for reply in replies]


def measure(run: Run, options: dict[str, Any], folder: Path) -> str:
    try:
        export = export_run(run, folder, tolerance=0.99, **options)
    except InputError as error:
        return str(error)
    size = sum(path.stat().st_size for path in folder.iterdir()) / 1e6
    trained = [each["output"].strip() for each in run.report["samples"]["after"]]
    same = sum(ours == theirs for ours, theirs in zip(answers(run, export), trained, strict=True))
    return (
        f"{size:,.0f} MB, difference {export.difference:.4%}, training change {export.training_change or 0:.1%}, "
        f"same token at {export.same_tokens:.1%} of {export.tokens} positions, same answer for {same} of {len(trained)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", help="a finished run")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    arguments = parser.parse_args()
    run = load_run(arguments.folder)
    for name in arguments.variants:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            print(f"{name}: {measure(run, VARIANTS[name], Path(folder))}", flush=True)


if __name__ == "__main__":
    main()
