"""Which rows are in which batch."""

import gc
import threading
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest

import jagline as jl
from jagline.loading._kernels import cut_by_budget, permutation_range
from jagline.loading._plan import Plan
from jagline.loading._prefetch import prefetched
from jagline.loading._progress import Stream, derive_seed

COUNT = 10_003
LENGTHS = np.random.default_rng(0).geometric(0.1, COUNT) - 1
LENGTHS[[0, 5000, -1]] = 900
PLANS = [
    {"batch_size": 50},
    {"batch_size": 50, "shuffle": True},
    {"batch_size": 50, "shuffle": True, "group_by_length": True},
    {"token_budget": 400},
    {"token_budget": 400, "shuffle": True},
    {"token_budget": 400, "shuffle": True, "group_by_length": True},
]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    table = pa.table({"row": range(COUNT), "few": [[1]] * COUNT, "tokens": [[7] * length for length in LENGTHS]})
    return jl.write(tmp_path_factory.mktemp("order") / "store", table)


def rows_of(batches):
    return [batch["row"].tolist() for batch in batches]


def flat(batches):
    return [row for batch in batches for row in batch]


def prefetch_threads():
    return {thread for thread in threading.enumerate() if thread.name == "jagline-prefetch"}


def test_rows_come_in_order_with_a_short_last_batch(store):
    loader = jl.Loader(store.path, 1000)
    assert len(loader) == 11
    assert rows_of(loader) == [list(range(start, min(start + 1000, COUNT))) for start in range(0, COUNT, 1000)]


@pytest.mark.parametrize("options", PLANS, ids=str)
def test_each_epoch_has_every_row_once_and_any_step_can_be_asked_for(store, options):
    loader, steps = jl.Loader(store, **options), []
    for _ in range(3):
        length, epoch = len(loader), rows_of(loader)
        assert len(epoch) == length
        assert sorted(flat(epoch)) == list(range(COUNT))
        steps += epoch
    fresh = jl.Loader(store, **options)
    assert fresh.batch_at(len(steps) - 1)["row"].tolist() == steps[-1]
    assert [fresh.rows_at(step).tolist() for step in reversed(range(len(steps)))] == steps[::-1]


@pytest.mark.parametrize("options", PLANS, ids=str)
def test_batches_do_not_depend_on_the_shards(store, tmp_path, options):
    resharded = jl.write(tmp_path / "store", store, shard_rows=777)
    assert rows_of(jl.Loader(resharded, **options)) == rows_of(jl.Loader(store, **options))


def test_the_order_is_a_function_of_seed_and_epoch(store):
    def order(seed, epoch, batch_size=512):
        return tuple(flat(rows_of(jl.Loader(store, batch_size, shuffle=True, seed=seed).epoch(epoch))))

    loader = jl.Loader(store, 512, shuffle=True, seed=3)
    assert [tuple(flat(rows_of(loader))) for _ in range(2)] == [order(3, 0), order(3, 1)]
    loader.epoch(7)
    assert tuple(flat(rows_of(loader))) == order(3, 8) == order(3, 8, batch_size=33)
    assert len({order(seed, epoch) for seed in range(3) for epoch in range(3)}) == 9


def test_the_order_never_changes_since_saved_runs_depend_on_it():
    assert derive_seed(0, Stream.ROW_ORDER, 0) == 4188062499610019093
    assert permutation_range(0, 10, 10, derive_seed(0, Stream.ROW_ORDER, 0)).tolist() == [2, 3, 4, 7, 0, 8, 5, 6, 1, 9]


