"""`jl.log`: values that a model or a loss reports."""

import pytest
import torch
import toys
from torch import nn
from toys import Net, assert_close

import jagline as jl


@pytest.mark.parametrize("how", [{}, {"slices": 3}, {"workers": 2}], ids=str)
def test_logged_values_are_means_that_never_reach_the_loss(fit, train, valid, tmp_path, how):
    def loss(output, batch):
        jl.log("label", batch["label"])
        jl.log("ids", jl.Loss(batch["ids"].values.sum(), len(batch["ids"].values)))
        jl.log("scalar", batch["label"].mean().item())
        jl.log("loss", output.sum() * torch.nan)
        return nn.functional.binary_cross_entropy_with_logits(output, batch["label"].float(), reduction="none")

    line = fit(Net(), loss=loss, valid=valid, **how).history[0]
    for prefix, store in (("", train), ("valid_", valid)):
        rows = jl.take(store, range(len(store)))
        assert [line[f"{prefix}label"], line[f"{prefix}scalar"]] == pytest.approx([rows["label"].mean().item()] * 2)
        assert line[f"{prefix}ids"] == pytest.approx(rows["ids"].values.double().mean().item())
        assert line[f"{prefix}logged_loss"] is None
    assert_close(tmp_path / "run", fit(Net(), "quiet", valid=valid).path, 1e-5)


def test_a_logged_value_is_as_it_was_when_it_was_logged(fit):
    def loss(output, batch):
        losses = output * 0 + 1
        jl.log("tensor", losses)
        jl.log("sum", jl.Loss(total := losses.sum(), len(losses)))
        losses += 1
        total += 1
        return losses

    (line,) = fit(Net(), loss=loss, steps=1).history
    assert (line["tensor"], line["sum"], line["loss"]) == (1, 1, 2)


def test_evaluation_without_a_loss_gives_the_logged_values(train):
    def forward(model, batch):
        jl.log("label", batch["label"])
        return model(batch)

    scores = jl.evaluate(toys.Net(), train, forward=forward, metrics=["auc"])
    assert scores["label"] == pytest.approx(sum(row["label"] for row in toys.rows(len(train))) / len(train))
