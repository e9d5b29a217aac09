"""A run of the default `ctr` model scores and is continued as when it was written."""

import tarfile
from pathlib import Path

import pandas as pd
from ensemble_sample import next_day, scores_of


def test_it_scores_and_is_continued(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("ensemble-run.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    pd.testing.assert_frame_equal(scores_of("run"), pd.read_csv("scores.csv"), rtol=1e-5)
    pd.testing.assert_frame_equal(next_day("next"), pd.read_csv("next-scores.csv"), rtol=1e-3)
