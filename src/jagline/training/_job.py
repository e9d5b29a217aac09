"""`fit`'s arguments, checked and in one form: all that a worker needs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import torch
from torch import nn, optim

from jagline._errors import JaglineError, choices, require_count
from jagline._files import PathLike
from jagline._messages import say
from jagline._optimizers import Optimizers, parameters_of
from jagline._ownership import note_input
from jagline.loading._data_loader import has_batch_sampler, settings_of
from jagline.loading._gather import StoreSource
from jagline.loading._plan import Plan, refuse_beside_sampler
from jagline.loading._source import open_source
from jagline.runs._weights import check_savable
from jagline.store._manifest import MANIFEST
from jagline.tables._embedding import local_tensors
from jagline.tables._tables import check_split_tables
from jagline.training._callbacks import Event
from jagline.training._feed import Transform
from jagline.training._forward import Forward, call_model
from jagline.training._length import Length
from jagline.training._options import (
    Attachments,
    Batching,
    Logging,
    Recovery,
    Validation,
    require_choice,
    require_positive,
)
from jagline.training._randomness import keeping_globals, seed_globals
from jagline.training._schedules import ScheduleChoice, needs_total
from jagline.training.evaluation._built_in import group_column
from jagline.training.evaluation._metrics import Direction, Metric, direction_of
from jagline.training.start._continue import Continue
from jagline.training.step._losses import WholeBatch
from jagline.training.step._precision import Precision

_Built = optim.Optimizer | Sequence[optim.Optimizer]
OptimizerChoice = _Built | Callable[[Iterable[nn.Parameter]], _Built]
Resume = Literal["auto", "never", "must"]


@dataclass(frozen=True, kw_only=True)
class Job:
    model: nn.Module
    forward: Forward
    loss: Callable[..., Any]
    optimizer: optim.Optimizer
    train: Plan
    length: Length
    target: str
    schedule: ScheduleChoice
    clip: float | None
    transform: Transform | None
    exact: bool
    compile: bool
    seed: int
    shuffle: bool
    precision: Precision
    batching: Batching
    servers: int
    slices: int | None
    loaders: int
    valid: Plan | None = None
    valid_loaders: int = 0
    metrics: Sequence[Metric] = ()
    checkpoint_every: int | Callable[[int], int] | None = None
    callbacks: Sequence[Callable[[Event], None]] = ()
    hooks: Sequence[Any] = ()
    in_notebook: bool = False
    validation: Validation = Validation()
    logging: Logging = Logging()
    recovery: Recovery = Recovery()
    deadline: float | None = None  # in `time.time()`
    resume: Resume = "auto"
    init: PathLike | Continue | None = None
    attachments: Attachments = field(default_factory=Attachments)

    def __post_init__(self) -> None:
        check_split_tables(self.model, self.optimizer, self.servers)
        check_savable(self.model)
        require_choice("resume", self.resume, get_args(Resume))
        require_count("slices", self.slices)
        require_positive("clip", self.clip)
        require_choice("precision", self.precision, get_args(Precision))
        if not callable(self.checkpoint_every):
            require_count("checkpoint_every", self.checkpoint_every)
        self._check_functions()
        if self.valid is None:
            if self.validation.patience or self.validation.write_predictions or self.logging.valid_batch:
                raise JaglineError("patience, write_predictions and valid_batch need validation data")
            if self.metrics:
                say("warning: metrics are computed on validation data, and there is none; pass valid=")
        elif isinstance(self.valid.source, StoreSource) and self.transform is None:
            schema = self.valid.source.store.schema
            for metric in self.metrics:
                for name in (self.target, group_column(metric.given)) if isinstance(metric.given, str) else ():
                    if name is not None and name not in schema:
                        raise JaglineError(
                            f"{metric.given} needs the column {name!r} in the validation data; {choices(name, schema)}"
                        )

    def _check_functions(self) -> None:
        if isinstance(self.schedule, optim.lr_scheduler.LRScheduler):
            raise JaglineError(
                "each worker needs a scheduler of its own; pass schedule=jl.Scheduler(lambda optimizer: "
                f"{type(self.schedule).__name__}(optimizer, ...)), with an optimiser that has had none"
            )
        optional = {"schedule": getattr(self.schedule, "make", self.schedule), "transform": self.transform}
        functions: list[tuple[str, Any]] = [("loss", self.unwrapped_loss), ("forward", self.forward)]
        functions += [(role, function) for role, function in optional.items() if function is not None]
        functions += [("a callback", each) for each in self.callbacks] + [("a hook", each) for each in self.hooks]
        for role, function in functions:
            if not callable(function):
                raise JaglineError(f"{role} must be a function, not {function!r}")
        for hook in self.hooks:
            if hasattr(hook, "state_dict") and not hasattr(hook, "load_state_dict"):
                raise JaglineError(f"the hook {type(hook).__name__} has state_dict, so it needs load_state_dict too")

    @property
    def unwrapped_loss(self) -> Callable[..., Any]:
        return self.loss.loss if isinstance(self.loss, WholeBatch) else self.loss

    @property
    def is_watched(self) -> bool:
        """Whether there are callbacks or hooks, for which each step's outcome must be read as soon as it ends."""
        return bool(self.callbacks or self.hooks)

    def deciding_score(self, scores: dict[str, float]) -> tuple[str, Direction]:
        """The name of the score that picks the best model, and where it is best."""
        name = self.validation.best or next(iter(scores))
        if name not in scores:
            raise JaglineError(
                f"validation has no score named {name!r} to pick the best model; {choices(name, scores)}"
            )
        return name, self.validation.direction or direction_of(name, self.metrics) or "max"

    def note_inputs(self) -> None:
        """Protect the job's stores from being overwritten by its outputs."""
        for plan in (self.train, self.valid):
            if plan is not None and isinstance(plan.source, StoreSource):
                note_input(plan.source.store.path / MANIFEST)

    def move_to(self, device: torch.device) -> None:
        moves = any(tensor.device != device for tensor in local_tensors(self.model))
        for module in (self.model, self.unwrapped_loss):
            if isinstance(module, nn.Module):
                module.to(device)
        if moves:
            self.optimizer.load_state_dict(self.optimizer.state_dict())  # this moves the state to its parameters

    def check_workers(self, workers: int) -> None:
        for name, module in self.model.named_modules():
            if workers > 1 and isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.max_norm is not None:
                raise JaglineError(
                    f"{name} has a max_norm, so each worker would rescale other rows and their models would drift "
                    "apart; rescale the looked-up vectors instead"
                )


