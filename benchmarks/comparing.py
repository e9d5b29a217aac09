"""How often `jagline compare` calls a model worse, on made-up scores: python benchmarks/comparing.py [TRIALS]

Both models see a row's true logit through noise of their own. With equal noise they are equally good. In grouped rows,
each user's rows share half the variance of the logit and of each noise, and a few users have many rows.
"""

import sys
import time

import numpy as np

from jagline.features._targets import Binary, Target
from jagline.util._estimates import difference, interval

TARGET = Target(labels=(Binary(name="click"),))
NOISE = 0.5
# Name: rows, users, the mean logit, and NEW's noise. The larger noise costs 0.01 of AUC.
CASES = {
    "equal, 200 rows": (200, 0, -1.5, NOISE),
    "equal, 5,000 rows with 0.4% clicks": (5000, 0, -6, NOISE),
    "equal, 5,000 rows of 20 users": (5000, 20, -1.5, NOISE),
    "equal, 50,000 rows": (50_000, 0, -1.5, NOISE),
    "equal, 50,000 rows of 2,000 users": (50_000, 2000, -1.5, NOISE),
    "worse, 50,000 rows": (50_000, 0, -1.5, 0.61),
    "worse, 50,000 rows with 3% clicks": (50_000, 0, -4, 0.6),
    "worse, 50,000 rows of 2,000 users": (50_000, 2000, -1.5, 0.61),
}


def trial(rng, rows, users, mean, noise):
    """The change in AUC, and whether `compare` calls it a loss with and without the users as groups."""
    activity = rng.lognormal(size=users or 1)
    groups = rng.choice(users, rows, p=activity / activity.sum()) if users else None

    def draw():
        own = rng.standard_normal(rows)
        return (own + rng.standard_normal(users)[groups]) / 2**0.5 if users else own

    logits = mean + draw()
    columns = {"label": (rng.logistic(size=rows) < logits).astype(np.float32)}
    old, new = (TARGET._evaluate(logits + each * draw(), columns.get)["auc"] for each in (NOISE, noise))
    return new - old, *(interval(difference(new, old), units)[1] < 0 for units in (groups, None))


if __name__ == "__main__":
    trials = int(sys.argv[1]) if sys.argv[1:] else 500
    print("| Case | Mean change of AUC | Called worse | If users were ignored |\n|---|---|---|---|")
    for name, case in CASES.items():
        rng = np.random.default_rng(0)
        change, worse, ungrouped = np.nanmean([trial(rng, *case) for _ in range(trials)], axis=0)
        print(f"| {name} | {change:.4f} | {worse:.1%} | {f'{ungrouped:.1%}' if case[1] else ''} |", flush=True)
    start = time.process_time()
    trial(np.random.default_rng(0), 2_000_000, 100_000, -1.5, NOISE)
    print(f"Two million rows: {time.process_time() - start:.1f} s of CPU, with drawing them and two intervals")
