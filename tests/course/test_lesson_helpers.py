"""What a learner meets: the checks, the stop button and the diagrams."""

import io
import os
import weakref

import matplotlib.pyplot as plt
import pytest
from draw_diagrams import DIAGRAMS, FOLDER, picture
from PIL import Image
from saved_notebooks import LESSONS, code_cells

from ft_notebooks.course import check, diagram, start_lesson
from ft_notebooks.errors import InputError


@pytest.mark.parametrize(
    ("answers", "said"),
    [
        ({}, "Not answered yet: define x in the cell above."),
        ({"x": 0}, "Not yet: try 1."),
        ({"x": 1}, "Right."),
        ({"x": "1"}, "Not yet: checking your answer raised TypeError: bad operand type for abs(): 'str'"),
    ],
)
def test_a_check_says_how_the_answer_did(answers, said):
    exec("def test(x):\n    assert abs(x) == 1, 'try 1.'", answers := dict(answers))
    assert check(answers["test"]) == said


@pytest.mark.parametrize(
    ("code", "shown", "traceback"),
    [
        ("raise KeyboardInterrupt", "Run this cell again", False),
        ("from ft_notebooks.settings import Settings; Settings(batch_size=0)", "must be at least 1", False),
        ("from ft_notebooks.settings import Settings; Settings().seed = 1", "settings.replace(", True),
        ("model", "run the cells above", True),
    ],
)
def test_a_stop_or_bad_input_gives_advice_and_still_fails_the_cell(
    monkeypatch, tmp_path, capsys, code, shown, traceback
):
    shells = pytest.importorskip("IPython.core.interactiveshell").InteractiveShell
    monkeypatch.setattr(os, "environ", dict(os.environ))
    shell = shells(ipython_dir=str(tmp_path), user_ns={})
    monkeypatch.setattr("IPython.get_ipython", lambda: shell)
    start_lesson()
    assert not shell.run_cell(code).success
    printed = capsys.readouterr().out
    assert shown in printed and ("Traceback" in printed) == traceback


def test_a_stopped_cell_holds_on_to_no_model(monkeypatch, tmp_path):
    shells = pytest.importorskip("IPython.core.interactiveshell").InteractiveShell
    monkeypatch.setattr(os, "environ", dict(os.environ))
    shell = shells(ipython_dir=str(tmp_path), user_ns={"model": set()})
    monkeypatch.setattr("IPython.get_ipython", lambda: shell)
    start_lesson()
    model = weakref.ref(shell.user_ns["model"])
    result = shell.run_cell("def fit(model):\n    raise KeyboardInterrupt\nfit(model)")
    shell.run_cell("model = None")
    assert result.error_in_exec.__traceback__ and model() is None


@pytest.mark.parametrize("name", DIAGRAMS)
def test_a_diagram_is_used_has_its_own_ground_and_holds_its_words(name):
    assert any(f'diagram("{name}")' in cell for path in LESSONS for cell in code_cells(path))
    DIAGRAMS[name]()
    figure = plt.gcf()
    figure.draw_without_rendering()
    corners = [each.get_window_extent().corners() for each in figure.axes[0].texts if each.get_text()]
    assert figure.get_facecolor()[3] == 1 and all(figure.bbox.count_contains(each) == 4 for each in corners)
    plt.close(figure)


@pytest.mark.parametrize("name", DIAGRAMS)
def test_a_diagram_is_shown_from_a_small_file_of_the_size_that_the_script_draws(name, monkeypatch):
    shown = []
    monkeypatch.setattr(pytest.importorskip("IPython.display"), "display", shown.append)
    diagram(name)
    [image] = shown
    assert "image/png" in image._repr_mimebundle_()[0] and len(image.data) < 20_000
    assert Image.open(io.BytesIO(image.data)).size == picture(name).size
    assert len(list(FOLDER.iterdir())) == len(DIAGRAMS)


def test_an_unknown_diagram_names_the_others():
    with pytest.raises(InputError, match="training loop"):
        diagram("loop")
