"""A DataLoader's own sampler or subclass, against the plain loop over that DataLoader."""

import itertools
import random

import numpy as np
import pytest
import torch
import toys
from torch import nn
from torch.utils import data
from toys import assert_close, assert_same_bits, sgd

import jagline as jl
from jagline.loading._progress import at, progress

ROWS = 24
X = torch.randn(ROWS, 3, generator=torch.Generator().manual_seed(0))
PAIRS = data.TensorDataset(X, X.sum(1, keepdim=True))
NUMBERS = data.TensorDataset(torch.arange(ROWS))
MSE = nn.MSELoss()


def linear():
    torch.manual_seed(0)
    return nn.Linear(3, 1)


def seeded(seed=3):
    return torch.Generator().manual_seed(seed)


class Growing:
    """Counts its own epochs, each of which is longer than the last."""

    def __init__(self, growth=5):
        self.growth, self.passes, self.generator = growth, 0, np.random.default_rng(1)

    def __iter__(self):
        self.passes += 1
        return iter(self.generator.permutation(ROWS)[: 6 + self.growth * (self.passes - 1)])


class Scheduled:
    """Has three epochs, and no more."""

    def set_epoch(self, epoch):
        self.size = [9, 4, 6][epoch]

    def __iter__(self):
        yield from torch.arange(ROWS).split(self.size)


class FromProgress:
    def __iter__(self):
        for _ in range(2 + progress().epoch):
            yield [progress().step, progress().epoch, 20]


class Calling:
    def __init__(self, function):
        self.function = function

    def __iter__(self):
        return iter(self.function())


def shuffled_globally():
    return [*random.sample(range(ROWS), 4), *np.random.permutation(ROWS)[:4], *torch.randperm(ROWS)[:4]]


OPTIONS = {
    "list": lambda: {"batch_size": 4, "sampler": [5, 1, 1, 9, 20, 3, 7], "drop_last": True},
    "lists": lambda: {"batch_sampler": [[0, 1, 2], [9], [4, 4, 23, 6]]},
    "shuffle": lambda: {"batch_size": 5, "shuffle": True, "generator": seeded()},
    "weighted": lambda: {"batch_size": 5, "sampler": data.WeightedRandomSampler(range(ROWS), 13, generator=seeded())},
    "subset": lambda: {"batch_size": 3, "sampler": data.SubsetRandomSampler(range(4, 15), seeded())},
    "replacement": lambda: {"batch_size": 8, "sampler": data.RandomSampler(PAIRS, True, 40, seeded())},
    "one replica": lambda: {"batch_size": 7, "sampler": data.DistributedSampler(PAIRS, 1, 0)},
    "growing": lambda: {"batch_size": 4, "sampler": Growing()},
    "set_epoch": lambda: {"batch_sampler": Scheduled()},
    "progress": lambda: {"batch_sampler": FromProgress()},
    "lookup by lists": lambda: {"batch_size": None, "sampler": data.BatchSampler(Growing(), 4, False)},
}


def plain_loop(loader, epochs=3):
    model, step = linear(), 0
    optimizer = sgd(model.parameters())
    for epoch in range(epochs):
        for sampler in (loader.sampler, loader.batch_sampler):
            getattr(sampler, "set_epoch", int)(epoch)
        batches = iter(loader)
        while True:
            with at(step, epoch, 0):
                if (batch := next(batches, None)) is None:
                    break
            optimizer.zero_grad()
            MSE(model(batch[0]), batch[1]).backward()
            optimizer.step()
            step += 1
    return model


def fit(loader, out, **options):
    return jl.fit(linear(), MSE, loader, out=out, optimizer=sgd, **{"epochs": 3, "seed": 0} | options)


@pytest.mark.parametrize("name", OPTIONS)
def test_a_sampler_trains_as_in_the_plain_loop_and_is_left_unchanged(tmp_path, name):
    loader = data.DataLoader(PAIRS, **OPTIONS[name]())
    assert_close(fit(loader, tmp_path, slices=2).path, plain_loop(loader), 1e-5)


