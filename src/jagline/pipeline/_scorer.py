"""`Scorer`: raw rows go through a recipe's encoding, a torch or an ONNX model, and its decoding, batch by batch.

An export can be scored without torch, so whatever needs torch is imported where it is used.
"""

from __future__ import annotations

import json
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import pyarrow as pa

import jagline as jl
from jagline.cluster._team import Team, Workers
from jagline.exporting._folder import RANKING_MODEL, Export, open_whole, run_of
from jagline.exporting._form import OnnxForm, OnnxModel, feed_for
from jagline.formats import MemoryRows
from jagline.formats._raw_input import Source, paths_or_rows
from jagline.interactions._lists import Lists
from jagline.loading._memory_store import MemoryStore
from jagline.loading._prefetch import prefetched
from jagline.pipeline._evaluation import MOST_LEARNT, evaluation
from jagline.pipeline._packing import Packer
from jagline.pipeline._recipe import names_code, recipe_of
from jagline.pipeline._run_records import own_test_split, training_columns
from jagline.pipeline._sketch import SKETCHES, sketched_share
from jagline.pipeline._streams import RawRows, StoredRows
from jagline.pipeline._task import BATCH_ENTRIES, Encoded, Task, as_arrays
from jagline.remote._copies import with_local_paths
from jagline.remote._objects import naming
from jagline.runs._run import Run, require_finished
from jagline.util._errors import JaglineError, require_count
from jagline.util._files import checksum
from jagline.util._machine import return_free_memory
from jagline.util._messages import one_command, quietly, say

if TYPE_CHECKING:
    import torch
    from torch import nn

T = TypeVar("T")

_MOST_KEY_SETS = 100
_TRIM_SECONDS = 2
_ONE_POSITION = threading.RLock()  # all threads see the same `jl.progress()`


