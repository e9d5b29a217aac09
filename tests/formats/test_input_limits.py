"""Small files that stand for a great deal: they are read in small pieces, or refused by name."""

import json
import sys
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import warm_python

from jagline import JaglineError
from jagline.formats import BadRows, input_files, read_lines, read_table

MIB = 1 << 20
DELTA = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "table"


def read(path, reader=read_table, **options):
    (file,) = input_files(path)
    return reader(file, **options)


def rows_of(chunks, name):
    return [pair for chunk in chunks for pair in zip(chunk.lines.tolist(), chunk.text(name).to_pylist(), strict=True)]


def with_call_count(work):
    """The calls made from Python in this thread: a measure of cost that no busy machine changes."""
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += event in ("call", "c_call")

    sys.setprofile(count)
    try:
        return work(), calls
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize(
    ("reader", "name", "top", "row", "blank"),
    [
        *((read_table, "b", "a,b\n", "1,x\n", blank) for blank in ["\n", " \r\n", ",\n", ",,,\n", '"",""\n', '""\n']),
        (read_table, "b", "a,b\n", '1,"x"\n', "\n"),
        *((read_table, "b", "", '{"b": "x"}\n', blank) for blank in ["\n", " \t\n", ",\n"]),
        (read_lines, "line", "", "x\n", " \n"),
    ],
)
def test_blank_lines_are_passed_over_in_bulk_and_still_counted(path, reader, name, top, row, blank):
    many = 200_000
    path.write_text("\n" * many + top + row * 3 + blank * many + row)
    list(read(path, reader))  # loads the kernels
    found, calls = with_call_count(lambda: rows_of(read(path, reader), name))
    first = many + top.count("\n") + 1
    assert found == [(line, "x") for line in (first, first + 1, first + 2, first + 3 + many)]
    assert calls < many / 2


def test_blank_lines_inside_quotes_are_taken_in_bulk(path):
    many = 200_000
    path.write_text('a,b\n1,"x' + "\n" * many + 'y"\n2,z\n3,"open' + "\n" * many + "4,w\n")
    bad_rows = BadRows(skip=True)
    list(read(path, bad_rows=BadRows(skip=True)))
    found, calls = with_call_count(lambda: rows_of(read(path, bad_rows=bad_rows), "b"))
    assert found == [(2, "x" + "\n" * many + "y"), (many + 3, "z"), (2 * many + 4, "w")]
    assert bad_rows.count == 1 and f"line {many + 4}: a quote opens" in bad_rows.examples[0]
    assert calls < many / 2


def test_rows_below_a_thousand_empty_ones_are_not_lost(path):
    path.write_text(",,\n" * 5000)
    assert not list(read(path))
    path.write_text(",,\n" * 5000 + "a,b,c\n1,2,3\n")
    with pytest.raises(JaglineError, match="starts with 1,000 or more rows of empty cells.*remove them"):
        list(read(path))


def repeated(text, times):
    return pa.DictionaryArray.from_arrays(np.zeros(times, np.int32), pa.array([text]))


def write_parquet(path, column, **options):
    """By default as other programs do, with no note that Arrow held the column as a dictionary."""
    pq.write_table(pa.table({"a": column}), path, **{"compression": "zstd", "store_schema": False} | options)


def in_first_row(values, rows):
    return pa.ListArray.from_arrays([0] + [len(values)] * rows, values)


_READ_ALL = """
import sys, pyarrow as pa
from jagline import JaglineError
from jagline.formats import BadRows, input_files, read_table
try:
    (file,) = input_files(sys.argv[1])
    print(sum(len(chunk.text("a")) for chunk in read_table(file, bad_rows=BadRows(skip=True))), "rows")
except JaglineError as error:
    print(error)
print(pa.default_memory_pool().max_memory())
"""


def outcome_and_peak(path):
    done = warm_python.run([sys.executable, "-c", _READ_ALL, path])
    assert done.returncode == 0, done.stderr
    message, peak = done.stdout.splitlines()
    return message, int(peak)


