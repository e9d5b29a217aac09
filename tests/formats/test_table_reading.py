import csv
import gzip
import io
import json
import math
import random
from contextlib import nullcontext, suppress

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jagline import JaglineError
from jagline.formats import BadRows, input_files, read_table
from jagline.formats._json import parse_json

CLEAN = "name,code,price\nNA,007,1.5\nbo,010,-2\ncy,,30\n"
ROWS = [["NA", "007", "1.5"], ["bo", "010", "-2"], ["cy", "", "30"]]


@pytest.fixture
def read(tmp_path):
    def chunks(content, **options):
        path = tmp_path / "table"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        (file,) = input_files(path)
        return list(read_table(file, **options))

    return chunks


def cells(chunks, *names):
    columns = ([chunk.text(chunk.require(name)).to_pylist() for name in names or chunk.columns] for chunk in chunks)
    return [list(row) for piece in columns for row in zip(*piece, strict=True)]


def lines(chunks):
    return [line for chunk in chunks for line in chunk.lines]


def parquet_of(columns):
    buffer = io.BytesIO()
    pq.write_table(pa.table(columns), buffer)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        *(CLEAN.replace(",", separator) for separator in ["\t", ";", "|", "\x01", " , "]),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "Sales, by name\n\n" + CLEAN,
        "Sales,,\nExported,2024,\n,,\n" + CLEAN,
        "# made by a tool, version 2, in May, 2024\n" + CLEAN,
        CLEAN.replace("\n", "\n\n,,\n  \n"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("5\n", "5,,\n"),
        CLEAN.replace("name,code,price", " NAME ,Co de,Price_"),
        '"name", "code", "price"\n"NA", "007", "1.5"\n"bo","010","-2"\ncy,"",30',
    ],
)
def test_ordinary_variants_give_the_clean_rows(read, content):
    assert cells(read(content), "name", "code", "price") == ROWS


@pytest.mark.parametrize(
    ("content", "has_header"),
    [
        ("1,a\n0,b\n", False),
        ("x,red\ny,red\nx,blue\n", False),
        ("NA,3,b\n1,4,c\n", False),
        ("NA,fine\nEU,good\nNA,bad\n", False),
        ("rare,It was a fine day.\nusual,Good\nusual,Bad\n", False),
        ("label,0,1\n1,5,7\n0,2,2\n", True),
        ("title,body\nhello,there\n", True),
        ("click\n1\n0\n", True),
    ],
)
def test_a_header_is_told_from_a_first_row(read, content, has_header):
    (chunk,) = read(content)
    assert (chunk.has_header, len(chunk)) == (has_header, content.count("\n") - has_header)
    assert len(read(content, header=not has_header)[0]) == content.count("\n") - (not has_header)


@pytest.mark.parametrize("seed", range(20))
def test_rows_and_lines_equal_pythons_csv_at_any_block_size(read, seed):
    rng = random.Random(seed)
    separator, alphabet = rng.choice(",\t;"), rng.choice(["abé1 ", 'abc ,;"', 'abcdef,\t;"\n'])
    rows = [[str(n), *("".join(rng.choices(alphabet, k=rng.randrange(6))) for _ in "ab")] for n in range(40)]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator="\n")
    writer.writerow(["n", "left", "right"])
    starts = []
    for row in rows:
        starts.append(text.getvalue().count("\n") + 1)
        writer.writerow(row)
    for block_bytes in (7, 64, 1 << 20):
        chunks = read(text.getvalue(), block_bytes=block_bytes)
        assert cells(chunks) == [[cell.strip() for cell in row] for row in rows]
        assert lines(chunks) == starts


@pytest.mark.parametrize("block_bytes", [8, 1 << 20])
def test_stray_quotes_in_tab_separated_text_are_characters(read, block_bytes):
    texts = ['"Hi," she said', '"never closed', "plain", 'six 5" nails', '"open at the end']
    content = "n\ttext\n" + "".join(f"{number}\t{text}\n" for number, text in enumerate(texts))
    assert cells(read(content, block_bytes=block_bytes), "text") == [[text] for text in texts]


@pytest.mark.parametrize(("bad", "problem"), [("x,1", "2 cells"), ("x,1,2,3", "4 cells"), ('x,"1,2', "quote")])
def test_a_bad_row_names_its_line_or_is_skipped_and_counted(read, capsys, bad, problem):
    content = CLEAN.replace("bo,", f"\n{bad}\nbo,")
    with pytest.raises(JaglineError, match=f"table, line 4: .*{problem}.*--skip-bad-rows"):
        read(content)
    bad_rows = BadRows(skip=True)
    assert cells(read(content, bad_rows=bad_rows)) == ROWS
    bad_rows.report()
    assert "skipped 1 bad row:" in (notice := capsys.readouterr().err) and "table, line 4" in notice


