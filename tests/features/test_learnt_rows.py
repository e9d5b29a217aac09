"""Telling rows that were learnt from rows that are only equal to some."""

import numpy as np
import pandas as pd
import pytest

import jagline as jl
from jagline.features import Features, _learnt
from jagline.features._learnt import RowKeys, load_keys, save_keys
from jagline.formats._keys import hash_integers


def sample(inputs, labels):
    return RowKeys(hash_integers(inputs), labels.astype(float), np.zeros(len(labels)), np.uint64(2**64 - 1))


def drawn(rng, kinds, rows, rate=0.3):
    inputs = (kinds ** rng.random(rows)).astype(np.int64)
    return inputs, rng.random(rows) < rate * (1 + inputs % 2)


@pytest.mark.parametrize("kinds", [4, 100, 3000, 10**12])
def test_days_from_one_population_share_nothing_however_few_kinds_of_rows_there_are(kinds):
    rng = np.random.default_rng(kinds)
    for _ in range(40):
        sizes, rate = rng.choice([30, 300, 3000], 2), rng.choice([0.01, 0.3])
        assert sample(*drawn(rng, kinds, sizes[0], rate)).share_in(sample(*drawn(rng, kinds, sizes[1], rate))) == 0


@pytest.mark.parametrize(("kinds", "share"), [(10, 1), (100, 1), (3000, 0.5), (10**12, 0.5), (10**12, 0.03)])
def test_the_share_of_repeated_rows_is_found_in_any_order(kinds, share):
    rng = np.random.default_rng(0)
    old, new = drawn(rng, kinds, 3000), drawn(rng, kinds, 3000)
    is_old, order = rng.random(3000) < share, rng.permutation(3000)
    mixed = [np.where(is_old, *pair)[order] for pair in zip(old, new, strict=True)]
    assert sample(*mixed).share_in(sample(*old)) == pytest.approx(share, rel=0.3)


def test_pairs_that_come_back_once_a_day_are_new_rows_but_a_day_with_corrected_labels_is_not():
    rng = np.random.default_rng(0)
    monday, tuesday = (rng.choice(5000, 3000, replace=False) for _ in range(2))
    clicks = rng.random((2, 3000)) < 0.1
    assert sample(tuesday, clicks[1]).share_in(sample(monday, clicks[0])) == 0
    assert sample(monday, clicks[0] | (rng.random(3000) < 0.01)).share_in(sample(monday, clicks[0])) > 0.7


def test_a_long_chain_is_thinned_and_still_knows_its_first_day(tmp_path, monkeypatch):
    monkeypatch.setattr(_learnt, "_MOST_IN_A_CHAIN", 10_000)
    rng = np.random.default_rng(0)
    days = [sample(*drawn(rng, 10**12, 5000)) for _ in range(10)]
    save_keys(tmp_path / _learnt.ROW_KEYS, days)
    kept = load_keys(tmp_path)
    assert sum(len(each.keys) for each in kept) <= 10_000
    assert [days[0].share_in(each) for each in kept] == [1] + [0] * 9
    (tmp_path / _learnt.ROW_KEYS).write_bytes(b"x")
    with pytest.raises(jl.JaglineError, match="damaged"):
        load_keys(tmp_path)


def test_a_row_has_one_key_in_any_file_frame_and_order(tmp_path):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(
        {
            "click": rng.integers(2, size=200),
            "user": rng.integers(50, size=200),
            "price": np.where(rng.random(200) < 0.2, np.nan, rng.random(200).round(3)),
            "tags": [f"a{n}|b{n % 3}" for n in range(200)],
            "time": pd.Timestamp("2024-05-01") + pd.to_timedelta(rng.integers(86400, size=200), "s"),
        }
    )
    rows.to_csv(tmp_path / "a.csv", index=False)
    rows.iloc[::-1, ::-1].rename(columns=str.upper).to_parquet(tmp_path / "b.parquet", index=False)
    features = Features.fit(tmp_path / "a.csv")
    first, second = (load_keys(features.encode(tmp_path / name).path)[0] for name in ("a.csv", "b.parquet"))
    assert sorted(first.keys) == sorted(second.keys) == sorted(features.encode(rows)._row_keys[0].keys)
