"""`Recipe`, how one is found by its name, and what passes between it and the pipeline."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ClassVar

from jagline.pipeline._options import Files, Running, Scoring, Training
from jagline.util._durations import seconds_in
from jagline.util._errors import JaglineError, choices

if TYPE_CHECKING:
    from torch import nn

    import jagline as jl
    from jagline.pipeline._panels import Panel, Sample
    from jagline.pipeline._preprocessor import HoldOut, Preprocessor
    from jagline.pipeline._task import Task

_GROUP = "jagline.recipes"
ScoringClass = type[Scoring]
_SHIPPED = ("bertsum", "classify", "ctr", "din", "narrative", "recommend", "sasrec")


@dataclass(frozen=True, kw_only=True)
class Data:
    """The paths that the user gave: files, folders, globs, archives or stores.

    Args:
        hold_out: Training must stop by validation and `valid` is empty, so the recipe sets training rows aside.
        init: The run whose weights the new one starts from. Its vocabularies should be used again.
        training: What the user chose, for defaults that depend on it.
        resumed: The run that goes on from a checkpoint. Its files can stand in for what it first had to fetch, and its
            weights replace those of `Setup.build_model`.
        device: Where to run a model outside `fit`, as `Setup.finish` may.
        continued: The run of `--continue-from`, whose vocabularies should grow. When a continued run is resumed, it is
            that run itself, and they have grown already.
        forget_after: The runs after which an id that was not seen is forgotten; 0 for never.
    """

    train: Sequence[str]
    valid: Sequence[str] = ()
    test: Sequence[str] = ()
    hold_out: bool = False
    init: jl.Run | None = None
    training: Training = Training()
    resumed: jl.Run | None = None
    device: str = "auto"
    continued: jl.Run | None = None
    forget_after: int = 0

    @property
    def earlier(self) -> jl.Run | None:
        """The run that the weights come from, if any: `resumed`, else `continued`, else `init`."""
        return self.resumed or self.continued or self.init


@dataclass(frozen=True, kw_only=True)
class Setup:
    """A recipe's share of the arguments of `fit`. Those that are not listed here are as `fit` takes them.

    Args:
        build_model: Called once torch is seeded.
        defaults: The recipe's choice for this data, wherever the user makes none. `epochs` is the most to train for
            while validation improves. It must give a batch size or token budget, `epochs`, `optimizer` and `lr`.
        test: Kept in the run, for `eval` without files.
        files: Files and folders to keep in the run, by name: all that scoring needs besides the weights.
        settings: JSON values to keep in `Run.settings["setup"]`. A resume with other values is refused.
        parameter_groups: From the model and the learning rate, the optimiser's groups. A group's `optimizer`, such as
            "adamw", gives it to another optimiser than the chosen one.
        compile_on_gpu: Whether to compile by default on a GPU. It pays where all batches have the same shapes.
        new_rows: For `--continue-from`, as `jl.Continue` takes them.
        finish: Called with the kept model after training, and again if a finished run is started again.
    """

    build_model: Callable[[], nn.Module]
    loss: Callable[..., Any]
    train: jl.Store
    defaults: Training
    valid: jl.Store | None = None
    test: jl.Store | None = None
    metrics: Sequence[Any] = ()
    transform: Callable[..., Any] | None = None
    batching: jl.Batching | None = None
    files: Mapping[str, Path] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    parameter_groups: Callable[[Any, float], list[dict[str, Any]]] | None = None
    finish: Callable[[jl.Run, Any], None] | None = None
    compile_on_gpu: bool = False
    hooks: Sequence[Callable[..., None]] = ()
    new_rows: Mapping[str, tuple[Any, Any]] = field(default_factory=dict)


def _part(name: str) -> Any:
    """A property for one of a recipe's parts, which imports it if it was given as "module:name"."""
    return property(lambda recipe: resolve_name(part) if isinstance(part := recipe._parts[name], str) else part)


