"""Every recipe with its defaults, from a raw file to one request, on the public samples in JAGLINE_DATA.

Each figure stands beside a limit or a peer from the same process:

- Packing: its seconds, and their ratio to pandas' for reading the file and numbering each column's values.
- Training: the rate of the steps after a warm-up, and its share of the limit. That is the rate at which the step's
  matrix products and convolutions alone would go, if all were as fast as a large square product. torch counts them,
  and so misses those inside jagline's own kernels.
- `eval`, `predict` and one request: the rate or time after start-up, and the share of it that is spent in the model.
- Start-up: a new process that predicts one row, and its ratio to a process that only imports torch.

The text recipes' encoders are downloaded.
"""

import contextlib
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple
from unittest import mock

import pandas as pd
from _page import options, publish, rounded
from _timing import best_product_rate
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import jagline as jl
from jagline.cli import main as jagline
from jagline.pipeline._packing import prepare
from jagline.pipeline._recipe import Data, find_recipe

TRAINING_SECONDS, WARM_UP, REQUESTS, SCORED_EVENTS = 3, 3, 20, 2000
SHOP_COLUMNS = {"CustomerID": "user", "StockCode": "item", "InvoiceDate": "time"}


class Case(NamedTuple):
    recipe: str
    file: str
    rows: int | None = None  # how many of the file's first rows are used
    request: dict[str, Any] | None = None  # by default the first row
    settings: Mapping[str, Any] = MappingProxyType({})


CASES = [
    Case("ctr", "amazon-access/train.csv.gz", settings={"label": "ACTION"}),
    Case("ctr", "census/train.parquet", settings={"label": "income"}),
    Case("din", "movielens/ratings.csv.gz", request={"history": [1, 3, 6], "item": 47}),
    Case("din", "online-retail/transactions.parquet", request={"history": ["85123A", "71053"], "item": "22752"}),
    Case("sasrec", "movielens/ratings.csv.gz", request={"history": [1, 3, 6]}),
    Case("sasrec", "online-retail/transactions.parquet", request={"history": ["85123A", "71053"]}),
    Case("classify", "mnist/mnist_5k.csv.gz", request={"pixels": [0, 255] * 392}),
    Case("bertsum", "cnn/test.csv.gz", 60),
    Case("narrative", "stories/train.tsv.gz", 600),
]


