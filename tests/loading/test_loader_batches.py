"""What a batch holds, from stores and from datasets, checked against plain Python."""

import threading
from collections import namedtuple

import numpy as np
import pyarrow as pa
import pytest
import torch

import jagline as jl
from jagline.loading._batches import join, map_tensors
from jagline.loading._gather import open_source


def make_row(number):
    rng = np.random.default_rng(number)

    def some(make):
        return [make() for _ in range(rng.integers(4))]

    return {
        "row": number,
        "x": number / 4,
        "ok": bool(rng.integers(2)),
        "big": np.uint64(2**64 - 1 - number),
        "text": "é" * int(rng.integers(3)),
        "raw": rng.bytes(rng.integers(3)),
        "grid": rng.random((2, 3)).astype(np.float16),
        "flags": rng.random(3) < 0.5,
        "ids": rng.integers(0, 99, rng.integers(9), np.int32),
        "bits": some(lambda: bool(rng.integers(2))),
        "vectors": rng.random((rng.integers(3), 2)),
        "words": some(lambda: "ab"[: rng.integers(3)]),
        "deep": some(lambda: some(lambda: int(rng.integers(9)))),
        "sentences": some(lambda: some(lambda: "word")),
        "never": [],
    }


ROWS = [make_row(number) for number in range(150)]


def plain(value):
    return value.tolist() if hasattr(value, "tolist") else value


def types_of(value):
    if isinstance(value, jl.Ragged):
        return [types_of(value.values)]
    return (value.dtype, *value.shape[1:]) if isinstance(value, torch.Tensor) else type(value)


def described(batches):
    return [{name: (types_of(value), plain(value)) for name, value in batch.items()} for batch in batches]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return jl.write(tmp_path_factory.mktemp("batches") / "store", ROWS, shard_rows=7)


@pytest.mark.parametrize("batch_size", [1, 16, 1000])
def test_gathered_batches_hold_the_written_rows(store, batch_size):
    for batch in jl.Loader(store.path, batch_size, shuffle=True):
        rows = [ROWS[number] for number in batch["row"]]
        assert list(batch) == list(ROWS[0])
        for name, value in batch.items():
            assert plain(value) == [plain(row[name]) for row in rows], name


@pytest.mark.parametrize("rows", [[], [3], [149, 0, 0]])
@pytest.mark.parametrize("from_store", [True, False])
def test_take_gives_the_rows_with_the_same_types_however_few(store, rows, from_store):
    batch = jl.take(store if from_store else ROWS, rows)
    assert batch["row"].tolist() == rows
    assert all(len(value) == len(rows) for value in batch.values())
    assert {name: types_of(value) for name, value in batch.items()} == {
        "row": (torch.int64,),
        "x": (torch.float32,),
        "ok": (torch.bool,),
        "big": (torch.uint64,),
        "text": list,
        "raw": list,
        "grid": (torch.float16, 2, 3),
        "flags": (torch.bool, 3),
        "ids": [(torch.int32,)],
        "bits": [(torch.bool,)],
        "vectors": [(torch.float64, 2)],
        "words": [list],
        "deep": [[(torch.int64,)]],
        "sentences": [[list]],
        "never": [(torch.int64,)],
    }


def test_gathering_across_chunks_and_blocks_matches_arrow(tmp_path):
    rng = np.random.default_rng(0)
    lengths = np.where(rng.random(3000) < 0.01, 40_000, rng.integers(0, 3, 3000) * 200)
    offsets = np.concatenate([[0], lengths.cumsum()])
    array = pa.LargeListArray.from_arrays(offsets, np.arange(offsets[-1]))
    store = jl.write(tmp_path / "store", pa.table({"row": range(3000), "v": array}), shard_rows=2500)
    assert len(list(store.batches())) > 2
    for batch in jl.Loader(store, 100, shuffle=True):
        rows = batch["row"].numpy()
        np.testing.assert_array_equal(batch["v"].lengths, lengths[rows])
        np.testing.assert_array_equal(batch["v"].values, array.take(rows).flatten())
    np.testing.assert_array_equal(open_source(store.path).lengths("v", np.arange(3000)), lengths)


@pytest.mark.parametrize("rows", [[150], [-1], [0.5], [[0]], [True]])
def test_take_refuses_what_is_no_row_number(store, rows):
    with pytest.raises(jl.JaglineError, match="row"):
        jl.take(store, rows)


def test_a_batch_can_be_changed_without_touching_the_store_or_other_batches(store):
    batches = list(jl.Loader(store, 10, columns=["ids", "row"]))
    assert list(batches[0]) == ["ids", "row"]
    for batch in batches[:-1]:
        batch["ids"].values.fill_(-1)
    assert batches[-1]["ids"].values.min() >= 0
    assert jl.take(store, range(150), columns="ids")["ids"].values.min() >= 0


