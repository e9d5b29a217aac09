"""How a model is called on a batch."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from jagline.loading._batches import Pair

Forward = Callable[[Any, Any], Any]


def call_model(model: nn.Module, batch: Any) -> Any:
    """The default: `model(x)` for a Dataset of `(x, y)`, and otherwise `model(batch)`."""
    return model(batch.x) if isinstance(batch, Pair) else model(batch)


def add_hint(error: Exception, forward: Forward, batch: Any) -> None:
    """Add a note on how jagline calls the model and the loss, if the error suggests that they expected tensors."""
    kind, first = type(batch).__name__, "..."
    is_about_the_batch = kind in str(error) or "positional argument" in str(error) or "tuple" in str(error)
    if not (isinstance(error, (TypeError, AttributeError)) and is_about_the_batch):
        return
    if isinstance(batch, Pair):
        error.add_note(
            "jagline: for rows of (x, y) the calls are model(x), or forward(model, batch) if you give one, and "
            "loss(output, batch). The loss is given y alone if its second parameter is named y, target or labels"
        )
        return
    if isinstance(batch, Mapping) and batch:
        kind, first = f"dict of {', '.join(map(str, batch))}", f"batch[{next(iter(batch))!r}]"
    call, remedy = "forward(model, batch)", ""
    if forward is call_model:
        call = "model(batch)"
        remedy = f" To call the model another way, pass forward=lambda model, batch: model({first}), or model(**batch)."
    error.add_note(
        f"jagline: the calls are {call} and loss(output, batch), where the batch is a {kind}.{remedy} "
        "A loss function takes its target from the batch"
    )
