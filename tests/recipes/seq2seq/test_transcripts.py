import random

import pytest

from ft_notebooks.errors import InputError
from ft_notebooks.recipes.seq2seq._transcripts import Transcript, parse_transcript, read_transcript

SRT = (
    "1\n00:00:01,000 --> 00:00:02,500\nFirst line,\nsecond line.\n\n2\n01:00:03,000 --> 01:00:04,000\nLast.\n"
)


def srt(*texts):
    return "".join(
        f"{n}\n00:00:{n:02},000 --> 00:00:{n + 1:02},000\n{text}\n\n" for n, text in enumerate(texts, 1)
    )


@pytest.mark.parametrize(
    "content",
    [
        SRT,
        SRT.replace("\n", "\r\n"),
        SRT.replace("\n", "\r"),
        SRT.replace("\n", "\r\r\n"),
        "\ufeff\n\n" + SRT.rstrip(),
        SRT.replace("\n\n", "\n"),
        SRT.replace("\n\n", "\n \n"),
        SRT.replace("line,\n", "line,\n\n"),
        SRT.replace(",500", ".5 X1:10 X2:20"),
        SRT.replace("1\n", "", 1).replace("2\n", "", 1),
        "WEBVTT - title\nKind: captions\n\nSTYLE\n::cue { color: red }\n\nNOTE two\nlines\n\n"
        "intro\n00:01.000 --> 00:02.500 line:0\nFirst line,\nsecond line.\n\nNOTE more\n\n"
        "01:00:03.000 --> 01:00:04.000\nLast.",
    ],
)
def test_layouts_of_the_same_captions(content):
    transcript = parse_transcript(content)
    assert transcript.text == "First line, second line. Last."
    assert [(cue.start_time, cue.end_time) for cue in transcript.cues] == [(1, 2.5), (3603, 3604)]


@pytest.mark.parametrize(
    ("written", "spoken"),
    [
        ('{\\an8}<font color="#fff"><B>Hi</B></font> there', "Hi there"),
        ("<v.loud Host>Hi</v><00:00:01.500><c.colorE5E5E5> there</c>", "Hi there"),
        ("<ruby>漢<rt>kan</rt></ruby>字", "漢字"),
        ("one<br>two&nbsp;three", "one two three"),
        ("if a<b and c>d, R&D &copy it", "if a<b and c>d, R&D &copy it"),
        ("&lt;i&gt; is a tag", "<i> is a tag"),
        ("this --> that", "this --> that"),
        ("1984", "1984"),
        ("NOTE the time, 10:30", "NOTE the time, 10:30"),
    ],
)
def test_markup_goes_and_speech_stays(written, spoken):
    assert parse_transcript(srt(written, "End.")).text == f"{spoken} End."


def test_rolling_captions_are_read_once_at_the_time_first_said(capsys):
    transcript = parse_transcript(
        "WEBVTT\nKind: captions\n\n"
        "00:00.000 --> 00:02.000\n \nhello<00:00:00.500><c> there</c>\n\n"
        "00:02.000 --> 00:02.010\nhello there\n \n\n"
        "00:02.010 --> 00:04.000\nhello there\nvery<00:00:02.500><c> very</c>\n\n"
        "00:04.000 --> 00:04.010\nvery very\n \n\n"
        "00:04.010 --> 00:06.000\nvery very\nvery good\n"
    )
    assert transcript.text == "hello there very very very good"
    assert transcript.times(12, 21) == (2.01, 4.0)
    assert "rolling" in capsys.readouterr().out


def test_captions_that_grow_word_by_word():
    assert (
        parse_transcript(srt("we", "we go", "we go home", "and", "and sleep")).text == "we go home and sleep"
    )


@pytest.mark.parametrize("texts", [("No.", "No.", "No."), ("Run", "Run now", "Why?", "Bees.", "Oh.")])
def test_words_really_said_twice_are_kept(texts):
    assert parse_transcript(srt(*texts)).text == " ".join(texts)


@pytest.mark.parametrize("content", ["At 10:30 we left.\n\n2\nA --> B <i>", "notes.srt", "  two\r\nlines "])
def test_plain_text_is_unchanged(content):
    assert parse_transcript(content) == Transcript(content)
    assert parse_transcript(content).times(0, 3) is None


@pytest.mark.parametrize(
    ("content", "line"),
    [
        (SRT.replace("03,000 -->", "03,000 ->"), 7),
        (SRT.replace("00:00:01,000", "00:00:0x,000"), 2),
        (SRT.replace("01:00:04", "01:00:74"), 7),
        (SRT.replace("01:00:04", "00:00:04"), 7),
        (SRT + "\n3\n01:00:0", 10),
        (SRT + "\n3\nNo timing.\n", 10),
        ("A title\n\n" + SRT, 1),
    ],
)
def test_damage_is_reported_with_its_line(tmp_path, content, line):
    path = tmp_path / "talk.srt"
    path.write_text(content, encoding="utf-8")
    with pytest.raises(InputError, match=rf"talk\.srt, line {line}:"):
        read_transcript(path)


@pytest.mark.parametrize(
    ("encoding", "speech"),
    [
        *((name, "Привіт, café") for name in ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"]),
        ("cp1252", "Voilà un café très célèbre"),
        ("cp1251", "Сьогодні ми готуємо смачний борщ разом"),
    ],
)
def test_encodings(tmp_path, encoding, speech):
    path = tmp_path / "talk.txt"
    path.write_bytes(srt(speech).encode(encoding))
    assert read_transcript(path).text == read_transcript(str(path), encoding=encoding).text == speech


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"", {}, "no speech"),
        (b"WEBVTT\n", {}, "no speech"),
        (bytes(range(32)) * 9, {}, "not text"),
        (b"fine\ncaf\xe9", {"encoding": "utf-8"}, "line 2"),
        (b"fine", {"encoding": "klingon"}, "not a text encoding"),
    ],
)
def test_unusable_files(tmp_path, content, options, message):
    (tmp_path / "talk.txt").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_transcript(tmp_path / "talk.txt", **options)


def test_a_path_is_never_taken_for_content_nor_content_for_a_path(tmp_path):
    with pytest.raises(InputError, match="missing.srt"):
        read_transcript(tmp_path / "missing.srt")
    with pytest.raises(InputError, match="parse_transcript"):
        read_transcript(SRT)


def test_each_cue_points_at_its_own_words():
    rng = random.Random(0)
    texts = [" ".join(f"w{rng.randrange(10**6)}" for _ in range(rng.randint(1, 9))) for _ in range(50)]
    transcript = parse_transcript(srt(*texts))
    assert [transcript.text[cue.start : cue.end] for cue in transcript.cues] == texts
    assert [transcript.times(cue.start, cue.end) for cue in transcript.cues] == [
        (n, n + 1) for n in range(1, 51)
    ]
