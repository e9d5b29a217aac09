"""Separated text whose layout is unusual: it is read rightly, or refused with its true cause."""

import csv
import io
import json

import pandas as pd
import pytest

from jagline import JaglineError
from jagline.formats import BadRows, input_files, read_table, reading_as
from jagline.formats._sparse import read_sparse, sparse_format


@pytest.fixture
def file_of(tmp_path):
    def save(content):
        (tmp_path / "table").write_text(content)
        return next(input_files(tmp_path / "table"))

    return save


@pytest.fixture
def read(file_of):
    """The names of the columns, then the rows."""

    def table(content, columns=(), **options):
        with reading_as(columns=columns):
            chunks = list(read_table(file_of(content), **options))
        cells = [[chunk.text(name).to_pylist() for name in chunk.columns] for chunk in chunks]
        return [list(chunks[0].columns), *(list(row) for piece in cells for row in zip(*piece, strict=True))]

    return table


@pytest.mark.parametrize(
    ("header", "rows", "expected"),
    [
        ("click,bought,311,205,420_7", 2, []),
        ("click,311,205,101,99", 2, ["click"]),
        ("outcome,311,205,400.5,99", 30, []),
    ],
)
def test_a_header_may_be_mostly_numbers(read, header, rows, expected):
    body = [[str(row % 2), "1", "5", "3", "0.5"] for row in range(rows)]
    assert read("\n".join([header, *map(",".join, body)]), expected=expected) == [header.split(","), *body]


def test_a_first_row_with_one_word_among_numbers_is_still_a_row(read):
    assert read("unknown,9,5\n" + "3,9,1\n" * 30)[:2] == [["column_1", "column_2", "column_3"], ["unknown", "9", "5"]]


def test_an_index_without_a_name_loads_as_in_pandas(read, capsys):
    content = "click,shop,colour\n78659,0,south,green\n57822,1,south,green\n30708,0,north,red\n"
    frame = pd.read_csv(io.StringIO(content), dtype=str).reset_index(names="Unnamed: 0").astype(str)
    assert read(content) == [list(frame.columns), *frame.to_numpy().tolist()]
    assert "the first column is read as an index" in capsys.readouterr().err


@pytest.mark.parametrize(
    "content",
    ["click,shop\n0,south,green\n0,south,red\n1,north,red\n", '{"a": 1}\n{"a":\n2\n}\n', "click,n\n" + "good,1\n" * 3],
    ids=["short header", "json", "labels"],
)
def test_skipping_is_not_advised_where_most_rows_are_bad(file_of, content):
    with pytest.raises(JaglineError, match=r"line 2: .*would leave few or none") as caught:
        [chunk.labels("click") for chunk in read_table(file_of(content))]
    assert "--skip-bad-rows" not in str(caught.value)


@pytest.mark.parametrize("header", [None, True])
@pytest.mark.parametrize("content", ["1\t1\t8,7\n1\t2\t8,15\n", "1\t101\t8,7\n1\t102\t8,15\n"])
def test_a_first_line_of_data_is_said_to_be_no_header(file_of, read, content, header):
    with pytest.raises(JaglineError, match=r"no header.* --columns"):
        next(read_table(file_of(content), header=header)).require("user")
    rows = [line.split("\t") for line in content.splitlines()]
    assert read(content, ["user", "item", "tags"], header=header) == [["user", "item", "tags"], *rows]


def test_given_names_over_an_unknown_header_get_a_warning(read, capsys):
    read("x,y\n1,2\n3,4\n", ["a", "b"])
    assert "starts with 'x,y', which --columns makes a row" in capsys.readouterr().err


def test_typed_headers_are_found_and_give_lists(file_of):
    content = "item_id:token\tkind:token_seq\tmix:float_seq\n101\tcold sweet\t0.5 1\n102\t\t2\n"
    (chunk,) = read_table(file_of(content), header=False, expected=["item_id", "kind"])
    assert chunk.text(chunk.require("ItemID")).to_pylist() == ["101", "102"]
    assert chunk.lists(chunk.require("kind")).to_pylist() == [["cold", "sweet"], []]
    assert chunk.lists(chunk.require("mix:float_seq")).to_pylist() == [["0.5", "1"], ["2"]]


@pytest.mark.parametrize(
    "line", ["0 |w 3:0.848 4:0.968", "1 | price:0.2 age:3", "-1 2.0 'tag|user oslo |ad hat", "|w a b", "1 | 3:1 4:0.5"]
)
def test_vowpal_wabbit_lines_are_refused_by_every_reader(file_of, line):
    file = file_of(f"{line}\n" * 3)
    for reader in (read_table, sparse_format, lambda file: list(read_sparse(file, "libsvm"))):
        with pytest.raises(JaglineError, match="Vowpal Wabbit's format, which jagline does not read"):
            reader(file)


