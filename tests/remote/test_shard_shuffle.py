import numpy as np
import pyarrow as pa
import pytest
import toys

import jagline as jl


def numbered(path, count, shard_rows):
    return jl.write(
        path, pa.table({"n": range(count), "ids": [[1] * (n % 5) for n in range(count)]}), shard_rows=shard_rows
    )


def order(loader, epoch):
    return np.concatenate([batch["n"].numpy() for batch in loader.epoch(epoch)])


@pytest.mark.parametrize(("together", "turns"), [(1, [1] * 10), (4, [3, 3, 4]), (10, [10]), (99, [10])])
def test_an_epoch_mixes_the_rows_of_a_few_shards_at_a_time(tmp_path, together, turns):
    loader = jl.Loader(numbered(tmp_path / "s", 1000, 100), 3, shuffle=True, shuffle_shards=together)
    first, second = order(loader, 0), order(loader, 1)
    assert sorted(first) == sorted(second) == list(range(1000))
    assert (first // 100 != second // 100).mean() > 0.5
    for rows, shards in zip(np.split(first, 100 * np.cumsum(turns)[:-1]), turns, strict=True):
        assert len(set(rows // 100)) == len(set(rows[:80] // 100)) == shards
        assert abs(np.corrcoef(rows % 100, np.arange(len(rows)))[0, 1]) < 0.35


@pytest.mark.parametrize("size", [{"batch_size": 7}, {"token_budget": 30}, {"batch_size": 7, "group_by_length": True}])
def test_any_step_is_planned_alone(tmp_path, size):
    store = numbered(tmp_path / "s", 1013, 90)

    def loader(seed=3):
        return jl.Loader(store, **size, shuffle=True, shuffle_shards=3, seed=seed)

    batches = [batch["n"].tolist() for epoch in range(2) for batch in loader().epoch(epoch)]
    assert sorted(n for batch in batches for n in batch) == sorted([*range(1013)] * 2)
    for step in range(len(batches) - 1, 0, -17):
        assert loader().rows_at(step).tolist() == batches[step]
    assert loader(seed=4).rows_at(0).tolist() != batches[0]


def test_bad_uses_are_refused(tmp_path):
    store = numbered(tmp_path / "s", 10, 5)
    for data, options, message in [
        (store, {"shuffle_shards": 2}, "needs shuffle=True"),
        (store, {"shuffle": True, "shuffle_shards": 0}, "at least 1"),
        ([{"n": 1}], {"shuffle": True, "shuffle_shards": 2}, "needs a store"),
    ]:
        with pytest.raises(jl.JaglineError, match=message):
            jl.Loader(data, 2, **options)


def test_a_resume_compares_the_option_and_the_shards(tmp_path):
    store = jl.write(tmp_path / "a", toys.rows(60), shard_rows=10)
    recut = jl.write(tmp_path / "b", store, shard_rows=20)

    def fit(data, together):
        options = {"optimizer": toys.adam, "batch_size": 20, "batching": jl.Batching(shuffle_shards=together)}
        return jl.fit(toys.Net(), toys.BCE, data, out=tmp_path / "run", **options)

    run = fit(store, 2)
    assert len(set(run.loader().rows_at(1) // 10)) == 2
    with pytest.raises(jl.JaglineError, match="shuffle_shards: was 2, now null"):
        fit(store, None)
    with pytest.raises(jl.JaglineError, match='shards: was "6 shards.*now "3 shards'):
        fit(recut, 2)
    with pytest.raises(jl.JaglineError, match="in other shards"):
        run.loader(recut)
