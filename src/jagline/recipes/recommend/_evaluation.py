"""Scoring a window: the whole funnel, each source alone, and the choice between the ranker and those."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

import jagline as jl
from jagline.interactions._windows import hits_in, users_of
from jagline.loading._memory_store import MemoryStore
from jagline.pipeline._continuing import weights_id
from jagline.pipeline._scorer import Scorer
from jagline.recipes.panels import Bars, Panel, Sample, Table
from jagline.recipes.recommend._options import Scoring
from jagline.recipes.recommend._sources import VERSION
from jagline.remote._cache import temporary_folder
from jagline.runs._folder import replace_attachment
from jagline.runs._layout import WEIGHTS
from jagline.runs._run import HOW_TO_FINISH
from jagline.util._estimates import interval, mean_of
from jagline.util._files import read_versioned, write_json
from jagline.util._messages import say, say_progress

ORDER, RANKER = "order.json", "ranker"
_MOST_USERS = 10_000  # for the choice of the order, and for the report; they are in random order


def funnel_scores(scorer: Any, requests: Any, order: str, top: int) -> dict[str, Any]:
    """Means over the users. A relevant item that could not have been recommended counts as a miss."""
    funnel, found, ndcg, recall = requests.funnel, defaultdict(list), f"ndcg@{top}", f"recall@{top}"
    is_shown, order = np.zeros(funnel.width, bool), funnel.usable(order)
    for users, candidates in funnel.in_parts(requests.store.batches(), top):
        pairs, relevant = candidates.pairs, users["relevant"].value_lengths().to_numpy()
        hits, reach = hits_in(pairs, users, funnel.catalog), np.minimum(relevant, top)
        ideal = np.cumsum(1 / np.log2(np.arange(reach.max()) + 2))[reach - 1]
        found["is_new"].append(funnel.events.find(users["group"].to_numpy().view(np.uint64)) < 0)
        found["candidate_recall"].append(np.bincount(pairs.rows, hits, len(users)) / relevant)
        for name in (RANKER, *candidates.scores):
            best = candidates.best(scorer.task.scores_of(scorer, candidates, name), top)
            owners, ranks, gains = best.row_ids, best.positions, hits[best.values]
            found[f"{name}_{ndcg}"].append(np.bincount(owners, gains / np.log2(ranks + 2), len(users)) / ideal)
            found[f"{name}_{recall}"].append(np.bincount(owners, gains, len(users)) / relevant)
            is_shown[pairs.columns[best.values]] |= name == order
    values = {name: np.concatenate(parts) for name, parts in found.items()}
    is_new, own = values.pop("is_new"), {name: values[f"{order}_{name}"] for name in (ndcg, recall)}
    result: dict[str, Any] = {"users": len(is_new)} | {name: mean_of(each) for name, each in own.items()}
    coverage = float(is_shown.sum() / max(1, funnel.filters.is_allowed.sum()))
    result |= _ends(recall, result[recall]) | {"order": order, "coverage": coverage}
    for kind, mask in {"new_users": is_new, "known_users": ~is_new}.items():
        result[kind] = int(mask.sum())
        if mask.any():  # as plain numbers, since two models that are compared need not agree on who is new
            means = {f"{kind}_{name}": mean_of(each[mask]) for name, each in own.items()}
            result |= {name: float(each) for name, each in means.items()} | _ends(*next(iter(means.items())))
    return result | {name: mean_of(each) for name, each in values.items()}


def _ends(name: str, estimate: Any) -> dict[str, float]:
    low, high = interval(estimate)
    return {f"{name}_low": float(np.fmax(low, 0)), f"{name}_high": float(np.fmin(high, 1))}


def choose_order(run: jl.Run, model: Any, device: str) -> None:
    """Record in the run whether the ranker or a single source is to order the candidates."""
    task: Any = (scorer := Scorer(run, Scoring(device=device, checkpoint="best"), model)).task
    users = MemoryStore(users_of(task.events.between(*(window := task.record["validation"])))[:_MOST_USERS])
    say_progress(f"comparing the ranker with each source, on {len(users):,} users")
    scores = _by_order(funnel_scores(scorer, task.window(task.events, window, users), RANKER, 10))
    best = max(list(scores)[1:], key=scores.__getitem__)
    order = RANKER if scores[RANKER] > scores[best] else best
    say(
        f"on validation, the ranker has an NDCG@10 of {scores[RANKER]:.4f} and the best source, {best}, of "
        f"{scores[best]:.4f}, so the ranker is {'used' if order == RANKER else f'not used: {best} orders the lists'}"
    )
    with temporary_folder() as folder:
        content = {"order": order, "scores": scores, "model": weights_id(run)}
        write_json(folder / ORDER, {"format": "jagline-order", "version": VERSION} | content)
        replace_attachment(run.path, run._config, ORDER, folder / ORDER)
    run._config = jl.Run(run.path)._config


def read_order(run: jl.Run, checkpoint: Any = None) -> dict[str, Any]:
    """A run that has not finished has made no choice yet, so the user must ask for a `checkpoint` of its ranker."""
    saved = read_versioned(run.path / ORDER, "order", VERSION) if (run.path / ORDER).exists() else {}
    is_export = not (run.path / WEIGHTS).exists()
    if checkpoint is None and not is_export and not (saved and saved.get("model") in (None, weights_id(run))):
        raise jl.JaglineError(
            f"{run.url or run.path} is unfinished: its ranker has not been compared with the sources. {HOW_TO_FINISH}"
        )
    return saved or {"order": RANKER}


def _by_order(scores: dict[str, Any]) -> dict[str, Any]:
    """The NDCG@10 of the ranker, and then of each source."""
    names = [name for name in scores if name.endswith("_ndcg@10") and "_users_" not in name]
    return {name.removesuffix("_ndcg@10"): scores[name] for name in names}


def panels(sample: Sample) -> Iterator[Panel]:
    task: Any = (scorer := Scorer(sample.run, Scoring(device=sample.device), sample.model)).task
    requests = task.encoded(sample.store)
    requests = replace(
        requests, store=(some := MemoryStore(pa.Table.from_batches(requests.store.batches())[:_MOST_USERS]))
    )
    valid, test = read_order(sample.run)["scores"], funnel_scores(scorer, requests, task.order, 10)
    for name in valid:
        test |= _ends(f"{name}_ndcg@10", test[f"{name}_ndcg@10"])

    def cells(name: str) -> list[Any]:
        shown = (f"{name}_{each}" for each in ("ndcg@10", "ndcg@10_low", "ndcg@10_high", "recall@10"))
        return [round(float(test[each]), 4) if each in test else None for each in shown]

    columns = ["ndcg@10", "95% from", "to", "recall@10"]
    yield Table(
        title="The ranker, and each source alone",
        note=f"On {len(some):,} users. Validation chose `{task.order}` to order the lists.",
        columns=["order", *columns, "ndcg@10 on validation"],
        rows=[[name, *cells(name), round(score, 4)] for name, score in valid.items()],
    )
    rows = [[kind, test[f"{kind}_users"], *cells(f"{kind}_users")] for kind in ("new", "known")]
    yield Table(title="New and known users", columns=["users", "count", *columns], rows=rows)
    shares = {
        "relevant items among the candidates": float(test["candidate_recall"]),
        "relevant items in the top ten": float(test["recall@10"]),
        "items that are shown to anyone": test["coverage"],
    }
    yield Bars(title="The funnel", bars=list(shares.items()), percent=True)
