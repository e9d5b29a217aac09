"""The scorer of every recipe that is built on the pipeline."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from torch import nn

import jagline as jl
from jagline.formats import MemoryRows
from jagline.formats._raw_input import Source
from jagline.pipeline._packing import Packer
from jagline.pipeline._recipe import recipe_of
from jagline.pipeline._run_records import own_test_split, training_columns
from jagline.pipeline._scorer import Encoded, Scorer
from jagline.pipeline._task import Task


class TaskScorer(Scorer):
    """Scores by way of the recipe's `task`. Exports also read its `preprocessor` and the run's `options`."""

    def __init__(self, run: jl.Run, scoring: Any) -> None:
        super().__init__(run, scoring)  # which checks the run's files, so it comes before they are read
        recipe = recipe_of(run)
        preprocessor = recipe.preprocessor.load(run, scoring)
        self.task: Task = recipe.task(preprocessor, recipe.Options(**run.settings["options"]), run, scoring)
        self.preprocessor, self.options = self.task.preprocessor, self.task.options
        self.schema, self.batch_size = self.task.schema, self.task.batch_size
        self._packer = Packer(recipe)
        self._warned: set[str] = set()
        self._how_to_read: dict[str, Any] = {"scoring": True, "training_columns": training_columns(run)}

    def build_model(self) -> nn.Module:
        return self.task.build_model()

    def encode_files(self, paths: Sequence[str], *, labelled: bool = False) -> Encoded:
        source = self._packer.source(paths, self.scoring, labelled=labelled, **self._how_to_read)
        return self.task.encoded(self._packer.rows(source, self.preprocessor))

    def encode_rows(self, rows: MemoryRows, *, labelled: bool = False) -> Encoded:
        source = Source(rows=rows, options=self.scoring, labelled=labelled, _warned=self._warned, **self._how_to_read)
        return self.task.encoded(self.preprocessor.in_memory(source))

    def predictions(self, encoded: Encoded) -> Iterable[Any]:
        return self.task.predictions(self, encoded) if len(encoded.store) else [self.schema.empty_table()]

    def evaluate(self, paths: Sequence[str]) -> dict[str, Any]:
        encoded = self.encode_files(paths, labelled=True) if paths else self.task.encoded(own_test_split(self.run))
        return self.task.evaluate(self, encoded)

    def evaluate_rows(self, rows: MemoryRows) -> dict[str, Any]:
        return self.task.evaluate(self, self.encode_rows(rows, labelled=True))

    def batch_size_for(self, encoded: Encoded) -> int:
        return self.task.batch_size_for(encoded)

    def _leave_users_out(self, folder: Path) -> None:
        self.preprocessor._leave_users_out(folder)
