"""An export tells nothing of single users unless it is asked to, and scores as its run does all the same."""

import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scored_runs import assert_same, flat

import jagline as jl
from jagline.features import Features
from jagline.formats._keys import hash_text
from jagline.pipeline._sketch import save_sketches, sketched_share

pytestmark = pytest.mark.usefixtures("without_rank_graphs")

USERS = [f"person{number}@example.org" for number in range(20)]
SMALL = {"din": {}, "sasrec": {"dim": 8, "layers": 1}, "ctr": {"hidden": "8", "ignore": "time"}}


@pytest.fixture
def log(tmp_path):
    rng = np.random.default_rng(0)
    items = rng.integers(30, size=200)
    columns = {"user": rng.choice(USERS, 200), "item": [f"i{item}" for item in items], "time": range(200)}
    pd.DataFrame(columns | {"category": [f"c{item % 3}" for item in items], "click": items % 5 > 0}).to_csv(
        tmp_path / "log.csv", index=False
    )
    return tmp_path / "log.csv"


def exported(recipe, log):
    """Both ways to export are tried: `ctr` exports as it trains."""
    run = jl.train(recipe, train=log, out=log.parent / "run", steps=2, export=recipe == "ctr", **SMALL[recipe])
    if recipe != "ctr":
        jl.export(run, run.path / "exports" / "best")
    return run.path, run.path / "exports" / "best"


def files_with(folder, *marks):
    def content(file):
        return str(pq.read_table(file).to_pydict()).encode() if file.suffix == ".parquet" else file.read_bytes()

    files = (file for file in folder.rglob("*") if file.is_file())
    return [file for file in files if any(mark in content(file) for mark in marks)]


@pytest.mark.parametrize("recipe", ["din", "sasrec"])
def test_histories_are_left_out_and_a_user_alone_is_refused(recipe, log, command):
    run, export = exported(recipe, log)
    keys = [key.tobytes() for key in hash_text(pa.array(USERS))]
    assert files_with(run / "histories", *keys) and not files_with(run / "exports", b"@example", *keys)
    assert {path.name for path in export.glob("preprocessing/*/")} == {"vocabulary", "items", "popularity"}

    candidate = {"item": "i3", "category": "c1"} if recipe == "din" else {}  # a category besides that of training
    spelt, alone = {"user": USERS[0], "history": "i1 i2 new"} | candidate, {"user": USERS[1]} | candidate
    model = jl.load(shutil.copytree(export, log.parent / "served"))
    shutil.rmtree(log.parent / "served")  # a loaded model needs its folder no longer
    assert_same(model(spelt), jl.load(run)(spelt), 1e-4)
    assert model([spelt, spelt | {"history": "i1"}]).unknown["history"] == 0.5
    with pytest.raises(jl.JaglineError, match=r"line 2 has a user and no history.*--with-histories"):
        model([spelt, alone])
    pd.DataFrame([alone]).to_csv(users := log.parent / "users.csv", index=False)
    command("predict", run, users, "--out", log.parent / "scores.csv")  # what the cache now holds must not serve
    refused = command("predict", export, users, "--skip-bad-rows", "--out", log.parent / "scores.csv", status=2)
    assert "--with-histories" in refused.err

    scores, wanted = flat(model.evaluate(log)), flat(jl.load(run).evaluate(log))
    assert scores == pytest.approx(
        {name: wanted[name] for name in wanted if not name.startswith(("popul", "last_", "own_"))}
    )


@pytest.mark.parametrize(("recipe", "columns"), [("sasrec", ["user", "item", "time"]), ("din", ["user", "item"])])
def test_an_export_without_histories_still_knows_the_events_that_it_has_learnt(recipe, columns, tmp_path):
    rng = np.random.default_rng(0)
    events = pd.DataFrame({"user": rng.integers(400, size=8000), "item": rng.integers(300, size=8000)})
    events = events.assign(time=1_700_000_000 + 60 * np.arange(8000))[columns]
    events[:4000].to_csv(tmp_path / "log.csv", index=False)
    scorer = jl.load(jl.train(recipe, train=tmp_path / "log.csv", out=tmp_path / "run", steps=1, dim=4))._scorer
    save_sketches(tmp_path, scorer.task._learnt_keys())
    keys = (scorer.task._keys_of(scorer.encode(rows, labelled=True)) for rows in (events[:2000], events[4000:]))
    learnt, later = (sketched_share(tmp_path, each) for each in keys)
    assert learnt > 0.6 and later == 0


def test_the_text_of_ids_is_left_out_unless_asked_for(log, command):
    run, export = exported("ctr", log)
    assert not files_with(run / "exports", b"@example")
    assert_same(jl.load(export)(log), jl.load(run)(log), 1e-4)
    with pytest.raises(jl.JaglineError, match="--with-histories"):
        Features.load(export).ids()
    command("export", run, "--out", log.parent / "whole", "--with-histories")
    assert Features.load(log.parent / "whole").ids() == Features.load(run).ids()
