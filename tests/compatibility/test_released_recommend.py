"""A `recommend` run and its export of format version 1 open, and give what they gave when they were written."""

import json
import tarfile
from pathlib import Path

import pytest
from recommend_sample import REQUESTS

import jagline as jl
from jagline.interactions._attributes import Attributes
from jagline.recipes.recommend._sources import Snapshot


@pytest.fixture(autouse=True)
def expected(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("recommend-1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("name", ["run", "export"])
def test_it_gives_its_lists_and_scores(expected, name):
    model = jl.load(name)
    found, scores = model.predict(REQUESTS).to_pydict(), model.evaluate("later.csv")
    assert found == expected["lists"] | {"score": pytest.approx(expected["lists"]["score"], abs=1e-4)}
    assert {name: scores[name] for name in expected["scores"]} == pytest.approx(expected["scores"], abs=2e-3)


def test_the_run_is_continued():
    run = jl.train("recommend", train="later.csv", continue_from="run", steps=1, out="next")
    assert len(jl.load(run).predict(REQUESTS)) == 30


def test_a_newer_version_is_refused():
    for file in (Path("run/served/snapshot.json"), Path("run/tables/users.json")):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"version": 9}))
    with pytest.raises(jl.JaglineError, match="version 9"):
        Attributes.load(Path("run/tables/users"))
    with pytest.raises(jl.JaglineError, match="version 9"):
        Snapshot.load(Path("run/served"), Attributes(), Attributes())
