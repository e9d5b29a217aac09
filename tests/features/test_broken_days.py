"""What `grow` calls broken, and what it takes for an ordinary day."""

import numpy as np
import pandas as pd
import pytest

import jagline as jl
from jagline.features import Features


def day(number, rows=2000, rate=0.3):
    """Users stay, a fifth of the items are replaced, and sessions, the date and the version are new each day."""
    rng = np.random.default_rng(number)
    return pd.DataFrame(
        {
            "click": (rng.random(rows) < rate).astype(int),
            "user": [f"u{n}" for n in rng.integers(100, size=rows)],
            "item": [f"i{n}" for n in 40 * number + rng.integers(200, size=rows)],
            "session": [f"s{number}-{n // 10}" for n in range(rows)],
            "version": f"v{number}",
            "seen": [f"i{n}|i{n + 1}" for n in 40 * number + rng.integers(200, size=rows)],
            "price": rng.random(rows),
            "w": 50.0,
        }
    )


@pytest.fixture(scope="module")
def monday():
    return Features.fit(day(0), history="seen:item", weight="w")


def test_ordinary_days_pass(monday):
    features = monday
    for number, rows, rate in [(1, 2000, 0.33), (2, 40, 0.3), (3, 6000, 0.26), (6, 2000, 0.3)]:
        features = features.grow(day(number, rows, rate))
        assert "broken" not in features.changes and "click" not in features.changes["shifted"]


@pytest.mark.parametrize(("usual", "rate"), [(0.1, 0.09), (0.3, 0.3), (0.85, 0.78)])
def test_a_day_that_is_sorted_by_its_label_passes(usual, rate):
    features = Features.fit(day(0, rate=usual)[["click", "user"]])
    assert "broken" not in features.grow(day(1, 4000, rate)[["click", "user"]].sort_values("click")).changes


def test_a_day_with_many_guests_passes_with_the_same_side_table():
    users, guests = pd.DataFrame({"user": [f"u{n}" for n in range(100)], "age": range(100)}), day(1)[["click", "user"]]
    guests.loc[300:, "user"] = ""
    assert "broken" not in Features.fit(day(0)[["click", "user"]], join=users).grow(guests).changes


@pytest.mark.parametrize(
    ("column", "damage", "said"),
    [
        ("user", lambda rows: rows.assign(user=rows["user"].str.upper()), "0.0% of the rows have a known user"),
        ("item", lambda rows: rows.assign(item=""), "0.0% of the rows have a known item"),
        ("price", lambda rows: rows.assign(price=None), "0.0% of the rows have price, where at least 100%"),
        ("seen", lambda rows: rows.assign(seen=""), "0.0% of the rows have a known seen"),
        ("click", lambda rows: rows.assign(w=1 - rows["click"]), "the mean of click is 0, where 0.3"),
        ("click", lambda rows: rows.assign(click=0), "the mean of click is 0, where 0.3"),
        ("click", lambda rows: rows.assign(click=rows["click"] * (rows.index < 1000)), "the mean of click is 0.1"),
        ("click", lambda rows: rows.assign(click=rows["click"] * (rows.index < 1700)), "0 throughout an eighth"),
        ("click", lambda rows: rows.assign(click=1), "the mean of click is 1, where 0.3"),
        ("click", lambda rows: rows.assign(click=rows["click"] * (rows.index % 2)), "the mean of click is 0.1"),
        ("click", lambda rows: rows[(rows["click"] == 0) | (rows.index % 2 == 0)], "the mean of click is 0.1"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*has the same")
def test_a_broken_day_is_named_and_the_next_ordinary_one_passes(monday, column, damage, said):
    tuesday = monday.grow(damage(day(1)), accept="shifted")
    (sentence,) = tuesday.changes["broken"]
    assert said in sentence and column in tuesday.changes["shifted"]
    wednesday = tuesday.grow(day(2))
    assert "broken" not in wednesday.changes
    assert column != "click" or "broken" in wednesday.grow(damage(day(3)), accept="shifted").changes


def test_half_of_few_clicks_lost_in_a_large_log_is_broken():
    features = Features.fit(day(0, 40_000, 0.01)[["click", "user"]])
    assert "broken" not in features.grow(day(1, 40_000, 0.011)[["click", "user"]]).changes
    with pytest.raises(jl.JaglineError, match=r"look broken: the mean of click .* accept='shifted'"):
        features.grow(day(1, 40_000, 0.005)[["click", "user"]])


def test_a_column_that_is_new_every_day_is_refused_once_if_the_rows_have_no_order():
    tuesday = Features.fit(day(0).sample(frac=1, random_state=0)).grow(day(1), accept="shifted")
    assert "known session" in tuesday.changes["broken"][0] and "broken" not in tuesday.grow(day(2)).changes


def test_a_file_that_holds_its_day_twice_is_named(monday, capsys):
    monday.grow(pd.concat([day(1, 300), day(1, 300)[:100]]))
    assert "comes twice" not in capsys.readouterr().err
    monday.grow(pd.concat([day(1, 300)] * 2))
    assert "comes twice" in capsys.readouterr().err
