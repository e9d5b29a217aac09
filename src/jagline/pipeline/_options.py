"""The options that commands have for every recipe, and the files that `--config` reads them from."""

import inspect
import tomllib
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

from jagline.util._durations import seconds_in
from jagline.util._errors import JaglineError, choices, require_count
from jagline.util._option_set import flag

_ALTERNATIVES = (("epochs", "steps"), ("batch_size", "token_budget"), ("valid_every_epochs", "valid_every_steps"))
_REFUSALS = ("repeated", "unfinished", "shifted")


def alternatives_to(name: str) -> tuple[str, ...]:
    """The options that giving `name` overrides, itself included."""
    return next((names for names in _ALTERNATIVES if name in names), (name,))


@dataclass(frozen=True, kw_only=True)
class Files:
    """How to read text files, where their content does not tell. A run remembers both options."""

    encoding: str | None = None
    """The encoding of text files that are not Unicode, such as windows-1251 or shift-jis."""
    columns: str | None = None
    """The names of the columns of a file that has no header, such as user,item,time."""

    def _or(self, settings: Mapping[str, Any]) -> "Files":
        """These options, with those that a run or a store has recorded in place of any that are not given."""
        return Files(
            encoding=self.encoding or settings.get("encoding"), columns=self.columns or settings.get("columns")
        )

    def _reading(self) -> AbstractContextManager[None]:
        from jagline.formats import reading_as

        return reading_as(encoding=self.encoding, columns=self.columns.split(",") if self.columns else [])


@dataclass(frozen=True, kw_only=True)
class Scoring(Files):
    """The options of `eval` and `predict`, which a recipe may extend."""

    workers: int = 1
    """Processes that share the rows."""
    ray: str | None = None
    """Run the workers on the Ray cluster at this address."""
    split_tables: bool | None = None
    """Give no process a whole copy of the model's tables. By default, as in training."""
    device: str = "auto"
    """auto, cpu, cuda, or GPUs such as 0,1."""
    batch_size: int | None = None
    """Rows in a batch."""
    checkpoint: str | None = None
    """A kept checkpoint's step, last or best. By default the best model; an unfinished run needs this option."""
    allow_missing: bool = False
    """Score a file or a frame that lacks a column which training always had, and take that column as empty."""
    strict: bool = False
    """Make an unknown column an error, and a key that no JSON row or dict has, instead of a warning."""


@dataclass(frozen=True, kw_only=True)
class Training:
    """How a model is trained. The recipe chooses whatever is None."""

    epochs: int | None = None
    """Train for exactly this many epochs. With neither this nor --steps, train until validation stops improving."""
    steps: int | None = None
    """Train for exactly this many steps."""
    batch_size: int | None = None
    """Rows in a step, over all workers."""
    token_budget: int | None = None
    """In place of --batch-size, the most list entries, such as tokens, in a step."""
    shuffle_shards: int | None = None
    """For a store larger than memory or the cache: shuffle the shards, and mix the rows of this many at a time."""
    optimizer: str | None = None
    """Any optimiser of torch.optim, such as sgd, adagrad, adam, adamw or adamax; for large tables, rowwise-adagrad."""
    lr: float | None = None
    """The learning rate; with a schedule, its peak. With another --optimizer, by default its usual rate."""
    weight_decay: float | None = None
    """The optimiser's weight decay."""
    momentum: float | None = None
    """The optimiser's momentum."""
    eps: float | None = None
    """The optimiser's epsilon."""
    schedule: Literal["constant", "piecewise", "linear", "cosine", "noam", "plateau"] | None = None
    """How the learning rate changes after the warm-up. plateau lowers it whenever the validation loss stalls."""
    plateau_factor: float | None = None
    """What the plateau schedule multiplies the rate by. By default 0.5."""
    warmup: float | None = None
    """Steps over which the learning rate rises; below 1, a share of the run."""
    final_lr: float | None = None
    """The learning rate at which a linear or cosine schedule ends, and the lowest for noam and plateau."""
    lr_changes: str | None = None
    """The piecewise schedule, as STEP:RATE pairs such as 1000:0.2,5000:0.05."""
    clip: float | None = None
    """The largest norm of all gradients together; 0 for no limit."""
    precision: Literal["float32", "bfloat16", "float16"] | None = None
    """Run the model under autocast to this type."""
    valid_every_epochs: float | None = None
    """Epochs between validations, such as 0.1."""
    valid_every_steps: int | None = None
    """In place of --valid-every-epochs, steps between validations."""
    valid_batch_size: int | None = None
    """Rows in a validation batch."""
    patience: int | None = None
    """Stop after this many validations without a better score, even before --epochs or --steps."""
    best: str | None = None
    """The validation score, such as auc, that picks the kept model and that --patience follows."""

    def __post_init__(self) -> None:
        for first, second in _ALTERNATIVES:
            if getattr(self, first) is not None and getattr(self, second) is not None:
                raise JaglineError(f"give {flag(first)} or {flag(second)}, not both")
        for name, value in vars(self).items():
            may_be_zero = name in ("weight_decay", "momentum", "warmup", "final_lr", "clip")
            if isinstance(value, (int, float)) and not (value > 0 or (value == 0 and may_be_zero)):
                raise JaglineError(f"{flag(name)} must be {'0 or more' if may_be_zero else 'above 0'}, not {value}")
        if self.plateau_factor is not None and self.plateau_factor >= 1:
            raise JaglineError(f"--plateau-factor must be below 1, not {self.plateau_factor}")

    def _over(self, defaults: "Training") -> "Training":
        """These options, with `defaults` for those that are not given."""
        given = {item.name: value for item in fields(self) if (value := getattr(self, item.name)) is not None}
        overridden = {other: None for name in given for other in alternatives_to(name)}
        return replace(defaults, **overridden | given)