def test_missing_and_repeated_columns_are_explained(read):
    with pytest.raises(JaglineError, match="no column named 'prize'; did you mean 'price'"):
        read(CLEAN)[0].require("prize")
    with pytest.raises(JaglineError, match="line 1: two columns are named 'name'"):
        read(CLEAN.replace("code", "name"))
    with pytest.raises(JaglineError, match="line 1: a quote in the header is not closed"):
        read(CLEAN.replace("code", '"code'), header=True)


@pytest.mark.parametrize(
    ("separator", "texts", "numbers"),
    [
        (",", ["1", "-20", "", "007"], [1, -20, math.nan, 7]),
        (",", ["1.5", "1e3", "NA", "null", "\u22122", "1.234"], [1.5, 1000, math.nan, math.nan, -2, 1.234]),
        (",", ['"1,234"', '"1,234,567.5"', "18446744073709551615"], [1234, 1234567.5, 2.0**64]),
        (";", ["1,5", "1,234", "1.234", "1.234,5", "1 234,5"], [1.5, 1.234, 1234, 1234.5, 1234.5]),
        (";", ["0.5", "1.234"], [0.5, 1.234]),
    ],
)
def test_numbers_as_people_write_them(read, separator, texts, numbers):
    content = "".join(f"{row}{separator}{text}\n" for row, text in zip("nabcdef", ["x", *texts], strict=False))
    for block_bytes in (4, 1 << 20):
        found = np.concatenate([chunk.numbers("x") for chunk in read(content, block_bytes=block_bytes)])
        np.testing.assert_array_equal(found, numbers)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("n\tx\na\t7\nb\t1,234\n", "line 3: x is '1,234', whose mark could be"),
        ("n;x\na;7\nb;1.234\n", "line 3: x is '1.234', whose mark could be"),
        ("n\tx\na\t7\nb\t1.500\n", "line 3: x is '1.500', whose mark could be"),
        ("n,x\na,7\nb,7 kg\n", "line 3: x is '7 kg', which is not a number"),
    ],
)
def test_an_ambiguous_or_unreadable_number_names_its_line(read, content, message):
    with pytest.raises(JaglineError, match=message):
        read(content)[0].numbers("x")


@pytest.mark.parametrize(
    ("trained", "later", "number"),
    [
        ("p;x\n1,5;17\n", "p,x\n2,1.234\n", None),
        ("p;x\n1,5;1.234\n", "p\tx\n2\t1.234\n", None),
        ("p,x\n2,1.234\n", "p;x\n1,5;1.234\n", None),
        ("p;x\n1,5;1.234\n", "p,x\n2,1.2340\n", 1.234),
        ("p;x\n1,5;1.234\n", 'p,x\n2,"1,234"\n', 1234),
        ("p,x\n2,1.234\n", "p;x\n1,5;1,234\n", 1.234),
        ("p,x\n2,1.234\n", "p;x\n1;1.234\n1;0,5\n", 1234),
        ("p;x\n1,5;2,5\n", "p,x\n2,1.234\n", 1.234),
    ],
)
def test_a_guess_never_gives_a_point_another_meaning_than_in_training(read, trained, later, number):
    meaning, chunk = read(trained)[0]._meaning_of_point("x"), read(later)[0]
    with nullcontext() if number else pytest.raises(JaglineError, match=r"line 2: x is '1\.234', whose point was"):
        chunk._require_meaning_of_point("x", meaning)
        assert chunk.numbers("x")[0] == number


@pytest.mark.parametrize("pair", [("0", "1"), ("-1", "+1"), ("FALSE", "true"), ("No", "Yes"), ("0.0", "1.0")])
def test_labels_in_their_usual_spellings(read, pair):
    assert read("n,y\n1,{}\n2,{}\n".format(*pair))[0].labels("y").tolist() == [0, 1]


def test_grades_are_not_advised_to_be_skipped(read):
    with pytest.raises(JaglineError, match=r"line 4: y is '2'.*--positive does$"):
        read("n,y\n1,0\n2,1\n3,2\n4,0\n5,3\n")[0].labels("y")


def test_a_rejected_cell_clears_its_row_once(read):
    bad_rows = BadRows(skip=True)
    (chunk,) = read("x,y\n1,1\noops,2\n3,\n4,0\n", bad_rows=bad_rows)
    chunk.labels("y"), chunk.numbers("x")
    assert (chunk.usable.tolist(), bad_rows.count) == ([True, False, False, True], 2)


