"""Resuming in one process."""

import json
import resource
import shutil
import signal
from itertools import product

import pytest
import torch
import toys
from torch import nn
from toys import BCE, Crash, Net, adam, assert_close, assert_same_bits, crash_after

import jagline as jl


@pytest.fixture
def fit(tmp_path, train, valid):
    def run(name="run", model=None, data=train, **options):
        options = {"optimizer": adam, "batch_size": 30, "slices": 2, "clip": 1.0, "checkpoint_every": 2} | options
        options = options if "epochs" in options else {"steps": 9} | options
        return jl.fit(model or Net(noisy=True), BCE, data, out=tmp_path / name, **options)

    return run


def jitter(batch, ctx):
    return batch | {"x": batch["x"] + torch.randn(batch["x"].shape, generator=ctx.rng)}


def without_speed(history):
    return [{name: value for name, value in line.items() if "second" not in name} for line in history]


@pytest.mark.parametrize(
    "size", [{}, {"batch_size": None, "token_budget": 90, "batching": jl.Batching(group_by_length=True)}]
)
def test_a_resume_from_every_step_gives_the_bits_and_the_log_of_an_unbroken_run(fit, valid, capsys, size):
    options = size | {"valid": valid, "metrics": "auc", "transform": jitter}
    options |= {"schedule": jl.Schedule("linear", warmup=2), "logging": jl.Logging(every=3), "epochs": 2}
    unbroken = fit("unbroken", checkpoint_every=1, **options)
    for step in range(1, unbroken.step):
        with pytest.raises(Crash):
            fit(str(step), checkpoint_every=step, callbacks=[crash_after(step + 1)], **options)
        resumed = fit(str(step), model=Net(noisy=True, seed=99), **options)
        assert f"resumed from step {step}\n" in capsys.readouterr().err
        assert_same_bits(resumed.path, unbroken.path)
        assert_same_bits(*(run.path / "checkpoints" / f"step-{unbroken.step:09d}" for run in (resumed, unbroken)))
        assert without_speed(resumed.history) == without_speed(unbroken.history)


class Watched(list):
    def __init__(self, rows):
        super().__init__(rows)
        self.read = set()

    def __getitem__(self, row):
        self.read.add(row)
        return super().__getitem__(row)


def test_a_resume_near_the_end_reads_no_skipped_row(fit):
    options = {"batch_size": 4, "epochs": 1, "checkpoint_every": 99}
    with pytest.raises(Crash):
        fit(data=Watched(toys.rows(400)), callbacks=[crash_after(100)], **options)
    data = Watched(toys.rows(400))
    run = fit(data=data, **options)
    assert data.read == set(jl.Loader(list(toys.rows(400)), 4, shuffle=True).rows_at(99).tolist())
    assert run.step == 100


def test_a_resume_with_other_settings_is_refused_with_both_values(fit):
    attachments = {"attachments": jl.Attachments(settings={"width": 1})}
    before = (fit(**attachments).path / "model.safetensors").read_bytes()
    for change, message in [
        ({"batch_size": 31}, "batch_size: was 30, now 31"),
        ({"seed": 1, "clip": None}, "seed: was 0, now 1\n  clip: was 1.0, now null"),
        ({"slices": 3}, "slices: was 2, now 3"),
        ({"steps": 8}, "steps: was 9, now 8"),
        ({"exact": True}, "exact: was false, now true"),
        ({"optimizer": torch.optim.Adam}, "optimizer.group 0.lr: was 0.02, now 0.001"),
        ({"optimizer": toys.sgd}, 'optimizer.type: was "Adam", now "SGD"'),
        ({"model": Net()}, r'parameters.layers.1.weight: was "float32\[8\], in group 0", now null'),
        ({"schedule": jl.Schedule("cosine")}, "schedule: was null, now .*cosine"),
        ({"data": list(toys.rows(104))}, "train.rows: was 103, now 104"),
        ({"attachments": jl.Attachments(settings={"width": 2})}, "width: was 1, now 2"),
    ]:
        with pytest.raises(jl.JaglineError, match=message):
            fit(**attachments | change)
        assert (fit(**attachments).path / "model.safetensors").read_bytes() == before


