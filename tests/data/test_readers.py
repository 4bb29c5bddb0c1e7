"""Files as people bring them: the right rows, or a message that names the cause."""

import bz2
import csv
import datetime
import gzip
import json
import lzma
import subprocess
import sys
import zipfile
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ft_notebooks.data import load_data, read_data
from ft_notebooks.data._tables import displayed
from ft_notebooks.data.records import MAX_DEPTH, MAX_ROW_SIZE
from ft_notebooks.errors import InputError
from ft_notebooks.settings import DataOptions

INPUTS = Path(__file__).parents[1] / "inputs"
EXPECTED = [json.loads(line) for line in (INPUTS / "expected.jsonl").read_text(encoding="utf-8").splitlines()]
ONE, TWO = '{"prompt": "a", "completion": "b"}', '{"prompt": "c", "completion": "d"}'
BOTH = [("a", "b"), ("c", "d")]


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def read(source, **options):
    """Each row's texts, its line, and each finding's kind and line."""
    loaded = read_data(source, DataOptions(**options))
    texts = [row["text"] or tuple(turn["content"] for turn in row["messages"]) for row in loaded.rows]
    return texts, list(loaded.rows["line"]), [(finding.kind, finding.line) for finding in loaded.findings]


# Cases with arguments are about length or overlap, which reading does not judge.
@pytest.mark.parametrize(
    "case", [c for c in EXPECTED if "answers" in c and "args" not in c], ids=lambda c: c["file"]
)
def test_ordinary_inputs(case):
    loaded = read_data(INPUTS / case["file"])
    turns = [turn for row in loaded.rows for turn in row["messages"]]
    assert [turn["content"].strip() for turn in turns if turn["role"] == "assistant"] == case["answers"]
    assert set(case.get("finding_lines", [])) <= {finding.line for finding in loaded.findings}


@pytest.mark.parametrize(
    ("content", "lines", "findings"),
    [
        (f"{ONE}\r{TWO}\r", [1, 2], []),
        (f"{ONE},\n\n\ufeff{TWO}\n\x1a", [1, 3], []),
        (f"{ONE}{TWO}\n", [1, 1], []),
        (f"[{ONE}, {TWO}]", [1, 2], []),
        (f"[{ONE}]\n[{TWO}]\n", [1, 2], []),
        (f"[\n {ONE},\n\n {TWO},\n]\n", [2, 4], []),
        (f'{{\n"prompt": "a",\n"completion": "b"\n}}\n{TWO}', [1, 5], []),
        (f'{{"version": 2, "data": [\n{ONE},\n{TWO}]}}', [2, 3], []),
        (f'{{"train": [{ONE}, {TWO}], "test": [{ONE}]}}', [1, 2], [("skipped", 1)]),
        ('{"prompt": {"0": "a", "1": "c"}, "completion": {"0": "b", "1": "d"}}', [1, 2], []),
        (f"```json\n{ONE}\n{TWO}\n```", [2, 3], [("skipped", 1), ("skipped", 4)]),
        (f"// export\n[\n{ONE},\n{TWO}\n]", [3, 4], [("skipped", 1)]),
        (f'{{"prompt": "x\n{ONE}\n{TWO}\n', [2, 3], [("broken", 1)]),
        (f'{ONE}\n42\n"loose"\n{TWO}', [1, 4], [("broken", 2), ("broken", 3)]),
        (f'[\n{ONE},\n{TWO},\n{{"prompt": "cu', [2, 3], [("broken", 4)]),
        (f"[\n{ONE},\n{TWO}\n", [2, 3], [("broken", None)]),
    ],
)
def test_json_layouts(content, lines, findings):
    assert read(write("rows.json", content)) == (BOTH, lines, findings)


def test_a_broken_array_names_the_line():
    with pytest.raises(InputError, match=r"rows.json, line 3: not valid JSON"):
        read(write("rows.json", f'[\n{ONE},\n{{"prompt": "a" "completion": "b"}},\n{TWO}\n]'))


def test_json_numbers_keep_their_spelling():
    spellings = ["1.50", "1e3", "-0", "12345678901234567890123", "true"]
    content = "".join(f'{{"prompt": "?", "completion": {number}}}\n' for number in spellings)
    assert [answer for _, answer in read(write("rows.jsonl", content))[0]] == spellings


