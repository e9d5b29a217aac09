import random
import re

import pytest

from jagline import JaglineError
from jagline.formats import BadRows, input_files
from jagline.formats._sparse import read_sparse, sparse_format


@pytest.fixture
def file_of(tmp_path):
    def save(content):
        (tmp_path / "rows").write_bytes(content.encode())
        return next(input_files(tmp_path / "rows"))

    return save


def rows_of(file, format, *names, **options):
    chunks = read_sparse(file, format, **options)
    pieces = ([chunk.columns[name].to_pylist() for name in names] for chunk in chunks)
    return [row for piece in pieces for row in zip(*piece, strict=True)]


def test_comments_qid_index_zero_crlf_and_no_final_newline_parse(file_of):
    file = file_of("# made by: a tool\r\n+1 qid:7 0:1 3:-.5e1 # doc: 9\r\n\r\n-1\r\n 0\t2:3.#x\r\n5:1")
    assert sparse_format(file) == "libsvm"
    assert rows_of(file, "libsvm", "label", "group", "index", "value") == [
        ("+1", "7", [0, 3], [1, -5]),
        ("-1", "", [], []),
        ("0", "", [2], [3]),
        ("", "", [5], [1]),
    ]


def test_64_bit_indices_are_exact(file_of):
    ids = [2**24, 2**24 + 1, 2**53 + 1, 2**64 - 1]
    assert rows_of(file_of("1 " + " ".join(f"{id}:1" for id in ids)), "libsvm", "index") == [(ids,)]


@pytest.mark.parametrize("token", ["7", "7:", ":1", "-7:1", "a:1", "7:1x", "7:nan", "7:1e999", "7:1:1", f"{2**64}:1"])
def test_a_bad_token_names_its_file_and_line(file_of, token):
    file = file_of(f"1 1:1\n\n0 2:1 {token} 3:1\n1 4:1\n")
    with pytest.raises(JaglineError, match=f"rows, line 3: '{re.escape(token)}' is not index:value"):
        rows_of(file, "libsvm", "index")
    assert rows_of(file, "libsvm", "index", bad_rows=BadRows(skip=True)) == [([1],), ([4],)]


def test_feed_rows_with_and_without_a_label(file_of):
    file = file_of("1\t42\tu 7\tdoc#9\t3:1\t17:0.25\n42\tu8\td1\t5:1\n0\t1\tu9\td2\n")
    assert sparse_format(file) == "feed"
    assert rows_of(file, "feed", "label", "group", "item", "index") == [
        ("1", "u 7", "doc#9", [3, 17]),
        ("", "u8", "d1", [5]),
        ("0", "u9", "d2", []),
    ]
    with pytest.raises(JaglineError, match="line 1: a feed row starts with"):
        rows_of(file_of("1\t2\n"), "feed", "index")


@pytest.mark.parametrize(
    ("content", "format"),
    [
        ("1 0:3:1 4:17:0.25\n", "libffm"),
        ("1\n0\n1\n0 3:1\n", "libsvm"),
        ("1 oops\n0 3:1\n1 4:1\n", "libsvm"),
        ("click\ttime\n1\t12:30\n0\t13:05\n", None),
        ("1,2,12:30\n", None),
        ("", None),
    ],
)
def test_the_format_is_recognised(file_of, content, format):
    assert sparse_format(file_of(content)) == format


def test_a_row_of_too_many_entries_is_refused(file_of):
    with pytest.raises(JaglineError, match="line 1: the row has 100,001 entries"):
        rows_of(file_of("1" + " 1:1" * 100_001), "libsvm", "label")


@pytest.mark.parametrize("block_bytes", [50, 1 << 20])
def test_random_libffm_rows_equal_plain_python(file_of, block_bytes):
    rng = random.Random(0)

    def entry():
        value = rng.uniform(-1, 1) * 10 ** rng.randint(-30, 30)
        return rng.randrange(99), rng.getrandbits(rng.randint(1, 64)), rng.choice(["%r", "%.25f", "%E", "%d"]) % value

    rows = [[entry() for _ in range(rng.randrange(6))] for _ in range(200)]
    file = file_of("".join("1 " + " ".join("{}:{}:{}".format(*each) for each in row) + "\n" for row in rows))
    found = rows_of(file, "libffm", "field", "index", "value", block_bytes=block_bytes)
    for row, (fields, ids, values) in zip(rows, found, strict=True):
        assert list(zip(fields, ids, strict=True)) == [each[:2] for each in row]
        assert values == pytest.approx([float(each[2]) for each in row], rel=1e-14, abs=0)


def test_of_random_lines_exactly_the_well_formed_are_kept(file_of):
    rng = random.Random(1)
    pieces = ["1", "0", "23", ":", " 4:", " 5:1", ".", "-", "e", " ", "\t", "#", "é"]
    lines = ["1 " + "".join(rng.choices(pieces, k=rng.randrange(6))) for _ in range(3000)]

    def well_formed(token):
        match = re.fullmatch(r"\d+:(-?(\d+\.?\d*|\.\d+)(e-?\d+)?)", token)
        return match and abs(float(match[1])) < float("inf")

    expected = [n for n, line in enumerate(lines, 1) if all(map(well_formed, line.split("#")[0].split()[1:]))]
    chunks = read_sparse(file_of("\n".join(lines)), "libsvm", bad_rows=BadRows(skip=True))
    assert [number for chunk in chunks for number in chunk.lines] == expected


@pytest.mark.parametrize("format", ["libsvm", "libffm", "feed"])
def test_every_line_of_garbage_is_a_row_or_a_bad_row(file_of, format):
    rng = random.Random(2)
    lines = [rng.choice("1q:é") + "".join(rng.choices("19::\t\t qid.e-é#", k=rng.randrange(14))) for _ in range(3000)]
    bad_rows = BadRows(skip=True)
    rows = rows_of(file_of("\n".join(lines)), format, "label", "group", "item", "index", bad_rows=bad_rows)
    assert len(rows) + bad_rows.count == len(lines)
