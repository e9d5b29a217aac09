"""The report that `train` leaves in a run, with its recipe's panels."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

from torch import nn

import jagline as jl
from jagline.pipeline._continuing import lineage_panels
from jagline.pipeline._options import Running
from jagline.pipeline._packing import Prepared
from jagline.pipeline._panels import Bars, Curves, Graph, MarkedText, Panel, Sample, Table
from jagline.pipeline._recipe import recipe_of
from jagline.runs._layout import REPORT_PAGE, WEIGHTS
from jagline.runs._weights import load_state
from jagline.tables._embedding import split_tables
from jagline.tools._report._page import write_own_page
from jagline.tools._report._panels import checked_panel, save_findings
from jagline.util._machine import return_free_memory
from jagline.util._messages import say

_KINDS = {Curves: "curves", Bars: "bars", Table: "table", MarkedText: "marked_text", Graph: "graph"}


def report_panels(run: jl.Run, setup: Prepared, model: nn.Module, running: Running) -> list[dict[str, Any]]:
    """The panels of the run's lineage and of its recipe. A failure is only a warning."""
    return_free_memory()  # which training has left
    panels = [checked_panel(_as_dict(panel) | {"split": "training"}) for panel in lineage_panels(run)]
    with _warning("the report lacks some of the recipe's panels"):
        if (report := recipe_of(run).report) is not None:
            sample = _sample(run, setup, model, running)
            for panel in report(sample):
                panels.append(checked_panel(_as_dict(panel) | {"split": sample.split}))
    return panels


def leave_report(run: jl.Run, panels: list[dict[str, Any]], test_scores: Mapping[str, Any] | None) -> None:
    """Keep the test scores and the panels in the run, and write its page. A failure is only a warning."""
    with _warning("the run has no new report"):
        save_findings(run, test_scores, panels)
        write_own_page([run], run.path / REPORT_PAGE)
        say(f"wrote {REPORT_PAGE} in the run")


def _sample(run: jl.Run, setup: Prepared, model: nn.Module, running: Running) -> Sample:
    device = running.device
    if split_tables(model):
        # Split tables may not fit in memory. The file is mapped, so only the rows that the panels touch are read.
        model.load_state_dict(load_state(run.path / WEIGHTS), assign=True)
        device = "cpu"
    elif running.ray is not None:  # otherwise `fit` has left the kept weights in the model
        run.load_weights(model)
    splits: dict[Any, jl.Store | None] = {"test": setup.test, "validation": setup.valid}
    training = "training", setup.train_in_full
    split, store = next(((split, store) for split, store in splits.items() if store), training)
    return Sample(run=run, setup=setup, model=model, store=store, split=split, device=device)  # type: ignore[arg-type]


def _as_dict(panel: Panel) -> dict[str, Any]:
    for kind, name in _KINDS.items():
        if isinstance(panel, kind):
            return {"kind": name} | {field.name: getattr(panel, field.name) for field in fields(kind)}
    raise jl.JaglineError(f"a panel must be one of {', '.join(kind.__name__ for kind in _KINDS)}, not {panel!r:.60}")


@contextmanager
def _warning(consequence: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # whatever it is, the training is done and saved
        cause = str(error) if isinstance(error, jl.JaglineError) else f"{type(error).__name__}: {error}"
        say(f"warning: {consequence}: {cause}")
