"""Frozen weights are written once in a run, and every reader still gets the whole model."""

import copy
import json
import shutil
import signal

import pytest
import torch
import toys
from adapters import Adapted, fit, loaded, members
from launched import run_together
from safetensors.torch import load_file
from toys import assert_same_bits

import jagline as jl
from jagline.runs import _checkpoints

FROZEN = "model.frozen.safetensors"
KILLED = """
import os, signal, sys, adapters
def kill(event):
    if event.kind == "step" and event.step == 5:
        os.kill(os.getpid(), signal.SIGKILL)
adapters.fit(adapters.Adapted(), sys.argv[1], "run", callbacks=[kill])
"""


def size_of(path):
    return sum(file.stat().st_size for file in ([path] if path.is_file() else path.iterdir()))


def assert_small(run):
    whole = size_of(run.path / "model.safetensors")
    saves = [*run.path.glob("checkpoints/*"), *run.path.glob("best/*")]
    assert saves and max(map(size_of, saves)) < 0.05 * whole < 20_000


def versions(run):
    files = [run.path / "config.json", *run.path.glob("checkpoints/*/state.json")]
    return {json.loads(file.read_text())["version"] for file in files}


def keeping(models):
    def keep(event):
        if event.kind == "checkpoint":
            models[event.step] = copy.deepcopy(event.model)

    return keep


@pytest.fixture(scope="module")
def unbroken(train, tmp_path_factory):
    """The finished run, and the model of each checkpoint."""
    models = {}
    return fit(Adapted(), train, tmp_path_factory.mktemp("unbroken"), callbacks=[keeping(models)]), models


