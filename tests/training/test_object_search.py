"""`fit` searches the user's code for state, and that search ends."""

import pytest
import torch
import toys
from torch import nn

import jagline as jl


class WithMembers(nn.Linear):
    @property
    def scale(self):
        return 2

    @staticmethod
    def inputs(batch):
        return batch["x"]

    @classmethod
    def flat(cls, output):
        return output.squeeze(1)

    def forward(self, batch):
        return self.flat(super().forward(self.inputs(batch))) * self.scale


@pytest.mark.timeout(60)
def test_a_model_with_properties_and_static_and_class_methods_trains(tmp_path):
    model, store = WithMembers(3, 1), toys.store(tmp_path / "rows", 20)
    before = model.weight.detach().clone()
    run = jl.fit(model, loss=toys.BCE, optimizer=toys.sgd, train=store, batch_size=10, steps=2, out=tmp_path / "run")
    assert run.step == 2 and not torch.equal(model.weight, before)
