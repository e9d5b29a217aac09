"""`Job`: the arguments of `fit`, checked and normalised. It is all that a worker needs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count, takewhile
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn, optim

from jagline.loading import _progress
from jagline.loading._dataset import DatasetSource, has_batch_sampler, settings_of
from jagline.loading._gather import StoreSource, open_source
from jagline.loading._groups import has_whole_groups
from jagline.loading._plan import Plan, refuse_beside_sampler
from jagline.loading._progress import seed_globals, torch_seed
from jagline.runs._checkpoints import keeping_groups
from jagline.runs._weights import check_savable, saved_name
from jagline.store._manifest import MANIFEST
from jagline.tables._embedding import local_tensors
from jagline.tables._tables import check_split_tables
from jagline.training._callbacks import Event, subscribers_of
from jagline.training._feed import Transform
from jagline.training._losses import Forward, LossReader, Precision, call_model, unwrap_loss
from jagline.training._optimizer import OptimizerChoice, build_optimizer, parameters_of_loss, restoring_optimizer
from jagline.training._options import (
    Attachments,
    Batching,
    Continue,
    Logging,
    Recovery,
    ScheduleChoice,
    Scheduler,
    Validation,
    needs_total,
)
from jagline.training.evaluation._metrics import Direction, Metric, direction_of, group_column
from jagline.training.objects._reach import Reach, ReachRole, is_jagline_code, reach_of_data
from jagline.training.objects._watch import undoing_changes
from jagline.util._errors import JaglineError, choices, require_choice, require_count, require_positive
from jagline.util._files import PathLike, note_input
from jagline.util._messages import say
from jagline.util._optimizers import members_of, parameters_of

Resume = Literal["auto", "never", "must", "anyway"]
CheckpointEvery = int | Callable[[int], int] | Literal["auto"] | None

KEPT_LOSS = "kept_loss"  # the part of a checkpoint that has the loss's parameters as they were at the best step


@dataclass(frozen=True)
class Length:
    """How many steps a run has.

    Under a shuffled token budget each epoch has its own number of steps, and counting them takes a pass over the rows'
    lengths. To avoid that wait, later epochs are estimated from the current one.
    """

    plan: Plan
    epochs: int
    steps: int | None  # if they were given, or have been counted

    @classmethod
    def of(cls, plan: Plan, *, epochs: int | None, steps: int | None, must_be_known: bool) -> "Length":
        epochs = int(epochs or 1)
        if steps is None and (must_be_known or plan.has_even_epochs):
            steps = plan.first_step(epochs)
        return cls(plan, epochs, steps and int(steps))

    def exactly(self) -> int:
        """The true total, even if that takes a pass over the rows' lengths for each epoch."""
        return self.steps or self.plan.first_step(self.epochs)

    def after(self, done: int) -> int:
        """The total, as far as it is known after so many steps. It is exact from the last epoch's first step on."""
        if self.steps is not None:
            return self.steps
        epoch = min(self.plan.position(max(done - 1, 0))[0], self.epochs - 1)
        return self.plan.first_step(epoch) + (self.epochs - epoch) * self.plan.steps_in(epoch)

    def numbers(self, first: int) -> Iterator[int]:
        """The step numbers from `first` to the end of the run."""
        return takewhile(lambda number: number < self.after(number), count(first))

    def compared_with(self, total: int, done: int) -> int:
        """This run's total, to compare with a checkpoint's `total`: exact if that one was, and else an estimate."""
        estimate = self.after(done)
        return total if estimate != total and self.exactly() == total else estimate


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
    precision: Precision
    batching: Batching
    servers: int
    slices: int | None
    loaders: int
    plan_for_seed: Callable[[int], tuple[Plan, Length]] | None  # makes `train` and `length` for another seed
    torch_seed: int | None  # what the script gave to `torch.manual_seed`, if `seed` comes from there
    has_own_seed: bool
    has_own_optimizer: bool  # the caller holds the optimiser, and so wants its state back
    workers: int = 1
    valid: Plan | None = None
    valid_loaders: int = 0
    metrics: Sequence[Metric] = ()
    checkpoint_every: CheckpointEvery = None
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

    def check(self) -> None:
        check_split_tables(self.model, self.optimizer, self.servers)
        check_savable(self.model)
        require_choice("resume", self.resume, get_args(Resume))
        require_count("slices", self.slices)
        require_positive("clip", self.clip)
        require_choice("precision", self.precision, get_args(Precision))
        if not callable(self.checkpoint_every) and self.checkpoint_every != "auto":
            require_count("checkpoint_every", self.checkpoint_every)
        self._check_functions()
        self._refuse_leftover_scheduler()
        subscribers_of([*self.callbacks, *self.hooks], "step")  # raises for an unknown kind of event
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

    def _refuse_leftover_scheduler(self) -> None:
        """Building a torch scheduler sets the optimiser's rates to those of the first step, which may be 0."""
        may_be_stepped = self.schedule is None and (self.callbacks or self.hooks or "step" not in vars(self.optimizer))
        for group in () if may_be_stepped else self.optimizer.param_groups:
            steps = (torch.as_tensor(state.get("step", 0)) for state in self.optimizer.state.values())
            was_used = any(not step.is_meta and bool(step) for step in steps)  # a split table's state is meta
            if group.get("initial_lr", group.get("lr")) != group.get("lr") and (self.schedule or not was_used):
                raise JaglineError(
                    f"a torch scheduler that fit does not step has changed the optimiser's rate from "
                    f"{float(group['initial_lr']):g} to {float(group['lr']):g}. Do not build it; to use it, pass "
                    "schedule=jl.Scheduler(lambda optimizer: ...)"
                )

    @property
    def unwrapped_loss(self) -> Callable[..., Any]:
        return unwrap_loss(self.loss)

    def loss_reader(self) -> LossReader:
        return LossReader(self.loss, self.target)

    def parameters(self) -> dict[str, Tensor]:
        """The model's parameters under their saved names, then the loss's parameters that the optimiser has."""
        found: dict[str, Tensor] = {saved_name(name): each for name, each in self.model.named_parameters()}
        return found | {f"the loss's {name}": each for name, each in self.loss_parameters().items()}

    def loss_parameters(self) -> dict[str, Tensor]:
        """The parameters that the optimiser has, and that are the loss's alone."""
        if not (own := parameters_of_loss(self.unwrapped_loss)):
            return {}
        others = set(map(id, parameters_of(self.optimizer))) - set(map(id, self.model.parameters()))
        return {name: each for name, each in own if id(each) in others}

    def load_loss_parameters(self, saved: dict[str, Tensor]) -> None:
        for name, parameter in self.loss_parameters().items():
            if name in saved and saved[name].shape == parameter.shape:
                parameter.data.copy_(saved[name])

    @cached_property
    def syncs_every_step(self) -> bool:
        """Whether a callback or a hook wants each step, whose outcome must then be read as soon as it ends."""
        return bool(subscribers_of([*self.callbacks, *self.hooks], "step"))

    @property
    def runs_code_between_steps(self) -> bool:
        has_transform = self.transform is not None and not is_jagline_code(self.transform)
        return bool(self.callbacks or self.hooks or has_transform or self.train.source.runs_user_code)

    @property
    def has_users_hooks(self) -> bool:
        return not all(map(is_jagline_code, (*self.hooks, *self.callbacks)))

    @property
    def schedule_free_optimizers(self) -> list[Any]:
        """The optimisers with `train` and `eval` modes, which evaluate and train at different weights."""
        return [each for each in members_of(self.optimizer) if hasattr(each, "eval") and hasattr(each, "train")]

    @property
    def has_validation_weights(self) -> bool:
        return bool(self.schedule_free_optimizers) or any(hasattr(hook, "validating") for hook in self.hooks)

    @property
    def is_sliced(self) -> bool:
        """Whether a step has several slices or workers, and so is not one pass in one process."""
        return self.workers > 1 or (self.slices or 1) > 1

    @property
    def has_recipe_model(self) -> bool:
        """Whether the model is a built-in recipe's. Its options fix its first weights, which a resume skips."""
        return type(self.model).__module__.startswith("jagline.recipes.")

    def is_builtin_recipe(self) -> bool:
        """Whether the job has only a built-in recipe's code, which is tested and so skips the checks on user code."""
        return self.has_recipe_model and not self.reach().functions

    def tolerance(self, device: torch.device) -> float:
        """The relative error that a loss or a gradient may show when it is computed in another order."""
        is_rounded = self.precision != "float32" or any(each.dtype.itemsize < 4 for each in self.model.parameters())
        return 5e-2 if is_rounded else 1e-3 if device.type == "cpu" else 1e-2  # a GPU may use TF32

    def reach(self, *, with_weights: bool = False, to_describe: bool = False) -> Reach:
        """The values that the job's code can reach now. The model's saved tensors count only `with_weights`.

        With `to_describe`, Datasets are left out, since a run identifies them by their rows and not their attributes.
        """
        roots: list[tuple[str, ReachRole, Any]] = [("model", "step", self.model), ("loss", "step", self.unwrapped_loss)]
        roots.append(("forward", "step", self.forward))
        roots.append(("transform", "between" if to_describe else "data", self.transform))
        roots.append(("schedule", "between", getattr(self.schedule, "make", self.schedule)))
        for number, optimizer in enumerate(members_of(self.optimizer)):
            roots.append((f"optimizer {number}" if number else "optimizer", "between", optimizer))
        roots += [(f"hooks[{number}]", "between", hook) for number, hook in enumerate(self.hooks)]
        for name, plan in () if to_describe else (("train", self.train), ("valid", self.valid)):
            if plan is not None and isinstance(plan.source, DatasetSource):
                dataset, collate = plan.source.user_parts
                roots += [(name, "data", dataset), (f"{name}.collate", "data", collate)]
        saved = [*members_of(self.optimizer), *self.hooks, *(() if with_weights else self.model.modules())]
        return Reach(roots, saved_elsewhere=saved)

    def at_step(self, number: int) -> AbstractContextManager[None]:
        """In the block, `jl.progress()` gives this step."""
        return _progress.at(number, self.train.position(number)[0], self.length.after(number))

    def restoring_optimizer(self) -> AbstractContextManager[None]:
        """Undo what the job's schedule and hooks do to the optimiser's groups."""
        return restoring_optimizer(self.parameters(), self.optimizer, settings=bool(self.schedule or self.hooks))

    def with_interval(self, every: Any) -> "Job":
        """The job with its torch scheduler stepped at `every`, unless the user chose an interval."""
        if isinstance(self.schedule, Scheduler) and self.schedule.every is None:
            return replace(self, schedule=replace(self.schedule, every=every))
        return self

    def with_seed(self, seed: int) -> "Job":
        if seed == self.seed or self.plan_for_seed is None:
            return self
        plan, length = self.plan_for_seed(seed)
        return replace(self, seed=seed, train=plan, length=length)

    def first_score(self, scores: dict[str, float]) -> tuple[str, Direction | None]:
        """The score that `best` names, or else the first, and whether its "max" or its "min" is best, if known."""
        name = self.validation.best or next(iter(scores))
        if name not in scores:
            raise JaglineError(
                f"validation has no score named {name!r} to pick the best model; {choices(name, scores)}"
            )
        return name, self.validation.direction or direction_of(name, self.metrics)

    def selection_score(self, scores: dict[str, float]) -> tuple[str, Direction]:
        """The score that picks the best model. A guess at a direction could keep the worst, so then the loss does."""
        name, direction = self.first_score(scores)
        if direction is None and self.validation.best:
            raise JaglineError(
                f"nothing shows whether a higher or a lower {name} is better; add direction='max' or direction='min' "
                "to jl.Validation"
            )
        return ("loss", "min") if direction is None else (name, direction)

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
            with keeping_groups(self.optimizer):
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
    seed: int | None,
    valid: Any = None,
    **fields: Any,
) -> Job:
    """Build a job from the arguments of `fit` or `bench`. `fields` go to `Job` unchanged."""
    require_count("epochs", epochs)
    require_count("steps", steps)
    if epochs is not None and steps is not None:
        raise JaglineError("give the run's length in epochs or in steps, not both")
    batching, target, loss = fields["batching"], fields["target"], unwrap_loss(fields["loss"])
    size = _size_of(train, {"batch_size": batch_size, "token_budget": token_budget})
    order = {"shuffle": True, "drop_last": False, "loaders": 0} | settings_of(train)
    chosen = {"shuffle": shuffle, "drop_last": batching.drop_last, "loaders": batching.loaders}
    order |= {name: value for name, value in chosen.items() if value is not None}
    options = {"drop_last": order["drop_last"], "group_by_length": batching.group_by_length, **size}
    options |= {"shuffle_shards": batching.shuffle_shards, "weights": batching.weights}
    options["shuffle"] = order["shuffle"] or (shuffle is None and batching.weights is not None)

    def plan_for_seed(seed: int) -> tuple[Plan, Length]:
        plan = _plan_of("training", train, batching, target, loss, seed=seed, **options)
        return plan, Length.of(plan, epochs=epochs, steps=steps, must_be_known=needs_total(fields["schedule"]))

    from_torch = torch_seed() if seed is None else None
    chosen_seed = (from_torch or 0) if seed is None else seed
    plan, length = plan_for_seed(chosen_seed)
    refuse_beside_sampler(shuffle=plan.by_sampler is not None and shuffle is not None)
    if valid is not None:
        own = _size_of(valid, {"batch_size": fields["validation"].batch_size})
        if own["batch_size"] is None and not has_batch_sampler(valid):
            own = {"batch_size": len(plan.rows(0, 0))} if has_batch_sampler(train) else size
        fields["valid"] = _plan_of("validation", valid, batching, target, loss, in_order=True, **own)
        fields["valid_loaders"] = settings_of(valid).get("loaders", 0) if batching.loaders is None else batching.loaders
    job = Job(
        model=model,
        forward=call_model if forward is None else forward,
        optimizer=build_optimizer(optimizer, model, loss),
        has_own_optimizer=not callable(optimizer),
        train=plan,
        length=length,
        plan_for_seed=plan_for_seed,
        loaders=order["loaders"],
        seed=int(chosen_seed),
        torch_seed=from_torch,
        has_own_seed=seed is not None,
        exact=bool(fields.pop("exact")),
        **fields,
    )
    job.check()
    return job


def _size_of(data: Any, given: dict[str, int | None]) -> dict[str, int | None]:
    """The given batch size or token budget, or else a DataLoader's own batch size."""
    is_unset = all(value is None for value in given.values())
    return {"batch_size": settings_of(data).get("batch_size")} if is_unset else given


def _plan_of(purpose: str, data: Any, batching: Batching, target: str, loss: Any, **options: Any) -> Plan:
    source = open_source(data, batching.columns, target)
    with undoing_changes(reach_of_data(source)):
        seed_globals(0, torch.device("cpu"))  # a Dataset that crops at random is read here for its lengths
        whole_groups = has_whole_groups(source, loss)
        plan = Plan(source, length_column=batching.length_column, whole_groups=whole_groups, **options)
    if not len(plan.source):
        raise JaglineError(f"the {purpose} data has no rows")
    return plan
