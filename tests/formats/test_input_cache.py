import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest

from jagline import JaglineError
from jagline.formats import BadRows, input_files, reading_as
from jagline.formats._cache import cached
from jagline.remote._cache import Cache, cache_folder
from jagline.util._messages import quietly, say, say_progress


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("JAGLINE_CACHE", str(tmp_path / "cache"))
    (tmp_path / "a.txt").write_text("one")
    return tmp_path / "a.txt"


def build(folder):
    (folder / "result").write_text("built")


def test_the_folder_follows_the_environment(tmp_path, monkeypatch):
    monkeypatch.delenv("JAGLINE_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_folder() == tmp_path / "jagline"
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cache_folder() == tmp_path / ".cache" / "jagline"


def test_an_entry_is_keyed_by_content_and_settings(source):
    first = cached(source, {"n": 1}, build, what="first")
    moved = source.rename(source.with_name("b.txt"))
    assert cached([moved], {"n": 1}, pytest.fail, what="again") == first
    assert (first / "result").read_text() == "built"
    other_settings = cached(moved, {"n": 2}, build, what="second")
    moved.write_text("two")
    assert len({first, other_settings, cached(moved, {"n": 1}, build, what="third")}) == 3


def test_input_that_changes_during_the_build_leaves_no_entry(source):
    with pytest.raises(JaglineError, match="changed while it was read"):
        cached(source, {}, lambda folder: source.write_text("longer"), what="rows")
    assert [path.name for path in cache_folder().iterdir()] == ["locks"]


def test_two_jobs_build_an_entry_once_and_clearing_spares_it(source):
    started, finish, builds = threading.Event(), threading.Event(), []

    def slow(folder):
        builds.append(folder)
        started.set()
        finish.wait(60)
        build(folder)

    with ThreadPoolExecutor(2) as pool:
        jobs = [pool.submit(cached, source, {}, slow, what="rows") for _ in range(2)]
        started.wait(60)
        Cache().clear()
        finish.set()
    assert len(builds) == 1
    assert [(job.result() / "result").read_text() for job in jobs] == ["built", "built"]


def test_a_killed_job_blocks_nothing_and_leaves_no_part(source):
    script = (
        "import os, sys; from jagline.formats._cache import cached\n"
        "cached(sys.argv[1], {}, lambda folder: ((folder / 'part').touch(), os.kill(os.getpid(), 9)), what='rows')"
    )
    assert subprocess.run([sys.executable, "-c", script, source]).returncode == -9
    assert Cache().items() == []
    assert [path.name for path in cached(source, {}, build, what="rows").iterdir()] == ["result"]


def test_no_lock_file_outlasts_its_use(source):
    cached(source, {"n": 0}, build, what="rows")
    (cache_folder() / "locks" / ("0" * 32)).touch()  # as a killed job leaves it
    fsspec.filesystem("memory").pipe(url := f"memory://{source.parent.name}/a.txt", b"far")
    assert [file.read_text() for file in input_files(url)] == ["far"]
    cached(source, {"n": 1}, build, what="rows")
    assert [path.name for path in (cache_folder() / "locks").iterdir()] == ["tally"]


def test_listing_and_clearing_touch_entries_alone(source):
    cached(source, {}, build, what="rows of a.txt")
    (foreign := cache_folder() / ("0" * 32)).mkdir()
    (entry,) = Cache().items()
    assert entry.what == "rows of a.txt" and entry.size > len("built")
    assert Cache().clear() == entry.size
    assert Cache().items() == [] and foreign.exists()


def test_skipped_rows_are_reported_whenever_the_entry_is_used(source, capsys):
    def skipping(folder):
        (bad_rows := BadRows(skip=True)).add("a.txt, line 7", "it is cut")
        bad_rows.report()

    for how in (skipping, pytest.fail):
        cached(source, {}, how, what="rows")
        assert capsys.readouterr().err == "skipped 1 bad row:\n  a.txt, line 7: it is cut\n"


def test_every_notice_but_no_progress_is_repeated_even_after_a_quiet_build(source, capsys):
    def talking(folder):
        say_progress("packing a.txt")
        say("warning: it seems to hold test data")

    with quietly():
        cached(source, {}, talking, what="rows")
    cached(source, {}, pytest.fail, what="rows")
    assert capsys.readouterr().err == "warning: it seems to hold test data\n"


def test_a_notice_about_a_file_comes_once_in_each_command(source, capsys):
    source.write_bytes(b"caf\xe9")

    def reading(folder):
        assert [file.read_text() for file in input_files([source, source])] == ["café", "café"]

    for steps in (["fit", "encode"], ["fit", "encode"], ["encode"]):
        with reading_as():
            for step in steps:
                cached(source, {"step": step}, reading, what="rows")
        assert capsys.readouterr().err.count("--encoding") == 1


def test_a_folder_of_files_with_one_fault_gets_ten_notices(tmp_path, capsys):
    for number in range(30):
        (tmp_path / f"{number}.txt").write_bytes(b"caf\xe9")
    with reading_as():
        assert {file.read_text() for file in input_files(tmp_path)} == {"café"}
    said = capsys.readouterr().err
    assert said.count("--encoding") == 10 and said.endswith("(further such files are not listed)\n")
