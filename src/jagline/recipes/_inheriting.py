"""`--continue-from`: the options and settings that a run takes from the one that it continues."""

import json
from collections.abc import Collection
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import jagline as jl
from jagline._messages import say
from jagline.recipes._options import Training, alternatives_to, flag


def inherited_options(options: Any, given: Collection[str], earlier: jl.Run) -> Any:
    """A recipe's options. A field's metadata can say `{"continued": "own"}`, for one that each run sets for itself,
    or `"free"`, for one that is inherited and may change."""
    recorded, taken, conflicts = earlier.settings["options"], {}, []
    for field in fields(options):
        name, value, rule = field.name, getattr(options, field.name), field.metadata.get("continued")
        if rule == "own" or isinstance(value, Path) or name not in recorded:
            continue
        was = tuple(recorded[name]) if isinstance(recorded[name], list) else recorded[name]
        if value is None or (name not in given and value == field.default):
            taken[name] = was
        elif rule != "free" and _spelled(value) != _spelled(was):
            conflicts.append((name, was, value))
    _refuse(conflicts, earlier)
    if ":" in str(taken.get("model")):
        raise jl.JaglineError(
            f"{earlier.url or earlier.path} has a model of your own, which is imported only when you name it; "
            f"pass --model {taken['model']}"
        )
    return replace(options, **taken)


def inherited_training(chosen: Training, earlier: jl.Run) -> Training:
    """All may change but the optimiser, and whether there is an --eps, which decides ctr's parameter groups."""
    was = Training(**earlier.settings.get("training") or _training_of_version_1(earlier))
    changed = [
        (name, before, value)
        for name, value in asdict(chosen).items()
        if value is not None and (before := getattr(was, name)) is not None and _spelled(value) != _spelled(before)
    ]
    _refuse([change for change in changed if change[0] == "optimizer"], earlier)
    _refuse([("eps", None, chosen.eps)] if chosen.eps is not None and was.eps is None else [], earlier)
    if changed:
        say(f"changed from the earlier run: {', '.join(f'{flag(name)} {old} to {new}' for name, old, new in changed)}")
    return chosen._over(was)


def training_to_record(chosen: Training, settled: Training) -> dict[str, Any]:
    """What the user chose, and those of the recipe's choices that must not follow the size of the next run's data."""
    sizes = {name: getattr(settled, name) for name in ("optimizer", "lr", *alternatives_to("batch_size"))}
    return {name: value for name, value in (asdict(chosen) | sizes).items() if value is not None}


def _training_of_version_1(run: jl.Run) -> dict[str, Any]:
    """Those runs recorded the optimiser, and not the options. Of ctr's several groups, the last has half of --lr."""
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


def _spelled(value: Any) -> Any:
    """Without differences of letter case, spacing, and commas in place of several values."""
    if isinstance(value, (tuple, list)):
        return sorted(_spelled(",".join(map(str, value))).split(","))
    return value.casefold().replace(" ", "") if isinstance(value, str) else value
