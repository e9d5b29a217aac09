"""The files of a run folder, how they are told from the user's own, and the progress that a checkpoint records."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from jagline.remote import _objects
from jagline.remote._copies import local_path
from jagline.remote._objects import locate, naming
from jagline.util._errors import JaglineError
from jagline.util._files import JSON_SIGNATURE, check_files, files_in, is_own_file

VERSION = 2  # of the run folder and its checkpoints
PLAIN_VERSION = 1  # what a run without a frozen file has, so that older releases can read it
CONFIG, HISTORY, SUMMARY, WEIGHTS = "config.json", "metrics.jsonl", "summary.json", "model.safetensors"
FROZEN, TRAINED = "model.frozen.safetensors", "model.trained.safetensors"  # together they are the kept model
REPORT_PAGE, REPORT_DATA = "report.html", "report.json"
CHECKPOINTS, BEST, PREDICTIONS, EXPORTS, LOGS = "checkpoints", "best", "predictions", "exports", "logs"
TENSORBOARD = "tensorboard"
STATE, OPTIMIZER = "state.json", "optimizer.safetensors"
CHECKPOINT_FILES = (STATE, WEIGHTS, OPTIMIZER)  # a checkpoint exists once its STATE file does
SAVING = ".saving"  # among the checkpoints, while one is written
RESERVED = (SUMMARY, WEIGHTS, TRAINED, CHECKPOINTS, BEST, FROZEN, PREDICTIONS, EXPORTS, TENSORBOARD, HISTORY)
PAGE_SIGNATURE = "· jagline</title>".encode()

STEP = "step-[0-9]{9,}"
APPENDED = re.compile(r"metrics\.jsonl|logs/(worker|server)-[0-9]+\.log|tensorboard/events\.out\.tfevents\.[^/]+")
_KNOWN_BY_NAME = re.compile(
    rf"summary\.json|model(\.frozen|\.trained)?\.safetensors|best/{STEP}\.safetensors"
    rf"|predictions/{STEP}\.parquet|{APPENDED.pattern}"
    rf"|checkpoints/(\.saving|{STEP}/(state\.json|(model|optimizer)\.safetensors))"
    rf"|exports/(best|{STEP})/(export\.json|model\.onnx(\.data)?|ranking\.onnx|preprocessing/.+)"
)
# A user's folder may hold files of these names before it becomes a run.
_KNOWN_BY_SIGNATURE = {REPORT_PAGE: PAGE_SIGNATURE} | dict.fromkeys(
    (REPORT_DATA, "selection.json", "thresholds.json"), JSON_SIGNATURE
)


def step_name(step: int) -> str:
    return f"step-{step:09d}"


def step_of(path: Path) -> int | None:
    """The step in the name of a file or folder such as `step-000000120`, or None for another name."""
    return int(path.stem.removeprefix("step-")) if re.fullmatch(STEP, path.stem) else None


def own_files(run: Path, config: Mapping[str, Any]) -> list[str]:
    """What jagline wrote in a run, by relative path: first what was published, and last the config."""
    below = (name for folder in (*RESERVED, LOGS) for name in files_at(run, folder))
    signed = (
        name for name, mark in _KNOWN_BY_SIGNATURE.items() if files_at(run, name) and is_own_file(run / name, mark)
    )
    attached = (name for entry in config["files"] for name in files_at(run, entry) if is_attached(name, config))
    return list(dict.fromkeys([*filter(_KNOWN_BY_NAME.fullmatch, below), *signed, *attached, CONFIG]))


def is_attached(name: str, config: Mapping[str, Any]) -> bool:
    """Whether a file was attached to the run. A run without checksums lists only attached folders, not their files."""
    return name in config["checksums"] if "checksums" in config else name.partition("/")[0] in config["files"]


def files_at(run: Path, name: str) -> list[str]:
    """The file of this name, or those in the folder of this name."""
    if (run / name).is_dir():
        return [f"{name}/{inner}" for inner in files_in(run / name)]
    return [name] if (run / name).exists() or (run / name).is_symlink() else []


# --- How far a run has come: all that a checkpoint holds besides tensors.

STEPS_BEFORE_DOUBLING = 2000


@dataclass
class LossScale:
    """float16 loss scaling by GradScaler's rule. GradScaler itself cannot see row gradients or other workers."""

    factor: float = 2.0**16
    good_steps: int = 0

    def succeeded(self) -> None:
        self.good_steps += 1
        if self.good_steps == STEPS_BEFORE_DOUBLING:
            self.factor, self.good_steps = self.factor * 2, 0

    def back_off(self) -> bool:
        """Halve the scale. False if it is already 1, so that it cannot be what overflowed."""
        was_scaled = self.factor > 1
        self.factor, self.good_steps = max(1.0, self.factor / 2), 0
        return was_scaled


