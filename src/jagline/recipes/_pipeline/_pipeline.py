"""`Pipeline`: the functions of a `Recipe`, written once for any preprocessor, hold-out rule and task."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import jagline as jl
from jagline._messages import say
from jagline.recipes._pipeline._packing import Packer
from jagline.recipes._protocol import Data, Setup
from jagline.recipes._stores import EXAMPLE, Splits, derived, open_stores
from jagline.runs._storage import is_run

if TYPE_CHECKING:
    from jagline.recipes._scorer import Scorer

_EXAMPLE_ROWS = 16


@dataclass(frozen=True, kw_only=True)
class Pipeline:
    """Each part is a class, or its name as "module:Class". With `traced`, the run keeps rows to export the model by."""

    name: str
    Options: type
    preprocessor: Any
    hold_out: Any
    task: Any
    traced: bool

    def prepare(self, data: Data, options: Any) -> Setup:
        packer, rule = self._packer(), _class(self.hold_out)()
        paths = {"train": data.train, "valid": data.valid, "test": data.test}
        given = {role: packer.source(some, options) for role, some in paths.items() if some}
        sources = rule.sources(given, data)
        sources["train"] = replace(sources["train"], training=True)
        preprocessor = _class(self.preprocessor).inherit(data, sources["train"])
        if preprocessor is None:
            train = packer.fitted(sources["train"])
            preprocessor = _class(self.preprocessor).load(train, options)
        else:
            train = packer.rows(sources["train"], preprocessor)
        say(preprocessor.describe(train))
        valid, test = (
            packer.rows(sources[role], preprocessor) if role in sources else None for role in list(paths)[1:]
        )
        splits = rule.splits(Splits(train, valid, test), data, preprocessor)
        task = _class(self.task)(preprocessor, options)
        setup = task.setup(splits, data)
        columns = _training_columns([train, *sources["train"].stores])
        files = packer.saved(task.preprocessor, setup.train, columns) | dict(setup.files)
        if self.traced:
            files[EXAMPLE] = _first_rows(setup.train).path
        return replace(setup, files=files, settings=setup.settings or {"preprocessor": task.preprocessor.fingerprint})

    def load(self, run: jl.Run, scoring: Any) -> Scorer:
        from jagline.recipes._pipeline._scorer import TaskScorer  # here, so that packing needs no torch

        def make_task() -> Any:
            preprocessor = _class(self.preprocessor).load(run, scoring)
            return _class(self.task)(preprocessor, self.Options(**run.settings["options"]), run, scoring)

        return TaskScorer(run, scoring, self._packer(), make_task)

    def pack(self, paths: Sequence[str], out: Path, options: Any, like: Path | None) -> jl.Store:
        packer, kind = self._packer(), _class(self.preprocessor)
        source = packer.source(paths, options, packing=True)
        inherited = None if like is None else kind.load(self._owner(like), options)
        preprocessor, store = packer.pack(source, out, inherited)
        say(preprocessor.describe(store))
        return store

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