def test_json_keeps_big_integers_and_mixed_types(read):
    rows = [
        {"id": 2**64 - 1, "mixed": 1, "tags": ["a", 2], "user": {"age": 30}},
        {"id": 2**53 + 1, "mixed": "one", "tags": "c"},
        {"ID": 7, "mixed": True, "tags": None, "user": {"age": 0.5}},
    ]
    expected = [[str(2**64 - 1), "1", "a|2", "30"], [str(2**53 + 1), "one", "c", ""], ["7", "true", "", "0.5"]]
    for content in ("\n\n".join(map(json.dumps, rows)), json.dumps(rows, indent=1)):
        assert cells(read(content), "id", "mixed", "tags", "user.age") == expected


@pytest.mark.parametrize(
    ("bad", "problem"),
    [('{"a": ', "not valid JSON"), ("[1]", "JSON object")]
    + [('{"a":' + "[" * depth + "]" * depth + "}", "nested deeper") for depth in (40, 5000)],
    ids=["cut", "array", "deep", "very deep"],
)
def test_a_bad_json_line_is_named(read, bad, problem):
    with pytest.raises(JaglineError, match=f"line 3: .*{problem}"):
        read('{"a": 1}\n\n' + bad)


def test_parquet_reads_like_text(read):
    content = parquet_of(
        {
            "id": pa.array([2**64 - 1, None], pa.uint64()),
            "whole": [123456789012.0, math.nan],
            "city": pa.array([" Oslo", None]).dictionary_encode(),
            "tags": [[1, 2], None],
            "user": [{"ok": True}, {"ok": False}],
        }
    )
    for chunks in (read(content), read(gzip.compress(content), block_bytes=1)):
        assert cells(chunks) == [[str(2**64 - 1), "123456789012", "Oslo", "1|2", "true"], ["", "", "", "", "false"]]
        assert chunks[-1].labels("user.ok")[-1] == 0 and chunks[-1].where(-1).endswith("table, row 2")
    with pytest.raises(JaglineError, match="table is cut short or damaged"):
        read(content[:-9])


def test_too_many_entries_in_a_cell_are_refused(read):
    with pytest.raises(JaglineError, match="line 2: tags has 100,001 entries"):
        read("n,tags\n1," + "a " * 100_001)[0].lists("tags", " ")


@pytest.mark.parametrize(
    "clean",
    [CLEAN.encode(), b'a\tb\n"x\ny"\t1,5\nz\t2\n', b'{"a": [1], "b": {"c": "x"}}\n{"a": 2}', parquet_of({"a": ["x"]})],
    ids=["csv", "tsv", "jsonl", "parquet"],
)
def test_garbage_ends_in_rows_or_a_jagline_error(read, clean):
    rng, loaded = random.Random(0), 0
    for _ in range(150):
        content = bytearray(clean)
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(content) + 1)
            content[at : at + rng.randrange(3)] = rng.choices(b'",;\t\n\r{}[]\\\0\xff\xc3 1a', k=rng.randrange(3))
        with suppress(JaglineError):
            for chunk in read(bytes(content), bad_rows=BadRows(skip=True), block_bytes=rng.choice([5, 999])):
                for name in chunk.columns:
                    assert len(chunk.numbers(name)) == len(chunk.lists(name, "|")) == len(chunk)
            loaded += 1
    assert loaded


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ("Report,May\ntext,label\nold,a\n", [["old", "a"]]),
        ("Text\nBy,Ann\n,\nTEXT,label\ntext,1\n", [["text", "1"]]),
        ("Sales, by name\n\ntext\nold; worn\nnew; fine\n", [["old; worn"], ["new; fine"]]),
        ('Sales\n""\ntext\nold\n', [["old"]]),
        ("text,label\n", []),
        ("old\ntext\nnew\n", [["old"], ["text"], ["new"]]),
        ("old,a\ntext,b\n", [["old", "a"], ["text", "b"]]),
    ],
)
def test_expected_names_find_the_header_and_never_drop_a_row(read, content, rows):
    assert cells(read(content, header=False, expected=["text", "label"])) == rows


def test_a_small_file_is_one_chunk_even_without_its_last_line_end(read):
    assert [len(chunk) for chunk in read("n\n" + "1234\n" * 2000 + "5")] == [2001]


def test_accents_are_one_spelling_in_every_format(read):
    apart = "cafe\u0301"
    for content in (f"a,b\n{apart},1\n", json.dumps({"a": apart}), parquet_of({"a": [[apart]]})):
        assert cells(read(content), "a") == [["caf\u00e9"]]


def test_json_that_is_no_table_keeps_text_and_limits():
    assert parse_json('{"e\\u0301": [7.0, "\\ud83d", true]}', "map") == {"\u00e9": ["7.0", "\\ud83d", True]}
    for text, problem in [("{\n]", "line 2"), ("[" * 33 + "]" * 33, "deeper"), (str([0] * 100_001), "100,001 entries")]:
        with pytest.raises(JaglineError, match=f"map.*{problem}"):
            parse_json(text, "map")
