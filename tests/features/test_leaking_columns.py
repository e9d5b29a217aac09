"""Columns that look like a later outcome of the label are found by their values, whatever their names."""

import numpy as np
import pandas as pd
import pytest

from jagline.features import Features


@pytest.mark.parametrize("rate", [0.05, 0.65])
def test_later_outcomes_are_named_and_strong_or_suggestively_named_features_are_not(rate):
    rng = np.random.default_rng(0)
    chance = rng.random((5, 5000))
    click = chance[0] < rate
    rows = {
        "click": click,
        "a": np.where(click, chance[1] < 0.6, chance[1] < 0.02 * rate / (1 - rate) / 4),  # with a few strays
        "b": np.where(click & (chance[2] < 0.7), rng.lognormal(3, size=5000), 0),
        "c": np.where(click & (chance[3] < 0.2), [f"order{n}" for n in range(5000)], ""),
        "d": click + rng.normal(0, 0.2, 5000),
        "e": np.where(click & (chance[2] < 0.5), "shown|opened", "shown|skipped"),
        "f": np.where(click & (chance[3] < 0.3), [f"i{n}|j{n}" for n in range(5000)], ""),
        "tags": [f"a{n % 50}|b{n % 7}" for n in range(5000)],
        "purchased": chance[4] < np.where(click, 0.4, 0.1),
        "score": click + rng.normal(0, 0.7, 5000),
        "robot": ~click & (chance[4] < 0.1),
    }
    leaks = Features.fit(pd.DataFrame(rows), multi_valued="e,f,tags")._settings["leaks"]
    assert sorted(leaks) == list("abcdef") and all(f"--ignore {name}" in leaks[name] for name in leaks)