def test_ready_made_batches_are_one_step_each(tmp_path):
    batches = list(data.DataLoader(PAIRS, 7))
    loader = data.DataLoader(batches, batch_size=None, shuffle=True, generator=seeded())
    assert_close(fit(loader, tmp_path, slices=2).path, model := plain_loop(loader), 1e-5)
    torch.testing.assert_close(jl.predict(model, data.DataLoader(batches, batch_size=None)), model(X))


def test_the_global_generators_are_seeded_by_seed_and_epoch_and_restored():
    def epochs(seed):
        loader = jl.Loader(data.DataLoader(NUMBERS, 4, sampler=Calling(shuffled_globally)), seed=seed)
        return [batch.tolist() for _ in range(2) for batch in loader]

    def draws():
        return random.random(), np.random.rand(), torch.rand(()).item()

    def reseed():
        random.seed(7), np.random.seed(7), torch.manual_seed(7)

    reseed()
    first, after = epochs(0), draws()
    assert first == epochs(0) and not any(ours == other for ours, other in zip(first, epochs(1), strict=True))
    assert not any(ours == later for ours, later in zip(first[:3], first[3:], strict=True))
    reseed()
    assert after == draws()


def test_workers_loaders_and_a_kill_change_no_batch(tmp_path):
    def loader(processes):
        sampler = data.BatchSampler(Growing(), 4, False)
        return data.DataLoader(PAIRS, batch_sampler=sampler, num_workers=processes)

    def kill(event):
        if event.kind == "step" and event.step == 7:
            toys.kill_once(tmp_path / "killed")

    how = {"exact": True, "checkpoint_every": 3}
    fit(loader(1), tmp_path / "two", workers=2, callbacks=kill, recovery=jl.Recovery(max_restarts=1), **how)
    assert (tmp_path / "killed").exists()
    assert_same_bits(tmp_path / "two", fit(loader(0), tmp_path / "one", **how).path)


def test_a_resume_replays_the_sampler_and_refuses_another(tmp_path):
    def loader(growth=5):
        return data.DataLoader(PAIRS, 4, sampler=Growing(growth))

    with pytest.raises(toys.Crash):
        fit(loader(), tmp_path, checkpoint_every=2, callbacks=toys.crash_after(7))
    with pytest.raises(jl.JaglineError, match="growth: was 5, now 6"):
        fit(loader(6), tmp_path)
    with pytest.raises(jl.JaglineError, match=r"sampler: was \{.*Growing.*now null"):
        fit(data.DataLoader(PAIRS, 4), tmp_path)
    run = fit(loader(), tmp_path)
    assert_close(run.path, plain_loop(loader()), 1e-5)
    plain = loader()
    assert torch.equal(run.loader(loader()).batch_at(6).x, [*plain, *plain, *plain][6][0])
    for other in (PAIRS, loader(6), data.DataLoader(PAIRS, 4)):
        with pytest.raises(jl.JaglineError, match="was trained with"):
            run.loader(other)


def test_the_dataset_is_not_copied_with_its_sampler():
    class Uncopied(list):
        def __reduce_ex__(self, protocol):
            raise AssertionError("the dataset was copied")

    rows = Uncopied(torch.arange(ROWS))
    assert len(jl.Loader(data.DataLoader(rows, 4, sampler=data.RandomSampler(rows, num_samples=9)))) == 3


class Unseeded(Growing):
    def __init__(self):
        super().__init__()
        self.generator = np.random.default_rng()


