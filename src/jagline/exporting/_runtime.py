"""An ONNX file in the place of the torch model that it was made from."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from jagline.exporting._form import OnnxForm
from jagline.exporting._session import open_session


def feed_for(form: OnnxForm, batch: dict[str, Any]) -> dict[str, np.ndarray]:
    tensors = form.feed(batch)
    return {port.name: np.ascontiguousarray(tensors[port.name].numpy(), port.type) for port in form.inputs}


class OnnxModule(nn.Module):
    """Takes the model's batches and gives its outputs, through onnxruntime on the CPU."""

    def __init__(self, path: Path, form: OnnxForm) -> None:
        super().__init__()
        self._path, self.form = path, form
        self._session = open_session(self._path)

    def forward(self, batch: dict[str, Any]) -> Any:
        self._session = self._session or open_session(self._path)
        names = [port.name for port in self.form.outputs]
        outputs = self._session.run(names, feed_for(self.form, batch))
        return self.form.restore(dict(zip(names, map(torch.from_numpy, outputs), strict=True)), batch)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_session": None}  # a worker opens its own
