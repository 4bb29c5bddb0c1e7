"""`predict` keeps what is the user's, marks bad rows, and continues after a stop."""

import csv
import datetime
import gzip
import json
import shutil
import tracemalloc
import zipfile
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from openpyxl.chart import BarChart, Reference
from tiny import CASES, chat, sums

from ft_notebooks import predicting
from ft_notebooks.cli import main
from ft_notebooks.errors import InputError
from ft_notebooks.generation import Generation
from ft_notebooks.recipes import lora
from ft_notebooks.runs import load_run

SUFFIXES = ["csv", "tsv", "jsonl", "json", "xlsx", "parquet"]
SHORT = {"max_steps": 1, "max_new_tokens": 2, "prompted": False, "device": "cpu"}


@pytest.fixture(scope="module")
def run(tiny_llama, tmp_path_factory):
    return lora.train(sums(8), model=tiny_llama, out=tmp_path_factory.mktemp("run"), **SHORT)


@pytest.fixture
def asked(run, monkeypatch):
    """What the model was asked, which it says back. With KeyboardInterrupt here, it stops at the second batch."""
    prompts = []

    def say_back(model, tokenizer, batch, *_, **__):
        if KeyboardInterrupt in prompts and len(prompts) > 1:
            prompts.remove(KeyboardInterrupt)
            raise KeyboardInterrupt
        texts = [tokenizer.decode(ids).rpartition("user\n")[2].partition("<|im_end|>")[0] for ids in batch]
        prompts.extend(texts)
        return [Generation(text, True, "Hm." if text == "think" else "") for text in texts]

    monkeypatch.setattr(predicting, "generate_from_ids", say_back)
    return prompts


def write(name, text):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return name


def table(path):
    """The header and the rows, with "" for what is empty."""
    if path.suffix == ".xlsx":
        rows = list(openpyxl.load_workbook(path).active.values)
    elif path.suffix in (".csv", ".tsv"):
        with path.open(encoding="utf-8", newline="") as file:
            rows = list(csv.reader(file, delimiter="," if path.suffix == ".csv" else "\t"))
    else:
        if path.suffix == ".parquet":
            found = pq.read_table(path).to_pylist()
        else:
            text = path.read_bytes()
            found = json.loads(text) if path.suffix == ".json" else list(map(json.loads, text.splitlines()))
        names = list(max(found, key=len))
        rows = [names, *([row.get(name) for name in names] for row in found)]
    return [["" if cell is None else cell for cell in row] for row in rows]


def cells(path):
    return {
        (sheet.title, cell.coordinate): (cell.value, cell.data_type, cell.number_format)
        for sheet in openpyxl.load_workbook(path)
        for row in sheet.iter_rows()
        for cell in row
        if cell.value is not None
    }


@pytest.mark.parametrize("name, column", [("typed.xlsx", "J"), ("error_cell.xlsx", "C")])
def test_a_workbook_that_is_overwritten_only_gains_a_column(run, asked, name, column):
    path = Path(shutil.copyfile(CASES / name, name))
    path.chmod(0o600)
    before, mode = cells(path), path.stat().st_mode
    after = cells(run.predict(path, path, overwrite=True))
    assert before.items() < after.items() and path.stat().st_mode == mode
    added = {place[1]: cell[0] for place, cell in after.items() if place not in before}
    assert added == {f"{column}1": "prediction", f"{column}2": "de 5 geld", f"{column}3": "de 5 auto"}
    assert [each.name for each in Path().iterdir()] == [name]


