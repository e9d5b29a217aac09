"""What the benchmarks share: their options, rounds in which the methods take turns, and the manual's tables."""

import argparse
import re
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"


def options(doc: str | None, *, rounds: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument("--write", action="store_true", help=f"put the result in docs/{PAGE.name}")
    return parser


def take_turns(methods: Mapping[str, Callable[[], T]], rounds: int) -> dict[str, list[T]]:
    results = [[method() for method in methods.values()] for _ in range(rounds)]
    return {name: list(found) for name, found in zip(methods, zip(*results, strict=True), strict=True)}


def ratio(these: Sequence[float], those: Sequence[float]) -> str:
    """The median and range of the rounds' own ratios, from which a machine's slow drift cancels."""
    ratios = [this / that for this, that in zip(these, those, strict=True)]
    digits = 2 if statistics.median(ratios) < 10 else 0
    return f"{statistics.median(ratios):.{digits}f} ({min(ratios):.{digits}f} to {max(ratios):.{digits}f})"


def rounded(values: Sequence[float]) -> str:
    return f"{float(f'{statistics.median(values):.3g}'):,.0f}"


def publish(name: str, header: Sequence[str], rows: Iterable[Sequence[str]], *, write: bool) -> None:
    """Print a table and, with `write`, put it in place of the one below the page's comment `<!-- name -->`."""
    lines = [f"| {' | '.join(row)} |\n" for row in (header, *rows)]
    table = "".join([lines[0], "|---" * len(header) + "|\n", *lines[1:]])
    print(table)
    if write:
        mark = f"<!-- {name} -->\n"
        text, found = re.subn(rf"{mark}(\|.*\n)*", lambda _: mark + table, PAGE.read_text())
        if not found:
            raise SystemExit(f"{PAGE} has no line {mark}")
        PAGE.write_text(text)


def publish_rates(name: str, rates: Mapping[str, Sequence[float]], *, write: bool) -> None:
    """The first method is jagline's."""
    ours = next(iter(rates.values()))
    rows = [(method, rounded(found), "" if found is ours else ratio(ours, found)) for method, found in rates.items()]
    publish(name, ("Method", "Rows/s", "jagline's rate over it"), rows, write=write)
