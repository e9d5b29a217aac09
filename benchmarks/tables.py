"""The test scores and CPU seconds of `train ctr` with its defaults, with CatBoost and LightGBM beside it.

JAGLINE_DATA=... PYTHONPATH=.peers python benchmarks/tables.py [SET ...] [--seeds 3] [--only catboost] [--keep FILE]

The peers have their defaults, and stop early on the validation rows. Above 100,000 rows CatBoost has 400 trees at a
higher rate. The seconds count reading the files, training and scoring, but not importing the library.
"""

import argparse
import json
import os
import re
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from _table_sets import SPLITS, TUNED, UNSEEN, Table
from sklearn import metrics

Scores = dict[str, float]
_PATIENCE = 100
_MAIN = {"binary": "logloss", "classes": "logloss", "regression": "rmse", "ranking": "ndcg@10"}
_SECOND = {"binary": "auc", "classes": "accuracy", "regression": "mae", "ranking": "ndcg@10"}


def with_jagline(table: Table, paths: dict[str, Path], seed: int) -> Scores:
    import jagline as jl

    with tempfile.TemporaryDirectory() as folder:
        os.environ["JAGLINE_CACHE"] = str(Path(folder, "cache"))  # so that each seed packs the files
        run = jl.train("ctr", **paths, out=Path(folder, "run"), seed=seed, **table.options())
        scores = jl.load(run).evaluate() | {f"valid {name}": score for name, score in run.metrics.items()}
    return {name: float(score) for name, score in scores.items() if isinstance(score, float)}


def with_catboost(table: Table, paths: dict[str, Path], seed: int) -> Scores:
    import catboost

    rows, labels, groups = _split(table, paths, seed)
    ids = list(rows["train"].select_dtypes("category"))
    pools = {
        split: catboost.Pool(
            part.assign(**{name: part[name].cat.codes for name in ids}), labels[split], ids, group_id=groups[split]
        )
        for split, part in rows.items()
    }
    settings = {"iterations": 400, "learning_rate": 0.2} if len(rows["train"]) > 100_000 else {}
    kind = {"regression": catboost.CatBoostRegressor, "ranking": catboost.CatBoostRanker}
    model = kind.get(table.task, catboost.CatBoostClassifier)(
        **settings, random_seed=seed, thread_count=_cores(), allow_writing_files=False, verbose=False
    )
    model.fit(pools["train"], eval_set=pools["valid"], early_stopping_rounds=_PATIENCE)
    predict = getattr(model, "predict_proba", model.predict)
    return _scores(table, {split: predict(pools[split]) for split in SPLITS[1:]}, labels, groups)


def with_lightgbm(table: Table, paths: dict[str, Path], seed: int) -> Scores:
    import lightgbm

    rows, labels, groups = _split(table, paths, seed)
    kind = {"regression": lightgbm.LGBMRegressor, "ranking": lightgbm.LGBMRanker}
    model = kind.get(table.task, lightgbm.LGBMClassifier)(
        n_estimators=5000, learning_rate=0.05, random_state=seed, n_jobs=_cores(), verbose=-1
    )
    how: dict[str, Any] = {"callbacks": [lightgbm.early_stopping(_PATIENCE, verbose=False)]}
    if table.group:
        how |= {"group": np.bincount(groups["train"]), "eval_group": [np.bincount(groups["valid"])], "eval_at": [10]}
    model.fit(rows["train"], labels["train"], eval_X=rows["valid"], eval_y=labels["valid"], **how)
    predict = getattr(model, "predict_proba", model.predict)
    return _scores(table, {split: predict(rows[split]) for split in SPLITS[1:]}, labels, groups)


def _split(table: Table, paths: dict[str, Path], seed: int) -> tuple[dict[str, Any], ...]:
    """Each split's inputs, labels and groups."""
    rows = pd.concat(table.frames(paths, seed))
    if table.group:  # the peers want each group's rows together
        rows = rows.sort_values(table.group, kind="stable")
    labels = rows.pop(table.label)
    if table.task in ("binary", "classes"):
        labels = labels.astype("category").cat.codes
    groups = rows.pop(table.group) if table.group else None
    for name in rows.select_dtypes(exclude="number"):
        if rows[name].astype(str).str.match(r"\d{4}-\d\d-\d\d").all():
            rows[name] = pd.to_datetime(rows[name], utc=True).astype("int64")
    ids = [name for name in rows if re.fullmatch(table.ids, name) or not pd.api.types.is_numeric_dtype(rows[name])]
    rows = rows.astype(dict.fromkeys(ids, "category"))
    return (
        {split: rows.loc[split] for split in SPLITS},
        {split: labels.loc[split].to_numpy() for split in SPLITS},
        {split: None if groups is None else pd.factorize(groups.loc[split])[0] for split in SPLITS},
    )