def make_job(
    model: nn.Module,
    train: Any,
    *,
    optimizer: OptimizerChoice,
    batch_size: int | None,
    token_budget: int | None,
    epochs: int | None,
    steps: int | None,
    shuffle: bool | None,
    forward: Forward | None,
    valid: Any = None,
    **fields: Any,
) -> Job:
    """From the arguments of `fit` or `bench`. `fields` are those that `Job` takes as they are."""
    require_count("epochs", epochs)
    require_count("steps", steps)
    if epochs is not None and steps is not None:
        raise JaglineError("give the run's length in epochs or in steps, not both")
    batching, target = fields["batching"], fields["target"]
    size = _size_of(train, {"batch_size": batch_size, "token_budget": token_budget})
    order = {"shuffle": True, "drop_last": False, "loaders": 0} | settings_of(train)
    chosen = {"shuffle": shuffle, "drop_last": batching.drop_last, "loaders": batching.loaders}
    order |= {name: value for name, value in chosen.items() if value is not None}
    plan = _plan_of(
        "training",
        train,
        batching,
        target,
        shuffle=order["shuffle"] or (shuffle is None and batching.weights is not None),
        drop_last=order["drop_last"],
        seed=fields["seed"],
        group_by_length=batching.group_by_length,
        shuffle_shards=batching.shuffle_shards,
        weights=batching.weights,
        **size,
    )
    refuse_beside_sampler(shuffle=plan.by_sampler is not None and shuffle is not None)
    if valid is not None:
        own = _size_of(valid, {"batch_size": fields["validation"].batch_size})
        if own["batch_size"] is None and not has_batch_sampler(valid):
            own = {"batch_size": len(plan.rows(0, 0))} if has_batch_sampler(train) else size
        fields["valid"] = _plan_of("validation", valid, batching, target, in_order=True, **own)
        fields["valid_loaders"] = settings_of(valid).get("loaders", 0) if batching.loaders is None else batching.loaders
    fields.update(exact=bool(fields["exact"]), seed=int(fields["seed"]))
    return Job(
        model=model,
        forward=call_model if forward is None else forward,
        optimizer=_build_optimizer(optimizer, model),
        train=plan,
        shuffle=plan.shuffle,
        loaders=order["loaders"],
        length=Length.of(plan, epochs=epochs, steps=steps, must_be_known=needs_total(fields["schedule"])),
        **fields,
    )


def _size_of(data: Any, given: dict[str, int | None]) -> dict[str, int | None]:
    """A DataLoader's batch size counts where none is given."""
    is_unset = all(value is None for value in given.values())
    return {"batch_size": settings_of(data).get("batch_size")} if is_unset else given


def _plan_of(purpose: str, data: Any, batching: Batching, target: str, **options: Any) -> Plan:
    with keeping_globals(torch.device("cpu")):
        seed_globals(0, torch.device("cpu"))  # a Dataset that crops at random is read here for its lengths
        plan = Plan(open_source(data, batching.columns, target), length_column=batching.length_column, **options)
    if not len(plan.source):
        raise JaglineError(f"the {purpose} data has no rows")
    return plan


def require_module(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise JaglineError(f"the model must be a torch.nn.Module, not a {type(model).__name__}")


def _build_optimizer(choice: OptimizerChoice, model: nn.Module) -> optim.Optimizer:
    require_module(model)
    if any(nn.parameter.is_lazy(parameter) for parameter in model.parameters()):
        raise JaglineError(
            "the model has lazy parameters; call it on one batch before fit, so that they take their shape"
        )
    built: Any = choice(list(model.parameters())) if callable(choice) else choice
    members = list(built) if isinstance(built, (list, tuple)) else [built]
    if not members or not all(isinstance(member, optim.Optimizer) for member in members):
        raise JaglineError(
            "optimizer must be a torch optimiser, a list of them, or a function from parameters to either, "
            f"not {choice!r}"
        )
    optimizer = members[0] if len(members) == 1 else Optimizers(members)
    ours = set(map(id, model.parameters()))
    held = parameters_of(optimizer)
    if foreign := sum(id(parameter) not in ours for parameter in held):
        raise JaglineError(
            f"{foreign} of the optimiser's parameters are not the model's, so they could not be saved; "
            "build the optimiser from this model, and keep a loss's own parameters in the model"
        )
    if not any(parameter.requires_grad for parameter in held):
        raise JaglineError("all of the optimiser's parameters are frozen, so there is nothing to train")
    return optimizer
