"""Batches and slices of rows that are ranked never divide a group."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch.utils.data import DataLoader, RandomSampler

import jagline as jl
from jagline.cluster._group import Group
from jagline.cluster._status import Status
from jagline.loading._groups import LARGEST_GROUP
from jagline.training._feed import Feed


def grouped_store(path, groups, **options):
    lists = pa.array([[0] * (row % 3) for row in range(len(groups))], pa.list_(pa.int32()))
    table = pa.table({"group": groups, "row": np.arange(len(groups)), "ids": lists})
    return jl.write(path, table, metadata={"whole_groups": True}, **options)


@pytest.fixture(scope="module")
def scattered(tmp_path_factory):
    """Ids that float64 cannot tell apart, in groups of 1 to 40 rows."""
    rng = np.random.default_rng(0)
    groups = rng.permutation(np.repeat(2**62 + np.arange(60), np.append(40, rng.integers(1, 9, 59))))
    return grouped_store(tmp_path_factory.mktemp("groups") / "rows", groups, shard_rows=50), groups


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 16},
        {"batch_size": 16, "shuffle": True},
        {"token_budget": 20, "shuffle": True, "shuffle_shards": 2},
    ],
)
def test_an_epoch_has_each_group_once_in_one_batch_and_one_slice(scattered, options):
    store, groups = scattered
    loader, sizes, step = jl.Loader(store, **options), Counter(groups.tolist()), 0
    feed, epochs = Feed(loader._plan, None, 0, Group(torch.device("cpu"), Status())), []
    for _ in range(2):
        resumed = jl.Loader(store, **options)
        epochs.append([batch["row"].tolist() for batch in loader])
        assert sorted(row for rows in epochs[-1] for row in rows) == list(range(len(groups)))
        for rows in epochs[-1]:
            assert resumed.rows_at(step).tolist() == rows
            slices = list(feed.all_slices(step, 3).values())
            assert np.concatenate(slices).tolist() == rows and min(map(len, slices)) > 1
            assert all(count == sizes[group] for part in slices for group, count in Counter(groups[part]).items())
            step += 1
    assert (epochs[0] != epochs[1]) == ("shuffle" in options)
    assert 10 < np.median(list(map(len, epochs[0]))) <= 20
    assert max(len(feed.all_slices(number, 3)) for number in range(10)) == 3


def test_a_huge_group_is_dealt_into_parts_of_a_bounded_size(tmp_path, capsys):
    groups = np.append(np.zeros(5 * LARGEST_GROUP - 5, int), [1, 1, 2])
    batches = [batch["row"] for batch in jl.Loader(grouped_store(tmp_path / "rows", groups), 4, shuffle=True)]
    assert sorted(torch.cat(batches).tolist()) == list(range(len(groups))) and max(map(len, batches)) <= LARGEST_GROUP
    assert all(rows.max() - rows.min() > 4 * LARGEST_GROUP for rows in batches if len(rows) > 4)
    assert "a group has 81,915 rows" in capsys.readouterr().err


def test_what_goes_by_single_rows_is_refused(scattered):
    store, groups = scattered
    for options in ({"weights": np.ones(len(groups))}, {"drop_last": True}, {"group_by_length": True}):
        with pytest.raises(jl.JaglineError, match=f"whole groups, and {next(iter(options))} .* leave it out"):
            jl.Loader(store, 8, shuffle=True, **options)
    sampled = DataLoader(store, 8, sampler=RandomSampler(store, replacement=True))
    with pytest.raises(jl.JaglineError, match="whole groups.*give the DataLoader's dataset"):
        jl.Loader(sampled)
    assert len(jl.Loader(sampled.dataset, 8)) > 1