@pytest.mark.parametrize(
    ("content", "lines", "findings"),
    [
        (" PROMPT \tCompletion\ra\tb\rc\td\r", [2, 3], []),
        ("sep=|\nprompt|completion\na|b\nc|d", [3, 4], []),
        ('prompt, completion\na, "b"\n"c" , d\n', [2, 3], []),
        ("Text\nMade on 3 March, 2031\n;\nQuestion;Answer;;\na;b;;\n;;\nc;d\n", [5, 7], [("skipped", 1)]),
        ("prompt,completion\na,b\nprompt,completion\nc,d\n", [2, 4], [("skipped", 3)]),
        ("prompt,completion\na,b\nwell, why?,so\nc,d\n", [2, 4], [("broken", 3)]),
        ('prompt,completion\na,b\nc,d\ne,"cut sho', [2, 3], [("broken", 4)]),
        (",prompt,completion\n0,a,b\n1,c,d\n2,e\n", [2, 3], [("empty", 4)]),
    ],
)
def test_table_layouts(content, lines, findings):
    assert read(write("rows.csv", content)) == (BOTH, lines, findings)


@pytest.mark.parametrize(
    "content, answer, findings",
    [
        ('source\ttarget\na\t"Stop!"\n', '"Stop!"', [("quotes", 2)]),
        ('source\ttarget\na\t"Stop, thief!"\n', "Stop, thief!", [("quotes", 2)]),
        ('source\ttarget\na\t"""Stop!"""\n', '"Stop!"', []),
        ('"source"\t"target"\n"a"\t"Stop!"\n', "Stop!", []),
    ],
)
def test_a_tsv_keeps_the_quotes_that_no_program_added(content, answer, findings):
    assert read(write("rows.tsv", content)) == ([("a", answer)], [2], findings)


def test_quotes_in_an_unquoted_tsv_do_not_swallow_rows():
    rows = [('"It is late', "Il est tard"), ('so go."', "alors pars."), ('"No," he said', '"Non'), ("a", "b")]
    content = "source\ttarget\n" + "".join("\t".join(row) + "\n" for row in rows)
    assert read(write("rows.tsv", content)) == (rows, [2, 3, 4, 5], [("quotes", 2)])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Vraag;Antwoord\na;b\n", r"'Vraag', 'Antwoord'.*columns=.*\(--columns "),
        ("prompt,completion,completion\na,b,c\n", "2 columns called 'completion'"),
        ('prompt,completion\na,"b\nc,d\n', "line 2: a quote opens a cell"),
        ("<!DOCTYPE html><html>", "web page"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1", "Save it as xlsx"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\x01\0\0", "not text"),
        (b"PK\x03\x04 cut", "not a readable workbook"),
        (b"PAR1\x15 cut", "not a readable Parquet"),
        (gzip.compress(b"prompt,completion\na,b\n")[:-9], "cut short"),
        ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=range(10),
)
def test_unusable_files(content, message):
    with pytest.raises(InputError, match=f"rows.csv.*{message}"):
        read(write("rows.csv", content))


def test_table_options():
    write("pairs.txt", "a\tb\nc\td\n")
    with pytest.raises(InputError, match="header_row="):
        read("pairs.txt")
    assert read("pairs.txt", header_row=0, columns={"prompt": "1", "completion": "2"}) == (BOTH, [1, 2], [])
    write("rows.dat", "prompt~answer\nQ~A\na~b\nc~d\n")
    assert (
        read("rows.dat", separator="~", header_row=2, columns={"prompt": "q", "completion": "a"})[0] == BOTH
    )


