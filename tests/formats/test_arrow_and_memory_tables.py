"""One table gives the same values through every format, and from memory."""

import csv
import datetime
import enum
import io
import json
import random
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from jagline import JaglineError
from jagline.formats import InputFile, MemoryRows, read_table
from jagline.formats._hdf5 import is_hdf5
from jagline.formats._sparse import sparse_format
from jagline.formats._tables import is_typed_table

WORDS = ["007", "NA", " padded\u00a0", "cafe\u0301", "a,b", 'say "hi"', "two\nlines", "東京", "", None]


def file_of(content):
    return InputFile("table", lambda: pa.BufferReader(content))


def written(write, *arguments, **options):
    write(*arguments, sink := io.BytesIO(), **options)
    return file_of(sink.getvalue())


def write_stream(table, sink):
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=7)


def as_csv(rows, names):
    writer = csv.DictWriter(text := io.StringIO(), names)
    writer.writeheader()
    writer.writerows(row | {"tags": "|".join(map(str, row.get("tags", [])))} for row in rows)
    return file_of(text.getvalue().encode())


def random_rows(rng):
    makers = {
        "count": lambda: rng.randint(-999, 999),
        "word": lambda: rng.choice(WORDS),
        "price": lambda: round(rng.uniform(-50, 50), rng.randrange(4)) + 0.0,
        "tags": lambda: [rng.randrange(99) for _ in range(rng.randrange(4))],
    }
    return [
        {"id": rng.getrandbits(63)} | {name: make() for name, make in makers.items() if not row or rng.random() > 0.2}
        for row in range(rng.choice([1, 5, 100]))
    ]


def values(file):
    (chunk,) = read_table(file, header=True)
    return {
        **{name: chunk.text(name).to_pylist() for name in ("id", "count", "word")},
        **{f"{name} as numbers": chunk.numbers(name) for name in ("count", "price")},
        "tags": chunk.lists("tags", "|").to_pylist(),
    }


def texts(file):
    (chunk,) = read_table(file)
    return {name: chunk.text(name).to_pylist() for name in chunk.columns}


@pytest.mark.parametrize("seed", range(12))
def test_random_tables_give_equal_values_through_every_way_in(seed):
    rows = random_rows(random.Random(seed))
    table = pa.Table.from_pylist(rows)
    narrow = table.set_column(3, "price", table["price"].cast(pa.float32()))
    ways = {
        "jsonl": file_of("\n".join(map(json.dumps, rows)).encode()),
        "parquet": written(pq.write_table, table),
        "parquet of float32": written(pq.write_table, narrow),
        "feather": written(pyarrow.feather.write_feather, table),
        "arrow stream": written(write_stream, narrow),
        "arrow from polars": written(
            pl.from_arrow(table).with_columns(pl.col("word").cast(pl.String).cast(pl.Categorical)).write_ipc
        ),
        "table": MemoryRows(narrow).file(),
        "pandas": MemoryRows(pd.DataFrame(rows)).file(),
        "polars": MemoryRows(pl.from_arrow(table)).file(),
        "dicts": MemoryRows(rows).file(),
        "dicts of float32": MemoryRows(row | {"price": np.float32(row.get("price", "nan"))} for row in rows).file(),
    }
    expected = values(as_csv(rows, table.column_names))
    for way, file in ways.items():
        np.testing.assert_equal(values(file), expected, err_msg=way)


def test_rows_in_memory_read_as_the_file_that_they_open_as():
    moment, size = datetime.datetime(2024, 5, 6, 7, 8, 9), enum.IntEnum("Size", "small").small
    odd = [
        moment,
        np.datetime64(moment),
        np.float32(0.7),
        7.0,
        1e300,
        float("inf"),
        True,
        b"\xff",
        size,
        pd.NA,
        "\ud83d",
    ]
    dicts = [{"odd": cell, "user": {"age": 3, "tags": [1.5, None, [2]]}, 5: np.arange(2)} for cell in odd] + [{}]
    table = pa.table(
        {
            "time": pa.array([moment, None], pa.timestamp("s")),
            "day": pa.array([moment.date(), None], pa.date64()),
            "user": [{"age": 3, "city": " Oslo"}, None],
            "kind": pa.array(["a", None]).dictionary_encode(),
        }
    )
    for rows in (dicts, dicts * 4, table):
        with (file := MemoryRows(rows).file()).open() as stream:
            assert texts(file) == texts(file_of(stream.read()))


@pytest.mark.parametrize("rows", [{"a": 1}, pa.table({"a": [1]})], ids=["dict", "table"])
def test_rows_in_memory_are_never_written_out(rows):
    file = MemoryRows(rows).file()
    file.open = pytest.fail
    assert (sparse_format(file), is_hdf5(file), is_typed_table(file), texts(file)) == (None, False, True, {"a": ["1"]})


def test_keys_that_no_row_has_are_told_from_keys_that_some_rows_lack():
    rows = [{"a": 1}, {"B": 2}, {"a": 3}]
    for file in (MemoryRows(rows).file(), file_of("\n".join(map(json.dumps, rows)).encode())):
        *_, last = read_table(file, block_bytes=9)
        assert last.has_optional_keys and last.never_seen(["a", "b", "c"]) == ["c"]


def test_a_dict_that_holds_itself_is_refused():
    row = {}
    row["row"] = row
    with pytest.raises(JaglineError, match="line 1: values are nested deeper"):
        texts(MemoryRows(row).file())


