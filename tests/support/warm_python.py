"""Real Python processes that skip the imports and the loading of kernels, which are most of a short job's time.

One server does that work once, and forks each process. Linux then makes the process the caller's own child, so that it
is waited for, signalled and killed as any other. Tests of what a fresh process imports use `ColdPopen`.
"""

import ctypes
import fcntl
import gc
import importlib
import os
import pickle
import runpy
import socket
import subprocess
import sys
import tempfile
import threading
import time
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

LIBRARIES = ("torch", "torch._dynamo", "numba", "pyarrow.compute", "cyclopts", "psutil", "pytest", "pandas")
ColdPopen = subprocess.Popen

_PR_SET_CHILD_SUBREAPER = 36
_FIRST_SPARE_DESCRIPTOR = 900
_one_at_a_time = threading.Lock()


class _Request(NamedTuple):
    arguments: list  # of the interpreter
    descriptors: list  # the number that each one sent must have
    folder: str
    environment: dict
    new_session: bool
    parent: int


class Popen(ColdPopen):
    """Forks `python -c CODE` and `python -m jagline` from the server, and starts anything else as usual."""

    def is_warm(self, words):
        return words[1:2] == ["-c"] or words[1:3] in (["-P", "-c"], ["-m", "jagline"])

    def _execute_child(self, args, executable, preexec_fn, close_fds, pass_fds, cwd, env, *rest):
        words = list(map(str, args)) if isinstance(args, (list, tuple)) else []
        is_possible = sys.platform == "linux" and not os.environ.get("JAGLINE_TEST_GPU") and preexec_fn is None
        if not (is_possible and words[:1] == [sys.executable] and self.is_warm(words)):
            return super()._execute_child(args, executable, preexec_fn, close_fds, pass_fds, cwd, env, *rest)
        pipes, new_session = rest[3:9], rest[14]
        standard = {0: pipes[0], 1: pipes[3], 2: pipes[5]}  # -1 for one that is inherited
        descriptors = {number: number if given == -1 else given for number, given in standard.items()}
        descriptors |= {number: number for number in pass_fds}
        folder, environment = os.path.realpath(cwd or "."), dict(os.environ if env is None else env)
        request = _Request(words[1:], list(descriptors), folder, environment, new_session, os.getpid())
        self.pid, self._child_created = _fork_from_server(request, list(descriptors.values())), True
        return self._close_pipe_fds(*pipes)


class WorkersPopen(Popen):
    """Stands for `subprocess.Popen`, and is warm only for the workers that jagline starts."""

    def is_warm(self, words):
        return words[1:3] == ["-P", "-c"] and "jagline.cluster._spawning" in words[3]


def run(arguments, **options):
    """As `subprocess.run` with the output captured as text."""
    with Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options) as process:
        out, errors = process.communicate()
    return subprocess.CompletedProcess(arguments, process.returncode, out, errors)


@cache
def _server():
    """It ends when this process does, since its socket then closes."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with theirs:
        process = ColdPopen([sys.executable, "-P", __file__, str(theirs.fileno())], pass_fds=[theirs.fileno()], **pipes)
    return ours, process


def _fork_from_server(request, descriptors):
    with _one_at_a_time:
        (connection, server), prctl = _server(), ctypes.CDLL(None).prctl
        prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # adopt the new process when the one that forked it exits
        try:
            socket.send_fds(connection, [pickle.dumps(request)], descriptors)
            pid, is_adopted = connection.recv(32), connection.recv(32)
        finally:
            prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
    assert is_adopted, server.communicate()[1].decode()
    return int(pid)


def _load_usual_kernels():
    """Train the toy model for a few steps. Each worker would otherwise take half a second to load the same kernels."""
    os.environ["JAGLINE_WORKER"] = "1"  # the test that started this server may be imitating a launcher
    os.environ.pop("TRITON_INTERPRET", None)
    sys.path.insert(0, str(Path(__file__).parent))
    toys, jl = importlib.import_module("toys"), importlib.import_module("jagline")
    del sys.path[0]
    with tempfile.TemporaryDirectory() as folder:
        train, quiet = toys.store(f"{folder}/train", 16), jl.Logging(progress=False)
        for name, optimizer, exact in (("adam", toys.adam, True), ("sgd", toys.sgd, False)):
            how = {"optimizer": optimizer, "batch_size": 8, "exact": exact, "device": "cpu", "logging": quiet}
            jl.fit(toys.Net(), toys.BCE, train, out=f"{folder}/{name}", **how)
    del sys.modules["toys"]  # each process imports it afresh, if its own path has it


def _serve(connection):
    """Returns only in a new process, with what that is to do."""
    gc.disable()
    for name in LIBRARIES:
        importlib.import_module(name)
    _load_usual_kernels()
    gc.freeze()
    gc.enable()
    while True:
        message, received, _, _ = socket.recv_fds(connection, 1 << 20, 64)
        if not message:
            os._exit(0)
        if not (middle := os.fork()):
            if not (pid := os.fork()):
                connection.close()
                return pickle.loads(message), received
            connection.send(b"%d" % pid)
            os._exit(0)
        for descriptor in received:
            os.close(descriptor)
        os.waitpid(middle, 0)
        connection.send(b"adopted")


def _take_over(request, received):
    """Become the process that `exec` would have made."""
    if request.new_session:
        os.setsid()
    spares = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, _FIRST_SPARE_DESCRIPTOR) for descriptor in received]
    for descriptor in received:
        os.close(descriptor)
    for number, spare in zip(request.descriptors, spares, strict=True):
        os.dup2(spare, number)
        os.close(spare)
    os.chdir(request.folder)
    os.environ.clear()
    os.environ.update(request.environment)
    tempfile.tempdir = None
    sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    importlib.import_module("torch").seed()  # or every process would draw the same numbers
    importlib.import_module("numpy").random.seed()
    while os.getppid() != request.parent:
        time.sleep(0.001)


def _run(arguments):
    if arguments[0] == "-P":
        arguments = arguments[1:]
    else:
        sys.path.insert(0, "")
    flag, program, *rest = arguments
    sys.argv[:] = [flag, *rest]
    if flag == "-m":
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        sys.modules["__main__"] = main = ModuleType("__main__")
        exec(compile(program, "<string>", "exec"), vars(main))


if __name__ == "__main__":
    sys.modules["warm_python"] = sys.modules["__main__"]  # where a pickled request has its class
    wanted, sent = _serve(socket.socket(fileno=int(sys.argv[1])))
    _take_over(wanted, sent)
    _run(wanted.arguments)