class Scorer:
    """A trained run or an export, ready for raw rows. A task gets one in `evaluate` and `predictions`.

    Attributes:
        task: The recipe's task, with its `preprocessor` and the run's `options`.
        run: The run, or what an export keeps of it.
        is_export: Whether the model runs in onnxruntime.
    """

    _split_tables: Any = None  # the `Tables` of a team's worker

    def __init__(
        self, source: Run | Export, scoring: Any, _module: nn.Module | None = None, *, _joins_launcher: bool = False
    ) -> None:
        require_count("batch_size", scoring.batch_size)
        require_count("workers", scoring.workers)
        self._export = export = source if isinstance(source, Export) else None
        self.run = run = run_of(source)
        self.is_export, self._scoring = export is not None, with_local_paths(_checked_for(export, scoring))
        self._recipe = recipe = recipe_of(run)
        if export is None and scoring.checkpoint is None:
            require_finished(run, "To use the model so far, pass --checkpoint best (in Python, checkpoint='best')")
        run._check_attachments()
        with naming(export.name, export.path) if export else nullcontext(), self._reading():
            preprocessor = recipe.preprocessor.load(run, self._scoring)
            self.task: Task = recipe.task(preprocessor, recipe.Options(**run.settings["options"]), run, self._scoring)
            self._onnx = OnnxModel(export.encoded_model, self.form) if export else None
            ranking = export and (export.path / RANKING_MODEL).exists() and self.form._ranking  # older exports lack it
            self._ranking_model = OnnxModel(export.path / RANKING_MODEL, ranking) if export and ranking else None
        self._module, self._team = _module, Team()
        self._workers = Workers(scoring.workers, scoring.ray, self._scoring.device)
        is_shared = scoring.workers > 1 or scoring.ray or (_joins_launcher and self._workers.are_launched)
        self._is_shared = bool(is_shared and self.task._streams)
        if scoring.ray and not self._is_shared:
            raise JaglineError("--ray shares out the files of ctr, without --importance; here, use --workers alone")
        if not (export or self._is_shared):  # workers load it themselves
            self.model = self._trained_model()
        self._packer, self._training_columns = Packer(recipe), training_columns(run)
        self._warned: set[str] = set()
        self._dict_encoders: dict[Any, Any] = {}
        self._check_not_replaced()

    @cached_property
    def model(self) -> Any:
        """The trained model. For an export, a module that calls onnxruntime."""
        return self._onnx.as_module() if self._onnx else self._trained_model()

    @cached_property
    def device(self) -> torch.device:
        """Where the model runs in this process."""
        from jagline.cluster._rendezvous import assign_devices

        return assign_devices(self._scoring.device, 1)[0]

    @cached_property
    def form(self) -> OnnxForm:
        """The exported model's inputs and outputs."""
        if self._recipe.export is not None:
            return self._recipe.export(self.task)
        if self._export is None:
            raise JaglineError("this recipe's inputs are those in an export's export.json; load the export")
        from jagline.exporting._own_model import TracedForm

        return TracedForm(self._export.description)

    def encode(self, data: Any, *, labelled: bool = False) -> Encoded:
        """Encode paths of files or stores, through the cache, or rows in memory, without writing or printing."""
        return self._encode(data, labelled=labelled)

    def _encode(
        self, data: Any, preprocessor: Any = None, *, labelled: bool = False, streamed: bool = False
    ) -> Encoded:
        """`preprocessor` is one that the task keeps for good. `streamed` rows go by once, if the task allows it."""
        preprocessor, streamed = preprocessor or self.task.preprocessor, streamed and self.task._streams
        dicts = [data] if type(data) is dict else data
        are_dicts = not labelled and type(dicts) is list and set(map(type, dicts)) == {dict}
        keys = frozenset().union(*dicts) if are_dicts else None
        # The first dicts with given keys take the usual way, which checks their columns. Later ones take a fast path.
        fast_path = self._dict_encoders.get(kind := (keys, id(preprocessor)))
        if fast_path is None or (store := fast_path(dicts)) is None:
            store = self._store_of(given := paths_or_rows(data), preprocessor, labelled, streamed)
        if keys is not None and fast_path is None and len(self._dict_encoders) < _MOST_KEY_SETS:
            source = Source(options=self._scoring, purpose="predict")
            self._dict_encoders[kind] = preprocessor._dict_encoder(keys, source)
        if store is None:
            return Encoded(MemoryStore(self.task.schema.empty_table()))
        with quiet_in_memory(store):
            encoded = self._in_parts(store) if streamed else self.task.encoded(store)
        return replace(encoded, _paths=given) if labelled and isinstance(given, list) else encoded

    def _in_parts(self, store: Any) -> Encoded:
        encoded = self.task.encoded(store)
        if isinstance(store, MemoryStore):
            return encoded
        parts = store if isinstance(store, RawRows) else StoredRows(store, self._batch_size(encoded), self._team)
        if self._split_tables is not None:
            parts.serve = self._split_tables.serve_until_finished
        return replace(encoded, _parts=parts)

    def predict(self, encoded: Encoded) -> Iterator[pa.Table]:
        """The predictions as they come, in input order. There is at least one table."""
        yield from encoded._in_order(self._tables(encoded))

    def _tables(self, encoded: Encoded) -> Iterator[pa.Table]:
        """This worker's predictions."""
        is_empty = not isinstance(encoded.store, RawRows) and not len(encoded.store)
        for batch in [self.task.schema.empty_table()] if is_empty else self.task.predictions(self, encoded):
            columns = dict(batch) if isinstance(batch, Mapping) else batch
            yield columns if isinstance(columns, pa.Table) else pa.table(columns)

    def evaluate(self, data: Any = None) -> dict[str, Any]:
        """`rows` and the recipe's metrics, for labelled rows or else for the run's own test split."""
        return self._on_team(Scorer._evaluate, data)

    def _evaluate(self, data: Any) -> dict[str, Any]:
        if data is None:
            if getattr(self._scoring, "join", None):
                raise JaglineError("the run's own test split was looked up in training; for --join, give its raw files")
            self._check_not_replaced()
            encoded = (self._in_parts if self.task._streams else self.task.encoded)(own_test_split(self.run))
        else:
            encoded = self._encode(data, labelled=True, streamed=True)
        if isinstance(encoded.store, MemoryStore) and not len(encoded.store):
            raise JaglineError("there are no rows to evaluate; for the run's own test split, call evaluate() with none")
        with quiet_in_memory(encoded.store):
            scores = evaluation(self, encoded)
            if self._team.rank == 0 and (share := self._learnt_share(encoded)) > MOST_LEARNT:
                say(
                    f"warning: the model has learnt from {share:.0%} of the rows that it is scored on, so these scores "
                    "are too good; score rows that it has not trained on"
                )
            return scores

    def _learnt_share(self, encoded: Encoded) -> float:
        share = self.task.learnt_share(encoded)
        if not share and (self.run.path / SKETCHES).exists():
            return sketched_share(self.run.path, self.task._keys_of(encoded))
        return share

    def _on_team(self, work: Callable[[Scorer, Any], T], data: Any) -> T:
        """Call `work` with a scorer and `data`: here, or in each of the workers that share the files."""
        if not self._is_shared:
            return work(self, data)
        data = list(data) if isinstance(data, Iterator) else data
        if isinstance(paths := None if data is None else paths_or_rows(data), MemoryRows):
            return work(self, data)
        sent = _Sent(self)

        def job(team: Team) -> T:
            with one_command(), quietly() if team.rank else nullcontext():
                sent.scorer._join(team, paths)
                return work(sent.scorer, paths)

        return self._workers.run(job, Path.cwd())

    def _join(self, team: Team, paths: Any) -> None:
        self._team, self._scoring = team, replace(self._scoring, workers=1)
        model = self._export.description.get("files") if self._export else self.run._summary
        if len(set(team.gathered(json.dumps([model, paths, self._scoring.batch_size, self._scoring.checkpoint])))) > 1:
            raise JaglineError(
                "the workers share out the files among themselves, but they have different models, paths or options; "
                "give them all the same"
            )
        if team.size > 1 and not self.is_export:
            from jagline.runs._weights import start_split_tables
            from jagline.tables._tables import Tables

            self.device = team.group.device
            self.model = self._trained_model().requires_grad_(False)
            self._split_tables = Tables(self.model, None, team.group, 0, exact=False)
            start_split_tables(self.model, self._split_tables, self._weights)

    @property
    def _place(self) -> str:
        return self._export.name if self._export else self.run.url or str(self.run.path.absolute())

    @cached_property
    def _weights(self) -> Path:
        return self.run._checked_weights(self._scoring.checkpoint)

    @property
    def _version(self) -> str | None:
        """Equal for a run and its exports."""
        return self._export.description.get("model_version") if self._export else checksum(self._weights)

    def stream(self, encoded: Encoded, model: nn.Module | None = None) -> Iterator[tuple[pa.RecordBatch, Any]]:
        """Each batch's stored rows, with what the model, or a module around it, gives for them on the CPU."""
        batches, on_disk = self._batches(encoded), not isinstance(encoded.store, MemoryStore)
        if on_disk and self._scoring.workers > 1 and encoded._parts is None:
            return zip(batches, self._on_workers(encoded, self.model if model is None else model), strict=True)
        prepare, run = self._steps(encoded, self._onnx, model)
        prepared: Iterator[Any] = ((rows, prepare(rows)) for rows in batches)
        if on_disk:
            # If a batch is only a copy of local rows, a thread would take more from the model's cores than it saves.
            is_local = _is_plain(encoded) and not getattr(encoded.store, "url", None)
            is_copy = is_local and (self.is_export or self.device.type == "cpu")
            prepared = _trimming(prepared if is_copy else prefetched(prepared, burst=1))
        if on_disk and not self._onnx:
            prepared = _with_fast_products(prepared, self.model, self._batch_size(encoded))
        return ((rows, run(batch)) for rows, batch in prepared)

    def _stream_with(self, encoded: Encoded, name: str, context: pa.RecordBatch) -> Iterator[Any]:
        """For `rank`: the outputs for each batch, which also has the one row `context` under this name."""
        prepare, run = self._steps(encoded, self._ranking_model)
        shared = {name: prepare(context)}
        return (run(prepare(rows) | shared) for rows in self._batches(encoded))

    def _steps(self, encoded: Encoded, onnx: OnnxModel | None, model: nn.Module | None = None) -> tuple[Any, Any]:
        """The function that makes a batch of stored rows, and the one that runs the model on it."""
        if onnx and encoded.arrays and model is None:
            return encoded.arrays, onnx.on_arrays
        prepare = _as_tensors if _is_plain(encoded) else encoded.batch
        return prepare, partial(_call, self.model if model is None else model, self.device)

    def outputs(self, encoded: Encoded) -> Any:
        """What the model gives for all the rows, joined."""
        from jagline.loading._batches import join

        return join([outputs for _, outputs in self.stream(replace(encoded, arrays=None))], padding=-100)

    def _array(self, encoded: Encoded) -> np.ndarray:
        """The outputs of a model that gives one array. Unlike `outputs`, this needs no torch for an export."""
        return np.concatenate([np.asarray(outputs).copy() for _, outputs in self.stream(encoded)])

    def scores(
        self, encoded: Encoded, metrics: Sequence[Any], *, forward: Callable[..., Any] | None = None
    ) -> dict[str, Any]:
        """`rows` and the metrics, as `jl.evaluate` gives them."""
        from torch.utils.data import DataLoader

        store, bounds = encoded.store, self._bounds(encoded)
        how: dict[str, Any] = {"transform": encoded.transform, "workers": self._scoring.workers, "forward": forward}
        data: Any = store
        if len(bounds) - 1 <= -(-len(store) // self._batch_size(encoded)):
            how["batch_size"] = self._batch_size(encoded)
        else:  # some batches were cut short for their entries
            batches = [range(start, stop) for start, stop in pairwise(bounds)]
            data = DataLoader(range(len(store)), batch_sampler=batches, collate_fn=partial(jl.take, store))  # type: ignore[arg-type]
        return {"rows": len(store)} | jl.evaluate(self.model, data, metrics=metrics, device=self._scoring.device, **how)

    def inputs(self, data: Any) -> dict[str, np.ndarray]:
        """Raw rows as one batch for the exported model."""
        if self._export and self._export.description.get("raw"):
            raise JaglineError("a raw export takes the columns themselves, as its export.json lists them")
        if not len((encoded := self.encode(data)).store):
            raise JaglineError("the exported model takes one row or more, and none were given")
        return feed_for(self.form, (encoded.arrays or encoded.batch)(encoded._all_rows()))

    def _check_not_replaced(self) -> None:
        """The files that were read one after another must be of one model."""
        if self._export:
            timeless = {"exported": None}  # the same model may have been exported again
            is_same = Export(self._export.path).description | timeless == self._export.description | timeless
        else:
            is_same = Run(self.run.path)._config.get("checksums") == self.run._config.get("checksums")
        if not is_same:
            raise JaglineError(f"{self.run.url or self.run.path} was replaced while it was in use; load it again")

    def _trained_model(self) -> Any:
        """Split tables are left to a team's workers. In one process they stay in the file, which is mapped."""
        import torch

        from jagline.loading._progress import Position, after_fit
        from jagline.runs._weights import load_weights, map_split_tables
        from jagline.tables._embedding import splitting_tables

        if self._module is not None:  # at the end of training, which has one with the kept weights
            return self._module.to(self.device).eval()
        if (split := self._scoring.split_tables) is None:
            split = self.run._summary.get("split_tables", False)
        with torch.random.fork_rng([]), splitting_tables(split):
            model = self.task.build_model()
        load_weights(model, self._weights)
        if not self._recipe._is_shipped or names_code("model", getattr(self._scoring, "model", None)):
            step = self.run._step_of(self._scoring.checkpoint)  # for a model that reads `jl.progress()`
            after_fit[model] = Position(step, int(self.run._epochs_at(step)), self.run._summary.get("total_steps", 1))
        if self._team.size == 1:
            map_split_tables(model, self._weights)
        self._check_not_replaced()
        return model.to(self.device).eval()

    def _store_of(self, given: list[str] | MemoryRows, preprocessor: Any, labelled: bool, streamed: bool) -> Any:
        """None for no rows in memory."""
        how: Any = {"purpose": "evaluate" if labelled else "predict", "training_columns": self._training_columns}
        if isinstance(given, list):
            with self._reading():
                source = self._packer.source(given, self._scoring, **how)
                if source.stores or not streamed:
                    return self._packer.rows(source, preprocessor)
            return RawRows(source, preprocessor._stream_encoder(source), self._team, self._reading)
        if not len(given):
            return None
        with quietly():
            source = Source(rows=given, options=self._scoring, _warned=self._warned, **how)
            return preprocessor.in_memory(source)

    def _reading(self) -> AbstractContextManager[Any]:
        """Files are read as in training, unless the user says otherwise."""
        return self._scoring._or(self.run.settings)._reading()

    def _batch_size(self, encoded: Encoded) -> int:
        exported = self._onnx and self.form.batch_size
        return self._scoring.batch_size or exported or encoded.batch_size or self.task.batch_size

    def _batches(self, encoded: Encoded) -> Iterator[pa.RecordBatch]:
        most_entries = (self._onnx and self.form.batch_entries) or BATCH_ENTRIES
        return encoded.batches(self._batch_size(encoded), most_entries, padded=self.is_export)

    def _bounds(self, encoded: Encoded) -> list[int]:
        return [0, *accumulate(map(len, self._batches(encoded)))]

    def _on_workers(self, encoded: Encoded, model: nn.Module) -> list[Any]:
        """Each batch's outputs. They arrive together, when all are done."""
        batches = _BatchesAsRows(encoded.store, encoded.transform, self._bounds(encoded))
        how = {"workers": self._scoring.workers, "device": self._scoring.device}
        return jl.predict(model, batches, batch_size=1, forward=lambda model, batch: [model(batch)], **how)


@dataclass(frozen=True)
class _Sent:
    """A scorer for a worker. Another process opens the run itself, so that no weights are sent."""

    scorer: Scorer

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopened, (self.scorer._place, self.scorer._scoring)


def _reopened(place: str, scoring: Any) -> _Sent:
    with quietly():  # the caller has said all that opening it says
        return _Sent(Scorer(open_whole(place), scoring))


@dataclass(frozen=True)
class _BatchesAsRows:
    """A Dataset with an item for each batch, so that `jl.predict` shares out these very batches."""

    store: Any
    transform: Any
    bounds: list[int]

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, number: int) -> range:
        return range(self.bounds[number], self.bounds[number + 1])

    def collate(self, ranges: list[range]) -> Any:
        return Encoded(self.store, self.transform)._transformed(jl.take(self.store, ranges[0]))


