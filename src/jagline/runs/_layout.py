"""The files of a run folder, and how they are told from those that its user keeps there."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jagline.util._files import JSON_SIGNATURE
from jagline.util._ownership import files_in, is_own_file

VERSION = 2  # of the run folder and its checkpoints
PLAIN_VERSION = 1  # what a run without a frozen file has, so that older releases can read it
CONFIG, HISTORY, SUMMARY, WEIGHTS = "config.json", "metrics.jsonl", "summary.json", "model.safetensors"
FROZEN, TRAINED = "model.frozen.safetensors", "model.trained.safetensors"  # together they are the kept model
REPORT_PAGE, REPORT_DATA = "report.html", "report.json"
CHECKPOINTS, BEST, PREDICTIONS, EXPORTS, LOGS = "checkpoints", "best", "predictions", "exports", "logs"
TENSORBOARD = "tensorboard"
STATE, OPTIMIZER = "state.json", "optimizer.safetensors"
CHECKPOINT_FILES = (STATE, WEIGHTS, OPTIMIZER)  # the first makes a checkpoint count
SAVING = ".saving"  # among the checkpoints, while one is written
RESERVED = (SUMMARY, WEIGHTS, TRAINED, CHECKPOINTS, BEST, FROZEN, PREDICTIONS, EXPORTS, TENSORBOARD, HISTORY)
PAGE_SIGNATURE = "· jagline</title>".encode()

STEP = "step-[0-9]{9,}"
APPENDED = re.compile(r"metrics\.jsonl|logs/(worker|server)-[0-9]+\.log|tensorboard/events\.out\.tfevents\.[^/]+")
_KNOWN_BY_NAME = re.compile(
    rf"summary\.json|model(\.frozen|\.trained)?\.safetensors|best/{STEP}\.safetensors"
    rf"|predictions/{STEP}\.parquet|{APPENDED.pattern}"
    rf"|checkpoints/(\.saving|{STEP}/(state\.json|(model|optimizer)\.safetensors))"
    rf"|exports/(best|{STEP})/(export\.json|model\.onnx(\.data)?|preprocessing/.+)"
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
    """A run without checksums lists only the folders that were attached, and not their files."""
    return name in config["checksums"] if "checksums" in config else name.partition("/")[0] in config["files"]


def files_at(run: Path, name: str) -> list[str]:
    """The file of this name, or those in the folder of this name."""
    if (run / name).is_dir():
        return [f"{name}/{inner}" for inner in files_in(run / name)]
    return [name] if (run / name).exists() or (run / name).is_symlink() else []