def test_a_workbook_keeps_its_title_blank_rows_chart_and_computed_values(run, asked):
    book = openpyxl.Workbook()
    for row in [["March"], [], ["n", "prompt"], [1, "=A4&1"], [], [2, "#N/A"], [3, "<a> & b", "unnamed"]]:
        book.active.append(row)
    for place in ("D4", "H4", "A30"):
        book.active[place].number_format = "0.0"
    (chart := BarChart()).add_data(Reference(book.active, 1, 4, 1, 7))
    book.active.add_chart(chart)
    book.save("made.xlsx")
    with zipfile.ZipFile("made.xlsx") as made, zipfile.ZipFile("in.xlsx", "w") as computed:
        for name in made.namelist():
            part = made.read(name).replace(b'<c r="B4">', b'<c r="B4" t="str">')
            computed.writestr(name, part.replace(b"<v></v>", b"<v>=11</v>").replace(b"<v />", b"<v>=11</v>"))
    out = run.predict("in.xlsx", "out.xlsx")
    assert cells("in.xlsx").items() < cells(out).items()
    rows = list(openpyxl.load_workbook(out, read_only=True, data_only=True).active.values)
    assert [row[3] for row in rows[:7]] == [None, None, "prediction", "=11", None, None, "<a> & b"]
    assert rows[3][1] == "=11" and "#N/A" in rows[5][4] and cells(out)["Sheet", "D4"][1] == "s"
    with zipfile.ZipFile("in.xlsx") as old, zipfile.ZipFile(out) as new:
        assert [name for name in old.namelist() if old.read(name) != new.read(name)] == [
            "xl/worksheets/sheet1.xml"
        ]


def test_other_formats_get_a_workbooks_true_values(run, asked):
    header, first, _ = table(run.predict(CASES / "typed.xlsx", "out.csv"))
    assert header == ["id", "prompt", "amount", "day", "share", "ok", "", "note", "note", "prediction"]
    assert first[2:9] == ["1234.5678", "2031-03-04 10:30:00", "0.12345", "true", "unnamed", "n1", "n2"]
    header, first, _ = table(run.predict(CASES / "typed.xlsx", "out.parquet"))
    assert header[6:9] == ["column 7", "note", "note 9"]
    assert first[2:9] == [
        1234.5678,
        datetime.datetime(2031, 3, 4, 10, 30),
        0.12345,
        True,
        "unnamed",
        "n1",
        "n2",
    ]
    assert table(run.predict(CASES / "error_cell.xlsx", "out.jsonl"))[1] == ["de 5 geld", "#N/A", "de 5 geld"]


def test_parquet_keeps_its_types(run, asked):
    columns = {"prompt": ["a"], "small": pa.array([0.1], pa.float32()), "price": [Decimal("1.50")]}
    pq.write_table(own := pa.table(columns | {"day": [datetime.date(2031, 3, 4)]}), "in.parquet")
    assert pq.read_table(run.predict("in.parquet", "out.parquet")) == own.append_column("prediction", [["a"]])
    assert table(run.predict("in.parquet", "out.xlsx"))[1] == [
        "a",
        0.1,
        1.5,
        datetime.datetime(2031, 3, 4),
        "a",
    ]


def test_values_that_a_format_has_no_type_for_are_kept_as_text(run, asked):
    write("in.jsonl", '{"prompt": "a", "tags": {}, "n": 1e400}\n{"prompt": "b", "n": "many"}')
    for out in ("out.parquet", "out.xlsx"):
        assert table(run.predict("in.jsonl", out))[1:] == [["a", "{}", "1e400", "a"], ["b", "", "many", "b"]]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_every_row_and_column_comes_back(run, asked, suffix):
    assert table(run.predict(CASES / "repeated_column.csv", f"a.{suffix}"))[1:] == [
        ["geld", "a", "b", "geld"]
    ]
    expected = [["prompt", "prediction"], ["de 5 geld"] * 2, ["", ""], ["de 5 auto"] * 2]
    assert table(run.predict(CASES / "blank_prompt.csv", f"b.{suffix}")) == expected
    assert table(run.predict(write("in.csv", "prompt\nde 5 geld\n\nde 5 auto\n"), f"c.{suffix}")) == expected


