"""Made-up search results: `match` decides a document's grade, and `noise` says nothing."""

import numpy as np
import pandas as pd


def graded_rows(queries, seed=0, *, most=12, shuffled=True):
    """Each query has 1 to `most` documents, which are not adjacent if `shuffled`."""
    rng = np.random.default_rng(seed)
    query = np.repeat(np.arange(queries), rng.integers(1, most + 1, queries))
    match = rng.random(len(query)).round(3)
    grade = (4 * match + rng.normal(-0.5, 0.4, len(query))).round().clip(0, 4).astype(int)
    frame = pd.DataFrame({"query": [f"q{seed}-{number}" for number in query], "grade": grade, "match": match})
    frame["noise"] = rng.random(len(query)).round(3)
    return frame.sample(frac=1, random_state=0, ignore_index=True) if shuffled else frame