@dataclass(frozen=True, kw_only=True)
class Running:
    """Where a job runs, and what it keeps."""

    workers: int = 1
    """Processes that share each step: one for each GPU, or with a share of the cores."""
    slices: int | None = None
    """The parts that each batch is cut into. With equal slices, any number of workers agree. By default --workers."""
    exact: bool = False
    """Give bit-identical weights on any number of workers up to --slices, which is then at least 4 by default."""
    seed: int = 0
    """Decides the initial weights, the order of the rows, dropout and sampling."""
    device: str = "auto"
    """auto, cpu, cuda, or GPUs such as 0,1."""
    compile: bool = False
    """Use torch.compile. On a GPU, also pad ragged batches and replay CUDA graphs; ctr without lists does anyway."""
    no_compile: bool = False
    """Do not compile, which saves some tens of seconds at the start of a short job."""
    split_tables: bool = False
    """Share the rows of the model's tables among the workers, instead of giving each a copy."""
    servers: int = 0
    """Keep the tables' rows on this many parameter servers."""
    role: Literal["worker", "server"] | None = None
    """What this process is, when each of --workers workers and --servers servers is started by hand."""
    address: str | None = None
    """With --role, the HOST:PORT of the rendezvous."""
    ray: str | None = None
    """Run the workers and servers on the Ray cluster at this address."""
    resume: Literal["auto", "never", "must", "anyway"] = "auto"
    """auto resumes from a checkpoint if there is one, must fails without one, and never moves the old run aside. anyway
    is must, even if your own model's code or values have changed."""
    init: str | None = None
    """Start a new run from the weights of this one."""
    continue_from: str | None = None
    """Go on from this run, with its settings, weights and optimiser state, and add new ids, if the recipe can."""
    accept: tuple[str, ...] = ()
    """Let a continued run past these refusals: repeated (rows), unfinished (earlier run), shifted (ids or labels)."""
    forget_after: int | None = None
    """Reuse the table rows of ids that this many runs in a row have not seen; 0 for never. It is inherited."""
    checkpoint_every: int = 1000
    """Steps between checkpoints."""
    keep_checkpoints: int = 2
    """How many of the newest checkpoints to keep."""
    export: bool = False
    """Export each kept checkpoint to RUN/exports/step-N as ONNX, and at the end the best model to RUN/exports/best."""
    max_restarts: int = 0
    """How many times to resume after a worker fails."""
    timeout: float = 600.0
    """Seconds without progress after which a worker counts as frozen, or a rendezvous as failed."""
    time_limit: str | None = None
    """After this long, such as 3h45m or 03:45:00, save and leave with status 75, which asks for a requeue."""
    log_every: int = 100
    """Steps between lines of metrics.jsonl."""
    log_valid_batch: bool = False
    """Add one validation batch's loss to each line of metrics.jsonl."""
    valid_at_start: bool = False
    """Also validate before the first step."""
    write_predictions: bool = False
    """Keep the outputs of each validation in the run."""
    tracker: list[Literal["tensorboard", "mlflow", "wandb"]] | None = None
    """Send each line of the log to these trackers."""

    def __post_init__(self) -> None:
        if not 0 <= self.seed < 2**63:
            raise JaglineError(f"--seed must be at least 0 and below 2^63, not {self.seed}")
        if self.init is not None and self.continue_from is not None:
            raise JaglineError("give --init or --continue-from, not both")
        for name in sorted(self.accepted - set(_REFUSALS)):
            raise JaglineError(f"--accept does not take {name!r}; {choices(name, _REFUSALS)}")
        if (self.forget_after or 0) < 0:
            raise JaglineError(f"--forget-after must be 0 or more, not {self.forget_after}")
        if self.time_limit is not None:
            seconds_in("--time-limit", self.time_limit)
            if self.ray is not None:
                raise JaglineError("Ray does not requeue a job by its exit status; leave out --time-limit")

    @property
    def accepted(self) -> set[str]:
        listed = self.accept if isinstance(self.accept, str) else ",".join(self.accept)
        return {name.strip().lower() for name in listed.split(",")} - {""}

    @property
    def own_device(self) -> str:
        """The device for this process's own work. A server, or one that hands the job to Ray, may have no GPU."""
        return "auto" if self.device != "cpu" and (self.role == "server" or self.ray is not None) else self.device


