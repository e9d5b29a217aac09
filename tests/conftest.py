import gc
import json
import os
import shutil
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest
import warm_python

from jagline.util._machine import available_memory

# Tests run side by side, and OpenMP's threads spin while they wait for a busy core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
if not os.environ.get("JAGLINE_TEST_GPU"):  # all but `make test-gpu` name the CPU, for their child processes too
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

gc.set_threshold(50_000)  # importing and tracing make millions of objects that are no garbage

pytest.register_assert_rewrite("device_job_checks", "own_model_checks", "padding_checks", "row_kernel_checks")


SHARED_MEMORY, ROOM_FOR_ALL_FILES = Path("/dev/shm"), 10 << 30


def pytest_configure(config):
    """Keep the tests' files in memory if there is room, since a short job mostly waits for the disk's flushes."""
    if sys.platform == "linux" and config.option.markexpr == "not long" and os.access(SHARED_MEMORY, os.W_OK):
        status = os.statvfs(SHARED_MEMORY)
        room = min(status.f_bavail * status.f_frsize, available_memory())
        if room > ROOM_FOR_ALL_FILES and not status.f_flag & os.ST_NOEXEC:
            os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", str(SHARED_MEMORY))


@pytest.hookimpl(trylast=True)
def pytest_sessionfinish(session, exitstatus):
    """Give that memory back, unless a test has failed."""
    folder = session.config._tmp_path_factory.getbasetemp()
    if not exitstatus and folder.is_relative_to(SHARED_MEMORY) and not session.config.option.basetemp:
        shutil.rmtree(folder, ignore_errors=True)


def pytest_collection_finish():
    """`train` collects garbage before it tests, which would walk all that has been imported each time."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAGLINE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module", autouse=True)
def warm_workers():
    """Workers are forked from a process that has already imported torch and jagline."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("subprocess.Popen", warm_python.WorkersPopen)
        yield


@pytest.fixture(scope="session", autouse=True)
def onnx_operators_listed_once():
    """torch's exporter builds the same list for every export, which takes as long as a small export does."""
    with suppress(ImportError, AttributeError):
        from torch.onnx._internal.exporter._registration import _schemas, onnxscript_apis

        onnxscript_apis.get_torchlib_ops = cache(onnxscript_apis.get_torchlib_ops)
        _schemas.op_signature_from_function = cache(_schemas.op_signature_from_function)


@pytest.fixture(scope="module")
def without_rank_graphs():
    """For a module that exports and never calls `rank`, whose second graph doubles the time that an export takes."""
    with pytest.MonkeyPatch.context() as patch:
        for form in ("jagline.exporting._form.OnnxForm", "jagline.recipes.ctr._task.ClickForm"):
            patch.setattr(f"{form}._is_worth_ranking", lambda form: False)
        yield


@pytest.fixture(params=["aot_eager", pytest.param("inductor", marks=pytest.mark.long)])
def each_backend(request):
    """`torch.compile` traces alike for both. Inductor then spends most of a minute in the C++ compiler."""
    import torch

    with torch.compiler.set_stance(force_backend=request.param):
        yield


@pytest.fixture(scope="session", autouse=True)
def compiling_announced():
    """It is said once in a process, and would otherwise turn up in the output of whichever test compiles first."""
    from jagline.util._jit import announce_compiling

    announce_compiling()


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("JAGLINE_DATA")
    if not folder:
        pytest.skip("JAGLINE_DATA does not name a folder of real data samples")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def train(tmp_path_factory):
    import toys

    return toys.store(tmp_path_factory.mktemp("data") / "train", 103)


@pytest.fixture(scope="session")
def valid(tmp_path_factory):
    import toys

    return toys.store(tmp_path_factory.mktemp("data") / "valid", 61, seed=1)


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def command(capsys):
    """Runs the `jagline` command in this process, and checks its exit status."""
    from jagline.cli import main

    def run(*arguments, status=0):
        capsys.readouterr()
        result = Result(main([str(argument) for argument in arguments]), *capsys.readouterr())
        assert result.status == status, result.err
        return result

    return run
