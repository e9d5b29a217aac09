"""Row-wise Adagrad against its formula, in a plain loop and in `fit`, with whole and split tables."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import jagline as jl

ROWS = [{"ids": [row % 17, 3, row % 5], "label": float(row % 3 == 0)} for row in range(40)]
SETTINGS = {"lr": 0.1, "lr_decay": 0.05, "eps": 1e-3, "initial_accumulator_value": 0.01}


class Bag(nn.Module):
    def __init__(self, rows=20, *, split=False):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = jl.Embedding(rows, 6, split=split), nn.Linear(6, 2)

    def forward(self, batch):
        return self.head(self.table.sum(batch["ids"])).prod(1)


def by_formula(steps, decay=0.0):
    """The weights after steps on all the rows. The matrices are row-wise, and the bias is not."""
    model, sums = Bag(), {}
    batch = {"ids": jl.Ragged.from_lengths(torch.tensor([row["ids"] for row in ROWS]).flatten(), [3] * 40)}
    for step in range(steps):
        loss = nn.functional.mse_loss(model(batch), torch.tensor([row["label"] for row in ROWS]))
        for weight, gradient in zip(model.parameters(), torch.autograd.grad(loss, model.parameters()), strict=True):
            values = weight.detach().numpy()
            gradient = gradient.numpy() + decay * values
            sums[weight] = sums.get(weight, 0.01) + (
                (gradient**2).mean(1)[:, None] if weight.ndim == 2 else gradient**2
            )
            values -= 0.1 / (1 + 0.05 * step) * gradient / (np.sqrt(sums[weight]) + 1e-3)
    return model.state_dict()


def fit(model, out, steps, decay=0.0, **options):
    optimizer = jl.RowwiseAdagrad(model.parameters(), weight_decay=decay, **SETTINGS)
    return jl.fit(model, nn.MSELoss(), ROWS, out=out, optimizer=optimizer, batch_size=40, steps=steps, **options)


def state_shapes(run):
    saved = load_file(max(run.path.glob("checkpoints/step-*")) / "optimizer.safetensors")
    return {tuple(each.shape) for each in saved.values() if each.ndim == 2}


@pytest.mark.parametrize(("split", "workers", "decay"), [(False, 1, 0.0), (False, 1, 0.1), (True, 2, 0.0)])
def test_fit_follows_the_formula_through_a_resume(tmp_path, split, workers, decay):
    """With weight decay, the optimiser's own step updates the table."""
    for steps in (2, 5):
        run = fit(Bag(split=split), tmp_path, steps, decay, workers=workers)
    run.load_weights(found := Bag())
    torch.testing.assert_close(found.state_dict(), by_formula(5, decay))
    assert state_shapes(run) == {(20, 1), (2, 1)}


def test_a_grown_table_keeps_its_state(tmp_path):
    first = fit(Bag(), tmp_path / "first", 2)
    second = fit(model := Bag(25), tmp_path / "second", 3, init=jl.Continue(first))
    torch.testing.assert_close(model.table.weight[:20], by_formula(5)["table.weight"])
    assert state_shapes(second) == {(25, 1), (2, 1)}


def test_a_recipe_keeps_one_number_a_row_for_its_tables_alone(tmp_path):
    (tmp_path / "log.csv").write_text("user,click\n" + "".join(f"u{row % 40},{row % 2}\n" for row in range(200)))
    options = {"optimizer": "rowwise-adagrad", "dim": 4, "hidden": "8", "model": "deep", "epochs": 1}
    run = jl.train("ctr", train=tmp_path / "log.csv", out=tmp_path / "run", **options)
    assert {(42, 1), (8, 4)} <= state_shapes(run)
    assert (42, 4) not in state_shapes(run)
    assert (
        run.settings["training"]["lr"]
        == jl.train("ctr", train=tmp_path / "log.csv", out=tmp_path / "plain", steps=1).settings["training"]["lr"]
    )
