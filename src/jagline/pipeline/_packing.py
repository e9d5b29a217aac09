"""The user's paths as stores. Raw files are packed once, through the cache."""

import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import xxhash

import jagline as jl
from jagline.formats import cached
from jagline.formats._paths import expand
from jagline.formats._raw_input import Source
from jagline.pipeline._preprocessor import Preprocessor
from jagline.pipeline._stores import COLUMNS, cached_for, open_stores
from jagline.util._files import write_json
from jagline.util._messages import say_progress

_ROWS = "rows"  # the store in an entry of the cache


class Packer:
    """Packs for the recipe `name`, whose preprocessor is of the class `kind`."""

    def __init__(self, name: str, kind: type[Preprocessor]) -> None:
        self._name, self._kind = name, kind
        self._metadata = {"recipe": name}

    def source(self, paths: Sequence[str], options: Any, **how: Any) -> Source:
        return Source(paths=tuple(paths), stores=open_stores(paths, self._name), options=options, **how)

    def fitted(self, source: Source) -> jl.Store:
        """Fit a preprocessor and pack the training rows. As after `pack`, the store holds the preprocessor too."""
        return self._cached(source, None, lambda out: self.pack(source, out, None))

    def grown(self, source: Source, earlier: Preprocessor, forget_after: int) -> jl.Store:
        """As `fitted`, with a preprocessor that has grown from `earlier`."""

        def write(out: Path) -> None:
            earlier.grow_and_write(source, out, self._metadata_for(source), forget_after)[0].save(out)
            source.bad_rows.report()

        return self._cached(source, None, write, {"grown": earlier.cache_key, "forget_after": forget_after})

    def rows(self, source: Source, preprocessor: Preprocessor) -> jl.Store:
        """The rows as `preprocessor` encodes them."""
        if source.stores and (store := preprocessor.reuse(source)) is not None:
            return store
        return self._cached(source, preprocessor, lambda out: self._write(source, out, preprocessor))

    def pack(self, source: Source, out: Path, preprocessor: Preprocessor | None) -> tuple[Preprocessor, jl.Store]:
        """Write a store that holds its preprocessor. Without one, one is fitted."""
        if preprocessor is None:
            preprocessor, store = self._kind.fit_and_write(source, out, self._metadata_for(source))
            source.bad_rows.report()
        else:
            store = self._write(source, out, preprocessor)
        preprocessor.save(out)
        return preprocessor, store

    def saved(self, preprocessor: Preprocessor, train: jl.Store, columns: list[str]) -> dict[str, Path]:
        """What `save` writes, and the names of the training tables' columns, for the run to keep."""

        def build(folder: Path) -> None:
            preprocessor.save(folder)
            if columns:
                write_json(folder / COLUMNS, {"format": "jagline-columns", "version": 1, "columns": columns})

        settings = self._metadata | {"saved": preprocessor.cache_key, "columns": columns}
        folder = cached_for(train, settings, build, what=f"the {self._name} preprocessor")
        return {path.name: path for path in sorted(folder.iterdir())}

    def _metadata_for(self, source: Source) -> dict[str, Any]:
        """`training_columns` is still empty here. Reading the rows fills it, before the store's metadata is written."""
        return self._metadata | {"training_columns": source.training_columns}

    def _write(self, source: Source, out: Path, preprocessor: Preprocessor) -> jl.Store:
        store = preprocessor.write(source, out, self._metadata_for(source))
        source.bad_rows.report()
        return store

    def _cached(
        self, source: Source, preprocessor: Preprocessor | None, write: Callable[[Path], object], growth: Any = None
    ) -> jl.Store:
        def build(folder: Path) -> None:
            if not source.scoring:
                say_progress(f"packing {source.name}")
            write(folder / _ROWS)

        if preprocessor is None:
            dependencies = self._kind.depends_on(source)
        else:
            dependencies = preprocessor.encoding_depends_on(source)
        settings = self._metadata | {
            "preprocessor": None if preprocessor is None else preprocessor.fingerprint,
            "code": _code_checksum(self._kind),
            "settings": dependencies.settings,
            "growth": growth,
            "further files": len(dependencies.files),
            "use": [source.labelled, source.training, source.scoring, source.part],
            "checks": [source.bad_rows.skip, getattr(source.options, "strict", False)],
            "known columns": source.training_columns if source.scoring else None,
            "names": _relative_names(source.paths) if dependencies.names else None,
        }
        what = f"{self._name} rows of {source.name}"
        entry = cached([*source.paths, *dependencies.files], settings, build, what=what)
        return jl.Store(entry / _ROWS)


def _code_checksum(kind: type) -> str | None:
    """A checksum of the file that defines the class, so that rows are packed again after its author edits it."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return xxhash.xxh3_64_hexdigest(Path(file).read_bytes()) if file and Path(file).is_file() else None


def _relative_names(paths: Sequence[str]) -> list[str]:
    """The local files' names from the folder that holds them all, so that this folder can be moved."""
    files = [file.absolute() for file in expand(paths) if isinstance(file, Path)]
    shared = os.path.commonpath([file.parent for file in files]) if files else ""
    return [str(file.relative_to(shared)) for file in files]