def _scores(table: Table, predicted: dict[str, Any], labels: dict[str, Any], groups: dict[str, Any]) -> Scores:
    found = {}
    for split, prefix in (("valid", "valid "), ("test", "")):
        scores, truth = predicted[split], labels[split]
        if table.task == "ranking":
            own = {"ndcg@10": _ndcg(scores, truth, groups[split])}
        elif table.task == "regression":
            own = {"rmse": metrics.root_mean_squared_error(truth, scores), "mae": np.abs(truth - scores).mean()}
            own |= {"mean_score": scores.mean(), "mean_label": truth.mean()}
        else:
            own = {"logloss": metrics.log_loss(truth, scores), "accuracy": (scores.argmax(1) == truth).mean()}
            own |= {"auc": metrics.roc_auc_score(truth, scores[:, 1])} if table.task == "binary" else {}
        found |= {prefix + name: float(score) for name, score in own.items()}
    return found


def _ndcg(scores: np.ndarray, grades: np.ndarray, groups: np.ndarray) -> float:
    parts = pd.DataFrame({"gain": 2.0**grades - 1, "score": scores}).groupby(groups)
    each = [
        metrics.ndcg_score([part.gain], [part.score], k=10) if part.gain.any() and len(part) > 1 else 1
        for _, part in parts
    ]
    return float(np.mean(each))


def _cores() -> int:
    return len(os.sched_getaffinity(0))


TRAINERS = {"jagline": with_jagline, "catboost": with_catboost, "lightgbm": with_lightgbm}


def measure(name: str, trainer: str, seed: int) -> dict[str, Any]:
    __import__("torch" if trainer == "jagline" else trainer)
    table = (TUNED | UNSEEN)[name]
    with tempfile.TemporaryDirectory() as folder:
        paths = table.paths(Path(folder))
        start = time.process_time()
        scores = TRAINERS[trainer](table, paths, seed)
    return {"set": name, "trainer": trainer, "seed": seed, "seconds": time.process_time() - start} | scores


def shown(results: list[dict[str, Any]]) -> str:
    means = pd.DataFrame(results).groupby(["set", "trainer"]).mean()
    lines = ["| Table | Score | jagline | CatBoost | LightGBM | Against CatBoost | CPU seconds, in that order |"]
    lines.append("|---" * 7 + "|")
    for name, table in (TUNED | UNSEEN).items():
        if name in means.index:
            own, (main, second) = means.loc[name].reindex(TRAINERS), (_MAIN[table.task], _SECOND[table.task])
            cells = [f"{row[main]:.5g}" + f" ({row[second]:.4g})" * (main != second) for _, row in own.iterrows()]
            gap, seconds = own[main].iloc[0] / own[main].iloc[1] - 1, " / ".join(f"{each:.0f}" for each in own.seconds)
            score = main + f" ({second})" * (main != second)
            lines.append(f"| {name} | {score} | {' | '.join(cells)} | {gap:+.1%} | {seconds} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=[*TUNED, *UNSEEN])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", choices=TRAINERS, action="append")
    parser.add_argument("--keep", type=Path, help="Add each result to this file, and skip those that it has.")
    arguments = parser.parse_args()
    kept = arguments.keep or Path(os.devnull)
    results = list(map(json.loads, kept.read_text().splitlines())) if kept.exists() else []
    done = {(each["set"], each["trainer"], each["seed"]) for each in results}
    for name in arguments.sets:
        for trainer in arguments.only or TRAINERS:
            for seed in range(arguments.seeds):
                if (name, trainer, seed) not in done:
                    results.append(measure(name, trainer, seed))
                    with kept.open("a") as file:
                        print(json.dumps(results[-1]), file=file)
    print(shown([each for each in results if each["set"] in arguments.sets]))


if __name__ == "__main__":
    main()
