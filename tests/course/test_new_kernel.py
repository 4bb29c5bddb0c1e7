"""The package in a notebook that is not a lesson."""

import nbformat
import pytest
from nbclient import NotebookClient


@pytest.mark.slow
def test_a_run_leaves_no_widget_in_the_saved_notebook(tiny_llama, monkeypatch):
    for name in ("HF_HUB_DISABLE_PROGRESS_BARS", "HF_DATASETS_DISABLE_PROGRESS_BARS"):
        monkeypatch.delenv(name, raising=False)
    source = f"""
import ft_notebooks as ft
rows = [dict(prompt=f"Crate {{number}}?", completion=f"Krat {{number}}") for number in range(6)]
run = ft.train(rows[:4], rows[4:], recipe="full", model={str(tiny_llama)!r}, max_steps=1, max_new_tokens=2)
run.generate("Crate?"), run.evaluate(rows[4:]), run.export("model"), ft.check_data(rows, model=run.settings.model)
"""
    theirs = "from datasets import Dataset\nDataset.from_dict({'a': [1]}).map(dict)"
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, (source, theirs))))
    NotebookClient(notebook, kernel_name="python3").execute()
    assert ["jupyter.widget-view" in str(cell.outputs) for cell in notebook.cells] == [False, True]
