"""Training speed of the din recipe and of DeepCTR-Torch's DIN, on the same examples and with the same sizes.

    pip install --no-deps --target PEERS deepctr-torch==0.3.0    # it also needs requests and scikit-learn
    PYTHONPATH=PEERS unshare -n python benchmarks/din.py sequences.txt.gz attributes.json

DeepCTR-Torch asks the internet for its newest version on import, so this refuses to run where there is a network
(without root, use `unshare -rn`). With --popularity it only scores the test rows by their items' training counts.

A row is one example: a history of up to 50 items, a candidate and a label. Both models have item and category vectors
of width 32, one category an item (all that DeepCTR-Torch's DIN takes), softmax attention through 80 and 40 units and
hidden layers of 80 and 40, and train by Adam on batches of 1,024 examples. jagline is timed twice: as it trains on a
log, where a positive and its negative share a history, and on the peer's very rows, where they do not. Its time covers
fetching histories and drawing negatives; the peer gets padded arrays in memory, and its L2 penalty is switched off.
"""

import argparse
import contextlib
import io
import socket
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from _timing import WARM_UP, Seconds, time_jagline
from sklearn.metrics import roc_auc_score

import jagline as jl
from jagline.interactions._catalog import Catalog, TableRows
from jagline.interactions._histories import HistoryRows, fetch, prefixes
from jagline.interactions._lists import Lists, positions_in
from jagline.interactions._split import untouched
from jagline.pipeline._packing import prepare
from jagline.recipes import Data, Setup
from jagline.recipes.din import recipe

EXAMPLES_PER_STEP, LONGEST, DIM, HIDDEN = 1024, 50, 32, (80, 40)


def draw_examples(setup: Setup, count: int) -> dict[str, Any]:
    """Training rows at random, half of them with a negative in place of their target."""
    rng, histories = np.random.default_rng(0), HistoryRows.of(setup.test).histories
    rows = jl.take(setup.train, rng.integers(0, len(setup.train), count))
    users, positions = rows["history"].numpy(), rows["position"].numpy().astype(np.int64)
    whole = prefixes(histories.store, users)
    negatives = untouched([whole], np.arange(count), rng.random((count, 1)), len(histories.catalog))[:, 0]
    labels = np.arange(count) % 2
    lengths = np.minimum(positions, LONGEST)
    entries = np.repeat(whole.starts + positions - lengths, lengths) + positions_in(lengths)
    return {
        "history": Lists(whole.values[entries], lengths),
        "item": np.where(labels, whole.values[whole.starts + positions], negatives),
        "label": labels.astype(np.float32),
        "catalog": histories.catalog,
    }


def as_table(examples: dict[str, Any], path: Path) -> Path:
    ids, history = examples["catalog"].ids, examples["history"]
    lists = pa.ListArray.from_arrays(history.to_arrow().offsets, ids.take(history.values))
    jl.formats.write_table(path, [{"history": lists, "item": ids.take(examples["item"]), "label": examples["label"]}])
    return path


def time_deepctr(examples: dict[str, Any], activation: str, steps: int) -> Seconds:
    from deepctr_torch.inputs import SparseFeat, VarLenSparseFeat
    from deepctr_torch.models.din import DIN

    catalog: Catalog = examples["catalog"]
    lists = TableRows.of(catalog, catalog).categories
    category_of = np.zeros(len(catalog) + 1, np.int64)
    category_of[1 + lists.row_ids] = 1 + lists.values
    history = np.zeros((len(examples["item"]), LONGEST), np.int64)
    history[examples["history"].row_ids, positions_in(examples["history"].lengths)] = 1 + examples["history"].values
    inputs = {
        "item": 1 + examples["item"],
        "category": category_of[1 + examples["item"]],
        "hist_item": history,
        "hist_category": category_of[history],
        "length": examples["history"].lengths,
    }
    sizes = {"item": len(catalog) + 1, "category": len(catalog.category_names) + 1}
    columns = [SparseFeat(name, size, DIM) for name, size in sizes.items()] + [
        VarLenSparseFeat(SparseFeat(f"hist_{name}", size, DIM, embedding_name=name), LONGEST, length_name="length")
        for name, size in sizes.items()
    ]
    model = DIN(
        columns,
        list(sizes),
        dnn_hidden_units=HIDDEN,
        dnn_activation=activation,
        att_hidden_size=HIDDEN,
        att_activation=activation,
        att_weight_normalization=True,
        l2_reg_embedding=0,
    )
    model.compile(torch.optim.Adam(model.parameters(), fused=True), "binary_crossentropy")

    def fit(count: int) -> None:
        rows = slice(count * EXAMPLES_PER_STEP)
        with contextlib.redirect_stdout(io.StringIO()):
            some = {name: column[rows] for name, column in inputs.items()}
            model.fit(some, examples["label"][rows], batch_size=EXAMPLES_PER_STEP, verbose=0)

    fit(WARM_UP)
    started = Seconds.now()
    fit(steps)
    return Seconds.now().per_step(started, steps)