def test_other_rows_of_the_same_number_are_refused(fit, tmp_path):
    fit("store")
    with pytest.raises(jl.JaglineError, match="train.fingerprint: was"):
        fit("store", data=toys.store(tmp_path / "other", 103, seed=5))
    fit("dataset", data=list(toys.rows(103)))
    with pytest.raises(jl.JaglineError, match="the digest of train: was"):
        fit("dataset", data=list(toys.rows(103, seed=5)))


def test_a_finished_run_says_so_and_can_be_moved_and_lengthened(fit, tmp_path, capsys):
    first, model = fit(), Net(noisy=True, seed=4)
    shutil.move(first.path, tmp_path / "moved")
    with pytest.raises(jl.JaglineError, match=r"(?s)began otherwise.*resume='never'.*resume='must'"):
        fit("moved", model)
    assert fit("moved", model, resume="must").step == 9
    assert "already finished" in capsys.readouterr().err
    assert_same_bits(model, tmp_path / "moved")
    longer = fit("moved", steps=14)
    assert "lengthened from 9 to 14 steps" in capsys.readouterr().err
    assert_same_bits(longer.path, fit("unbroken", steps=14).path)


def test_must_needs_a_checkpoint_and_never_keeps_the_old_run(fit):
    with pytest.raises(jl.JaglineError, match="no checkpoint to resume from"):
        fit(resume="must")
    fit()
    run = fit(resume="never", steps=3, batch_size=5)
    assert (run.step, jl.Run(run.path / "replaced-1").step) == (3, 9)


def test_a_model_is_never_overwritten_by_accident(fit, tmp_path):
    shutil.rmtree(fit().path / "checkpoints")
    with pytest.raises(jl.JaglineError, match="no checkpoint"):
        fit()
    (tmp_path / "run" / "config.json").unlink()
    with pytest.raises(jl.JaglineError, match="not a jagline run"):
        fit(resume="never")


def test_init_starts_a_new_run_from_anothers_weights(fit):
    trained = Net(noisy=True)
    first = fit("first", trained)
    started = fit("second", Net(noisy=True, seed=8), init=first.path, steps=3)
    assert_same_bits(started.path, fit("third", trained, steps=3).path)
    wider = Net(noisy=True)
    wider.table = jl.Embedding(50, 4)
    with pytest.raises(jl.JaglineError, match=r"table.weight is \(40, 4\) there and \(50, 4\) here"):
        fit("fourth", wider, init=first.path)


def test_a_damaged_checkpoint_is_passed_over_with_a_warning(fit, tmp_path, capsys):
    unbroken = fit("unbroken")
    with pytest.raises(Crash):
        fit(callbacks=[crash_after(7)])
    for file, damage in product(["model.safetensors", "optimizer.safetensors", "state.json"], ["cut", "altered", ""]):
        path = shutil.copytree(tmp_path / "run", tmp_path / (damage + file)) / "checkpoints" / "step-000000006" / file
        content = path.read_bytes()
        path.unlink()
        if damage:
            path.write_bytes(content[:-20] if damage == "cut" else content.replace(b"0", b"1", 1))
        run = fit(damage + file)
        err = capsys.readouterr().err
        assert "warning: the checkpoint step-000000006 is passed over" in err, (file, damage)
        assert "resumed from step 4" in err
        assert_same_bits(run.path, unbroken.path)


def test_with_no_whole_checkpoint_nothing_is_overwritten(fit):
    for path in fit().path.glob("checkpoints/*/state.json"):
        path.write_text("")
    with pytest.raises(jl.JaglineError, match="no checkpoint in .* is whole"):
        fit()


@pytest.mark.parametrize("file", ["config.json", "checkpoints/step-000000009/state.json"])
def test_a_newer_format_is_refused_by_name(fit, file):
    path = fit().path / file
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 99}))
    with pytest.raises(jl.JaglineError, match="format version 99"):
        fit()


def test_a_save_that_the_disk_refuses_leaves_the_last_checkpoint(fit, capsys):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_the_disk(event):
        if event.step == 5:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))

    try:
        with pytest.raises(jl.JaglineError, match="cannot write .*step-000000006"):
            fit(callbacks=[fill_the_disk])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    run = fit()
    err = capsys.readouterr().err
    assert "warning: the last save" in err
    assert "resumed from step 4" in err
    assert_same_bits(run.path, fit("unbroken").path)


