"""The GPU's way of training, with the CPU standing in for the device."""

import pytest
import torch
import toys
from device_job_checks import LOSSES, OPTIMIZERS, DeviceJobChecks, Mixed, fit_on_host
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import jagline as jl
from jagline.cli import main
from jagline.tables import _tables
from jagline.training.step import _step


@pytest.fixture
def without_triton(monkeypatch):
    monkeypatch.setattr(_tables, "find_spec", lambda name: None)


class TestWithTorchKernels(DeviceJobChecks):
    @pytest.fixture
    def device(self, without_triton):
        return "cpu"


class Waited(AssertionError):
    pass


class RefusingDataDependence(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        indexes = operation.overloadpacket in (
            torch.ops.aten.index,
            torch.ops.aten.index_put,
            torch.ops.aten.index_put_,
        )
        if indexes:
            waits = any(index is not None and index.dtype == torch.bool for index in arguments[1])
        elif operation.overloadpacket is torch.ops.aten.repeat_interleave:
            waits = (options or {}).get("output_size") is None
        else:
            waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags)
        if waits:
            raise Waited(operation)
        return operation(*arguments, **options or {})


class RefusingReads(TorchFunctionMode):
    """On a CPU these do not reach the dispatcher."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__):
            raise Waited(function)
        return function(*arguments, **options or {})


@pytest.fixture
def watched_steps(monkeypatch):
    steps, train_step = [], _step.train_step

    def watched(*arguments):
        steps.append(arguments[-1].number)
        with RefusingReads(), RefusingDataDependence():
            return train_step(*arguments)

    monkeypatch.setattr(_step, "train_step", watched)
    return steps


@pytest.mark.parametrize(
    ("optimizer", "loss", "more"),
    [
        ("sgd", "plain", {}),
        ("momentum", "counted", {"slices": 2}),
        ("adagrad", "classes", {"exact": True, "slices": 2}),
        ("adam", "named", {"slices": 2}),
        ("adamw", "plain", {"precision": "float16"}),
        ("adamax", "counted", {}),
        ("sgd", "whole", {"slices": 2}),
    ],
)
@pytest.mark.parametrize("triton", [True, False])
def test_no_step_reads_a_value_or_has_a_shape_that_depends_on_one(
    tmp_path, request, watched_steps, optimizer, loss, more, triton
):
    if not triton:
        request.getfixturevalue("without_triton")
    data, options = list(toys.rows(24)), {"optimizer": OPTIMIZERS[optimizer], "batch_size": 12, "clip": 0.3} | more
    options |= {"schedule": jl.Schedule("linear"), "device": "cpu"}
    jl.fit(Mixed(), LOSSES[loss], data, out=tmp_path / "device", **options)
    assert watched_steps == [0, 1]
    request.getfixturevalue("monkeypatch").undo()
    fit_on_host(Mixed(), LOSSES[loss], data, out=tmp_path / "host", **options)
    toys.assert_close(tmp_path / "device", tmp_path / "host", 1e-2 if "precision" in more else 2e-5)


@pytest.mark.parametrize(
    "loss",
    [
        lambda output, batch: output[output > 0],
        lambda output, batch: output * output[0].item(),
        lambda output, batch: output * output.tolist()[0],
    ],
)
def test_the_watch_notices_a_wait(tmp_path, watched_steps, without_triton, loss):
    with pytest.raises(Waited):
        jl.fit(Mixed(), loss, list(toys.rows(8)), out=tmp_path, optimizer=toys.sgd, batch_size=8, device="cpu")


def test_ctr_trains_on_real_rows_through_the_compiled_step(tmp_path, real_data, monkeypatch, each_backend):
    job = ["train", "ctr", "--train", real_data / "criteo" / "train.tsv.gz", "--steps", 3, "--batch-size", 16]
    job += ["--device", "cpu", "--hidden", 8, "--dim", 4, "--eps", 1e-3]
    job += ["--dropout", 0]  # a compiled model draws other masks
    assert main([*map(str, job), "--compile", "--out", str(tmp_path / "device")]) == 0
    monkeypatch.delenv("TRITON_INTERPRET")
    assert main([*map(str, job), "--out", str(tmp_path / "host")]) == 0
    toys.assert_close(tmp_path / "device", tmp_path / "host", 1e-5)
