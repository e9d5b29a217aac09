"""The ONNX file of a user's model against what torch gave for the same batches."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jagline.exporting._check import tolerance_for
from jagline.exporting._form import Port
from jagline.exporting._session import open_session
from jagline.exporting.own_model._trees import leaves_of
from jagline.util._errors import JaglineError


class Case(NamedTuple):
    batch: Any
    outputs: list[np.ndarray]  # torch's


def check(path: Path, inputs: Sequence[Port], outputs: Sequence[Port], cases: Sequence[Case]) -> dict[str, Any]:
    """The largest difference, and the sizes of the free axes that were tried. Too large a one is an error."""
    try:
        session = open_session(path)
    except Exception as error:  # onnxruntime's errors share no other base
        raise JaglineError(f"onnxruntime cannot run this model, so nothing was written: {error}") from error
    largest, tried = 0.0, []
    for case in cases:
        leaves = leaves_of(case.batch, "input")
        feed = {port.name: leaves[port.name].tensor.contiguous().numpy() for port in inputs}
        axes = [pair for port in inputs for pair in zip(port.shape, feed[port.name].shape, strict=True)]
        sizes = {name: size for name, size in axes if isinstance(name, str)}
        if any((sizes[name] if isinstance(name, str) else name) != size for name, size in axes):
            continue  # torch takes these sizes, as by broadcasting, but the description rules them out
        if "rows + 1" in sizes:
            sizes = {"rows": sizes.pop("rows + 1") - 1} | sizes
        try:
            results = session.run(None, feed)
        except Exception as error:
            raise _failed(f"fails ({str(error).strip()})", sizes) from error
        if len(results) != len(case.outputs):
            raise _failed(f"has {len(results)} outputs where PyTorch has {len(case.outputs)}", sizes)
        for port, found, wanted in zip(outputs, results, case.outputs, strict=True):
            largest = max(largest, _difference(port.name, found, wanted, sizes))
        if sizes not in tried:
            tried.append(sizes)
    return {"largest_difference": largest, "sizes": tried}


def _difference(name: str, found: np.ndarray, wanted: np.ndarray, sizes: dict[str, int]) -> float:
    if found.squeeze().shape != wanted.squeeze().shape:  # a bare squeeze() in torch also drops a single row's axis
        raise _failed(f"gives {name} the shape {found.shape} where PyTorch gives {wanted.shape}", sizes)
    found, wanted = found.ravel(), wanted.ravel()
    # Where torch gives NaN, as for the mean of an empty row, there is no answer to agree with.
    unequal = (found != wanted) & ~np.isnan(wanted)
    difference = float(np.abs(found[unequal].astype(float) - wanted[unequal]).max(initial=0))
    if wanted.dtype.kind == "f":
        # Equal outputs, such as masked scores of -1e9, do not widen the tolerance for the others.
        agrees = difference <= tolerance_for(float(np.abs(wanted[unequal & np.isfinite(wanted)]).max(initial=0)))
    else:
        agrees = not unequal.any()
    if not agrees:
        raise _failed(f"differs from PyTorch by {difference:.2g} in {name}", sizes)
    return difference


def _failed(problem: str, sizes: dict[str, int]) -> JaglineError:
    where = ", ".join(f"{name} {size}" for name, size in sizes.items())
    return JaglineError(
        f"the ONNX model {problem} at {where}, so nothing was written. Look for a Python `if` on a size, or for "
        "random numbers in evaluation mode"
    )
