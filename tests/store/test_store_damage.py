"""Damage is an error that names the file: never a crash, and never a wrong row."""

import os
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import xxhash

import jagline as jl
from jagline.store._manifest import BLOCK_BYTES, Manifest

ROWS = [{"n": i, "ids": list(range(i % 5)), "words": ["ab"] * (i % 3)} for i in range(12)]
SHARD = "shard-00001.arrow"


def gathered(batch):
    columns = {name: value.tolist() for name, value in batch.items()}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


READERS = {
    "rows": list,
    "batches": lambda store: pa.Table.from_batches(store.batches()).to_pylist(),
    "take": lambda store: gathered(jl.take(store, range(len(store)))),
    "loader": lambda store: [row for batch in jl.Loader(store, token_budget=8) for row in gathered(batch)],
}


@pytest.fixture
def path(tmp_path):
    return jl.write(tmp_path / "store", ROWS, shard_rows=4).path


def flip(file, place, bits=0xFF):
    with file.open("r+b") as opened:
        opened.seek(place)
        (byte,) = opened.read(1)
        opened.seek(place)
        opened.write(bytes([byte ^ bits]))


@pytest.mark.parametrize("name", [SHARD, "index.bin", "manifest.json"])
@pytest.mark.parametrize(
    "damage",
    [os.unlink, lambda file: os.truncate(file, 0), lambda file: os.truncate(file, file.stat().st_size - 9)],
    ids=["missing", "emptied", "cut"],
)
def test_a_missing_or_cut_file_is_named_on_opening(path, name, damage):
    damage(path / name)
    with pytest.raises(jl.JaglineError, match=name):
        jl.Store(path)


@pytest.mark.parametrize("name", [SHARD, "index.bin", "manifest.json"])
def test_any_altered_byte_is_named(path, name):
    rng = np.random.default_rng(0)
    readers = list(READERS.values())
    for turn, place in enumerate(rng.permutation((path / name).stat().st_size)[:300].tolist()):
        bits = 1 << int(rng.integers(8))
        flip(path / name, place, bits)
        with pytest.raises(jl.JaglineError, match=name):
            readers[turn % len(readers)](jl.Store(path))
        flip(path / name, place, bits)
    assert all(read(jl.Store(path)) == ROWS for read in readers)


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
@pytest.mark.parametrize("damage", ["cut", "altered", "removed"])
def test_damage_to_a_shard_in_use_is_named(path, read, damage):
    os.utime(path / SHARD, (0, 0))  # or the change may fall within the same tick of the file system's clock
    store = jl.Store(path)
    assert read(store) == ROWS
    if damage == "cut":
        os.truncate(path / SHARD, 0)
    elif damage == "altered":
        flip(path / SHARD, 600)
    else:
        (path / SHARD).unlink()
    with pytest.raises(jl.JaglineError, match=SHARD):
        read(store)


def test_swapped_shards_are_noticed(tmp_path):
    path = jl.write(tmp_path / "store", pa.table({"n": range(8)}), shard_rows=4).path
    (path / SHARD).write_bytes((path / "shard-00000.arrow").read_bytes())
    with pytest.raises(jl.JaglineError, match=SHARD):
        jl.Store(path)[4]


def test_an_open_store_never_mixes_in_the_rows_of_its_replacement(tmp_path):
    store = jl.write(tmp_path / "store", pa.table({"n": range(8)}), shard_rows=4)
    assert store[0] == {"n": 0}
    jl.write(store.path, pa.table({"n": range(10, 18)}), shard_rows=4, overwrite=True)
    with pytest.raises(jl.JaglineError, match=SHARD):
        jl.take(store, [0, 4])


def test_every_block_under_a_long_row_is_checked_and_no_other(tmp_path):
    rows = [{"v": np.full(length, 1, np.uint8)} for length in (5, 6 * BLOCK_BYTES, 5)]
    store = jl.write(tmp_path / "store", rows)
    flip(store.path / "shard-00000.arrow", 3 * BLOCK_BYTES)
    store = jl.Store(store.path)
    assert jl.take(store, [0, 2])["v"].tolist() == [[1] * 5] * 2
    for read in (lambda: jl.take(store, [1]), lambda: store[1], store.verify):
        with pytest.raises(
            jl.JaglineError, match=f"shard-00000.arrow was altered: the block at byte {3 * BLOCK_BYTES}"
        ):
            read()


@pytest.mark.parametrize("cell", range(1, 13))
def test_a_well_sealed_index_that_points_outside_a_shard_is_refused(path, cell):
    manifest = Manifest.load(path)
    chunks = manifest.chunks.copy()
    chunks[0, cell] = manifest.shards[0].bytes  # row 0's lists are empty, and even an empty span may not lie there
    replace(manifest, chunks=chunks).save(path)
    with pytest.raises(jl.JaglineError, match="does not fit its shards"):
        jl.Store(path)


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_well_sealed_offsets_that_point_outside_their_column_are_refused(path, read):
    manifest = Manifest.load(path)
    flip(path / SHARD, manifest.chunks[1, 3] + 4 + 2)  # the second offset of "ids" becomes millions
    checksums = manifest.block_checksums.copy()
    checksums[1] = xxhash.xxh3_64_intdigest((path / SHARD).read_bytes())
    replace(manifest, block_checksums=checksums).save(path)
    with pytest.raises(jl.JaglineError, match=f"{SHARD} was altered: its offsets"):
        read(jl.Store(path))


def test_a_manifest_cannot_name_a_file_outside_its_folder(path):
    manifest = Manifest.load(path)
    replace(manifest, shards=(replace(manifest.shards[0], file="../other.arrow"), *manifest.shards[1:])).save(path)
    with pytest.raises(jl.JaglineError, match="outside its folder"):
        jl.Store(path)
