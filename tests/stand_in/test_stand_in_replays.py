"""CUDA graphs as the stand-in device imitates them, and mistakes that the comparison with ordinary steps must catch."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from click_logs import criteo_like
from device_job_checks import LOSSES, OPTIMIZERS, OTHER_OPTIMIZERS, poisoned_at
from own_model_checks import (
    CHANGES,
    REPLAYED,
    WITHOUT,
    ReplayChecks,
    assert_same_training,
    changed_after_step_four,
    fixed_store,
    log_of,
    replayed_and_ordinary,
)
from stand_in_device import NAME, Graph
from toys import BCE, Net

import jagline as jl
from jagline.training.step import _graphs


class TestReplays(ReplayChecks):
    pass


@pytest.fixture
def both(tmp_path):
    return partial(replayed_and_ordinary, train=fixed_store(tmp_path / "train"), folder=tmp_path, device=NAME)


ONE_CYCLE = jl.Scheduler(partial(torch.optim.lr_scheduler.OneCycleLR, max_lr=0.03, total_steps=10))


@pytest.mark.parametrize(
    ("optimizer", "loss", "more"),
    [
        ("momentum", "counted", {"slices": 3}),
        ("adam", "named", {"slices": 2, "schedule": ONE_CYCLE}),
        ("adamw", "plain", {"precision": "float16", "transform": partial(poisoned_at, 4)}),
        ("rowwise", "plain", {}),
        ("rmsprop", "plain", {"slices": 2}),
    ],
)
def test_replays_with_dropout_have_the_bits_of_ordinary_steps(both, counts, optimizer, loss, more):
    options = {"optimizer": (OPTIMIZERS | OTHER_OPTIMIZERS)[optimizer]} | more
    runs = both(lambda: (Net(noisy=True), LOSSES[loss], options))
    assert_same_training(*runs)
    assert WITHOUT not in log_of(runs[0])
    assert counts.replays >= 6 * more.get("slices", 1)  # all but the first two steps and the short one


def test_replayed_ctr_has_the_bits_of_ordinary_steps(tmp_path, command, counts):
    job = ["train", "ctr", "--train", criteo_like(tmp_path / "log.tsv", 300), "--batch-size", 64, "--steps", 8]
    job += ["--hidden", 8, "--dim", 4, "--dropout", 0.2, "--clip", 0.3, "--device", NAME]
    command(*job, "--out", tmp_path / "graphs", "--compile")
    command(*job, "--out", tmp_path / "ordinary")
    assert_same_training(jl.Run(tmp_path / "graphs"), jl.Run(tmp_path / "ordinary"))
    assert counts.replays == 5


def assert_replays_differ(runs):
    assert REPLAYED in log_of(runs[0])
    with pytest.raises(AssertionError, match="not equal"):
        assert_same_training(*runs)


@pytest.fixture
def unguarded(monkeypatch):
    monkeypatch.setattr(_graphs, "PythonState", lambda job: SimpleNamespace(change=lambda: None))


def test_a_python_number_that_is_frozen_into_the_graph_shows(both, unguarded):
    assert_replays_differ(both(changed_after_step_four(CHANGES["tuple"][0])))


def test_a_tensor_that_is_replaced_after_the_capture_shows(both, unguarded):
    def replacing(model):
        def replace():
            model.first_gain, model.gain = model.gain, model.gain * 0.5  # the first one's memory stays in use

        return replace

    assert_replays_differ(both(changed_after_step_four(replacing)))


def test_a_tensor_that_is_freed_after_the_capture_shows(both, unguarded):
    with pytest.raises(RuntimeError, match="memory that was freed"):
        both(changed_after_step_four(CHANGES["new buffer"][0]))


def test_a_capture_that_counts_as_training_shows(both, monkeypatch):
    monkeypatch.setattr(Graph, "before_launch", lambda graph, tensors, written: None)  # so no write is undone
    assert_replays_differ(both(lambda: (Net(), BCE, {})))


@pytest.mark.parametrize(
    ("is_rehearsed", "reason"),
    [(True, "the step waits for the GPU at test_stand_in_replays.py"), (False, "the capture failed")],
)
def test_a_value_that_is_read_back_prevents_the_graph(both, counts, monkeypatch, is_rehearsed, reason):
    if not is_rehearsed:
        monkeypatch.setattr(torch.get_device_module(NAME), "set_sync_debug_mode", lambda mode: None)
    runs = both(lambda: (Net(noisy=True), lambda output, batch: output.square() * abs(output[0].item()), {}))
    assert_same_training(*runs)
    assert (WITHOUT + reason in log_of(runs[0]), counts.replays) == (True, 0)
