"""What goes into a store comes back, with the types that the rules give."""

import datetime
import math

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

import jagline as jl

ROWS = [
    {
        "n": 1,
        "x": 0.5,
        "ok": True,
        "s": "één",
        "b": b"\0",
        "ids": [1, 2],
        "words": ["a", ""],
        "deep": [[1], [], [2, 3]],
    },
    {"n": -2, "x": 1.5, "ok": False, "s": "", "b": b"", "ids": [], "words": [], "deep": []},
    {"n": 2**62, "x": -2.0, "ok": True, "s": "三", "b": b"\xff\xfe", "ids": [3], "words": ["bc"], "deep": [[]]},
]
SCHEMA = {
    "n": "int64",
    "x": "float32",
    "ok": "bool",
    "s": "string",
    "b": "binary",
    "ids": "list<int64>",
    "words": "list<string>",
    "deep": "list<list<int64>>",
}
TABLE = pa.Table.from_pylist(ROWS)
NUMBER_TYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64".split()  # noqa: SIM905


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store"


def write_column(path, values, **options):
    return jl.write(path, ({"v": value} for value in values), **options)


def values_of(store, name="v"):
    return [value for batch in store.batches([name]) for value in batch[name].to_pylist()]


@pytest.mark.parametrize("shard_rows", [None, 1, 2])
def test_dicts_round_trip(path, shard_rows):
    store = jl.write(path, iter(ROWS), shard_rows=shard_rows)
    assert store.schema == SCHEMA
    assert len(store) == 3
    assert list(jl.Store(path)) == ROWS
    assert store[-1] == ROWS[-1]
    with pytest.raises(IndexError):
        store[3]


@pytest.mark.parametrize(
    "data",
    [
        lambda: TABLE,
        lambda: TABLE.to_batches()[0],
        lambda: TABLE.to_reader(max_chunksize=2),
        lambda: iter(TABLE.to_batches(max_chunksize=1)),
        lambda: pa.concat_tables([TABLE, TABLE]).combine_chunks().slice(3),
        lambda: pd.DataFrame(ROWS, index=[7, 8, 9]),
        lambda: pd.concat([TABLE[:1].to_pandas(), TABLE[1:].to_pandas()]),
        lambda: pl.DataFrame(ROWS),
        lambda: pl.LazyFrame(ROWS),
    ],
    ids=["table", "batch", "reader", "batches", "slice", "pandas", "pandas in chunks", "polars", "lazy polars"],
)
def test_tables_round_trip_and_keep_their_types(path, data):
    store = jl.write(path, data())
    assert store.schema == SCHEMA | {"x": "float64"}
    assert list(store) == ROWS


@pytest.mark.parametrize("dtype", NUMBER_TYPES)
def test_typed_arrays_keep_their_type(path, dtype):
    numbers = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 100, (20, 3, 5)).astype(dtype)
    rows = [{"one": a[0, 0], "grid": a, "list": a[0, : i % 4], "pairs": a[: i % 4, :2]} for i, a in enumerate(numbers)]
    store = jl.write(path, rows, shard_rows=7)
    assert list(store.schema.values()) == [dtype, f"{dtype}[3, 5]", f"list<{dtype}>", f"list<{dtype}[2]>"]
    for found, row in zip(store, rows, strict=True):
        assert found["grid"].dtype == dtype
        assert all(np.asarray(found[name]).tolist() == value.tolist() for name, value in row.items())


@pytest.mark.parametrize(
    "values", [[1700000000.0 + i for i in range(3)], [0.5] * 20 + [2.0**24 + 1], [-1700000000.25, 3], [0.0, 1e300]]
)
def test_python_floats_that_float32_would_merge_stay_apart_in_a_store_and_a_dataset(path, values):
    rows = [{"v": value, "listed": [value], "ordinary": 0.1, "exact": 2.0**40} for value in values]
    for data in (jl.write(path, rows), rows):
        batch = jl.take(data, range(len(rows)))
        assert batch["v"].tolist() == batch["listed"].values.tolist() == values
        assert batch["ordinary"].dtype == batch["exact"].dtype == torch.float32


