"""Statistics of ids: their values, and which labels a training row may see."""

from collections import defaultdict

import numpy as np
import pandas as pd
import pytest
import torch

import jagline as jl
from jagline.features import Features, Statistics, StatisticsLookup
from jagline.features import _counts as rules

START, DAY = 1_700_006_400, 86_400  # a midnight


def log(rows=600, seed=0, days=None, first_user=0):
    rng = np.random.default_rng(seed)
    user, item = first_user + rng.integers(40, size=rows), rng.integers(12, size=rows)
    frame = pd.DataFrame({"user": [f"u{n}" for n in user], "item": [f"i{n}" for n in item]})
    frame["price"] = rng.lognormal(size=rows)
    frame["click"] = (rng.random(rows) < 0.2 + 0.5 * (user % 2)).astype(float)
    return frame if days is None else frame.assign(time=START + (DAY * rng.uniform(*days, rows)).astype(int))


def fitted(features, frame, earlier=None):
    """The statistics, and the training rows' inputs."""
    statistics, train = Statistics.fit(features, frame, earlier=earlier)
    return statistics, StatisticsLookup(features.layout, statistics)(train.collate(range(len(frame))))


def looked_up(features, statistics, frame):
    return StatisticsLookup(features.layout, statistics).eval()(features.batch(frame))


def by_dict(features, statistics, seen, asked, unit=1.0):
    """The inputs of the rows `asked`, given the rows `seen`, a row at a time."""
    labels, terms = features.labels, statistics._terms.tolist()

    def keys(frame):
        batch = features.batch(frame)
        fields = batch.get("field")
        for number in range(len(frame)):
            index = batch["index"][number].tolist()
            cells = dict(zip(range(len(index)) if fields is None else fields[number].tolist(), index, strict=True))
            yield [
                (a, b, cells[a], cells[b]) if cells[a] != 2 * a + 1 and cells[b] != 2 * b + 1 else None
                for a, b in terms
            ]

    sums = defaultdict(lambda: np.zeros(1 + 2 * len(labels)))
    for own, row in zip(keys(seen), seen.to_dict("records"), strict=True):
        values = np.array([row[name] for name in labels])
        for key in ["all", *filter(None, own)]:
            sums[key] += np.r_[1, np.r_[np.nan_to_num(values), ~np.isnan(values)] * row.get("w", 1) / unit]
    shares, whole = np.ones(len(labels), bool), sums["all"][1:].reshape(2, -1)
    priors = rules.priors_from(*whole, shares)
    user = features.fields.index("user")
    sums = defaultdict(
        sums.default_factory, {k: own for k, own in sums.items() if own[0] >= 3 or user not in (*k,)[:2]}
    )
    each = (sums[key] for own in keys(asked) for key in own)
    inputs = [rules.inputs_from(own[0], *own[1:].reshape(2, -1), priors, shares) for own in each]
    return torch.tensor(np.array(inputs)).float().view(len(asked), -1)


@pytest.mark.parametrize("case", ["plain", "hashed", "weights, two labels and a list"])
def test_the_lookup_equals_a_dict(case, tmp_path):
    train, later, options = log(), log(60, seed=1, first_user=10), {"hash_buckets": 30} if case == "hashed" else {}
    later.loc[:5, "item"] = train.loc[:9, "item"] = None
    if "weights" in case:
        rng = np.random.default_rng(2)
        train["w"], train["buy"] = rng.uniform(0, 50, 600), rng.choice([0, 1, np.nan], 600)
        for frame in (train, later):
            frame["a_list"] = ["|".join(rng.choice(list("abcd"), rng.integers(4))) for _ in frame.index]
        options = {"weight": "w", "label": "click,buy", "multi_valued": "a_list"}
    features = Features.fit(train, **options)
    fitted(features, train)[0].save(tmp_path)
    statistics = Statistics.load(tmp_path)
    found = looked_up(features, statistics, later)
    assert any(a != b for a, b in statistics._terms) and found.shape == (60, statistics.width)
    unit = train["w"].mean() if "w" in train else 1
    torch.testing.assert_close(found, by_dict(features, statistics, train, later, unit), atol=1e-4, rtol=0)
    if case != "hashed":
        assert not looked_up(features, statistics, later.assign(user="new", item="new")).any()


