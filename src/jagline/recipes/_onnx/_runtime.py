"""An ONNX file in the place of the torch model that it was made from."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from jagline._errors import JaglineError, import_extra
from jagline.recipes._onnx._form import OnnxForm


def onnxruntime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it is read at the import
    return import_extra("onnxruntime", "onnx")


def open_session(path: Path) -> Any:
    runtime = onnxruntime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # its errors arrive as exceptions too
    return runtime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def feed_for(form: OnnxForm, batch: dict[str, Any]) -> dict[str, np.ndarray]:
    tensors = form.feed(batch)
    return {port.name: np.ascontiguousarray(tensors[port.name].numpy(), port.type) for port in form.inputs}


class OnnxModule(nn.Module):
    """Takes the model's batches and gives its outputs, through onnxruntime on the CPU."""

    def __init__(self, path: Path, form: OnnxForm) -> None:
        super().__init__()
        self._path, self.form = path, form
        self._session = self._open()

    def forward(self, batch: dict[str, Any]) -> Any:
        self._session = self._session or self._open()
        names = [port.name for port in self.form.outputs]
        outputs = self._session.run(names, feed_for(self.form, batch))
        return self.form.restore(dict(zip(names, map(torch.from_numpy, outputs), strict=True)), batch)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_session": None}  # a worker opens its own

    def _open(self) -> Any:
        try:
            return open_session(self._path)
        except JaglineError:
            raise
        except Exception as error:  # its errors share no other base
            raise JaglineError(f"onnxruntime cannot load {self._path}: {error}; copy or export it again") from error