@pytest.mark.parametrize("line", ["1|good film", "1 | good film", "1 | 12:30"])
def test_bars_between_cells_are_no_vowpal_wabbit(read, line):
    assert read(f"{line}\n" * 3)[1] == [cell.strip() for cell in line.split("|")]


@pytest.mark.parametrize("block_bytes", [16, 1 << 20])
@pytest.mark.parametrize("title", ["", "Films of 1995\n\n"])
def test_double_colons_separate_cells(read, title, block_bytes):
    rows = [["1", '"Heat" (1995)', "Crime|Drama"], ["2", "Net, The", "Action|Drama"], ["3", "Babe", "Comedy|Drama"]]
    assert read(title + "\n".join(map("::".join, rows)), block_bytes=block_bytes)[1:] == rows


@pytest.mark.parametrize("content", ["1,fe80::1\n0,fe80::2\n", "address\nfe80::1\nfe80::2\n"])
def test_double_colons_within_cells_do_not(read, content):
    assert read(content)[-1][-1] == "fe80::2"


@pytest.mark.parametrize("block_bytes", [8, 1 << 20])
@pytest.mark.parametrize("title", ["", "# made in 2024\n", "The log of our shop\n\n"])
def test_white_space_separates_cells_when_something_says_so(read, title, block_bytes):
    body, table = (
        " 1  10 5\n2\t20 6\n\n3 30  7\n",
        [["user", "item", "n"], ["1", "10", "5"], ["2", "20", "6"], ["3", "30", "7"]],
    )
    assert read(f"{title}user item n\n{body}", expected=["user", "item"], block_bytes=block_bytes) == table
    assert read(title + body, ["user", "item", "n"], block_bytes=block_bytes) == table
    assert read(title + body, separator=" ", block_bytes=block_bytes)[1:] == table[1:]


@pytest.mark.parametrize("content", ["1 10 5\n2 20 6\n", "the label hides text\nwhat a dull film\nit was so good\n"])
def test_prose_and_sequences_stay_one_column(read, content):
    assert read(content, header=False, expected=["text", "label"])[1:] == [[line] for line in content.splitlines()]


def test_an_unreadable_separator_is_refused(read):
    with pytest.raises(JaglineError, match="the separator '--' cannot be read"):
        read("a--b\n", separator="--")


@pytest.mark.parametrize("block_bytes", [3, 9, 1 << 20])
@pytest.mark.parametrize("gap", ["", "\n \n"])
@pytest.mark.parametrize("empty", [",", "\t", '"",""'])
def test_empty_rows_between_others_are_kept_when_asked(file_of, read, empty, gap, block_bytes):
    content = f"a,b\n{empty}\n1,2\n{gap}{empty}\n{empty}\n3,4\n{empty}\n{gap}{empty}\n"
    content = content.replace(",", "\t") if empty == "\t" else content
    kept = read(content, keep_empty_rows=True, header=True, block_bytes=block_bytes)
    assert kept == [["a", "b"], ["", ""], ["1", "2"], ["", ""], ["", ""], ["3", "4"]]
    assert read(content, block_bytes=block_bytes) == [["a", "b"], ["1", "2"], ["3", "4"]]
    chunks = read_table(file_of(content), keep_empty_rows=True, block_bytes=block_bytes)
    shift = gap.count("\n")
    assert [line for chunk in chunks for line in chunk.lines] == [2, 3, 4 + shift, 5 + shift, 6 + shift]


def test_an_empty_first_row_is_kept_without_a_header(read):
    assert read("\t\n1\t2\n", keep_empty_rows=True)[1:] == [["", ""], ["1", "2"]]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("title", ["# exported in May\n", "Sales, by name\n\n"])
def test_a_json_array_under_a_title_names_its_line(read, title, indent):
    array = json.dumps([{"a": 1}, {"a": 2}], indent=indent)
    with pytest.raises(
        JaglineError, match=f"JSON array from line {title.count(chr(10)) + 1} on.*remove the lines above"
    ):
        read(title + array, bad_rows=BadRows(skip=True))
    assert read(array) == [["a"], ["1"], ["2"]]


