"""What the command does to its own process to start sooner. A program that calls `main` keeps its process as it is."""

import atexit
import gc
import sys

from jagline.pipeline._recipe import Recipe

_owns_process = False


def own_process() -> None:
    """Full collections walk all of torch's objects, which costs a short command two seconds in imports and at exit."""
    global _owns_process
    _owns_process = True
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)


def spare_imports(recipe: Recipe, *, trains: bool = False) -> None:
    """Keep libraries from importing what a shipped recipe does not use. A user's own recipe may use anything."""
    if not (_owns_process and all(str(part).startswith("jagline.") for part in recipe._parts.values() if part)):
        return
    if "pandas" not in sys.modules:
        _hide_pandas_from_arrow()
    if trains and "torch._dynamo" not in sys.modules:
        _unwrap_optimizers()


def _hide_pandas_from_arrow() -> None:
    """pyarrow imports pandas for its first array, in a third of a second. If that fails, it goes on without it."""
    import pyarrow as pa

    class Refusal:
        def find_spec(self, name: str, *where: object) -> None:
            if name == "pandas":
                raise ModuleNotFoundError(name)

    sys.meta_path.insert(0, refusal := Refusal())
    try:
        pa.array([])
    finally:
        sys.meta_path.remove(refusal)


def _unwrap_optimizers() -> None:
    """Take off the wrappers that hide an optimiser from torch's compiler, since they import it, in over a second.

    jagline never compiles an optimiser. A wrapper that torch has renamed stays on.
    """
    import torch
    from torch.optim import Optimizer

    for kind in (each for each in vars(torch.optim).values() if isinstance(each, type) and issubclass(each, Optimizer)):
        for name, method in list(vars(kind).items()):
            wrapper = getattr(getattr(method, "__code__", None), "co_qualname", "").partition(".")[0]
            if wrapper == "_disable_dynamo":
                setattr(kind, name, method.__wrapped__)
            elif wrapper == "_use_grad_for_differentiable":  # no recipe differentiates through an update
                setattr(kind, name, torch.no_grad()(method.__wrapped__))
