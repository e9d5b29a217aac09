"""The chains, exports and other files that 0.3 added open, and give what they gave when they were written."""

import json
import tarfile
from pathlib import Path

import pytest
from chain_samples import BENCH, CHAINS, EXPORTS, encoded, install_stars, predictions, third_day


@pytest.fixture(autouse=True)
def expected(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("chains-1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


def near(columns, tolerance):
    return {
        name: pytest.approx(values, abs=tolerance) if isinstance(values[0], float) else values
        for name, values in columns.items()
    }


@pytest.mark.parametrize("name", [*(f"{name}-run" for name in CHAINS), *EXPORTS, "many-int8"])
def test_a_run_or_an_export_scores(expected, name):
    assert predictions(name) == near(expected["scores"][name], 1e-4)


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_goes_on(expected, name, tmp_path):
    """Dropout's draws differ between processors, so the scores are only near, and lists may be in another order."""
    found, wanted = third_day(name, tmp_path), expected["next"][name]
    assert found.keys() == wanted.keys()
    assert found["score"] == pytest.approx(wanted["score"], rel=0.05, abs=0.02)


def test_a_run_of_ones_own_recipe_scores(expected, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(install_stars(tmp_path))
    assert predictions("stars-run") == near(expected["scores"]["stars-run"], 1e-4)


def test_saved_features_encode(expected):
    assert encoded("features") == expected["encoded"]


def test_a_benchmarks_result_is_read(command):
    (saved := Path("bench.json")).write_text(json.dumps(json.loads(saved.read_text()) | {"rows_per_second": 1e12}))
    assert "the rate fell" in command(*BENCH, "--against", saved, status=1).err
