"""The step against a plain PyTorch loop."""

import copy
import math
import random

import numpy as np
import pytest
import torch
import toys
from torch import nn, optim
from torch.nn import functional
from toys import BCE, Net, adam, assert_close, assert_same_bits, mean_bce, plain_loop, sgd

import jagline as jl

OPTIMIZERS = {
    "sgd": sgd,
    "adagrad": lambda parameters: optim.Adagrad(parameters, lr=0.1),
    "fused adagrad": lambda parameters: optim.Adagrad(parameters, lr=0.1, fused=True),
    "sgd with momentum and decay": lambda parameters: optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01),
    "adagrad with decay": lambda parameters: optim.Adagrad(parameters, lr=0.1, weight_decay=0.01),
    "rmsprop": lambda parameters: optim.RMSprop(parameters, lr=0.003),
    "amsgrad": lambda parameters: optim.Adam(parameters, lr=0.01, amsgrad=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(("slices", "exact"), [(1, False), (3, False), (4, True)])
def test_slices_clipping_and_tables_equal_a_plain_dense_loop(tmp_path, train, name, slices, exact):
    model, reference = Net(), Net()
    options = {"batch_size": 24, "steps": 12, "clip": 0.2, "seed": 5, "schedule": jl.Schedule("cosine", warmup=2)}
    run = jl.fit(model, BCE, train, out=tmp_path, optimizer=OPTIMIZERS[name], slices=slices, exact=exact, **options)
    plain_loop(reference, mean_bce, train, OPTIMIZERS[name](reference.parameters()), **options)
    assert run.history[-1]["gradient_norm"] > 0.2  # so the clipping acts, on batches that repeat ids
    assert_close(model, reference, 1e-5)
    assert_same_bits(model, run.path)


class Tagger(nn.Module):
    """Scores each entry against the table itself, which therefore also has a dense gradient."""

    def __init__(self, table):
        super().__init__()
        self.table, self.mix, self.unused = table, nn.Linear(4, 4), nn.Linear(2, 2)
        self.frozen = nn.Parameter(torch.ones(4), requires_grad=False)

    def forward(self, batch):
        vectors = self.table(batch["ids"].values).mul_(2)
        return batch["ids"].with_values(self.mix(vectors * self.frozen) @ self.table.weight.T)


def token_losses(output, batch):
    return functional.cross_entropy(output.values, (batch["ids"].values + 1) % toys.IDS, reduction="none")


LOSSES = {
    "unreduced": (token_losses, lambda *pair: token_losses(*pair).mean()),
    "sum and count": (
        lambda *pair: jl.Loss(token_losses(*pair).sum(), pair[1]["ids"].lengths.sum()),
        lambda *pair: token_losses(*pair).mean(),
    ),
    "named terms": (
        lambda *pair: {"tokens": token_losses(*pair), "rows": jl.nn.pool(pair[0])[:, 0].square()},
        lambda *pair: token_losses(*pair).mean() + jl.nn.pool(pair[0])[:, 0].square().mean(),
    ),
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("slices", [1, 5])
def test_each_term_is_divided_by_its_count_over_the_whole_batch(tmp_path, train, name, slices):
    model = Tagger(jl.Embedding(toys.IDS, 4)).double()
    reference, options = copy.deepcopy(model), {"token_budget": 70, "steps": 8, "clip": 3.0}
    run = jl.fit(model, LOSSES[name][0], train, out=tmp_path, optimizer=sgd, slices=slices, **options)
    assert_close(model, plain_loop(reference, LOSSES[name][1], train, sgd(reference.parameters()), **options), 1e-10)
    if name == "named terms":
        line = run.history[-1]
        assert line["loss"] == pytest.approx(line["tokens"] + line["loss_rows"])


class Pooled(nn.Module):
    def __init__(self, table):
        super().__init__()
        self.table = table

    def forward(self, batch):
        ids = batch["ids"]
        if isinstance(self.table, jl.Embedding):
            return self.table.sum(ids, ids.values / 10).sum(1)
        return jl.nn.pool(ids.with_values(self.table(ids.values) * ids.values[:, None] / 10)).sum(1)


@pytest.mark.parametrize("make", [jl.Embedding, lambda *size: nn.Embedding(*size, sparse=True)])
def test_pooled_lookups_and_torchs_sparse_tables_equal_a_dense_table(tmp_path, train, make):
    model, reference = Pooled(make(toys.IDS, 3)), Pooled(nn.Embedding(toys.IDS, 3))
    reference.load_state_dict(model.state_dict())
    options = {"batch_size": 16, "steps": 9, "clip": 0.5}
    jl.fit(model, BCE, train, out=tmp_path, optimizer=sgd, slices=2, **options)
    assert_close(model, plain_loop(reference, mean_bce, train, sgd(reference.parameters()), **options), 1e-5)


def test_one_adamw_decays_dense_parameters_and_touched_rows_but_no_other_row(tmp_path):
    data = [{"ids": [3, 3, 5], "x": np.zeros(3, np.float32), "label": 1.0}] * 4
    model, before = Net(), Net()
    optimizer = optim.AdamW(model.parameters(), lr=0.1, weight_decay=0.5)
    jl.fit(model, lambda output, batch: output * 0, data, out=tmp_path, optimizer=optimizer, batch_size=4, steps=2)
    shrunk = torch.where(torch.isin(torch.arange(toys.IDS), torch.tensor([3, 5])), 0.95**2, 1.0)
    torch.testing.assert_close(model.table.weight, before.table.weight * shrunk[:, None])
    torch.testing.assert_close(model.layers[0].weight, before.layers[0].weight * 0.95**2)


def test_sparse_adam_gets_sparse_gradients(tmp_path, train):
    model, reference = Pooled(jl.Embedding(toys.IDS, 3)), Pooled(nn.Embedding(toys.IDS, 3, sparse=True))
    reference.load_state_dict(model.state_dict())
    options = {"batch_size": 16, "steps": 5}
    jl.fit(model, BCE, train, out=tmp_path, optimizer=optim.SparseAdam, slices=2, **options)
    assert_close(
        model, plain_loop(reference, mean_bce, train, optim.SparseAdam(reference.parameters()), **options), 1e-6
    )


def test_lbfgs_gets_a_closure(tmp_path, train):
    model, reference = Net().double(), Net().double()
    jl.fit(model, BCE, train, out=tmp_path, optimizer=lambda ps: optim.LBFGS(ps, max_iter=4), batch_size=103, slices=3)
    optimizer, batch = optim.LBFGS(reference.parameters(), max_iter=4), jl.take(train, range(103))

    def closure():
        optimizer.zero_grad()
        loss = mean_bce(reference(batch), batch)
        loss.backward()
        return loss

    optimizer.step(closure)
    assert_close(model, reference, 1e-9)


class Linear(nn.Linear):
    def forward(self, batch):
        return super().forward(batch["x"].double())


@pytest.mark.parametrize(
    ("loss", "outputs", "cast"),
    [
        (
            nn.CrossEntropyLoss(torch.tensor([1.0, 9, 0.2, 3]).double(), ignore_index=2, label_smoothing=0.1),
            4,
            torch.int64,
        ),
        (nn.NLLLoss(ignore_index=0), 4, torch.int64),
        (nn.MSELoss(), 1, torch.float64),
    ],
)
def test_a_torch_loss_module_has_its_true_denominator(tmp_path, loss, outputs, cast):
    data = [{"x": row["x"], "y": len(row["ids"]) % 4} for row in toys.rows(50)]
    model = Linear(3, outputs).double()
    reference, options = copy.deepcopy(model), {"batch_size": 20, "steps": 6}
    jl.fit(model, loss, data, out=tmp_path, optimizer=sgd, target="y", slices=4, **options)

    def plain(output, batch):
        return loss(output.squeeze(1), batch["y"].to(cast))

    assert_close(model, plain_loop(reference, plain, data, sgd(reference.parameters()), **options), 1e-10)


@pytest.mark.filterwarnings("error")
def test_a_mean_is_the_whole_batchs_and_gets_no_warning(tmp_path, train):
    model, reference, options = Net(), Net(), {"batch_size": 23, "steps": 6}
    jl.fit(model, mean_bce, train, out=tmp_path, optimizer=sgd, slices=3, **options)
    assert_close(model, plain_loop(reference, mean_bce, train, sgd(reference.parameters()), **options), 1e-5)


def test_running_statistics_are_the_row_weighted_mean_of_the_slices(tmp_path, train):
    model, reference = Net(noisy=True), Net(noisy=True)
    jl.fit(model, BCE, train, out=tmp_path, optimizer=sgd, batch_size=11, steps=1, slices=2, shuffle=False)
    expected = 0
    for rows in (range(6), range(6, 11)):
        alone = copy.deepcopy(reference)
        alone(jl.take(train, rows))
        expected += alone.layers[1].running_var * len(rows) / 11
    torch.testing.assert_close(model.layers[1].running_var, expected)
    assert model.layers[1].num_batches_tracked == 1


def test_a_short_batch_uses_fewer_slices_so_that_none_has_one_row(tmp_path, train):
    sizes = []

    def transform(batch, ctx):
        sizes.append((ctx.step, ctx.epoch, len(batch["label"])))
        return batch

    jl.fit(
        Net(noisy=True), BCE, train, out=tmp_path, optimizer=sgd, batch_size=98, steps=3, slices=4, transform=transform
    )
    assert [size for step, _, size in sizes if step == 1] == [3, 2]
    assert sizes[-1] == (2, 1, 24)


@pytest.mark.parametrize("fault", ["rejected", "no terms", "loss", "gradient"])
def test_an_empty_or_non_finite_step_changes_nothing(tmp_path, train, capsys, fault):
    def transform(batch, ctx):
        return None if ctx.step == 2 and fault == "rejected" else batch | {"bad": ctx.step == 2}

    def loss(output, batch):
        if not batch["bad"]:
            return output.square()
        return {"no terms": output[:0], "loss": output * math.nan, "gradient": (output * 0).sqrt()}[fault]

    options = {
        "optimizer": lambda ps: optim.AdamW(ps, weight_decay=0.1),
        "batch_size": 8,
        "slices": 2,
        "transform": transform,
    }
    runs = [jl.fit(Net(noisy=True), loss, train, out=tmp_path / str(steps), steps=steps, **options) for steps in (2, 3)]
    assert_same_bits(runs[0].path, runs[1].path)
    assert runs[1].history[-1]["skipped"] == 1
    rows = ", ".join(map(str, runs[1].loader().batch_at(2)["number"].tolist()))
    assert (f"step 2 has a non-finite {fault}, on rows {rows}," in capsys.readouterr().err) == (
        fault in ("loss", "gradient")
    )


def test_a_run_that_stays_non_finite_fails(tmp_path, train):
    with pytest.raises(jl.JaglineError, match="step 19 has a non-finite loss.* 20 in a row"):
        jl.fit(Net(), lambda output, batch: output / 0, train, out=tmp_path, optimizer=sgd, batch_size=4)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_autocast_runs_in_that_type_and_stays_near_float32(tmp_path, train, precision):
    model, reference, seen = Net(), Net(), set()
    model.layers.register_forward_hook(lambda module, inputs, output: seen.add(output.dtype))
    options = {"batch_size": 32, "steps": 8, "clip": 1.0}
    jl.fit(model, BCE, train, out=tmp_path, optimizer=sgd, precision=precision, slices=2, valid=train, **options)
    assert seen == {getattr(torch, precision)}
    assert_close(model, plain_loop(reference, mean_bce, train, sgd(reference.parameters()), **options), 0.02)


def test_the_float16_loss_scale_backs_off_until_steps_succeed(tmp_path, train, capsys):
    def loss(output, batch):
        return output.float().square() * 1000

    options = {"batch_size": 32, "steps": 20, "clip": 1.0, "logging": jl.Logging(every=1)}
    run = jl.fit(Net(), loss, train, out=tmp_path, optimizer=sgd, precision="float16", **options)
    skipped = [line["skipped"] for line in run.history]
    assert skipped[0] == 1
    assert skipped[-1] == 0
    assert "warning" not in capsys.readouterr().err


def test_fit_leaves_the_callers_state_as_it_was(tmp_path, train):
    model = Net(noisy=True)
    optimizer = sgd(model.layers.parameters())
    torch.set_num_threads(2)
    states = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    jl.fit(
        model, BCE, train, out=tmp_path, optimizer=optimizer, batch_size=50, exact=True, schedule=jl.Schedule("linear")
    )
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    assert (threads, optimizer.param_groups[0]["lr"]) == (2, 0.3)
    assert torch.equal(torch.get_rng_state(), states[0])
    assert (np.random.get_state()[1] == states[1]).all()
    assert random.getstate() == states[2]
    assert torch.equal(model.table.weight, Net().table.weight)  # the optimiser did not have it
    model(jl.take(train, range(9))).sum().backward()
    assert model.table.weight.grad.layout == torch.strided


def test_a_dataset_trains_as_its_store_does(tmp_path, train):
    pairs = [({name: row[name] for name in ("ids", "x")}, row["label"]) for row in toys.rows(103)]
    for name, data in (("store", train), ("dataset", pairs)):
        jl.fit(Net(noisy=True), BCE, data, out=tmp_path / name, optimizer=toys.adam, batch_size=16, epochs=2, slices=2)
    assert_same_bits(tmp_path / "store", tmp_path / "dataset")


def test_a_transform_draws_by_step_and_slice_and_the_same_in_every_validation(tmp_path, train, valid):
    draws = {True: [], False: []}

    def transform(batch, ctx):
        draws[ctx.training].append((torch.rand((), generator=ctx.rng).item(), ctx.rng.integers(2**40)))
        return batch

    jl.fit(
        Net(),
        BCE,
        train,
        out=tmp_path,
        optimizer=sgd,
        batch_size=52,
        epochs=2,
        slices=2,
        valid=valid,
        transform=transform,
    )
    assert len(set(draws[True])) == len(draws[True]) == 8
    assert draws[False][:2] == draws[False][2:] and draws[False][0] != draws[False][1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": None}, "either batch_size"),
        ({"epochs": 1, "steps": 1}, "not both"),
        ({"steps": 0}, "steps must be"),
        ({"clip": -1}, "clip must be"),
        ({"resume": True}, "resume must be"),
        ({"workers": 3, "slices": 2}, "3 workers cannot share 2 slices"),
        ({"metrics": ["acc"]}, "unknown metric 'acc'"),
        ({"optimizer": "adam"}, "optimizer must be"),
        ({"optimizer": sgd(nn.Linear(1, 1).parameters())}, "not the model's"),
        ({"target": "labels"}, "did you mean 'label'"),
        ({"device": "cuda:99"}, "no device cuda:99"),
        ({"validation": jl.Validation(patience=2)}, "need validation data"),
        ({"valid": []}, "validation data has no rows"),
    ],
)
def test_bad_options_are_named(tmp_path, train, options, message):
    with pytest.raises(jl.JaglineError, match=message):
        jl.fit(Net(), BCE, train, out=tmp_path, **{"optimizer": sgd, "batch_size": 8} | options)


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        (jl.Schedule(warmup=2), [0.5, 1, 1, 1, 1, 1]),
        (jl.Schedule("linear", warmup=2, floor=0.2), [0.5, 1, 1, 0.8, 0.6, 0.4]),
        (jl.Schedule("cosine"), [(1 + math.cos(math.pi * step / 6)) / 2 for step in range(6)]),
        (jl.Schedule("noam", warmup=3), [min(step**-0.5, step * 3**-1.5) * 3**0.5 for step in range(1, 7)]),
        (jl.Schedule("piecewise", changes=[(4, 0.1), (2, 0.5)]), [1, 1, 0.5, 0.5, 0.1, 0.1]),
    ],
)
def test_schedules_set_the_rate(tmp_path, train, schedule, factors):
    run = jl.fit(
        Net(),
        BCE,
        train,
        out=tmp_path,
        optimizer=sgd,
        batch_size=8,
        steps=6,
        schedule=schedule,
        logging=jl.Logging(every=1),
    )
    assert [line["lr"] / 0.3 for line in run.history] == pytest.approx(factors)


