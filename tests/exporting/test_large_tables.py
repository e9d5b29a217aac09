"""Exports of many ids: hashed look-ups, weights that wait in a second file, and tables in 8 bits."""

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import torch
from torch import nn

import jagline as jl

IDS = 1500


def log(rows, seed):
    rng = np.random.default_rng(seed)
    numbers = rng.integers(IDS, size=(3, rows))
    return pd.DataFrame(
        {
            "user": [f"{each:05}" for each in numbers[0]],
            "tags": [f"é{first}|t{second}" for first, second in zip(*numbers[1:], strict=True)],
            "visits": numbers[1] + (numbers[1] % 2) * 2**30,
            "flag": rng.choice(["yes", "no"], rows),
            "click": numbers[0] % 2,
        }
    )


def test_a_raw_export_of_hashed_ids_and_int8_tables_scores_as_its_run(tmp_path, monkeypatch, command):
    monkeypatch.setattr("jagline.exporting._raw._MOST_PLAIN_KEYS", 100)
    monkeypatch.setattr("jagline.exporting._one_file.LARGEST_IN_MEMORY", 0)
    for module in ("kinds._field", "_features"):
        monkeypatch.setattr(f"jagline.features.{module}.IDS_IN_A_PIECE", 256)
    log(3000, 0).to_csv(tmp_path / "log.csv", index=False)
    (rows := log(2000, 1)).to_csv(tmp_path / "test.csv", index=False)
    options = {"min_count": 1, "epochs": 1, "hidden": "8", "model": "deepfm", "batch_size": 256}
    run = jl.train("ctr", train=tmp_path / "log.csv", test=tmp_path / "test.csv", out=tmp_path / "run", **options)
    cost = command("export", run.path, "--raw", "--tables", "int8", "--out", out := tmp_path / "out", "--json").json
    served, trained = jl.load(out), jl.load(run)
    wanted = {"float32": trained.evaluate(rows)["logloss"], "int8": served.evaluate(rows)["logloss"]}
    assert cost["int8"]["test"]["logloss"] == pytest.approx(wanted, abs=1e-7)
    assert 0 < np.abs(served(rows)["score"] - trained(rows)["score"]).max() < 0.005

    assert not (out / "model.onnx.data").exists()
    assert (out / "encoded.onnx").stat().st_size < (run.path / "model.safetensors").stat().st_size * 0.4
    onnx.checker.check_model(onnx.load(out / "model.onnx"))
    content = (out / "model.onnx").read_bytes()
    assert "é12".encode() not in content
    rows.loc[:5, "user"] = ["7", "", "NULL", "nobody", "00007", "1499"]
    rows.loc[:2, ["tags", "flag"]] = [["", "True"], ["x| t3 |t3", "N"], ["e\u03012", ""]]
    cells = {name: rows[name].to_numpy(float if name == "visits" else object) for name in rows if name != "click"}
    scores, _, unknown = onnxruntime.InferenceSession(content).run(None, cells)
    np.testing.assert_allclose(scores, (expected := served(rows))["score"], atol=1e-6)
    assert sorted(unknown.mean(0).tolist())[-1] == pytest.approx(max(expected.unknown.values()))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(500, 32, padding_idx=0)

    def forward(self, ids):
        return self.items(ids).mean(1) @ self.items.weight.T


def test_an_own_model_s_table_is_rounded_in_the_export_alone(tmp_path):
    torch.manual_seed(0)
    model, ids = Tied(), torch.arange(12).view(4, 3)
    weights, wanted = model.items.weight.detach().clone(), model(ids).detach().numpy()
    described = jl.export(model, tmp_path / "out", example=ids, tables="int8")
    assert torch.equal(model.items.weight, weights)
    assert (tmp_path / "out/model.onnx").stat().st_size < weights.nbytes / 3
    (found,) = onnxruntime.InferenceSession(tmp_path / "out/model.onnx").run(None, {"input": ids.numpy()})
    assert described["check"]["int8"]["largest_change"] == pytest.approx(np.abs(found - wanted).max(), rel=1e-3)
    assert np.abs(found - wanted).max() < 0.02 * np.abs(wanted).max()
    with pytest.raises(jl.JaglineError, match="no float32 table"):
        jl.export(nn.Linear(3, 1), tmp_path / "none", example=ids.float(), tables="int8")