@dataclass
class Best:
    """The best validated model so far."""

    step: int
    scores: dict[str, float]
    checksum: str


@dataclass(kw_only=True)
class Progress:
    """How far a run has come. A checkpoint saves it as JSON."""

    slices: int
    first_slices: int  # before a resume on more workers raised them
    total_steps: int
    step: int = 0
    epochs: float = 0.0
    rows: int = 0
    finished: bool = False
    step_open: bool = False  # the step's validation and log line are still to come
    validation_due: bool = False
    best: Best | None = None
    stale_validations: int = 0
    skipped_in_a_row: int = 0
    skipped_since_line: int = 0
    losses_since_line: dict[str, Any] = field(default_factory=dict)  # each term's sum and count
    gradient_norm: float = 0.0
    log_bytes: int = 0
    loss_scale: LossScale = field(default_factory=LossScale)
    datasets: dict[str, Any] = field(default_factory=dict)  # row digests that identify a Dataset

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Progress":
        nested: dict[str, Any] = {
            "best": fields["best"] and Best(**fields["best"]),
            "loss_scale": LossScale(**fields["loss_scale"]),
        }
        return cls(**fields | nested)


# --- Finding and checking the file of frozen weights that a saved model refers to. None of this needs torch.

FROZEN_CHECKSUM = "jagline.frozen"  # in the metadata of a file that leaves tensors to the frozen file

_LEVELS = 3  # from a checkpoint's folder up to the run's


@contextmanager
def reading_weights(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise JaglineError(f"cannot read the weights in {path}: {error}") from error


def metadata_of(path: Path) -> dict[str, str]:
    with reading_weights(path), safe_open(path, "np") as file:
        return file.metadata() or {}


def checked_frozen_file(path: Path) -> Path | None:
    """The frozen file that completes `path`, or None if `path` is whole. A remote one is downloaded."""
    if (digest := metadata_of(path).get(FROZEN_CHECKSUM)) is None:
        return None
    place = next(_frozen_files_near(path), None)
    if place is None:
        raise JaglineError(
            f"{path} lacks the frozen weights, which are in its run's {FROZEN}; put that file back in the run, or "
            "beside this one"
        )
    frozen = local_path(place)
    with naming(str(place), frozen):
        check_files(frozen.parent, {FROZEN: digest}, "restore it from a copy of this run")
    return frozen


def check_frozen_files(paths: Iterable[Path]) -> None:
    """Check the frozen file that some files of one run refer to. It may be large, so it is read only once."""
    for path in {metadata_of(path).get(FROZEN_CHECKSUM): path for path in paths}.values():
        checked_frozen_file(path)


def _frozen_files_near(path: Path) -> Iterator[Path | str]:
    """The frozen files around `path`, nearest first, since a run that was set aside lies inside another."""
    for file in (path.resolve(), path.absolute()):
        yield from (folder / FROZEN for folder in file.parents[:_LEVELS] if (folder / FROZEN).is_file())
    if isinstance(url := locate(path.parent), str):  # the copy of a remote file, or of a run without its larger files
        scheme, _, folder = url.partition("://")
        folders = [folder.rsplit("/", level)[0] for level in range(_LEVELS)]
        yield from filter(_objects.stat, (f"{scheme}://{each}/{FROZEN}" for each in folders))
