"""The geometry of the report's line charts and graphs.

They are plain SVG, so that the page needs no plotting library and no script, and shows values on hover.
"""

import math
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Self

import numpy as np

# --- Numbers as people read them, and the axes that they lie on.

ABSENT = "\N{EN DASH}"

_LARGEST = 1e300  # leaves an axis room to round outwards
_LOG_RATIO = 200
_TICKS = 5


def drawable_number(value: Any) -> float:
    """The value as a float, or NaN if it cannot be drawn."""
    return float(value) if isinstance(value, (int, float)) and abs(value) < _LARGEST else math.nan


def readable(value: Any) -> str:
    """A count in full, a measure to four figures, and text as it is."""
    if isinstance(value, str):
        return value
    number = drawable_number(value)
    if math.isnan(number):
        return ABSENT
    if abs(number) < 1e12 and (abs(number) >= 1000 or number.is_integer()):
        return f"{number:,.0f}"
    return f"{number:#.4g}".rstrip(".")


def percentage(share: float) -> str:
    if math.isnan(share):
        return ABSENT
    return "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}" if share else "0%"


def duration(seconds: float) -> str:
    if seconds < 59.5:
        return f"{seconds:.3g} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60:,} h {minutes % 60} min"


@dataclass(frozen=True)
class ChartAxis:
    """An axis with evenly spaced ticks. On a logarithmic axis, `low` and `high` are exponents of ten."""

    low: float
    high: float
    step: float
    logarithmic: bool = False

    @classmethod
    def over(cls, values: np.ndarray, *, counted: bool = False, may_log: bool = False) -> Self:
        """An axis that ends at round ticks. A `counted` one has whole ticks, and ends at its values."""
        low, high = float(values.min()), float(values.max())
        if may_log and low > 0 and high > _LOG_RATIO * low:  # or one spike would flatten the rest
            low, high = math.floor(math.log10(low)), math.ceil(math.log10(high))
            return cls(low, high, math.ceil((high - low) / _TICKS), logarithmic=True)
        if high - low <= max(1e-9 * abs(high), 1 / _LARGEST):
            margin = 1 if counted or abs(high) < 1e-100 else abs(high) / 10
            low, high = max(low - margin, 0) if low >= 0 else low - margin, high + margin
        rough = max((high - low) / (_TICKS + 1), 1) if counted else (high - low) / _TICKS
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough * (1 - 1e-9))
        if not counted:
            low, high = math.floor(low / step + 1e-9) * step, math.ceil(high / step - 1e-9) * step
        return cls(low, high, step)

    def percent(self, values: Any) -> Any:
        """How far along the axis these values lie."""
        return 100 * ((np.log10(values) if self.logarithmic else values) - self.low) / (self.high - self.low)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """Each tick's position in percent, and its label."""
        numbers = range(math.ceil(self.low / self.step - 1e-6), math.floor(self.high / self.step + 1e-6) + 1)
        places = [number * self.step for number in numbers]
        return [(round(100 * (at - self.low) / (self.high - self.low), 2), self._label(at)) for at in places]

    def _label(self, place: float) -> str:
        value = 10.0**place if self.logarithmic else place
        size = value if self.logarithmic else max(abs(self.low), abs(self.high))
        if value and not 1e-3 <= size < 1e12:
            mantissa, exponent = f"{value:.9e}".split("e")
            return f"{float(mantissa):.10g}e{int(exponent)}"
        for unit, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
            if value and size >= max(unit, 1e4):
                return f"{value / unit:.10g}{suffix}"
        if self.logarithmic or not value:
            return f"{value:g}"
        return f"{value:.{max(0, -math.floor(math.log10(self.step) + 1e-9))}f}"


# --- Line charts. Positions are percentages of the plot, so that the plot stretches and its text does not.

_STRETCHES = 300  # about one for each pixel
_HOVER_STRIPS = 40
_MOST_DOTS = 20


@dataclass(frozen=True)
class Line:
    """One data series. `x` rises, `y` is NaN where the line breaks, and `ringed` is the x of a point to circle."""

    name: str
    x: np.ndarray
    y: np.ndarray
    colour: int
    ringed: float | None = None


