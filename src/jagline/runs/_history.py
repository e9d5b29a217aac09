"""A run's log lines: `metrics.jsonl`, and its trackers."""

import json
import math
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from jagline.runs._layout import HISTORY
from jagline.runs._progress import Progress
from jagline.runs._trackers import Tracker, close_tracker, open_tracker
from jagline.util._files import explaining_os_errors


class History:
    """`metrics.jsonl`. It is cut back to the checkpoint on a resume, so that no step is in it twice."""

    def __init__(self, run: Path, progress: Progress, trackers: Sequence[str | Tracker]) -> None:
        self._path = run / HISTORY
        self._trackers = [open_tracker(choice, run, progress.step + 1) for choice in trackers]
        with explaining_os_errors(f"write {self._path}"):
            self._file = self._path.open("ab+", buffering=0)
            self._file.seek(0)
            self._file.truncate(self._file.read(progress.log_bytes).rfind(b"\n") + 1)

    def add(self, line: dict[str, Any]) -> None:
        finite = {name: value if value is None or math.isfinite(value) else None for name, value in line.items()}
        with explaining_os_errors(f"write {self._path}"):
            self._file.write(json.dumps(finite).encode() + b"\n")
        for tracker in self._trackers:
            scalars = {name: value for name, value in finite.items() if name != "step" and value is not None}
            tracker.log(line["step"], scalars)

    def size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def sync(self) -> None:
        with explaining_os_errors(f"write {self._path}"):
            os.fsync(self._file.fileno())

    def close(self, *, failed: bool) -> None:
        with suppress(OSError):
            self._file.close()
        for tracker in self._trackers:
            close_tracker(tracker, failed=failed)
