"""What a recipe's run holds in memory for its test, and what it can do with frozen weights before it has finished."""

import json
import weakref

import pytest
import toys
from click_logs import criteo_like
from tiny_encoders import tiny_encoder

import jagline as jl
from jagline.pipeline._scorer import Scorer


def test_the_training_is_freed_before_the_test_loads_its_model(tmp_path, monkeypatch):
    trained, alive_at_loads, load = [], [], Scorer.__init__

    def note_tensors(event):
        if event.kind == "end":
            state = [tensor for own in event.optimizer.state.values() for tensor in own.values()]
            trained.extend(map(weakref.ref, [*event.model.parameters(), *state]))

    def count_and_load(scorer, run, scoring, model=None):
        if model is None:  # the report's scorer is given the trained model, and loads none
            alive_at_loads.append(sum(tensor() is not None for tensor in trained))
        load(scorer, run, scoring, model)

    monkeypatch.setattr(Scorer, "__init__", count_and_load)
    files = [criteo_like(tmp_path / "clicks.tsv", 60)]
    run = jl.train("ctr", train=files, test=files, steps=2, hidden="8", out=tmp_path / "run", callbacks=[note_tensors])
    assert trained and alive_at_loads == [0]
    report = json.loads((run.path / "report.json").read_text())
    assert report["test"]["auc"] and report["panels"]


def test_an_unfinished_run_with_a_frozen_encoder_scores_and_exports(tmp_path):
    words = ["red", "green", "blue"]
    rows = [{"text": f"{one} {other}. {other} red.", "summary": f"{other} red."} for one in words for other in words]
    (file := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    tiny_encoder(tmp_path / "bert", words=words)
    job = {"train": [file], "encoder": str(tmp_path / "bert"), "freeze": True, "steps": 3, "checkpoint_every": 2}
    job |= {"sentences": 1, "min_words": 1}
    with pytest.raises(toys.Crash):
        jl.train("bertsum", out=tmp_path / "run", callbacks=[toys.crash_after(3)], **job)
    assert not (tmp_path / "run/model.safetensors").exists()
    jl.export(tmp_path / "run", tmp_path / "served", checkpoint="best")
    unfinished = jl.load(tmp_path / "run", checkpoint="best").predict(file).to_pydict()
    served = jl.load(tmp_path / "served").predict(file).to_pydict()
    finished = jl.train("bertsum", out=tmp_path / "run", **job)
    assert unfinished == jl.load(finished, checkpoint=2).predict(file).to_pydict()
    assert served["summary"] == unfinished["summary"]
