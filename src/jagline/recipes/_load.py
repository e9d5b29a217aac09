"""`load`: a run or an export as an object that scores raw rows."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
from torch import nn

from jagline._errors import JaglineError
from jagline._files import PathLike
from jagline._messages import quietly
from jagline.formats import MemoryRows
from jagline.recipes._onnx._export import onnx_form
from jagline.recipes._onnx._folder import MODEL, Export, is_export, open_run
from jagline.recipes._onnx._form import OnnxForm
from jagline.recipes._onnx._runtime import OnnxModule, feed_for
from jagline.recipes._onnx._traced import TracedForm
from jagline.recipes._predictions import Predictions
from jagline.recipes._protocol import Scoring
from jagline.recipes._python_options import built, refuse_unknown
from jagline.recipes._registry import recipe_of
from jagline.recipes._scorer import Encoded, Scorer
from jagline.remote._copies import with_local_paths
from jagline.runs._run import Run
from jagline.store._store import Store


class Model:
    """A recipe's trained model with its preprocessing, made by `load`.

    `rows` is one dict, an iterable of dicts, a pandas or Polars frame, a pyarrow Table, a path or a list of paths.
    Rows in memory are read as they would be from a file, but nothing is cached and nothing is printed.

    Attributes:
        module: The torch model, in evaluation mode. For an export, a module that calls onnxruntime.
    """

    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer
        self.module: nn.Module = scorer.model

    def predict(self, rows: Any) -> Predictions:
        """The columns that `jagline predict` writes, in input order. The rows need no label."""
        given = _paths_or_rows(rows)
        if isinstance(given, list):
            with self._scorer._reading_files():
                batches = list(self._scorer.predict(given))
        else:
            with quietly():
                batches = list(self._scorer.predictions(self._scorer.encode_rows(given))) if len(given) else []
        tables = [pa.table(dict(batch) if isinstance(batch, Mapping) else batch) for batch in batches]
        return Predictions(pa.concat_tables(tables) if tables else self._scorer.schema.empty_table())

    __call__ = predict

    def evaluate(self, rows: Any = None) -> dict[str, Any]:
        """What `jagline eval --json` gives, for labelled rows or else for the run's own test split."""
        given = [] if rows is None else _paths_or_rows(rows)
        if isinstance(given, list):
            with self._scorer._reading_files():
                return self._scorer.evaluate(given)
        if not len(given):
            raise JaglineError("there are no rows to evaluate; for the run's own test split, call evaluate() with none")
        with quietly():
            return self._scorer.evaluate_rows(given)

    def inputs(self, rows: Any) -> dict[str, np.ndarray]:
        """The rows as one batch for the exported model: `session.run(None, model.inputs(rows))`."""
        encoded = self._encoded(_paths_or_rows(rows))
        return feed_for(self._form, encoded.batch(range(len(encoded.store))))

    @cached_property
    def _form(self) -> OnnxForm:
        return self.module.form if isinstance(self.module, OnnxModule) else onnx_form(self._scorer)

    def _encoded(self, given: list[str] | MemoryRows) -> Encoded:
        if isinstance(given, list):
            with self._scorer._reading_files():
                return self._scorer.encode_files(given)
        if not len(given):
            raise JaglineError("the exported model takes one row or more, and none were given")
        with quietly():
            return self._scorer.encode_rows(given)

    def __repr__(self) -> str:
        run = self._scorer.run
        return f"Model({run.settings['recipe']}, {str(run.url or run.path)!r})"


def load(run: PathLike | Run, *, checkpoint: int | PathLike | None = None, **options: Any) -> Model:
    """A recipe's run, or an export of one, ready to score raw rows.

    Args:
        checkpoint: A kept checkpoint's step, or "last". By default the kept model: the best by validation.
        options: Those of `jagline predict RUN --help`, such as `device`, `batch_size` or `skip_bad_rows`.
    """
    kind = recipe_of(open_run(run)).Scoring
    refuse_unknown(options, [kind], "this run has no scoring option")
    return Model(open_scorer(run, built(kind, options | {"checkpoint": checkpoint})))


def open_scorer(source: PathLike | Run, scoring: Scoring) -> Scorer:
    scoring = with_local_paths(scoring)
    if isinstance(source, Run) or not is_export(source):
        run = open_run(source)
        return recipe_of(run).load(run, scoring)
    if scoring.checkpoint is not None:
        raise JaglineError(f"{source} is an export, which holds one model; to choose a checkpoint, give the run")
    if scoring.device not in ("auto", "cpu"):
        raise JaglineError(f"jagline scores an export on the CPU; for the device {scoring.device}, give the run")
    export = Export(source)
    export.check()
    scorer = recipe_of(export.run).load(export.run, replace(scoring, device="cpu"))
    form = onnx_form(scorer)
    if isinstance(form, TracedForm):
        form.described_by(export.description)
    scorer.model = OnnxModule(export.path / MODEL, form)
    scorer.scoring = replace(scorer.scoring, batch_size=scoring.batch_size or form.batch_size)
    return scorer


def _paths_or_rows(rows: Any) -> list[str] | MemoryRows:
    if isinstance(rows, Iterator):  # such as Path.glob, or a generator of dicts
        first = list(islice(rows, 1))
        rows = [*first, *rows] if first and isinstance(first[0], (str, os.PathLike)) else chain(first, rows)
    listed = rows if isinstance(rows, (list, tuple)) else [rows]
    if listed and all(isinstance(item, (str, os.PathLike, Store)) for item in listed):
        return [str(item.url or item.path) if isinstance(item, Store) else os.fspath(item) for item in listed]
    return MemoryRows(rows)
