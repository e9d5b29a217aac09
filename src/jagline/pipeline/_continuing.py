"""`--continue-from`: what a run inherits from the run that it continues, and the record of the chain of runs."""

import json
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, fields, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import jagline as jl
from jagline.features._shifts import RUNS_COMPARED
from jagline.formats._cache import cached
from jagline.pipeline._options import Running, Training, alternatives_to, flag
from jagline.pipeline._packing import Prepared
from jagline.pipeline._panels import Curves, Panel, Table
from jagline.pipeline._recipe import Request, names_code
from jagline.pipeline._run_records import recorded_settings
from jagline.pipeline._scorer import Scorer
from jagline.remote._copies import with_local_paths
from jagline.runs._run import Run, require_finished
from jagline.runs._storage import is_run
from jagline.util._errors import JaglineError
from jagline.util._files import json_safe
from jagline.util._imports import code_checksum
from jagline.util._messages import say, shown_score

LINEAGE = "lineage"  # in `Run.settings`: the latest runs of the chain, oldest first, down to that run itself
_MOST_RUNS = 400


def with_inherited(request: Request, resumed: jl.Run | None = None) -> Request:
    """The request, with the options that `--continue-from` inherits.

    A continued run that is resumed inherits from itself, so the run that it continued may be gone.
    """
    running, named = request.running, request.running.continue_from
    if (named is not None or running.forget_after) and not request.recipe.continues:
        raise jl.JaglineError(f"the recipe {request.recipe.name} cannot continue a run; --init starts from its weights")
    chain = resumed and resumed.settings.get(LINEAGE)
    if resumed and named and (not chain or (is_run(named) and weights_id(jl.Run(named)) != chain[-1]["from"])):
        raise jl.JaglineError(
            f"{resumed.url or resumed.path} holds a run that did not continue {named} as it is now; choose another "
            "folder, or start again with --resume never"
        )
    if resumed and chain:
        earlier = resumed
    elif named is not None:
        refuse_unfinished(earlier := jl.Run(named), running)
    else:
        return request
    if earlier.settings.get("recipe") != request.recipe.name:
        raise jl.JaglineError(f"--continue-from takes a run of {request.recipe.name}, and {named} is not one")
    forget_after = earlier.settings.get("forget_after") if running.forget_after is None else running.forget_after
    return replace(
        request,
        options=_inherited_options(request.options, request.given, earlier),
        training=_inherited_training(request.training, earlier),
        running=replace(running, forget_after=forget_after),
        files=request.files._or(earlier.settings),
        continued=earlier,
    )


def _inherited_options(options: Any, given: Collection[str], earlier: jl.Run) -> Any:
    """The recipe's options, with the earlier run's value for each that the user left out. Another value is an error.

    A field with the metadata `{"continued": "own"}` is not inherited. One with `"free"` is, but may be changed.
    """
    recorded, taken, conflicts = earlier.settings["options"], {}, []
    for field in fields(options):
        name, value, rule = field.name, getattr(options, field.name), field.metadata.get("continued")
        if rule == "own" or isinstance(value, Path) or name not in recorded:
            continue
        was = tuple(recorded[name]) if isinstance(recorded[name], list) else recorded[name]
        if value is None or (name not in given and value == field.default):
            taken[name] = was
        elif rule != "free" and _normalised(value) != _normalised(was):
            conflicts.append((name, was, value))
    _refuse(conflicts, earlier)
    return replace(options, **{name: value for name, value in taken.items() if not names_code(name, value)})


def _inherited_training(chosen: Training, earlier: jl.Run) -> Training:
    """The user's training options over the earlier run's.

    The optimiser may not change, and --eps may not be added, since a recipe's parameter groups may depend on it.
    """
    was = Training(**recorded_settings(earlier)["training"])
    changed = [
        (name, before, value)
        for name, value in asdict(chosen).items()
        if value is not None
        and (before := getattr(was, name)) is not None
        and _normalised(value) != _normalised(before)
    ]
    _refuse([change for change in changed if change[0] == "optimizer"], earlier)
    _refuse([("eps", None, chosen.eps)] if chosen.eps is not None and was.eps is None else [], earlier)
    if changed:
        say(f"changed from the earlier run: {', '.join(f'{flag(name)} {old} to {new}' for name, old, new in changed)}")
    return chosen._over(was)


def training_to_record(chosen: Training, settled: Training) -> dict[str, Any]:
    """For a later run to inherit: the user's choices, with the optimiser, rate and batch size that were used.

    The recipe derives those from the size of the data, and they should not jump when the next day's log is smaller.
    """
    used = {name: getattr(settled, name) for name in ("optimizer", "lr", *alternatives_to("batch_size"))}
    return {name: value for name, value in (asdict(chosen) | used).items() if value is not None}