@pytest.fixture(scope="module")
def killed_once(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("killed")
    assert toys.start_python(KILLED, folder, train.path).wait() == -signal.SIGKILL, (folder / "stderr").read_text()
    return folder / "run"


@pytest.fixture
def killed(killed_once, tmp_path):
    return shutil.copytree(killed_once, tmp_path / "killed")


def test_checkpoints_and_best_models_are_small_and_the_finished_model_is_whole(tmp_path, train):
    written = set()

    def watch(event):
        if event.kind == "checkpoint":
            status = (tmp_path / FROZEN).stat()
            written.add((status.st_ino, status.st_mtime_ns))

    validation = jl.Validation(every_steps=1)
    run = fit(model := Adapted(), train, tmp_path, valid=train, validation=validation, callbacks=[watch])
    assert_small(run)
    assert len(written) == 1 and versions(run) == {2} and run.finished
    assert_same_bits(tmp_path, model)
    assert torch.equal(model.base[0].weight, Adapted().base[0].weight)


@pytest.mark.parametrize(
    "options", [{"optimizer": torch.optim.Adagrad}, {"hooks": [jl.WeightAverage(0.5)]}], ids=["adagrad", "average"]
)
def test_the_state_that_is_kept_for_frozen_weights_is_not_written_again(tmp_path, train, options):
    with pytest.raises(toys.Crash):
        fit(Adapted(), train, tmp_path / "run", callbacks=[toys.crash_after(5)], **copy.deepcopy(options))
    run = fit(Adapted(None), train, tmp_path / "run", **copy.deepcopy(options))
    assert size_of(run.path / "checkpoints/step-000000006/optimizer.safetensors") < 15_000
    assert_same_bits(run.path, fit(Adapted(), train, tmp_path / "unbroken", **copy.deepcopy(options)).path)


def test_weights_that_the_optimiser_lacks_count_as_frozen(tmp_path, train):
    model = Adapted().requires_grad_()
    assert_small(fit(model, train, tmp_path, optimizer=toys.adam(model.head.parameters())))


def test_a_run_with_little_frozen_keeps_version_1(tmp_path, train):
    model = Adapted().requires_grad_()
    model.table.requires_grad_(False)
    assert versions(fit(model, train, tmp_path)) == {1}
    assert [path.name for path in tmp_path.glob("*.safetensors")] == ["model.safetensors"]
    assert_same_bits(tmp_path / "checkpoints/step-000000006", model)


def test_a_killed_run_loads_and_resumes_with_its_own_frozen_weights(killed, train, unbroken, command):
    run, models = unbroken
    assert not (killed / "model.safetensors").exists()
    assert_same_bits(loaded(killed), models[4])
    assert_same_bits(loaded(killed, checkpoint=2), models[2])
    assert command("inspect", killed, "--json").json["version"] == 2
    fit(model := Adapted(None), train, killed)
    assert_same_bits(killed, run.path)
    assert_same_bits(model, run.path)


def test_workers_resume_a_killed_run_with_its_frozen_table_now_split(killed, train, unbroken):
    fit(Adapted(None, split=True), train, killed, workers=2)
    toys.assert_close(killed, unbroken[0].path, 1e-5)


def test_a_frozen_split_table_is_written_once(tmp_path, train):
    run = fit(Adapted(split=True), train, tmp_path / "split", optimizer=torch.optim.Adagrad)
    assert_small(run)
    toys.assert_close(run.path, fit(Adapted(), train, tmp_path / "whole", optimizer=torch.optim.Adagrad).path, 1e-5)


@pytest.mark.parametrize("part", ["", "checkpoints/step-000000004", "checkpoints/step-000000004/model.safetensors"])
def test_a_new_run_starts_from_a_killed_one(killed, tmp_path, train, unbroken, part):
    fit(Adapted(None), train, tmp_path / "new", init=killed / part, steps=1)
    assert_same_bits(tmp_path / "new", fit(copy.deepcopy(unbroken[1][4]), train, tmp_path / "wanted", steps=1).path)


def test_a_killed_run_is_continued(killed, tmp_path, train):
    run = fit(Adapted(None), train, tmp_path / "new", init=jl.Continue(killed), steps=2)
    assert run.checkpoints == [0, 2]
    assert_small(run)
    earlier = fit(Adapted(), train, tmp_path / "earlier", steps=4)
    assert_same_bits(run.path, fit(Adapted(None), train, tmp_path / "wanted", init=jl.Continue(earlier), steps=2).path)


def test_a_run_that_is_set_aside_takes_its_frozen_weights_along(killed, train, unbroken):
    fit(model := Adapted(1), train, killed, resume="never")
    assert_same_bits(loaded(killed / "replaced-1", checkpoint=4), unbroken[1][4])
    assert_same_bits(loaded(killed, checkpoint=6), model)


def test_a_stopped_run_has_its_whole_model_until_it_is_out_of_date(tmp_path, train, unbroken):
    def stop(event):
        if event.kind == "step" and event.step == 1:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        fit(model := Adapted(), train, tmp_path, callbacks=[stop])
    assert_same_bits(tmp_path, model)
    opened_earlier = jl.Run(tmp_path)
    with pytest.raises(toys.Crash):
        fit(Adapted(None), train, tmp_path, callbacks=[toys.crash_after(5)])
    assert not (tmp_path / "model.safetensors").exists()
    fit(Adapted(None), train, tmp_path)
    opened_earlier.load_weights(model)
    assert_same_bits(model, unbroken[0].path)


def test_a_finished_run_needs_only_its_whole_model_and_gets_a_lost_one_back(tmp_path, train, unbroken, command):
    run = shutil.copytree(unbroken[0].path, tmp_path / "run")
    (run / "model.safetensors").unlink()
    fit(Adapted(None), train, run, resume="must")
    shutil.rmtree(run / "checkpoints")
    (run / FROZEN).unlink()
    assert_same_bits(loaded(run), unbroken[1][6])
    command("inspect", run)


class Taught(Adapted):
    def forward(self, batch):
        if self.training:
            self.base[2].bias.data.lerp_(self.head.weight.data[0], 0.1)
        return super().forward(batch)


def teach(event):
    if event.kind == "step":
        event.model.base[0].bias.data.lerp_(event.model.head.weight.data[0], 0.1)


def thaw_for_a_step(event):
    if event.kind in ("start", "step"):
        event.model.base[4].requires_grad_(event.step == 2)


@pytest.mark.parametrize(
    ("build", "hooks", "name"),
    [(Taught, [], "base.2.bias"), (Adapted, [teach], "base.0.bias"), (Adapted, [thaw_for_a_step], "base.4.weight")],
    ids=["in forward", "by a hook", "unfrozen for a step"],
)
def test_a_frozen_weight_that_changes_is_saved(tmp_path, train, build, hooks, name):
    models = {}
    fit(build(), train, tmp_path / "unbroken", hooks=hooks, callbacks=[keeping(models)])
    assert not torch.equal(models[2].state_dict()[name], models[4].state_dict()[name])
    with pytest.raises(toys.Crash):
        fit(build(), train, tmp_path / "run", hooks=hooks, callbacks=[toys.crash_after(5)])
    assert_same_bits(loaded(tmp_path / "run"), models[4])
    assert_same_bits(fit(build(None), train, tmp_path / "run", hooks=hooks).path, models[6])


def test_a_checkpoint_that_is_written_in_the_background_is_reported_whole(tmp_path, train, unbroken, monkeypatch):
    monkeypatch.setattr(_checkpoints, "LEAST_BYTES", 0)
    models = {}
    fit(Adapted(), train, tmp_path, callbacks=[keeping(models)])
    for step, wanted in unbroken[1].items():
        assert_same_bits(models[step], wanted)


def test_a_damaged_or_missing_frozen_file_is_named(killed, tmp_path, train, command):
    content = bytearray((killed / FROZEN).read_bytes())
    content[-9] ^= 1
    (killed / FROZEN).write_bytes(content)
    assert f"{FROZEN} is damaged" in command("inspect", killed, status=2).err
    for use in (
        lambda: loaded(killed),
        lambda: loaded(killed, checkpoint=2),
        lambda: fit(Adapted(), train, killed),
        lambda: fit(Adapted(), train, tmp_path / "new", init=killed / "checkpoints/step-000000002"),
        lambda: fit(Adapted(), train, tmp_path / "new", init=jl.Continue(killed)),
    ):
        with pytest.raises(jl.JaglineError, match=f"{FROZEN} is damaged"):
            use()
    (killed / FROZEN).unlink()
    with pytest.raises(jl.JaglineError, match=f"lacks the frozen weights, which are in its run's {FROZEN}"):
        loaded(killed)


def test_a_checkpoint_that_is_copied_away_loads_beside_the_frozen_file(killed, tmp_path, train, unbroken):
    away = shutil.copytree(killed / "checkpoints/step-000000004", tmp_path / "away")
    shutil.copy(killed / FROZEN, away)
    fit(Adapted(None), train, tmp_path / "new", init=away, steps=1)
    assert torch.equal(load_file(tmp_path / "new/model.safetensors")["base.0.weight"], unbroken[1][4].base[0].weight)


def test_launched_processes_resume_a_killed_run(killed, train, unbroken):
    run_together(*members(train.path, killed))
    toys.assert_close(killed, unbroken[0].path, 1e-5)
