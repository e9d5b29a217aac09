"""The recipe's face to the command line."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import jagline as jl
from jagline import recipes
from jagline.recipes.din import _options


class Din:
    """Deep Interest Network on behaviour histories: interaction logs, Amazon reviews, sequences or Paddle's rows."""

    Options = _options.Options
    Scoring = _options.Scoring

    def prepare(self, data: recipes.Data, options: _options.Options) -> recipes.Setup:
        from jagline.recipes.din._training import prepare

        return prepare(data, options)

    def load(self, run: jl.Run, scoring: _options.Scoring) -> recipes.Scorer:
        from jagline.recipes.din._scorer import InterestScorer

        return InterestScorer(run, scoring)

    def pack(self, paths: Sequence[str], out: Path, options: _options.Options, like: Path | None) -> jl.Store:
        from jagline.recipes.din._packing import pack

        return pack(paths, out, options.inputs, like)
