"""Finding a chunk's column by what it holds."""

import pytest

from jagline import JaglineError
from jagline.formats import BadRows, input_files, read_table
from jagline.formats._roles import ITEM, USER, is_position


def first_chunk(path, text):
    path.write_text(text)
    (file,) = input_files([str(path)])
    return next(read_table(file, bad_rows=BadRows()))


def test_a_chosen_name_comes_first_and_has_no_stand_in(tmp_path):
    chunk = first_chunk(tmp_path / "log.csv", "Session,User ID,buyer\n1,2,3\n")
    assert USER.find(chunk) == "User ID"
    assert USER.find(chunk, "Buyer") == USER.find(chunk, trained="buyer") == "buyer"
    assert USER.find(chunk, trained="shopper") == "User ID"
    with pytest.raises(JaglineError, match=r"no column named 'byer'.*Correct --user-column"):
        USER.find(chunk, "byer")
    assert ITEM.find(chunk) is None
    with pytest.raises(JaglineError, match=r"no column named 'item'.*Name it with --item-column"):
        ITEM.require(chunk)


def test_json_rows_may_lack_a_chosen_key(tmp_path):
    chunk = first_chunk(tmp_path / "log.jsonl", '{"user": 1}\n')
    assert USER.find(chunk, "buyer") is None
    with pytest.raises(JaglineError, match="no column named 'buyer'"):
        USER.require(chunk, "buyer")


def test_positions_are_told_from_names():
    names = ["column_2", "Column 10", "column", "columns", None]
    assert list(map(is_position, names)) == [True, True, False, False, False]