def _trimming(batches: Iterable[Any]) -> Iterator[Any]:
    """Batches of varying sizes fragment the heap, so a long job gives its free memory back from time to time."""
    due = 0.0
    for batch in batches:
        if time.monotonic() >= due:
            return_free_memory()
            due = time.monotonic() + _TRIM_SECONDS
        yield batch


def _with_fast_products(batches: Iterable[Any], model: nn.Module, batch_size: int) -> Iterator[Any]:
    from jagline.training._products import fast_products

    with fast_products(model, batch_size):
        yield from batches


def quiet_in_memory(store: jl.Store | MemoryStore) -> AbstractContextManager[None]:
    """A service scores rows in memory for each request, so nothing is printed about them."""
    return quietly() if isinstance(store, MemoryStore) else nullcontext()


def _call(model: nn.Module, device: torch.device, batch: Any) -> Any:
    import torch

    from jagline.loading._batches import map_tensors, to_device
    from jagline.loading._progress import after_fit, at

    position = after_fit.get(model)
    with torch.no_grad(), _ONE_POSITION if position else nullcontext(), at(*position) if position else nullcontext():
        return map_tensors(model(to_device(batch, device)), torch.Tensor.cpu)


def _is_plain(encoded: Encoded) -> bool:
    """Whether the model takes the stored numbers as they are."""
    return encoded.arrays is as_arrays and encoded.transform is None


def _as_tensors(rows: pa.RecordBatch) -> dict[str, Any]:
    """As `Encoded.batch`, without its checks, which take a fifth of a request's time."""
    import torch

    def tensor(column: Any) -> Any:
        is_list = isinstance(column, Lists)
        return Lists(column.values.copy(), column.lengths).to_ragged() if is_list else torch.tensor(column)

    return {name: tensor(column) for name, column in as_arrays(rows).items()}


def _checked_for(export: Export | None, scoring: Any) -> Any:
    if export is None:
        return scoring
    if scoring.checkpoint is not None:
        raise JaglineError(f"{export.name} is an export, which holds one model; to choose a checkpoint, give the run")
    if scoring.device not in ("auto", "cpu"):
        raise JaglineError(f"jagline scores an export on the CPU; for the device {scoring.device}, give the run")
    return replace(scoring, device="cpu")
