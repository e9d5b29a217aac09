"""The cache under several jobs, damage and its size limit."""

import subprocess
import sys

import pytest
import warm_python

from jagline.formats._cache import cached
from jagline.remote._cache import Cache

HOLD = (
    "import sys; from jagline.formats._cache import cached\n"
    "def build(folder): (folder / 'rows').write_bytes(bytes(10_000))\n"
    "print(cached(sys.argv[1], {'n': sys.argv[2]}, build, what='rows'), flush=True)\n"
    "sys.stdin.read()"
)


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("JAGLINE_CACHE", str(tmp_path / "cache"))
    (path := tmp_path / "a.txt").write_text("a")
    return path


def job(source, number):
    return warm_python.Popen(
        [sys.executable, "-c", HOLD, source, str(number)], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )


def test_clearing_leaves_what_a_running_job_uses(source, command):
    with job(source, 0) as running:
        running.stdout.readline()
        assert "are in use, and stay" in command("cache", "clear").out
        (item,) = Cache().items()
        assert (item.path / "content/rows").stat().st_size == 10_000
    assert "in use" not in command("cache", "clear").out and not Cache().items()


def test_entries_that_no_job_uses_make_room(source, monkeypatch):
    monkeypatch.setenv("JAGLINE_CACHE_LIMIT", "15kB")
    with job(source, 0) as running:
        folders = [running.stdout.readline().strip()]
        folders += [job(source, number).communicate("")[0].strip() for number in (1, 2, 3)]
        assert {str(item.path / "content") for item in Cache().items()} == {folders[0], *folders[2:]}


@pytest.mark.parametrize("damage", ["zeroed", "removed", "no description"])
def test_a_damaged_entry_is_built_again(source, damage):
    def folder():
        return cached(source, {}, lambda to: (to / "rows").write_text("whole"), what="rows")

    path = folder() / "rows"
    {
        "zeroed": lambda: path.write_bytes(bytes(5)),
        "removed": path.unlink,
        "no description": lambda: (path.parents[1] / "entry.json").write_text("{"),
    }[damage]()
    assert (folder() / "rows").read_text() == "whole"
