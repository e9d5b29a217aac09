"""The examples of a model on `Features`, and of a search over `jl.train`."""

import runpy
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch

import jagline as jl
from jagline.features import Features

EXAMPLES = Path(__file__).parents[2] / "examples"


def log(path, rows):
    rng = np.random.default_rng(rows)
    user, item, price = rng.integers(20, size=rows), rng.integers(10, size=rows), rng.lognormal(2, 1, rows)
    click = rng.random(rows) < 1 / (1 + np.exp(np.log(price) - 4 * (item % 2)))
    columns = {"click": click, "user": [f"u{n}" for n in user], "item": [f"i{n}" for n in item], "price": price}
    pd.DataFrame(columns).to_csv(path, index=False)
    return str(path)


def test_a_model_of_ones_own_trains_scores_raw_rows_and_exports(tmp_path, monkeypatch):
    script = EXAMPLES / "own_ranker.py"
    assert len(script.read_text().splitlines()) < 30
    monkeypatch.setattr(sys, "argv", ["", log(tmp_path / "a.csv", 3000), log(tmp_path / "b.csv", 500), str(tmp_path)])
    torch.manual_seed(0)
    made = runpy.run_path(str(script))
    assert made["run"].metrics["auc"] > 0.85
    index = Features.load(tmp_path / "features").batch(tmp_path / "b.csv")["index"]
    inputs = {"index_values": index.values.numpy(), "index_offsets": index.offsets.numpy()}
    session = onnxruntime.InferenceSession(str(tmp_path / "export" / "model.onnx"))
    (found,) = session.run(None, {port.name: inputs[port.name] for port in session.get_inputs()})
    assert found == pytest.approx(jl.predict(made["model"], made["data"]["valid"]).numpy(), abs=1e-5)


def test_optuna_prunes_trials_of_jl_train(tmp_path):
    study = runpy.run_path(str(EXAMPLES / "optuna_search.py"))["search"](log(tmp_path / "a.csv", 300), tmp_path, 6)
    pruned = [trial for trial in study.trials if trial.state.name == "PRUNED"]
    assert pruned and study.best_value < 0.5
    assert all(jl.Run(tmp_path / f"trial-{trial.number}").step == trial.last_step for trial in pruned)
