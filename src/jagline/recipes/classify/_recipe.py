"""The recipe's face to the command line."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import jagline as jl
from jagline import recipes
from jagline.recipes.classify import _options


class Classify:
    """Images or text to a label: the MNIST network, VGG-16, ResNet-32, ResNet-50 or an LSTM."""

    Options = _options.Options
    Scoring = _options.LabelScoring

    def prepare(self, data: recipes.Data, options: _options.Options) -> recipes.Setup:
        from jagline.recipes.classify._training import prepare

        return prepare(data, options)

    def load(self, run: jl.Run, scoring: _options.LabelScoring) -> recipes.Scorer:
        from jagline.recipes.classify._scorer import LabelScorer

        return LabelScorer(run, scoring)

    def pack(self, paths: Sequence[str], out: Path, options: _options.Options, like: Path | None) -> jl.Store:
        from jagline.recipes.classify._stores import pack

        return pack(paths, out, options, like)

    def generate(self, folder: Path, options: _options.Options, rows: int | None) -> list[Path]:
        from jagline.recipes.classify._synthetic import write_examples

        return [write_examples(folder, options.model, rows)]