@pytest.mark.parametrize(
    ("sampler", "remedy"),
    [
        (Unseeded(), "Unseeded, has a numpy generator without a seed"),
        (Calling(lambda: np.random.default_rng().permutation(ROWS)), "Give its generator a seed"),
        (Calling(lambda: itertools.repeat(0)), "has not ended"),
        (Calling(lambda: [(0, 224)]), "row numbers are needed"),
        (Calling(lambda: range(ROWS * (progress().step + 1) // progress().total_steps)), "total_steps"),
        ((row for row in range(ROWS)), "cannot be copied"),
        (iter(range(ROWS)), "no batch in epoch 1"),
        (data.DistributedSampler(PAIRS, 2, 0), "all workers together"),
    ],
)
def test_a_sampler_that_cannot_be_replayed_is_refused(tmp_path, sampler, remedy):
    with pytest.raises(jl.JaglineError, match=remedy):
        fit(data.DataLoader(PAIRS, 512, sampler=sampler), tmp_path)


def test_a_sampler_that_a_hook_changes_is_refused(tmp_path):
    rows = list(range(8))
    with pytest.raises(jl.JaglineError, match="changed or used during training"):
        fit(data.DataLoader(PAIRS, 4, sampler=rows), tmp_path, hooks=lambda event: rows.append(9))


@pytest.mark.parametrize(
    ("name", "options", "conflict"),
    [
        ("list", {"shuffle": True}, "shuffle"),
        ("subset", {"shuffle": False}, "shuffle"),
        ("list", {"token_budget": 9}, "token_budget"),
        ("list", {"batching": jl.Batching(weights=[1] * ROWS)}, "weights"),
        ("lists", {"batch_size": 2}, "batch_size"),
        ("lists", {"batching": jl.Batching(drop_last=True)}, "drop_last"),
    ],
)
def test_arguments_that_conflict_with_a_sampler_are_refused(tmp_path, name, options, conflict):
    with pytest.raises(jl.JaglineError, match=f"leave {conflict} out"):
        fit(data.DataLoader(PAIRS, **OPTIONS[name]()), tmp_path, **options)


def test_a_dataset_is_validated_beside_a_batch_sampler(tmp_path):
    run = fit(data.DataLoader(PAIRS, batch_sampler=Scheduled()), tmp_path, valid=PAIRS)
    assert [line["step"] for line in run.history if "valid_loss" in line] == [3, 9, 13]


def test_validation_takes_the_samplers_rows(tmp_path):
    model, rows = linear(), [3, 20, 8, 9, 14]
    for number, options in enumerate([{"sampler": data.SubsetRandomSampler(rows)}, {"batch_sampler": [rows]}]):
        valid = data.DataLoader(PAIRS, **options)
        run = jl.fit(model, MSE, PAIRS, valid=valid, out=tmp_path / str(number), optimizer=sgd, batch_size=8)
        expected = pytest.approx(MSE(model(X[rows]), PAIRS[rows][1]).item(), rel=1e-4)
        assert run.metrics["loss"] == expected and jl.evaluate(model, valid, loss=MSE)["loss"] == expected


def test_predict_gives_input_order_or_refuses():
    def predicted(**options):
        return jl.predict(nn.Identity(), data.DataLoader(NUMBERS, **options)).tolist()

    assert predicted(batch_size=5, shuffle=True, generator=seeded()) == list(range(ROWS))
    assert predicted(batch_sampler=[[1, 2], [7]]) == [1, 2, 7]
    with pytest.raises(jl.JaglineError, match=r"Subset\(dataset, indices\)"):
        predicted(batch_size=2, sampler=[7, 2, 4])


def test_loader_takes_a_data_loaders_settings():
    given = data.DataLoader(NUMBERS, 5, shuffle=True, drop_last=True)
    expected = jl.Loader(NUMBERS, 5, shuffle=True, drop_last=True)
    assert [batch.tolist() for batch in jl.Loader(given)] == [batch.tolist() for batch in expected]


@pytest.mark.parametrize("method", ["__iter__", "_get_iterator", "__len__"])
def test_a_subclass_that_changes_the_loop_is_refused(tmp_path, method):
    loader = type("Own", (data.DataLoader,), {method: lambda self: 2})(PAIRS, 4)
    with pytest.raises(jl.JaglineError, match=f"Own has its own {method}.*collate_fn"):
        fit(loader, tmp_path)
    with pytest.raises(jl.JaglineError, match=f"Own has its own {method}"):
        jl.predict(linear(), loader)


def test_a_subclass_that_only_sets_arguments_is_accepted(tmp_path):
    class Fours(data.DataLoader):
        def __init__(self, rows):
            super().__init__(rows, 4)

        def __len__(self):
            return ROWS // 4

    assert_close(fit(Fours(PAIRS), tmp_path).path, plain_loop(Fours(PAIRS)), 1e-5)