class Stroke(NamedTuple):
    """One line as SVG paths."""

    name: str
    colour: int
    path: str
    dots: str
    ring: tuple[float, float] | None


class HoverValue(NamedTuple):
    """A line's value under the pointer. `at` is its x, if that differs from the strip's."""

    name: str
    colour: int
    value: str
    at: str


class HoverStrip(NamedTuple):
    """A strip of the plot that shows its values on hover. `anchor` is a percentage of the strip."""

    left: float
    width: float
    anchor: float
    at: str
    hover_values: list[HoverValue]


@dataclass(frozen=True)
class Chart:
    """With `counted`, x is a count such as steps, and its axis starts at 0. `from_zero` starts the y axis there."""

    lines: Sequence[Line]
    x_name: str
    y_name: str = ""
    diagonal: bool = False
    counted: bool = False
    from_zero: bool = False

    def lay_out(self) -> tuple[ChartAxis, ChartAxis, list[Stroke], list[HoverStrip]] | None:
        """The x axis, the y axis, and what is drawn on them. None if no value is finite."""
        if not (lines := [_downsample(line) for line in self.lines if np.isfinite(line.y).any()]):
            return None
        xs = np.concatenate([*(line.x for line in lines), [0] if self.counted else []])
        ys = np.concatenate([*(line.y[np.isfinite(line.y)] for line in lines), [0] if self.from_zero else []])
        if self.diagonal:
            across = up = ChartAxis.over(np.concatenate([xs, ys, [0]]))
        else:
            across, up = ChartAxis.over(xs, counted=self.counted), ChartAxis.over(ys, may_log=True)
        return across, up, [_stroke(line, across, up) for line in lines], _hover_strips(lines, across)


def _downsample(line: Line) -> Line:
    """Keep each stretch's lowest point, highest point and one break, so that the line looks as it would in full."""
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


def _stroke(line: Line, across: ChartAxis, up: ChartAxis) -> Stroke:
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
    return Stroke(line.name, line.colour, "".join(path), "".join(dots), ring)


