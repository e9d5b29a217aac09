"""`jl.Continue`: a run goes on from another's weights and optimiser state, with tables that may have grown."""

import shutil

import numpy as np
import pytest
import torch
import toys
from torch import nn

import jagline as jl
from jagline.util import _safetensors

BCE = nn.BCEWithLogitsLoss()


class Net(nn.Module):
    def __init__(self, rows=20, *, split=False, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.table, self.head = jl.Embedding(rows, 4, split=split), nn.Linear(4, 1)

    def forward(self, batch):
        return self.head(self.table(batch["id"]))[:, 0]


def day(path, ids=20):
    rng = np.random.default_rng(len(path.name) + ids)
    return jl.write(path, ({"id": int(rng.integers(ids)), "label": float(rng.integers(2))} for _ in range(48)))


def adagrad(parameters):
    return torch.optim.Adagrad(parameters, lr=0.1, initial_accumulator_value=0.01)


def fit(model, data, out, optimizer=adagrad, **options):
    return jl.fit(model, BCE, data, out=out, optimizer=optimizer, batch_size=8, shuffle=False, **options)


@pytest.mark.parametrize("optimizer", [adagrad, lambda parameters: torch.optim.RMSprop(parameters, momentum=0.5)])
def test_two_continued_days_equal_one_plain_loop_over_both(tmp_path, optimizer):
    days, plain = [day(tmp_path / "a"), day(tmp_path / "bb")], Net()
    stepper = optimizer(plain.parameters())
    for batch in (batch for data in days for batch in jl.Loader(data, 8, shuffle=False)):
        stepper.zero_grad()
        BCE(plain(batch), batch["label"]).backward()
        stepper.step()
    first = fit(Net(), days[0], tmp_path / "first", optimizer)
    fit(model := Net(seed=1), days[1], tmp_path / "second", optimizer, init=jl.Continue(first))
    toys.assert_close(model, plain, 1e-5)


def test_a_grown_table_equals_a_plain_loop_whose_state_was_grown_by_hand(tmp_path, monkeypatch):
    monkeypatch.setattr(_safetensors, "_PIECE_BYTES", 112)  # seven rows
    first = fit(old := Net(), day(tmp_path / "a"), tmp_path / "first", stepper := adagrad(old.parameters()))
    data, plain = day(tmp_path / "b", 30), Net(30, seed=1)
    grown = adagrad(plain.parameters())
    with torch.no_grad():
        plain.head.load_state_dict(old.head.state_dict())
        plain.table.weight[:20] = old.table.weight
        plain.table.weight[[25, 3]], plain.table.weight[21] = old.table.weight[[1, 2]], 0
        for new, before in zip(plain.parameters(), old.parameters(), strict=True):
            grown.state[new]["sum"][: len(before)] = stepper.state[before]["sum"]
        grown.state[plain.table.weight]["sum"][3] = 0.01
    for batch in jl.Loader(data, 8, shuffle=False):
        grown.zero_grad()
        BCE(plain(batch), batch["label"]).backward()
        grown.step()
    init = jl.Continue(first, new_rows={"table": ([25, 3, 21], [1, 2, -1])})
    for split in (False, True):
        toys.assert_close(fit(Net(30, split=split, seed=1), data, tmp_path / str(split), init=init).path, plain, 1e-6)


def test_a_scheduler_starts_again_from_its_own_first_rate(tmp_path):
    warm_up = jl.Scheduler(lambda optimizer: torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=3))
    how = {"schedule": warm_up, "logging": jl.Logging(every=1)}
    first = fit(Net(), data := day(tmp_path / "a"), tmp_path / "first", **how)
    second = fit(Net(), data, tmp_path / "second", init=jl.Continue(first), **how)
    assert [line["lr"] for line in second.history] == pytest.approx([0.01, 0.04, 0.07, 0.1, 0.1, 0.1])


def test_parameters_that_changed_groups_are_refused(tmp_path):
    def towers():
        return nn.ModuleDict({"a": Net(), "b": Net(seed=1)})

    def job(model, order, **more):
        groups = [{"params": model[name].parameters()} for name in order]
        how = {"forward": lambda model, batch: model.a(batch) + 2 * model.b(batch), "resume": "never"}
        return fit(model, data, tmp_path / order, adagrad(groups), **how, **more)

    data = day(tmp_path / "a")
    first = job(towers(), "ab")
    with pytest.raises(jl.JaglineError, match=r"b\.table\.weight was in the optimiser's group 1"):
        job(towers(), "ba", init=jl.Continue(first))


def test_the_earlier_run_is_not_changed_and_not_needed_after_the_start(tmp_path):
    def files():
        return {path: path.read_bytes() for path in (tmp_path / "first").rglob("*") if path.is_file()}

    fit(Net(), data := day(tmp_path / "a"), tmp_path / "first", toys.adam)
    before, init = files(), jl.Continue(tmp_path / "first")
    fit(Net(25), data, tmp_path / "whole", toys.adam, init=init)
    with pytest.raises(toys.Crash):
        fit(Net(25), data, tmp_path / "cut", toys.adam, init=init, callbacks=[toys.crash_after(2)])
    with pytest.raises(jl.JaglineError, match="a folder of its own"):
        fit(Net(), data, tmp_path / "a" / ".." / "first", toys.adam, init=init, resume="never")
    assert files() == before
    shutil.rmtree(tmp_path / "first")
    fit(Net(25, seed=1), data, tmp_path / "cut", toys.adam, init=init)
    toys.assert_same_bits(tmp_path / "cut", tmp_path / "whole")


@pytest.mark.parametrize(
    ("rows", "optimizer", "new_rows", "message"),
    [
        (19, adagrad, {}, r"table.weight is \(20, 4\) there and \(19, 4\) here"),
        (20, toys.adam, {}, "was Adagrad .* is Adam"),
        (22, adagrad, {"tabel": ([21], [0])}, "did you mean 'table'"),
        (22, adagrad, {"table": ([21], [20])}, "a source from -1 to 19"),
        (22, adagrad, {"table": ([21, 21], [0, 1])}, "distinct rows"),
    ],
)
def test_what_cannot_be_continued_is_refused_before_a_run_is_made(tmp_path, rows, optimizer, new_rows, message):
    first = fit(Net(), data := day(tmp_path / "a"), tmp_path / "first")
    with pytest.raises(jl.JaglineError, match=message):
        fit(Net(rows), data, tmp_path / "next", optimizer, init=jl.Continue(first, new_rows=new_rows))
    assert not (tmp_path / "next" / "config.json").exists()


def test_parameters_in_another_order_do_not_swap_their_state(tmp_path):
    def backwards(parameters):
        return adagrad(list(parameters)[::-1])

    data = day(tmp_path / "day")
    fit(Net(), data, tmp_path / "first", steps=2)
    for out, how in (("first", {}), ("second", {"init": jl.Continue(tmp_path / "first")})):
        with pytest.raises(jl.JaglineError, match="parameter 0: was table.weight, now head.bias"):
            fit(Net(), data, tmp_path / out, backwards, steps=4, **how)