def test_the_shuffle_spreads_a_batch_over_the_whole_store(store):
    order = np.array(flat(rows_of(jl.Loader(store, 512, shuffle=True))))
    assert abs(np.corrcoef(order, np.arange(COUNT))[0, 1]) < 0.04
    assert abs(np.corrcoef(order[:-1], order[1:])[0, 1]) < 0.04
    assert np.bincount(order[:512] * 10 // COUNT).min() > 25


@pytest.mark.parametrize("count", [1, 2, 3, 63, 64, 65, 1000, 4097])
def test_permutations_are_whole_and_can_be_taken_in_parts(count):
    whole = permutation_range(0, count, count, 5)
    assert sorted(whole) == list(range(count))
    assert permutation_range(count // 3, count, count, 5).tolist() == whole[count // 3 :].tolist()


def test_every_row_is_as_likely_in_every_place():
    places = np.array([permutation_range(0, 5, 5, key) for key in range(5000)])
    counts = np.array([np.bincount(place) for place in places.T])
    assert np.abs(counts - 1000).max() < 120  # over four standard deviations


@pytest.mark.parametrize("options", PLANS[3:], ids=str)
def test_batches_keep_to_the_budget_and_a_longer_row_is_alone(store, options):
    batches = [batch["tokens"].lengths.tolist() for batch in jl.Loader(store, **options)]
    assert [lengths for lengths in batches if sum(lengths) > 400] == [[900]] * 3
    assert len(batches) < 1.1 * LENGTHS.sum() / 400


def test_cutting_by_budget_matches_a_plain_loop():
    rng = np.random.default_rng(0)
    for _ in range(200):
        lengths = rng.integers(0, 8, rng.integers(1, 20))
        batches = [[]]
        for length in lengths.tolist():
            if batches[-1] and sum(batches[-1]) + length > 5:
                batches.append([])
            batches[-1].append(length)
        assert np.diff(cut_by_budget(lengths, 5)).tolist() == list(map(len, batches))


def test_the_budget_counts_the_named_column_or_the_largest_loaded(store):
    by_few = rows_of(jl.Loader(store, token_budget=64, length_column="few", columns=["row"]))
    assert set(map(len, by_few[:-1])) == {64}
    assert rows_of(jl.Loader(store, token_budget=64, columns=["row", "few"])) == by_few


def test_grouping_by_length_saves_padding_and_keeps_the_short_batch_last(store):
    def padded_size(batches):
        return sum(len(rows) * LENGTHS[rows].max() for rows in batches)

    grouped = rows_of(jl.Loader(store, 50, shuffle=True, group_by_length=True))
    assert padded_size(grouped) < 0.6 * padded_size(rows_of(jl.Loader(store, 50, shuffle=True)))
    assert list(map(len, grouped)) == [50] * 200 + [3]
    longest = [LENGTHS[rows].max() for rows in grouped[:64]]
    assert longest != sorted(longest)


@pytest.mark.parametrize("options", PLANS, ids=str)
def test_an_empty_store_has_no_batches(store, tmp_path, options):
    loader = jl.Loader(jl.write(tmp_path / "store", next(store.batches())[:0]), **options)
    assert (len(loader), list(loader)) == (0, [])
    with pytest.raises(jl.JaglineError, match="no rows"):
        loader.batch_at(0)


class BillionRows:
    """A source that counts the lengths it is asked for."""

    columns, sampler, remote = (), None, None
    lengths_read = 0

    def __len__(self):
        return 10**9

    def entries(self):
        return {"tokens": 10 * len(self)}

    def lengths(self, name, rows):
        self.lengths_read += len(rows)
        assert self.lengths_read < 100_000
        return rows % 21


@pytest.mark.parametrize("options", [PLANS[1], PLANS[2], PLANS[5]], ids=str)
def test_planning_a_billion_rows_touches_a_window_of_them(options):
    def plan_some():
        plan = Plan(BillionRows(), **options)
        first = next(plan.batches(2))
        return [first] if plan.batch_size is None else [first, plan.rows(*plan.position(10**10 - 1))]

    plan_some()  # loading the kernels takes memory of its own
    tracemalloc.start()
    batches = plan_some()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2_000_000
    assert all(len(set(rows)) == len(rows) and 5 * 10**8 < rows.max() < 10**9 for rows in batches)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either batch_size"),
        ({"batch_size": 2, "token_budget": 2}, "either batch_size"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"token_budget": 2.5}, "token_budget must be"),
        ({"batch_size": 2, "seed": -1}, "seed must be"),
        ({"batch_size": 2, "columns": ["token"]}, "did you mean 'tokens'"),
        ({"batch_size": 2, "columns": []}, "columns is empty"),
        ({"token_budget": 2, "length_column": "row"}, "'row' is not a list column"),
    ],
)
def test_bad_options_are_named(store, options, message):
    with pytest.raises(jl.JaglineError, match=message):
        jl.Loader(store, **options)


def test_abandoning_an_epoch_ends_its_thread(store):
    others = prefetch_threads()
    batches = iter(jl.Loader(store, 1))
    next(batches)
    (thread,) = prefetch_threads() - others
    del batches
    gc.collect()
    assert not thread.is_alive()


def test_two_passes_can_be_open_at_once(store):
    loader = jl.Loader(store, 50, shuffle=True)
    first, second = zip(*zip(loader, loader, strict=True), strict=True)
    assert (rows_of(first), rows_of(second)) == (rows_of(loader.epoch(0)), rows_of(loader.epoch(1)))


@pytest.mark.parametrize("burst", [1, 4])
def test_prefetching_stays_two_bursts_ahead_and_delivers_an_error_in_its_place(burst):
    taken = []

    def items():
        for item in range(50):
            assert item <= len(taken) + 2 * burst
            yield item
        raise KeyError("the end")

    with pytest.raises(KeyError, match="the end"):
        for item in prefetched(items(), burst):
            taken.append(item)
    assert taken == list(range(50))
