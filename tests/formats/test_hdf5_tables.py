import gzip
import subprocess
import sys
import zipfile

import h5py
import numpy as np
import pytest

from jagline import JaglineError, Store
from jagline.formats import input_files, read_table
from jagline.formats._hdf5 import read_hdf5


def saved(path, datasets, **options):
    with h5py.File(path, "w", **options) as file:
        for name, values in datasets.items():
            file[name] = values
    return path


def rows(path, read=read_table, **options):
    chunks = [chunk for file in input_files(path) for chunk in read(file, **options)]
    assert [line for chunk in chunks for line in chunk.lines] == list(range(1, 1 + sum(map(len, chunks))))
    return [
        {name: cell for name, column in chunk.columns.items() if (cell := column[row].as_py()) is not None}
        for chunk in chunks
        for row in range(len(chunk))
    ]


@pytest.mark.parametrize("block_bytes", [1, 1 << 20])
def test_datasets_are_columns_that_keep_their_types(tmp_path, block_bytes):
    path = saved(
        tmp_path / "table",
        {
            "id": np.array([2**64 - 1, 7], np.uint64),
            "price": np.array([0.5, 2], ">f2"),
            "count": np.array([1, 256], ">i4"),
            "won": [True, False],
            "fixed": np.array([b"007", b"caf\xe9"]),
            "text": [" é ", ""],
            "grid": np.arange(8).reshape(2, 2, 2),
            "user/age": [30, 40],
            "version": 3,
        },
    )
    with h5py.File(path, "a") as file:
        history = file.create_dataset("history", (2,), h5py.vlen_dtype(np.int32))
        history[0] = [4, 5]
        file["alias"] = h5py.SoftLink("/id")
    found = rows(path, block_bytes=block_bytes)
    assert {name: [row[name] for row in found] for name in found[0]} == {
        "id": [2**64 - 1, 7],
        "price": [0.5, 2],
        "count": [1, 256],
        "won": [True, False],
        "fixed": ["007", "caf\\xe9"],
        "text": ["é", ""],
        "grid": [[[0, 1], [2, 3]], [[4, 5], [6, 7]]],
        "user.age": [30, 40],
        "history": [[4, 5], []],
    }


@pytest.mark.parametrize("prefix", ["", "data/"])
def test_a_lone_compound_dataset_is_the_table(tmp_path, prefix):
    table = np.array([(1, b"a"), (0, b"b")], [("label", "i1"), ("shop", "S4")])
    assert rows(saved(tmp_path / "t.h5", {prefix + "t": table})) == [
        {"label": 1, "shop": "a"},
        {"label": 0, "shop": "b"},
    ]


@pytest.mark.parametrize("block_bytes", [1, 1 << 20])
@pytest.mark.parametrize("prefix", ["", "records/"])
def test_groups_are_records(tmp_path, block_bytes, prefix):
    datasets = {
        "r10/n": 2.5,
        "r10/ids": [],
        "r10/part/x": np.ones((1, 3), int),
        "r10/name": "ten",
        "r2/n": 1,
        "r2/ids": [2**60 + 1, 2],
        "r2/part/x": np.zeros((2, 1), np.int8),
    }
    path = saved(tmp_path / "t.h5", {prefix + name: values for name, values in datasets.items()})
    with h5py.File(path, "a") as file:
        file[prefix + "r2"].attrs.update(label=1, city="Oslo")
    assert rows(path, block_bytes=block_bytes) == [
        {"record": "r2", "n": 1, "ids": [2**60 + 1, 2], "part.x": [[0], [0]], "label": 1, "city": "Oslo"},
        {"record": "r10", "n": 2.5, "ids": [], "part.x": [[1, 1, 1]], "name": "ten"},
    ]


def test_one_record_and_the_order_of_creation(tmp_path):
    assert rows(saved(tmp_path / "one.h5", {"a/n": 2, "a/x": [1, 2]})) == [{"record": "a", "n": 2, "x": [1, 2]}]
    path = saved(tmp_path / "ordered.h5", {"b/n": 1, "a/n": 2}, track_order=True)
    assert [row["record"] for row in rows(path)] == ["b", "a"]
    assert rows(saved(tmp_path / "empty.h5", {})) == []


