"""Random images or texts of the shape that each reference model is known for, for benchmarks."""

from pathlib import Path

import numpy as np

from jagline.formats import write_table
from jagline.recipes.classify._options import Options
from jagline.util._errors import import_extra

_CLASSES = 10


def generate(folder: Path, options: Options, rows: int | None) -> list[Path]:
    return [write_examples(folder, options.model, rows)]


def write_examples(folder: Path, model: str, rows: int | None) -> Path:
    generator = np.random.default_rng(0)
    labels = np.arange(rows or (256 if model == "resnet50" else 2000)) % _CLASSES
    if model == "lstm":
        texts = [
            " ".join(f"w{word:.0f}" for word in 5000 ** generator.random(generator.integers(20, 400))) for _ in labels
        ]
        write_table(folder / "texts.csv", [{"text": texts, "label": labels}])
        return folder / "texts.csv"
    shape = {"resnet50": (256, 256, 3), "resnet32": (32, 32, 3), "vgg16": (32, 32, 3)}.get(model, (28, 28))
    for number, label in enumerate(labels):
        (folder / str(label)).mkdir(exist_ok=True)
        image = import_extra("PIL.Image", "images").fromarray(generator.integers(256, size=shape, dtype=np.uint8))
        image.save(folder / str(label) / f"{number}.png", compress_level=0)
    return folder
