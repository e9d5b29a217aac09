"""The click models on padded rows."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding

import jagline as jl
from jagline.recipes import OnnxForm, Port
from jagline.recipes.ctr._scorer import ClickScorer
from jagline.recipes.ctr._stores import FEATURES

_ENTRIES = ("rows", "entries")
_FILES = (
    "preprocessing/features/features.json has the schema, the bucket edges and hash_buckets. features.safetensors "
    "beside it has the vocabulary, of uint64 keys."
)
_ID_ROW = (
    "An id's row is first_id_row, plus the place of its key in the vocabulary or, with hash_buckets, its key modulo "
    "that number. first_id_row is 2 * fields, plus len(edges) + 1 for each numeric field. An id of field f that is "
    "not in the vocabulary has row 2f + 1."
)
_TABLE_STEPS = [
    "Field f is the column schema.fields[f]. Strip white space from its cell. An empty cell has row 2f.",
    "The numeric fields have edges, in their order. A number's row is 2 * fields, plus len(edges) + 1 for each "
    "earlier numeric field, plus how many of its own edges are at most the number.",
    "A categorical cell is one id; with integer_codes, 7.0 is written 7, and with booleans it is lower case. "
    "With times it is written as 2024-05-01 13:30:05.25+0200, without whichever of these is zero: the offset, the "
    "fraction, then the seconds, then the whole time of day.",
    "A multi-valued cell is split at its separator, and each item is an id, without the spaces, brackets and quotes "
    "around it. Every entry's value is 1.",
    "An id's key is hash_text(id, seed), with the id in Unicode NFD and no-break spaces as spaces. The seed is "
    "hash_text(name, 0) of the field's name in NFKC, case-folded, without white space, _ and -.",
]
_SPARSE_STEPS = [
    "An entry's key is hash_integer(id, seed), where the seed is its field's number in libffm, and otherwise 0.",
    "Its field is lookup_fields[i], where lookup_numbers[i] is its id in feed rows, and otherwise that seed. If there "
    "is none, the entry is dropped; but in feed rows an id other than 0 goes to the last field.",
    "A value v of size above 1 becomes sign(v) * (1 + ln|v|).",
]


class ClickForm(OnnxForm):
    files = (FEATURES,)
    outputs = (
        Port("score", "float32", ("rows",), "The probability of a click."),
        Port("logit", "float32", ("rows",), "The same, before the sigmoid."),
    )

    def __init__(self, scorer: ClickScorer) -> None:
        features, self._options = scorer.features, scorer.options
        self._fields, self._table_rows, self._plain = len(features.fields), features.table_rows, features.one_per_field
        self.inputs = [Port("index", "int64", ("rows", self._fields), "Each field's row of the table.")]
        if not self._plain:
            self.batch_size = 256
            self.inputs = [
                Port("index", "int64", _ENTRIES, "Each entry's row of the table.", padding="0"),
                Port("field", "int64", _ENTRIES, "Each entry's field, by its place among the fields.", padding="0"),
                Port("value", "float32", _ENTRIES, "Each entry's value.", padding="0"),
                Port("mask", "bool", _ENTRIES, "True on real entries. A row may have none.", padding="false"),
            ]
        self.preprocessing = {
            "fields": features.fields,
            "table_rows": self._table_rows,
            "steps": [_FILES, *(_SPARSE_STEPS if features.is_sparse else _TABLE_STEPS), _ID_ROW],
            "hashes": self.HASHES,
        }
        self.postprocessing = {"steps": ["score is the prediction."]}

    def feed(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        index = batch["index"]
        if self._plain:
            return {"index": index.values.view(len(index), self._fields)}
        mask = self.padded(index.with_values(torch.ones_like(index.values, dtype=torch.bool)))
        return {name: self.padded(batch[name]) for name in ("index", "field", "value")} | {"mask": mask}

    def restore(self, outputs: dict[str, Tensor], batch: dict[str, Any]) -> Tensor:
        return outputs["logit"]

    def sample(self, rng: np.random.Generator, lengths: np.ndarray) -> dict[str, Any]:
        lengths = np.full(len(lengths), self._fields) if self._plain else lengths
        count = lengths.sum()
        columns = {
            "index": rng.integers(self._table_rows, size=count, dtype=np.int32),
            "field": rng.integers(self._fields, size=count, dtype=np.int16),
            "value": rng.uniform(-1, 2, count).astype(np.float32),
        }
        names = ["index"] if self._plain else columns
        return {name: jl.Ragged.from_lengths(torch.from_numpy(columns[name]), lengths.tolist()) for name in names}

    def graph(self, model: Any, inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        index, parts = inputs["index"], []
        if model.wide is not None:
            weights = embedding(index, model.wide.weight)[..., 0]
            parts.append((weights if self._plain else weights * inputs["value"] * inputs["mask"]).sum(1))
        if model.deep is not None:
            parts.append(self._deep(model.deep, inputs))
        if model.shares is not None:
            parts = [model.shares[number] * part for number, part in enumerate(parts)]
        logit = sum(parts, model.bias)
        return logit.sigmoid(), logit

    def _deep(self, deep: Any, inputs: dict[str, Tensor]) -> Tensor:
        index, options = inputs["index"], self._options
        fields = inputs.get("field", torch.arange(self._fields).expand(index.shape[0], -1))
        entries = embedding(index, deep.vectors.weight)
        if options.field_embeddings:
            entries = torch.cat([entries, embedding(fields, deep.pool.field_vectors.weight)], dim=2)
        if not self._plain:
            entries = entries * (inputs["mask"] * (1.0 if options.ignore_values else inputs["value"]))[..., None]
        if options.pooling != "field":
            mask = inputs.get("mask", torch.ones_like(index, dtype=torch.bool))[..., None]
            return deep.layers(self._pooled(deep.pool, entries, mask))[:, 0]
        # A product with a matrix of 0 and 1 sums each field's entries, and is quick in every runtime.
        by_field = (
            entries if self._plain else (fields[:, None] == torch.arange(self._fields)[:, None]).float() @ entries
        )
        crossed = flat = by_field.flatten(1)
        for cross in deep.crosses:
            crossed = flat * cross(crossed) + crossed
        logit = deep.layers(crossed)[:, 0]
        if options.model != "deepfm":
            return logit
        paired = by_field if self._fields > 1 else entries
        return logit + (paired.sum(1).square() - paired.square().sum(1)).sum(1) / 2

    def _pooled(self, pool: Any, entries: Tensor, mask: Tensor) -> Tensor:
        how, counts = self._options.pooling, mask.float().sum(1)
        if how == "max":
            return entries.masked_fill(~mask, self.LOWEST).amax(1) * (counts > 0)
        if how == "attention":
            entries = entries * pool.attention(entries).masked_fill(~mask, self.LOWEST).softmax(1)
        return entries.sum(1) / counts.clamp(min=1) if how == "mean" else entries.sum(1)
