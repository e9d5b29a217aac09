"""CUDA graphs against the same steps run one kernel at a time."""

import math
import random
from functools import partial

import pytest
import torch
import toys
from device_job_checks import LOSSES, OPTIMIZERS, OTHER_OPTIMIZERS, Mixed, poisoned_at
from own_model_checks import WITHOUT, ReplayChecks, assert_same_training, fixed_store
from padding_checks import PaddingChecks
from toys import BCE, Net, assert_close

import jagline as jl


class TestReplays(ReplayChecks):
    pass


class TestPadding(PaddingChecks):
    pass


@pytest.fixture(scope="module")
def fixed(tmp_path_factory):
    return fixed_store(tmp_path_factory.mktemp("data") / "fixed")


@pytest.fixture
def both(tmp_path, fixed):
    """The transform keeps torch.compile out of an exact job, so that graphs alone differ, and the bits must not."""

    def fit(build, loss=BCE, *, train=fixed, **options):
        usual = {"optimizer": OPTIMIZERS["adam"], "batch_size": 32, "steps": 18, "clip": 0.3, "device": "cuda"}
        usual |= {"exact": True, "slices": 1, "transform": partial(poisoned_at, 9), "valid": train}
        usual |= {"schedule": jl.Schedule("cosine"), "batching": jl.Batching(columns=["ids", "x", "label", "number"])}
        graph = jl.fit(build(), loss, train, out=tmp_path / "graph", compile=True, **usual | options)
        eager = jl.fit(build(), loss, train, out=tmp_path / "eager", **usual | options | {"workers": 1})
        assert_same_training(graph, eager)
        return (graph.path / "logs" / "worker-0.log").read_text()

    return fit


def noisy():
    model = Mixed()
    model.layers[2] = torch.nn.Dropout(0.3)
    return model


@pytest.mark.parametrize(
    ("optimizer", "loss", "more"),
    [
        ("sgd", "plain", {}),
        ("momentum", "counted", {"slices": 3}),
        ("adagrad", "classes", {}),
        ("rowwise", "plain", {}),
        ("adam", "named", {"slices": 2}),
        ("adamw", "plain", {"precision": "float16"}),
        ("adamax", "counted", {"callbacks": [lambda event: None]}),
        ("rmsprop", "plain", {"slices": 2}),
        ("adam", "counted", {"slices": 4, "workers": 2}),
    ],
)
def test_replays_have_the_bits_of_eager_steps(both, optimizer, loss, more):
    log = both(noisy, LOSSES[loss], optimizer=(OPTIMIZERS | OTHER_OPTIMIZERS)[optimizer], **more)
    assert "replayed as CUDA graphs" in log
    assert WITHOUT not in log


class Awkward(Net):
    def __init__(self, habit):
        super().__init__(noisy=True)
        self.habit, self.calls = habit, 0

    def forward(self, batch):
        output = super().forward(batch)
        if self.habit == "counts":
            self.calls += 1
        if self.habit == "synchronizes":
            torch.cuda.current_stream().query()
        factors = {
            "reads": lambda: math.tanh(output[0].item()),
            "draws": random.random,
            "counts": lambda: 1 / self.calls,
        }
        return output * factors.get(self.habit, lambda: 1)()


@pytest.mark.parametrize(
    ("habit", "reason"),
    [
        ("reads", "the step waits for the GPU at test_gpu_graphs.py"),
        ("draws", "the model or the loss draws random numbers on the CPU"),
        ("counts", "model.calls changes in a step"),
        ("synchronizes", "the capture failed"),
    ],
)
def test_what_a_graph_cannot_repeat_is_named_once_and_trains_without(both, habit, reason):
    log = both(partial(Awkward, habit))
    assert (log.count(WITHOUT), log.count(WITHOUT + reason)) == (1, 1), log


def test_text_split_tables_and_a_token_budget_are_named(both, tmp_path):
    assert WITHOUT + "the batch holds batch['user']" in both(Net, batching=jl.Batching(), resume="never")
    assert WITHOUT + "lookups in split tables" in both(partial(Net, split=True), resume="never")
    ragged = toys.store(tmp_path / "ragged", 6000)
    assert WITHOUT + "the shapes of the batches" in both(
        Net, train=ragged, batch_size=None, token_budget=800, steps=23, resume="never"
    )


def test_a_callback_that_changes_the_model_ends_the_replays(both):
    def less_dropout(event):
        if event.step == 6:
            event.model.layers[2].p = 0.1

    assert WITHOUT + "model.layers.2.p changes between steps" in both(noisy, callbacks=[less_dropout])


@pytest.mark.parametrize("layout", [{}, {"workers": 2, "slices": 2}])
def test_compiled_and_replayed_steps_equal_eager_ones(tmp_path, fixed, layout):
    options = {"optimizer": OPTIMIZERS["adagrad"], "batch_size": 32, "steps": 18, "device": "cuda"} | layout
    options |= {"batching": jl.Batching(columns=["ids", "x", "label"])}
    compiled = jl.fit(Mixed(), BCE, fixed, out=tmp_path / "compiled", compile=True, **options)
    assert_close(compiled.path, jl.fit(Mixed(), BCE, fixed, out=tmp_path / "eager", **options).path, 1e-4)
    assert "replayed as CUDA graphs" in (compiled.path / "logs" / "worker-0.log").read_text()
