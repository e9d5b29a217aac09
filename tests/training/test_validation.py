"""Validation, the kept model, logs and callbacks."""

import os
import pty
import subprocess
import sys

import pyarrow.parquet as pq
import pytest
import torch
import toys
from sklearn.metrics import roc_auc_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from toys import BCE, Net, assert_same_bits, sgd

import jagline as jl


@pytest.fixture
def fit(tmp_path, train, valid):
    def run(model=None, name="run", **options):
        options = {"optimizer": sgd, "batch_size": 11, "valid": valid} | options  # ten steps an epoch
        return jl.fit(model or Net(noisy=True), BCE, train, out=tmp_path / name, **options)

    return run


def scripted(*values):
    remaining = iter(values)

    def quality(outputs, columns):
        return next(remaining)

    return quality


@pytest.mark.parametrize(
    ("validation", "steps"),
    [
        (jl.Validation(), [10, 20, 23]),
        (jl.Validation(every_steps=9, at_start=True), [0, 9, 18, 23]),
        (jl.Validation(every_epochs=0.3), [3, 6, 9, 12, 15, 18, 21, 23]),
        (jl.Validation(every_epochs=2), [20, 23]),
    ],
)
def test_validation_comes_when_asked_and_does_not_disturb_training(fit, validation, steps):
    run = fit(
        steps=23, validation=validation, metrics=scripted(*range(9)), logging=jl.Logging(every=4, valid_batch=True)
    )
    assert [line["step"] for line in run.history if "valid_loss" in line] == steps
    assert toys.logged_steps(run.path) == sorted({*steps, *range(4, 23, 4)})
    assert all(line["valid_batch_loss"] > 0 for line in run.history)
    assert_same_bits(run.path, fit(name="alone", steps=23, valid=None).path)


@pytest.mark.parametrize(("direction", "kept"), [(None, 20), ("min", 30)])
def test_the_best_model_is_kept_and_loaded(fit, direction, kept):
    model = Net(noisy=True)
    run = fit(model, epochs=4, metrics=[scripted(float("nan"), 7, 3, 7)], validation=jl.Validation(direction=direction))
    assert (run.step, run.metrics["quality"]) == (40, {20: 7, 30: 3}[kept])
    assert_same_bits(model, run.path)
    assert_same_bits(model, fit(name="short", steps=kept, valid=None).path)


def test_without_metrics_the_lowest_loss_is_best(fit):
    run = fit(epochs=5, optimizer=lambda parameters: torch.optim.SGD(parameters, lr=4))
    assert run.metrics == {"loss": min(line["valid_loss"] for line in run.history)}


def test_patience_stops_the_run_for_good(fit, capsys):
    options = {"epochs": 9, "validation": jl.Validation(patience=2)}
    assert fit(metrics=scripted(1, 0, 2, 2, 1), **options).step == 50
    assert fit(metrics=scripted(), **options).finished
    assert "already finished" in capsys.readouterr().err


def test_scores_are_those_of_the_whole_set_and_metrics_get_any_column(fit, valid):
    def own(outputs, columns):
        assert columns["number"].tolist() == list(range(61))
        assert columns["user"][:2] == ["u0", "u1"]
        assert columns["double"].tolist() == list(range(0, 122, 2))
        assert columns.get("absent") is None
        return {"own_auc": roc_auc_score(columns["label"], outputs)}

    def transform(batch, ctx):
        return batch | {"double": batch["number"] * 2}

    model, batching = Net(noisy=True), jl.Batching(columns=["ids", "x", "label", "number"])
    validation = jl.Validation(batch_size=7, write_predictions=True)
    run = fit(model, metrics=["auc", own], transform=transform, batching=batching, validation=validation)
    assert model.training
    whole = jl.take(valid, range(61))
    outputs = model.eval()(whole)
    assert run.metrics["auc"] == pytest.approx(run.metrics["own_auc"])
    assert run.metrics["loss"] == pytest.approx(BCE(outputs, whole["label"]).item())
    written = pq.read_table(run.path / "predictions" / "step-000000010.parquet").to_pydict()
    assert written == {
        "row": list(range(61)),
        "label": whole["label"].tolist(),
        "output": pytest.approx(outputs.tolist(), abs=1e-6),
    }