def test_tensors_keep_their_type_and_bfloat16_becomes_float32(path):
    row = {"a": torch.tensor([1, 2], dtype=torch.int16), "b": torch.ones(2, requires_grad=True).bfloat16()}
    store = jl.write(path, [row | {"c": torch.tensor(3)}])
    assert store.schema == {"a": "int16[2]", "b": "float32[2]", "c": "int64"}


@pytest.mark.parametrize("permutation", [None, (0, 2, 1), (1, 0, 2), (2, 0, 1)])
def test_arrow_tensors_keep_their_shape(path, permutation):
    physical = np.arange(5 * 24, dtype=np.float32).reshape(5, 2, 3, 4)
    kind = pa.fixed_shape_tensor(pa.float32(), [2, 3, 4], permutation=permutation)
    array = pa.ExtensionArray.from_storage(kind, pa.FixedSizeListArray.from_arrays(physical.reshape(-1), 24))
    logical = physical.transpose(0, *(axis + 1 for axis in permutation or range(3)))
    store = jl.write(path, pa.table({"v": array}))
    assert store.schema == {"v": f"float32{list(logical.shape[1:])}"}
    assert values_of(store) == logical.tolist()


def test_polars_arrays_and_categories(path):
    frame = pl.DataFrame(
        {"grid": [[[1, 2]], [[3, 4]]], "kind": ["a", None], "tags": [["x", "y"], []], "level": ["low", "high"]},
        schema={
            "grid": pl.Array(pl.Int16, (1, 2)),
            "kind": pl.Categorical,
            "tags": pl.List(pl.Categorical),
            "level": pl.Enum(["low", "high"]),
        },
    )
    store = jl.write(path, frame)
    assert store.schema == {"grid": "int16[1, 2]", "kind": "string", "tags": "list<string>", "level": "string"}
    assert (
        pa.Table.from_batches(store.batches()).to_pylist() == frame.with_columns(kind=pl.Series(["a", ""])).to_dicts()
    )


def test_pandas_categories_and_nullable_columns(path):
    frame = pd.DataFrame({"k": pd.Categorical(["a", None]), "x": pd.array([1, None], "Float32"), "n": [1, 2]})
    store = jl.write(path, frame.astype({"n": "Int8"}))
    assert store.schema == {"k": "string", "x": "float32", "n": "int8"}
    np.testing.assert_equal(list(store), [{"k": "a", "x": 1, "n": 1}, {"k": "", "x": math.nan, "n": 2}])


@pytest.mark.parametrize(
    ("kind", "values", "type_name"),
    [
        (pa.large_list(pa.large_string()), [["a"], []], "list<string>"),
        (pa.list_view(pa.int8()), [[1, 2], [3]], "list<int8>"),
        (pa.list_(pa.string(), 2), [["a", "b"], ["c", ""]], "list<string>"),
        (pa.list_(pa.int8(), 0), [[], []], "list<int8>"),
        (pa.list_(pa.list_(pa.bool_(), 3)), [[[True, False, True]], []], "list<bool[3]>"),
        (pa.binary(2), [b"ab", b"cd"], "binary"),
    ],
)
def test_other_arrow_layouts(path, kind, values, type_name):
    store = jl.write(path, pa.table({"v": pa.array(values, kind)}))
    assert (store.schema["v"], values_of(store)) == (type_name, values)


def test_large_ids_stay_exact(path):
    ids = [2**24, 2**24 + 1, 2**64 - 1]
    store = write_column(path, ids)
    assert (store.schema["v"], values_of(store)) == ("uint64", ids)


WIDENINGS = [
    (1, 0.5, "float32", 1.0),
    (True, 7, "int64", 1),
    (np.int8(3), np.int32(70_000), "int32", 3),
    (np.float32(0.5), np.float64(0.1), "float64", 0.5),
    (5, 2**63, "uint64", 5),
    (None, 0.5, "float32", math.nan),
    (None, "text", "string", ""),
    (None, [[1]], "list<list<int64>>", []),
    ([], ["a"], "list<string>", []),
    ([], np.ones((2, 3), np.int8), "list<int8[3]>", []),
    ([1], [0.5], "list<float32>", [1.0]),
    (np.array([]), np.array([2**40 + 1]), "list<int64>", []),
    (torch.tensor([]), ["a"], "list<string>", []),
    (np.array([1, 2]), np.array([3]), "list<int64>", [1, 2]),
    (np.ones((1, 2), np.int8), np.ones((2, 1), np.int8), "list<list<int8>>", [[1, 1]]),
]


