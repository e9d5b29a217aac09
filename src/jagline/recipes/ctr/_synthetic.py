"""A made-up click log with a known signal, for the demo."""

from pathlib import Path

import numpy as np

from jagline import JaglineError
from jagline.formats import write_table

_USERS, _ITEMS, _TOPICS = 1000, 500, 12
_DEVICES = np.array(["phone", "tablet", "desktop"])


def write_click_logs(folder: Path, rows: int) -> tuple[list[Path], float]:
    """Write train.csv, valid.csv and test.csv. Also returns the test AUC of the probabilities that made the clicks."""
    if rows < 1000:
        raise JaglineError(f"--rows must be at least 1000, not {rows}")
    generator = np.random.default_rng(0)
    keenness, appeal = generator.normal(0, 0.6, _USERS), generator.normal(0, 0.8, _ITEMS)
    interests, topics = generator.integers(_TOPICS, size=(_USERS, 3)), generator.integers(_TOPICS, size=_ITEMS)
    interest_lists = ["|".join(f"topic{topic}" for topic in own[: 1 + user % 3]) for user, own in enumerate(interests)]
    files = []
    for name, count in (("train", rows), ("valid", rows // 10), ("test", rows // 10)):
        user, item = ((size * generator.random(count) ** 2).astype(int) for size in (_USERS, _ITEMS))
        device, price = generator.integers(3, size=count), generator.lognormal(3, 1, count).round(2)
        interested = ((interests[user] == topics[item, None]) & (np.arange(3) <= user[:, None] % 3)).any(1)
        logits = keenness[user] + appeal[item] + 1.5 * interested - 0.4 * np.log(price + 1) - 0.3 * device
        clicked = generator.random(count) < 1 / (1 + np.exp(-logits))
        columns = {
            "click": clicked.astype(int),
            "user": np.char.add("u", user.astype(str)),
            "item": np.char.add("i", item.astype(str)),
            "topic": np.char.add("topic", topics[item].astype(str)),
            "interests": np.array(interest_lists)[user],
            "device": _DEVICES[device],
            "price": price,
        }
        files.append(folder / f"{name}.csv")
        write_table(files[-1], [columns])
    return files, float(np.searchsorted(np.sort(logits[~clicked]), logits[clicked]).mean() / (~clicked).sum())
