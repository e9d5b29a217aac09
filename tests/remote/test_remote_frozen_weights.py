"""A run in object storage sends its frozen weights once, and before any checkpoint that needs them."""

import pytest
import torch
import toys
from adapters import Adapted, fit, loaded, members
from launched import run_together

import jagline as jl

FROZEN = "model.frozen.safetensors"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return toys.store(tmp_path_factory.mktemp("data") / "store", 64)


@pytest.fixture(scope="module")
def unbroken(data, tmp_path_factory):
    return fit(Adapted(), data, tmp_path_factory.mktemp("unbroken"))


def test_an_unfinished_run_is_read_and_resumed_on_other_machines(tmp_path, bucket, data, unbroken, proxy, new_machine):
    out, sent = f"{bucket}/run", []
    proxy.fault = lambda method, path: sent.append(path.rpartition("/")[2]) if method == "PUT" else None
    with pytest.raises(toys.Crash):
        fit(Adapted(), data, out, callbacks=[toys.crash_after(5)])
    assert sent.index(FROZEN) < sent.index("state.json")
    new_machine()
    toys.assert_same_bits(loaded(out), loaded(unbroken.path, checkpoint=4))
    fit(model := Adapted(None), data, tmp_path / "new", init=f"{out}/checkpoints/step-000000002", steps=1)
    assert torch.equal(model.base[0].weight, Adapted().base[0].weight)
    new_machine()
    fit(Adapted(None), data, out)
    assert sent.count(FROZEN) == 1
    new_machine()
    proxy.reset()
    toys.assert_same_bits(jl.Run(out).path, loaded(out))
    toys.assert_same_bits(loaded(out), unbroken.path)
    assert not proxy.downloads(FROZEN)
    toys.assert_same_bits(loaded(out, checkpoint=4), loaded(unbroken.path, checkpoint=4))


def test_a_run_whose_whole_model_was_not_sent_is_read_finished_and_set_aside(
    bucket, data, unbroken, proxy, new_machine
):
    out = f"{bucket}/run"
    proxy.fault = lambda method, path: 403 if method == "PUT" and path.endswith("run/model.safetensors") else None
    with pytest.raises(jl.JaglineError, match="run/model.safetensors"):
        fit(Adapted(), data, out)
    proxy.reset()
    new_machine()
    assert not jl.Run(out).finished
    toys.assert_same_bits(loaded(out), unbroken.path)
    assert fit(Adapted(None), data, out, resume="must").finished
    fit(model := Adapted(1), data, out, resume="never", steps=1)
    new_machine()
    toys.assert_same_bits(loaded(out, checkpoint=1), model)
    toys.assert_same_bits(loaded(f"{out}/replaced-1", checkpoint=6), unbroken.path)


def test_launched_processes_fetch_the_frozen_weights(bucket, data, unbroken):
    with pytest.raises(toys.Crash):
        fit(Adapted(), data, f"{bucket}/run", callbacks=[toys.crash_after(3)])
    run_together(*members(data.path, f"{bucket}/run"))
    toys.assert_close(jl.Run(f"{bucket}/run").path, unbroken.path, 1e-5)
