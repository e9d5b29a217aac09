"""`Scorer`: what the recipes share in scoring a run."""

from __future__ import annotations

import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import torch
from torch import nn

from jagline.cluster._rendezvous import assign_devices
from jagline.formats._cache import caching_in
from jagline.loading._batches import join, map_tensors, to_device
from jagline.loading._loader import take
from jagline.loading._memory_store import MemoryStore
from jagline.loading._progress import Context, generator_from
from jagline.pipeline._options import reading_for
from jagline.remote._cache import temporary_folder
from jagline.training._predict import evaluate, predict
from jagline.util._errors import JaglineError, require_count

if TYPE_CHECKING:
    from jagline.formats import InputFile, MemoryRows
    from jagline.runs._run import Run
    from jagline.store._store import Store


@dataclass(frozen=True)
class Encoded:
    """Rows that are ready for the model, once `transform` has seen their batches."""

    store: Store | MemoryStore
    transform: Callable[..., Any] | None = None

    def batch(self, rows: range) -> dict[str, Any]:
        """These rows, as the model takes them."""
        batch = take(self.store, rows)
        context = Context(generator_from(0), step=0, epoch=0, training=False)
        return self.transform(batch, context) if self.transform else batch


class Scorer(ABC):
    """A trained run, ready for raw rows. A recipe says how they are encoded, and what the model's outputs mean.

    Attributes:
        schema: The columns that every prediction has.
        batch_size: Rows in a batch, unless the user names a number.
    """

    schema: pa.Schema
    batch_size = 512

    def __init__(self, run: Run, scoring: Any) -> None:
        require_count("batch_size", scoring.batch_size)
        require_count("workers", scoring.workers)
        run._check_attachments()
        self.run, self.scoring = run, scoring

    @abstractmethod
    def build_model(self) -> nn.Module:
        """The model. The run's weights are loaded into it afterwards."""

    @abstractmethod
    def encode_files(self, paths: Sequence[str]) -> Encoded:
        """Encode files or stores, which need no label."""

    @abstractmethod
    def encode_rows(self, rows: MemoryRows) -> Encoded:
        """Encode one row or more, as `encode_files` would. It should be quick, and write nothing."""

    @abstractmethod
    def predictions(self, encoded: Encoded) -> Iterable[Any]:
        """Batches for `jagline.formats.write_table`, in input order."""

    @abstractmethod
    def evaluate(self, paths: Sequence[str]) -> dict[str, Any]:
        """`rows` and the recipe's metrics, on labelled files or, with no paths, on the run's own test split."""

    def evaluate_rows(self, rows: MemoryRows) -> dict[str, Any]:
        """As `evaluate`, for rows in memory."""
        return self.evaluate_file(rows.file())

    def evaluate_file(self, file: InputFile) -> dict[str, Any]:
        """Call `evaluate` on a temporary copy of the file, with a temporary cache."""
        with temporary_folder() as scratch, caching_in(scratch / "cache"):
            path = scratch / "rows"
            with file.open() as content, path.open("wb") as copy:
                shutil.copyfileobj(content, copy)
            try:
                return self.evaluate([str(path)])
            except JaglineError as error:
                raise JaglineError(str(error).replace(str(path), file.name)) from error

    def predict(self, paths: Sequence[str]) -> Iterable[Any]:
        """`predictions` for files or stores."""
        yield from self.predictions(self.encode_files(paths))

    @cached_property
    def device(self) -> torch.device:
        """Where the model runs in this process."""
        return assign_devices(self.scoring.device, 1)[0]

    @cached_property
    def model(self) -> nn.Module:
        """The trained model. For an export, a module that calls onnxruntime takes its place."""
        with torch.random.fork_rng([]):
            model = self.build_model()
        self.run.load_weights(model, checkpoint=self.scoring.checkpoint)
        return model.to(self.device).eval()

    def outputs(self, encoded: Encoded, model: nn.Module | None = None) -> Any:
        """What the model, or a module around it, gives for all the rows."""
        model, arguments = self.model if model is None else model, self._arguments(encoded)
        if not isinstance(encoded.store, MemoryStore):
            return predict(model, encoded.store, **arguments)
        # `predict` starts workers and borrows the global generators, neither of which suits a service.
        rows, size = range(len(encoded.store)), arguments["batch_size"]
        with torch.no_grad():
            batches = (to_device(encoded.batch(rows[start : start + size]), self.device) for start in rows[::size])
            return join([map_tensors(model(batch), torch.Tensor.cpu) for batch in batches])

    def scores(
        self, encoded: Encoded, metrics: Sequence[Any], *, forward: Callable[..., Any] | None = None
    ) -> dict[str, Any]:
        """`rows` and the metrics, for labelled rows."""
        scores = evaluate(self.model, encoded.store, metrics=metrics, forward=forward, **self._arguments(encoded))
        return {"rows": len(encoded.store)} | scores

    def batch_size_for(self, encoded: Encoded) -> int:
        """The batch size for scoring these rows. By default `batch_size`."""
        return self.batch_size

    def _leave_users_out(self, folder: Path) -> None:  # noqa: B027
        """Fit an export's copy of the run's files for a reader who must not learn about single users."""

    def _reading_files(self) -> AbstractContextManager[None]:
        return reading_for(self.scoring, self.run.settings)

    def _arguments(self, encoded: Encoded) -> dict[str, Any]:
        """The keyword arguments of `predict` and `evaluate`."""
        return {
            "batch_size": self.scoring.batch_size or self.batch_size_for(encoded),
            "transform": encoded.transform,
            "workers": self.scoring.workers,
            "device": self.scoring.device,
        }
