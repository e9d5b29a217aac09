"""A large model is saved beside training, and gives what a save that training waits for gives."""

import threading

import pytest
import torch
import toys
from safetensors.torch import load_file
from torch import nn

import jagline as jl
from jagline.runs import _checkpoints
from jagline.util._files import checksum
from jagline.util._safetensors import write_tensors


class Large(toys.Net):
    def __init__(self):
        super().__init__(noisy=True)
        self.table = jl.Embedding(_checkpoints.LEAST_BYTES // 16, 4)


def fit(train, out, **options):
    usual = {"batch_size": 16, "steps": 7, "checkpoint_every": 2, "recovery": jl.Recovery(keep_checkpoints=9)}
    return jl.fit(Large(), toys.BCE, train, out=out, optimizer=toys.adam, **usual | options)


@pytest.fixture
def slow_disk(monkeypatch):
    """Each file that the background thread writes waits for a permit."""
    permits = threading.Semaphore(0)

    def write(*arguments):
        assert threading.current_thread() is threading.main_thread() or permits.acquire(timeout=60)
        return write_tensors(*arguments)

    monkeypatch.setattr(_checkpoints, "write_tensors", write)
    return permits


def test_the_files_are_those_of_saves_that_training_waits_for(tmp_path, train, valid, monkeypatch):
    options = {"valid": valid, "validation": jl.Validation(every_steps=1)}
    beside = fit(train, tmp_path / "beside", **options)
    monkeypatch.setattr(_checkpoints, "available_memory", lambda: 0)
    waited = fit(train, tmp_path / "waited", **options)
    files = [
        {str(path.relative_to(run.path)): checksum(path) for path in run.path.rglob("*.safetensors")}
        for run in (beside, waited)
    ]
    assert files[0] == files[1] and beside.checkpoints == [2, 4, 6, 7]
    assert beside.metrics == waited.metrics


def test_training_goes_on_and_the_event_names_a_finished_folder_and_its_model(tmp_path, train, slow_disk):
    at_step, told = {}, []

    def callback(event):
        if event.kind == "step":
            at_step[event.step] = event.model.layers[0].weight.detach().clone()
            if event.step == 4:
                assert not told and not jl.Run(event.path).checkpoints
                slow_disk.release(99)
        elif event.kind == "checkpoint":
            assert torch.equal(load_file(event.path / "model.safetensors")["layers.0.weight"], at_step[event.step])
            assert torch.equal(event.model.layers[0].weight, at_step[event.step])
            told.append(event.step)

    fit(train, tmp_path / "run", callbacks=[callback])
    assert told == [2, 4, 6, 7]


def test_a_save_that_is_under_way_outlasts_a_crash(tmp_path, train, slow_disk):
    def crash(event):
        if event.step == 3:
            threading.Timer(0.2, slow_disk.release, [99]).start()
            raise toys.Crash

    with pytest.raises(toys.Crash):
        fit(train, tmp_path / "run", callbacks=[crash])
    assert jl.Run(tmp_path / "run").checkpoints == [2]
    toys.assert_same_bits(fit(train, tmp_path / "run").path, fit(train, tmp_path / "unbroken").path)


def test_a_failed_save_ends_the_job_and_no_later_checkpoint_counts_on_it(tmp_path, train, valid):
    def block_the_best_model(event):
        if event.kind == "step" and event.step == 1:
            (event.path / "best").touch()

    options = {"valid": valid, "validation": jl.Validation(every_steps=2)}
    with pytest.raises(jl.JaglineError, match="cannot write .*best"):
        fit(train, tmp_path / "run", callbacks=[block_the_best_model], **options)
    assert not jl.Run(tmp_path / "run").checkpoints


def test_the_library_reads_every_type_and_layout_that_is_written(tmp_path):
    matrix = torch.arange(12.0).view(3, 4)
    types = (torch.bool, torch.uint8, torch.int16, torch.int64, torch.float16, torch.bfloat16, torch.float64)
    tensors = {str(dtype): matrix.to(dtype) for dtype in types} | {
        "turned": matrix.T,
        "one of many": matrix[1:2, 2],
        "scalar é": torch.tensor(3),
        "empty": torch.zeros(0, 4),
        "tied": (weight := nn.Parameter(matrix)),
        "tied too": weight,
        "several pieces": torch.rand(5_000_000),
    }
    path = tmp_path / "file"
    memory = _checkpoints.SnapshotMemory()
    assert memory.reserve([tensors])
    for written in (tensors, *memory.copy([tensors])):
        assert write_tensors(path, written, lambda tensor: None) == checksum(path)
        torch.testing.assert_close(load_file(path), tensors, rtol=0, atol=0)
