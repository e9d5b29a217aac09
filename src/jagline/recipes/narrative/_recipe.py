"""The recipe's face to the command line."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import jagline as jl
from jagline import recipes
from jagline.recipes.narrative import _options


class Narrative:
    """Emotions and motives of story characters: an encoder and an R-GCN over each story's graph."""

    Options = _options.Options
    Scoring = _options.Scoring

    def prepare(self, data: recipes.Data, options: _options.Options) -> recipes.Setup:
        from jagline.recipes.narrative._training import prepare

        return prepare(data, options)

    def load(self, run: jl.Run, scoring: _options.Scoring) -> recipes.Scorer:
        from jagline.recipes.narrative._scorer import StoryScorer

        return StoryScorer(run, scoring)

    def pack(self, paths: Sequence[str], out: Path, options: _options.Options, like: Path | None) -> jl.Store:
        from jagline.recipes.narrative._stores import pack

        return pack(paths, out, options, like)
