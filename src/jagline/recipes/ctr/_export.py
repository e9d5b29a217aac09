"""The click models on padded rows. Scoring an export imports no torch, so tracing imports it itself."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

import jagline as jl
from jagline.recipes import OnnxForm, Port

_IDS_AT_ONCE = 1 << 16
_ENTRIES = ("rows", "entries")


class ClickForm(OnnxForm):
    files = ("features",)

    def __init__(self, task: Any) -> None:
        self._preprocessor = preprocessor = task.preprocessor
        features = preprocessor.features
        self._layout = layout = features.layout
        self._histories = [f"history_{number}" for number in range(len(layout.history_items))]
        self.inputs = self._input_ports()
        if not layout.one_per_field or self._histories:
            self.batch_size = 512
        shape = ("rows",) if len(features.labels) == 1 else ("rows", len(features.labels))
        self.outputs = [
            Port("score", "float32", shape, "The probability of each label, such as a click."),
            Port("logit", "float32", shape, "The same, before the sigmoid."),
        ]
        self.preprocessing = {
            "fields": features.fields,
            "table_rows": layout.table_rows,
            "steps": preprocessor._export_steps(),
            "hashes": self.HASHES,
        }
        self.postprocessing = {
            "labels": features.labels,
            "negative_rate": task.options.negative_rate,
            "steps": ["score is the prediction. Any negative_rate has been undone in it."],
        }

    def _input_ports(self) -> list[Port]:
        layout, ports = self._layout, []
        if not layout.one_per_field:
            ports += [
                Port("index", "int64", _ENTRIES, "Each entry's row of the table.", padding="0"),
                Port("field", "int64", _ENTRIES, "Each entry's field, by its place among the fields.", padding="0"),
                Port("value", "float32", _ENTRIES, "Each entry's value.", padding="0"),
                Port("mask", "bool", _ENTRIES, "True on real entries. A row may have none.", padding="false"),
            ]
        elif layout.indexed_fields:
            ports.append(Port("index", "int64", ("rows", layout.indexed_fields), "Each field's row of the table."))
        if layout.vector_widths:
            ports.append(Port("vectors", "float32", ("rows", sum(layout.vector_widths)), "The standardised vectors."))
        for name in self._histories:
            ports.append(
                Port(name, "int64", ("rows", f"{name}_length"), "Its items' rows, oldest first.", padding="-1")
            )
        return ports

    def feed(self, batch: dict[str, Any]) -> dict[str, Any]:
        inputs = {name: self.padded(batch[name], -1) for name in self._histories}
        if "vectors" in batch:
            inputs["vectors"] = batch["vectors"]
        if not self._layout.one_per_field:
            inputs |= {name: self.padded(batch[name]) for name in ("index", "field", "value")}
            inputs["mask"] = np.arange(inputs["index"].shape[1]) < np.asarray(batch["index"].lengths)[:, None]
        elif "index" in batch:
            inputs["index"] = batch["index"].values.reshape(-1, self._layout.indexed_fields)
        return inputs

    def graph(self, model: Any, inputs: dict[str, Any]) -> tuple[Any, ...]:
        import torch

        batch: dict[str, Any] = dict(inputs) | {
            name: self.ragged(inputs[name], inputs[name] >= 0) for name in self._histories
        }
        if not self._layout.one_per_field:
            places = self.ragged(torch.arange(inputs["mask"].numel()).view_as(inputs["mask"]), inputs["mask"])
            batch |= {
                name: places.with_values(inputs[name].flatten()[places.values]) for name in ("index", "field", "value")
            }
        elif "index" in inputs:
            rows, fields = inputs["index"].shape
            batch["index"] = jl.Ragged(inputs["index"].flatten(), torch.arange(rows + 1) * fields)
        logit = model(batch)
        return logit.sigmoid(), logit

    def restore(self, outputs: dict[str, Any], batch: dict[str, Any]) -> Any:
        return outputs["logit"]

    def _raw(self, graph: Any) -> dict[str, str]:
        self._raw_inputs = self._preprocessor._raw_inputs()
        return self._raw_inputs.inputs(graph)

    def _raw_sample(self, rng: np.random.Generator, rows: int) -> dict[str, np.ndarray]:
        return self._raw_inputs.sample(rng, rows)

    def vectors(self, model: Any) -> Iterator[pa.RecordBatch]:
        ids, table = self._preprocessor.features.ids(), model.tables[-1].weight.detach()
        if ids["id"].null_count:
            raise jl.JaglineError(
                f"{ids['id'].null_count:,} of this run's ids are from a release that kept no ids' text, and have "
                "not been seen since; continue it with --forget-after, or train again"
            )
        for batch in ids.to_batches(_IDS_AT_ONCE) or [pa.record_batch([[]] * 4, ids.schema)]:
            vectors = pa.FixedSizeListArray.from_arrays(
                table[batch["row"].to_numpy().copy()].flatten().numpy(), table.shape[1]
            )
            yield batch.select(["field", "id", "count"]).append_column("vector", vectors)

    def sample(self, rng: np.random.Generator, lengths: np.ndarray) -> dict[str, Any]:
        import torch

        layout = self._layout

        def ragged(values: np.ndarray, own: np.ndarray = lengths) -> jl.Ragged:
            return jl.Ragged.from_lengths(torch.from_numpy(values), own.tolist())

        def table_rows(count: int) -> np.ndarray:
            return rng.integers(layout.table_rows, size=count, dtype=np.int32)

        batch: dict[str, Any] = {name: ragged(table_rows(lengths.sum())) for name in self._histories}
        if layout.vector_widths:
            batch["vectors"] = torch.from_numpy(
                rng.standard_normal((len(lengths), sum(layout.vector_widths)), np.float32)
            )
        if not layout.one_per_field:
            batch["index"] = ragged(table_rows(lengths.sum()))
            batch["field"] = ragged(rng.integers(layout.indexed_fields, size=lengths.sum(), dtype=np.int16))
            batch["value"] = ragged(rng.uniform(-1, 2, lengths.sum()).astype(np.float32))
        elif layout.indexed_fields:
            index = table_rows(len(lengths) * layout.indexed_fields).reshape(len(lengths), -1)
            for field, first, count in layout.buckets:
                index[:, field] = first + index[:, field] % count
            batch["index"] = ragged(index.ravel(), np.full(len(lengths), layout.indexed_fields))
        return batch
