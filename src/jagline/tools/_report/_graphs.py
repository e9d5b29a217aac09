"""Where a graph's nodes and arrows go, in pixels."""

import textwrap
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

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
    kind = "graph"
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
    """An estimate, since the font is the reader's. A box scrolls if it is wrong."""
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