def compare(log: Path, items: Path, activation: str, steps: int, rounds: int) -> None:
    hidden = ",".join(map(str, HIDDEN))
    plain = {"no_product": True, "no_recency": True, "item_dropout": 0.0, "negatives": 1, "sample_history": 0}
    sizes = {"dim": DIM, "hidden": hidden, "attention_hidden": hidden, "max_history": LONGEST}
    options = recipe.Options(items=items, categories="last", activation=activation, **plain, **sizes)
    on_log = prepare(recipe, Data(train=[str(log)]), options)
    examples = draw_examples(on_log, steps * EXAMPLES_PER_STEP)
    with tempfile.TemporaryDirectory() as folder:
        table = as_table(examples, Path(folder) / "rows.parquet")
        on_rows = prepare(recipe, Data(train=[str(table)]), options)
    timers: dict[str, Callable[[], Seconds]] = {
        "DeepCTR-Torch": partial(time_deepctr, examples, activation, steps),
        "jagline, the same rows": partial(time_jagline, on_rows, batch_size=EXAMPLES_PER_STEP, steps=steps),
        "jagline, from the log": partial(time_jagline, on_log, batch_size=EXAMPLES_PER_STEP // 2, steps=steps),
    }
    spans = [{name: timer() for name, timer in timers.items()} for _ in range(rounds)]
    print(
        f"{activation}, {torch.get_num_threads()} threads, {examples['history'].lengths.mean():.1f} items in an "
        f"average history; the median of {rounds} rounds of {steps} steps"
    )
    medians = {name: Seconds.median(each[name] for each in spans) for name in timers}
    peer = medians["DeepCTR-Torch"]
    for name, (wall, processor) in medians.items():
        print(
            f"{name:24}{EXAMPLES_PER_STEP / wall:9,.0f} rows/s ({peer.wall / wall:.1f} times)"
            f"{EXAMPLES_PER_STEP / processor:11,.0f} rows per processor second ({peer.processor / processor:.1f} times)"
        )


def score_popularity(log: Path) -> None:
    setup = prepare(recipe, Data(train=[str(log)]), recipe.Options())
    histories = HistoryRows.of(setup.test).histories
    train, test = (jl.take(store, np.arange(len(store))) for store in (setup.train, setup.test))
    stored = fetch(histories.store, np.arange(len(histories.store)), "items")
    targets = stored.values[stored.starts[train["history"].numpy()] + train["position"].numpy()]
    scores = np.bincount(targets, minlength=len(histories.catalog))[test["item"].numpy()]
    per_user = (1 + np.sign(scores[::2] - scores[1::2]).mean()) / 2
    print(f"popularity: AUC {roc_auc_score(test['label'], scores):.4f}, per-user AUC {per_user:.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("log", type=Path)
    parser.add_argument("items", type=Path, nargs="?")
    parser.add_argument("--activation", choices=["sigmoid", "prelu", "dice"], default="prelu")
    parser.add_argument("--steps", type=int, default=40, help="timed steps in each round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--popularity", action="store_true", help="score the popularity baseline in place of timing")
    options = parser.parse_args()
    if options.popularity:
        score_popularity(options.log)
    elif options.items is None:
        parser.error("timing needs the items' categories")
    elif any(name != "lo" for _, name in socket.if_nameindex()):
        parser.error("DeepCTR-Torch calls out on import; run this under `unshare -n`")
    else:
        compare(options.log, options.items, options.activation, options.steps, options.rounds)


if __name__ == "__main__":
    main()