@pytest.mark.parametrize(("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
@pytest.mark.parametrize("training", [True, False])
def test_a_stop_signal_saves_and_leaves_even_in_a_validation(fit, valid, tmp_path, number, raised, training):
    class Interrupted(Net):
        def forward(self, batch):
            if self.training == training and jl.progress().step == (1 if training else 8):
                toys.kill_once(tmp_path / "sent", number)
            return super().forward(batch)

    options = {"valid": valid, "checkpoint_every": 1000}
    with pytest.raises(raised):
        fit(model=Interrupted(noisy=True), **options)
    assert jl.Run(tmp_path / "run").step == (2 if training else 8)
    resumed, unbroken = fit(model=Interrupted(noisy=True), **options), fit("unbroken", **options)
    assert_same_bits(resumed.path, unbroken.path)
    assert without_speed(resumed.history) == without_speed(unbroken.history)


class Convolution(nn.Conv2d):
    def forward(self, batch):
        return super().forward(batch["image"].to(self.weight.dtype)).sum((1, 2, 3))


@pytest.mark.parametrize("optimizer", [lambda ps: torch.optim.Adam(ps, 0.1, fused=True), torch.optim.NAdam])
def test_a_resume_keeps_the_layout_and_type_of_optimiser_state(tmp_path, optimizer):
    data = [{"image": image, "label": 1.0} for image in torch.randn(8, 3, 4, 4)]
    for name, steps in (("broken", 2), ("broken", 5), ("whole", 5)):
        torch.manual_seed(0)
        model = Convolution(3, 2, 2).double().to(memory_format=torch.channels_last)
        jl.fit(model, BCE, data, out=tmp_path / name, optimizer=optimizer, batch_size=4, steps=steps)
    assert_same_bits(tmp_path / "broken", tmp_path / "whole")


def test_a_run_outlives_damage_to_its_best_model(tmp_path, train, valid, capsys):
    options = {
        "out": tmp_path,
        "optimizer": adam,
        "batch_size": 20,
        "valid": valid,
        "metrics": lambda *_: 1,
        "checkpoint_every": 6,
    }
    jl.fit(Net(), BCE, train, epochs=3, **options)
    (tmp_path / "model.safetensors").write_bytes(b"")
    assert jl.fit(Net(), BCE, train, epochs=4, **options).step == 24
    err = capsys.readouterr().err
    assert "the best model so far is lost" in err
    assert "resumed from step 18" in err


def test_a_changed_validation_dataset_is_refused(tmp_path, train):
    options = {"out": tmp_path, "optimizer": adam, "batch_size": 20}
    jl.fit(Net(), BCE, train, valid=list(toys.rows(20)), **options)
    with pytest.raises(jl.JaglineError, match="the digest of valid"):
        jl.fit(Net(), BCE, train, valid=list(toys.rows(20, seed=3)), **options)


def test_a_run_can_replace_the_one_that_it_starts_from(tmp_path, train):
    (tmp_path / "notes").write_text("kept")
    run, options = tmp_path / "run", {"optimizer": adam, "batch_size": 20}
    jl.fit(Net(), BCE, train, out=run, attachments=jl.Attachments(files={"notes": tmp_path / "notes"}), **options)
    jl.fit(
        Net(split=True),
        BCE,
        train,
        out=run,
        init=run,
        resume="never",
        attachments=jl.Attachments(files={"notes": run / "notes"}),
        **options,
    )
    assert (run / "notes").read_text() == "kept"
    assert_close(run, jl.fit(Net(), BCE, train, out=tmp_path / "other", init=run / "replaced-1", **options).path, 1e-7)


def test_a_resume_clears_the_empty_folder_of_a_pruned_checkpoint(tmp_path, train):
    jl.fit(Net(), BCE, train, out=tmp_path, optimizer=adam, batch_size=20, steps=2)
    (tmp_path / "checkpoints" / "step-000000001").mkdir()
    jl.fit(Net(), BCE, train, out=tmp_path, optimizer=adam, batch_size=20, steps=3)
    assert sorted(path.name[-1] for path in (tmp_path / "checkpoints").glob("step-*")) == ["2", "3"]
