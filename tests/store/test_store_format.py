"""The files of a store, as docs/store-format.md describes them."""

import json
import pickle
import sys

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
import warm_python
import xxhash

import jagline as jl
from jagline.store._store import summarise_store

ROWS = [{"n": i, "s": "ab"[: i % 3], "ids": list(range(i % 4)), "ok": i % 2 == 0} for i in range(10)]


@pytest.fixture
def store(tmp_path):
    return jl.write(tmp_path / "store", ROWS, shard_rows=4, metadata={"source": ["a", 1]})


def test_pyarrow_and_polars_read_the_shards(store):
    shards = sorted(store.path.glob("*.arrow"))
    tables = [pa.ipc.open_file(shard).read_all() for shard in shards]
    for table in tables:
        table.validate(full=True)
    assert [len(table) for table in tables] == [4, 4, 2]
    assert pa.concat_tables(tables).to_pylist() == ROWS
    assert pl.scan_ipc(store.path / "*.arrow").collect().to_dicts() == ROWS


def test_checksums_and_index_follow_the_documented_layout(store):
    manifest = json.loads((store.path / "manifest.json").read_text())
    index = (store.path / "index.bin").read_bytes()
    checksum = manifest.pop("checksum")
    assert checksum == xxhash.xxh3_128_hexdigest(json.dumps(manifest, sort_keys=True).encode())
    assert manifest["index_checksum"] == xxhash.xxh3_128_hexdigest(index)
    assert (manifest["format"], manifest["version"], manifest["rows"]) == ("jagline-store", 1, 10)

    chunks = np.frombuffer(index, "<i8", 3 * 13).reshape(3, 13)  # rows, then a position and a count for six buffers
    blocks = np.frombuffer(index, "<u8", offset=chunks.nbytes).tolist()
    numbers = []
    for shard, chunk, block in zip(manifest["shards"], chunks, blocks, strict=True):
        content = (store.path / shard["file"]).read_bytes()
        assert (shard["bytes"], shard["checksum"]) == (len(content), xxhash.xxh3_128_hexdigest(content))
        assert block == xxhash.xxh3_64_intdigest(content)
        numbers += np.frombuffer(content, "<i8", count=chunk[2], offset=chunk[1]).tolist()
    assert numbers == list(range(10))


def test_a_newer_format_is_refused_by_its_version(store):
    file = store.path / "manifest.json"
    file.write_text(file.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(jl.JaglineError, match="manifest.json has store format version 2.*upgrade jagline"):
        jl.Store(store.path)


def test_the_fingerprint_follows_the_rows_and_not_the_shards(store, tmp_path):
    assert jl.write(tmp_path / "same", store).fingerprint == store.fingerprint
    assert jl.write(tmp_path / "reversed", ROWS[::-1]).fingerprint != store.fingerprint
    regrouped = [jl.write(tmp_path / str(i), [{"v": [1] * i}, {"v": [1] * (2 - i)}]).fingerprint for i in range(3)]
    assert len(set(regrouped)) == 3


def test_files_do_not_depend_on_how_the_rows_arrive(tmp_path):
    table = pa.table({"v": np.arange(3000), "s": ["x" * 4000] * 3000})
    whole = jl.write(tmp_path / "whole", table)
    crumbs = jl.write(tmp_path / "crumbs", table.to_batches(max_chunksize=1))
    assert len(list(whole.batches())) == 2
    assert (whole.path / "manifest.json").read_bytes() == (crumbs.path / "manifest.json").read_bytes()


def test_a_moved_store_opens_with_its_metadata(store, tmp_path):
    moved = jl.Store(store.path.rename(tmp_path / "moved"))
    assert list(moved) == ROWS
    assert moved.metadata == {"source": ["a", 1]}


def test_a_pickled_store_notices_other_data_at_its_path(store):
    pickled = pickle.dumps(store)
    assert list(pickle.loads(pickled)) == ROWS
    jl.write(store.path, ROWS[:5], overwrite=True)
    with pytest.raises(jl.JaglineError, match="replaced by other data"):
        pickle.loads(pickled)


def test_the_summary_gives_sizes_and_lengths(store):
    summary = summarise_store(store)
    assert (summary["rows"], summary["shards"], summary["checksums"]) == (10, 3, "verified")
    assert summary["columns"]["n"] == {"type": "int64", "lengths": None}
    lengths = {"min": 0, "median": 1, "mean": 1.3, "p90": 3, "p99": 3, "max": 3, "empty": 3}
    assert summary["columns"]["ids"]["lengths"] == lengths
    assert json.loads(json.dumps(summary)) == summary


def test_thousands_of_shards_need_few_file_handles(tmp_path):
    script = """
import resource, sys
import pyarrow as pa
import jagline as jl

resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40))
jl.write(sys.argv[1], pa.table({"n": range(4000)}), shard_rows=2)
store = jl.Store(sys.argv[1])
store.verify()
print(store[3999]["n"], sum(int(batch["n"].sum()) for batch in jl.Loader(store, 512, shuffle=True)))
"""
    done = warm_python.run([sys.executable, "-c", script, tmp_path / "store"])
    assert done.stdout.split() == ["3999", str(sum(range(4000)))], done.stderr
    assert len(list((tmp_path / "store").glob("*.arrow"))) == 2000
