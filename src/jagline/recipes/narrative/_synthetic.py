"""Made-up stories, for `bench`."""

import json
import random
from pathlib import Path

from jagline.recipes.narrative._design import LABELS, own_labels
from jagline.recipes.narrative._options import Options

_CHARACTERS = ("Mia", "Tom")
_WORDS = ("then", "but", "because", "she", "he", "won", "lost", "loved", "the", "game", "friend", "home")


def generate(folder: Path, options: Options, rows: int | None) -> list[Path]:
    """Stories of five sentences and two characters, with one label for each pair."""
    labels = LABELS.get(options.task or "plutchik", ()) if options.labels is None else own_labels(options.labels)
    rng, path = random.Random(0), folder / "stories.jsonl"
    with path.open("w") as file:
        for story in range(rows or 500):
            for line in range(1, 6):
                sentence = " ".join([rng.choice(_CHARACTERS), *rng.choices(_WORDS, k=rng.randint(5, 12))]) + "."
                for character in _CHARACTERS:
                    node = {"story": story, "line": line, "sentence": sentence, "character": character}
                    print(json.dumps(node | {"labels": rng.sample(labels, min(1, len(labels)))}), file=file)
    return [path]
