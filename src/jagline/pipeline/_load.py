"""`load`: a run or an export as an object that scores raw rows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from jagline.exporting._folder import Export, is_export, open_run
from jagline.formats import MemoryRows
from jagline.formats._raw_input import paths_or_rows
from jagline.pipeline._packing import Packer
from jagline.pipeline._predictions import Predictions
from jagline.pipeline._recipe import Scoring, recipe_of
from jagline.pipeline._serving import ExportScorer
from jagline.remote._copies import with_local_paths
from jagline.runs._run import Run
from jagline.util._errors import JaglineError, require_count
from jagline.util._files import PathLike
from jagline.util._messages import quietly
from jagline.util._python_options import built, refuse_unknown

# An export is served without torch, so whatever needs it is imported where it is used.
if TYPE_CHECKING:
    from torch import nn

    from jagline.exporting._form import OnnxForm
    from jagline.pipeline._scorer import Encoded, Scorer

_NO_ROWS = "the exported model takes one row or more, and none were given"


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
        given = paths_or_rows(rows)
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
        given = [] if rows is None else paths_or_rows(rows)
        if isinstance(given, list):
            with self._scorer._reading_files():
                return self._scorer.evaluate(given)
        if not len(given):
            raise JaglineError("there are no rows to evaluate; for the run's own test split, call evaluate() with none")
        with quietly():
            return self._scorer.evaluate_rows(given)

    def inputs(self, rows: Any) -> dict[str, np.ndarray]:
        """The rows as one batch for the exported model: `session.run(None, model.inputs(rows))`."""
        from jagline.exporting._runtime import feed_for

        encoded = self._encoded(paths_or_rows(rows))
        return feed_for(self._form, encoded.batch(range(len(encoded.store))))

    @cached_property
    def _form(self) -> OnnxForm:
        from jagline.exporting._export import onnx_form
        from jagline.exporting._runtime import OnnxModule

        return self.module.form if isinstance(self.module, OnnxModule) else onnx_form(self._scorer)

    def _encoded(self, given: list[str] | MemoryRows) -> Encoded:
        if isinstance(given, list):
            with self._scorer._reading_files():
                return self._scorer.encode_files(given)
        if not len(given):
            raise JaglineError(_NO_ROWS)
        with quietly():
            return self._scorer.encode_rows(given)

    def __repr__(self) -> str:
        run = self._scorer.run
        return f"Model({run.settings['recipe']}, {str(run.url or run.path)!r})"


class _ServedModel(Model):
    """An export that predicts without torch. Only `evaluate` and `module` import it."""

    def __init__(self, export: Export, scoring: Scoring) -> None:
        require_count("batch_size", scoring.batch_size)
        self._export, self._scoring = export, scoring
        recipe, run = recipe_of(export.run), export.run
        serving = recipe.serving(
            recipe.preprocessor.load(run, scoring), recipe.Options(**run.settings["options"]), scoring
        )
        self._served = ExportScorer(export, serving, Packer(recipe))

    def predict(self, rows: Any) -> Predictions:
        return Predictions(self._served.predict(rows))

    __call__ = predict

    def inputs(self, rows: Any) -> dict[str, np.ndarray]:
        if self._export.description.get("raw"):
            raise JaglineError("a raw export takes the columns themselves, as its export.json lists them")
        if (inputs := self._served.inputs(rows)) is None:
            raise JaglineError(_NO_ROWS)
        return inputs

    @cached_property
    def _scorer(self) -> Scorer:  # type: ignore[override]
        return _export_scorer(self._export, self._scoring)

    @cached_property
    def module(self) -> nn.Module:  # type: ignore[override]
        return self._scorer.model

    def __repr__(self) -> str:
        return f"Model({self._export.run.settings['recipe']}, {str(self._export.run.path)!r})"


def load(run: PathLike | Run, *, checkpoint: int | PathLike | None = None, **options: Any) -> Model:
    """A recipe's run, or an export of one, ready to score raw rows.

    Args:
        checkpoint: A kept checkpoint's step, or "last". By default the kept model: the best by validation.
        options: Those of `jagline predict RUN --help`, such as `device`, `batch_size` or `skip_bad_rows`.
    """
    recipe = recipe_of(open_run(run))
    refuse_unknown(options, [recipe.Scoring], "this run has no scoring option")
    scoring = built(recipe.Scoring, options | {"checkpoint": checkpoint})
    if not isinstance(run, Run) and scoring.workers == 1 and is_export(run) and recipe.serving is not None:
        return _ServedModel(_checked_export(run, scoring), with_local_paths(scoring))
    return Model(open_scorer(run, scoring))


def open_scorer(source: PathLike | Run, scoring: Scoring) -> Scorer:
    from jagline.pipeline._task_scorer import TaskScorer

    scoring = with_local_paths(scoring)
    if isinstance(source, Run) or not is_export(source):
        return TaskScorer(open_run(source), scoring)
    return _export_scorer(_checked_export(source, scoring), scoring)


def _checked_export(source: PathLike, scoring: Scoring) -> Export:
    if scoring.checkpoint is not None:
        raise JaglineError(f"{source} is an export, which holds one model; to choose a checkpoint, give the run")
    if scoring.device not in ("auto", "cpu"):
        raise JaglineError(f"jagline scores an export on the CPU; for the device {scoring.device}, give the run")
    export = Export(source)
    export.check()
    return export


def _export_scorer(export: Export, scoring: Scoring) -> Scorer:
    from jagline.exporting._export import onnx_form
    from jagline.exporting._runtime import OnnxModule
    from jagline.exporting._traced import TracedForm

    scorer = open_scorer(export.run, replace(scoring, device="cpu"))
    form = onnx_form(scorer)
    if isinstance(form, TracedForm):
        form.described_by(export.description)
    scorer.model = OnnxModule(export.encoded_model, form)
    scorer.scoring = replace(scorer.scoring, batch_size=scoring.batch_size or form.batch_size)
    return scorer
