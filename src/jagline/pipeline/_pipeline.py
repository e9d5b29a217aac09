"""`Pipeline`: the functions of a `Recipe`, written once for any preprocessor, hold-out rule and task."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import jagline as jl
from jagline.formats import cached
from jagline.formats._raw_input import Source
from jagline.pipeline._lineage import weights_id
from jagline.pipeline._packing import Packer
from jagline.pipeline._protocol import Data, Setup
from jagline.pipeline._registry import find_recipe
from jagline.pipeline._serving import ExportScorer
from jagline.pipeline._stores import EXAMPLE, Splits, derived, open_stores
from jagline.runs._storage import is_run
from jagline.util._messages import say

if TYPE_CHECKING:
    from jagline.pipeline._scorer import Scorer

_EXAMPLE_ROWS = 16
_SHARED_WITH_SCORING = ("skip_bad_rows", "model", "items", "format")  # passed on when the earlier run is scored


@dataclass(frozen=True, kw_only=True)
class Pipeline:
    """Each part is a class, or "module:Class". With `traced`, the run keeps a few rows on which exports trace it."""

    name: str
    Options: type
    preprocessor: Any
    hold_out: Any
    task: Any
    serving: Any
    traced: bool

    def prepare(self, data: Data, options: Any) -> Setup:
        packer, rule = self._packer(), _class(self.hold_out)()
        paths = {"train": data.train, "valid": data.valid, "test": data.test}
        given = {role: packer.source(some, options) for role, some in paths.items() if some}
        sources = rule.sources(given, data)
        sources["train"] = replace(sources["train"], training=True)
        preprocessor, train = self._training_rows(data, sources["train"])
        say(preprocessor.describe(train))
        valid, test = (
            packer.rows(sources[role], preprocessor) if role in sources else None for role in ("valid", "test")
        )
        splits = rule.splits(Splits(train, valid, test), data, preprocessor)
        task = _class(self.task)(preprocessor, options)
        setup = task.setup(splits, data)
        columns = _training_columns([train, *sources["train"].stores])
        files = packer.saved(task.preprocessor, setup.train, columns) | dict(setup.files)
        if data.continued is not None and data.resumed is None:
            setup = replace(setup, changes={"before": self._scores_before(data, options), **preprocessor.changes})
        if self.traced:
            files[EXAMPLE] = _first_rows(setup.train).path
        return replace(setup, files=files, settings=setup.settings or {"preprocessor": task.preprocessor.fingerprint})

    def load(self, run: jl.Run, scoring: Any) -> Scorer:
        from jagline.pipeline._task_scorer import TaskScorer  # here, so that packing needs no torch

        def make_task() -> Any:
            preprocessor = _class(self.preprocessor).load(run, scoring)
            return _class(self.task)(preprocessor, self.Options(**run.settings["options"]), run, scoring)

        return TaskScorer(run, scoring, self._packer(), make_task)

    def serve(self, export: Any, scoring: Any) -> ExportScorer:
        preprocessor = _class(self.preprocessor).load(export.run, scoring)
        serving = _class(self.serving)(preprocessor, self.Options(**export.run.settings["options"]), scoring)
        return ExportScorer(export, serving, self._packer())

    def pack(self, paths: Sequence[str], out: Path, options: Any, like: Path | None) -> jl.Store:
        packer, kind = self._packer(), _class(self.preprocessor)
        source = packer.source(paths, options, packing=True)
        inherited = None if like is None else kind.like(self._owner(like), options)
        preprocessor, store = packer.pack(source, out, inherited)
        say(preprocessor.describe(store))
        return store

    def _training_rows(self, data: Data, source: Source) -> tuple[Any, jl.Store]:
        packer, kind = self._packer(), _class(self.preprocessor)
        if data.continued is None:
            preprocessor = kind.inherit(data, source)
        else:
            preprocessor = kind.load(data.continued, source.options)
            if data.resumed is None:  # a resumed run's preprocessor has grown already
                train = packer.grown(source, preprocessor, data.forget_after)
                return kind.load(train, source.options), train
        if preprocessor is not None:
            return preprocessor, packer.rows(source, preprocessor)
        train = packer.fitted(source)
        return kind.load(train, source.options), train

    def _scores_before(self, data: Data, options: Any) -> dict[str, Any]:
        """The earlier model's scores on the new training files. They are cached, so only one worker computes them."""
        assert data.continued is not None
        run, kind = data.continued, find_recipe(self.name).Scoring
        names = [name for name in _SHARED_WITH_SCORING if hasattr(kind, name) and hasattr(options, name)]
        shared = {name: getattr(options, name) for name in names}

        def build(folder: Path) -> None:
            scorer: Any = self.load(run, kind(device=data.device, **shared))
            (folder / "scores.json").write_text(json.dumps(scorer.task.scores_before(scorer, data.train)))

        files = [value for value in shared.values() if isinstance(value, Path)]
        settings = {"scores of": weights_id(run), "run": run.settings, "options": repr(shared)}
        folder = cached([*data.train, *files], settings, build, what=f"the scores of {run.url or run.path}")
        return json.loads((folder / "scores.json").read_bytes())

    def _packer(self) -> Packer:
        return Packer(self.name, _class(self.preprocessor))

    def _owner(self, like: Path) -> jl.Store | jl.Run:
        if stores := open_stores([str(like)], self.name):
            return stores[0]
        if not is_run(like) or (run := jl.Run(like)).settings.get("recipe") != self.name:
            raise jl.JaglineError(f"--like takes a store or a run of {self.name}, and {like} is neither")
        return run


def _class(part: Any) -> Any:
    return resolve_name(part) if isinstance(part, str) else part


def _training_columns(stores: Sequence[jl.Store]) -> list[str]:
    return sorted({name for store in stores for name in store.metadata.get("training_columns", ())})


def _first_rows(store: jl.Store) -> jl.Store:
    return derived(store, "its first rows", lambda: [next(store.batches()).slice(0, _EXAMPLE_ROWS)])
