"""onnxruntime, on the CPU."""

import os
import sys
from pathlib import Path
from typing import Any

from jagline.util._errors import JaglineError, import_extra
from jagline.util._machine import usable_cores


def onnxruntime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it is read at the import
    return import_extra("onnxruntime", "onnx")


def open_session(path: Path) -> Any:
    runtime = onnxruntime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = _threads()
    options.log_severity_level = 4  # its errors arrive as exceptions too
    try:
        return runtime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    except Exception as error:  # its errors share no other base
        raise JaglineError(f"onnxruntime cannot load {path}: {error}; copy or export it again") from error


def _threads() -> int:
    """The number of threads that torch uses, or would use if it were imported."""
    if torch := sys.modules.get("torch"):
        return torch.get_num_threads()
    return int(named) if (named := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() else usable_cores()
