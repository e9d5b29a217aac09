"""Checkpoints, exports and predictions of a run in object storage."""

import pytest
from launched import run_together
from scored_runs import assert_same, ctr
from small_parts import predicting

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


@pytest.mark.long
def test_workers_write_a_folder_of_predictions_to_a_bucket(bucket, s3, tmp_path):
    job, folder = predicting(tmp_path), f"{bucket}/scores.csv"
    s3.pipe(f"{folder}/predictions-000099.csv", b"of an earlier, longer input")
    run_together(([*job, f"{folder}/", "--workers", 2], {}))
    mark, *parts = sorted(s3.ls(folder))
    lines = [line for part in parts for line in s3.cat(part).splitlines()[1:]]
    assert mark.endswith("_SUCCESS") and len(parts) > 2
    assert lines == (tmp_path / "alone.csv").read_bytes().splitlines()[1:]
