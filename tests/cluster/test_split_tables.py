"""Tables whose rows are split over workers or servers."""

import math
import os
import signal
from fractions import Fraction

import numpy as np
import psutil
import pytest
import torch
import toys
from safetensors.torch import load_file
from torch import nn
from toys import BCE, Net, adam, assert_close, assert_same_bits

import jagline as jl
from jagline.tables._protocols import exact_square_sum
from jagline.training.step._update import add_square_sums


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    return toys.store(tmp_path_factory.mktemp("data") / "train", 123)


def last_checkpoint(run):
    return run.path / "checkpoints" / f"step-{run.step:09d}"


class Uneven(Net):
    """Some slices look rows up more often than others. It also has a frozen table, a tied one and row decay."""

    def __init__(self, *, split):
        super().__init__(noisy=True, split=split)
        self.rare, self.frozen, self.tied = (jl.Embedding(toys.IDS, dim, split=split) for dim in (1, 1, 4))
        self.frozen.requires_grad_(False)
        self.tied.weight = self.table.weight
        self.rare.row_decay = torch.linspace(0, 1, toys.IDS)

    def forward(self, batch):
        ids, output = batch["ids"], super().forward(batch)
        for number in batch["number"][batch["number"] % 5 == 0]:
            more = self.rare.sum(ids).squeeze(1) + self.frozen.sum(ids).squeeze(1) * self.tied.sum(ids)[:, 0]
            output = output + more * (batch["number"] == number)
        return output


def awkward_steps(batch, ctx):
    rejected = ctx.training and (ctx.step == 1 or (ctx.step == 2 and batch["number"][0] % 2))
    return None if rejected else batch | {"poison": math.nan if ctx.training and ctx.step == 4 else 1.0}


def named_loss(output, batch):
    return {"fit": (output * batch["poison"] - batch["label"]).square(), "size": output[output > 0]}


def test_replicated_then_servers_then_split_give_the_bits_of_an_unbroken_run(tmp_path, train):
    options = {
        "optimizer": adam,
        "batch_size": 20,
        "exact": True,
        "clip": 0.3,
        "valid": train,
        "transform": awkward_steps,
    }
    options |= {"validation": jl.Validation(every_steps=4), "logging": jl.Logging(every=3, valid_batch=True)}
    layouts = [
        (4, False, {}),
        (12, True, {"workers": 2, "cluster": jl.Cluster(servers=2)}),
        (16, True, {"workers": 3}),
        (20, True, {}),
    ]
    for steps, split, layout in layouts:
        model = Uneven(split=split)
        run = jl.fit(model, named_loss, train, out=tmp_path / "run", steps=steps, **options, **layout)
    whole = Uneven(split=False)
    unbroken = jl.fit(whole, named_loss, train, out=tmp_path / "unbroken", steps=20, **options)
    assert unbroken.history[-1]["gradient_norm"] > 0.3
    assert_same_bits(last_checkpoint(run), last_checkpoint(unbroken))
    assert (run.metrics, run.history[-1]["gradient_norm"]) == (unbroken.metrics, unbroken.history[-1]["gradient_norm"])
    assert (run.path / "logs" / "server-1.log").exists()

    assert model.table.weight.is_meta
    with pytest.raises(jl.JaglineError, match="load_weights"):
        jl.predict(model, train)
    run.load_weights(model)
    assert model.tied.weight is model.table.weight
    assert torch.equal(jl.predict(model, train), jl.predict(whole, train))

    replicated = jl.fit(Uneven(split=False), named_loss, train, out=tmp_path / "run", steps=24, **options)
    assert_same_bits(
        last_checkpoint(replicated),
        last_checkpoint(jl.fit(whole, named_loss, train, out=tmp_path / "unbroken", steps=24, **options)),
    )


@pytest.mark.parametrize(
    "optimizer",
    [toys.sgd, lambda ps: torch.optim.Adagrad(ps, 0.1, initial_accumulator_value=0.1, fused=True), torch.optim.Adamax],
)
def test_a_split_table_starts_and_trains_as_a_whole_one(tmp_path, train, optimizer):
    options = {"optimizer": optimizer, "batch_size": 20, "exact": True, "clip": 0.3}
    for name, init in (("first", None), ("second", tmp_path / "first-False")):
        for split in (False, True):
            jl.fit(Net(split=split).double(), BCE, train, out=tmp_path / f"{name}-{split}", init=init, **options)
        assert_same_bits(tmp_path / f"{name}-True", tmp_path / f"{name}-False")