def test_a_long_cell_leaves_the_csv_module_as_it_was():
    limit = csv.field_size_limit()
    assert read(write("rows.csv", f"prompt,completion\n{'a' * 300_000},b\n"))[0] == [("a" * 300_000, "b")]
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize("name", ["rows.txt", "rows.json", "rows.csv", "rows.xlsx", "rows"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress, bz2.compress, lzma.compress])
def test_content_decides_the_format(name, pack):
    for content in (f"{ONE}\n{TWO}\n", "prompt,completion\na,b\nc,d\n"):
        assert read(write(name, pack(content.encode())))[0] == BOTH


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Où est la clé ? Très près, à côté.", "cp1252"),
        ("Eén café, twee ideeën", "cp1252"),
        ("It’s “fine” – €5", "cp1252"),
        ("Größe und Übermaß", "cp850"),
        ("Où est la clé ? Très près, à côté.", "mac-roman"),
        ("Zażółć gęślą jaźń", "cp1250"),
        ("Příliš žluťoučký kůň", "cp1250"),
        ("Çalışma masası üstünde değil", "cp1254"),
        ("Її ґанок є біля річки", "cp1251"),
        ("Где лежит клей? На верхней полке", "koi8-r"),
        ("Где лежит клей? На верхней полке", "cp866"),
        ("Де клей? На полиці", "utf-16-le"),
        ("Which shelf?", "utf-16-be"),
        ("Which shelf?", "utf-32-le"),
    ],
)
def test_a_guessed_encoding_is_right_and_reported(text, encoding):
    content = f"prompt\tcompletion\n{text}\tb\n".encode(encoding)
    assert read(write("rows.tsv", content)) == ([(text, "b")], [2], [("encoding", None)])


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Πού είναι η κόλλα; Στο πάνω ράφι.", "cp1253"),
        ("איפה הדבק? על המדף העליון", "cp1255"),
        ("أين الغراء؟ على الرف العلوي", "cp1256"),
        ("のりはどこですか。一番上の棚にあります。", "cp932"),
        ("胶水在哪里？在最上面的架子上。", "gb18030"),
        ("膠水在哪裡？在最上面的架子上。", "big5"),
        ("풀은 어디에 있나요? 맨 위 선반에 있어요.", "cp949"),
    ],
)
def test_other_scripts_are_read_by_guess_or_by_name(text, encoding):
    write("rows.tsv", f"prompt\tcompletion\n{text}\tb\n".encode(encoding))
    assert read("rows.tsv") == ([(text, "b")], [2], [("encoding", None)])
    assert read("rows.tsv", encoding=encoding) == ([(text, "b")], [2], [])


def test_a_late_accent_still_decides_the_encoding():
    content = (
        "prompt,completion\n" + "Un chocolat pour la dame ?,Tout de suite\n" * 13_000 + "Un café ?,Voilà\n"
    )
    assert read(write("rows.csv", content.encode("cp1252")))[0][-1] == ("Un café ?", "Voilà")


@pytest.mark.parametrize(("text", "encoding"), [("Да", "cp1251"), ("Příliš žluťoučký kůň", "iso8859-2")])
def test_a_guess_from_too_little_shows_what_it_read_and_can_be_overruled(text, encoding):
    write("rows.tsv", f"prompt\tcompletion\n{text}\tb\n".encode(encoding))
    loaded = read_data("rows.tsv")
    [finding] = loaded.findings
    assert loaded.rows[0]["messages"][0]["content"] in finding.message and "--encoding" in finding.message
    assert read("rows.tsv", encoding=encoding) == ([(text, "b")], [2], [])


def test_a_damaged_byte_costs_one_row():
    header, row, damaged = b"prompt,completion\n", "Де клей?,Там\n".encode(), b"a\xff,b\n"
    assert read(write("late.csv", header + row * 2000 + damaged))[2] == [("bad_text", 2002)]
    assert read(write("cut.csv", header + row + row[:-2]))[2] == [("bad_text", 3)]
    # Near the start it leaves the encoding in doubt, which is said.
    assert read(write("early.csv", header + row + damaged))[2] == [("encoding", None)]
    assert read("early.csv", encoding="utf-8") == ([("Де клей?", "Там")], [2], [("bad_text", 3)])


@pytest.mark.parametrize(
    ("name", "answers"),
    [
        ("48_polish_cp1250.csv", ["Dziękuję, dobrze.", "Tak, mam świeże."]),
        ("49_greek_iso8859-7.csv", ["Στο πάνω ράφι.", "Με λένε Άννα."]),
    ],
)
def test_short_legacy_files(name, answers):
    assert [answer for _, answer in read(INPUTS / name)[0]] == answers


def test_a_byte_order_mark_overrules_the_option():
    content = "prompt,completion\nOù ?,Là\n"
    for encoding in ("utf-8-sig", "utf-16"):
        assert read(write("rows.csv", content.encode(encoding)), encoding="cp1251") == (
            [("Où ?", "Là")],
            [2],
            [],
        )


