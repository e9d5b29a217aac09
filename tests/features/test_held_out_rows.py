"""No held-out row, and no copy of one, is trained on."""

import numpy as np
import pandas as pd
import pytest

import jagline as jl
from jagline.features import Features
from jagline.formats._raw_input import Source
from jagline.pipeline._packing import prepare
from jagline.recipes import Data, FeaturePreprocessor
from jagline.recipes.ctr import recipe


def sides_of(path):
    """The encoded inputs of the training rows and of the validation rows."""
    setup = prepare(recipe, Data(train=[str(path)], hold_out=True), recipe.Options(min_count=1))
    return [[tuple(row["index"]) for row in store] for store in (setup.train, setup.valid)], setup


def random_log(rows, shops, banners):
    rng = np.random.default_rng(0)
    columns = {"shop": rng.integers(shops, size=rows), "banner_id": rng.integers(banners, size=rows)}
    return pd.DataFrame(columns | {"click": rng.integers(2, size=rows)})


@pytest.mark.parametrize(("rows", "copies", "packed"), [(90, 5, False), (90, 5, True), (12_000, 2, False)])
def test_copies_stay_on_one_side(tmp_path, command, rows, copies, packed):
    pd.concat([random_log(rows, rows // 3, rows // 2)] * copies).to_csv(log := tmp_path / "log.csv", index=False)
    if packed:
        command("pack", "ctr", log, "--out", log := tmp_path / "store")
    (train, valid), _ = sides_of(log)
    assert len(train) + len(valid) == rows * copies and 0.03 < len(valid) / rows / copies < 0.2
    assert not set(train) & set(valid)


@pytest.mark.parametrize("is_learnable", [False, True])
def test_rows_that_are_alike_by_chance_are_drawn_one_by_one(tmp_path, is_learnable):
    frame = random_log(3000, 8, 8)
    frame["click"] = (frame.shop + frame.banner_id) % 2 if is_learnable else frame.click
    frame.to_csv(tmp_path / "log.csv", index=False)
    (train, valid), _ = sides_of(tmp_path / "log.csv")
    assert set(valid) <= set(train) and len(set(train)) == 64


@pytest.mark.parametrize(
    "times",
    [
        {"click_time": [f"2024-03-{4 + row // 10:02} {row % 10 + 5}:30" for row in range(100)]},
        {"date": 45_355 + np.arange(100) / 4},
        {
            "date": [f"2024-03-{4 + row // 50:02}" for row in range(100)],
            "time": [f"9:{row % 50:02}" for row in range(100)],
        },
    ],
    ids=["one-digit hours", "spreadsheet", "date and clock"],
)
def test_the_latest_rows_are_held_out(tmp_path, times):
    frame = pd.DataFrame(times | {"click": np.arange(100) >= 90})
    frame.sample(frac=1, random_state=0).to_csv(tmp_path / "log.csv", index=False)
    _, setup = sides_of(tmp_path / "log.csv")
    assert [[row["label"] for row in store] for store in (setup.train, setup.valid)] == [[0] * 90, [1] * 10]


@pytest.mark.parametrize("timed", [False, True])
def test_the_rows_kept_from_the_training_pass_equal_those_of_a_second_reading(tmp_path, timed):
    frame = random_log(300, 40, 90).assign(tags=["a|b", "c", ""] * 100)
    frame.assign(**{"time": 1.7e9 + np.arange(300)} if timed else {}).to_csv(log := tmp_path / "log.csv", index=False)
    _, setup = sides_of(log)
    part = {"side": "valid", "share": 0.1}
    source = Source(paths=[str(log)], options=recipe.Options(), purpose="validate", part=part)
    again = FeaturePreprocessor(Features.load(setup.files["features"])).write(source, tmp_path / "again", {})
    assert len(again) and again.fingerprint == setup.valid.fingerprint
    assert again.metadata.items() <= setup.valid.metadata.items()
    for name in ("held-out.arrow", "row-keys.safetensors"):
        assert (again.path / name).read_bytes() == (setup.valid.path / name).read_bytes()


def test_a_log_that_was_divided_is_not_encoded_whole_by_default():
    log = random_log(40, 5, 5).assign(date=pd.date_range("2024-05-01", periods=40))
    features = Features.fit(log, valid_from="2024-05-31")
    with pytest.raises(jl.JaglineError, match="would leak the held-out ones; pass split="):
        features.encode(log)
    assert [len(features.encode(log, split=split)) for split in ("train", "valid", "all")] == [30, 10, 40]
    assert len(features.encode(log[30:])) == 10 and len(features.encode(log.drop(columns="click"))) == 40