def _refuse(conflicts: list[tuple[str, Any, Any]], earlier: jl.Run) -> None:
    if conflicts:
        lines = "".join(
            f"\n  {flag(name)}: was {json.dumps(was)}, now {json.dumps(now)}" for name, was, now in conflicts
        )
        raise jl.JaglineError(
            f"a continued run keeps the columns, the model and the optimiser of {earlier.url or earlier.path}:{lines}\n"
            "Leave these options out, or start a new run without --continue-from"
        )


def _normalised(value: Any) -> Any:
    """The value for comparison: without letter case or spaces, and with ("a,b",) equal to ("b", "a")."""
    if isinstance(value, (tuple, list)):
        return sorted(_normalised(",".join(map(str, value))).split(","))
    return value.casefold().replace(" ", "") if isinstance(value, str) else value


def scores_before(request: Request, setup: Prepared) -> dict[str, Any]:
    """The earlier model's scores on the new training rows. They are cached, so only one worker computes them."""
    run, recipe, shared = request.continued, request.recipe, request.scoring_options
    assert run is not None
    if not (paths := setup.scored_before):
        return {}

    def build(folder: Path) -> None:
        scoring = recipe.Scoring(
            device=request.running.own_device, checkpoint="best", **asdict(request.files), **shared
        )
        scorer: Any = Scorer(run, scoring)
        (folder / "scores.json").write_text(json.dumps(scorer.task.scores_before(scorer, paths)))

    files = [value for value in vars(with_local_paths(request.options)).values() if isinstance(value, Path)]
    key = {"scores of": weights_id(run), "run": run.settings, "options": repr(shared)}
    key |= {"code": code_checksum(recipe.preprocessor), "setup": dict(setup.settings)}  # which newer side tables change
    folder = cached([*paths, *files], key, build, what=f"the scores of {run.url or run.path}")
    return json.loads((folder / "scores.json").read_bytes())


def chain_of(run: jl.Run) -> list[dict[str, Any]]:
    """An entry for each of the latest runs of a chain, oldest first, down to this run."""
    *older, last = run.settings.get(LINEAGE) or [{"run": Path(run.url or run.path).name}]
    return [*older, last | {"valid": run.metrics}]


