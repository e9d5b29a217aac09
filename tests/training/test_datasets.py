"""Datasets and DataLoaders as people have them, and models that are called in their own way."""

import os
import signal

import numpy as np
import pytest
import torch
import toys
from torch import nn
from torch.utils import data
from toys import BCE, Net, assert_close, assert_same_bits, sgd

import jagline as jl

MSE = nn.MSELoss()


def pairs(count=50):
    x = torch.randn(count, 3, generator=torch.Generator().manual_seed(0))
    return data.TensorDataset(x, x.sum(1))


def linear():
    torch.manual_seed(0)
    return nn.Linear(3, 1)


class Noisy(data.Dataset):
    def __init__(self, record):
        self.record = record

    def __len__(self):
        return 50

    def __getitem__(self, row):
        (self.record / str(os.getpid())).touch()
        return torch.rand(3) + np.random.rand(), float(row)


@pytest.mark.parametrize(
    "loss", [MSE, lambda output, y: (output[:, 0] - y) ** 2, lambda o, batch: (o[:, 0] - batch.y) ** 2]
)
def test_a_data_loader_gives_its_order_and_sizes(tmp_path, loss):
    ours, plain, loader = linear(), linear(), data.DataLoader(pairs(), 8, drop_last=True)
    assert jl.fit(ours, loss, loader, out=tmp_path, optimizer=sgd, epochs=2).step == 12
    optimizer = sgd(plain.parameters())
    for x, y in [*loader, *loader]:
        optimizer.zero_grad()
        MSE(plain(x)[:, 0], y).backward()
        optimizer.step()
    assert_close(ours, plain, 1e-6)
    torch.testing.assert_close(jl.predict(ours, loader), plain(pairs().tensors[0]))


def test_a_stream_is_refused_with_the_way_to_store_it(tmp_path):
    with pytest.raises(jl.JaglineError, match=r"jl\.write"):
        jl.fit(linear(), MSE, iter(pairs()), out=tmp_path, optimizer=sgd, batch_size=4)


@pytest.mark.parametrize("workers", [1, 2])
def test_loaders_read_in_processes_and_change_no_bit(tmp_path, workers):
    for count in (0, 2):
        (record := tmp_path / f"readers-{count}").mkdir()
        loader = data.DataLoader(Noisy(record), 8, shuffle=True, num_workers=count)
        how = {"optimizer": torch.optim.Adam, "epochs": 2, "exact": True, "workers": workers if count else 1}
        jl.fit(linear(), MSE, loader, valid=loader, out=tmp_path / str(count), **how)
        assert (len(list(record.iterdir())) > 2 * workers) == bool(count)
    assert_same_bits(tmp_path / "0", tmp_path / "2")


FAILING_BESIDE_LOADERS = """
import torch, toys, jagline as jl
def transform(batch, context):
    raise toys.Crash
how = {"optimizer": toys.sgd, "batch_size": 4, "transform": transform, "batching": jl.Batching(loaders=1)}
jl.fit(toys.Net(), toys.BCE, list(toys.rows(40)), out="run", **how)
"""


def test_a_program_that_fails_beside_loaders_ends(tmp_path):
    program = toys.start_python(FAILING_BESIDE_LOADERS, tmp_path)
    try:
        assert program.wait(60) == 1 and "toys.Crash" in (tmp_path / "stderr").read_text()
    finally:
        program.kill()


def test_loaders_outlive_the_signals_that_stop_a_job(tmp_path):
    class Signalled(data.TensorDataset):
        def __getitem__(self, index):
            if data.get_worker_info() is not None:
                for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
                    os.kill(os.getpid(), number)
            return super().__getitem__(index)

    loader = data.DataLoader(Signalled(*pairs(8).tensors), 4, num_workers=1)
    assert jl.fit(linear(), MSE, loader, out=tmp_path, optimizer=sgd).finished


def test_rows_are_drawn_by_weight_as_a_function_of_the_step(tmp_path):
    store = jl.write(tmp_path / "rows", ({"x": [1.0], "kind": n % 3, "w": [0.0, 1, 3][n % 3]} for n in range(3000)))
    seen = []

    def loss(output, batch):
        seen.append(batch["kind"])
        return output**2

    how = {"out": tmp_path / "run", "optimizer": sgd, "batch_size": 500, "epochs": 2}
    how["forward"] = lambda model, batch: model(batch["x"].values[:, None])
    run = jl.fit(nn.Linear(1, 1), loss, store, batching=jl.Batching(weights="w"), **how)
    assert (torch.cat(seen).bincount() / 6000).tolist() == pytest.approx([0, 0.25, 0.75], abs=0.02)
    assert torch.equal(run.loader().batch_at(9)["kind"], seen[9])
    with pytest.raises(jl.JaglineError, match="weights: was"):
        jl.fit(nn.Linear(1, 1), loss, store, **how)