@pytest.mark.parametrize(
    ("column", "options", "outcome"),
    [
        (lambda: repeated("x" * MIB, 250), {}, "250 rows"),
        (lambda: repeated("x" * MIB, 1000), {}, "decodes to over 500 times its size"),
        (lambda: repeated("x" * MIB, 1000), {"store_schema": True}, "decodes to over 500 times its size"),
        (lambda: repeated(b"x" * MIB, 1000), {}, "decodes to over 500 times its size"),
        (lambda: pa.StructArray.from_arrays([repeated("x" * 17 * MIB, 40)], ["b"]), {}, "row 1: a is longer than"),
        (lambda: in_first_row(repeated("x" * MIB, 1000), 100_000), {}, "row 1: a is longer than the limit of 16 MiB"),
        (lambda: in_first_row(np.zeros(40_000_000, np.int8), 2), {}, "decodes to over 500 times its size"),
        (lambda: in_first_row(np.full(10_000_000, -100, np.int8), 2), {}, "2 rows"),
    ],
    ids=["read", "text", "arrow-dictionary", "bytes", "struct", "list-of-text", "entries", "one-long-list"],
)
def test_a_tiny_parquet_file_never_takes_much_memory(path, column, options, outcome):
    write_parquet(path, column(), **options)
    message, peak = outcome_and_peak(path)
    assert outcome in message and peak < 200 * MIB


def test_delta_encoded_text_that_repeats_is_decoded_no_further_than_the_limit(path):
    column = pa.chunked_array([["y"], *[pa.array(["x" * MIB])] * 1500])
    write_parquet(path, column, **DELTA, data_page_size=1 << 30)
    message, peak = outcome_and_peak(path)
    assert "decodes to over 500 times its size" in message and peak < 800 * MIB


def test_delta_encoded_lists_with_one_long_value_are_read(path):
    words = ["x" * 50_000, *map(str, range(20_000))]
    write_parquet(path, pa.array([[word] for word in words]), **DELTA)
    assert [cell for _, cell in rows_of(read(path), "a")] == words


@pytest.mark.parametrize("in_lists", [False, True])
def test_row_groups_may_have_more_categories_together_than_their_codes_can_number(path, in_lists):
    words = [f"w{number}" for number in range(400)]
    groups = [pa.array(words[at : at + 100], pa.dictionary(pa.int8(), pa.string())) for at in range(0, 400, 100)]
    column = pa.chunked_array([pa.ListArray.from_arrays(range(101), each) for each in groups] if in_lists else groups)
    write_parquet(path, column, row_group_size=100, store_schema=True)
    assert rows_of(read(path), "a") == list(enumerate(words, 1))


def test_a_long_parquet_cell_is_named_by_its_row_and_bytes_may_be_longer(path):
    write_parquet(path, pa.array(["a", None, "b", "x" * (16 * MIB + 1)]), row_group_size=2)
    with pytest.raises(JaglineError, match="table, row 4: a is longer than the limit of 16 MiB"):
        list(read(path))
    write_parquet(path, pa.array([b"x" * 17 * MIB]))
    assert len(next(read(path))) == 1


def test_a_parquet_file_that_decodes_too_far_is_read_once_written_as_advised(path):
    write_parquet(path, repeated("x" * MIB, 260))
    with pytest.raises(JaglineError, match="compression='none' and use_dictionary=False"):
        sum(map(len, read(path)))
    pq.write_table(pq.read_table(path), path, compression="none", use_dictionary=False)
    assert sum(map(len, read(path))) == 260
    path.unlink()