def test_compressed_archived_and_offset_files(tmp_path):
    plain = saved(tmp_path / "t.h5", {"x": [1, 2]}, userblock_size=512)
    (tmp_path / "t.gz").write_bytes(gzip.compress(plain.read_bytes()))
    with zipfile.ZipFile(tmp_path / "t.zip", "w") as archive:
        archive.write(plain, "t.h5")
    for name in ("t.h5", "t.gz", "t.zip"):
        assert rows(tmp_path / name) == [{"x": 1}, {"x": 2}]


def test_an_unwanted_dataset_is_not_read(tmp_path):
    path = saved(tmp_path / "t.h5", {"x": [1], "wave": [1j]})
    assert rows(path, read_hdf5, wanted=lambda name: name != "wave") == [{"x": 1}]
    with pytest.raises(JaglineError, match="'wave' holds complex128"):
        rows(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda file: file.create_dataset("y", data=[1]), "'x' has 2 and 'y' has 1"),
        (lambda file: file.update(y=h5py.ExternalLink("other.h5", "/x")), "'y' points to data in another file"),
        (lambda file: file.create_dataset("y", (2,), "u1", external="other.h5"), "'y' points to data in another"),
        (lambda file: file.create_dataset("y", (2, 2**40), "u1", chunks=(1, 64)), "unpacks to over"),
        (lambda file: file.update(loop=file["/"]), "over 100 members"),
        (lambda file: file.create_group("frame").attrs.update(pandas_type="frame"), "to_parquet"),
    ],
)
def test_files_that_are_no_table_are_refused(tmp_path, monkeypatch, change, message):
    monkeypatch.setattr("jagline.formats._hdf5.MAX_COLUMNS", 100)
    path = saved(tmp_path / "t.h5", {"x": [1, 2]})
    with h5py.File(path, "a") as file:
        change(file)
    with pytest.raises(JaglineError, match=rf"t\.h5.*{message}"):
        rows(path)


def test_records_that_disagree_and_a_cut_file(tmp_path):
    path = saved(tmp_path / "t.h5", {"a/x": 1, "b/x": [1, 2]})
    with pytest.raises(JaglineError, match="'x' are of kinds that do not mix"):
        rows(path)
    path.write_bytes(path.read_bytes()[:1500])
    with pytest.raises(JaglineError, match=r"t\.h5 is cut short or damaged"):
        rows(path)


def test_a_click_model_reads_hdf5_as_it_reads_csv(tmp_path, command):
    labels, shops = [0, 1] * 10, ["a", "b", "c", "d"] * 5
    saved(tmp_path / "t.h5", {"label": labels, "shop": shops})
    (tmp_path / "t.csv").write_text("label,shop\n" + "".join(f"{a},{b}\n" for a, b in zip(labels, shops, strict=True)))
    for name in ("h5", "csv"):
        command("pack", "ctr", tmp_path / f"t.{name}", "--out", tmp_path / name)
    assert Store(tmp_path / "h5").fingerprint == Store(tmp_path / "csv").fingerprint


def test_a_missing_filter_is_named(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("x", (4,), "i4", chunks=(4,), compression=400, allow_unknown_filter=True)
        dataset.id.write_direct_chunk((0,), b"packed")
    with pytest.raises(JaglineError, match=r"/x is compressed with the filter \(400\).*again with gzip"):
        rows(tmp_path / "a.h5")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=[7], compression="gzip")
    assert rows(tmp_path / "a.h5") == [{"x": 7}]


def test_blosc_is_read_once_hdf5plugin_is_installed(tmp_path):
    hdf5plugin = pytest.importorskip("hdf5plugin")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=np.ones(1000, int), **hdf5plugin.Blosc())
    script = (
        "import sys; from jagline.formats import *\n"
        "print(next(read_table(*input_files(sys.argv[1]))).numbers('x').sum())"
    )
    done = subprocess.run([sys.executable, "-c", script, tmp_path / "a.h5"], capture_output=True, text=True)
    assert done.stdout == "1000.0\n", done.stderr
