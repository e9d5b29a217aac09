"""What would make workers, slices or resumes differ is an error or a warning that names it."""

import pytest
import torch
from torch import nn
from toys import BCE, Net, assert_close, sgd

import jagline as jl

HOW = {"optimizer": sgd, "batch_size": 20}


def halve_the_rate(event):
    if event.kind == "step":
        event.optimizer.param_groups[0]["lr"] /= 2


def nudge_a_bias(event):
    if event.kind == "step":
        event.model.layers[0].bias.data[0] += 1e-3


@pytest.mark.parametrize(
    ("callback", "named", "validated"),
    [(halve_the_rate, "lr of the optimiser's group 0", True), (nudge_a_bias, r"layers\.0\.bias", False)],
)
def test_drift_is_an_error_whose_remedy_works(tmp_path, train, valid, callback, named, validated):
    how = HOW | {"out": tmp_path, "workers": 2, "valid": valid if validated else None}
    with pytest.raises(jl.JaglineError, match=f"at step 6, {named} differs between workers 0 and 1.*hooks="):
        jl.fit(Net(), BCE, train, callbacks=[callback], **how)
    assert jl.fit(Net(), BCE, train, hooks=[callback], **how).finished


def test_verify_runs_callbacks(train):
    verdict = jl.verify(Net(), BCE, train, callbacks=[halve_the_rate], **HOW)
    assert not verdict and verdict.checks == {"one worker again": True, "2 workers": False}
    assert "callbacks run on worker 0 alone" in verdict.cause


def among_rows(output, batch):
    return -output.log_softmax(0)


@pytest.mark.parametrize(
    ("model", "loss", "cause"),
    [
        (Net(), jl.WholeBatch(among_rows), None),
        (Net(noisy=True), BCE, "BatchNorm (layers.1)"),
        (Net(), among_rows, None),
    ],
    ids=["whole", "batchnorm", "among rows"],
)
def test_verify_says_why_the_objective_depends_on_the_slices(train, model, loss, cause):
    verdict = jl.verify(model, loss, train, steps=2, hooks=[jl.WeightAverage()], **HOW)
    assert verdict and (verdict.slices is None if cause is None else cause in verdict.slices)
    assert ("note:" in str(verdict)) == bool(cause) and verdict.checks["a plain loop"]


def test_a_trained_part_in_evaluation_mode_gets_one_warning(tmp_path, train, capsys):
    model = Net(noisy=True)
    model.layers.eval()
    model.table.eval().requires_grad_(False)
    jl.fit(model, BCE, train, out=tmp_path, **HOW)
    assert capsys.readouterr().err.count("warning: layers will be trained in evaluation mode") == 1


class Counting(Net):
    def __init__(self):
        super().__init__(noisy=True)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, batch):
        self.calls += 1
        return super().forward(batch)


def test_a_changing_buffer_changes_once_a_step_and_validation_leaves_it_alone(tmp_path, train, valid, capfd):
    model = Counting()
    run = jl.fit(model, BCE, train, valid=valid, out=tmp_path, epochs=2, workers=2, slices=4, **HOW)
    run.load_weights(model, checkpoint="last")
    assert "warning" not in capfd.readouterr().err
    assert model.calls == 12


def test_an_error_in_setting_up_leaves_no_parameter_frozen(tmp_path, train):
    model = Net()
    model.table.row_decay = torch.ones(3)
    with pytest.raises(jl.JaglineError, match="row_decay"):
        jl.fit(model, BCE, train, out=tmp_path, batch_size=20, optimizer=sgd(model.table.parameters()))
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_a_column_of_outputs_is_not_silently_broadcast_against_the_labels(tmp_path, train):
    def trained(name, loss):
        how = HOW | {"forward": lambda model, batch: model(batch)[:, None], "steps": 3}
        how["transform"] = lambda batch, ctx: batch | {"label": batch["label"].float()}
        return jl.fit(Net(), loss, train, out=tmp_path / name, **how).path

    assert_close(trained("function", nn.functional.mse_loss), trained("module", nn.MSELoss()), 1e-6)
    with pytest.warns(UserWarning, match="each pair of rows"):
        trained("own", lambda output, batch: (output - batch["label"]).square())
