"""din's splits, negatives and batches."""

from collections import Counter

import numpy as np
import pytest
from interaction_logs import EVENTS, SEQUENCES, histories_of, lines, paddle_lines, read, sequences, write

import jagline as jl
from jagline.interactions._catalog import Catalog
from jagline.interactions._histories import HistoryRows
from jagline.interactions._lists import Lists
from jagline.interactions._split import untouched
from jagline.pipeline._packing import prepare
from jagline.recipes import Data
from jagline.recipes.din import recipe
from jagline.recipes.din._model import occurrences
from jagline.recipes.din._options import Options


def transformed(setup, store, *, training, seed=0):
    """Each row's history and candidates, as the model gets them, by their ids."""
    context = jl.Context(np.random.default_rng(seed), step=0, epoch=0, training=training)
    batch = setup.transform(jl.take(store, np.arange(len(store))), context)
    ids = np.array(["?", *Catalog.open(setup.files["vocabulary"]).ids.to_pylist()])[batch["items"]]
    return [ids[row.numpy()].tolist() for row in batch["history"]], ids[batch["candidates"]].tolist()


def test_low_ratings_and_skipped_impressions_are_neither_history_nor_negatives(tmp_path):
    rated = read(write(tmp_path, lines("userId,movieId,rating,timestamp", "{0},{1},{2}.0,{3}")), min_rating=3)
    clicks = ["user,item,click,time"] + [f"{u},{i},{int(rating >= 3)},{time}" for u, i, rating, time in EVENTS]
    assert read(write(tmp_path, clicks, "clicks")).histories.fingerprint == rated.histories.fingerprint
    liked = [[item for place, item in enumerate(items) if place % 5 >= 2] for items in SEQUENCES.values()]
    assert sorted(histories_of(rated)) == sorted(liked)

    setup = prepare(recipe, Data(train=[str(tmp_path / "data.txt")]), Options(min_rating=3, negatives=30))
    passed = histories_of(rated, "passed")
    for store, training in ((setup.train, True), (setup.test, False)):
        for row, candidates in enumerate(transformed(setup, store, training=training)[1]):
            assert not set(candidates) & set(passed[store[row]["history"]])


def test_nothing_later_is_in_a_history(tmp_path):
    """Each item is named after its user and its time, so a batch shows by itself where its entries came from."""
    events = [(user, time) for user in range(12) for time in range(1 + 7 * user)]
    rows = [
        f"{events[n][0]},{events[n][0]}@{events[n][1]},{events[n][1]}"
        for n in np.random.default_rng(0).permutation(474)
    ]
    data = Data(train=[write(tmp_path, ["user,item,time", *rows])])
    for options in (Options(sample_history=0), Options(sample_history=6), Options(sample_history=0, max_history=5)):
        setup, targets = prepare(recipe, data, options), {}
        for name, store in (("train", setup.train), ("valid", setup.valid), ("test", setup.test)):
            histories, candidates = transformed(setup, store, training=name == "train")
            if name != "train":
                assert histories[::2] == histories[1::2]
                histories, candidates = histories[::2], np.reshape(candidates, (-1, 2))
            for history, (target, *negatives) in zip(histories, candidates, strict=True):
                user, time = map(int, target.split("@"))
                earlier = [f"{user}@{before}" for before in range(time)][-options.max_history :]
                if name == "train" and options.sample_history:
                    assert set(history) <= set(earlier) and history[-3:] == earlier[-3:]
                else:
                    assert history == earlier
                assert name == "train" or not any(item.startswith(f"{user}@") for item in negatives)
                assert targets.setdefault((user, time), name) == name
        roles = {(u, t): "train" if u == 0 else {7 * u: "test", 7 * u - 1: "valid"}.get(t, "train") for u, t in events}
        assert targets == roles


def test_training_batches_do_not_depend_on_the_held_out_items(tmp_path):
    fixed = {"all": [f"i{item}" for item in range(30)] + ["i0", "i1"]}
    changed = {user: [*items[:-2], "i3", "i4"] if len(items) > 2 else items for user, items in SEQUENCES.items()}
    batches = []
    for content in (SEQUENCES, changed):
        setup = prepare(recipe, Data(train=[write(tmp_path, sequences(content | fixed))]), Options(negatives=5))
        batches.append(transformed(setup, setup.train, training=True))
    assert batches[0] == batches[1]
    assert batches[1][1] != transformed(setup, setup.train, training=True, seed=1)[1]


def test_a_log_holds_out_only_what_has_no_files(tmp_path):
    log = [write(tmp_path, sequences())]
    for given, held in (({}, 2), ({"valid": log}, 1), ({"test": log}, 1), ({"valid": log, "test": log}, 0)):
        train = prepare(recipe, Data(train=log, **given), Options()).train
        assert len(train) == sum(max(1, len(items) - held) for items in SEQUENCES.values())


def test_negatives_are_uniform_over_the_untouched_items():
    touched = [[1, 2], [], [5, 0, 5], [0, 1, 2, 3, 4, 5], [3]]
    lists = Lists(np.array([item for row in touched for item in row]), np.array([len(row) for row in touched]))
    also = Lists(np.array([4, 3]), np.array([0, 0, 0, 0, 2]))
    users, draws = np.array([4, 0, 1, 2, 3, 0]), np.tile((np.arange(60) + 0.5) / 60, (6, 1))
    for user, drawn in zip(users, untouched([lists, also], users, draws, 6), strict=True):
        free = set(range(6)) - set(touched[user]) - ({4} if user == 4 else set()) or {-1}
        assert Counter(drawn.tolist()) == dict.fromkeys(free, 60 // len(free))


@pytest.mark.parametrize("max_history", [0, 3])
@pytest.mark.parametrize("text", [sequences(), paddle_lines(5, 6)], ids=["log", "labelled"])
def test_occurrences_equal_a_count_over_all_rows(tmp_path, text, max_history):
    data, options = Data(train=[write(tmp_path, text)]), Options(max_history=max_history, negatives=1)
    setup = prepare(recipe, data, options)
    train = HistoryRows.of(setup.train)
    histories, candidates = transformed(setup, setup.train, training=True)
    counts = Counter(item for row in histories for item in row) + Counter(row[0] for row in candidates)
    ids = train.histories.catalog.ids.to_pylist()
    as_negative = len(train.store) / len(ids) if train.from_log else 0
    np.testing.assert_allclose(occurrences(train, options), [counts[item] + as_negative for item in ids])
