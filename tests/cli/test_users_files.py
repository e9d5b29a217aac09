"""No command removes or replaces a user's file or one of its own inputs."""

import os
import shutil
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import toys
from click_logs import criteo_like

import jagline as jl
from jagline.cli import main
from jagline.formats import write_table

SMALL = "--model wide --steps 4"
TRAIN = f"train ctr --train in/a.tsv {SMALL}"
BENCH = f"bench ctr {SMALL} --batch-size 32"


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (folder / "in").mkdir()
    criteo_like(folder / "in/a.tsv", 200)
    criteo_like(folder / "in/b.tsv", 100, 1)
    (folder / "in/c.csv").write_text((folder / "in/b.tsv").read_text().replace("\t", ","))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for line in (f"{TRAIN} --out run", "pack ctr in/a.tsv --out store", "export run --out export"):
            assert main(line.split()) == 0
    return folder


@pytest.fixture
def project(template, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(template, tmp_path / "project"))
    return Path.cwd()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.suffix != ".log"}


def put(name, text="mine"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    return Path(name)


# A user's file that is put in the way, or a copy of an input; the command; and a part of its refusal.
REFUSALS = [
    ("new/test/mine.csv", f"{TRAIN} --test in/b.tsv --out new", "new holds test/mine.csv"),
    ("new/features", f"{TRAIN} --out new", "new holds features"),
    ("new/config.json", f"{TRAIN} --out new", "config.json"),
    ("new/model.safetensors", f"{TRAIN} --out new", "is not a jagline run"),
    ("new/logs/worker-0.log", f"{TRAIN} --out new", "is not a jagline run"),
    ("run/test/b.tsv", f"{TRAIN} --test run/test --out run", "run holds test/b.tsv"),
    ("run/features/mine.txt", f"{TRAIN} --out run --resume never", "run holds features/mine.txt"),
    ("new/mine.txt", "pack ctr in/a.tsv --out new --overwrite", "is not a store"),
    ("store/mine.txt", "pack ctr in/a.tsv --out store --overwrite", "mine.txt is no part of the store"),
    ("store/features/mine.txt", "pack ctr in/a.tsv --out store --overwrite", "mine.txt is no part of the store"),
    ("store/b.tsv", "pack ctr store/b.tsv --out store --overwrite", "b.tsv"),
    (None, "pack ctr in/b.tsv --like store --out store --overwrite", "is an input"),
    (None, "predict run in/c.csv --out in/c.csv", "is an input"),
    (None, "predict run in --out in/../in/c.csv", "is an input"),
    (None, "predict run in/*.csv --out in/c.csv", "is an input"),
    (None, "predict run in/c.csv --out run/metrics.jsonl", "is an input"),
    ("new/mine.txt", "export run --out new", "is not an export"),
    ("export/preprocessing/mine.txt", "export run --out export", "mine.txt is no part of the export"),
    (None, "export run --out run", "is not an export"),
    ("run/report.html", "report run", "is not one that jagline wrote"),
    ("report.html", "report run run", "is not one that jagline wrote"),
    ("new/test.csv", "demo --rows 1000 --out new", "is not this demo's"),
    (None, f"{BENCH} --train in/a.tsv --json in/a.tsv", "is an input"),
    (None, f"{BENCH} --train store --json store/manifest.json", "is an input"),
    (None, f"{BENCH} --train in/a.tsv --init run --profile run/config.json", "is an input"),
]


@pytest.mark.parametrize(("name", "line", "refusal"), REFUSALS, ids=[f"{n}: {line}" for n, line, _ in REFUSALS])
def test_every_writing_command_refuses_what_is_in_its_way(project, command, name, line, refusal):
    if name:
        put(name, Path("in/b.tsv").read_text())
    before = contents(project)
    assert refusal in command(*line.split(), status=2).err
    assert {path: content for path, content in contents(project).items() if path.name != ".lock"} == {
        path: content for path, content in before.items() if path.name != ".lock"
    }


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_an_input_is_known_under_another_name(project, command, link):
    link(project / "in/c.csv", "other.csv")
    assert "is an input" in command("predict", "run", "in/c.csv", "--out", "other.csv", status=2).err
    assert (
        "is an input" in command("predict", "run", "other.csv", "--out", (project / "in/c.csv").as_uri(), status=2).err
    )


def test_a_run_in_a_users_folder_leaves_their_files_alone(project, command):
    mine = [put(f"new/{name}") for name in ("report.html", "report.json", "logs/mine.log", "notes.txt")]
    assert (
        "the run has no new report"
        in command(*TRAIN.split(), "--out", "new", "--write-predictions", "--valid", "in/b.tsv").err
    )
    mine += [put(f"new/{name}") for name in ("predictions/mine.csv", "best/mine.txt", "checkpoints/mine.txt")]
    command(*TRAIN.split(), "--out", "new", "--resume", "never")
    assert jl.Run("new/replaced-1").finished and Path("new/replaced-1/logs/worker-0.log").exists()
    command("eval", "new/replaced-1", "in/b.tsv")

    shutil.rmtree("new/checkpoints/step-000000004")  # as if it had died before its first checkpoint
    Path("new/model.safetensors").unlink()
    command(*TRAIN.split(), "--out", "new")
    assert [path.read_text() for path in mine] == ["mine"] * len(mine)


def test_what_a_callback_puts_in_a_checkpoint_outlasts_its_pruning(tmp_path):
    def add_a_file(event):
        if event.kind == "checkpoint":
            put(event.path / "mine.txt")

    options = {"batch_size": 8, "steps": 3, "checkpoint_every": 1, "recovery": jl.Recovery(keep_checkpoints=1)}
    data = toys.store(tmp_path / "store", 20)
    run = jl.fit(
        toys.Net(), toys.BCE, data, out=tmp_path / "run", optimizer=toys.sgd, callbacks=[add_a_file], **options
    )
    assert run.checkpoints == [3]
    assert len(list(run.path.glob("checkpoints/*/mine.txt"))) == 3
    assert len(list(run.path.glob("checkpoints/*/*.safetensors"))) == 2


def test_a_resume_may_bring_another_test_split(project, command):
    for test, rows in (("in/b.tsv", 100), ("in/a.tsv", 200)):
        assert command(*TRAIN.split(), "--test", test, "--out", "run", "--json").json["test"]["rows"] == rows
    command(*TRAIN.split(), "--out", "run", "--resume", "never")
    assert not Path("run/test").exists() and len(jl.Store("run/replaced-1/test")) == 200


def test_commands_replace_their_own_output(project, command):
    for line in ("pack ctr in/b.tsv --out store --overwrite", "export run --out export", "report run"):
        command(*line.split())
    for _ in range(2):
        command("predict", "run", "in/c.csv", "--out", "run/scores.csv")
        command("demo", "--rows", 1000, "--out", "demo")
    assert len(jl.Store("store")) == 100
    assert not list(project.rglob(".*.partial"))


def test_a_named_output_keeps_its_mode_and_its_link(project, command):
    put("private.csv").chmod(0o600)
    Path("link.csv").symlink_to("private.csv")
    command("predict", "run", "in/c.csv", "--out", "link.csv")
    assert Path("link.csv").is_symlink() and stat.S_IMODE(Path("private.csv").stat().st_mode) == 0o600
    assert len(Path("private.csv").read_text().splitlines()) == 101


def test_of_two_writers_of_one_file_the_last_leaves_all_its_rows(tmp_path):
    both_have_begun, first_is_done = threading.Barrier(2, timeout=60), threading.Event()

    def batches(value, rows):
        yield {"value": [value] * rows}
        both_have_begun.wait()
        assert value == 1 or first_is_done.wait(60)
        yield {"value": [value] * rows}

    with ThreadPoolExecutor(2) as pool:
        jobs = [pool.submit(write_table, tmp_path / "out.csv", batches(*job)) for job in ((1, 5000), (2, 30))]
        assert jobs[0].result() == 10_000
        assert (tmp_path / "out.csv").read_text().split()[1:] == ["1"] * 10_000
        first_is_done.set()
    assert (tmp_path / "out.csv").read_text().split()[1:] == ["2"] * jobs[1].result()


def test_a_job_is_refused_on_a_folder_that_another_holds_and_not_once_that_is_killed(project, command):
    code = (
        "import sys; from jagline.runs._storage import claimed_run\nwith claimed_run('run'): print(flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        assert "another job is running" in command(*TRAIN.split(), "--out", "run", status=2).err
        holder.kill()
    command(*TRAIN.split(), "--out", "run")


def test_without_flock_a_killed_job_blocks_nothing(project, command):
    """No file system at hand lacks flock, so the call is made to fail as it does on such a mount."""
    code = (
        "import errno, fcntl, os, sys\n"
        "def unsupported(*arguments): raise OSError(errno.ENOSYS, 'Function not implemented')\n"
        "fcntl.flock = unsupported\n"
        "from jagline.runs._storage import claimed_run\n"
        "with claimed_run('run'): os.kill(os.getpid(), 9)"
    )
    for _ in range(2):
        ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
        assert ended.returncode == -9 and "has no locks" in ended.stderr


def test_names_from_a_file_cannot_steer_the_terminal(tmp_path, command):
    name = "\x1b]0;owned\x07\x1b[2J"
    (file := tmp_path / "log.csv").write_text(f"label,{name}\n" + "0,a\n1,b\n" * 20)
    train = ["train", "ctr", "--train", file, "--steps", 1, "--out", tmp_path / "run"]
    for result in (command(*train, "--label", "missing", status=2), command(*train)):
        assert "owned" in result.err and not {"\x1b", "\x07"} & set(result.err + result.out)
