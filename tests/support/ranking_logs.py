"""A made-up log that uses every kind of input, with a label for each that no other column explains."""

import numpy as np
import pandas as pd

START = pd.Timestamp("2024-05-06")


def ranking_log(rows, seed=0, items=30):
    rng = np.random.default_rng(seed)
    item, hours = rng.integers(items, size=rows), np.sort(rng.uniform(0, 14 * 24, rows))
    seen = [rng.integers(items, size=rng.integers(4)).tolist() for _ in range(rows)]
    repeats = rng.random(rows) < 0.4
    seen = [[*own, int(now)] if again else own for own, now, again in zip(seen, item, repeats, strict=True)]
    frame = pd.DataFrame(
        {
            "time": (START + pd.to_timedelta(hours, "h")).floor("s"),
            "item": [f"i{number}" for number in item],
            "seen": [[f"i{number}" for number in rng.permutation(own)] for own in seen],
            "tags": [rng.choice(list("abcde"), rng.integers(3), replace=False).tolist() for _ in range(rows)],
            "image": rng.normal(size=(rows, 4)).round(3).tolist(),
            "spend": np.where(rng.random(rows) < 0.8, 0, rng.lognormal(size=rows).round(1)),
            "device": rng.choice(["phone", "desk", "São Paulo"], rows),
            "w": rng.uniform(0.2, 3, rows).round(2),
        }
    )
    signals = {
        "history": np.array([now in own for now, own in zip(item, seen, strict=True)]),
        "vector": np.array(frame["image"].tolist()) @ [1, -1, 0.5, 0] > 0,
        "hour": frame["time"].dt.hour.to_numpy() % 6 < 3,
        "weekday": frame["time"].dt.day_of_week.to_numpy() % 2 == 0,
        "tail": frame["spend"].to_numpy() > 1,
    }
    return frame, {name: signal.astype(int) for name, signal in signals.items()}


def with_two_labels(rows, seed=0):
    """`buy` is known only for some rows."""
    frame, signals = ranking_log(rows, seed)
    return frame.assign(click=signals["vector"], buy=np.where(np.arange(rows) % 3, signals["history"], np.nan))


EVERY_INPUT = {"label": "click,buy", "history": ["seen:item"], "weight": "w", "negative_rate": 0.5}


def check_ranking(model, frame, *, rounds):
    """`rank` against `predict` on the joined rows, for random divisions of the columns, some of which are left out."""
    rng, rows = np.random.default_rng(0), frame.to_dict("records")
    for number in range(rounds):
        names = rng.permutation(frame.columns).tolist()[: None if number % 3 else -1]
        cut, as_frame = rng.integers(1, len(names)), number % 3 == 1
        context = {name: rows[number][name] for name in names[:cut]}
        candidates = [{name: row[name] for name in names[cut:]} for row in rows[: rng.integers(1, len(rows))] * 2]
        predicted = model.predict([context | row for row in candidates])
        for _ in range(2):  # later dicts take a quicker way
            ranked = model.rank(context, pd.DataFrame(candidates) if as_frame else candidates, top=10_000)
            order, scores = ranked["candidate"], ranked["score"]
            assert sorted(order) == list(range(len(candidates))) and ranked.unknown == predicted.unknown
            np.testing.assert_allclose(scores, predicted[predicted.columns[0]][order], atol=1e-5, err_msg=str(context))
            assert list(zip(-scores, order, strict=True)) == sorted(zip(-scores, order, strict=True))
            places = np.argsort(order).reshape(2, -1)
            assert (places[0] < places[1]).all()  # each candidate stands before its copy
