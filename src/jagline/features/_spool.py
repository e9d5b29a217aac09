"""Arrow batches that wait on disk between two passes."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

import pyarrow as pa

from jagline.remote._cache import cache_folder
from jagline.util._errors import JaglineError


class Spool:
    """A nameless file in the cache, which the system removes however the process ends."""

    def __enter__(self) -> Self:
        with _explaining_failure():
            cache_folder().mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=cache_folder())
        self._writer: Any = None
        self._is_open = True
        return self

    def __exit__(self, *error: object) -> None:
        with suppress(OSError):  # a full disk has been reported already
            self._file.close()

    def record(self, batch: pa.RecordBatch) -> None:
        with _explaining_failure():
            self._writer = self._writer or pa.ipc.new_stream(self._file, batch.schema)
            self._writer.write_batch(batch)

    def replay(self) -> Iterator[pa.RecordBatch]:
        if self._writer is None:
            return
        with _explaining_failure():
            if self._is_open:
                self._writer.close()
            self._is_open = False
            self._file.seek(0)
            yield from pa.ipc.open_stream(self._file)


@contextmanager
def _explaining_failure() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise JaglineError(
            f"cannot keep parsed rows in {cache_folder()}: {error.strerror or error}; "
            "set JAGLINE_CACHE to a writable folder with more room"
        ) from error
