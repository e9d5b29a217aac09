"""Made-up articles, for `bench`."""

import random
from pathlib import Path

from jagline.formats import write_table

_WORDS = ("city", "council", "river", "bridge", "school", "market", "winter", "report", "plan", "vote", "water")


def generate(folder: Path, options: object, rows: int | None) -> list[Path]:
    """10 to 40 sentences of 8 to 30 words, about as in news. The summary is two of them."""
    rng = random.Random(0)
    articles = [
        [" ".join(rng.choices(_WORDS, k=rng.randint(8, 30))).capitalize() + "." for _ in range(rng.randint(10, 40))]
        for _ in range(rows or 200)
    ]
    summaries = [" ".join(rng.sample(sentences, 2)) for sentences in articles]
    write_table(path := folder / "articles.jsonl", [{"text": list(map(" ".join, articles)), "summary": summaries}])
    return [path]
