"""Lines as the shapes of a chart. Places are percentages of the plot, so that it stretches and its text does not."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from jagline.tools._report._numbers import Axis, readable

_STRETCHES = 300  # about one for each pixel
_PROBES = 40
_MOST_DOTS = 20


@dataclass(frozen=True)
class Line:
    """`x` rises, and `y` is NaN where the line breaks. `ringed` is the x of a point to single out."""

    name: str
    x: np.ndarray
    y: np.ndarray
    colour: int
    ringed: float | None = None


class Shape(NamedTuple):
    name: str
    colour: int
    path: str
    dots: str
    ring: tuple[float, float] | None


class Reading(NamedTuple):
    """A line's value under the pointer. `at` is its x, if that is not the probe's."""

    name: str
    colour: int
    value: str
    at: str


class Probe(NamedTuple):
    """A strip of the plot that shows its readings on hover. `anchor` is a percentage of the strip."""

    left: float
    width: float
    anchor: float
    at: str
    readings: list[Reading]


@dataclass(frozen=True, kw_only=True)
class Chart:
    kind = "chart"
    x_name: str
    y_name: str
    x_ticks: list[tuple[float, str]] = field(default_factory=list)
    y_ticks: list[tuple[float, str]] = field(default_factory=list)
    shapes: list[Shape] = field(default_factory=list)
    probes: list[Probe] = field(default_factory=list)
    diagonal: bool = False


def chart(
    lines: Sequence[Line],
    x_name: str,
    y_name: str = "",
    *,
    counted: bool = False,
    from_zero: bool = False,
    diagonal: bool = False,
) -> Chart:
    """With `counted`, x is a count such as steps, and its axis starts at 0. `from_zero` starts the y axis there."""
    lines = [_thinned(line) for line in lines if np.isfinite(line.y).any()]
    if not lines:
        return Chart(x_name=x_name, y_name=y_name)
    xs = np.concatenate([*(line.x for line in lines), [0] if counted else []])
    ys = np.concatenate([*(line.y[np.isfinite(line.y)] for line in lines), [0] if from_zero else []])
    if diagonal:
        across = up = Axis.over(np.concatenate([xs, ys, [0]]))
    else:
        across, up = Axis.over(xs, whole=counted, tight=counted), Axis.over(ys, may_log=True)
    return Chart(
        x_name=x_name,
        y_name=f"{y_name} (log scale)".lstrip() if up.logarithmic else y_name,
        x_ticks=across.ticks,
        y_ticks=up.ticks,
        shapes=[_shape(line, across, up) for line in lines],
        probes=_probes(lines, across),
        diagonal=diagonal,
    )


def _thinned(line: Line) -> Line:
    """Each stretch keeps its lowest and highest point and one break, so the line looks as it would in full."""
    if len(line.x) <= 2 * _STRETCHES:
        return line
    kept = {0, len(line.x) - 1, *np.flatnonzero(line.x == line.ringed)[:1].tolist()}
    for start, stop in pairwise(np.linspace(0, len(line.x), _STRETCHES + 1).astype(int).tolist()):
        values = line.y[start:stop]
        broken = np.isnan(values)
        if broken.any():
            kept.add(start + int(broken.argmax()))
        if not broken.all():
            kept |= {start + int(np.nanargmin(values)), start + int(np.nanargmax(values))}
    places = sorted(kept)
    return Line(line.name, line.x[places], line.y[places], line.colour, line.ringed)


def _shape(line: Line, across: Axis, up: Axis) -> Shape:
    xs, ys = across.percent(line.x).round(2).tolist(), (100 - up.percent(line.y)).round(2).tolist()
    real = np.pad(np.isfinite(line.y), 1)
    path, dots, ring = [], [], None
    for place in np.flatnonzero(real[1:-1]).tolist():
        point = f"{xs[place]:g},{ys[place]:g}"
        path.append(f"{'L' if real[place] else 'M'}{point}")
        if len(xs) <= _MOST_DOTS or not (real[place] or real[place + 2]):
            dots.append(f"M{point}h.001")  # a round cap makes it a dot
        if line.x[place] == line.ringed:
            ring = xs[place], ys[place]
    return Shape(line.name, line.colour, "".join(path), "".join(dots), ring)


def _probes(lines: Sequence[Line], across: Axis) -> list[Probe]:
    strips = [np.minimum(across.percent(line.x) * _PROBES // 100, _PROBES - 1) for line in lines]
    found = []
    for strip in np.unique(np.concatenate(strips)):
        picks = [_outstanding(line, np.flatnonzero(own == strip)) for line, own in zip(lines, strips, strict=True)]
        x = next(line.x[pick] for line, pick in zip(lines, picks, strict=True) if pick is not None)
        readings = []
        for line, pick in zip(lines, picks, strict=True):
            if pick is None and not line.x[0] <= x <= line.x[-1]:
                continue
            place = int(np.abs(line.x - x).argmin()) if pick is None else pick
            elsewhere = "" if line.x[place] == x else readable(line.x[place])
            readings.append(Reading(line.name, line.colour, readable(line.y[place]), elsewhere))
        found.append((float(across.percent(x)), readable(x), readings))
    borders = [0.0, *((one[0] + other[0]) / 2 for one, other in pairwise(found)), 100.0]
    return [
        Probe(round(left, 2), round(right - left, 2), round(100 * (anchor - left) / (right - left)), at, readings)
        for (anchor, at, readings), (left, right) in zip(found, pairwise(borders), strict=True)
    ]


def _outstanding(line: Line, places: np.ndarray) -> int | None:
    """The point that lies furthest from the others, so that hovering over a spike gives its value."""
    real = places[np.isfinite(line.y[places])][::-1]
    if not len(real):
        return int(places[0]) if len(places) else None
    return int(real[np.abs(line.y[real] - np.median(line.y[real])).argmax()])
