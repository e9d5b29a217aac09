"""Made-up logs of interactions, and ways to pack them and read their histories back."""

import tempfile
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from jagline.interactions._histories import HistoryRows
from jagline.pipeline._packing import pack
from jagline.recipes.din import recipe
from jagline.recipes.din._options import Options

START = 1_500_000_000


SEQUENCES = {
    f"u{user}": [f"i{item}" for item in np.random.default_rng(user).permutation(30)[: 1 + user % 9]]
    for user in range(40)
}


EVENTS = [
    (user, item, 1 + place % 5, START + 86400 * place)
    for user, items in SEQUENCES.items()
    for place, item in enumerate(items)
]
EVENTS = [EVENTS[place] for place in np.random.default_rng(0).permutation(len(EVENTS))]


def write(folder, text, name="data.txt"):
    (folder / name).write_text(text if isinstance(text, str) else "".join(line + "\n" for line in text))
    return str(folder / name)


def lines(header, pattern):
    dated = ((*event, datetime.fromtimestamp(event[3], UTC)) for event in EVENTS)
    return [header] * bool(header) + [pattern.format(*event) for event in dated]


def sequences(content=SEQUENCES):
    return [" ".join([user, *items]) for user, items in content.items()]


def read(*paths, **options):
    """The rows as `pack` writes them, in a hidden folder, which is not read as data."""
    out = Path(tempfile.mkdtemp(prefix=".", dir=Path(paths[0]).parent)) / "store"
    return HistoryRows.of(pack(recipe, [str(path) for path in paths], out, Options(**options), None))


def histories_of(rows, column="items"):
    ids, store = rows.histories.catalog.ids.to_pylist(), rows.histories.store
    return [[ids[item] for item in store[number][column]] for number in range(len(store))]


def categories_of(rows):
    catalog = rows.histories.catalog
    return {i: names for i, names in zip(catalog.ids.to_pylist(), catalog.categories.to_pylist(), strict=True) if names}


def paddle_lines(users, length):
    rows = [
        f"{' '.join(map(str, items[:end]))};{' '.join(str(item % 7) for item in items[:end])};{item};{item % 7};{label}"
        for items in ([user, *np.random.default_rng(user).integers(0, 99, length)] for user in range(users))
        for end in range(len(items))
        for item, label in ((items[end], 1), (100 + end, 0))
    ]
    return [rows[place] for place in np.random.default_rng(0).permutation(len(rows))]
