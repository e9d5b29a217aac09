"""Made-up sequences, for `bench`."""

from pathlib import Path

import numpy as np


def generate(folder: Path, options: object, rows: int | None) -> list[Path]:
    """Sequences of 5 to 50 items of 10,000, the first of which are the most popular."""
    generator = np.random.default_rng(0)
    lengths = generator.integers(5, 51, max(1, (rows or 100_000) // 25))
    histories = ((10_000 ** generator.random(length)).astype(int) for length in lengths)
    path = folder / "sequences.txt"
    path.write_text("".join(f"u{user} {' '.join(map(str, items))}\n" for user, items in enumerate(histories)))
    return [path]