@pytest.mark.parametrize("count", [1, 16])
@pytest.mark.parametrize(("narrow", "wide", "type_name", "narrow_widened"), WIDENINGS)
def test_types_widen_in_either_order(tmp_path, count, narrow, wide, type_name, narrow_widened):
    expected = [narrow_widened] * count + [np.asarray(wide).tolist()] * count
    for step in (1, -1):
        store = write_column(tmp_path / str(step), ([narrow] * count + [wide] * count)[::step])
        assert store.schema["v"] == type_name
        np.testing.assert_equal(values_of(store), expected[::step])


@pytest.mark.parametrize("shard_rows", [None, 700_000])
def test_widening_rewrites_finished_and_open_shards(tmp_path, shard_rows):
    count = 1_500_000  # more than a chunk, so that rows are on disk when the type changes
    numbers = np.arange(count)
    early = pa.table({"v": numbers, "late": pa.nulls(count)})
    late = pa.table({"v": pa.array([0.5], pa.float32()), "late": [["a"]]})
    widened = jl.write(tmp_path / "widened", [early, late], shard_rows=shard_rows)
    direct = jl.write(tmp_path / "direct", [early.cast(late.schema), late], shard_rows=shard_rows)
    assert widened.schema == {"v": "float32", "late": "list<string>"}
    np.testing.assert_array_equal(pa.Table.from_batches(widened.batches())["v"], [*numbers, 0.5])
    assert {file.name: file.read_bytes() for file in widened.path.iterdir()} == {
        file.name: file.read_bytes() for file in direct.path.iterdir()
    }


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([1, "a"], "row 1: column 'v' holds both int64 and string"),
        ([1] * 16 + [[1]], "row 16: column 'v' holds both int64 and list<int64>"),
        ([0, 2**24 + 1, 0.5], "cannot hold the 16777217 of row 1"),
        ([2**24 + 1] * 16 + [0.5], "cannot hold the 16777217 of row 0"),
        ([[0.5], [1, 2, 2**24 + 1]], "cannot hold the 16777217 of row 1"),
        ([-1] * 16 + [2**63], "cannot hold the -1 of row 0"),
        ([0, 2**64], "row 1: .* no 64-bit type"),
        ([1, 2, None], "null in row 2"),
        ([[1], [2, None]], "null in row 1"),
        ([None] * 16 + [True], "null in row 0"),
        ([{"a": 1}], "row 0: column 'v' holds a dict"),
        ([datetime.date(2020, 1, 1)], "holds a date"),
        ([np.timedelta64(1, "s")], "holds timedelta64"),
        ([np.zeros(2, "datetime64[ns]")], "holds datetime64"),
        ([np.zeros(2, np.complex64)], "holds complex64"),
        ([np.zeros((2, 0))], "which are empty"),
        (["\ud800"], "not valid Unicode"),
    ],
)
def test_values_that_would_be_changed_are_refused(tmp_path, values, message):
    with pytest.raises(jl.JaglineError, match=message):
        write_column(tmp_path / "store", values)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "no rows"),
        ([{}], "needs columns"),
        ("file.csv", "cannot write a str"),
        ({"a": [1]}, "dict of columns"),
        (5, "cannot write a int"),
        ([(1, 2)], "row 0 is a tuple"),
        ([{1: 2}], "names must be strings"),
        ([{"a": 1}, {"b": 1}], "row 1 has the columns"),
        ([{"a": 1}] * 16 + [{"a": 1, "b": 1}], "row 16 has the columns"),
        ([TABLE, {"a": 1}], "row 3 is a dict"),
        (pa.table([[1], [2]], names=["a", "a"]), "distinct names"),
        (pa.table({"day": [datetime.date(2020, 1, 1)]}), "'day' has the type date32"),
        (pa.table({"ids": [[1], [2, None]]}), "'ids' has a null in row 1"),
        (pa.table({"v": pa.array([[1, 2], None], pa.list_(pa.int8(), 2))}), "'v' has a null in row 1"),
        (pa.chunked_array([[1]]), "as a table"),
        (pd.DataFrame({"a": [1, "b"]}), "cannot convert the frame"),
    ],
)
def test_bad_data_is_refused(tmp_path, data, message):
    with pytest.raises(jl.JaglineError, match=message):
        jl.write(tmp_path / "store", data)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("form", [list, pa.Table.from_pylist, pl.DataFrame])
