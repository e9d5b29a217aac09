"""A rerun in the same folder is the same job, or it is refused. Work that was done is not lost."""

import argparse
import os
import re
import shutil
import time
from collections import UserDict
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from ported import INPUTS, LABELS, batches, by_fit, by_hand, distance, perceptron
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset
from toys import Crash, crash_after

import jagline as jl
from jagline.training.start import _identity


class Stretched(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return x * self.factor


def with_penalty(share):
    return lambda output, y: functional.cross_entropy(output, y) + share * output.square().mean()


def with_settings(settings):
    return lambda output, y: functional.cross_entropy(output, y, label_smoothing=settings.smoothing)


def with_options(options):
    return lambda output, y: functional.cross_entropy(output, y, **options)


@dataclass(slots=True)
class Slotted:
    smoothing: float


def hooked(model):
    model[0].weight.register_hook(lambda gradient: gradient / 2)
    return model


def relabelled(rows):
    return LABELS.index_fill(0, torch.tensor(rows, dtype=torch.long), 0)


class OnDisk(Dataset):
    """It holds nothing in memory."""

    def __init__(self, read):
        self.read = read

    def __len__(self):
        return 60

    def __getitem__(self, row):
        return INPUTS[row], self.read(row)


CHANGES = {
    r"model\.1\.factor: was 1, now 5": lambda new: {"model": perceptron(Stretched(5 if new else 1))},
    r"model\.1\.p: was 0.1, now 0.5": lambda new: {"model": perceptron(nn.Dropout(0.5 if new else 0.1))},
    "model.1: was ReLU, now GELU": lambda new: {"model": perceptron(nn.GELU() if new else nn.ReLU())},
    r"loss\.share: was 0.1, now 0.2": lambda new: {"loss": with_penalty(0.2 if new else 0.1)},
    r"loss\.weight: was \[1, 2, 3\], now \[3, 2, 1\]": lambda new: {
        "loss": nn.CrossEntropyLoss(torch.tensor([3.0, 2, 1] if new else [1.0, 2, 3]))
    },
    r"settings\.smoothing: was 0.0, now 0.1": lambda new: {
        "loss": with_settings(argparse.Namespace(smoothing=new / 10))
    },
    r"options\['label_smoothing'\]: was 0.0, now 0.1": lambda new: {
        "loss": with_options({"label_smoothing": new / 10})
    },
    r"options\[\.\.\.\]: was \[\], now": lambda new: {
        "loss": with_options(UserDict({"reduction": "sum"} if new else {}))
    },
    r"loss\.settings\.smoothing: was 0.0, now 0.1": lambda new: {"loss": with_settings(Slotted(new / 10))},
    "the number of parts of model: was 3, now 4": lambda new: {"model": perceptron().extend([nn.ReLU()] * new)},
    r"weight\.hooks\[0\]: was .none.": lambda new: {"model": hooked(perceptron()) if new else perceptron()},
    r"the code of schedule: was .\w+ \(with 1\)., now": lambda new: {
        "schedule": (lambda step, total: 1 - step / total) if new else (lambda step, total: 1.0)
    },
    r"the digest of train\.tensors\[1\]: was": lambda new: {"data": batches(labels=relabelled([57, 58, 59] * new))},
    "rows .* had the digest": lambda new: {"data": DataLoader(OnDisk(lambda row: int(new and 20 <= row < 26)), 12)},
    r"0\.weight: had the checksum .*'never'.*'must'": lambda new: {"model": perceptron(seed=new), "seed": 0},
}


@pytest.mark.parametrize("message", CHANGES)
def test_a_changed_job_is_refused_with_both_values(tmp_path, message):
    def run(new, **more):
        return by_fit(tmp_path, **{"model": perceptron()} | CHANGES[message](new) | more)

    first = run(0)
    for epochs in (1, 2):
        with pytest.raises(jl.JaglineError, match=f"(?s){message}"):
            run(1, epochs=epochs)
    assert distance(run(0), first) == 0


def test_what_the_job_does_not_read_may_change(tmp_path):
    for epochs in (1, 2):
        settings = argparse.Namespace(smoothing=0.0, epochs=epochs, started=time.time())
        ours = by_fit(tmp_path, perceptron(), with_settings(settings), epochs=epochs)
    assert distance(ours, by_hand(perceptron(), epochs=2)) < 1e-6


def test_changed_code_needs_anyway_and_a_comment_is_no_change(tmp_path):
    def run(body, **options):
        names = {"nn": nn, "__name__": "notebook"}
        exec(f"class Mine(nn.Module):\n    def forward(self, x):\n        {body}", names)
        return by_fit(tmp_path, perceptron(names["Mine"]()), **options)

    run("return x * 2")
    run("# a comment\n        return ( x*2 )")
    for resume in ("auto", "must"):
        with pytest.raises(jl.JaglineError, match=r"(?s)the code of Mine\.forward: was.*resume='anyway'"):
            run("return x + x", epochs=2, resume=resume)
    with pytest.raises(jl.JaglineError, match="clip: was"):
        run("return x + x", epochs=2, resume="anyway", clip=1.0)
    run("return x + x", epochs=2, resume="anyway")
    assert distance(run("return x + x", epochs=3), by_hand(perceptron(Stretched(2)), epochs=3)) < 1e-5


def test_a_start_time_and_settings_that_no_code_reads_are_no_change(tmp_path):
    def run(epochs):
        model, began = perceptron(Stretched(1)), time.time()
        model[1].config = {"epochs": epochs}
        return by_fit(tmp_path, model, hooks=[lambda event: time.time() - began], epochs=epochs)

    run(1)
    assert distance(run(2), by_hand(perceptron(), epochs=2)) < 1e-6


def test_an_unfinished_run_of_an_unseeded_script_resumes_and_says_so(tmp_path, capsys):
    how = {"data": batches(shuffle=True), "epochs": 2, "checkpoint_every": 3}
    with pytest.raises(Crash):
        by_fit(tmp_path / "run", perceptron(seed=1), callbacks=[crash_after(7)], **how)
    ours = by_fit(tmp_path / "run", perceptron(seed=2), **how)
    assert "the run began with other first weights" in capsys.readouterr().err
    assert distance(ours, by_fit(tmp_path / "unbroken", perceptron(seed=1), **how)) == 0


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x / self.calls


def test_the_same_objects_can_be_given_again(tmp_path):
    model = perceptron(Counting())
    for epochs in (1, 1, 2):
        by_fit(tmp_path, model, epochs=epochs)
    assert distance(model, by_hand(perceptron(Counting()), epochs=2)) < 1e-6


def test_more_patience_goes_on_as_if_it_had_been_given_at_first(tmp_path):
    def last_step(name, patience):
        validation = jl.Validation(patience=patience)
        by_fit(tmp_path / name, perceptron(), valid=batches(labels=(LABELS + 1) % 3), validation=validation, epochs=9)
        return jl.Run(tmp_path / name).step

    assert last_step("run", 2) < last_step("run", 4) == last_step("fresh", 4) < last_step("run", None) == 45
    with pytest.raises(jl.JaglineError, match="patience: was None, now 2"):
        last_step("run", 2)


def test_by_default_each_validated_epoch_is_saved(tmp_path):
    with pytest.raises(Crash):
        data = DataLoader(batches().dataset, 3)
        by_fit(tmp_path, perceptron(), data=data, valid=batches(), epochs=4, callbacks=[crash_after(70)])
    assert jl.Run(tmp_path).checkpoints == [40, 60]


@pytest.mark.parametrize("workers", [1, 2])
def test_there_is_a_checkpoint_every_so_often(tmp_path, workers):
    def slow_then_killed(event):
        time.sleep(0.3 * (event.kind == "step" and event.step == 2))
        crash_after(3)(event)

    assert jl.Recovery().save_every == "5m"
    with pytest.raises((Crash, jl.WorkerError)):
        by_fit(
            tmp_path, perceptron(), recovery=jl.Recovery(save_every=0.2), callbacks=[slow_then_killed], workers=workers
        )
    assert 2 in jl.Run(tmp_path).checkpoints
    assert distance(by_fit(tmp_path, perceptron(), workers=workers), by_hand(perceptron())) < 1e-5


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize(("source", "saved"), [("data", 8), ("step", 8), ("validation", 5)])
def test_an_error_between_steps_saves_the_work_before_it(tmp_path, source, saved, workers):
    (broken := tmp_path / "broken").touch()

    def read(row):
        if source == "data" and row == 47 and jl.progress().epoch and broken.exists():  # in the last worker's slice
            raise OSError("a truncated file")
        return LABELS[row]

    def report(event):
        if (event.kind, event.step) == (source, saved) and broken.exists():
            raise OSError("a truncated file")

    how = {
        "data": DataLoader(OnDisk(read), 12),
        "valid": batches(),
        "epochs": 2,
        "callbacks": [report],
        "workers": workers,
    }
    with pytest.raises((OSError, jl.WorkerError), match="a truncated file"):
        by_fit(tmp_path / "run", perceptron(), **how)
    assert jl.Run(tmp_path / "run").checkpoints == [saved]
    broken.unlink()
    assert distance(by_fit(tmp_path / "run", perceptron(), **how), by_hand(perceptron(), epochs=2)) < 1e-5
    assert [line["step"] for line in jl.Run(tmp_path / "run").history] == [5, 10]


def test_a_callback_is_given_only_the_events_that_it_names(tmp_path):
    kinds = []

    def callback(event):
        kinds.append(event.kind)

    callback.events = ["validation", "end"]
    by_fit(tmp_path / "run", perceptron(), valid=batches(), callbacks=[callback])
    assert kinds == ["validation", "end"]
    callback.events = ["epoch"]
    with pytest.raises(jl.JaglineError, match="there is no event 'epoch'"):
        by_fit(tmp_path / "other", perceptron(), callbacks=[callback])


class Looking(nn.Module):
    """It reads its factor from a file in each pass, and keeps a log."""

    def __init__(self, source, log):
        super().__init__()
        self.source, self.log = source, log

    def forward(self, x):
        self.note()
        source = Path(self.source)
        return x * float((source / "factor.txt" if source.is_dir() else source).read_text())

    def note(self):
        with self.log.open("a") as file:
            print("a pass", file=file)


@pytest.mark.parametrize("naming", [str, Path, lambda file: str(file.parent), os.path.relpath])
def test_a_file_that_the_model_reads_may_move_and_must_not_change(tmp_path, monkeypatch, naming):
    def run(folder, factor, **options):
        (folder := tmp_path / folder).mkdir(exist_ok=True)
        monkeypatch.chdir(folder)
        (folder / "factor.txt").write_text(factor)
        (log := folder / f"{folder.name}.log").write_text(str(time.time()))
        return by_fit(tmp_path / "run", perceptron(Looking(naming(folder / "factor.txt"), log)), **options)

    run("first", "2")
    for folder in ("first", "other"):
        with pytest.raises(jl.JaglineError, match=r"the files of model\.1\.source: their content had"):
            run(folder, "3")
    assert distance(run("moved", "2", epochs=2), by_hand(perceptron(Stretched(2)), epochs=2)) < 1e-6


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("/m/01g317", "/m/04yx4"),
        ("s3://bucket/v1/words.txt", "s3://bucket/v2/words.txt"),
        (time.time() - 3e5, time.time() - 2e5),
        (time.time() // 1 + 2e5, time.time() // 1 + 3e5),
        ("hunter2", "swordfish"),
        (["user", "hunter2"], ["user", "swordfish"]),
        ({"sk-hunter2": 1}, {"sk-swordfish": 1}),
        ("https://user:hunter2@host/a", "https://user:swordfish@host/b"),
    ],
    ids=["id", "url", "past", "future", "secret", "listed", "key", "password"],
)
def test_a_changed_string_or_time_is_refused_and_no_secret_is_kept_or_shown(tmp_path, first, second):
    def run(setting):
        deadline = time.time() + 3600
        return by_fit(tmp_path, perceptron(), lambda output, y: output.sum() * bool(setting) * bool(deadline))

    run(first)
    with pytest.raises(jl.JaglineError, match=r"loss\.setting") as refusal:
        run(second)
    assert not re.search("hunter2|swordfish", str(refusal.value) + (tmp_path / "config.json").read_text())
    assert run(first)


