"""Scoring, evaluating and exporting a click model. Scoring an export needs no torch, so it is imported late."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import starmap
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

import jagline as jl
from jagline.features import Features, Statistics
from jagline.features._encoder import CONTEXT
from jagline.features._learnt import RowKeys, load_keys, repeats
from jagline.features._reader import label_matrix
from jagline.features._targets import Classes
from jagline.features._targets._binary import look_sampled
from jagline.features._vocabulary import read_examples
from jagline.formats._chunk import column_key
from jagline.formats._json import flat_row
from jagline.formats._memory import json_value
from jagline.loading._memory_store import MemoryStore
from jagline.pipeline._candidates import Candidates, has_any
from jagline.pipeline._evaluation import evaluation
from jagline.pipeline._scorer import Scorer
from jagline.pipeline._streams import RawRows
from jagline.pipeline._task import Encoded, as_arrays
from jagline.recipes import Data, OnnxForm, Port, Setup, Splits, Task
from jagline.recipes._features import FeaturePreprocessor, are_training_files
from jagline.recipes.ctr._evaluation import as_table, as_users, joined, scores_by, stored_field, table_rows, user_rows
from jagline.recipes.ctr._options import Options, revision_of, unnamed_class_error
from jagline.recipes.ctr._ranking import pooled_columns, rank_scores
from jagline.recipes.ctr._statistics import held_out_keys, statistics_of
from jagline.util._messages import say
from jagline.util._scored import Scored

SCORING_BATCH = 4096
LOOK_SAMPLED = (
    "look sampled by --negative-rate, so they are weighted to score as the whole log would; if they have all their "
    "negatives, pass --unsampled"
)
_FIELDS_SHOWN = 6
_LONG_LIST = 10
_MOST_CONTEXTS = 100  # sets of keys, each with its own encoders
_ATTENTION_COST = 16  # the memory that a history's entry takes, against that of an entry which is only looked up

_IDS_AT_ONCE = 1 << 16
_ENTRIES = ("rows", "entries")
_EXPORTED_FILES = (
    "preprocessing/features/features.json has the schema and hash_buckets. features.safetensors beside it has the "
    "vocabulary, of uint64 keys. Here, fields is the number of schema.fields that are neither vectors nor histories."
)
_ROW_OF_AN_ID = (
    "An id's row is first_id_row, plus the place of its key in the vocabulary or, with hash_buckets, its key modulo "
    "that number. first_id_row is 2 * fields, plus len(edges) + 1 for each field that has edges. An id of field f that "
    "is not in the vocabulary has row 2f + 1."
)


class ClickTask(Task[FeaturePreprocessor, Options]):
    batch_size = SCORING_BATCH
    _has_ids = True

    def __init__(
        self, preprocessor: FeaturePreprocessor, options: Options, run: jl.Run | None = None, scoring: Any = None
    ) -> None:
        super().__init__(preprocessor, options, run, scoring)
        self.features: Features = preprocessor.features
        self.target = self.features._schema.target  # without the shift for --negative-rate, which is in the model
        self.schema = self.target.schema
        self.revision = revision_of(run)
        self.layout = replace(self.features.layout, turnover=())  # training settles its own
        self.buckets: int = run.settings["setup"].get("buckets", 0) if run else 0  # as `ClickModel` takes them
        self.statistics: Statistics | None = None  # in training; a run has its own
        self._main_metric = self.features.target.headline
        ranked = (names for names in self.features.target.columns_by_label() if len(names) == 1)
        self._ranked_by = next(ranked, ["score"])[0]  # classes have no one score to sort by
        self._streams = not getattr(scoring, "importance", False)  # which draws rows from all over a store
        self._are_sampled = False  # the rows to evaluate are known to be sampled as the training log was
        self._sides: dict[frozenset[Any], list[FeaturePreprocessor] | None] = {}

    def build_model(self) -> Any:
        from jagline.recipes.ctr._ensemble import Inputs
        from jagline.recipes.ctr._model import ClickModel

        options, features = self.options, self.features
        if self.run is not None:
            options = replace(options, model=self._named_model(self.run))
        shift = math.log(options.negative_rate or 1)
        statistics = self.statistics if self.run is None else statistics_of(self.run)
        inputs = Inputs.of(features, statistics=statistics is not None, training=self.run is None)
        return ClickModel(
            options,
            self.layout,
            features.target.width,
            revision=self.revision,
            shift=shift,
            statistics=statistics,
            inputs=inputs,
            buckets=self.buckets,
        )

    def setup(self, splits: Splits, data: Data) -> Setup:
        from jagline.recipes.ctr._training import setup

        if data.init and not data.resumed:
            _say_unknown_ids(splits.train)
        return setup(self, splits, data)

    def encoded(self, store: jl.Store | MemoryStore) -> Encoded:
        if isinstance(store, jl.Store):
            _say_unknown_ids(store)
        elif isinstance(store, RawRows):
            store.when_finished = _say_unknown_ids
        unknown, users = partial(self._unknown_shares, store), partial(self._users, store)
        return Encoded(store, unknown=unknown, entries=self.entries, arrays=as_arrays, _users=users)

    def _unknown_shares(self, store: jl.Store | MemoryStore) -> Mapping[str, float]:
        """A store that is a part of another has that one's metadata, and so is counted again."""
        metadata, encoder = store.metadata, self.features._encoder
        if "unknown_shares" in metadata and metadata.get("counts", {}).get("rows", len(store)) == len(store):
            return metadata["unknown_shares"]
        return encoder.unknown_shares(sum(map(encoder.count_unknown, store.batches())), len(store))  # type: ignore[arg-type]

    def _users(self, store: jl.Store | MemoryStore) -> np.ndarray | None:
        if self.features._schema.user is None:
            return None
        batches = store.batches([name for name in ("index", "field", "user") if name in store.schema])
        rows = [user_rows(self.features, as_arrays(batch)) for batch in batches]
        return as_users(self.features, np.concatenate(rows))

    def entries(self, rows: pa.RecordBatch) -> np.ndarray:
        return entries_of(as_arrays(rows), len(rows))

    def decode(self, outputs: Any) -> Mapping[str, Any]:
        return self.target.decode(np.asarray(outputs))

    def predictions(self, scorer: Scorer, encoded: Encoded) -> Iterator[Any]:
        if self.scoring.by is not None or self.scoring.importance:
            say("not used: --by and --importance, which are options of eval")
        return super().predictions(scorer, encoded)

    def rank_scores(
        self, scorer: Scorer, context: dict[Any, Any], candidates: Candidates
    ) -> tuple[np.ndarray, Callable[[], Mapping[str, float]]]:
        is_nested = any(isinstance(cell, Mapping) for cell in context.values())
        keys = frozenset(flat_row(json_value(context), may_nest=True) if is_nested else context)
        if keys not in self._sides and len(self._sides) < _MOST_CONTEXTS:
            self._sides.setdefault(keys, self._divided(keys))
        sides = self._sides.get(keys)
        if (
            sides is None
            or self._ranked_by not in self.schema.names
            or has_any(candidates, sides[0].features._schema.joined)
        ):
            return super().rank_scores(scorer, context, candidates)
        return rank_scores(scorer, scorer._encode([context], sides[0]), scorer._encode(candidates, sides[1]))

    def _divided(self, keys: frozenset[Any]) -> list[FeaturePreprocessor] | None:
        """A preprocessor for a context with these keys, and one for its candidates."""
        if (encoders := self.features._encoder.divided(keys)) is None:
            return None
        sides = [copy(self.features), copy(self.features)]
        for features, encoder in zip(sides, encoders, strict=True):
            features._encoder = encoder
        return list(map(FeaturePreprocessor, sides))

    def evaluate(self, scorer: Scorer, encoded: Encoded) -> dict[str, Any]:
        """The rows go by once. Of each, only what the metrics need is kept, by worker 0."""
        features, by, user = self.features, self.scoring.by, self.features._schema.user
        by_field = cache(partial(stored_field, features, by))

        def kept(rows: pa.RecordBatch, logits: Any) -> pa.Table:
            arrays = as_arrays(rows)
            columns = features.target._condensed(np.asarray(logits), arrays["label"])
            columns |= {name: arrays[name] for name in ("weight", "group") if name in arrays}
            if user is not None and "group" not in arrays:
                columns["user"] = user_rows(features, arrays)
            if by is not None:
                has_cells = "by" in rows.schema.names
                columns["by"] = rows["by"] if has_cells else table_rows(features, arrays, by_field().field)
            return as_table(columns)

        columns, values = joined(encoded._in_order(starmap(kept, scorer.stream(encoded))))
        if not columns:
            return {}
        if encoded._same_rows:  # in `compare`, both models get the same
            columns |= {name: found for name in ("weight", "group") if (found := encoded._column(name)) is not None}
        else:
            columns |= self._weights_of_sampled(encoded, columns)
        encoded._found["groups"] = as_users(features, columns["user"]) if "user" in columns else columns.get("group")
        rows = len(columns["label"])
        result: dict[str, Any] = {"rows": rows} | features.target._scores(columns, range(rows))
        if by is not None:
            values.places()
            are_table_rows = pa.types.is_integer(values.distinct.type)
            result["by"] = scores_by(features.target, columns, values, by_field() if are_table_rows else None)
            if len(values.distinct) > len(result["by"]):
                say(f"{by} has {len(values.distinct):,} values; these are the {len(result['by']):,} commonest")
        if self.scoring.importance:
            from jagline.recipes.ctr._report import importance_on

            result["importance"] = importance_on(encoded.store, self.features, scorer)
        return result

    def _weights_of_sampled(self, encoded: Encoded, columns: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """The column `weight`, if the user's rows were sampled as the training log was. A run's own rows have it."""
        rate, labels, weights = self.options.negative_rate or 1, columns["label"][:, 0], columns.get("weight")
        if rate == 1 or self.scoring.unsampled or not _are_given(encoded):
            return {}
        if not self._are_sampled:
            rows = Scored(columns["outputs 0"], labels, weights, None, range(len(labels)))
            if self.options.unsampled or not look_sampled(rows, rate):
                return {}
            say(f"these rows {LOOK_SAMPLED}")
        return {"weight": whole_log_weights(labels, weights, rate)}

    @property
    def _has_classes(self) -> bool:
        return any(isinstance(label, Classes) for label in self.features.target.labels)

    def _fingerprint(self, store: jl.Store | MemoryStore) -> str | None:
        """Two models may know different classes, so of these only the label's name is compared."""
        if not self._has_classes:
            return super()._fingerprint(store)
        labels = self.features.target.labels
        matrix = np.concatenate([label_matrix(batch) for batch in store.batches(["label"])])
        others = np.nan_to_num(matrix[:, [not isinstance(label, Classes) for label in labels]], nan=-1)
        return (
            f"{[(column_key(label.name), label.kind) for label in labels]} {xxhash.xxh3_64_hexdigest(others.tobytes())}"
        )

    def learnt_share(self, encoded: Encoded) -> float:
        assert self.run is not None
        # The report scores the validation store with the model of training, which has not counted those rows.
        learnt = self._learnt_keys() if _are_given(encoded) else self._learnt
        share = repeats(self.features, encoded.store, learnt).get("share")
        return share or float(are_training_files(self.run, encoded._paths))

    def _learnt_keys(self) -> list[RowKeys]:
        """With the validation rows that its statistics count."""
        return [*self._learnt, *held_out_keys(self.run)] if self.run else []

    @cached_property
    def _learnt(self) -> list[RowKeys]:
        return load_keys(self.run.path) if self.run else []

    def scores_before(self, scorer: Scorer, paths: Sequence[str]) -> dict[str, Any]:
        self._are_sampled = True
        return evaluation(scorer, scorer.encode(paths, labelled=True))

    def _named_model(self, run: jl.Run) -> str:
        """The model to score the run with. A class of the user's own must be named in the scoring options."""
        trained, named = self.options.model, self.scoring.model
        assert trained is not None  # training has filled it in
        if self.options.has_own_model and ":" not in (named or ""):
            raise unnamed_class_error(run, trained)
        if not self.options.has_own_model and named not in (None, trained):
            raise jl.JaglineError(f"--model is {named}, but this run's model is {trained}; leave out --model")
        return named or trained


def _are_given(encoded: Encoded) -> bool:
    """Whether these are the user's rows, and no split that the run has made."""
    return bool(encoded._paths) or isinstance(encoded.store, MemoryStore)


def whole_log_weights(first_label: np.ndarray, weights: np.ndarray | None, rate: float) -> np.ndarray:
    """By which rows that kept only `rate` of their negatives score as the whole log would."""
    return (np.where(first_label == 0, 1 / rate, 1) * (1 if weights is None else weights)).astype(np.float32)


def entries_of(batch: Mapping[str, Any], rows: int) -> np.ndarray:
    """What each row of a batch, of arrays or tensors, costs the model."""
    costs = {name: _ATTENTION_COST if name.startswith("history_") else int(name == "index") for name in batch}
    lengths = (cost * np.asarray(batch[name].lengths, np.int64) for name, cost in costs.items() if cost)
    return sum(lengths, np.zeros(rows, np.int64))


def _say_unknown_ids(store: Any) -> None:
    unknown = store.metadata.get("unknown", {})
    if counts := sorted(((count, field) for field, count in unknown.items() if count), reverse=True):
        more = f" and {len(counts) - _FIELDS_SHOWN} more fields" if len(counts) > _FIELDS_SHOWN else ""
        listed = ", ".join(f"{field} {count:,}" for count, field in counts[:_FIELDS_SHOWN])
        say(f"unknown or rare ids in {len(store):,} rows: {listed}{more}")


class ClickForm(OnnxForm):
    files = ("features",)

    def __init__(self, task: Any) -> None:
        self._task, self._features = task, (features := task.features)
        self._layout = layout = features.layout
        self._histories = [f"history_{number}" for number in range(len(layout.history_items))]
        self.inputs = self._input_ports()
        if not layout.one_per_field or self._histories:
            self.batch_size = 512
        target = features.target
        shape = ("rows",) if target.width == 1 else ("rows", target.width)
        self.outputs = [
            Port("score", target.score_type, shape, "The predictions, in the order of postprocessing's columns."),
            Port("logit", "float32", shape, "The model's outputs that they are decoded from, such as logits."),
        ]
        self.preprocessing = {
            "fields": features.fields,
            "table_rows": layout.table_rows,
            "steps": [_EXPORTED_FILES, *features._encoder.steps(), _ROW_OF_AN_ID],
            "hashes": self.HASHES,
        }
        self.postprocessing = {
            "labels": features.labels,
            "tasks": [label.kind for label in target.labels],
            "columns": [each.name for each in target.schema if each.type != pa.string()],
            "classes": {label.name: label.classes for label in target.labels if isinstance(label, Classes)},
            "negative_rate": task.options.negative_rate,
            "steps": [
                "score is the prediction: a probability, or for regression a number in the label's unit. Any "
                "negative_rate has been undone in it. A label's class is the one with the highest score."
            ],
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

    @cached_property
    def _ranking(self) -> OnnxForm | None:
        return RankingForm(self._task) if pooled_columns(self._layout, self._task.options) else None

    def _is_worth_ranking(self) -> bool:
        """With a history, or with lists that were long in training. Sparse rows have no columns to share."""
        ids_per_row = self._features.row_frequencies()[self._features._encoder.first_id_row :].sum()
        has_long_lists = self._features._schema.format == "table" and ids_per_row > self._layout.fields + _LONG_LIST
        return bool(self._histories or has_long_lists)

    def feed(self, batch: dict[str, Any]) -> dict[str, Any]:
        inputs = {name: self.padded(batch[name], -1) for name in self._histories}
        if "vectors" in batch:
            inputs["vectors"] = batch["vectors"]
        if "field" in batch:
            inputs |= {name: self.padded(batch[name]) for name in ("index", "field", "value")}
            inputs["mask"] = np.arange(inputs["index"].shape[1]) < np.asarray(batch["index"].lengths)[:, None]
        elif "index" in batch:
            inputs["index"] = batch["index"].values.reshape(-1, self._layout.indexed_fields)
        return inputs

    def graph(self, model: Any, inputs: dict[str, Any]) -> tuple[Any, ...]:
        logit = model(self._batch_of(inputs))
        return self._task.target.decode_tensor(logit), logit

    def _batch_of(self, inputs: dict[str, Any]) -> dict[str, Any]:
        import torch

        batch: dict[str, Any] = dict(inputs) | {
            name: self.ragged(inputs[name], inputs[name] >= 0) for name in self._histories
        }
        if "mask" in inputs:
            places = self.ragged(torch.arange(inputs["mask"].numel()).view_as(inputs["mask"]), inputs["mask"])
            batch |= {
                name: places.with_values(inputs[name].flatten()[places.values]) for name in ("index", "field", "value")
            }
        elif "index" in inputs:
            rows, fields = inputs["index"].shape
            batch["index"] = jl.Ragged(inputs["index"].flatten(), torch.arange(rows + 1) * fields)
        return batch

    def restore(self, outputs: dict[str, Any], batch: dict[str, Any]) -> Any:
        return outputs["logit"]

    def _raw(self, graph: Any) -> dict[str, str]:
        if self._features._encoder.hash_buckets:
            raise jl.JaglineError(
                "this run hashes its ids, and ONNX has no operator for that hash; leave out --raw, or train without "
                "--hash-buckets"
            )
        self._slots = self._features._slots()
        return self._features._encoder.to_onnx(graph, self._slots)

    def _raw_sample(self, rng: np.random.Generator, rows: int) -> dict[str, np.ndarray]:
        """Some of training's own cells, and some that each of a column's fields makes up."""
        columns = self._features._encoder.raw_sample(rng, rows, self._slots)
        for name, own in (read_examples(self._features._ids) if self._features._ids else {}).items():
            if name in columns:
                columns[name][: len(own[: rows // 2])] = own[: rows // 2]
        return columns

    def vectors(self, model: Any) -> Iterator[pa.RecordBatch]:
        ids, table = self._features._ids_with_text(), model.tables[-1].weight.detach()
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


class RankingForm(ClickForm):
    """The same model with further inputs, of one row, for what the context shares with all the candidates."""

    def __init__(self, task: Any) -> None:
        super().__init__(task)
        self._pooled = pooled = pooled_columns(self._layout, task.options)
        self.inputs = [*self.inputs] + [
            replace(port, name=CONTEXT + port.name, shape=(1, f"{CONTEXT}{port.shape[1]}"))
            for port in self.inputs
            if port.name in pooled or (port.name == "mask" and "index" in pooled)
        ]

    def feed(self, batch: dict[str, Any]) -> dict[str, Any]:
        return super().feed(batch) | {CONTEXT + name: each for name, each in super().feed(batch[CONTEXT]).items()}

    def _batch_of(self, inputs: dict[str, Any]) -> dict[str, Any]:
        context = {name.removeprefix(CONTEXT): each for name, each in inputs.items() if name.startswith(CONTEXT)}
        return super()._batch_of(inputs) | {CONTEXT: super()._batch_of(context)}

    def sample(self, rng: np.random.Generator, lengths: np.ndarray) -> dict[str, Any]:
        context = super().sample(rng, lengths[:1])
        return super().sample(rng, lengths) | {CONTEXT: {name: context[name] for name in self._pooled}}