@pytest.mark.parametrize(
    "name, text, expected",
    [
        (
            "in.csv",
            '\ufeffMarch\r\n\r\n"id";prompt;\r\n007;a;"x\r\ny"\r\n\r\n;;\r\n=1;b',
            '\ufeffMarch\r\n\r\n"id";prompt;;prediction\r\n007;a;"x\r\ny";a\r\n\r\n;;;\r\n=1;b;;b\n',
        ),
        (
            "in.tsv",
            'prompt\tsaid\na\t"Stop!"\nb\t"Go\n\n',
            'prompt\tsaid\tprediction\na\t"Stop!"\ta\nb\t"Go\tb\n\n',
        ),
        ("in.txt", "\na\n\n    b  c\n\n\n", "\na\n\n    b  c\n\n\n"),
    ],
)
def test_a_text_file_keeps_its_dialect_and_its_lines(run, asked, name, text, expected):
    assert run.predict(write(name, text), name, overwrite=True).read_bytes().decode() == expected


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_bad_rows_are_marked_and_named_and_the_others_answered(run, asked, suffix, capsys):
    long = "9 8 " * 8000
    write("in.csv", f'id,prompt\n1,a\n2,{long}\n3,b,extra\n4,"open\n5,c\n6,x,y,z\n7,d,e\n8,f\n')
    assert main(["predict", str(run.folder), "--data", "in.csv", "--out", f"out.{suffix}"]) == 0
    header, *rows = table(Path(f"out.{suffix}"))
    rows = [dict(zip(header, row, strict=True)) for row in rows]
    assert [row["prediction"] for row in rows] == ["a", "", "", "", "c", "", "", "f"]
    assert [row["id"] for row in rows if row["prediction_error"]] == ["2", "3", "4", "6", "7"]
    assert [rows[1]["prompt"], rows[3]["prompt"]] == [long, '"open']
    assert table(Path(f"out.{suffix}"))[6][:4] == ["6", "x", "y", "z"]
    said = capsys.readouterr().err
    assert [line for line in range(1, 10) if f"in.csv, line {line}:" in said] == [3, 4, 5, 7, 8]


def test_unreadable_json_and_text_are_kept_and_marked(run, asked):
    write("in.jsonl", '{"prompt": "a"}\n{"prompt": \n{"id": 2}\n7\n{"prompt": "think"}\n')
    lines = run.predict("in.jsonl", "out.jsonl").read_bytes().splitlines()
    good, cut, lost, bare, reasoned = map(json.loads, lines)
    assert good == {"prompt": "a", "prediction": "a"} and reasoned["prediction_reasoning"] == "Hm."
    assert (cut["unread"], lost["id"], bare["unread"]) == ('{"prompt":', 2, 7)
    assert all(row["prediction"] is None and row["prediction_error"] for row in (cut, lost, bare))
    written = run.predict(write("in.txt", b"a\n\xff\nb\n"), "out.txt", encoding="utf-8")
    assert [line[:6] for line in written.read_text(encoding="utf-8").splitlines()] == ["a", "#ERROR", "b"]


@pytest.mark.parametrize("source", ["in.csv", "in.jsonl"])
def test_an_answer_is_never_a_formula_and_a_number_stays_one(run, asked, jsonl, source):
    formulas, plain = ["=1+1", "+a", "-2+3", "@b", " =1", "\t=1"], ["-3", "+2.5", "-1e3", "    x = 1"]
    jsonl([{"prompt": text} for text in formulas + plain], "in.jsonl")
    write("in.csv", "\n".join(["prompt", *formulas, *plain]))
    expected = [[text, f"'{text}"] for text in formulas] + [[text, text] for text in plain]
    assert table(run.predict(source, "out.csv"))[1:] == table(run.predict(source, "out.tsv"))[1:] == expected


def stop(run, asked, *arguments, **options):
    asked[:] = [KeyboardInterrupt]
    with pytest.raises(KeyboardInterrupt):
        run.predict(*arguments, **options)
    done = len(asked)
    asked.clear()
    return done


LINES = [f"row {number}" for number in range(120)]


