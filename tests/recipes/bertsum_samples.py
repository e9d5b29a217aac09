"""Made-up documents whose summary is the one sentence that has key words."""

import json
import random

FILLER = ["harbour", "boat", "rope", "wind", "gull", "tide", "sand", "pier", "net", "sail", "mast", "wave"]
KEYS = ["mayor", "budget", "vote", "council", "plan", "tax", "law", "court"]
WORDS = [*FILLER, *KEYS]


def sentence(rng, words=FILLER):
    return " ".join(rng.choices(words, k=rng.randint(6, 9))).capitalize() + "."


def documents(count, seed=0, sentences=5, key_at=None):
    rng = random.Random(seed)
    rows = []
    for _ in range(count):
        lines = [sentence(rng) for _ in range(sentences)]
        place = rng.randrange(sentences) if key_at is None else key_at
        lines[place] = sentence(rng, KEYS)
        rows.append({"text": " ".join(lines), "summary": lines[place]})
    return rows


def story(row):
    return f"{row['text']}\n\n@highlight\n\n{row['summary']}\n"


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