def workbook(name, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(name)
    return name


def test_workbook():
    rows = [
        ["Export"],
        [],
        [None, "Question", "Answer"],
        [None, "a", 3],
        [],
        [None, "b", "#REF!"],
        [None, "c", 0.1 + 0.2],
    ]
    workbook("rows.csv", Notes=[["Read me"]], Data=rows, Empty=[])
    findings = [("skipped", None), ("skipped", 1), ("broken", 6)]
    assert read("rows.csv") == ([("a", "3"), ("c", "0.3")], [4, 7], findings)


def test_several_likely_sheets_need_a_choice():
    workbook(
        "rows.xlsx", Train=[["prompt", "completion"], *BOTH], Test=[["prompt", "completion"], ["e", "f"]]
    )
    for options in ({}, {"sheet": "Dev"}):
        with pytest.raises(InputError, match=r"(?=.*--sheet).*'Train', 'Test'"):
            read("rows.xlsx", **options)
    assert read("rows.xlsx", sheet="test")[0] == [("e", "f")]


MOMENT = datetime.datetime(2031, 3, 4, 15, 5, 9)


@pytest.mark.parametrize(
    ("value", "code", "shown"),
    [
        (42, "000", "042"),
        (2.675, "0.00", "2.68"),
        (1234.5, '#,##0.00\\ "kg"', "1,234.50 kg"),
        (-1234.5, "[$€-2]#,##0_);[Red]([$€-2]#,##0)", "(€1,235)"),
        (0.125, "0.0%", "12.5%"),
        (1000.0, "0.00E+00", "1.00E+03"),
        (3.0, "General", "3"),
        (True, "General", "TRUE"),
        ("a_x000D_\nb", "@", "a\nb"),
        (MOMENT, "dd/mm/yyyy", "04/03/2031"),
        (MOMENT, "[$-409]dddd, mmmm d", "Tuesday, March 4"),
        (MOMENT, 'yyyy\\-mm\\-dd"T"hh:mm:ss', "2031-03-04T15:05:09"),
        (MOMENT.time(), "h:mm AM/PM", "3:05 PM"),
        (datetime.datetime(2031, 3, 4), "mm-dd-yy", "2031-03-04"),
        (datetime.timedelta(hours=26, minutes=5), "[h]:mm:ss", "26:05:00"),
    ],
)
def test_cells_read_as_displayed(value, code, shown):
    assert displayed(value, code) == shown


def test_parquet_calls_do_not_gain_each_others_arguments():
    rows = [
        json.loads(line) for line in (INPUTS / "21_tool_calls.jsonl").read_text(encoding="utf-8").splitlines()
    ]
    pq.write_table(pa.Table.from_pylist(rows), "rows.parquet")
    assert list(load_data("rows.parquet")["messages"]) == [row["messages"] for row in rows]


def test_text_rows():
    write("notes.txt", "\none\ntwo\n \nthree\n")
    assert read("notes.txt") == (["one\ntwo", "three"], [2, 5], [])
    assert read("notes.txt", text_rows="line")[:2] == (["one", "two", "three"], [2, 3, 5])
    assert read("notes.txt", text_rows="file")[0] == ["one\ntwo\n \nthree"]
    assert read(write("lines.txt", "[Music]\nb\u2028c\n\n"))[0] == ["[Music]", "b\u2028c"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("letter.txt", "Hi, Ben\nThe gate is oiled.\nSee you"),
        ("faq.md", "|Question|Answer|\n|-|-|\n|Bin?|007|"),
    ],
)
def test_prose_is_not_taken_for_a_table(name, text):
    assert read(write(name, text))[0] == text.split("\n")


def tmx(units, srclang="*all*", doctype='<!DOCTYPE tmx SYSTEM "tmx14.dtd">'):
    body = "".join(
        "<tu>"
        + "".join(f'<tuv xml:lang="{code}"><seg>{text}</seg></tuv>' for code, text in unit.items())
        + "</tu>\n"
        for unit in units
    )
    return f'<?xml version="1.0"?>\n{doctype}\n<tmx><header srclang="{srclang}"/><body>\n{body}</body></tmx>'


def test_tmx():
    units = [{"fr-FR": "Oui &amp; <bpt>&lt;b></bpt><hi>non</hi>", "UK-ua": "Так"}, {"uk": "Ні"}]
    rows = [("Translate from Ukrainian to French:\nТак", "Oui & non")]
    for encoding in ("utf-8", "utf-16"):
        assert read(write("a.tmx", tmx(units).encode(encoding))) == (
            rows,
            [4],
            [("ignored", 4), ("empty", 5), ("languages", None)],
        )
    assert read(write("a.xml", tmx(units, "fr")))[0] == [
        ("Translate from French to Ukrainian:\nOui & non", "Так")
    ]
    assert read("a.xml", source_language="uk")[0] == rows


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (tmx([{"en": "Yes", "de": "Ja"}]), "'English', 'German'.*source_language=.*target_language="),
        (tmx([{"uk": "&a;", "fr": "b"}], doctype='<!DOCTYPE tmx [<!ENTITY a "aaaa">]>'), "entities"),
        (tmx([{"uk": "&a;", "fr": "b"}], doctype='<!DOCTYPE tmx [<!ENTITY a SYSTEM "a.txt">]>'), "entities"),
        (tmx([{"uk": "&nbsp;", "fr": "b"}]), "line 4: not valid XML"),
        (tmx([{"uk": "a & b", "fr": "b"}]), "line 4: not valid XML"),
        (tmx([{"uk": "<hi>" * 200, "fr": "b"}]), "nested past the limit"),
        ('<?xml version="1.0"?><xliff/>', "not TMX"),
    ],
    ids=range(7),
)
def test_unusable_tmx(content, message):
    with pytest.raises(InputError, match=message):
        read(write("a.tmx", content))


