"""The recipe's face to the command line."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import jagline as jl
from jagline import recipes
from jagline.recipes.ctr import _options


class Ctr:
    """Click-through rate: Wide, Deep, Wide&Deep, DeepFM or DCN-v2, on Criteo, libsvm, libffm, feed rows or tables."""

    Options = _options.Options
    Scoring = _options.ClickScoring

    def prepare(self, data: recipes.Data, options: _options.Options) -> recipes.Setup:
        from jagline.recipes.ctr._training import prepare

        return prepare(data, options)

    def load(self, run: jl.Run, scoring: _options.ClickScoring) -> recipes.Scorer:
        from jagline.recipes.ctr._scorer import ClickScorer

        return ClickScorer(run, scoring)

    def pack(self, paths: Sequence[str], out: Path, options: _options.Options, like: Path | None) -> jl.Store:
        from jagline.recipes.ctr._stores import pack

        return pack(paths, out, options.inputs, like)

    def generate(self, folder: Path, options: _options.Options, rows: int | None) -> list[Path]:
        from jagline.recipes.ctr._synthetic import write_criteo_like

        return [write_criteo_like(folder / "clicks.tsv", rows or 200_000)]
