"""A recipe's model that reads `jl.progress()` is scored and exported at the step of its weights."""

from dataclasses import dataclass

import pyarrow as pa
import pytest
from torch import nn

import jagline as jl
from jagline.recipes import Preprocessor, Recipe, Task


@dataclass
class Numbers(Preprocessor):
    @classmethod
    def fit(cls, source):
        return cls()

    def encode(self, source):
        for chunk in source.chunks(["x"]):
            yield pa.record_batch(dict.fromkeys(["x", "label"], chunk.numbers("x").astype("float32")))


class TimesTheStep(nn.Linear):
    def forward(self, batch):
        return batch["x"] * jl.progress().step + 0 * self.bias


class Annealed(Task):
    loss, metrics, schema = nn.MSELoss(), ("mae",), pa.schema({"score": pa.float32()})

    def build_model(self):
        return TimesTheStep(1, 1)

    def decode(self, outputs):
        return {"score": outputs.numpy()}


def test_a_run_and_its_export_see_the_last_step(tmp_path, monkeypatch):
    options = dataclass(type("Options", (), {}))
    recipe = Recipe.from_parts("mine", summary="", Options=options, preprocessor=Numbers, task=Annealed)
    for module in ("_train", "_recipe"):  # in this order, or the first would import the patch for good
        monkeypatch.setattr(f"jagline.pipeline.{module}.find_recipe", lambda name: recipe)
    (file := tmp_path / "rows.csv").write_text("x\n" + "1\n2\n" * 8)
    run = jl.train("mine", train=file, out=tmp_path / "run", steps=3)
    jl.export(run, tmp_path / "export")
    for source in (run, tmp_path / "export"):
        assert jl.load(source)({"x": 2})["score"].tolist() == [6]
        assert jl.load(source).evaluate(file)["mae"] == pytest.approx(3)
    assert jl.progress().step == 0
