"""What a recipe provides, and what it is given."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jagline.pipeline._options import Files, Training
from jagline.util._lazy import deferred

if TYPE_CHECKING:
    from torch import nn

    import jagline as jl
    from jagline.exporting._form import OnnxForm
    from jagline.pipeline._scorer import Scorer
    from jagline.recipes.panels import Panel, Sample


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
    """A recipe's share of the arguments of `fit`.

    Args:
        build_model: Called once torch is seeded.
        defaults: The recipe's choice for this data, wherever the user makes none. `epochs` is the most to train for
            while validation improves. It must give a batch size or token budget, `epochs`, `optimizer` and `lr`.
        test: Kept in the run, for `own_test_split`.
        train_in_full: Stands for `train` in the report, if that lacks columns which `valid` and `test` have.
        files: Files and folders to keep in the run, by name: all that `Recipe.load` needs besides the weights.
        settings: JSON values to keep in `Run.settings["setup"]`. A resume with other values is refused.
        parameter_groups: From the model and the learning rate, the optimiser's groups.
        compile_on_gpu: Whether to compile by default on a GPU. It pays where all batches have the same shapes.
        options: The recipe's options with their defaults filled in, to keep in the run in place of the user's.
        hooks: As `fit` takes them.
        new_rows: For `--continue-from`, as `jl.Continue` takes them.
        changes: For `--continue-from`: the earlier model's scores under `before`, and `Preprocessor.changes`.
            `Recipe.from_parts` fills it in.
        finish: Called with the kept model after training, and again if a finished run is started again.
    """

    build_model: Callable[[], nn.Module]
    loss: Callable[..., Any]
    train: jl.Store
    defaults: Training
    valid: jl.Store | None = None
    test: jl.Store | None = None
    train_in_full: jl.Store | None = None
    metrics: Sequence[Any] = ()
    transform: Callable[..., Any] | None = None
    batching: jl.Batching | None = None
    files: Mapping[str, Path] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    parameter_groups: Callable[[Any, float], list[dict[str, Any]]] | None = None
    finish: Callable[[jl.Run, Any], None] | None = None
    compile_on_gpu: bool = False
    options: Any = None
    hooks: Sequence[Callable[..., None]] = ()
    new_rows: Mapping[str, tuple[Any, Any]] = field(default_factory=dict)
    changes: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Scoring(Files):
    """The options of `eval` and `predict`, which a recipe may extend."""

    workers: int = 1
    """Processes that share the rows."""
    device: str = "auto"
    """auto, cpu, cuda, or GPUs such as 0,1."""
    batch_size: int | None = None
    """Rows in a batch."""
    checkpoint: str | None = None
    """A kept checkpoint's step, or last. By default the best model."""
    strict: bool = False
    """Make a missing or an unknown column an error, instead of a warning."""


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A ready-made job. Importing one should be quick, so name the functions that need torch with `deferred`.

    Args:
        summary: Its line in `--help`.
        Options: A frozen dataclass whose fields become flags of `train`, `verify`, `bench` and `pack`, with their
            docstrings as help. Their values are kept in `Run.settings["options"]`, except for paths. TOML files in a
            `configs` folder beside its module can be named by `--config`.
        Scoring: The same for `eval`, `predict` and `jl.load`.
        prepare: `prepare(data, options)`. It should pack raw input through `jagline.formats.cached`, to read it once.
        load: `load(run, scoring)` gives a `Scorer`, from the run folder alone.
        pack: `pack(paths, out, options, like)` writes a store that can stand for `paths`, replacing any at `out`, with
            the vocabularies of the store or run `like` if there is one.
        generate: `generate(folder, options, rows or None)` writes made-up training files, so that `bench` needs none.
        report: `report(sample)` gives the recipe's own panels of the run's report: see `jagline.recipes.panels`.
        export: `export(scorer)` gives the model's `OnnxForm`.
        continues: Whether it takes `--continue-from`.
    """

    summary: str
    Options: type
    Scoring: type[Scoring] = Scoring
    prepare: Callable[[Data, Any], Setup]
    load: Callable[[jl.Run, Any], Scorer]
    pack: Callable[[Sequence[str], Path, Any, Path | None], jl.Store]
    generate: Callable[[Path, Any, int | None], Sequence[Path]] | None = None
    report: Callable[[Sample], Iterable[Panel]] | None = None
    export: Callable[[Any], OnnxForm] | None = None
    continues: bool = False
    _serve: Callable[[Any, Any], Any] | None = None

    @classmethod
    def from_parts(
        cls,
        name: str,
        *,
        preprocessor: type | str,
        task: type | str,
        hold_out: type | str = "jagline.recipes:HoldOut",
        serving: type | str | None = None,
        **fields: Any,
    ) -> Recipe:
        """A recipe whose caching, stores, splits, scoring and export are jagline's.

        Each part is a class, or "module:Class" so that it is imported only when it is needed.

        Args:
            name: The name of the recipe's entry point.
            serving: A `Serving`, with which `jl.load` scores an export without torch.
            fields: `summary` and `Options`, and any of `Scoring`, `generate`, `report`, `export` and `continues`.
                Without `export`, the model is exported as `jl.export` does any model.
        """
        parts = {"preprocessor": preprocessor, "task": task, "hold_out": hold_out, "serving": serving}

        def step(method: str) -> Callable[..., Any]:
            def call(*arguments: Any) -> Any:
                from jagline.pipeline._pipeline import Pipeline  # here, so that --help is quick

                pipeline = Pipeline(name=name, Options=fields["Options"], traced="export" not in fields, **parts)
                return getattr(pipeline, method)(*arguments)

            return call

        defaults: dict[str, Any] = {"export": deferred("jagline.exporting", "_traced.TracedForm")}
        return cls(
            prepare=step("prepare"),
            load=step("load"),
            pack=step("pack"),
            _serve=step("serve") if serving else None,
            **defaults | fields,
        )
