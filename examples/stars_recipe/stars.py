"""A whole recipe: a review's stars from its words. After `pip install .`: jagline train stars --train reviews.csv"""

from collections import Counter
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
from torch import nn

import jagline as jl
from jagline.recipes import Preprocessor, Recipe, Task, Training
from jagline.recipes.panels import Table


@dataclass(frozen=True, kw_only=True)
class Options:
    min_count: int = 2
    """Words seen less often share one vector."""


@dataclass
class Words(Preprocessor):
    known: list[str]

    @classmethod
    def fit(cls, source):
        counts = Counter()
        for chunk in source.chunks(["text", "stars"]):
            counts.update(chunk.lists(chunk.require("text"), " ").flatten().to_pylist())
        return cls(sorted(word for word, count in counts.items() if count >= source.options.min_count))

    def encode(self, source):
        for chunk in source.chunks(["text", "stars"]):
            words = chunk.lists(chunk.require("text"), " ")
            rows = pc.index_in(words.values, pa.array(self.known)).fill_null(len(self.known))
            columns = {"words": pa.ListArray.from_arrays(words.offsets, rows)}
            if source.labelled:
                stars = chunk.numbers(chunk.require("stars")).astype("float32")
                chunk.reject(~(stars >= 0), lambda row: "it has no stars")
                columns["label"] = stars
            yield pa.record_batch(columns).filter(chunk.usable)


class MeanOfWords(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.words, self.output = jl.Embedding(words + 1, 16), nn.Linear(16, 1)

    def forward(self, batch):
        return self.output(jl.nn.pool(self.words(batch["words"]), "mean")).squeeze(1)


class Stars(Task):
    loss, metrics = nn.MSELoss(), ("mse", "mae")
    defaults = Training(optimizer="adam", lr=0.03, batch_size=32, epochs=20, patience=3)
    schema = pa.schema({"stars": pa.float64()})

    def build_model(self):
        return MeanOfWords(len(self.preprocessor.known))

    def decode(self, outputs):
        return {"stars": outputs.double().numpy()}


def report(sample):
    rows = sample.pick(10)
    pairs = zip(jl.take(sample.store, rows)["label"].tolist(), sample.predict(rows).tolist(), strict=True)
    yield Table(title="Some reviews", columns=["stars", "predicted"], rows=list(pairs))


recipe = Recipe.from_parts(
    "stars", summary="A review's stars from its words.", Options=Options, preprocessor=Words, task=Stars, report=report
)
