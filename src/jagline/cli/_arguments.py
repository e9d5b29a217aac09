"""The flags that the commands with a recipe's name share."""

from collections.abc import Callable
from typing import Annotated, Any

from cyclopts import Group, Parameter

from jagline.pipeline._options import Files, Running, Training
from jagline.pipeline._recipe import Recipe

DATA, _RECIPE, _TRAINING, _RUNNING = map(Group.create_ordered, ("Data", "Recipe", "Training", "Running"))
Train = Annotated[list[str], Parameter(group=DATA, help="Training data: files, folders, globs, archives or stores.")]
Valid = Annotated[tuple[str, ...], Parameter(group=DATA, help="Validation data, which picks the best model.")]
Test = Annotated[tuple[str, ...], Parameter(group=DATA, help="Test data, scored once at the end and kept in the run.")]
Out = Annotated[str, Parameter(group=DATA, help="The run folder, or its URL.")]
Config = Annotated[str | None, Parameter(help="A TOML file of options, or the name of one that the recipe ships.")]
FileFlags = Annotated[Files, Parameter(name="*", group=DATA)]
TrainingFlags = Annotated[Training, Parameter(name="*", group=_TRAINING)]
RunningFlags = Annotated[Running, Parameter(name="*", group=_RUNNING)]
NO_FILES, NO_TRAINING, NO_RUNNING = Files(), Training(), Running()


def with_options(command: Callable[..., Any], recipe: Recipe) -> Callable[..., Any]:
    command.__annotations__["options"] = Annotated[recipe.Options, Parameter(name="*", group=_RECIPE)]
    command.__kwdefaults__ = (command.__kwdefaults__ or {}) | {"options": recipe.Options()}
    return command
