"""Runs of `bertsum` and `narrative` score as when they were written, and resume with the defaults of that time."""

import json
import tarfile
from pathlib import Path

import pytest
from text_sample import OPTIONS, train

import jagline as jl


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("recipe", OPTIONS)
def test_a_run_and_its_export_score_and_the_run_resumes(recipe, version, tmp_path, monkeypatch, capsys):
    with tarfile.open(Path(__file__).with_name(f"texts-{version}.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    for model in (recipe, f"{recipe}-export"):
        found = jl.load(model).predict(f"{recipe}.jsonl").to_pydict()
        for name, values in json.loads(Path("expected.json").read_text())[recipe].items():
            assert found[name] == pytest.approx(values, abs=1e-4), name
    assert train(recipe, 5).settings["setup"]["version"] == version
    assert "resumed from step 3" in capsys.readouterr().err
