"""Could a library do a reader's job? Each gets files as people bring them, and is asked for every row and its line.

pip install clevercsv ijson pysubs2 python-calamine translate-toolkit xopen
python benchmarks/readers.py
"""

import gzip
import re
import tempfile
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path

import openpyxl

from ft_notebooks.data import read_data
from ft_notebooks.recipes.seq2seq import read_transcript

Rows = Sequence[tuple[int | None, str]]  # each row's line, if the reader can tell, and its last text
ONE, TWO = '{"prompt": "a", "completion": "b"}', '{"prompt": "c", "completion": "d"}'
UNIT = '<tu><tuv xml:lang="uk"><seg>Так</seg></tuv><tuv xml:lang="fr"><seg>b</seg></tuv></tu>\n'


def ours(path: Path) -> Rows:
    if path.suffix == ".srt":
        return [(None, word) for word in read_transcript(path).text.split()]
    return [(row["line"], row["messages"][-1]["content"]) for row in read_data(path).rows]


def with_clevercsv(path: Path) -> Rows:
    clevercsv, text = import_module("clevercsv"), path.read_text(encoding="utf-8")
    reader = clevercsv.reader(text.splitlines(keepends=True), clevercsv.Sniffer().sniff(text))
    rows, line = list[tuple[int, str]](), 1
    for cells in reader:
        rows += [(line, cells[-1])] if len(cells) == 2 else []
        line = reader.line_num + 1
    return rows[1:]


def with_ijson(path: Path) -> Rows:
    with path.open("rb") as file:
        return [(None, row["completion"]) for row in import_module("ijson").items(file, "item")]


def with_xopen(path: Path) -> Rows:
    with import_module("xopen").xopen(path, encoding="utf-8", threads=0) as file:
        return [(number, line.strip().split(",")[-1]) for number, line in enumerate(file, 1)][1:]


def with_toolkit(path: Path) -> Rows:
    units = import_module("translate.storage.tmx").tmxfile.parsefile(str(path)).units
    return [(unit.xmlelement.sourceline, unit.gettarget("fr")) for unit in units]


def with_calamine(path: Path) -> Rows:
    rows = import_module("python_calamine").load_workbook(path).get_sheet_by_index(0).to_python()
    return [(number, str(cells[-1])) for number, cells in enumerate(rows, 1)][1:]


def with_pysubs2(path: Path) -> Rows:
    return [
        (None, word) for cue in import_module("pysubs2").load(str(path)) for word in cue.plaintext.split()
    ]


def workbook() -> bytes:
    book = openpyxl.Workbook()
    book.active.append(["prompt", "completion"])
    book.active.append(["Which bin?", 7])
    book.active["B2"].number_format = "000"
    with tempfile.TemporaryFile() as file:
        book.save(file)
        file.seek(0)
        return file.read()


# The library's reader, the file's name and content, and the right rows.
CASES: list[tuple[Callable[[Path], Rows], str, str | bytes, Rows]] = [
    (with_clevercsv, "plain.csv", "prompt,completion\na,b\nc,d\n", [(2, "b"), (3, "d")]),
    (
        with_clevercsv,
        "commas.csv",
        "prompt;completion\nWell, why, then?;b\nOh, so, no;d\n",
        [(2, "b"), (3, "d")],
    ),
    (with_clevercsv, "quotes.tsv", 'source\ttarget\n"It is late\tb\nso go."\td\n', [(2, "b"), (3, "d")]),
    (with_clevercsv, "two_lines.csv", 'prompt,completion\n"a\nmore",b\nc,d\n', [(2, "b"), (4, "d")]),
    (with_clevercsv, "title.csv", "Made on 3 March, 2031\n\nQuestion;Answer\nWhy, then?;b\n", [(4, "b")]),
    (
        with_clevercsv,
        "speech.tsv",
        'source\ttarget\n"No," he said\tb\n"Go\td\nNow"\tf\n',
        [(2, "b"), (3, "d"), (4, "f")],
    ),
    (
        with_clevercsv,
        "stray_comma.csv",
        "prompt,completion\nWell; why,b\nSo; no, then,c\nOh; yes,d\n",
        [(2, "b"), (4, "d")],
    ),
    (with_ijson, "plain.json", f"[\n{ONE},\n{TWO}\n]", [(2, "b"), (3, "d")]),
    (with_ijson, "last_comma.json", f"[\n{ONE},\n{TWO},\n]", [(2, "b"), (3, "d")]),
    (with_xopen, "plain.csv.gz", gzip.compress(b"prompt,completion\na,b\n"), [(2, "b")]),
    (with_xopen, "unpacked_by_a_browser.csv.gz", "prompt,completion\na,b\n", [(2, "b")]),
    (with_toolkit, "plain.tmx", f"<tmx><header/><body>\n{UNIT}</body></tmx>", [(2, "b")]),
    (
        with_toolkit,
        "large.tmx",
        "<tmx><header/><body>\n" + UNIT.replace("><tuv", ">\n<tuv") * 25_000 + "</body></tmx>",
        [(2 + 3 * number, "b") for number in range(25_000)],
    ),
    (with_calamine, "leading_zeros.xlsx", workbook(), [(2, "007")]),
    (with_pysubs2, "plain.srt", "1\n00:00:01,000 --> 00:00:02,000\nHello\n", [(None, "Hello")]),
    (
        with_pysubs2,
        "times_in_speech.srt",
        "1\n00:00:01,000 --> 00:00:02,000\n0:00:05,0 0:00:09,0\n",
        [(None, "0:00:05,0"), (None, "0:00:09,0")],
    ),
    (
        with_pysubs2,
        "brackets.srt",
        "1\n00:00:01,000 --> 00:00:02,000\nif a<b and c>d\n",
        [(None, word) for word in ("if", "a<b", "and", "c>d")],
    ),
]


def outcome(read: Callable[[Path], Rows], path: Path, right: Rows) -> str:
    try:
        rows = read(path)
    except Exception as error:  # each library has errors of its own
        return f"fails ({type(error).__name__})"
    if [text for _, text in rows] != [text for _, text in right]:
        return "loses or changes text"
    wrong = sum(row != wanted for row, wanted in zip(rows, right, strict=True))
    return f"{wrong:,} of {len(right):,} lines wrong" if wrong else "right"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for theirs, name, content, right in CASES:
            path = Path(folder, name)
            path.write_bytes(content.encode() if isinstance(content, str) else content)
            library = re.sub("^with_", "", theirs.__name__)
            print(f"{name:<30}ours: {outcome(ours, path, right):<8}{library}: {outcome(theirs, path, right)}")


if __name__ == "__main__":
    main()
