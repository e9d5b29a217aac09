import numpy as np
import pytest
import torch
import toys
from toys import BCE, Net, adam, assert_same_bits

import jagline as jl


class Unseeded(Net):
    def forward(self, batch):
        return super().forward(batch) + np.random.default_rng().normal()


class OwnGenerator(Net):
    def __init__(self):
        super().__init__()
        self.generator = np.random.default_rng(0)

    def forward(self, batch):
        return super().forward(batch) + self.generator.normal()


class UnsavedRate(torch.optim.SGD):
    steps = 0

    def step(self):
        self.steps += 1
        self.param_groups[0]["lr"] = 0.1 / self.steps
        super().step()


@pytest.mark.parametrize(
    ("make", "optimizer", "check", "step", "cause"),
    [
        (Unseeded, adam, "one worker again", 0, "generator that fit does not seed"),
        (OwnGenerator, toys.sgd, "2 workers", 0, "carried from one slice to the next"),
        (Net, UnsavedRate, "killed and resumed", 3, "not in the model's or the optimiser's state_dict"),
    ],
)
def test_verify_names_the_first_difference_and_its_cause(make, optimizer, check, step, cause):
    model = make()
    verdict = jl.verify(model, BCE, list(toys.rows(90)), optimizer=optimizer, batch_size=16)
    assert not verdict
    assert [name for name, same in verdict.checks.items() if not same] == [check]
    assert (verdict.step, verdict.parameter) == (step, "table.weight")
    assert cause in str(verdict)
    assert_same_bits(model, make())