def test_callbacks_see_each_event_and_can_end_the_run(fit):
    events = []

    def callback(event):
        events.append((event.kind, event.step))
        if event.step == 3:
            event.stop()

    run = fit(callbacks=[callback], checkpoint_every=2)
    assert (run.step, run.finished) == (3, True)
    assert events == [
        ("step", 1),
        ("step", 2),
        ("checkpoint", 2),
        ("step", 3),
        ("validation", 3),
        ("checkpoint", 3),
        ("end", 3),
    ]


@pytest.mark.parametrize(
    ("every", "kept"),
    [(3, [6, 9, 10]), (lambda step: step in (1, 7), [1, 7, 10]), (lambda step: 4 if step < 8 else 3, [4, 9, 10])],
)
def test_checkpoints_come_when_due_and_are_pruned(fit, every, kept):
    run = fit(checkpoint_every=every, recovery=jl.Recovery(keep_checkpoints=3))
    assert sorted(int(path.name[5:]) for path in (run.path / "checkpoints").iterdir()) == kept


def test_tensorboard_gets_the_logged_values(fit):
    run = fit(logging=jl.Logging(every=5, trackers=["tensorboard"]))
    events = EventAccumulator(str(run.path / "tensorboard")).Reload().Scalars("loss")
    assert {event.step: event.value for event in events} == pytest.approx(
        {line["step"]: line["loss"] for line in run.history}
    )


def test_progress_is_plain_lines_in_a_log_and_a_bar_on_a_terminal(fit, capsys, monkeypatch):
    fit()
    out, err = capsys.readouterr()
    assert out == ""
    assert "step 10/10" in err
    assert "rows/s" in err
    assert "\x1b" not in err
    screen, terminal = pty.openpty()
    with os.fdopen(terminal, "w", encoding="utf-8") as stream:
        monkeypatch.setattr(sys, "stderr", stream)
        monkeypatch.setenv("TERM", "xterm")
        fit(name="drawn")
        drawn = os.read(screen, 1 << 16).decode()
    os.close(screen)
    assert all(part in drawn for part in ("━", "rows/s", "left", "loss"))


class Several(nn.Module):
    def forward(self, batch):
        return {"number": batch["number"], "pair": (batch["ids"], batch["user"])}


def test_predict_joins_nested_outputs_in_order(train):
    outputs, whole = jl.predict(Several(), train.path, batch_size=10), jl.take(train, range(103))
    assert outputs["number"].tolist() == list(range(103))
    assert (outputs["pair"][0].tolist(), outputs["pair"][1]) == (whole["ids"].tolist(), whole["user"])
    assert len(jl.predict(Several(), [])) == 0
    with pytest.raises(jl.JaglineError, match="rejected a batch"):
        jl.predict(Several(), train, transform=lambda batch, ctx: None)


def test_a_run_opens_without_torch(fit):
    code = "import sys, jagline; print(jagline.Run(sys.argv[1]).step, 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, fit().path], text=True) == "10 False\n"


def test_the_log_says_where_the_time_went(tmp_path):
    store = toys.store(tmp_path / "store", 400)
    how = {"optimizer": toys.sgd, "batch_size": 4, "valid": store, "checkpoint_every": 50}
    (line,) = jl.fit(toys.Net(), toys.BCE, store, out=tmp_path / "run", **how).history
    phases = "data", "forward", "backward", "communication", "update", "validation", "saving"
    assert {name for name in line if name.startswith("seconds_")} == {f"seconds_{phase}" for phase in phases}


def test_after_fit_a_model_sees_the_progress_of_its_kept_step(fit, valid):
    model = Net()
    fit(model, epochs=3, metrics=[scripted(1, 3, 2)])
    seen = jl.predict(model.layers, valid, forward=lambda _, batch: torch.tensor([jl.progress()] * len(batch["x"])))
    assert seen[0].tolist() == [20, 2, 30]