def test_a_concatenation_keeps_its_parts_collate():
    class Doubling(list):
        def collate(self, rows):
            return {"x": 2 * torch.tensor(rows)}

    assert jl.take(data.ConcatDataset([Doubling([1, 2]), Doubling([3])]), [0, 2])["x"].tolist() == [2, 6]


def test_forward_keeps_the_weights_names_and_serves_every_tool(tmp_path, train):
    model, call = linear(), {"forward": lambda model, batch: model(batch["x"])}
    how = {"optimizer": sgd, "batch_size": 20, **call}
    jl.fit(model, BCE, train, out=tmp_path, **how)
    assert_same_bits(tmp_path, model)
    expected = model(jl.take(train, range(len(train)))["x"])
    torch.testing.assert_close(jl.predict(model, train, **call), expected)
    assert jl.evaluate(model, train, metrics="auc", **call)["auc"] > 0.6
    assert jl.bench(model, BCE, train, steps=2, mode="inference", **how).rows_per_second > 0


@pytest.mark.parametrize(
    ("model", "loss", "hint"),
    [(linear(), BCE, "pass forward=lambda"), (Net(), lambda output, truth: output - truth, "takes its target")],
)
def test_a_model_or_loss_that_expects_tensors_gets_a_hint(tmp_path, train, model, loss, hint):
    with pytest.raises(TypeError, match=hint):
        jl.fit(model, loss, train, out=tmp_path, optimizer=sgd, batch_size=20)


@pytest.mark.filterwarnings("error")
def test_unreduced_losses_leave_out_padding_or_get_a_remedy_that_works():
    rows = [{"x": np.float32([[row, 1, 2]] * 3), "labels": np.int64([0, 1, -100])} for row in range(4)]
    model, how = nn.Linear(3, 2), {"forward": lambda model, batch: model(batch["x"]).transpose(1, 2)}

    def unreduced(output, batch):
        return nn.functional.cross_entropy(output, batch["labels"], reduction="none")

    def loss_of(loss):
        return jl.evaluate(model, rows, loss=loss, **how)["loss"]

    right = loss_of(lambda output, batch: nn.functional.cross_entropy(output, batch["labels"]))
    assert loss_of(unreduced) == pytest.approx(right)
    with pytest.raises(jl.JaglineError, match=r"jl.Loss\(losses.sum\(\), \(labels != -100\).sum\(\)\)"):
        loss_of(lambda output, batch: unreduced(output, batch).repeat(2, 1))
    assert loss_of(lambda o, b: jl.Loss(unreduced(o, b).sum(), (b["labels"] != -100).sum())) == pytest.approx(right)


def test_a_split_of_a_dataset_keeps_its_collate_even_if_that_returns_sparse_tensors(tmp_path):
    class Sparse(list):
        def collate(self, rows):
            return {"x": torch.tensor(rows).to_sparse(), "label": torch.ones(len(rows))}

    class Model(nn.Linear):
        def forward(self, batch):
            return (batch["x"] @ self.weight.T).squeeze()

    part, _ = torch.utils.data.random_split(Sparse([[0.0, 1.0]] * 9), [5, 4])
    assert jl.fit(Model(2, 1), BCE, part, out=tmp_path, optimizer=sgd, batch_size=4).step == 2


def test_predict_keeps_the_input_order_under_a_collate_function_that_sorts(capsys):
    def collate(rows):
        return nn.utils.rnn.pad_sequence(sorted(rows, key=len, reverse=True), batch_first=True)

    rows = [torch.full((length,), number) for number, length in enumerate([2, 5, 3, 9, 1, 4, 8, 6])]
    how = {"forward": lambda model, batch: batch[:, 0]}
    assert jl.predict(nn.Identity(), data.DataLoader(rows, 4, collate_fn=collate), **how).tolist() == list(range(8))
    assert "one row at a time" in capsys.readouterr().err
    unsorted = data.DataLoader(rows, 4, collate_fn=lambda rows: nn.utils.rnn.pad_sequence(rows, batch_first=True))
    assert [len(part) for part in jl.predict(nn.Identity(), unsorted, batches=True, **how)] == [4, 4]


def test_a_list_of_heads_is_not_taken_for_rows():
    with pytest.raises(jl.JaglineError, match="return several outputs as a tuple"):
        jl.predict(linear(), pairs(), batch_size=2, forward=lambda model, batch: [model(batch.x)[:, 0], batch.y])