@dataclass(frozen=True)
class Recipe:
    """A ready-made job: a preprocessor and a task. Make one with `from_parts`.

    Packing, caching, splitting, scoring, the export and the report are the pipeline's, and the same for every recipe.
    """

    name: str
    summary: str
    Options: type
    Scoring: ScoringClass
    continues: bool
    _parts: Mapping[str, Any]

    preprocessor: ClassVar[type[Preprocessor]] = _part("preprocessor")
    task: ClassVar[type[Task]] = _part("task")
    hold_out: ClassVar[type[HoldOut]] = _part("hold_out")
    report: ClassVar[Any] = _part("report")
    generate: ClassVar[Any] = _part("generate")
    export: ClassVar[Any] = _part("export")

    @classmethod
    def from_parts(
        cls,
        name: str,
        *,
        summary: str,
        Options: type,
        preprocessor: type[Preprocessor] | str,
        task: type[Task] | str,
        hold_out: type[HoldOut] | str = "jagline.pipeline._preprocessor:HoldOut",
        Scoring: ScoringClass = Scoring,
        report: Callable[[Sample], Iterable[Panel]] | str | None = None,
        generate: Callable[[Path, Any, int | None], Sequence[Path]] | str | None = None,
        export: Callable[[Any], Any] | str | None = None,
        continues: bool = False,
    ) -> Recipe:
        """Join the parts of a recipe. A part that is given as "module:name" is imported only when it is needed.

            recipe = Recipe.from_parts("stars", summary="...", Options=Options, preprocessor=Words, task=Stars)

        Args:
            name: The name of the recipe's entry point, in the group `jagline.recipes`.
            summary: Its line in `--help`.
            Options: A frozen dataclass whose fields become flags of `train`, `verify`, `bench` and `pack`, with their
                docstrings as help. `--config` can name the TOML files in a `configs` folder beside its module.
            Scoring: The same for `eval`, `predict` and `jl.load`.
            report: `report(sample)` yields the recipe's panels of the run's report: see `jagline.recipes.panels`.
            generate: `generate(folder, options, rows or None)` writes made-up training files for `bench`.
            export: `export(task)` gives the model's `OnnxForm`. By default the model is traced on training rows.
            continues: Whether it takes `--continue-from`.
        """
        parts: dict[str, Any] = {"preprocessor": preprocessor, "task": task, "hold_out": hold_out, "report": report}
        parts |= {"generate": generate, "export": export}
        return cls(name, summary, Options, Scoring, continues, parts)

    @property
    def _is_shipped(self) -> bool:
        return all(str(part).startswith("jagline.") for part in self._parts.values() if part)


def recipe_names() -> list[str]:
    return sorted({*_SHIPPED, *entry_points(group=_GROUP).names})


def find_recipe(name: str) -> Recipe:
    """A shipped recipe, which needs no installation, or another package's by its entry point."""
    if name in _SHIPPED:
        return import_module(f"{_GROUP}.{name}").recipe
    for entry in entry_points(group=_GROUP, name=name):
        return entry.load()
    raise JaglineError(f"unknown recipe {name!r}; {choices(name, recipe_names())}")


def recipe_of(run: jl.Run) -> Recipe:
    if "recipe" not in run.settings:
        raise JaglineError(
            f"{run.url or run.path} was not trained by a recipe, and a run holds weights but no code. "
            "Build your model, call jl.Run(path).load_weights(model), and then jl.predict(model, data) or "
            "jl.export(model, out, example=batch)"
        )
    return find_recipe(run.settings["recipe"])


@dataclass(frozen=True, kw_only=True)
class Request:
    """All that the user gave to `train`, `verify` or `bench`, on the command line or in Python."""

    recipe: Recipe
    train: Sequence[str]
    valid: Sequence[str] = ()
    test: Sequence[str] = ()
    options: Any
    training: Training = Training()
    running: Running = Running()
    files: Files = Files()
    callbacks: Sequence[Callable[[jl.Event], None]] = ()
    given: Collection[str] = ()
    """The options that the user named, even with their default values."""
    continued: jl.Run | None = None
    """Set by `with_inherited`."""
    started: float = field(default_factory=time.time)

    @property
    def seconds_left(self) -> float | None:
        """What is left of --time-limit, which counts the packing too. It stays above 0, so that one step is taken."""
        limit = self.running.time_limit
        return None if limit is None else max(1e-3, self.started + seconds_in("--time-limit", limit) - time.time())

    @property
    def own_class(self) -> dict[str, Any]:
        """`{"model": "module:Class"}` if the user named a class of their own, since scoring must name it again."""
        return {name: value for name, value in self.scoring_options.items() if names_code(name, value)}

    @property
    def scoring_options(self) -> dict[str, Any]:
        """Those of the recipe's options that its scoring options have too."""
        return {name: value for name, value in vars(self.options).items() if hasattr(self.recipe.Scoring, name)}

    @property
    def needs_validation(self) -> bool:
        return self.open_ended or self.training.patience is not None or self.training.schedule == "plateau"

    @property
    def open_ended(self) -> bool:
        """Whether the training goes on until validation stops improving."""
        return self.training.epochs is None and self.training.steps is None


def names_code(option: str, value: Any) -> bool:
    """Whether this is `--model module:Class`. Importing it runs code, so its name is never taken from a run."""
    return option == "model" and isinstance(value, str) and ":" in value