def test_a_row_sees_the_days_before_it_in_any_order_and_a_row_without_a_time_sees_none_of_them():
    train = log(days=(0, 20))
    train.loc[::7, "time"] = None
    features = Features.fit(train)
    statistics, inputs = fitted(features, train)
    days = (train["time"] - START) // DAY
    for day in (1, 19):
        wanted = by_dict(features, statistics, train[days < day], train[days == day])
        torch.testing.assert_close(inputs[(days == day).tolist()], wanted, atol=2e-3, rtol=0)
    assert not inputs[(days == 0).tolist()].any()
    is_timed = days.notna()
    for changed in (is_timed, ~is_timed):
        others = fitted(features, train.assign(click=train["click"].where(~changed, 1)))[1]
        assert torch.equal(others[(~changed).tolist()], inputs[(~changed).tolist()])


@pytest.mark.parametrize("days", [None, (0, 0), (0, 0.5), (0, 20), (0, 500)])
def test_a_label_changes_no_input_of_its_own_row_of_its_copies_or_of_an_earlier_row(days):
    train = log(days=days)
    train = pd.concat([train, train[:200]], ignore_index=True).assign(w=lambda rows: 1 + rows["price"])
    inputs = fitted(Features.fit(train, weight="w"), train)[1]
    for row in (4, 51, 151):
        changed = train.copy()
        changed.loc[[row, 600 + row], "click"] = 1 - train["click"][row]
        others = fitted(Features.fit(changed, weight="w"), changed)[1]
        differs = (others != inputs).any(1).numpy()
        assert differs.any() and not differs[[row, 600 + row]].any()
        if days and days[1]:
            assert not differs[train["time"] <= train["time"][row]].any()


@pytest.mark.parametrize("weight", [None, "w"])
def test_a_lookup_holds_nothing_of_a_person_s_pair_that_came_once_however_heavy_its_row(weight):
    train = log().assign(w=[100.0, *[1.0] * 599]).drop(columns="price" if weight else ["price", "w"])
    train.loc[(train["user"] == "u1") & (train["item"] == "i1"), "item"] = "i2"
    tables = []
    for item in ("i1", "i2"):
        train.loc[0, ["user", "item"]] = "u1", item
        features = Features.fit(train, weight=weight)
        statistics = fitted(features, train)[0]
        tables.append(looked_up(features, statistics, pd.DataFrame({"user": ["u1"], "item": "i1"})).view(-1, 2))
        sizes = [train.groupby(columns).size() for columns in ("user", "item", ["user", "item"])]
        wanted = 1 + sum((each >= rules.LEAST_ROWS).sum() for each in sizes)
        assert len(StatisticsLookup(features.layout, statistics).keys) == wanted
    assert all(table[:2].all() and not table[2].any() for table in tables)