def seconds_of(work: Callable[[], Any]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def read(path: Path) -> pd.DataFrame:
    if path.suffix == ".parquet":
        return pd.read_parquet(path)
    return pd.read_csv(path, sep="\t" if ".tsv" in path.suffixes else ",", header=None if "mnist" in path.name else 0)


@contextlib.contextmanager
def in_the_model() -> Iterator[list[float]]:
    """The list's sum is the time of the outermost calls to modules. torch's hooks would switch some kernels off."""
    call, depth = nn.Module.__call__, 0
    spent: list[float] = []

    def timed(*arguments: Any, **named: Any) -> Any:
        nonlocal depth
        depth, started = depth + 1, time.perf_counter()
        result = call(*arguments, **named)
        depth -= 1
        spent.append(0 if depth else time.perf_counter() - started)
        return result

    with mock.patch.object(nn.Module, "__call__", timed):
        yield spent


class Steps:
    """A callback that counts the last warm-up step's arithmetic, times the later steps, and ends the run."""

    def __init__(self) -> None:
        self.counter, self.times = FlopCounterMode(display=False), [time.perf_counter()]
        self.events = ["step"]

    def __call__(self, event: jl.Event) -> None:
        if event.step == WARM_UP - 1:
            self.counter.__enter__()
        elif event.step == WARM_UP:
            self.counter.__exit__(None, None, None)
        self.times.append(time.perf_counter())
        if event.step > WARM_UP + 2 and self.times[-1] - self.times[WARM_UP] > TRAINING_SECONDS:
            event.stop()

    @property
    def seconds(self) -> float:
        """The median leaves out the steps that a validation follows."""
        return statistics.median(b - a for a, b in zip(self.times[WARM_UP:], self.times[WARM_UP + 1 :], strict=False))


def command(*arguments: Any) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert jagline(list(map(str, arguments))) == 0
    return out.getvalue()


def measure(case: Case, folder: Path) -> list[str]:
    path, run = Path(os.environ["JAGLINE_DATA"], case.file), folder / "run"
    frame = read(path)[: case.rows]
    if "CustomerID" in frame:  # a quarter of the shop's purchases have no customer
        frame = frame[list(SHOP_COLUMNS)].rename(columns=SHOP_COLUMNS).dropna()
        frame.to_parquet(path := folder / path.name, index=False)
    if case.rows:
        frame.to_csv(path := folder / path.name, sep="\t" if ".tsv" in path.suffixes else ",", index=False)
    recipe = find_recipe(case.recipe)

    def pack(cache: str) -> None:
        os.environ["JAGLINE_CACHE"] = str(folder / cache)
        prepare(recipe, Data(train=[str(path)], hold_out=True), recipe.Options(**case.settings))

    pack("warm-up")
    packing, pandas = seconds_of(partial(pack, "cache")), seconds_of(lambda: read(path).apply(pd.factorize))
    cells = [f"`{case.recipe}`", f"{Path(case.file).parent}, {len(frame):,}", f"{packing:.2f} ({packing / pandas:.1f})"]

    trained = jl.train(case.recipe, train=path, out=run, callbacks=[steps := Steps()], device="cpu", **case.settings)
    batch = trained.loader().batch_at(WARM_UP)
    limit = steps.counter.get_total_flops() / best_product_rate()
    cells.append(f"{rounded([len(next(iter(batch.values()))) / steps.seconds])} ({limit / steps.seconds:.0%})")

    if is_log := case.recipe in ("din", "sasrec"):  # the run's own test split is evaluated, and some users are scored
        frame[:: len(frame) // SCORED_EVENTS].to_parquet(path := folder / "some.parquet")
    for name, flags in (("eval", [] if is_log else [path]), ("predict", [path, "--out", folder / "scores.parquet"])):
        os.environ["JAGLINE_CACHE"] = str(folder / name)
        with in_the_model() as spent:
            seconds = seconds_of(partial(command, name, run, *flags))
        cells.append(f"{seconds:.2f} ({sum(spent) / seconds:.0%})")

    model, request = jl.load(run), case.request or json.loads(frame[:1].to_json(orient="records"))[0]
    model.predict(request)
    seconds = statistics.median(seconds_of(partial(model.predict, request)) for _ in range(REQUESTS))
    with in_the_model() as spent:
        watched = seconds_of(lambda: [model.predict(request) for _ in range(REQUESTS)])
    cells.append(f"{seconds * 1000:.1f} ({sum(spent) / watched:.0%})")

    script = "import json, sys, jagline; jagline.load(sys.argv[1]).predict(json.loads(sys.argv[2]))"
    ours, bare = (
        seconds_of(partial(subprocess.run, [sys.executable, "-c", code, run, json.dumps(request)], check=True))
        for code in (script, "import torch")
    )
    return [*cells, f"{ours:.1f} ({ours / bare:.1f})"]


def main() -> None:
    parser = options(__doc__, rounds=1)
    parser.add_argument("only", nargs="*", help="recipes or folders of data; by default all")
    chosen, rows = parser.parse_args(), []
    for case in CASES:
        if not chosen.only or {case.recipe, str(Path(case.file).parent)} & set(chosen.only):
            with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
                rows.append(measure(case, Path(folder)))
            print(*rows[-1], sep="  ", file=sys.stderr)
    header = ["Recipe", "Data, rows", "Packing, s", "Training, rows/s", "`eval`, s", "`predict`, s", "One request, ms"]
    publish("overview", [*header, "Start-up, s"], rows, write=chosen.write)


if __name__ == "__main__":
    main()
