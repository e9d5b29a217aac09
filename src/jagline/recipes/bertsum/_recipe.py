"""The recipe's face to the command line."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import jagline as jl
from jagline import recipes
from jagline.recipes.bertsum import _options


class BertSum:
    """Extractive summaries with a pretrained encoder, on .story files, tables of texts or BertSum's JSON shards."""

    Options = _options.Options
    Scoring = _options.Scoring

    def prepare(self, data: recipes.Data, options: _options.Options) -> recipes.Setup:
        from jagline.recipes.bertsum._training import prepare

        return prepare(data, options)

    def load(self, run: jl.Run, scoring: _options.Scoring) -> recipes.Scorer:
        from jagline.recipes.bertsum._scorer import Summariser

        return Summariser(run, scoring)

    def pack(self, paths: Sequence[str], out: Path, options: _options.Options, like: Path | None) -> jl.Store:
        from jagline.recipes.bertsum._stores import pack

        return pack(paths, out, options, like)
