"""`report.json`: the test scores and the recipe's panels, which a run's other files cannot give."""

import json
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from jagline.runs._layout import REPORT_DATA
from jagline.runs._run import Run
from jagline.util._errors import JaglineError
from jagline.util._files import JSON_SIGNATURE, read_versioned, replacing
from jagline.util._ownership import refuse_foreign_file

_VERSION = 1


class Findings(NamedTuple):
    test: dict[str, Any]
    panels: list[dict[str, Any]]


def save_findings(run: Run, test: Mapping[str, Any] | None, panels: list[dict[str, Any]]) -> None:
    if test is None:  # a finished run that is started again without its test files still has those scores
        with suppress(JaglineError):
            test = read_findings(run).test
    content = {"format": "jagline-report", "version": _VERSION, "step": run.step, "test": test or {}, "panels": panels}
    refuse_foreign_file(run.path / REPORT_DATA, JSON_SIGNATURE)
    with replacing(run.path / REPORT_DATA) as partial:
        partial.write_text(json.dumps(as_json(content), separators=(",", ":")) + "\n", encoding="utf-8")


def read_findings(run: Run) -> Findings:
    """The saved findings. They are empty if the run has been trained further since, and so has another model."""
    path = run.path / REPORT_DATA
    if not path.exists():
        return Findings({}, [])
    content = read_versioned(path, "report", _VERSION)
    test, panels = content.get("test"), content.get("panels")
    if not (isinstance(test, dict) and isinstance(panels, list)):
        raise JaglineError(f"{path} is damaged: it lacks the test scores or the panels")
    return Findings(test, panels) if content.get("step") == run.step else Findings({}, [])


def as_json(value: Any) -> Any:
    """With Python's numbers for numpy's and torch's, and null for those that are not finite."""
    if hasattr(value, "tolist"):
        return as_json(value.tolist())
    if isinstance(value, Mapping):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, (str, int)):
        return value
    return [as_json(item) for item in value] if isinstance(value, Iterable) else str(value)
