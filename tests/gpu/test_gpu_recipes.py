"""Every recipe on the GPU, and the README's first examples."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import scored_runs
from click_logs import criteo_like
from padding_checks import RECIPES, check_real_job
from toys import assert_close, assert_same_bits

import jagline as jl


def last_checkpoint(run):
    return max(run.glob("checkpoints/step-*"))


@pytest.mark.parametrize("name", scored_runs.MAKERS)
def test_a_recipe_is_exact_on_two_workers_and_scores_as_on_the_cpu(tmp_path, name):
    cases, model = [], ["--model", "mnist"] if name == "images" else []
    for workers in (1, 2):
        (folder := tmp_path / str(workers)).mkdir()
        cases.append(scored_runs.MAKERS[name](folder, *model, "--exact", "--device", "cuda", "--workers", workers))
    assert_same_bits(*(last_checkpoint(case.run) for case in cases))
    on_gpu, on_cpu = (jl.load(cases[0].run, device=device).predict(cases[0].rows) for device in ("cuda", "cpu"))
    scored_runs.assert_same(on_gpu, on_cpu, 2e-3)
    if name != "narrative":  # its graph layers add in any order
        scored_runs.assert_same(on_gpu, jl.load(cases[0].run, device="cuda").predict(cases[0].rows), 0)


def test_sasrec_trains_as_on_the_cpu(tmp_path):
    runs = []
    for device in ("cuda", "cpu"):
        (folder := tmp_path / device).mkdir()
        runs.append(
            scored_runs.sasrec(folder, "--dropout", 0, "--item-dropout", 0, "--eps", 1e-3, "--device", device).run
        )
    assert_close(*runs, 1e-4)


@pytest.mark.parametrize(("name", "score"), [("ctr", "auc"), ("din", "auc"), ("sasrec", "ndcg@10")])
def test_a_ragged_job_on_real_data_is_replayed_and_learns_as_well(tmp_path, command, real_data, name, score):
    padded, ordinary = check_real_job(name, real_data, tmp_path, command, "cuda")
    assert padded["test"][score] == pytest.approx(ordinary["test"][score], abs=0.01)  # their dropout differs


@pytest.mark.parametrize("name", RECIPES)
def test_a_padded_job_is_exact_on_two_workers_and_through_a_resume(tmp_path, command, name):
    job = ["train", name, *RECIPES[name](tmp_path), "--batch-size", 32, "--schedule", "constant", "--warmup", 0]
    job += ["--exact", "--compile", "--device", "cuda"]
    assert "without CUDA graphs" not in command(*job, "--out", tmp_path / "one", "--steps", 14).err
    command(*job, "--out", tmp_path / "two", "--steps", 7, "--workers", 2)
    command(*job, "--out", tmp_path / "two", "--steps", 14)
    assert_same_bits(last_checkpoint(tmp_path / "one"), last_checkpoint(tmp_path / "two"))


@pytest.mark.parametrize("model", ["deepfm", "ensemble"])
def test_compiled_ctr_is_exact_on_two_workers_and_through_a_resume(tmp_path, command, model):
    job = ["train", "ctr", "--train", criteo_like(tmp_path / "log.tsv", 3000), "--batch-size", 256, "--dropout", 0.2]
    job += ["--model", model, "--clip", 0.3, "--exact", "--compile", "--device", "cuda"]
    assert "without CUDA graphs" not in command(*job, "--out", tmp_path / "one", "--steps", 30).err
    command(*job, "--out", tmp_path / "two", "--steps", 14, "--workers", 2)
    command(*job, "--out", tmp_path / "two", "--steps", 30)
    assert_same_bits(last_checkpoint(tmp_path / "one"), last_checkpoint(tmp_path / "two"))


def test_ctr_compiles_by_default_and_learns_real_rows_as_the_cpu_does(tmp_path, command, real_data):
    files = [
        word for name in ("train", "valid", "test") for word in (f"--{name}", real_data / "criteo" / f"{name}.tsv.gz")
    ]
    files += ["--model", "deepfm", "--dropout", 0]  # whose masks differ between devices
    ours = command("train", "ctr", *files, "--out", tmp_path / "gpu", "--json")
    theirs = command("train", "ctr", *files, "--out", tmp_path / "cpu", "--device", "cpu", "--json")
    assert ours.json["test"]["auc"] == pytest.approx(theirs.json["test"]["auc"], abs=3e-3)
    assert "replayed as CUDA graphs" in (tmp_path / "gpu" / "logs" / "worker-0.log").read_text()


def test_a_cpu_run_has_the_same_bits_whether_or_not_there_is_a_gpu(tmp_path, command):
    job = [
        "train",
        "ctr",
        "--train",
        criteo_like(tmp_path / "log.tsv", 500),
        "--steps",
        "9",
        "--exact",
        "--device",
        "cpu",
    ]
    command(*job, "--out", tmp_path / "with")
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-m", "jagline", *job, "--out", tmp_path / "without"], env=hidden, check=True)
    assert_same_bits(tmp_path / "with", tmp_path / "without")


def test_the_readmes_example_runs(tmp_path):
    code = re.search(r"```python\n(.*?)```", (Path(__file__).parents[2] / "README.md").read_text(), re.DOTALL)[1]
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert jl.Run(tmp_path / "runs" / "bag").finished
