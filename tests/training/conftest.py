import pytest
from toys import BCE, STEPS, sgd

import jagline as jl


@pytest.fixture
def fit(tmp_path, train):
    """`jl.fit` with small defaults. Several test files define their own."""

    def run(model, name="run", loss=BCE, **options):
        options = {"optimizer": sgd, "batch_size": 20, "steps": STEPS} | options
        return jl.fit(model, loss, train, out=tmp_path / name, **options)

    return run
