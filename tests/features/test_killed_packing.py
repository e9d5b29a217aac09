"""A kill while rows are packed leaves none of them behind for good."""

import os
import signal
import subprocess
import sys

import pytest

# The kill comes at the first rename after a file that holds the ids has been written.
PROGRAM = """
import os, pathlib, signal, sys
from jagline.cli import main

def kill(event, arguments):
    if event == "os.rename" and any(pathlib.Path().rglob(sys.argv[1])):
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill)
main(sys.argv[2:])
"""


@pytest.mark.parametrize(("recipe", "file"), [("ctr", "ids.parquet"), ("din", "items/*.arrow")])
def test_nothing_is_in_the_systems_folder_and_the_next_job_removes_the_rest(
    recipe, file, tmp_path, command, monkeypatch
):
    rows = (f"u{row % 7},i{row % 11},{row},{row % 2}\n" for row in range(60))
    (tmp_path / "log.csv").write_text("user,item,time,label\n" + "".join(rows))
    (system := tmp_path / "system").mkdir()
    monkeypatch.setenv("JAGLINE_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    job = ["pack", recipe, "log.csv", "--out", "store"]
    killed = subprocess.run([sys.executable, "-c", PROGRAM, file, *job], env=os.environ | {"TMPDIR": str(system)})
    assert killed.returncode == -signal.SIGKILL
    assert (left := list(tmp_path.rglob(file))) and not list(system.iterdir())
    command(*job)
    assert not any(path.exists() for path in left)
