"""Seeded properties: what is written is read back, and damage never escapes as another error."""

import csv
import gzip
import io
import json
import random
from xml.sax.saxutils import escape

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ft_notebooks.data import _formats, iter_rows, read_data
from ft_notebooks.errors import InputError

PIECES = [
    *",;|\t\n\"'\\{}[]<>&# ",
    "NA",
    "null",
    "007",
    "1.50",
    "é",
    "Ї",
    "漢",
    "🙂",
    "\u2028",
    "\x85",
    "word",
]
FORMATS = ["jsonl", "json", "csv", "tmx", "xlsx", "parquet"]


def random_pairs(rng):
    def text():
        return "".join(rng.sample(PIECES, rng.randrange(6)) + ["x"] + rng.sample(PIECES, rng.randrange(6)))

    return [(text(), text()) for _ in range(rng.randrange(1, 12))]


def as_file(pairs, kind, rng):
    """The pairs as bytes, with a random choice of whatever the format leaves open."""
    rows = [{"prompt": prompt, "completion": completion} for prompt, completion in pairs]
    binary, text = io.BytesIO(), io.StringIO()
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), binary, row_group_size=3)
    elif kind == "xlsx":
        book = openpyxl.Workbook()
        for row in [("Prompt", "Completion"), *pairs]:
            book.active.append(row)
        book.save(binary)
    elif kind == "csv":
        text.write(rng.choice(["", "An export, of sorts\n\n"]))
        quoting = rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
        # A cell with both a tab and a line break can look exactly like two rows of an unquoted TSV.
        is_ambiguous = any("\t" in cell and "\n" in cell for pair in pairs for cell in pair)
        separator = rng.choice(",;|" if is_ambiguous else ",;|\t")
        writer = csv.writer(text, delimiter=separator, quoting=quoting, lineterminator="\n")
        writer.writerows([("Prompt", "COMPLETION"), *pairs])
    elif kind == "tmx":
        unit = '<tu><tuv xml:lang="uk"><seg>{}</seg></tuv><tuv xml:lang="fr"><seg>{}</seg></tuv></tu>\n'
        text.write(
            "<tmx><body>" + "".join(unit.format(escape(a), escape(b)) for a, b in pairs) + "</body></tmx>"
        )
    elif kind == "json":
        json.dump(rng.choice([rows, {"data": rows}]), text, indent=rng.choice([None, 2]))
    else:
        text.writelines(json.dumps(row, ensure_ascii=False) + "\n" * rng.randint(1, 2) for row in rows)
    lines = text.getvalue().replace("\n", rng.choice(["\n", "\r\n", "\r"]))
    return binary.getvalue() or lines.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-32"]))


def pairs_of(loaded):
    rows = iter_rows(loaded.rows)
    return [(row["source"] or row["messages"][0]["content"], row["messages"][1]["content"]) for row in rows]


@pytest.mark.parametrize("kind", FORMATS)
def test_what_is_written_is_read_back(kind, tmp_path):
    for seed in range(40):
        rng = random.Random(seed)
        pairs = random_pairs(rng)
        path = tmp_path / f"rows.{rng.choice([kind, 'txt', 'dat'])}"
        path.write_bytes(rng.choice([bytes, gzip.compress])(as_file(pairs, kind, rng)))
        loaded = read_data(path)
        expected = [(a.strip(), b.strip()) for a, b in pairs] if kind == "tmx" else pairs
        assert (pairs_of(loaded), loaded.rows_read) == (expected, len(pairs)), seed


@pytest.mark.parametrize("kind", FORMATS)
def test_damage_gives_findings_or_an_input_error(kind, tmp_path):
    for seed in range(60):
        rng = random.Random(seed)
        content = bytearray(as_file(random_pairs(rng), kind, rng))
        for _ in range(rng.randint(1, 3)):
            start = rng.randrange(len(content) + 1)
            content[start : start + rng.choice([0, 1, 1, 5, 10_000])] = rng.randbytes(rng.randrange(2))
        path = tmp_path / f"rows.{kind}"
        path.write_bytes(content)
        try:
            loaded = read_data(path)
        except InputError as error:
            assert str(path) in str(error), seed
        else:
            assert loaded.rows_read - len(list(iter_rows(loaded.rows))) <= len(loaded.findings), seed


def test_an_array_reads_the_same_wherever_the_window_ends(tmp_path, monkeypatch):
    pairs = random_pairs(random.Random(0))
    rows = [
        {"prompt": prompt, "completion": completion, "ok": False, "n": -1.5e30}
        for prompt, completion in pairs
    ]
    path = tmp_path / "rows.json"
    path.write_text(json.dumps(rows, indent=1), encoding="utf-8")
    for size in range(1, 120):
        monkeypatch.setattr(_formats, "HEAD_SIZE", size)
        loaded = read_data(path)
        assert (pairs_of(loaded), loaded.findings) == (pairs, [])
        assert list(loaded.rows["line"]) == list(range(2, 6 * len(pairs), 6))


def test_any_json_row_is_kept_or_explained():
    keys = "messages role content prompt completion text translation uk fr tool_calls function name arguments"
    keys = [*keys.split(), "type", "tools", "history", "system"]

    def value(rng, depth):
        kind = rng.randrange(3 if depth else 1)
        if kind == 0:
            return rng.choice(
                [None, "", "a", "user", "assistant", "tool", "{", "[1]", "\ud83d", 1, 2.5, True]
            )
        items = [value(rng, depth - 1) for _ in range(rng.randrange(4))]
        return items if kind == 1 else {rng.choice(keys): item for item in items}

    for seed in range(300):
        rng = random.Random(seed)
        call = {"role": "assistant", "content": "b", rng.choice(keys): value(rng, 3)}
        chat = {"messages": [{"role": "user", "content": "a"}, call], rng.choice(keys): value(rng, 3)}
        pair = {"prompt": "a", "completion": "b", rng.choice(keys): value(rng, 3)}
        try:
            loaded = read_data([chat, pair, value(rng, 4)])
        except InputError as error:
            assert " (--" in str(error), seed
            continue
        assert loaded.rows_read == 3
        assert {*loaded.rows["line"], *(finding.line for finding in loaded.findings)} >= {1, 2, 3}, seed
        assert all(type(turn["content"]) is str for row in loaded.rows for turn in row["messages"] or ()), (
            seed
        )
