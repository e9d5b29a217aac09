"""`log`: values that a model or a loss reports. They travel among the loss's terms, under names with a prefix."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from jagline.loading._batches import map_tensors

T = TypeVar("T")

PREFIX = "log:"

_collecting: list[list[tuple[str, Any]]] = []  # torch.compile can trace a list, and not a ContextVar


def log(name: str, value: Any) -> None:
    """From inside a model or a loss: report a value's mean in the log, without adding it to the loss.

    A tensor's elements count one each, a single number counts once for each of the slice's rows, and a `Loss` gives its
    own sum and count. In validation it becomes a score. Outside `fit` and `evaluate` this does nothing.
    """
    if _collecting:  # a copy is kept, since the caller may go on with `value += ...`
        _collecting[-1].append((name, map_tensors(value, lambda tensor: tensor.detach().clone())))


@contextmanager
def collecting() -> Iterator[list[tuple[str, Any]]]:
    """Yields the list to which `log` appends its (name, value) pairs during the block."""
    _collecting.append([])
    try:
        yield _collecting[-1]
    finally:
        _collecting.pop()


def without_logged(terms: Mapping[str, T]) -> dict[str, T]:
    return {name: term for name, term in terms.items() if not name.startswith(PREFIX)}