@pytest.mark.parametrize(
    "options", [{}, {"use_dictionary": False, "column_encoding": {"text": "DELTA_BYTE_ARRAY"}}], ids=["usual", "delta"]
)
@pytest.mark.parametrize(("block_bytes", "rows"), [(1000, 300), (2 * MIB, 1500)])
def test_one_long_value_changes_no_row_of_any_type(path, options, block_bytes, rows):
    words = [None if row % 7 == 3 else "x" * 400_000 if row == 5 else f"w{row % 50}" for row in range(rows)]
    lists = [None if row % 5 == 1 else [word] * (row % 3) for row, word in enumerate(words)]
    table = pa.table(
        {
            "text": words,
            "view": pa.array(words, pa.string_view()),
            "category": pa.array(words).dictionary_encode(),
            "absent": pa.array([None] * len(words), pa.string()).dictionary_encode(),
            "lists": lists,
            "large": pa.array(lists, pa.large_list(pa.large_string())),
            "nested": [[each, each] for each in lists],
            "pairs": pa.array([[row, -row] for row in range(len(words))], pa.list_(pa.int32(), 2)),
            "map": pa.array([[("key", word)] for word in words], pa.map_(pa.string(), pa.string())),
            "records": [[{"number": 1, "word": word}] for word in words],
            "uuid": pa.array([bytes(16)] * len(words), pa.uuid()),
        }
    )
    pq.write_table(table, path, row_group_size=rows * 2 // 5, compression="zstd", **options)
    chunks = list(read(path, block_bytes=block_bytes))
    assert [line for chunk in chunks for line in chunk.lines] == list(range(1, len(words) + 1))
    table = table.drop_columns("uuid").append_column("uuid", [[str(key) for key in table["uuid"].to_pylist()]])
    for name in table.column_names:
        assert [cell for chunk in chunks for cell in chunk.columns[name].to_pylist()] == table[name].to_pylist()
    assert [cell for _, cell in rows_of(chunks, "lists")] == ["|".join(filter(None, each or [])) for each in lists]
    assert block_bytes < MIB or len(chunks) < 100


def one_key_each(rows, keys):
    return [{"label": row % 2, f"k{row % keys}": "v"} for row in range(rows)]


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.mark.parametrize("written", [as_lines, json.dumps])
def test_json_keys_that_are_not_read_cost_nothing(path, written):
    path.write_text(written(one_key_each(20_000, 1000)))
    before = pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        chunks = list(read(path))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak + pa.total_allocated_bytes() - before < 30 * MIB
    assert all(len(chunk.columns) == 1001 and len(chunk) <= 6000 for chunk in chunks)
    assert [line for line, cell in rows_of(chunks, "k7") if cell] == list(range(8, 20_000, 1000))


def test_rare_json_keys_give_the_columns_that_explicit_nulls_give(path):
    rows = one_key_each(200, 100)
    rows[3] |= {"tags": ["a", "b"], "flag": True, "user_id": 7}
    rows[90] |= {"tags": [], "flag": None, "User ID": "x"}
    nulls = dict.fromkeys(key for row in rows for key in row if key not in ("user_id", "User ID"))
    found = []
    for written in (rows, [nulls | row for row in rows]):
        path.write_text(as_lines(written))
        (chunk,) = read(path)
        found.append(dict(chunk.columns))
    assert found[0] == found[1]
    assert [pair for pair in rows_of([chunk], "user_id") if pair[1]] == [(4, "7"), (91, "x")]


def test_a_mostly_empty_column_gives_the_numbers_of_a_full_one(path):
    cells = ["1,234.5", "word", "NA", "7"]
    path.write_text(as_lines({"label": 1} | ({} if row % 10 else {"a": cells[row // 10]}) for row in range(40)))
    (chunk,) = read(path, bad_rows=BadRows(skip=True))
    numbers, words = chunk.is_number("a")
    assert (np.flatnonzero(numbers).tolist(), np.flatnonzero(words).tolist()) == ([0, 30], [10])
    assert chunk.numbers("a")[numbers].tolist() == [1234.5, 7]


def test_ctr_refuses_json_keys_that_are_really_values(path, command):
    rows = one_key_each(20_000, 1000)
    path.write_text(as_lines(rows))
    error = command("pack", "ctr", path, "--out", path.parent / "store", status=2).err
    assert "has 1,001 different keys" in error and "in one list" in error
    path.write_text(as_lines({"label": row.pop("label"), "tags": [f"{key}=v" for key in row]} for row in rows))
    assert command("pack", "ctr", path, "--out", path.parent / "store", "--json").json["rows"] == 20_000


def test_ctr_finds_the_format_below_many_blank_lines(path, command):
    path.write_text("\n" * 100_000 + "1 3:1 4:1\n0 5:1\n" * 10)
    result = command("pack", "ctr", path, "--out", path.parent / "store", "--json")
    assert result.json["rows"] == 20 and "libsvm" in result.err
