"""Any number of workers write the same bytes, and these hold what one part would."""

import os
import re
import signal
import sys

import pytest
from launched import run_together
from small_parts import MAIN, SHRINK, contents, log_in_files, use_small_parts

import jagline as jl
from jagline.cluster._team import Workers
from jagline.features import Features
from jagline.pipeline._options import Training
from jagline.pipeline._packing import prepare
from jagline.pipeline._recipe import Data
from jagline.recipes.ctr import recipe


@pytest.fixture(autouse=True)
def few_kept_rows(monkeypatch, tmp_path):
    monkeypatch.setattr("jagline.features._samples._MOST_KEPT_ROWS", 500)
    monkeypatch.setenv("JAGLINE_CACHE", str(tmp_path / "cache"))


def summary(store):
    features = Features.load(store.path)
    return store.fingerprint, store.metadata, features.fingerprint, features.ids()


def test_a_store_is_the_same_on_any_number_of_workers(tmp_path, command, monkeypatch):
    log = log_in_files(tmp_path / "log")
    (log / "d.csv").write_text("user,item,tags,price,when,session,share,spent,click\nu1,i1,,2,1700000000,s,1,much,1\n")
    (items := tmp_path / "items.csv").write_text("item,kind\n" + "".join(f"i{n},k{n % 4}\n" for n in range(250)))
    options = ["--label", "spent", "--task", "regression", "--weight", "share", "--join", items, "--skip-bad-rows"]
    told = command("pack", "ctr", log, "--out", tmp_path / "whole", *options).err
    use_small_parts(monkeypatch)
    assert command("pack", "ctr", log, "--out", tmp_path / "1", *options).err == told
    assert "d.csv, line 2" in told and "of the 3,001 rows" in told
    assert summary(jl.Store(tmp_path / "1")) == summary(jl.Store(tmp_path / "whole"))
    assert len(list(tmp_path.glob("1/shard-*"))) > 10
    for workers in (2, 3):
        command("pack", "ctr", log, "--out", tmp_path / str(workers), *options, "--workers", workers)
        assert contents(tmp_path / str(workers)) == contents(tmp_path / "1")
    assert "0 entries" in command("cache", "list").out


@pytest.mark.parametrize(
    ("options", "repeats"),
    [
        ({"time_column": "when", "test_from": "1700027000"}, 1),
        ({"time_column": "none", "hash_buckets": 64}, 2),
        ({"time_column": "none", "task": "ranking", "group": "session"}, 1),
        ({"time_column": "when", "task": "ranking", "group": "session"}, 1),
    ],
    ids=["by time", "copies", "groups", "groups by time"],
)
def test_training_holds_out_the_same_rows(tmp_path, monkeypatch, options, repeats):
    def stores(workers):
        monkeypatch.setenv("JAGLINE_CACHE", str(tmp_path / f"cache-{workers}"))
        data = Data(train=[str(log)], valid=(), test=(), training=Training(), hold_out=True)
        setup = prepare(recipe, data, recipe.Options(label="click", no_statistics=True, **options), Workers(workers))
        found = [setup.train_in_full, setup.valid, *filter(None, [setup.test])]
        return len(list(found[0].path.glob("shard-*"))), [(each.fingerprint, each.metadata) for each in found]

    log = log_in_files(tmp_path / "log", repeats=repeats)
    whole = stores(1)
    use_small_parts(monkeypatch)
    shared = stores(3)
    assert shared[1] == whole[1] and shared[0] > whole[0] == 1


def test_a_continued_run_grows_alike(tmp_path, command, monkeypatch):
    def continued(workers):
        monkeypatch.setenv("JAGLINE_CACHE", str(tmp_path / f"cache-{workers}"))
        data = Data(train=[str(days[1])], valid=(), test=(), training=Training(), hold_out=True, continued=earlier)
        setup = prepare(recipe, data, recipe.Options(label="click", no_statistics=True), Workers(workers))
        return summary(setup.train_in_full), setup.changes

    days = [log_in_files(tmp_path / f"day-{day}", day) for day in range(2)]
    first = ["--label", "click", "--time-column", "when", "--no-statistics", "--model", "deepfm", "--patience", 1]
    command("train", "ctr", "--train", days[0], "--out", tmp_path / "run", *first)
    earlier = jl.Run(tmp_path / "run")
    whole = continued(1)
    use_small_parts(monkeypatch)
    assert continued(2) == whole and whole[1]["carried"] and whole[1]["added"]


def test_late_codes_are_read_again_and_the_first_bad_row_is_named(tmp_path, command, monkeypatch):
    use_small_parts(monkeypatch)
    lines = ["click,code,user", *(f"{row % 2},{row % 97 / 4},u{row % 50}" for row in range(12_000))]
    lines[11_000:11_100] = [f"1,V{row},u1" for row in range(100)]
    (log := tmp_path / "log.csv").write_text("\n".join(lines))
    command("pack", "ctr", log, "--out", tmp_path / "store", "--workers", 2)
    assert not Features.load(tmp_path / "store").layout.buckets
    lines[10_500] = lines[11_900] = "1,2,3,4"
    log.write_text("\n".join(lines))
    told = command("pack", "ctr", log, "--out", tmp_path / "bad", "--workers", 3, status=2).err
    assert re.search(r"log.csv, line 10501: the row has 4 cells.* leave such rows out$", told)
    assert not (tmp_path / "bad").exists() and not list(tmp_path.glob(".jagline*"))


KILL_AT_THE_SIXTH_PART = """
import os, pathlib, signal, sys

def kill(event, arguments):
    if event == "os.rename" and len(list(pathlib.Path(os.environ["JAGLINE_CACHE"]).glob("*/*/[!.]*/part.json"))) == 5:
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill)
"""


def test_a_killed_packing_keeps_its_finished_parts(tmp_path, command, monkeypatch):
    job = ["pack", "ctr", log := log_in_files(tmp_path / "log"), "--label", "click", "--out"]
    killed = [sys.executable, "-c", SHRINK + KILL_AT_THE_SIXTH_PART + MAIN, *job, tmp_path / "store"]
    use_small_parts(monkeypatch)

    def start_again():
        told = command(*job, tmp_path / "store", "--overwrite").err
        command(*job, tmp_path / "unbroken", "--overwrite")
        assert contents(tmp_path / "store") == contents(tmp_path / "unbroken")
        assert not list(tmp_path.glob("cache/**/*.arrow"))
        return told

    run_together((killed, {}), status=-signal.SIGKILL)
    next(tmp_path.glob("cache/*/*/[!.]*/rows-0.arrow")).write_bytes(b"damaged")
    assert re.search(r"4 of \d+ parts were parsed by an earlier start", start_again())

    run_together(([*killed, "--overwrite"], {}), status=-signal.SIGKILL)
    before, text = (log / "a.csv").stat(), (log / "a.csv").read_text()
    (log / "a.csv").write_text(text.replace("\nu", "\nv"))
    os.utime(log / "a.csv", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "earlier start" not in start_again()
