"""Scalars for TensorBoard. `SummaryWriter` writes from a thread, which prints a traceback when the disk is full."""

import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from jagline.util._errors import import_extra
from jagline.util._files import explaining_os_errors


def import_tensorboard() -> tuple[ModuleType, ModuleType]:
    """The modules of its events and of its records, or an error that says how to install them."""
    return (
        import_extra("tensorboard.compat.proto.event_pb2", "tensorboard"),
        import_extra("tensorboard.summary.writer.record_writer", "tensorboard"),
    )


class EventFile:
    """A new file of events in `folder`. It hides what earlier files there say of `first_step` and later steps."""

    def __init__(self, folder: Path, first_step: int) -> None:
        self._events, records = import_tensorboard()
        # TensorBoard reads files in the order of their names.
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        self._path = folder / f"events.out.tfevents.{seconds}.{nanoseconds:09d}"
        with explaining_os_errors(f"write {self._path}"):
            folder.mkdir(exist_ok=True)
            self._records = records.RecordWriter(self._path.open("wb"))
        self._write(file_version="brain.Event:2")
        self._write(step=first_step, session_log={"status": "START"})

    def log(self, step: int, values: Mapping[str, float]) -> None:
        scalars = [{"tag": name, "simple_value": value} for name, value in values.items()]
        self._write(step=step, summary={"value": scalars})

    def close(self) -> None:
        with suppress(OSError):  # every event was flushed, so a failure has been reported already
            self._records.close()

    def _write(self, **fields: Any) -> None:
        with explaining_os_errors(f"write {self._path}"):
            self._records.write(self._events.Event(wall_time=time.time(), **fields).SerializeToString())
            self._records.flush()
