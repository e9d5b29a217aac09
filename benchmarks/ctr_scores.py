"""Test scores of the `ctr` recipe's defaults, with LightGBM beside them.

JAGLINE_DATA=... PYTHONPATH=.peers python benchmarks/ctr_scores.py [SET ...] [--seeds 3] [--only lightgbm]
"""

import argparse
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss, roc_auc_score

import jagline as jl

SETS: dict[str, dict[str, Any]] = {
    "criteo": {"suffix": "tsv.gz", "label": "label"},
    "census": {"suffix": "parquet", "label": "income", "ignore": ["never_married", "instance_weight"]},
    "context": {"suffix": "csv.gz", "label": "label", "ids": ["user", "item"]},
}
SPLITS = ("train", "valid", "test")


def files_of(name: str) -> dict[str, Path]:
    return {split: Path(os.environ["JAGLINE_DATA"], name, f"{split}.{SETS[name]['suffix']}") for split in SPLITS}


def with_jagline(name: str, seed: int) -> tuple[float, float]:
    options = {key: SETS[name][key] for key in ("label", "ignore") if key in SETS[name]}
    with tempfile.TemporaryDirectory() as folder:
        scores = jl.load(jl.train("ctr", **files_of(name), out=Path(folder, "run"), seed=seed, **options)).evaluate()
    return scores["auc"], scores["logloss"]


def with_lightgbm(name: str, seed: int) -> tuple[float, float]:
    """Untuned: a rate of 0.05, native categories, and early stopping on the validation rows."""
    import lightgbm

    rows = pd.concat({split: read(path) for split, path in files_of(name).items()})
    labels = rows.pop(SETS[name]["label"])
    rows = rows.drop(columns=SETS[name].get("ignore", []))
    rows = rows.astype(dict.fromkeys([*rows.select_dtypes(exclude="number"), *SETS[name].get("ids", [])], "category"))
    train, valid = (lightgbm.Dataset(rows.loc[split], labels.loc[split]) for split in SPLITS[:2])
    settings = {"objective": "binary", "metric": "auc", "learning_rate": 0.05, "seed": seed, "verbose": -1}
    model = lightgbm.train(settings, train, 5000, [valid], callbacks=[lightgbm.early_stopping(100, verbose=False)])
    scores = model.predict(rows.loc["test"])
    print(f"{name}: LightGBM's validation AUC is {model.best_score['valid_0']['auc']:.4f}")
    return roc_auc_score(labels.loc["test"], scores), log_loss(labels.loc["test"], scores)


def read(path: Path) -> pd.DataFrame:
    if path.name.endswith(".tsv.gz"):
        return pd.read_csv(path, sep="\t", names=["label", *(f"column_{number}" for number in range(39))])
    return pd.read_parquet(path) if path.suffix == ".parquet" else pd.read_csv(path)


def main() -> None:
    trainers = {"jagline": with_jagline, "lightgbm": with_lightgbm}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=list(SETS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", choices=trainers)
    arguments = parser.parse_args()
    for name in arguments.sets:
        for trainer in [arguments.only] if arguments.only else trainers:
            start = time.perf_counter()
            scores = np.array([trainers[trainer](name, seed) for seed in range(arguments.seeds)])
            (auc, loss), seconds = scores.mean(0), (time.perf_counter() - start) / len(scores)
            print(f"{name}, {trainer}: AUC {auc:.4f} {scores[:, 0].round(4)}, log loss {loss:.4f}, {seconds:.0f} s")


if __name__ == "__main__":
    main()
