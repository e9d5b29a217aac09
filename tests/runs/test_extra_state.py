"""What `get_extra_state` returns is saved, resumed and handed back."""

import numpy as np
import pytest
import torch
import toys
from adapters import Adapted, Counting, fit, members
from launched import run_together
from safetensors.torch import load_file
from torch import nn

import jagline as jl
from jagline.runs import _checkpoints


def assert_same(first, second):
    assert (first.calls, first.note) == (second.calls, second.note)
    assert torch.equal(first.seen, second.seen) and torch.equal(first.head.weight, second.head.weight)


@pytest.mark.parametrize("frozen", [True, False], ids=["with a frozen file", "without"])
def test_it_is_resumed_and_loaded_from_each_save(tmp_path, train, frozen, monkeypatch):
    def build():
        return Counting() if frozen else Counting().requires_grad_()

    monkeypatch.setattr(_checkpoints, "LEAST_BYTES", 0)
    fit(unbroken := build(), train, tmp_path / "unbroken")
    with pytest.raises(toys.Crash):
        fit(build(), train, tmp_path / "run", callbacks=[toys.crash_after(5)])
    run = fit(resumed := build(), train, tmp_path / "run")
    assert_same(resumed, unbroken)
    assert resumed.calls == len(resumed.seen) == 6
    run.load_weights(earlier := Counting(), checkpoint=4)
    assert earlier.calls == 4 and torch.equal(earlier.seen, unbroken.seen[:4])
    assert torch.equal(load_file(run.path / "model.safetensors")["_extra_state/0"], unbroken.seen)


def test_the_best_models_state_is_handed_back_from_workers(tmp_path, train):
    scores = {"valid": train, "metrics": ["logloss"], "validation": jl.Validation(every_steps=2, direction="max")}
    fit(model := Counting(), train, tmp_path, workers=2, hooks=[jl.WeightAverage(0.5)], **scores)
    assert model.calls == len(model.seen) == jl.Run(tmp_path)._summary["kept_step"] == 2


def test_a_new_run_starts_from_it(tmp_path, train, capsys):
    earlier = fit(Counting(), train, tmp_path / "earlier", steps=2)
    for name, init in {"init": earlier.path, "continued": jl.Continue(earlier)}.items():
        fit(model := Counting(), train, tmp_path / name, init=init, steps=1)
        assert model.calls == len(model.seen) == 3
    fit(Counting(), train, tmp_path / "partly", init=fit(Adapted(), train, tmp_path / "plain", steps=1).path, steps=1)
    assert "which lack _extra_state" in capsys.readouterr().err


class Holding(nn.Module):
    def __init__(self, state):
        super().__init__()
        self.state = state

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


@pytest.mark.parametrize("state", [None, 3, [np.arange(3)], torch.arange(3)], ids=repr)
def test_it_may_be_of_another_kind_or_size_than_at_the_start(tmp_path, train, state):
    model, fresh = toys.Net(), toys.Net()
    model.part, fresh.part = Holding(state), Holding(torch.zeros(1))
    fit(model, train, tmp_path, steps=1).load_weights(fresh)
    assert repr(fresh.part.state) == repr(state)


@pytest.mark.parametrize(
    "state", [{"a": {1, 2}}, [torch.eye(2).to_sparse()], np.array(["a"])], ids=["set", "sparse", "text"]
)
def test_what_cannot_be_saved_is_refused_before_training(tmp_path, train, state):
    model = toys.Net()
    model.part = Holding(state)
    with pytest.raises(jl.JaglineError, match=r"'part\._extra_state(/0)?' could not be saved"):
        fit(model, train, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_state_that_could_not_be_loaded_again_is_refused(tmp_path, train):
    class Telling(toys.Net):
        def get_extra_state(self):
            return {}

    with pytest.raises(jl.JaglineError, match="Telling has get_extra_state, so it needs set_extra_state too"):
        fit(Telling(), train, tmp_path)


def test_launched_processes_all_start_from_it(tmp_path, train):
    earlier = fit(Counting(), train, tmp_path / "earlier", steps=2)
    run_together(*members(train.path, tmp_path / "launched", "Counting", init=str(earlier.path)))
    fit(wanted := Counting(), train, tmp_path / "alone", init=earlier.path)
    jl.Run(tmp_path / "launched").load_weights(found := Counting())
    torch.testing.assert_close(found.seen, wanted.seen, rtol=0, atol=1e-5)
