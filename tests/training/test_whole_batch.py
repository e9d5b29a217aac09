"""`jl.WholeBatch`, beyond its example."""

import weakref
from array import array

import pytest
import torch
import toys
from torch import nn
from torch.utils.data import TensorDataset
from toys import Net, adam, assert_close, assert_same_bits, sgd

import jagline as jl


class Towers(Net):
    def __init__(self, **options):
        super().__init__(**options)
        self.scale, self.margin = nn.Parameter(torch.tensor(2.0)), nn.Parameter(torch.tensor(0.5))

    def forward(self, batch):
        return {"score": super().forward(batch), "scale": self.scale * 1, "ids": self.table(batch["ids"])}


def pairwise(model):
    def loss(output, batch):
        gaps = (output["score"][:, None] - output["score"]) * output["scale"] - model.margin
        ordered = batch["label"][:, None] > batch["label"]
        return {"rank": nn.functional.softplus(-gaps[ordered]), "spread": output["ids"].values.std()}

    return loss


@pytest.mark.parametrize(
    "how", [{"slices": 1}, {"slices": 3, "precision": "float32"}, {"workers": 2, "slices": 3}], ids=str
)
def test_the_gradient_is_true_for_named_terms_single_numbers_and_the_losss_own_parameters(tmp_path, train, how):
    ours, plain = Towers(), Towers()
    size = {"batch_size": 26, "steps": 6, "clip": 0.5}
    jl.fit(ours, jl.WholeBatch(pairwise(ours)), train, out=tmp_path, optimizer=sgd, **size, **how)

    def total(output, batch):
        return sum(term.mean() for term in pairwise(plain)(output, batch).values())

    assert_close(ours, toys.plain_loop(plain, total, train, sgd(plain.parameters()), **size), 1e-5)


def test_it_is_exact_with_dropout_a_split_table_and_a_worker_that_has_no_slice(tmp_path, train):
    for workers in (1, 3):
        model = Towers(noisy=True, split=workers > 1)
        how = {"optimizer": adam, "batch_size": 25, "epochs": 2, "exact": True, "workers": workers}
        jl.fit(model, jl.WholeBatch(pairwise(model)), train, out=tmp_path / str(workers), **how)
    assert_same_bits(tmp_path / "1", tmp_path / "3")
    assert toys.weights(tmp_path / "1")["layers.1.num_batches_tracked"] == 10


def test_one_slices_activations_are_held_at_a_time(tmp_path):
    held, most = weakref.WeakSet(), array("i")  # a list would be set back between the passes

    class Saved:
        def __init__(self, tensor):
            self.tensor = tensor
            held.add(self)

    def forward(model, batch):
        with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
            output = model(batch.x)
        if len(batch.x) == 10 and jl.progress().step:  # past the check before the first step
            most.append(len(held))
        return output

    data, loss = (
        TensorDataset(torch.randn(40, 3), torch.randn(40)),
        jl.WholeBatch(lambda output, y: (output[:, 0] - y).std()),
    )
    jl.fit(nn.Linear(3, 1), loss, data, forward=forward, out=tmp_path, optimizer=sgd, batch_size=40, slices=4, steps=2)
    assert list(most) == [0, 0, 0, 1, 1, 1, 1]  # the first slice runs last and is kept, so it runs only once


def test_a_queue_that_the_loss_keeps_sees_every_row_once(tmp_path, train, capsys):
    model = Net()
    model.register_buffer("queue", torch.zeros(40))

    def loss(output, batch):
        model.queue.copy_(torch.cat([model.queue[len(output) :], batch["number"]]))
        return output.var()

    jl.fit(
        model, jl.WholeBatch(loss), train, out=tmp_path, optimizer=sgd, batch_size=20, steps=3, slices=4, shuffle=False
    )
    assert model.queue.tolist() == list(range(20, 60))
    assert "warning" not in capsys.readouterr().err


def test_an_output_that_belongs_to_no_row_is_refused(tmp_path, train):
    def forward(model, batch):
        return model(batch), model.layers[0].weight * 2

    loss = jl.WholeBatch(lambda output, batch: output[0].mean() + output[1].sum())
    with pytest.raises(jl.JaglineError, match=r"same output of shape \(8, 7\)"):
        jl.fit(Net(), loss, train, out=tmp_path, forward=forward, optimizer=sgd, batch_size=10, slices=2)


def test_bare_tensors_and_a_name_that_both_model_and_loss_log_do_not_depend_on_the_slices(tmp_path):
    def forward(model, batch):
        jl.log("size", batch[:, 0])
        return model(batch)

    def loss(output, batch):
        jl.log("size", batch[:, 1])
        return (output - batch).std()

    rows, lines = torch.arange(24.0).view(12, 2), []
    for slices in (1, 3):
        torch.manual_seed(0)
        data, how = (
            torch.utils.data.DataLoader(list(rows), 12),
            {"forward": forward, "optimizer": sgd, "slices": slices},
        )
        run = jl.fit(nn.Linear(2, 2), jl.WholeBatch(loss), data, out=tmp_path / str(slices), steps=2, **how)
        lines.append((run.history[-1]["loss"], run.history[-1]["size"]))
    assert lines[1] == pytest.approx(lines[0], rel=1e-5) and lines[0][1] == 11.5