class InFiles(Dataset):
    def __init__(self, folder):
        self.folder = folder

    def __len__(self):
        return 300

    def __getitem__(self, row):
        return INPUTS[row % 60], int((self.folder / f"{row}.txt").read_text())


@pytest.mark.parametrize("has_time_for_all_rows", [True, False])
def test_one_changed_file_of_a_dataset_is_seen_and_a_copy_is_no_change(tmp_path, monkeypatch, has_time_for_all_rows):
    def run(folder):
        return by_fit(tmp_path / "run", perceptron(), data=DataLoader(InFiles(tmp_path / folder), 100))

    monkeypatch.setattr(_identity, "_LEAST_SECONDS", 60 * has_time_for_all_rows)
    monkeypatch.setattr(_identity, "_SHARE_OF_TRAINING", 0)
    (tmp_path / "rows").mkdir()
    for row in range(300):
        (tmp_path / "rows" / f"{row}.txt").write_text("1")
    first = run("rows")
    shutil.copytree(tmp_path / "rows", tmp_path / "copy", copy_function=shutil.copy)
    (tmp_path / "rows" / "result.json").write_text("{}")
    assert distance(run("copy"), first) == distance(run("rows"), first) == 0
    (tmp_path / "rows" / "299.txt").write_text("2")
    with pytest.raises(jl.JaglineError, match="300 rows had the digest" if has_time_for_all_rows else "files have ch"):
        run("rows")


def test_a_changed_metric_is_refused_once_it_has_picked_a_model(tmp_path):
    def run(scale, **options):
        by_fit(tmp_path, perceptron(), valid=batches(), metrics={"error": lambda out, _: out.std() * scale}, **options)

    run(1)
    run(1, epochs=2)
    with pytest.raises(jl.JaglineError, match="the code of the metric that comes first: was"):
        run(2, epochs=3)