def lineage_after(earlier: jl.Run, out: Any, rows: int, changes: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The earlier run's chain, with an entry added for the new run `out`. `changes` has its scores and ids."""
    date = f"{datetime.now(UTC):%Y-%m-%d %H:%M}"
    own = {"run": Path(out).name, "date": date, "rows": rows, "from": weights_id(earlier), "before": {}}
    return json_safe([*chain_of(earlier), own | dict(changes)][-_MOST_RUNS:])


def weights_id(run: jl.Run) -> str:
    """A string that identifies the run's kept weights."""
    return run._summary.get("checksum") or f"step {run.step}"


def announce_changes(changes: Mapping[str, Any]) -> None:
    before = changes.get("before", {})
    shown = [
        name for name, value in before.items() if isinstance(value, float) and not name.endswith(("_low", "_high"))
    ]
    scores = ", ".join(f"{name} {shown_score(before[name])}" for name in shown)
    say(f"the earlier model on the new rows: {scores or 'they cannot be scored'}")
    say(f"ids added: {changes.get('added', 0):,}; forgotten: {changes.get('forgotten', 0):,}")
    if changes.get("carried"):
        say(f"{changes['carried']:,} rows that earlier runs held out for validation are learnt now")
    if changes.get("shifted"):
        say(f"warning: the values of these columns have shifted since the earlier run: {', '.join(changes['shifted'])}")


def lineage_panels(run: jl.Run) -> Iterator[Panel]:
    if not run.settings.get(LINEAGE):
        return
    chain = chain_of(run)
    if (metric := next((name for name in chain[-1]["before"] if name != "rows"), None)) is None:
        return

    def score(entry: Mapping[str, Any], when: str) -> float | None:
        value = entry.get(when, {}).get(metric)
        return float(shown_score(value)) if value is not None and math.isfinite(value) else None

    names = {"before": "the earlier model, on this run's rows", "valid": "this run's model, on its validation rows"}
    lines = {
        name: [(number, value) for number, entry in enumerate(chain, 1) if (value := score(entry, when)) is not None]
        for when, name in names.items()
    }
    if lines := {name: points for name, points in lines.items() if points}:
        yield Curves(title="Scores along the chain of runs", x="run", y=metric, lines=lines)
    yield Table(
        title="The chain of runs",
        note="Before it trains, each run scores its rows with the model that it continues. Dates are in UTC.",
        columns=["run", "date", "rows", f"{metric} before", "ids added", "forgotten", "shifted columns"],
        rows=[
            [
                *(entry.get(name) for name in ("run", "date", "rows")),
                score(entry, "before"),
                *(entry.get(name) for name in ("added", "forgotten")),
                ", ".join(entry.get("shifted", ())),
            ]
            for entry in chain
        ],
    )


# --- What a continued run refuses, so that a daily job can be left alone. `--accept` lets each kind pass.

_LEAST_OF_A_CLASS = 10
_LEAST_ROWS = 100  # a few rows that are all ranked wrongly have an interval of no width
# For each main metric, the least gain over a constant from which a model can be seen to collapse: for AUC, 0.65.
_COLLAPSING = {"auc": 0.3, "accuracy": 0.2, "rmse": 0.1, "relative_error": 0.1}
_BACKWARDS, _SHARE_LEFT = -0.1, 1 / 4


def refuse_unfinished(earlier: Run, running: Running) -> None:
    if "unfinished" not in running.accepted or not earlier._summary:
        require_finished(earlier, "To continue it as it is, without the rest of its rows, pass --accept unfinished")


def refuse_bad_rows(changes: Mapping[str, Any], chain: Sequence[Mapping[str, Any]], running: Running) -> None:
    """`changes` are the new run's, and `chain` has the earlier runs, oldest first."""
    found = {}
    if repeated := changes.get("repeated"):
        by = chain[-ago]["run"] if 0 < (ago := repeated.get("runs_ago", 0)) <= len(chain) else None
        found["repeated"] = (
            f"the chain has already learnt {repeated['share']:.0%} of these rows"
            + (f", the most in {by}" if by else ""),
            "Give only the new rows, or continue from the last run that had none of them; or, to learn them twice,",
        )
    elif share := changes.get("learnt_validation"):
        found["repeated"] = (
            f"the chain has learnt {share:.0%} of the rows of --valid, or learns them now as rows that it held out",
            "Validate on later rows or, to validate on these,",
        )
    if broken := list(changes.get("broken") or _collapse(changes.get("before", {}), chain)):
        found["shifted"] = (
            f"the new rows look broken: {'; '.join(broken)}",
            "Mend what writes them or, if the change is real,",
        )
    if refused := {kind: parts for kind, parts in found.items() if kind not in running.accepted}:
        accept = ",".join(sorted({*running.accepted, *refused}))
        problems, remedies = zip(*refused.values(), strict=True)
        remedy = remedies[0] if len(remedies) == 1 else "Give the right rows or, to train on these,"
        raise JaglineError(f"{'; and '.join(problems)}. {remedy} pass --accept {accept}")
    for problem, _ in found.values():
        say(f"warning: {problem}")


def _collapse(before: Mapping[str, Any], chain: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """Ids that were renumbered, or labels that were shuffled or swapped, show only in the earlier model's score.

    A validation score may be far better than the next day's, so it can only show that the labels were swapped.
    """
    if (metric := next((name for name in _COLLAPSING if f"{name}_high" in before), None)) is None:
        return
    if before["rows"] < _LEAST_ROWS:
        return
    if metric == "auc" and min(share := before.get("mean_label", 0.5), 1 - share) * before["rows"] < _LEAST_OF_A_CLASS:
        return
    earlier = [entry["before"] for entry in chain[-RUNS_COMPARED:] if entry.get("before", {}).get(metric) is not None]
    # Validation gives no baseline, so it is measured against today's.
    validated = {f"baseline_{metric}": before.get(f"baseline_{metric}")} | chain[-1].get("valid", {})
    scores = sorted(earlier or [validated], key=lambda each: _gain(metric, each.get(metric), each))
    usual = scores[(len(scores) - 1) // 2]
    good = _gain(metric, usual.get(metric), usual)
    at_best = max(_gain(metric, before[f"{metric}_{end}"], before) for end in ("low", "high"))
    if good >= _COLLAPSING[metric] and at_best < (good * _SHARE_LEFT if earlier else _BACKWARDS):
        now, then = (f"{each[metric]:{'.3f' if metric == 'auc' else '.3g'}}" for each in (before, usual))
        yield f"the earlier model's {'AUC' if metric == 'auc' else metric} on them is {now}, where {then} is usual"


def _gain(metric: str, score: float | None, beside: Mapping[str, Any]) -> float:
    """How much of the way from a constant's score to a perfect one a score has come. `beside` has its references."""
    baseline = {"auc": 0.5, "relative_error": 1.0}.get(metric) or beside.get(f"baseline_{metric}")
    best = 1 if metric in ("auc", "accuracy") else 0
    if score is None or baseline in (None, best):
        return 0
    if metric == "rmse":  # labels that have all moved alike are judged by their mean, and not here
        bias = (beside.get("mean_score") or 0) - (beside.get("mean_label") or 0)
        score = math.sqrt(max(0, score**2 - bias**2))
    return (score - baseline) / (best - baseline)