def test_uuids_are_text_and_tensors_are_lists():
    key = uuid.UUID(int=2**100 + 7)
    keys = pa.array([key.bytes, None], pa.uuid())
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(8).reshape(2, 2, 2))
    table = pa.table({"key": keys, "keys": pa.ListArray.from_arrays([0, 1, 1], keys), "tensor": tensors})
    expected = {"key": [str(key), ""], "keys": [str(key), ""], "tensor": ["0|1|2|3", "4|5|6|7"]}
    for file in (written(pq.write_table, table), written(write_stream, table), MemoryRows(table).file()):
        assert texts(file) == expected
    assert texts(written(pq.write_table, table.select(["key"]), store_schema=False)) == {"key": [str(key), ""]}


@pytest.mark.parametrize("write", [pyarrow.feather.write_feather, write_stream])
def test_a_cut_arrow_file_is_named(write):
    write(pa.table({"a": range(100)}), sink := io.BytesIO())
    with pytest.raises(JaglineError, match="table is cut short or damaged"):
        texts(file_of(sink.getvalue()[:-30]))


def test_an_arrow_file_that_decodes_too_far_is_refused():
    column = pa.DictionaryArray.from_arrays(np.zeros(300, np.int32), ["x" * 2**20])
    with pytest.raises(JaglineError, match="decodes to over 500 times"):
        texts(written(pyarrow.feather.write_feather, pa.table({"a": column}), compression="zstd"))


@pytest.mark.parametrize("write", [pl.DataFrame.write_ipc, pl.DataFrame.write_parquet, None])
def test_polars_bytes_and_lists_of_categories_are_text(write):
    frame = pl.DataFrame(
        {"key": [b"\xff", b"a", None], "tags": [["x", "y"], None, ["y"]], "pair": [["x", "y"]] * 3},
        schema={"key": pl.Binary, "tags": pl.List(pl.Categorical), "pair": pl.Array(pl.Categorical, 2)},
    )
    file = written(write, frame) if write else MemoryRows(frame).file()
    assert texts(file) == {"key": ["\\xff", "a", ""], "tags": ["x|y", "", "y"], "pair": ["x|y"] * 3}


def every_way_in(rows, table=None):
    table = table or pa.Table.from_pylist(rows)
    lines = "\n".join(json.dumps(row, default=float) for row in rows).encode()
    return [written(pq.write_table, table), MemoryRows(table).file(), MemoryRows(rows).file(), file_of(lines)]


def test_spark_vectors_are_lists_of_all_their_numbers():
    vectors = [
        {"type": 0, "size": 4, "indices": [0, 3], "values": [1.5, 2.5]},
        {"type": 1, "size": None, "indices": None, "values": [0.5, 0, 0, 7]},
        {"type": 0, "size": 4, "indices": [], "values": []},
        None,
    ]
    for file in every_way_in([{"features": vector} for vector in vectors]):
        assert texts(file) == {"features": ["1.5|0|0|2.5", "0.5|0|0|7", "0|0|0|0", ""]}


@pytest.mark.parametrize(("size", "index"), [(2**18, 3), (4, 4)], ids=["too long", "damaged"])
def test_a_column_that_cannot_be_read_names_ignore_and_spares_the_others(size, index):
    table = pa.table({"n": [1], "words": [{"type": 0, "size": size, "indices": [index], "values": [1.0]}]})
    (chunk,) = read_table(written(pq.write_table, table))
    with pytest.raises(JaglineError, match="--ignore words"):
        chunk.text("words")
    assert list(chunk.columns) == ["n", "words"] and chunk.text("n").to_pylist() == ["1"]


@pytest.mark.parametrize(("outer", "inner"), [("list", "element"), ("list", "item"), ("bag", "array_element")])
def test_wrapped_lists_are_plain_lists(outer, inner):
    cells = [{outer: [{inner: "a"}, {inner: "b"}]}, {outer: []}, None, {outer: [{inner: "c"}]}]
    for file in every_way_in([{"user": {"tags": cell, "age": 3}} for cell in cells]):
        assert texts(file) == {"user.tags": ["a|b", "", "", "c"], "user.age": ["3"] * 4}


def test_decimals_read_as_their_plain_digits():
    cells = [Decimal(cell).quantize(Decimal("1e-9")) for cell in ("0", "7", "-100", "1e-7", str(2**60 + 1))]
    rows = [{"id": cell, "ids": [cell]} for cell in [*cells, None]]
    expected = ["0", "7", "-100", "0.000000100", str(2**60 + 1), ""]
    for file in every_way_in(rows)[:3]:
        assert texts(file) == {"id": expected, "ids": expected}


def test_far_dates_in_sparks_timestamps_keep_their_year():
    table = pa.table({"time": [datetime.datetime(9999, 12, 31), datetime.datetime(1, 1, 2)]})
    file = written(pq.write_table, table, use_deprecated_int96_timestamps=True)
    assert [cell[:10] for cell in texts(file)["time"]] == ["9999-12-31", "0001-01-02"]


def test_times_in_a_zone_that_the_system_lacks_are_given_in_utc(capsys):
    times = pa.array([86_400], pa.timestamp("s", "Atlantis/Capital"))
    table = pa.table({"time": times, "times": pa.ListArray.from_arrays([0, 1], times)})
    assert texts(written(write_stream, table)) == {name: ["1970-01-02 00:00:00.000Z"] for name in ("time", "times")}
    assert "does not know the time zone 'Atlantis/Capital'" in capsys.readouterr().err
