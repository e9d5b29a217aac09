"""Made-up click logs with a known signal, for the demo and for benchmarks."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from jagline import JaglineError
from jagline.formats import write_table

_USERS, _ITEMS, _TOPICS = 1000, 500, 12
_DEVICES = np.array(["phone", "tablet", "desktop"])
_COUNTS, _CATEGORIES = 13, 26
_VOCABULARY_SIZES = np.geomspace(4, 20_000, _CATEGORIES).astype(int)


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


def generate(folder: Path, options: object, rows: int | None) -> list[Path]:
    return [write_criteo_like(folder / "clicks.tsv", rows or 200_000)]


def write_criteo_like(path: Path, rows: int, seed: int = 0) -> Path:
    """Lines of a label, 13 counts and 26 categories, some empty, with skewed ids from a bounded vocabulary."""
    names = np.random.default_rng(0).integers(2**32, size=_VOCABULARY_SIZES.max())
    vocabulary = pa.array([f"{name:08x}" for name in names])
    rng = np.random.default_rng(seed)
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    with path.open("wb") as file:
        for start in range(0, rows, 50_000):
            size = min(50_000, rows - start)
            counts = [rng.lognormal(column / 3, 1.5, size).astype(np.int64) - 1 for column in range(_COUNTS)]
            ids = [(limit ** rng.random(size)).astype(np.int64) - 1 for limit in _VOCABULARY_SIZES + 1]
            logit = (counts[0] > 0) + ids[3] % 2 + ids[10] % 2 - 2.5
            columns = [pa.array((rng.random(size) < 1 / (1 + np.exp(-logit))).astype(np.int8))]
            columns += [pa.array(column, mask=rng.random(size) < 0.2) for column in counts]
            columns += [vocabulary.take(pa.array(column, mask=rng.random(size) < 0.1)) for column in ids]
            pyarrow.csv.write_csv(pa.table(columns, [str(number) for number in range(40)]), file, options)
    return path
