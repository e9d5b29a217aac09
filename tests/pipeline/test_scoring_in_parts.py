"""`predict` and `eval` on raw files that are read once, by one worker or by several."""

import gzip
import json
import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from launched import free_port, run_together

import jagline as jl
from jagline.cluster._team import Workers
from jagline.formats import _pieces

PART_BYTES = 4000


def log(rows, seed):
    rng = np.random.default_rng(seed)
    user, item = rng.zipf(1.3, rows) % 200, rng.integers(30, size=rows)
    columns = {"id": [f"r{seed}-{row}" for row in range(rows)], "user": user, "item": [f"i{each}" for each in item]}
    return pd.DataFrame(columns | {"shop": rng.choice(list("abc"), rows), "click": rng.random(rows) < item / 40})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A run with split tables, and a day of three files, of which the second is cut into blocks."""
    (folder := tmp_path_factory.mktemp("parts")).joinpath("day").mkdir()
    log(1500, 0).to_csv(folder / "train.csv", index=False)
    pd.DataFrame({"item": [f"i{each}" for each in range(28)], "kind": list("uv") * 14}).to_csv(
        folder / "items.csv", index=False
    )
    options = {"join": str(folder / "items.csv"), "ignore": "id", "steps": 5, "split_tables": True}
    jl.train("ctr", model="deepfm", train=folder / "train.csv", out=folder / "run", **options)
    log(300, 1).to_csv(folder / "day/a.csv.gz", index=False)
    log(900, 2).to_csv(folder / "day/b.csv", index=False)
    log(200, 3).to_parquet(folder / "day/c.parquet")
    return folder


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    run = Workers.run

    def with_small_parts(workers, job, shared=None):
        return run(workers, lambda team: setattr(_pieces, "LEAST_BYTES", PART_BYTES) or job(team), shared)

    monkeypatch.setattr(Workers, "run", with_small_parts)
    monkeypatch.setattr(_pieces, "LEAST_BYTES", PART_BYTES)


@pytest.fixture
def capsys(capfd):
    """So that `command` also hears the workers."""
    return capfd


def test_files_are_scored_as_their_rows_in_memory_are_and_leave_the_cache_empty(folder, command, tmp_path, monkeypatch):
    monkeypatch.setenv("JAGLINE_CACHE", str(tmp_path / "cache"))
    rows, model = pd.concat([log(300, 1), log(900, 2), log(200, 3)]), jl.load(folder / "run", by="shop")
    command("predict", folder / "run", folder / "day", "--out", tmp_path / "scores.csv")
    written = pd.read_csv(tmp_path / "scores.csv")
    assert written["id"].tolist() == rows["id"].tolist()
    assert written["score"].to_numpy() == pytest.approx(model.predict(rows)["score"], abs=1e-6)
    found, wanted = command("eval", folder / "run", folder / "day", "--by", "shop", "--json").json, model.evaluate(rows)
    assert pd.json_normalize(found).iloc[0].to_dict() == pytest.approx(pd.json_normalize(wanted).iloc[0].to_dict())
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


def test_any_number_of_workers_gives_the_same_bytes_and_notices(folder, command, tmp_path):
    def predicted(name, *options):
        said = command("predict", folder / "run", folder / "day", "--out", tmp_path / name, *options).err
        return (tmp_path / name).read_bytes(), said.replace(name, "")

    alone = predicted("1.csv")
    assert predicted("2.csv", "--workers", 2, "--split-tables=false") == predicted("3.csv", "--workers", 3) == alone
    scoring = ["eval", folder / "run", folder / "day", "--by", "user", "--json"]
    assert command(*scoring, "--workers", 3) == command(*scoring)
    assert "of the 1,400 rows" in command(*scoring).err


def test_a_launchers_processes_write_a_folder_of_parts(folder, command, tmp_path):
    command("predict", folder / "run", folder / "day", "--out", tmp_path / "whole.parquet")
    (parts := tmp_path / "parts").mkdir()
    (parts / "predictions-000099.parquet").write_text("of an earlier, longer input")
    small = f"import sys, jagline.formats._pieces as p; p.LEAST_BYTES = {PART_BYTES}"
    program = [sys.executable, "-c", f"{small}; from jagline.cli import main; sys.exit(main())"]
    place = os.environ | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    arguments = [*program, "predict", folder / "run", folder / "day", "--out", f"{parts}/"]
    said = run_together(*((arguments, {"env": place | {"RANK": rank, "GLOO_SOCKET_IFNAME": "lo"}}) for rank in "01"))
    assert ["wrote 1,400 rows" in errors for _, errors in said] == [True, False]
    assert len(list(parts.glob("*.parquet"))) > 3 and (parts / "_SUCCESS").exists()
    assert pd.read_parquet(parts).equals(pd.read_parquet(tmp_path / "whole.parquet"))
    (parts / "notes.txt").write_text("mine")
    assert "notes.txt" in command("predict", folder / "run", folder / "day", "--out", f"{parts}/", status=2).err
    assert (parts / "_SUCCESS").exists()


def test_a_bad_row_leaves_the_earlier_parts_whole(folder, command, tmp_path):
    job = ["predict", folder / "run", "--out", f"{tmp_path}/parts/"]
    command(*job, folder / "day")
    earlier = pd.read_parquet(tmp_path / "parts")
    log(900, 1).to_csv(tmp_path / "a.csv", index=False)
    (tmp_path / "b.csv").write_text(log(400, 2).to_csv(index=False) + "," * 30 + "x\n")
    assert "b.csv" in command(*job, tmp_path / "a.csv", tmp_path / "b.csv", status=2).err
    assert (tmp_path / "parts/_SUCCESS").exists() and pd.read_parquet(tmp_path / "parts").equals(earlier)
    command(*job, tmp_path / "a.csv")
    assert len(pd.read_parquet(tmp_path / "parts")) == 900 and not list((tmp_path / "parts").glob(".*"))


def test_a_later_workers_bad_rows_are_refused_or_counted(folder, command, tmp_path):
    log(400, 1).to_csv(tmp_path / "a.csv.gz", index=False)
    (tmp_path / "b.csv.gz").write_bytes(gzip.compress(log(400, 2).assign(click="x").to_csv(index=False).encode()))
    scoring = ["eval", folder / "run", tmp_path / "a.csv.gz", tmp_path / "b.csv.gz", "--json"]
    assert command(*scoring, "--workers", 2, status=2).err == command(*scoring, status=2).err
    skipped = command(*scoring, "--skip-bad-rows", "--workers", 2)
    assert json.loads(skipped.out)["rows"] == 400 and "skipped 400 bad rows" in skipped.err


def test_a_worker_holds_only_its_rows_of_a_split_table_and_one_process_maps_them(folder):
    def held(scorer, paths):
        assert sum(map(len, scorer.predict(scorer._encode(paths, streamed=True)))) in (0, 1400)
        table, shard = scorer.model.tables[-1], scorer._split_tables._rounds.shards[-1]
        return table.weight.is_meta, len(shard.tensors["weight"]) / table.rows

    shared = jl.load(folder / "run", workers=2)._scorer
    assert shared._on_team(held, [folder / "day"]) == (True, pytest.approx(0.5, abs=0.01))
    assert "model" not in vars(shared)
    alone = jl.load(folder / "run").module
    if sys.platform == "linux":
        maps = Path("/proc/self/maps").read_text().splitlines()
        spans = [[int(end, 16) for end in line.split()[0].split("-")] for line in maps if str(folder) in line]
        assert any(start <= alone.tables[-1].weight.data_ptr() < stop for start, stop in spans)


@pytest.mark.long
def test_workers_share_a_store_and_an_export(folder, command, tmp_path):
    command("pack", "ctr", folder / "day", "--like", folder / "run", "--out", store := tmp_path / "store")
    command("export", folder / "run", "--out", tmp_path / "export")
    alone, shared = (jl.load(folder / "run", batch_size=4, by="shop", workers=count) for count in (1, 3))
    assert shared.evaluate(store) == alone.evaluate(store) and len(alone.evaluate(store)["by"]) == 3
    found = jl.load(tmp_path / "export", batch_size=4, workers=2).predict(store)
    assert found["score"] == pytest.approx(alone.predict(folder / "day")["score"], abs=1e-5)
    assert found.unknown == alone.predict(folder / "day").unknown