def test_nulls_become_nan_or_empty(path, form):
    rows = [
        {"x": None, "s": None, "ids": None, "xs": [None, 1.0], "deep": [None, [1]], "blank": None, "lists": []},
        {"x": 1.0, "s": "a", "ids": [1], "xs": None, "deep": None, "blank": None, "lists": None},
    ]
    store = jl.write(path, form(rows))
    assert (store.schema["blank"], store.schema["lists"]) == ("float32", "list<int64>")
    nan = math.nan
    expected = [
        {"x": nan, "s": "", "ids": [], "xs": [nan, 1.0], "deep": [[], [1]], "blank": nan, "lists": []},
        {"x": 1.0, "s": "a", "ids": [1], "xs": [], "deep": [], "blank": nan, "lists": []},
    ]
    np.testing.assert_equal(list(store), expected)


def test_a_null_tensor_of_floats_is_all_nan(tmp_path):
    table = pa.table({"v": pa.array([[[1, 2]], None, [[3, 4]]], pa.list_(pa.list_(pa.float32(), 2), 1))})
    rows = [{"v": np.float32([[1, 2]])}, {"v": None}, {"v": np.float32([[3, 4]])}]
    for name, data in (("table", table), ("rows", rows)):
        np.testing.assert_equal(values_of(jl.write(tmp_path / name, data)), [[[1, 2]], [[math.nan] * 2], [[3, 4]]])


def test_ragged_makes_lists_of_equal_arrays(tmp_path):
    store = write_column(tmp_path / "rows", [np.array([1, 2]), None], ragged=["v"])
    assert (store.schema["v"], values_of(store)) == ("list<int64>", [[1, 2], []])
    table = pa.table({"v": pa.array([[1, 2]], pa.list_(pa.int8(), 2))})
    assert jl.write(tmp_path / "table", table, ragged="v").schema["v"] == "list<int8>"
    with pytest.raises(jl.JaglineError, match="ragged names 'w'"):
        jl.write(tmp_path / "wrong", table, ragged=["w"])


def test_a_null_among_equal_arrays_of_a_list_column_is_empty(path):
    values = [np.ones(i % 2 + 1) for i in range(16)] + [np.ones(2), None]
    assert values_of(write_column(path, values))[-2:] == [[1, 1], []]


def test_empty_arrays_alone_keep_their_type(path):
    assert write_column(path, [np.zeros(0, np.float16)] * 20).schema["v"] == "list<float16>"


def test_a_generator_may_reuse_its_objects(tmp_path):
    buffer = np.zeros(2)

    def rows():
        row = {"history": [], "buffer": buffer}
        for i in range(3):
            row["history"].append(i)
            buffer[:] = i
            yield row

    def batches():
        for i in range(3):
            buffer[:] = i
            yield pa.record_batch({"v": buffer})

    store = jl.write(tmp_path / "rows", rows())
    assert values_of(store, "history") == [[0], [0, 1], [0, 1, 2]]
    assert values_of(store, "buffer") == [[0, 0], [1, 1], [2, 2]]
    assert values_of(jl.write(tmp_path / "batches", batches())) == [0, 0, 1, 1, 2, 2]


def test_empty_tables_make_empty_stores(tmp_path):
    store = jl.write(tmp_path / "table", TABLE[:0])
    copy = jl.write(tmp_path / "copy", store)
    lazy = jl.write(tmp_path / "lazy", pl.LazyFrame(ROWS).filter(pl.col("n") == 0))
    assert len(store) == len(copy) == len(lazy) == 0
    assert store.schema == copy.schema == lazy.schema == SCHEMA | {"x": "float64"}


def test_a_dataset_without_iter_is_read_by_index(path):
    class Squares(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return {"v": index**2}

    assert values_of(jl.write(path, Squares())) == [0, 1, 4, 9]
