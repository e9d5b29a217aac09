"""Runs of format version 2 open, and give what they gave when they were written."""

import tarfile
from pathlib import Path

import pytest
import torch
from frozen_sample import fit, new_model, tensors_of
from safetensors.torch import load_file

import jagline as jl


@pytest.fixture(autouse=True)
def samples(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("frozen-run.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("run", "step"), [("unfinished", 4), ("run", 6)])
def test_the_kept_model_loads(run, step, command):
    assert command("inspect", run, "--json").json["version"] == 2
    jl.Run(run).load_weights(model := new_model(1))
    torch.testing.assert_close(tensors_of(model), load_file(f"kept-after-{step}.safetensors"), rtol=0, atol=0)


def test_a_checkpoint_resumes(capsys):
    model = fit("unfinished", 1)
    assert "resumed from step 4" in capsys.readouterr().err
    torch.testing.assert_close(tensors_of(model), load_file("kept-after-6.safetensors"), rtol=0, atol=1e-4)
