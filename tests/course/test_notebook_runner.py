"""nbdev_test must be able to fail."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import nbformat
import pytest
from saved_notebooks import LESSONS, NBS

from ft_notebooks.course.notebook_runner import _shorten, main


def write(path, *sources):
    path.parent.mkdir(exist_ok=True)
    nbformat.write(
        nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(each) for each in sources]), path
    )


def test_running_nothing_fails(tmp_path):
    assert main(["--path", str(tmp_path)]) == 1
    write(tmp_path / "skipped.ipynb", "#| eval: false\nprint(1)")
    assert main(["--path", str(tmp_path)]) == 1
    assert main(["--path", "missing.ipynb"]) == 1


@pytest.mark.slow
def test_each_notebook_has_its_own_process_and_a_failure_counts(tmp_path, capsys):
    for name in "ab":
        write(
            tmp_path / "lessons" / f"{name}.ipynb",
            "import sys\nassert not hasattr(sys, 'seen')\nsys.seen = True",
            "6 * 7",
        )
    assert main(["--path", str(tmp_path), "--save"]) == 0
    assert nbformat.read(tmp_path / "lessons" / "b.ipynb", 4).cells[1].outputs[0].data["text/plain"] == "42"
    write(tmp_path / "c.ipynb", "assert 1 == 2, 'on purpose'")
    assert main(["--path", str(tmp_path)]) == 1
    printed = capsys.readouterr().out
    assert "on purpose" in printed and "2 passed, 1 failed" in printed


@pytest.mark.slow
def test_memory_is_reported_at_the_peak_and_at_the_end(tmp_path, capsys):
    write(tmp_path / "a.ipynb", "ballast = b'x' * 400_000_000", "del ballast")
    assert main(["--path", str(tmp_path)]) == 0
    peak, end = map(float, re.findall(r"([\d.]+) GB", capsys.readouterr().out))
    assert peak - end == pytest.approx(0.4, abs=0.11)


@pytest.mark.slow
def test_pages_are_kept_apart_in_a_short_run_too(tmp_path):
    for name in "abc":
        write(tmp_path / f"{name}.ipynb", "import sys\nassert not hasattr(sys, 'seen')\nsys.seen = True")
    write(tmp_path / "d.ipynb", "assert 1 == 2, 'on purpose'")
    write(tmp_path / "e.ipynb", "import os\nos._exit(0)")
    # In a process of its own, since each has one fork server, and other tests want theirs without bitsandbytes.
    command = [Path(sys.executable).with_name("nbdev_test"), "--path", tmp_path, "--short"]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert ran.returncode == 1
    assert "AssertionError: on purpose" in ran.stdout and "3 passed, 2 failed" in ran.stdout


def test_every_shortened_lesson_exists_and_sets_its_variables():
    changes = tomllib.loads((NBS / "lessons" / "short.toml").read_text(encoding="utf-8"))
    assert changes and changes.keys() <= {path.stem for path in LESSONS}
    for path in LESSONS:
        cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
        _shorten(path, cells)
        code = "\n".join(cell.source for cell in cells)
        assert all(f"\n{name} = {value}" in code for name, value in changes.get(path.stem, {}).items())


@pytest.mark.slow
def test_a_short_lesson_runs_every_cell_without_the_asserts_on_results(tmp_path, capsys):
    lesson = tmp_path / "lessons" / "a.ipynb"
    write(
        lesson, "steps = (\n    80\n)\nQUICK = steps == 80", "assert not QUICK, 'a result'", "1 / (steps - 3)"
    )
    whole, short = ["--path", str(lesson)], ["--path", str(lesson), "--short"]
    for change, arguments, failure in [
        ("steps = '2'", short, None),
        ("steps = '2'", whole, "a result"),
        ("steps = '3'", short, "ZeroDivisionError"),
        ("epochs = '2'", short, "sets epochs, and no cell does"),
    ]:
        lesson.with_name("short.toml").write_text(f"[a]\n{change}", encoding="utf-8")
        assert main(arguments) == bool(failure)
        assert (failure or "1 passed") in capsys.readouterr().out
    with pytest.raises(SystemExit):  # saved outputs come from whole runs
        main([*short, "--save"])


@pytest.mark.slow
def test_a_solution_is_run_and_checked_but_not_saved(tmp_path, capsys):
    lesson = tmp_path / "lessons" / "a.ipynb"
    check = "@ft.course.check\ndef exercise_1(answer):\n    assert answer == 42, 'it is 42.'"
    for answer in (42, 41):
        write(lesson, "import ft_notebooks as ft", "# Your answer", check)
        notebook = nbformat.read(lesson, 4)
        solution = f"<details><summary>Solution</summary>\n\n```python\nanswer = {answer}\n```\n</details>"
        notebook.cells.append(nbformat.v4.new_markdown_cell(solution))
        nbformat.write(notebook, lesson)
        assert main(["--path", str(lesson), "--save"]) == (answer != 42)
        if answer == 42:
            assert nbformat.read(lesson, 4).cells[2].outputs[0].text.startswith("Not answered yet")
    assert "Not yet: it is 42." in capsys.readouterr().out


@pytest.mark.slow
def test_a_cell_that_cannot_run_twice_is_found(tmp_path):
    write(lesson := tmp_path / "lessons" / "a.ipynb", "model = 1", "del model")
    assert [main(["--path", str(lesson), way]) for way in ("--short", "--twice")] == [0, 1]


@pytest.mark.slow
@pytest.mark.parametrize("way", [[], ["--short"]])
def test_only_the_lessons_see_a_card(tmp_path, monkeypatch, way):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    for folder, seen in [("api", ""), ("lessons", "0")]:
        write(
            tmp_path / folder / "a.ipynb", f"import os\nassert os.environ['CUDA_VISIBLE_DEVICES'] == {seen!r}"
        )
    script = "import sys; from ft_notebooks.course.notebook_runner import main; sys.exit(main())"
    assert subprocess.call([sys.executable, "-c", script, "--path", tmp_path, *way]) == 0
