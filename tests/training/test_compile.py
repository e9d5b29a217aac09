"""`compile=True`, and models that their users compiled."""

import numpy as np
import pytest
import torch
import toys
from torch import nn
from toys import BCE, assert_close, assert_same_bits, sgd

import jagline as jl

OPTIONS = {"optimizer": sgd, "batch_size": 16, "steps": 5, "clip": 0.3, "device": "cpu"}


class Traced(nn.Module):
    """Its output differs when it is compiled, so a test can tell. Two of its lookups are equal."""

    def __init__(self, *, as_if_compiled=False, split=False):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head, self.as_if = jl.Embedding(toys.IDS, 4, split=split), nn.Linear(4, 1), as_if_compiled

    def forward(self, batch):
        ids = batch["ids"]
        twice = (self.table(ids.values) + self.table(ids.values)).view(len(ids), -1, 4).sum(1)
        output = self.head(twice * self.table.sum(ids, ids.values / 40)).squeeze(1)
        return output + 1 if self.as_if or torch.compiler.is_compiling() else output


@pytest.fixture(scope="module")
def fixed(tmp_path_factory):
    ids = np.random.default_rng(0).integers(toys.IDS, size=(64, 3)).tolist()
    return jl.write(tmp_path_factory.mktemp("data") / "fixed", ({"ids": row, "label": row[0] % 2} for row in ids))


def test_a_compiled_job_equals_an_eager_one_and_is_exact_on_two_workers(tmp_path, fixed):
    options = OPTIONS | {"exact": True, "slices": 2}
    eager = jl.fit(Traced(as_if_compiled=True), BCE, fixed, out=tmp_path / "eager", **options)
    one = jl.fit(Traced(), BCE, fixed, out=tmp_path / "one", compile=True, **options)
    two = jl.fit(Traced(split=True), BCE, fixed, out=tmp_path / "two", compile=True, workers=2, **options)
    assert_close(one.path, eager.path, 1e-6)
    assert_same_bits(one.path, two.path)


def test_ragged_batches_are_compiled_unless_the_job_is_exact(tmp_path, train, capsys, each_backend):
    eager = jl.fit(toys.Net(), BCE, train, out=tmp_path / "eager", **OPTIONS)
    assert_close(jl.fit(toys.Net(), BCE, train, out=tmp_path / "on", compile=True, **OPTIONS).path, eager.path, 1e-6)
    assert "not compiled" not in capsys.readouterr().err
    jl.fit(toys.Net(), BCE, train, out=tmp_path / "exact", compile=True, exact=True, **OPTIONS)
    assert capsys.readouterr().err.count("the model is not compiled, since the job is exact") == 1


def test_logged_values_and_a_whole_batch_loss_survive_compiling(tmp_path, fixed, each_backend):
    def forward(model, batch):
        jl.log("label", batch["label"])
        return model(batch)

    loss, options = (
        jl.WholeBatch(lambda output, batch: (output.view(-1) - batch["label"]).square().mean()),
        OPTIONS | {"forward": forward, "slices": 2},
    )
    eager = jl.fit(Traced(as_if_compiled=True), loss, fixed, out=tmp_path / "eager", **options)
    compiled = jl.fit(Traced(), loss, fixed, out=tmp_path / "compiled", compile=True, **options)
    assert_close(compiled.path, eager.path, 1e-6)
    assert compiled.history[-1]["label"] == eager.history[-1]["label"]


def refusing_backend(graph, inputs):
    raise ValueError("the user's own back end was called")


@pytest.mark.parametrize("how", ["method", pytest.param("wrapper", marks=pytest.mark.long), "part"])
def test_a_users_own_compile_reaches_the_workers_and_leaves_names_clean(tmp_path, fixed, how):
    def compiled():
        model = Traced(as_if_compiled=how == "part")
        if how == "method":
            model.compile(backend="aot_eager", fullgraph=True)
        elif how == "part":
            model.head = torch.compile(model.head, backend="aot_eager")
        return torch.compile(model, backend="aot_eager") if how == "wrapper" else model

    eager = jl.fit(Traced(as_if_compiled=True), BCE, fixed, out=tmp_path / "eager", **OPTIONS)
    jl.fit(compiled(), BCE, fixed, out=tmp_path / "run", **OPTIONS | {"steps": 2})
    run = jl.fit(model := compiled(), BCE, fixed, out=tmp_path / "run", workers=2, **OPTIONS)
    assert_close(run.path, eager.path, 1e-6)
    torch.testing.assert_close(
        list(model.state_dict().values()), [toys.weights(run.path)[name] for name in Traced().state_dict()]
    )


def test_the_options_of_a_users_compile_reach_the_workers(tmp_path, fixed):
    model = Traced()
    model.compile(backend=refusing_backend)
    with pytest.raises(jl.WorkerError, match="the user's own back end was called"):
        jl.fit(model, BCE, fixed, out=tmp_path, workers=2, **OPTIONS)
