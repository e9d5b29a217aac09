"""Parsed rows, kept on disk between the pass that counts ids and the pass that encodes them."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Self

import numpy as np
import pyarrow as pa

from jagline import JaglineError
from jagline.formats import cache_folder
from jagline.recipes.ctr._rows import Cells, Entries, Rows


class Spool:
    """A nameless file in the cache, which the system removes however the process ends."""

    def __enter__(self) -> Self:
        with _explaining_failure():
            cache_folder().mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=cache_folder())
        self._pieces = 0
        self._like: Rows | None = None
        return self

    def __exit__(self, *error: object) -> None:
        with suppress(OSError):  # a full disk has been reported already
            self._file.close()

    def record(self, rows: Rows) -> None:
        """All must have the same columns, none of them text."""
        arrays = _arrays(rows)
        with _explaining_failure():
            self._file.write(np.array([len(array) for array in arrays], np.int64).data)
            for array in arrays:
                self._file.write(np.ascontiguousarray(array).data)
            self._file.flush()
        self._pieces += 1
        self._like = rows

    def replay(self) -> Iterator[Rows]:
        if (like := self._like) is None:
            return
        kinds = [array.dtype for array in _arrays(like)]
        self._file.seek(0)
        for _ in range(self._pieces):
            lengths = self._read(np.dtype(np.int64), len(kinds)).tolist()
            arrays = map(self._read, kinds, lengths)
            passed_on = {name: pa.array(next(arrays)) for name in like.passed_on}
            cells = [Cells(next(arrays), None if each.lengths is None else next(arrays)) for each in like.cells]
            yield Rows(lengths[0], passed_on, cells, Entries(*arrays) if like.entries else None)

    def _read(self, kind: np.dtype, length: int) -> np.ndarray:
        with _explaining_failure():
            return np.frombuffer(self._file.read(length * kind.itemsize), kind)


def _arrays(rows: Rows) -> list[np.ndarray]:
    cells = [array for each in rows.cells for array in each if array is not None]
    return [*(column.to_numpy() for column in rows.passed_on.values()), *cells, *(rows.entries or ())]


@contextmanager
def _explaining_failure() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise JaglineError(
            f"cannot keep parsed rows in {cache_folder()}: {error.strerror or error}; "
            "set JAGLINE_CACHE to a writable folder with more room"
        ) from error