def test_the_programs_own_limit_on_csv_cells_is_left_alone(read):
    limit = csv.field_size_limit()
    assert len(read(f'a,b\n1,"{"x" * (limit + 1)}\ny"\n')[1][1]) == limit + 3
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize("block_bytes", [7, 1 << 20])
@pytest.mark.parametrize("separator", [",", "\t"])
@pytest.mark.parametrize("plain_rows", [0, 1200])
def test_quotes_may_be_escaped_with_backslashes(read, separator, plain_rows, block_bytes):
    written = {
        r'"nail 5\" long"': 'nail 5" long',
        r'"size 9\""': 'size 9"',
        r'"\"a\", \"b\\c\""': r'"a", "b\c"',
        '"two\nlines \\"here\\"\nor three"': 'two\nlines "here"\nor three',
        r'"C:\new\"': "C:\\new\\",
        '"say ""hi"""': 'say "hi"',
        r"\N": r"\N",
    }
    plain = ["plain"] * (plain_rows if block_bytes > 7 else 1)
    content = "".join(f"{cell}{separator}1\n" for cell in [*plain, *written])
    rows = read(f"title{separator}click\n{content}", block_bytes=block_bytes)
    assert rows[1:] == [[cell, "1"] for cell in [*plain, *written.values()]]


@pytest.mark.parametrize("block_bytes", [9, 1 << 20])
@pytest.mark.parametrize("again", ["shop,item\n", '\ufeff"shop","item"\n', "Shop,Item\n", "shop,item\ntext,int\n"])
def test_the_headers_of_joined_files_are_no_rows(read, capsys, again, block_bytes):
    top = again if "text" in again else "shop,item\n"
    rows = read(f"{top}north,1\nshop,2\n{again}south,3\n{again}", expected=["shop", "item"], block_bytes=block_bytes)
    assert rows == [["shop", "item"], ["north", "1"], ["shop", "2"], ["south", "3"]]
    assert capsys.readouterr().err.count("repeats its header") == 1


def test_joined_files_with_their_columns_in_two_orders_are_refused(read):
    parts = ["shop,item\nnorth,1\n", "item,shop\n2,south\n"]
    with pytest.raises(JaglineError, match="line 3: the header comes again.*separate files"):
        read("".join(parts))
    assert [read(part)[1] for part in parts] == [["north", "1"], ["2", "south"]]


@pytest.mark.parametrize(
    ("lines", "are_rows"),
    [
        (["text,text,int"], False),
        (["VARCHAR(20),Nullable(String),UInt32"], False),
        (["-,,seconds"], False),
        (["the buyer,name,[s]"], True),
        (["the buyer,text,[s]"], False),
        (["string,string,int64", "-,-,ms"], False),
        (["guest,hat,7"], True),
        (["guest,text,"], True),
        (["u1,text,oops"], True),
        ([",,5"], True),
    ],
)
def test_rows_of_types_or_units_under_the_header_are_skipped(read, capsys, lines, are_rows):
    body = ["u1,hat,5", "u2,cap,6", "u3,hat,7", "u4,bag,8"]
    rows = read("\n".join(["user,item,time", *lines, *body]))
    assert list(map(",".join, rows[1:])) == lines * are_rows + body
    assert ("is read as types or units" in capsys.readouterr().err) != are_rows


@pytest.mark.parametrize(
    ("content", "has_header"),
    [
        ("cats/a.JPG,cat\ndogs/b.png,dog\n", False),
        ("the port is open again,news\nit rained all day long,weather\n", False),
        ("What did you like best?,mood\nit rained all day long,sad\n", True),
    ],
)
def test_image_files_and_prose_are_no_names(read, content, has_header):
    assert ("column_1" not in read(content)[0]) == has_header


def test_a_first_row_with_a_date_over_dates_is_no_header(read):
    assert read("u1,i1,2024-01-01\nu2,i2,2024-01-02\n")[1] == ["u1", "i1", "2024-01-01"]


def test_spaces_and_tabs_together_separate_the_columns_that_are_named(read):
    body, names = "1 7 5\t100\n2 8 4\t101\n", ["user", "item", "rating", "time"]
    table = [names, ["1", "7", "5", "100"], ["2", "8", "4", "101"]]
    assert read(body, names) == read("user item rating\ttime\n" + body, expected=names) == table
    assert read(body, ["history", "item"])[1] == ["1 7 5", "100"]


@pytest.mark.parametrize("line", ["click:1 dense:0.5 dense:0.25 1:737 2:210", "0 user:7 tag:a tag:b", "id:7 tags:1,2"])
def test_lines_of_slots_are_refused_with_their_cause(file_of, read, line):
    assert sparse_format(file_of(f"{line}\n" * 3)) is None
    with pytest.raises(JaglineError, match="lines of slot:value.*JSON Lines"):
        read(f"{line}\n" * 3)
    assert read('{"click": 1, "tag": ["a", "b"]}') == [["click", "tag"], ["1", "a|b"]]
