"""Metrics that go through their rows by blocks and parts, against the same in one piece."""

import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
from sklearn.metrics import roc_auc_score

from jagline.features._targets import Target
from jagline.features._targets._binary import Binary
from jagline.features._targets._ranking import Ranking
from jagline.features._targets._regression import Regression
from jagline.recipes.ctr import _evaluation
from jagline.util import _blocks
from jagline.util._estimates import interval

CLICKS = Target(labels=(Binary(name="click"),))


@pytest.mark.parametrize("label", [Binary(name="a"), Ranking(name="a"), Regression(name="a", deviation=1)])
@pytest.mark.parametrize("tied", [0, 0.7, 1])
def test_scores_and_intervals_do_not_depend_on_the_blocks(label, tied, monkeypatch):
    rng, target = np.random.default_rng(0), Target(labels=(label,))
    logits = np.where(rng.random(3000) < tied, 0.25, rng.normal(size=3000).round(2)).astype(np.float32)
    labels, groups = (rng.random(3000) < 1 / (1 + np.exp(-logits))).astype(np.float32), rng.zipf(1.5, 3000)
    columns = {"label": labels, "weight": rng.integers(3, size=3000), "group": groups}

    def figures():
        scores = target._evaluate(logits, columns.get)
        estimates = [score for score in scores.values() if hasattr(score, "influence")]
        return [*scores.values(), *(end for each in estimates for by in (None, groups) for end in interval(each, by))]

    whole = figures()
    monkeypatch.setattr(_blocks, "BLOCK_ROWS", 300)
    assert figures() == pytest.approx(whole, rel=1e-8)
    if label.kind == "binary":
        assert whole[0] == pytest.approx(roc_auc_score(labels, logits, sample_weight=columns["weight"]), rel=1e-12)


def test_a_column_widens_when_a_later_block_needs_it():
    column, given = _blocks.GrowingArray(), [[0, 1], [np.nan, 300], [0.1], [1e9 + 1], [2]]
    sizes = [column.add(_blocks.narrowed(np.array(each, float))) or column.array().itemsize for each in given]
    assert sizes == [1, 2, 8, 8, 8] and np.array_equal(column.array(), np.concatenate(given), equal_nan=True)


def test_scores_by_a_column_with_an_interval_take_under_twenty_bytes_a_row(monkeypatch):
    for module in (_blocks, _evaluation):
        monkeypatch.setattr(module, "BLOCK_ROWS", 4096)
    rng, rows = np.random.default_rng(0), 4096 * 128

    def tables():
        for _ in range(128):
            columns = CLICKS._condensed(rng.normal(size=4096).astype(np.float32), rng.integers(2, size=4096) * 1.0)
            by = pa.array(["phone", "desk", "watch"]).take(rng.choice(3, 4096, p=[0.7, 0.2, 0.1]))
            yield _evaluation.as_table(columns | {"user": rng.integers(rows, size=4096, dtype=np.int32), "by": by})

    next(tables())  # which imports
    tracemalloc.start()
    columns, values = _evaluation.joined(tables())
    auc, by = CLICKS._scores(columns, range(rows))["auc"], _evaluation.scores_by(CLICKS, columns, values)
    low, high = interval(auc, columns["user"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert low < 0.5 < high and list(by) == ["phone", "desk", "watch"]
    assert peak / rows < 20
