"""`eval --importance` on a wide table."""

import numpy as np
import pandas as pd

import jagline as jl


def test_a_wide_table_is_scored_in_small_batches_and_not_once_for_each_column(tmp_path):
    rng, columns, rows = np.random.default_rng(0), 160, 1000
    frame = pd.DataFrame({f"c{number}": rng.choice(["a", "b"], rows) for number in range(columns)})
    frame["label"] = (frame["c77"] == "a") ^ (rng.random(rows) < 0.1)
    frame.to_csv(file := tmp_path / "wide.csv", index=False)
    run = jl.train("ctr", train=file, out=tmp_path / "run", model="wide", steps=20, lr=0.1, batch_size=200)
    loaded, sizes = jl.load(run, importance=True, batch_size=500), []
    loaded.module.register_forward_hook(lambda module, inputs, logits: sizes.append(len(logits)))
    found = loaded.evaluate(file)["importance"]
    assert len(found) == columns and next(iter(found)) == "c77" and found["c77"]["auc_drop"] > 0.2
    assert max(sizes) == 500
    assert sum(sizes) < 240 * rows  # five shuffles of every column would be 800 passes