def test_aligned_files():
    uk, fr = write("corpus.fr-uk.uk", "Так\n\nНі\nЩо\n\n"), write("corpus.fr-uk.fr", "Oui\r\n\r\n\r\nQuoi")
    rows = [(f"Translate from Ukrainian to French:\n{a}", b) for a, b in [("Так", "Oui"), ("Що", "Quoi")]]
    expected = (rows, [1, 4], [("empty", 3)])
    assert read([fr, uk], target_language="French") == expected
    assert read([uk, fr])[:2] == read(".")[:2] == expected[:2]
    texts, _, findings = read([fr, uk])
    assert texts[0] == ("Translate from French to Ukrainian:\nOui", "Так") and ("languages", None) in findings
    unnamed = [Path(uk).rename("left.txt"), Path(fr).rename("right.txt")]
    languages = {"source_language": "uk", "target_language": "fr"}
    assert read(unnamed, aligned=True, **languages) == read(unnamed, translate=True, **languages) == expected
    assert read(unnamed)[0] == ["Так", "Ні\nЩо", "Oui", "Quoi"]
    assert read([write("a.tgt", "b\nd"), write("a.src", "a\nc")])[0] == BOTH


def test_aligned_files_must_match():
    with pytest.raises(InputError, match="a.uk has 2 lines but a.fr has 1"):
        read([write("a.uk", "Так\nНі\n"), write("a.fr", "Non\n\n")])
    with pytest.raises(InputError, match="exactly two"):
        read("a.uk", aligned=True)


def test_a_million_token_conversation_is_within_the_limit():
    text = "слово " * 1_000_000
    row = json.dumps({"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": "b"}]})
    assert read(write("rows.json", f"[{row}]"))[0] == [(text, "b")]


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("a.jsonl", '{"text": "'),
        ("a.json", '[{"text": "'),
        ("a.csv", 'prompt,completion\na,"'),
        ("a.txt", ""),
        ("a.tmx", "<tmx><body><tu><tuv><seg>"),
    ],
)
def test_an_endless_row_is_refused_before_its_end(name, start):
    # The damaged tail would give another message if reading went on past the limit.
    content = gzip.compress(start.encode()) + gzip.compress(b"a" * 1_000_000) * 80 + b"\x1f\x8b cut"
    with pytest.raises(InputError, match=f"limit of {MAX_ROW_SIZE:,} characters"):
        read(write(name + ".gz", content))


def test_an_endless_workbook_row_is_refused():
    with zipfile.ZipFile(
        workbook("a.xlsx", Data=BOTH), "a", zipfile.ZIP_DEFLATED, compresslevel=1
    ) as archive:
        archive.writestr("xl/worksheets/sheet2.xml", b"a" * (MAX_ROW_SIZE + 2_000_000))
    with pytest.raises(InputError, match="over the limit"):
        read("a.xlsx")


@pytest.mark.parametrize("depth", [MAX_DEPTH + 1, 100_000])
@pytest.mark.parametrize("layout", ["{}\n{}", "[{},\n{}]"])
def test_deep_nesting_is_refused(depth, layout):
    with pytest.raises(InputError, match=f"line 2: .*{MAX_DEPTH} levels"):
        read(write("a.json", layout.format(ONE, '{"text": "a", "meta": ' + "[" * depth + "]" * depth + "}")))


def test_reading_imports_no_model_library_and_cleans_up():
    script = (
        "import sys; from ft_notebooks.data import load_data; rows = load_data([{'text': 'a'}]);"
        "assert not {'torch', 'transformers'} & set(sys.modules); print(rows.cache_files[0]['filename'])"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.strip().endswith(".arrow")
    assert sys.platform == "win32" or not Path(done.stdout.strip()).parent.exists()
