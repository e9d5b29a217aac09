"""`fit` in a real Jupyter kernel, with its interrupt button."""

import os
import re
import sys

import pytest
from jupyter_client import KernelManager


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernel")
    manager = KernelManager(transport="ipc", ip=str(folder / "socket"))
    # Under pytest, a kernel leaves the output of its child processes alone.
    environment = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
    paths = os.pathsep.join(sys.path)
    manager.start_kernel(cwd=folder, env=environment | {"PYTHONPATH": paths, "IPYTHONDIR": str(folder)})
    client = manager.client()
    client.start_channels()
    client.wait_for_ready(60)
    yield manager, client
    client.stop_channels()
    manager.shutdown_kernel(now=True)


@pytest.mark.parametrize("workers", [1, 2])
def test_there_is_a_bar_and_an_interrupt_leaves_the_saved_weights(kernel, workers):
    manager, client = kernel
    bars = []

    def watch(message):
        found = re.findall(r"\rstep [1-9]\d*/1000000 ░{30} loss", message["content"].get("text", ""))
        if found and not bars:
            manager.interrupt_kernel()
        bars.extend(found)

    cell = f"""
import toys, jagline as jl
model, rows = toys.Net(), list(toys.rows(99))
jl.fit(model, toys.BCE, rows, out="run{workers}", optimizer=toys.adam, batch_size=9, steps=10**6, workers={workers})
"""
    assert (
        client.execute_interactive(cell, output_hook=watch, timeout=120, stop_on_error=False)["content"]["ename"]
        == "KeyboardInterrupt"
    )
    check = f"toys.assert_same_bits(model, 'run{workers}'); assert jl.Run('run{workers}').step"
    assert client.execute_interactive(check, timeout=60)["content"]["status"] == "ok"
