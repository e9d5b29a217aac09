"""Made-up click logs in each format."""

import numpy as np


def criteo_like(path, rows, seed=0):
    """The label follows the first category and the first count."""
    generator = np.random.default_rng(seed)
    counts, ids = generator.integers(-1, 50, (rows, 13)), generator.integers(12, size=(rows, 26))
    labels = generator.random(rows) < 1 / (1 + np.exp(2.5 - 3 * (ids[:, 0] % 2) - counts[:, 0] / 25))
    lines = (
        "\t".join(
            [str(int(label)), *(str(count) if count % 7 else "" for count in numbers), *(f"{id:08x}" for id in names)]
        )
        for label, numbers, names in zip(labels, counts, ids + 0xA0, strict=True)
    )
    path.write_text("\n".join(lines) + "\n")
    return path


def libffm_like(path, rows, seed=0):
    """Rows omit and repeat fields. The label follows the sum of the values of odd ids."""
    generator = np.random.default_rng(seed)
    with path.open("w") as file:
        for _ in range(rows):
            ids = generator.integers(24, size=generator.integers(6))
            values = generator.uniform(0.5, 1, len(ids)).round(2)
            label = int((values * (ids % 2 - 0.5)).sum() > 0)
            print(label, *(f"{id % 3}:{id}:{value}" for id, value in zip(ids, values, strict=True)), file=file)
    return path
