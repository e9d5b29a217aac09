"""Benchmark results on disk: saving, comparing and plotting them. The command imports this without torch."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jagline.util._errors import JaglineError, import_extra
from jagline.util._files import dump_json, output_file, read_versioned

_VERSION = 1
_SAME_JOB = ("mode", "workers", "servers", "batch_size", "token_budget", "steps", "rows")

BenchResult = Mapping[str, Any]


def as_document(results: Sequence[BenchResult]) -> dict[str, Any]:
    """One result's fields at the top, or a sweep's under `sweep`."""
    header = {"format": "jagline-bench", "version": _VERSION}
    return header | (dict(results[0]) if len(results) == 1 else {"sweep": list(results)})


def write_results(path: Path, results: Sequence[BenchResult]) -> None:
    with output_file(path) as partial:
        dump_json(partial, as_document(results))


def read_results(path: Path) -> list[BenchResult]:
    document = read_versioned(path, "bench", _VERSION)
    return document.get("sweep", [document])


def regressions(
    old: Sequence[BenchResult], new: Sequence[BenchResult], *, slower: float, worse: float
) -> Iterator[str]:
    """A message for each rate that fell by more than the share `slower`, or loss that rose by more than `worse`."""
    if len(old) != len(new):
        raise JaglineError(f"the earlier benchmark has {len(old)} results, and this one {len(new)}")
    for before, now in zip(old, new, strict=True):
        for name in _SAME_JOB:
            if before[name] != now[name]:
                raise JaglineError(
                    f"the earlier benchmark is of another job: {name} was {before[name]}, now {now[name]}"
                )
        where = f" ({_label(now)}, {now['workers']} workers)" if len(new) > 1 else ""
        if now["rows_per_second"] < before["rows_per_second"] * (1 - slower):
            yield f"the rate fell from {before['rows_per_second']:,.0f} to {now['rows_per_second']:,.0f} rows/s{where}"
        loss = math.inf if now["loss"] is None else now["loss"]
        if before["loss"] is not None and loss > before["loss"] + abs(before["loss"]) * worse:
            yield f"the loss rose from {before['loss']:.6g} to {loss:.6g}{where}"


def figure_type(path: Path) -> Any:
    """matplotlib's Figure class. A sweep calls this first, so that a wrong suffix or a missing extra fails early."""
    if path.suffix.lower() not in (".svg", ".png", ".pdf"):
        raise JaglineError(f"--plot takes an .svg, .png or .pdf file, not {path}")
    return import_extra("matplotlib.figure", "plot").Figure


def plot(path: Path, results: Sequence[BenchResult]) -> None:
    """The rate against the workers, or against the batch size if the workers do not vary."""
    across = "workers" if len({result["workers"] for result in results}) > 1 else "batch_size"
    lines: dict[str, list[BenchResult]] = {}
    for result in results:
        lines.setdefault(_label(result) if across == "workers" else f"{result['servers']} servers", []).append(result)
    figure = figure_type(path)(layout="constrained")
    axes = figure.subplots()
    for label, points in lines.items():
        places = [point[across] or point["token_budget"] for point in points]
        axes.plot(places, [point["rows_per_second"] for point in points], "o-", label=label)
        axes.fill_between(places, *zip(*(point["spread"] for point in points), strict=True), alpha=0.2)
        axes.set_xticks(places)
    axes.set(xlabel=across.replace("_", " "), ylabel="rows/s", ylim=0)
    axes.legend()
    with output_file(path) as partial:
        figure.savefig(partial, format=path.suffix[1:].lower())


def _label(result: BenchResult) -> str:
    size = f"batches of {result['batch_size']}" if result["batch_size"] else f"a budget of {result['token_budget']}"
    return size + (f", {result['servers']} servers" if result["servers"] else "")
