"""Folders that hold one table, as Spark, Hive, pyarrow and Hugging Face write them."""

import shutil

import fsspec
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from jagline import JaglineError
from jagline.formats import input_files, read_table
from jagline.formats._cache import cached

TABLE = pa.table({"n": list("12345"), "shop": ["007", "a/b é", None, "007", "x=y"], "day": list("11222")})
ROWS = [(n, shop or "", day) for n, shop, day in zip(*TABLE.to_pydict().values(), strict=True)]


def rows(paths, names=TABLE.column_names):
    chunks = [chunk for file in input_files(paths) for chunk in read_table(file, header=True)]
    assert all(list(chunk.columns) == names for chunk in chunks)
    return sorted(
        row for chunk in chunks for row in zip(*(chunk.text(name).to_pylist() for name in names), strict=True)
    )


def written(folder, format="parquet"):
    ds.write_dataset(TABLE, folder, format=format, partitioning=["shop", "day"], partitioning_flavor="hive")
    shutil.copytree(folder / "shop=007", folder / "_temporary" / "shop=007")
    for name in ("_SUCCESS", "_committed_123", "_started_123", "shop=007/day=1/.part-0.crc"):
        (folder / name).write_text('{"added": []}')
    return folder


@pytest.mark.parametrize("format", ["parquet", "arrow", "csv"])
def test_partitions_come_back_as_written(tmp_path, format):
    folder = written(tmp_path / "rate=0.1" / "clicks", format)
    archive = shutil.make_archive(tmp_path / "clicks", "zip", folder)
    for paths in (folder, f"{folder}/*", f"{folder}/**/part-*", archive):
        assert rows(paths) == ROWS


def test_the_files_are_those_of_pyarrow_dataset(tmp_path):
    folder = written(tmp_path / "clicks")
    shutil.copytree(folder / "shop=007", folder / "_staging")
    assert sorted(file.name for file in input_files(folder)) == sorted(ds.dataset(folder).files)
    assert rows(f"{folder}/_stag*", ["n", "day"]) == [("1", "1"), ("4", "2")]


def test_remote_folders_and_globs_have_partitions(tmp_path):
    url = f"memory://{tmp_path.name}/clicks"
    fsspec.filesystem("memory").put(str(written(tmp_path / "clicks")), url, recursive=True)
    assert rows(url) == rows(f"{url}/*") == rows(f"{url}/**/*.parquet") == ROWS


def test_folders_that_are_named_themselves_give_no_column_and_a_notice(tmp_path, capsys):
    folder = written(tmp_path / "clicks")
    assert rows(sorted((folder / "shop=007").iterdir()), ["n"]) == [("1",), ("4",)]
    assert "folders such as day=1 in the paths give no column" in capsys.readouterr().err
    assert rows(sorted(folder.iterdir()), ["n", "day"]) == [(n, day) for n, _, day in ROWS]
    assert "folders such as shop=007 in the paths give no column" in capsys.readouterr().err


def test_a_column_in_the_file_outranks_its_partition(tmp_path):
    (tmp_path / "day=9").mkdir()
    pq.write_table(TABLE, tmp_path / "day=9" / "part.parquet")
    assert rows(tmp_path) == ROWS


def test_partition_values_are_part_of_the_cache_key(tmp_path):
    (tmp_path / "day=1").mkdir()
    pq.write_table(TABLE.select(["n"]), tmp_path / "day=1" / "part.parquet")
    first = cached(tmp_path, {}, lambda folder: None, what="rows")
    (tmp_path / "day=1").rename(tmp_path / "day=2")
    assert cached(tmp_path, {}, lambda folder: None, what="rows") != first


def test_a_leading_underscore_is_data_among_other_files(tmp_path):
    for name in ("_DSC0001.JPG", "DSC0002.JPG"):
        (tmp_path / name).touch()
    assert len(list(input_files(tmp_path))) == 2


def test_a_hugging_face_folder_gives_its_rows_once(tmp_path):
    for name in ("data-00000-of-00001.arrow", "cache-0a1b.arrow"):
        pyarrow.feather.write_feather(TABLE, tmp_path / name)
    for name in ("state.json", "dataset_info.json"):
        (tmp_path / name).write_text('{"features": {}}')
    assert rows(tmp_path) == ROWS


@pytest.mark.parametrize(
    ("kind", "rows_in", "log"),
    [
        ("Delta", "", "_delta_log/00000000000000000000.json"),
        ("Hudi", "", ".hoodie/hoodie.properties"),
        ("Iceberg", "data", "metadata/00001-5e1c.metadata.json"),
    ],
)
def test_a_versioned_table_is_refused_however_it_is_named(tmp_path, kind, rows_in, log):
    table = tmp_path / "lake" / "clicks"
    parts = written(table / rows_in)
    (table / log).parent.mkdir()
    (table / log).write_text("{}")
    fsspec.filesystem("memory").put(str(table), url := f"memory://{tmp_path.name}/clicks", recursive=True)
    local = [table, table.parent, f"{table}/**/*.parquet", parts / "shop=007", sorted(parts.glob("shop*/*/*.parquet"))]
    archives = [shutil.make_archive(tmp_path / "clicks", format, table) for format in ("zip", "tar")]
    for paths in [*local, *archives, url, f"{url}/**/*.parquet", f"{url}/{parts.relative_to(table) / 'shop=007'}"]:
        with pytest.raises(JaglineError, match=f"in {kind} format.*another folder as plain Parquet"):
            list(input_files(paths))
    assert rows(written(tmp_path / "lake" / "current")) == ROWS