def _hover_strips(lines: Sequence[Line], across: ChartAxis) -> list[HoverStrip]:
    strips = [np.minimum(across.percent(line.x) * _HOVER_STRIPS // 100, _HOVER_STRIPS - 1) for line in lines]
    found = []
    for strip in np.unique(np.concatenate(strips)):
        picks = [_most_extreme(line, np.flatnonzero(own == strip)) for line, own in zip(lines, strips, strict=True)]
        x = next(line.x[pick] for line, pick in zip(lines, picks, strict=True) if pick is not None)
        hover_values = []
        for line, pick in zip(lines, picks, strict=True):
            if pick is None and not line.x[0] <= x <= line.x[-1]:
                continue
            place = int(np.abs(line.x - x).argmin()) if pick is None else pick
            elsewhere = "" if line.x[place] == x else readable(line.x[place])
            hover_values.append(HoverValue(line.name, line.colour, readable(line.y[place]), elsewhere))
        found.append((float(across.percent(x)), readable(x), hover_values))
    borders = [0.0, *((one[0] + other[0]) / 2 for one, other in pairwise(found)), 100.0]
    return [
        HoverStrip(round(left, 2), round(right - left, 2), round(100 * (anchor - left) / (right - left)), at, values)
        for (anchor, at, values), (left, right) in zip(found, pairwise(borders), strict=True)
    ]


def _most_extreme(line: Line, places: np.ndarray) -> int | None:
    """The point that lies furthest from the others, so that hovering over a spike gives its value."""
    real = places[np.isfinite(line.y[places])][::-1]
    if not len(real):
        return int(places[0]) if len(places) else None
    return int(real[np.abs(line.y[real] - np.median(line.y[real])).argmax()])


# --- Where a graph's nodes and arrows go, in pixels.

_CAPTION_WIDTH, _NODE_WIDTH, _COLUMN_GAP, _ROW_GAP = 240, 250, 64, 44
_LINE_HEIGHT, _PADDING, _CHARACTER_WIDTH = 17, 14, 7
_MOST_LINES = 8


class Box(NamedTuple):
    left: int
    top: int
    width: int
    height: int
    text: str


class Arrow(NamedTuple):
    kind: str
    colour: int
    path: str
    head: str


@dataclass(frozen=True)
class Drawing:
    width: int
    height: int
    captions: list[Box]
    nodes: list[Box]
    arrows: list[Arrow]
    colours: dict[str, int]


def drawing(
    captions: Sequence[str], nodes: Sequence[tuple[int, int, str]], edges: Sequence[tuple[int, int, str]]
) -> Drawing:
    heights = [_height(caption, _CAPTION_WIDTH) for caption in captions]
    for row, _, text in nodes:
        heights[row] = max(heights[row], _height(text, _NODE_WIDTH))
    tops = list(accumulate((height + _ROW_GAP for height in heights), initial=0))
    boxes = [
        Box(_CAPTION_WIDTH + column * (_NODE_WIDTH + _COLUMN_GAP), tops[row], _NODE_WIDTH, heights[row], text)
        for row, column, text in nodes
    ]
    kinds_between: dict[tuple[int, int], list[str]] = defaultdict(list)
    for source, target, kind in dict.fromkeys(edges):
        kinds_between[source, target].append(kind)
    colours = {kind: colour for colour, kind in enumerate(dict.fromkeys(kind for _, _, kind in edges))}
    arrows = []
    for (source, target), kinds in kinds_between.items():
        reach, sideways = nodes[target][0] - nodes[source][0], nodes[target][1] - nodes[source][1]
        for place, kind in enumerate(kinds):
            shift = 11 * place - 5 * (len(kinds) - 1)
            ends = boxes[source], boxes[target]
            route = _downwards(*ends, shift, sideways) if reach == 1 else _around(*ends, shift, abs(reach))
            arrows.append(Arrow(kind, colours[kind], *route))
    return Drawing(
        width=max((box.left + box.width for box in boxes), default=_CAPTION_WIDTH) + _COLUMN_GAP,
        height=max(tops[-1] - _ROW_GAP, 0),
        captions=[Box(0, tops[row], _CAPTION_WIDTH, heights[row], caption) for row, caption in enumerate(captions)],
        nodes=boxes,
        arrows=arrows,
        colours=colours,
    )


def _height(text: str, width: int) -> int:
    """The estimated height of wrapped text, since the font is the reader's. A box scrolls if the estimate is short."""
    lines = sum(max(1, len(textwrap.wrap(line, (width - _PADDING) // _CHARACTER_WIDTH))) for line in text.split("\n"))
    return min(lines, _MOST_LINES) * _LINE_HEIGHT + _PADDING


def _downwards(source: Box, target: Box, shift: int, sideways: int) -> tuple[str, str]:
    """From the bottom of a box to the top of one in the next row. Arrows between columns meet them off-centre."""
    lean = max(-2, min(2, sideways)) * 36
    x1, y1 = source.left + source.width // 2 + shift + lean, source.top + source.height
    x2, y2 = target.left + target.width // 2 + shift - lean, target.top
    middle = (y1 + y2) // 2 - 3
    return f"M{x1},{y1}C{x1},{middle} {x2},{middle} {x2},{y2 - 6}", f"M{x2},{y2}l-4,-7h8z"


def _around(source: Box, target: Box, shift: int, reach: int) -> tuple[str, str]:
    """From the right side of a box to that of another, the further out the more rows lie between."""
    lane = min(reach, 5)
    x1, y1 = source.left + source.width, source.top + source.height // 2 + shift // 2 + 14 - 2 * lane
    x2, y2 = target.left + target.width, target.top + target.height // 2 + shift // 2 - 20 + 5 * lane
    out = max(x1, x2) + 14 + 13 * lane
    return f"M{x1},{y1}C{out},{y1} {out},{y2} {x2 + 6},{y2}", f"M{x2},{y2}l7,-4v8z"
