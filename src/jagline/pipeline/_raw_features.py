"""`Features` as ONNX nodes, for `export --raw`. They must give the table rows that `Encoder` does."""

from collections import defaultdict
from typing import TYPE_CHECKING, Any

import numpy as np

import jagline as jl
from jagline.exporting._form import Port
from jagline.features import Features
from jagline.features._cells import LARGEST
from jagline.features._encoder import LARGEST_DEVIATIONS
from jagline.features._schema import BUCKETED_KINDS, SPARSE_FORMATS, Field
from jagline.features._times import DAY, HOUR, UNITS, WEEKDAY_OF_1970

if TYPE_CHECKING:
    from jagline.exporting._raw import RawGraph

_SAMPLE_TIME = 1_700_000_000


class RawFeatures:
    def __init__(self, features: Features) -> None:
        self._encoder, self._schema = features._encoder, features._schema
        if self._schema.format in SPARSE_FORMATS:
            raise jl.JaglineError(f"{self._schema.format} rows have no named columns to be inputs; leave out --raw")
        if self._encoder.hash_buckets:
            raise jl.JaglineError(
                "this run hashes its ids, and ONNX has no operator for that hash; leave out --raw, or train without "
                "--hash-buckets"
            )
        if self._schema.version == 1:
            raise jl.JaglineError(
                "this run's features are from a release that kept no ids' text; leave out --raw, or train again"
            )
        ids = features.ids()
        self._rows: dict[str, dict[str, int]] = defaultdict(dict)
        for field, text, row in zip(*(ids[name].to_pylist() for name in ("field", "id", "row")), strict=True):
            self._rows[field][text] = row
        self._bucketed = {field.name for field in self._schema.fields if field.kind in BUCKETED_KINDS}

    def inputs(self, graph: "RawGraph") -> dict[str, str]:
        """The values `index`, `field`, `value` and `mask` (padded), `vectors` and `history_0` and so on, as needed."""
        layout, fields, op = self._encoder.layout, self._schema.fields, graph.op
        columns = [self._table_rows(graph, number, field) for number, field in enumerate(self._schema.indexed)]
        feeds = {"index": op("Concat", *columns, axis=1)} if columns else {}
        if not layout.one_per_field:
            numbers = (op("Expand", number, op("Shape", column)) for number, column in enumerate(columns))
            mask = op("GreaterOrEqual", feeds["index"], 0)
            feeds |= {"field": op("Concat", *numbers, axis=1), "mask": mask, "value": graph.cast(mask, np.float32)}
        if layout.vector_widths:
            feeds["vectors"] = self._vectors(graph, [field for field in fields if field.kind == "vector"])
        for place, field in enumerate(field for field in fields if field.kind == "history"):
            feeds[f"history_{place}"] = self._lists(graph, field, self._schema.item_of(field))
        return feeds

    def sample(self, rng: np.random.Generator, count: int) -> dict[str, np.ndarray]:
        """Made-up raw columns, with known, unknown and missing values."""
        columns: dict[str, np.ndarray] = {}
        for number, field in reversed(list(enumerate(self._schema.fields))):
            owner = self._schema.item_of(field) if field.kind == "history" else number
            ids = np.array([*list(self._rows[self._schema.field_names[owner]])[:20], "not an id", ""], object)
            if field.kind == "numeric":
                columns[field.name] = rng.choice([*self._encoder.buckets[number][1], np.nan, -0.5, 3], count)
            elif field.kind == "time":
                times = np.append(_SAMPLE_TIME + rng.integers(30 * DAY, size=count), np.nan)
                columns[field.name] = rng.choice(times, count) if field.time_format is None else np.full(count, np.nan)
            elif field.kind == "vector":
                columns[field.name] = rng.normal(size=(count, field.width))
            elif field.kind == "categorical":
                columns[field.name] = rng.choice(ids, count)
            elif field.kind in ("multi-valued", "history"):
                lists = (field.separator.join(rng.choice(ids, rng.integers(4))) for _ in range(count))
                columns[field.name] = np.array(list(lists), object)
        return columns

    def _table_rows(self, graph: "RawGraph", number: int, field: Field) -> str:
        """[rows, 1], or for a list [rows, items] with -1 for padding."""
        op, missing, known = graph.op, 2 * number, self._rows[self._schema.field_names[number]]
        if field.kind == "multi-valued":
            rows = self._lists(graph, field, number)
            is_empty = op("Less", op("ReduceMax", rows, [1]), 0)
            return op("Concat", rows, op("Where", is_empty, missing, -1), axis=1)
        if field.name not in self._bucketed:
            meaning = "An id."
            if field.booleans:
                meaning += " Write true, True or TRUE, and likewise false."
                known = {spell(text): row for text, row in known.items() for spell in (str, str.title, str.upper)}
            if field.times:
                meaning += " Write a time as 2024-05-01 13:30:05. Leave out zero seconds, and a time of day of 00:00."
            text = graph.input(Port(field.name, "string", ("rows",), f"{meaning} An empty string is missing."))
            return op("Unsqueeze", graph.lookup(text, known | {"": missing}, missing + 1), [1])
        values = op("Unsqueeze", graph.cast(self._numbers(graph, field), np.float32), [1])
        if field.kind == "categorical":
            by_number = {float(text): row for text, row in known.items()} or {0.0: missing + 1}
            rows = graph.lookup(op("Add", values, np.float32(0)), by_number, missing + 1)  # which makes -0 into 0
        else:
            first, edges = self._encoder.buckets[number]
            passed = op("GreaterOrEqual", values, np.append(np.float32(-np.inf), edges))
            rows = op("Add", op("ReduceSum", graph.cast(passed, np.int64), [1]), first - 1)
        return op("Where", op("IsNaN", values), missing, rows)

    def _numbers(self, graph: "RawGraph", field: Field) -> str:
        op = graph.op
        if field.kind in ("numeric", "categorical"):
            values = graph.input(Port(field.name, "float64", ("rows",), "A number. NaN is missing."))
            return _clipped(graph, values, LARGEST)
        meaning = (
            "A time, in seconds since 1970 (or milli-, micro- or nanoseconds), and not as 20240520. NaN is missing."
        )
        times = graph.input(Port(field.name, "float64", ("rows",), meaning))
        scale: Any = 1.0
        for least, unit in reversed(UNITS.items()):
            scale = op("Where", op("GreaterOrEqual", times, least), unit, scale)
        seconds = op("Div", times, scale)
        if field.kind == "time":
            return seconds
        length, shift, period = (HOUR, 0, 24) if field.kind == "hour" else (DAY, WEEKDAY_OF_1970, 7)
        count = op("Add", op("Floor", op("Div", seconds, float(length))), float(shift))
        return op("Sub", count, op("Mul", op("Floor", op("Div", count, float(period))), float(period)))

    def _lists(self, graph: "RawGraph", field: Field, owner: int) -> str:
        order = ", oldest first" if field.kind == "history" else ""
        meaning = f"Ids{order}, with {field.separator!r} and nothing else between them. An empty string has none."
        text = graph.input(Port(field.name, "string", ("rows",), meaning))
        known = self._rows[self._schema.field_names[owner]] | ({field.padding: -1} if field.padding else {})
        return graph.lists(text, field.separator, known, 2 * owner + 1)

    def _vectors(self, graph: "RawGraph", fields: list[Field]) -> str:
        op, (mean, deviation) = graph.op, np.array(self._encoder.scales)
        ports = (Port(field.name, "float64", ("rows", field.width), "A vector. NaN is missing.") for field in fields)
        values = _clipped(graph, op("Concat", *map(graph.input, ports), axis=1), LARGEST)
        scaled = op("Div", op("Sub", graph.cast(graph.cast(values, np.float32), np.float64), mean), deviation)
        return graph.cast(
            op("Where", op("IsNaN", values), 0.0, _clipped(graph, scaled, LARGEST_DEVIATIONS)), np.float32
        )


def _clipped(graph: "RawGraph", values: str, size: float) -> str:
    """Clip to [-size, size] and keep NaN, which ONNX's own Clip does not promise to do."""
    values = graph.op("Where", graph.op("Greater", values, size), size, values)
    return graph.op("Where", graph.op("Less", values, -size), -size, values)