@dataclass(frozen=True, kw_only=True)
class Benching:
    """What `bench` measures, and what it does with the result."""

    mode: Literal["train", "loader", "model", "inference"] = "train"
    """The whole step, loading alone, the step on batches held in memory, or the forward pass."""
    untimed_steps: int = 5
    """Steps that come first and are not timed. Then come --steps (50) or --epochs."""
    generated_rows: int | None = None
    """The size of the generated data, when there is no --train."""
    sweep_workers: str | None = None
    """Measure each of these numbers of workers, such as 1,2,4."""
    sweep_servers: str | None = None
    """Measure each of these numbers of servers."""
    sweep_batch_sizes: str | None = None
    """Measure each of these batch sizes."""
    plot: Path | None = None
    """Draw the rates in this .svg, .png or .pdf file."""
    profile: Path | None = None
    """Write a torch profiler trace to this file."""
    against: Path | None = None
    """Fail if the loss or the rate is worse than in this result of --json."""
    speed_tolerance: float = 0.1
    """The share by which the rate may fall."""
    loss_tolerance: float = 0.01
    """The share by which the loss may rise."""

    def __post_init__(self) -> None:
        require_count("--generated-rows", self.generated_rows)
        if not (self.speed_tolerance >= 0 and self.loss_tolerance >= 0):
            raise JaglineError("--speed-tolerance and --loss-tolerance must be 0 or more")


def config_options(name: str, options_class: type, given: Iterable[str]) -> dict[str, Any]:
    """The options of a TOML file, without those that the options `given` override.

    `name` is a path, or the name of a file in the `configs` folder beside the module of the recipe's `options_class`.
    """
    from jagline.formats import input_files

    shipped = {path.stem: path for path in Path(inspect.getfile(options_class)).parent.glob("configs/*.toml")}
    if (path := Path(name) if Path(name).is_file() else shipped.get(name)) is None:
        known = ", ".join(shipped) or "none"
        raise JaglineError(f"--config {name}: there is no such file; the recipe ships with: {known}")
    try:
        content = tomllib.loads(next(input_files(path)).read_text())
    except (ValueError, RecursionError) as error:
        raise JaglineError(f"{path} is not TOML: {error}; write each option on a line, such as lr = 0.01") from error
    overridden = {other for option in given for other in alternatives_to(option_name(option))}
    options: dict[str, Any] = {}
    for key, value in content.items():
        if isinstance(value, dict):
            raise JaglineError(f"{path} has a section [{key}]; write each option at the top level, such as lr = 0.01")
        if option_name(key) in options:
            raise JaglineError(f"{path} gives {flag(option_name(key))} twice; keep one")
        options[option_name(key)] = value
    return {option: value for option, value in options.items() if option not in overridden}


def option_name(spelling: str) -> str:
    return spelling.removeprefix("--").replace("-", "_")
