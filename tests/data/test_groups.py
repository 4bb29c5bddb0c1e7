"""`group_by` carries a column of the user's rows into the stored rows, and gives it no other role."""

import pytest

from ft_notebooks.data import iter_rows, load_data, read_data, read_held_out
from ft_notebooks.errors import InputError
from ft_notebooks.settings import DataOptions

CHAT = [{"role": "user", "content": "Tea?"}, {"role": "assistant", "content": "Yes."}]
SHAPES = [
    {"messages": CHAT},
    {"question": "Tea?", "answer": "Yes."},
    {"article": "Tea?", "summary": "Yes."},
    {"text": "Tea is served."},
    {"en": "Tea?", "nl": "Thee?"},
    {"prompt": "Tea?", "chosen": "Yes.", "rejected": "No."},
]


@pytest.mark.parametrize("column", ["customer", "document", "source", "input", "label", "de"])
@pytest.mark.parametrize("row", SHAPES)
def test_the_group_is_carried_and_plays_no_other_role(row, column):
    options = {"preferences": "chosen" in row, "source_language": "en" if "en" in row else None}
    rows = [row | {column: cell} for cell in ("Acme ", 0, " ", None)]
    loaded = read_data(rows, DataOptions(group_by=column.upper(), **options))
    assert list(loaded.rows["group"]) == ["Acme", "0", None, None] and not loaded.findings
    plain = read_data([row] * 4, DataOptions(**options)).rows
    assert [each | {"group": None} for each in iter_rows(loaded.rows)] == list(iter_rows(plain))
    assert [(each["used"]["group"], each["unused"]) for each in loaded.columns] == [(column, [])]


def test_a_file_without_the_column_is_refused(tmp_path):
    with pytest.raises(InputError, match="no column 'video'. Its columns are 'question', 'answer'"):
        load_data(SHAPES[1:2], group_by="video")
    (tmp_path / "notes.txt").write_text("Oil the gate.")
    with pytest.raises(InputError, match="no named columns"):
        load_data(tmp_path / "notes.txt", group_by="video")


def test_loaded_rows_keep_their_groups_and_need_none():
    rows = load_data([{"messages": CHAT, "video": "v1"}], group_by="video")
    assert load_data(rows)[0] == load_data(rows, group_by="video")[0] == rows[0]
    bare = rows.remove_columns("group")
    assert load_data(bare)[0] == next(iter_rows(bare)) == rows[0] | {"group": None}
    with pytest.raises(InputError, match="no column 'video'"):
        load_data(bare, group_by="video")


def test_held_out_rows_need_no_group():
    held_out = read_held_out(SHAPES[:1], DataOptions(group_by="video"))
    assert held_out.rows[0]["group"] is None