def visits(rows=3000):
    """In the order of time. The label is whether the patient comes again."""
    frame = log(rows).drop(columns="price")
    frame["user"] = [f"u{n}" for n in np.random.default_rng(0).integers(rows // 2, size=rows)]
    return frame.assign(click=frame.duplicated("user", keep="last").astype(int))


@pytest.mark.parametrize(
    ("frame", "left_out"),
    [
        (visits(), True),
        (visits().sort_values("user", kind="stable"), True),
        (visits().assign(click=log(3000)["click"]), False),
        (visits().assign(click=log(3000)["click"]).sort_values("click", kind="stable"), False),
    ],
)
def test_without_times_a_column_has_no_statistics_if_the_label_is_whether_it_comes_again(frame, left_out):
    features = Features.fit(frame)
    counted = {features.fields[field] for field in fitted(features, frame)[0]._terms.ravel()}
    assert counted == ({"item"} if left_out else {"item", "user"})


def test_in_ranking_a_row_sees_no_grade_of_its_group():
    train = log().assign(query=np.arange(600) // 10, grade=np.arange(600) % 3).drop(columns="click")
    features = Features.fit(train, label="grade", task="ranking", group="query")
    changed = train.assign(grade=train["grade"].where(train["query"] != 7, 2))
    differs = (fitted(features, changed)[1] != fitted(features, train)[1]).any(1)
    assert differs.any() and not differs[70:80].any()


def test_rows_that_are_alike_by_chance_see_each_other():
    train = log(2000)[["item", "click"]]
    features = Features.fit(train)
    statistics, inputs = fitted(features, train)
    torch.testing.assert_close(inputs[:, 0], looked_up(features, statistics, train)[:, 0], atol=0.1, rtol=0)


def test_the_next_run_starts_from_the_earlier_counts_and_a_freed_row_starts_empty():
    monday, tuesday = log(days=(0, 0.9)), log(seed=1, days=(1, 1.9), first_user=20)
    features = Features.fit(monday)
    first = fitted(features, monday)[0]
    grown = features.grow(tuesday, forget_after=1)
    assert grown.layout.table_rows == features.layout.table_rows  # the new users took the rows of the forgotten
    second, inputs = fitted(grown, tuesday, first)
    both, earliest = pd.concat([monday, tuesday]), tuesday["time"].argmin()
    torch.testing.assert_close(looked_up(grown, second, both), by_dict(grown, second, both, both), atol=1e-4, rtol=0)
    wanted = by_dict(grown, second, monday, tuesday[earliest:][:1])[0]
    torch.testing.assert_close(inputs[earliest], wanted, atol=2e-3, rtol=0)
    with pytest.raises(jl.JaglineError, match="other features"):
        StatisticsLookup(grown.layout, first)


@pytest.mark.parametrize("days", [None, (0, 20)])
def test_rows_that_come_again_do_not_see_their_own_labels(days, tmp_path):
    train = log(days=days)
    features = Features.fit(train)
    first, inputs = fitted(features, train)
    first.save(tmp_path)
    assert torch.equal(fitted(features.grow(train), train, Statistics.load(tmp_path))[1], inputs)


def test_a_stray_date_in_the_future_does_not_hide_the_counts_from_the_next_run():
    monday, tuesday = log(days=(0, 0.9)), log(seed=1, days=(1, 1.9))
    monday.loc[0, "time"] = START + 9000 * DAY
    features = Features.fit(monday)
    assert fitted(features.grow(tuesday), tuesday, fitted(features, monday)[0])[1].any(1).all()


def test_the_keys_stay_within_their_budget_along_a_chain(monkeypatch):
    monkeypatch.setattr(rules, "_MOST_KEYS", 450)
    train = log().assign(shop=[f"s{n % 20}" for n in range(600)])
    features, statistics = Features.fit(train), None
    for day in range(3):
        statistics, inputs = fitted(features, train, statistics)
        assert 300 < len(statistics._counts.keys) <= 450 and inputs.any()
        train = log(seed=day + 1, first_user=30 * day + 30).assign(shop=train["shop"])
        features = features.grow(train)


def test_rows_that_would_see_their_own_labels_are_refused():
    features = Features.fit(train := log())
    statistics, rows = Statistics.fit(features, train)
    lookup = StatisticsLookup(features.layout, statistics)
    with pytest.raises(jl.JaglineError, match=r"rows that Statistics.fit gave"):
        lookup(features.encode(train).collate([0]))
    with pytest.raises(jl.JaglineError, match=r"hold rows out before Statistics.fit"):
        jl.predict(lookup, torch.utils.data.Subset(rows, range(50)))
