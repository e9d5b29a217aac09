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

    def generate(self, folder: Path, options: _options.Options, rows: int | None) -> list[Path]:
        """Sequences of 5 to 50 items of 10,000, the first of which are the most popular."""
        import numpy as np

        generator = np.random.default_rng(0)
        lengths = generator.integers(5, 51, max(1, (rows or 100_000) // 25))
        histories = ((10_000 ** generator.random(length)).astype(int) for length in lengths)
        path = folder / "sequences.txt"
        path.write_text("".join(f"u{user} {' '.join(map(str, items))}\n" for user, items in enumerate(histories)))
        return [path]
