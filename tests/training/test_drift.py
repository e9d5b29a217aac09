"""Workers that drift apart are an error, and buffers stay equal on all of them."""

import pytest
import torch
from toys import BCE, Net, sgd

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
