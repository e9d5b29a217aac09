"""Writing is all or nothing, and streams."""

import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import jagline as jl

OLD, NEW = [{"v": 1}], [{"v": 2}, {"v": 3}]
MORE_THAN_A_CHUNK = pa.record_batch({"v": np.arange(1_200_000)})


def names_in(folder):
    return sorted(file.name for file in folder.iterdir())


@contextmanager
def stalled_writer(path):
    """A process that has shards on disk and waits for more rows. It is killed on leaving."""
    script = """
import sys
import numpy as np, pyarrow as pa
import jagline as jl

def batches():
    yield from [pa.record_batch({"v": np.arange(1_200_000)})] * 2
    print("stalled", flush=True)
    sys.stdin.read()

jl.write(sys.argv[1], batches(), shard_rows=500_000, overwrite=True)
"""
    with subprocess.Popen([sys.executable, "-c", script, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        try:
            assert child.stdout.readline() == b"stalled\n"
            assert list(path.parent.glob(".*/*/*.arrow"))
            yield
        finally:
            child.kill()
    assert child.returncode == -signal.SIGKILL


@pytest.mark.parametrize("error", [OSError("the source broke"), KeyboardInterrupt()])
@pytest.mark.parametrize("as_reader", [False, True])
def test_an_exception_in_the_data_passes_through_and_changes_nothing(tmp_path, error, as_reader):
    def data():
        def batches():
            yield MORE_THAN_A_CHUNK
            raise error

        return pa.RecordBatchReader.from_batches(MORE_THAN_A_CHUNK.schema, batches()) if as_reader else batches()

    jl.write(tmp_path / "old", OLD)
    for name in ("old", "new"):
        with pytest.raises(type(error)):
            jl.write(tmp_path / name, data(), overwrite=True)
    assert names_in(tmp_path) == ["old"]
    assert list(jl.Store(tmp_path / "old")) == OLD


def test_a_killed_writer_leaves_no_store_and_needs_no_cleaning(tmp_path):
    with stalled_writer(tmp_path / "store"), pytest.raises(jl.JaglineError, match="another process is writing"):
        jl.write(tmp_path / "store", NEW)
    with pytest.raises(jl.JaglineError, match="is not a store"):
        jl.Store(tmp_path / "store")
    assert list(jl.write(tmp_path / "store", NEW)) == NEW
    assert names_in(tmp_path) == ["store"]


def test_a_killed_overwrite_keeps_the_old_store(tmp_path):
    jl.write(tmp_path / "store", OLD)
    with stalled_writer(tmp_path / "store"):
        assert list(jl.Store(tmp_path / "store")) == OLD
    assert list(jl.Store(tmp_path / "store")) == OLD


def test_a_failing_disk_is_an_error_that_changes_nothing(tmp_path):
    script = """
import resource, sys
import numpy as np, pyarrow as pa
import jagline as jl

resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
try:
    jl.write(sys.argv[1], pa.table({"v": np.arange(100_000)}), overwrite=True)
except jl.JaglineError as error:
    print(error)
"""
    jl.write(tmp_path / "store", OLD)
    done = subprocess.run([sys.executable, "-c", script, tmp_path / "store"], capture_output=True, text=True)
    assert done.stdout.startswith(f"cannot write {tmp_path / 'store'}"), done.stderr
    assert names_in(tmp_path) == ["store"]
    assert list(jl.Store(tmp_path / "store")) == OLD


def test_a_store_is_replaced_only_when_asked(tmp_path):
    path = tmp_path / "store"
    jl.write(path, NEW, shard_rows=1)
    with pytest.raises(jl.JaglineError, match="overwrite=True"):
        jl.write(path, OLD)
    assert list(jl.write(path, jl.Store(path), overwrite=True)) == NEW
    assert names_in(path) == ["index.bin", "manifest.json", "shard-00000.arrow"]
    assert names_in(tmp_path) == ["store"]


def test_nothing_but_a_store_or_an_empty_folder_is_replaced(tmp_path):
    notes = tmp_path / "notes.txt"
    notes.write_text("keep")
    for path in (tmp_path, notes):
        with pytest.raises(jl.JaglineError, match="is not a store, so it will not be replaced"):
            jl.write(path, NEW, overwrite=True)
    assert notes.read_text() == "keep"
    (tmp_path / "empty").mkdir()
    assert list(jl.write(tmp_path / "empty", NEW)) == NEW


def test_files_that_appear_during_the_write_are_kept(tmp_path):
    notes = tmp_path / "store" / "notes.txt"

    def rows():
        notes.parent.mkdir()
        notes.write_text("keep")
        yield from NEW

    with pytest.raises(jl.JaglineError, match="will not be replaced"):
        jl.write(notes.parent, rows())
    assert notes.read_text() == "keep"


@pytest.mark.parametrize("options", [{"shard_rows": 0}, {"shard_rows": 1.5}, {"metadata": {"a": {1}}}])
def test_bad_options_are_named(tmp_path, options):
    with pytest.raises(jl.JaglineError, match=next(iter(options))):
        jl.write(tmp_path / "store", NEW, **options)
    assert names_in(tmp_path) == []


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("form", ["dicts", "batches"])
def test_a_stream_far_larger_than_the_memory_used_is_written(tmp_path, form):
    script = """
import re, shutil, sys
import numpy as np, pyarrow as pa
import jagline as jl

def stream():
    for number in range(4000):
        values = np.full(12_500, number)
        if number % 20 == 0:
            memory.append(int(re.search(r"RssAnon:\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024)
        yield {"v": values} if sys.argv[2] == "dicts" else pa.record_batch({"v": values})

memory = []
store = jl.write(sys.argv[1], stream())
print(sum(file.stat().st_size for file in store.path.iterdir()), max(memory) - memory[0], "torch" in sys.modules)
shutil.rmtree(store.path)
"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path / "store", form], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    written, growth, imported_torch = done.stdout.split()
    assert int(written) > 400e6
    assert int(growth) < int(written) / 3
    assert imported_torch == "False"


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_store_that_is_replaced_is_never_absent_where_the_system_can_swap(tmp_path, monkeypatch, can_exchange):
    path, rename, gaps = jl.write(tmp_path / "store", [{"a": 1}]).path, Path.rename, []
    monkeypatch.setattr(Path, "rename", lambda *paths: (rename(*paths), gaps.append(not path.exists()))[0])
    if not can_exchange:
        monkeypatch.setattr("jagline.util._files._RENAME_EXCHANGE", 1 << 20)  # refused, as on NFS
    assert jl.write(path, [{"a": 2}], overwrite=True)[0] == {"a": 2}
    assert any(gaps) == (not can_exchange or sys.platform != "linux")
    assert list(tmp_path.iterdir()) == [path]
