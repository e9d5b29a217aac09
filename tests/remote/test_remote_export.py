"""Checkpoints and exports of a run in object storage."""

import pytest
from scored_runs import assert_same, ctr

import jagline as jl


@pytest.mark.long
def test_another_machine_loads_a_checkpoint_and_its_export(bucket, tmp_path, new_machine, command):
    _, rows, *_ = ctr(tmp_path)
    job = ["--train", tmp_path / "train.jsonl", "--model", "wide", "--steps", 4, "--checkpoint-every", 2]
    command("train", "ctr", *job, "--out", f"{bucket}/run", "--export")
    new_machine()
    early = jl.load(f"{bucket}/run", checkpoint=2)(rows)
    assert early != jl.load(f"{bucket}/run")(rows)
    assert_same(jl.load(f"{bucket}/run/exports/step-000000002")(rows), early, 1e-4)
    with pytest.raises(jl.JaglineError, match="an export is written to a local folder"):
        jl.export(f"{bucket}/run", f"{bucket}/out")