def test_tensors_are_aligned_as_torch_aligns_its_own(store):
    addresses = []
    map_tensors(list(jl.Loader(store, 7)), lambda tensor: addresses.append(tensor.data_ptr()) or tensor)
    assert {address % 64 for address in addresses} == {0}


def test_threads_can_share_a_store_from_its_first_read(store):
    def read(shared, start, results):
        start.wait()
        results.append(jl.take(shared, range(150), columns=["deep"])["deep"].tolist())

    for _ in range(30):
        arguments = (jl.Store(store.path), threading.Barrier(3), [])
        threads = [threading.Thread(target=read, args=arguments) for _ in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert arguments[-1] == [[row["deep"] for row in ROWS]] * 3


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 1},
        {"batch_size": 16, "shuffle": True, "seed": 5},
        {"batch_size": 16, "shuffle": True, "group_by_length": True},
        {"token_budget": 20, "shuffle": True},
        {"token_budget": 20, "columns": ["words", "row"]},
        {"token_budget": 20, "columns": ["row"]},
        {"token_budget": 20, "columns": ["row"], "length_column": "deep"},
    ],
    ids=str,
)
def test_a_dataset_gives_the_same_batches_as_its_store(store, options):
    assert described(jl.Loader(ROWS, **options)) == described(jl.Loader(store, **options))


def test_a_dataset_of_tensors_and_labels_gives_the_same_batches_as_its_store(tmp_path):
    class Pairs(torch.utils.data.Dataset):
        def __len__(self):
            return 40

        def __getitem__(self, index):  # torch.tensor([]) is a float tensor
            return {"ids": torch.tensor(list(range(index % 4))) if index % 7 else None}, index % 2

    pairs = Pairs()
    store = jl.write(tmp_path / "store", (pairs[i][0] | {"label": pairs[i][1]} for i in range(40)))
    assert store.schema == {"ids": "list<int64>", "label": "int64"}
    for size in (1, 2, 8):
        assert described(jl.Loader(pairs, size, shuffle=True)) == described(jl.Loader(store, size, shuffle=True))


def test_a_dataset_may_collate_and_fetch_its_own_batches():
    class Words:
        def __len__(self):
            return 5

        def __getitem__(self, index):
            raise AssertionError("__getitems__ is preferred")

        def __getitems__(self, indices):
            return ["x" * index for index in indices]

        def collate(self, words):
            return {"joined": "-".join(words)}, len(words)

    assert list(jl.Loader(Words(), 3)) == [{"joined": "-x-xx", "label": 3}, {"joined": "xxx-xxxx", "label": 2}]
    assert jl.take(Words(), [1], columns=["label"]) == {"label": 1}
    with pytest.raises(jl.JaglineError, match="did you mean 'label'"):
        jl.take(Words(), [1], columns=["labels"])


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (iter(ROWS), {}, "map-style Dataset"),
        ({"a": [1]}, {}, "map-style Dataset"),
        (pa.table({"a": [1]}), {}, "jl.write"),
        (torch.utils.data.DataLoader(ROWS, batch_size=None), {}, "batch_size cannot be combined"),
        ("no-such-store", {}, "no such folder"),
        ([1, 2], {}, "row 0 is a int"),
        ([{"a": 1}, {"b": 1}], {}, "has the columns"),
        ([{"a": 0.5, "b": 1}, {"b": 1}], {"columns": ["a"]}, "has the columns"),
        ([{"a": 1}], {"columns": ["b"]}, "no column 'b'"),
        ([{"a": 1}], {"group_by_length": True}, "need a list column"),
        ([{"a": 0.5 if i == 1 else 1} for i in range(1000)], {}, "'a' was int64 .* other rows need float32"),
    ],
)
def test_bad_datasets_are_explained(data, options, message):
    with pytest.raises(jl.JaglineError, match=message):
        list(jl.Loader(data, 2, **options))


def test_joined_batches_equal_one_large_batch(store):
    assert described([join(list(jl.Loader(store, 16)))]) == described([jl.take(store, range(150))])


def test_outputs_join_through_tuples_and_refuse_padding_of_different_widths():
    Output = namedtuple("Output", ["score", "extra"])
    joined = join([Output(torch.ones(2), None), Output(torch.zeros(1), None)])
    assert (joined.score.tolist(), joined.extra) == ([1, 1, 0], None)
    with pytest.raises(jl.JaglineError, match="return a jl.Ragged"):
        join([torch.ones(2, 3), torch.ones(2, 4)])
