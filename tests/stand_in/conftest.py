"""A new device changes torch for the whole process, so these tests have one of their own: see the Makefile."""

import gc
import os

import pytest

collect_ignore_glob = [] if os.environ.get("JAGLINE_TEST_STAND_IN") else ["test_*.py"]


@pytest.fixture(autouse=True)
def counts(monkeypatch):
    """What the stand-in device has seen in this test."""
    import stand_in_device
    import torch

    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)
    monkeypatch.setenv("USE_HUB_KERNELS", "NO")  # or transformers looks for kernels, and refuses a device it lacks
    stand_in_device.reset_counts()
    gc.freeze()  # each capture collects garbage, and need not go through what earlier tests imported
    # The backward pass stays on the test's thread, which may be capturing. torch.compile has no code for this device.
    with torch.autograd.set_multithreading_enabled(False), torch.compiler.set_stance("force_eager"):
        yield stand_in_device.counts


@pytest.fixture
def device():
    import stand_in_device

    return stand_in_device.NAME
