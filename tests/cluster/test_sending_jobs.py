"""A job that is sent to workers computes there what it does in the caller."""

import pickle
import runpy

import numpy as np
import torch
import toys
from torch.nn.utils import parametrizations
from toys import BCE, Net, assert_same_bits

import jagline as jl
from jagline.cluster._pickling import dumps, torch_settings


class Augmented(list):
    def __getitem__(self, index):
        row = super().__getitem__(index)
        return row | {"x": torch.tensor(row["x"]) + torch.randn(3), "ids": row["ids"][: np.random.randint(2, 7)]}


class NoisySgd(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad += torch.randn_like(parameter)
        super().step()


def test_random_datasets_a_noisy_optimiser_and_weight_norm_agree_across_workers_and_resumes(tmp_path):
    def fit(name, **options):
        model = Net()
        parametrizations.weight_norm(model.layers[0])
        torch.manual_seed(len(name))  # the caller's generators must not matter
        np.random.seed(len(name))
        data = {"train": Augmented(toys.rows(60)), "valid": Augmented(toys.rows(30, 1)), "token_budget": 40}
        return jl.fit(
            model,
            BCE,
            out=tmp_path / name,
            optimizer=NoisySgd,
            seed=0,
            exact=True,
            validation=jl.Validation(every_steps=3),
            **data,
            **options,
        )

    fit("broken", steps=3, workers=2)
    broken, whole = fit("broken", steps=6), fit("unbroken", steps=6)
    assert_same_bits(*(run.path / "checkpoints" / "step-000000006" for run in (broken, whole)))
    assert [line["valid_loss"] for line in broken.history] == [line["valid_loss"] for line in whole.history]


def test_views_of_one_tensor_are_sent_once():
    whole = torch.randn(1000, 50)
    payload = dumps(list(whole))
    assert len(payload) < 2 * whole.nbytes
    assert torch.equal(torch.stack(pickle.loads(payload)), whole)


def test_a_back_ends_own_float32_precision_reaches_the_workers():
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        apply = pickle.loads(dumps(torch_settings(1)))
        matmul.fp32_precision = before
        apply()
        assert matmul.fp32_precision == "tf32"
    finally:
        matmul.fp32_precision = before


def test_the_classes_of_a_script_under_runpy_are_sent_whole(tmp_path):
    (script := tmp_path / "script.py").write_text("class Own:\n    size = 3\nsent = dumps(Own())\n")
    assert pickle.loads(runpy.run_path(str(script), {"dumps": dumps})["sent"]).size == 3
