"""A vocabulary over many days, against plain counters."""

import gc
import pickle
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from ranking_logs import EVERY_INPUT, with_two_labels

from jagline.features import Features


def rows_by_id(features):
    return {(row["field"], row["id"]): row for row in features.ids().to_pylist()}


@pytest.mark.parametrize("forget_after", [None, 1, 3])
def test_thirty_days_of_changing_ids_equal_plain_counters(forget_after):
    rng, features, counts, last_seen, sizes = np.random.default_rng(0), None, Counter(), {}, []
    for day in range(30):
        ids = {name: [f"x{10 * day + n}" for n in rng.integers(30, size=40)] for name in ("user", "item")}
        frame, before = pd.DataFrame(ids).assign(click=[0, 1] * 20), rows_by_id(features) if day else {}
        features = features.grow(frame, forget_after=forget_after) if day else Features.fit(frame, min_count=3)
        today = [(name, text) for name in ids for text in ids[name]]
        counts.update(today)
        last_seen |= dict.fromkeys(today, day)
        counts = Counter({key: n for key, n in counts.items() if day - last_seen[key] < (forget_after or 99)})
        now = rows_by_id(features)
        assert {key: row["count"] for key, row in now.items()} == {key: n for key, n in counts.items() if n >= 3}
        assert all(now[key]["row"] == before[key]["row"] for key in now.keys() & before.keys())
        encoded = features.batch(frame)["index"].values.view(-1, 2).T.tolist()
        for number, name in enumerate(["item", "user"]):
            assert encoded[number] == [now.get((name, text), {"row": 2 * number + 1})["row"] for text in ids[name]]
        if day:
            added = {now[key]["row"]: {"item": 1, "user": 3}[key[0]] for key in now.keys() - before.keys()}
            assert dict(zip(*features.new_rows, strict=True)) == added
            assert features.changes["added"] == len(added)
            assert features.changes["forgotten"] == len(before.keys() - now.keys())
        sizes.append(features.layout.table_rows)
    assert sizes[-1] < 1.4 * sizes[8] if forget_after else sizes[-1] > 3 * sizes[8]


def test_only_the_columns_whose_values_moved_are_called_shifted():
    features, later = Features.fit(with_two_labels(1500), **EVERY_INPUT), with_two_labels(1500, seed=1)
    assert features.grow(later.assign(time=later["time"] + pd.Timedelta(days=40))).changes["shifted"] == []
    moved = later.assign(spend=later["spend"] + 5, device="desk", tags=None, image=[[3, 3, 3, 3.5]] * len(later))
    assert sorted(features.grow(moved, accept="shifted").changes["shifted"]) == ["device", "image", "spend", "tags"]


def test_libffm_ids_grow_within_the_known_fields(tmp_path):
    (tmp_path / "a.ffm").write_text("1 0:1:1 1:2:1\n0 0:1:1 1:2:1\n")
    (tmp_path / "b.ffm").write_text("1 1:3:1 9:4:1\n0 1:3:1 9:4:1\n")
    grown = Features.fit(tmp_path / "a.ffm").grow(tmp_path / "b.ffm")
    assert [part.tolist() for part in grown.new_rows] == [[6], [3]] and grown.ids()["id"][-1].as_py() == "3"


def test_a_pickled_copy_keeps_the_ids_of_rows_in_memory(tmp_path):
    features = Features.fit([{"shop": f"s{number % 3}", "click": number % 2} for number in range(30)])
    ids, copy = features.ids(), pickle.loads(pickle.dumps(features))
    del features
    gc.collect()
    copy.save(folder := tmp_path / "day=1")
    assert copy.ids() == Features.load(folder).ids() == ids