def test_what_would_fail_later_is_refused_at_the_start(tmp_path, train):
    def fit(model, **options):
        jl.fit(model, BCE, train, out=tmp_path, optimizer=sgd, batch_size=20, **options)

    graph, renormed = Net(), Net()
    graph.register_buffer("edges", torch.eye(3).to_sparse())
    renormed.other = nn.Embedding(3, 3, max_norm=1.0)
    with pytest.raises(jl.JaglineError, match="'edges' could not be saved"):
        fit(graph)
    with pytest.raises(jl.JaglineError, match="other has a max_norm"):
        fit(renormed, workers=2)
    with pytest.raises(jl.JaglineError, match="xpu is not available"):
        fit(Net(), device="xpu")


def test_gradients_left_from_before_fit_are_not_applied(tmp_path, train):
    used, fresh = Net(), Net()
    used(jl.take(train, range(20))).sum().backward()
    for name, model in (("used", used), ("fresh", fresh)):
        jl.fit(model, BCE, train, out=tmp_path / name, optimizer=adam, batch_size=20, steps=2)
    torch.testing.assert_close(used.state_dict(), fresh.state_dict(), rtol=0, atol=0)


HOW = {"optimizer": sgd, "batch_size": 20}


def test_a_trained_part_in_evaluation_mode_gets_one_warning(tmp_path, train, capsys):
    model = Net(noisy=True)
    model.layers.eval()
    model.table.eval().requires_grad_(False)
    jl.fit(model, BCE, train, out=tmp_path, **HOW)
    assert capsys.readouterr().err.count("warning: layers will be trained in evaluation mode") == 1


def test_an_error_in_setting_up_leaves_no_parameter_frozen(tmp_path, train):
    model = Net()
    model.table.row_decay = torch.ones(3)
    with pytest.raises(jl.JaglineError, match="row_decay"):
        jl.fit(model, BCE, train, out=tmp_path, batch_size=20, optimizer=sgd(model.table.parameters()))
    assert all(parameter.requires_grad for parameter in model.parameters())
