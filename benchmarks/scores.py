"""The test scores on the pages of `din`, `sasrec`, `classify`, `bertsum` and `narrative`, by the commands shown there.

    JAGLINE_DATA=... python benchmarks/scores.py FOLDER [JOB ...]

The runs stay in FOLDER, so the script goes on where it was stopped. A JOB is the start of a name, such as `din`.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

BEAUTY, ITEMS = "--train amazon-beauty/sequences.txt.gz", "--items amazon-beauty/attributes.json"
RATINGS = "--train movielens/ratings.csv.gz"
DIGITS = "classify --train mnist/mnist_5k.csv.gz --test mnist/t10k-images-idx3-ubyte.gz"
STORIES = "narrative --train stories/train.tsv.gz --test stories/test.tsv.gz"
JOBS = {
    "din-beauty": f"din {BEAUTY} {ITEMS}",
    "din-beauty-base": f"din {BEAUTY} {ITEMS} --model base",
    "din-movielens": f"din {RATINGS}",
    "sasrec-beauty": f"sasrec {BEAUTY}",
    "sasrec-beauty-items": f"sasrec {BEAUTY} {ITEMS}",
    "sasrec-movielens": f"sasrec {RATINGS}",
    "classify-mnist": DIGITS,
    "classify-mnist-plain": f"{DIGITS} --augment none",
    "bertsum": "bertsum --train cnn/train.tar.gz --valid cnn/valid.tar.gz --test cnn/test.csv.gz",
    "narrative": STORIES,
    "narrative-no-graph": f"{STORIES} --layers 0",
}


def train(arguments: str, out: Path) -> dict:
    command = [sys.executable, "-m", "jagline", "train", *arguments.split(), "--out", str(out), "--json"]
    start = time.perf_counter()
    printed = subprocess.run(command, cwd=os.environ["JAGLINE_DATA"], stdout=subprocess.PIPE, check=True).stdout
    return json.loads(printed) | {"seconds": round(time.perf_counter() - start)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("jobs", nargs="*", default=[""])
    parser.add_argument("--seed", type=int, default=0)
    chosen = parser.parse_args()
    for name, arguments in JOBS.items():
        if name.startswith(tuple(chosen.jobs)):
            out = chosen.folder.resolve() / f"{name}-{chosen.seed}"
            if not (result := out.with_suffix(".json")).exists():
                result.write_text(json.dumps(train(f"{arguments} --seed {chosen.seed}", out)))
            print(name, result.read_text(), flush=True)


if __name__ == "__main__":
    main()