@pytest.mark.parametrize("out", ["out.txt", "out.xlsx"])
def test_it_continues_after_a_stop_even_in_the_middle_of_a_line(run, asked, out):
    done = stop(run, asked, write("in.txt", "\n".join(LINES)), out)
    (saved,) = Path().glob(".*/*.jsonl")
    saved.write_bytes(saved.read_bytes()[:-5])
    assert not Path(out).exists()
    path = run.predict("in.txt", out)
    assert asked == LINES[done - 1 :] and sorted(each.name for each in Path().iterdir()) == ["in.txt", out]
    found = path.read_text("utf-8").splitlines() if out == "out.txt" else [row[1] for row in table(path)[1:]]
    assert found == LINES


def test_it_never_continues_from_other_answers(run, asked):
    write("in.txt", "\n".join(LINES))
    for number, options in enumerate([{"system": "Hi"}, {"max_new_tokens": 3}]):
        stop(run, asked, "in.txt", f"{number}.txt")
        run.predict("in.txt", f"{number}.txt", **options)
        assert asked == LINES
    copy = load_run(shutil.copytree(run.folder, "copy"))
    stop(copy, asked, "in.txt", "copy.txt")
    write("copy/model/generation_config.json", '{"suppress_tokens": [7]}')
    copy.predict("in.txt", "copy.txt")
    assert asked == LINES
    stop(run, asked, "in.txt", "out.txt")
    changed = [*LINES[:50], "row 05", *LINES[51:]]
    assert (
        run.predict(write("in.txt", "\n".join(changed)), "out.txt").read_text("utf-8").splitlines() == changed
    )


@contextmanager
def full_disk(size):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    "source, out", [(CASES / "typed.xlsx", "xlsx"), *(("in.csv", each) for each in SUFFIXES)]
)
def test_a_full_disk_gets_one_message_and_loses_no_answer(run, asked, source, out):
    noise = " ".join(str(number**7 % 99991) for number in range(3000))
    write("in.csv", f"prompt,note\na,{noise}\nb,\n")
    with pytest.raises(InputError, match=f"Cannot write out.{out}.*again to continue"), full_disk(4000):
        run.predict(source, f"out.{out}")
    assert len(table(run.predict(source, f"out.{out}"))) == 3 and len(asked) == 2


def test_memory_does_not_grow_with_the_file(run, asked, monkeypatch):
    monkeypatch.setattr("ft_notebooks.data.records.BATCH_SIZE", 300_000)
    with gzip.open("in.jsonl.gz", "wt", compresslevel=1) as file:
        file.writelines([json.dumps({"prompt": "a", "note": "x" * 200_000}) + "\n"] * 50)
    run.predict([{"prompt": "a"}], "loaded.txt")
    tracemalloc.start()
    size = run.predict("in.jsonl.gz", "out.jsonl").stat().st_size
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < size / 3


def test_the_model_answers_a_conversations_last_question_and_values_are_kept(run, jsonl):
    rows = [chat("a", "b", "c") | {"n": 1.5}, chat("a", "b", "c", "its answer") | {"n": [2, None]}]
    [answer] = run.generate([rows[0]["messages"]], max_new_tokens=6)
    lines = run.predict(jsonl(rows), "out.jsonl", max_new_tokens=6).read_bytes().splitlines()
    assert list(map(json.loads, lines)) == [row | {"prediction": answer} for row in rows]


@pytest.mark.parametrize(
    ("text", "out", "message"),
    [
        ('{"vraag": "a"}', "out.csv", "no prompt was recognised among the columns 'vraag'"),
        ('{"prompt": "a", "prediction": "b"}', "out.csv", "prediction already"),
        pytest.param('{"prompt": "' + "a" * 40_000 + '"}', "out.xlsx", "more text than a cell", id="long"),
        ('{"prompt": "a"}', "out.doc", "must end in"),
        ('{"prompt": "a"}', "in.jsonl", "exists already"),
        ('{"prompt": "a"}', "in.jsonl/out.csv", "Cannot write"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(run, text, out, message):
    with pytest.raises(InputError, match=message):
        run.predict(write("in.jsonl", text), out)
    assert [path.name for path in Path().iterdir()] == ["in.jsonl"]