def test_a_dead_server_ends_the_job_and_it_resumes(tmp_path, train, capsys):
    def kill_the_server(event):
        if (event.kind, event.step) == ("step", 3) and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(max(child.pid for child in psutil.Process().children()), signal.SIGKILL)

    options = {"optimizer": toys.sgd, "batch_size": 20, "slices": 2, "checkpoint_every": 2}
    layout = {"workers": 2, "cluster": jl.Cluster(servers=1), "recovery": jl.Recovery(max_restarts=1)}
    run = jl.fit(Net(split=True), BCE, train, out=tmp_path / "run", callbacks=[kill_the_server], **options, **layout)
    err = capsys.readouterr().err
    assert "server 0 of 1 was killed by SIGKILL" in err
    assert "resumed from step 2" in err
    assert_close(run.path, jl.fit(Net(), BCE, train, out=tmp_path / "whole", **options).path, 1e-6)


def test_tables_larger_than_a_piece_are_saved_and_read_whole(tmp_path):
    class Wide(nn.Module):
        def __init__(self, *, split):
            super().__init__()
            torch.manual_seed(0)
            self.table = jl.Embedding(70_001, 128, split=split)

        def forward(self, batch):
            return self.table(batch["id"]).sum(1)

    data = [{"id": id, "label": 1.0} for id in (0, 32_767, 32_768, 70_000)]
    for split in (False, True):
        for steps in (1, 2):
            jl.fit(
                Wide(split=split), BCE, data, out=tmp_path / str(split), optimizer=toys.sgd, batch_size=4, steps=steps
            )
    assert_same_bits(tmp_path / "True", tmp_path / "False")
    assert list(load_file(tmp_path / "True" / "model.safetensors")) == ["table.weight"]


class TwoTables(Net):
    """They are looked up with different ids."""

    def __init__(self):
        super().__init__(split=True)
        self.wide = jl.Embedding(toys.IDS, 1, split=True)

    def forward(self, batch):
        return super().forward(batch) + self.wide(batch["number"] % toys.IDS).squeeze(1)


class CountingCollectives:
    """A schedule, since that is called at each step on every worker. It notes how many collectives came before."""

    def __init__(self, path):
        self.path, self.count = path, None

    def __call__(self, step, total_steps):
        if self.count is None:
            self.count = 0
            for name in ("all_to_all_single", "all_reduce", "broadcast", "all_gather", "barrier"):
                setattr(torch.distributed, name, self.counted(getattr(torch.distributed, name)))
        if torch.distributed.get_rank() == 0:
            with self.path.open("a") as file:
                print(self.count, file=file)
        return 1.0

    def counted(self, collective):
        def call(*arguments, **options):
            self.count += 1
            return collective(*arguments, **options)

        return call


@pytest.mark.parametrize(
    ("layout", "most"), [({}, 8), ({"exact": True, "slices": 2}, 9), ({"cluster": jl.Cluster(servers=1)}, 8)]
)
def test_two_split_tables_take_few_collectives(tmp_path, train, layout, most):
    counter = CountingCollectives(tmp_path / "counts")
    options = {"optimizer": adam, "batch_size": 41, "steps": 30, "clip": 1.0, "workers": 2, "schedule": counter}
    jl.fit(TwoTables(), BCE, train, out=tmp_path / "run", **options, **layout)
    counts = np.diff(np.loadtxt(counter.path))[2:]  # the first steps learn how large the messages are
    assert np.median(counts) == most
    assert counts.max() <= 10


def test_what_a_split_table_cannot_do_is_refused(tmp_path, train):
    def fit(model, optimizer=adam, **options):
        jl.fit(model, BCE, train, out=tmp_path, optimizer=optimizer, batch_size=20, **options)

    with pytest.raises(jl.JaglineError, match="RMSprop .* cannot update the split table table.weight"):
        fit(Net(split=True), torch.optim.RMSprop)
    with pytest.raises(jl.JaglineError, match="the model has none"):
        fit(Net(), cluster=jl.Cluster(servers=1))
    zeroed = Net(split=True)
    nn.init.zeros_(zeroed.table.weight)
    with pytest.raises(jl.JaglineError, match="changed in place"):
        fit(zeroed)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_sum_of_squares_is_the_same_however_rows_are_shared(dtype):
    generator = np.random.default_rng(0)
    values = torch.tensor(generator.normal(size=(500, 3)) * 10.0 ** generator.integers(-15, 15, (500, 1))).to(dtype)
    whole = add_square_sums([exact_square_sum(values)])
    assert whole == add_square_sums([exact_square_sum(values.flip(0)[first::7].contiguous()) for first in range(7)])
    assert whole == pytest.approx(float(sum(Fraction(value) ** 2 for value in values.view(-1).tolist())), rel=1e-15)
    assert add_square_sums([exact_square_sum(values[:0]), exact_square_sum(values * 0)]) == 0
    assert add_square_sums([1, exact_square_sum(values * math.nan)]) == math.inf
