"""The report that `train` leaves in a run, with its recipe's panels."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

from torch import nn

import jagline as jl
from jagline.pipeline._continuing import lineage_panels
from jagline.pipeline._evaluation import MOST_LEARNT, evaluation
from jagline.pipeline._options import Running
from jagline.pipeline._packing import Prepared
from jagline.pipeline._panels import Bars, Curves, Graph, MarkedText, Panel, Sample, Table
from jagline.pipeline._recipe import Request
from jagline.pipeline._scorer import Scorer
from jagline.pipeline._task import Task
from jagline.runs._layout import REPORT_PAGE, WEIGHTS
from jagline.runs._weights import load_state
from jagline.store._manifest import MANIFEST
from jagline.tables._embedding import split_tables
from jagline.tools._report._page import write_own_page
from jagline.tools._report._panels import Findings, checked_panel, save_findings
from jagline.util._machine import return_free_memory
from jagline.util._messages import quietly, recording_notices, say

_KINDS = {Curves: "curves", Bars: "bars", Table: "table", MarkedText: "marked_text", Graph: "graph"}


def look_at_model(run: jl.Run, setup: Prepared, model: nn.Module, request: Request) -> Findings:
    """The panels of the run's lineage and of its recipe, and its validation scores. A failure is only a warning."""
    return_free_memory()  # which training has left
    found = Findings(panels=[checked_panel(_as_dict(panel) | {"split": ""}) for panel in lineage_panels(run)])
    with _warning("the report lacks some of the recipe's panels"):
        sample = _sample(run, setup, model, request.running)
        split = sample.split
        if split != "training":
            with quietly():
                scorer = Scorer(run, request.recipe.Scoring(device=sample.device, **request.own_class), sample.model)
                split = split if _note_rows(found, scorer, sample) else "training"
        for panel in report(sample) if (report := request.recipe.report) else ():
            found.panels.append(checked_panel(_as_dict(panel) | {"split": split}))
    return found


def _note_rows(found: Findings, scorer: Scorer, sample: Sample) -> bool:
    """Record which rows were scored, and the validation scores. False if the model has learnt the sample's rows."""
    task, stores = scorer.task, {"test": sample.setup.test, "validation": sample.setup.valid}
    found.rows |= {split: _rows_id(task, store) for split, store in stores.items() if store}
    if task.learnt_share(encoded := task.encoded(sample.store)) > MOST_LEARNT:
        if sample.split == "test":  # validation scores are from before a run learns its held-out rows
            found.rows["test"] = None
        return False
    if sample.split == "validation":
        found.validation = evaluation(scorer, encoded)
    return True


def _rows_id(task: Task, store: jl.Store) -> str:
    """Equal for the same rows. Where the task cannot tell, they must also be encoded alike."""
    stores = (jl.Store(file.parent) for file in sorted(store.path.rglob(MANIFEST)))  # with those that rows refer to
    return task._fingerprint(store) or "-".join(each.fingerprint for each in stores)


def leave_report(run: jl.Run, found: Findings) -> None:
    """Keep the findings in the run, and write its page. A failure is only a warning."""
    with _warning("the run has no new report"):
        save_findings(run, found)
        write_own_page([run], run.path / REPORT_PAGE)
        say(f"wrote {REPORT_PAGE} in the run")


@contextmanager
def collecting_warnings() -> Iterator[list[str]]:
    """The list is filled at the end of the block, with each sentence that was said after "warning: "."""
    warnings: list[str] = []
    with recording_notices() as notices:
        yield warnings
    parts = (notice.message.partition("warning: ") for notice in notices)
    warnings += dict.fromkeys(sentence for before, _, sentence in parts if not before)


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
