"""`--continue-from`: the options and settings that a run takes from the one that it continues."""

import json
from collections.abc import Collection
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import jagline as jl
from jagline.pipeline._options import Training, alternatives_to, flag
from jagline.util._messages import say


def inherited_options(options: Any, given: Collection[str], earlier: jl.Run) -> Any:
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
    if ":" in str(taken.get("model")):  # importing a module:Class runs code, so only the user may name one
        del taken["model"]
    return replace(options, **taken)


def inherited_training(chosen: Training, earlier: jl.Run) -> Training:
    """The user's training options over the earlier run's.

    The optimiser may not change, and --eps may not be added, since that would change ctr's parameter groups.
    """
    was = Training(**earlier.settings.get("training") or _training_of_version_1(earlier))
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


def _training_of_version_1(run: jl.Run) -> dict[str, Any]:
    """Runs of jagline 0.1 recorded their optimiser, but not the options. ctr's last group had half of --lr."""
    settings = run._config["settings"]
    kind, *groups = settings["optimizer"].values()
    own = {name: groups[0].get(name) for name in ("lr", "weight_decay", "momentum", "eps")}
    optimizer = own if len(groups) == 1 else {"lr": 2 * groups[-1]["lr"]}
    return (
        {"optimizer": kind.lower()}
        | optimizer
        | {name: settings[name] for name in ("batch_size", "token_budget", "clip", "precision")}
    )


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
