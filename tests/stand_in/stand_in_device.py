"""A device for torch, named "standin", that computes on the CPU and keeps to the rules of a GPU.

Its tensors are plain ones. Each kernel runs the CPU's own on the same memory, below autograd, where a GPU's would be
launched. So a graph can be imitated by keeping a list of those launches. Importing this changes torch for good.
"""

import sys
import threading
import warnings
import weakref
from collections import Counter
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from jagline.training._loop import Loop

NAME = "standin"
aten = torch.ops.aten

_COPIES = {aten.copy_.default, aten._to_copy.default}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_NOT_THE_CALLER = (__file__, str(Path(torch.__file__).parent))


class _State(threading.local):
    """A loader's thread is no part of the step's capture."""

    capturing = None
    debug_mode = 0


_state = _State()
_generator = torch.Generator()
counts = SimpleNamespace(waits=Counter(), launches=0, replays=0, events=0)


def reset_counts():
    """`counts.waits` has the host's waits within training steps, by "file:line"."""
    counts.waits, counts.launches, counts.replays = Counter(), 0, 0


def _wait():
    if _state.capturing is not None:
        raise RuntimeError("operation not permitted when stream is capturing")
    frame = sys._getframe()
    while frame.f_code.co_filename.startswith(_NOT_THE_CALLER):
        frame = frame.f_back
    file, line = frame.f_code.co_filename, frame.f_lineno
    if _state.debug_mode:
        warnings.warn_explicit("called a synchronizing CUDA operation", UserWarning, file, line)
    while frame is not None and frame.f_code is not Loop._run_step.__code__:
        frame = frame.f_back
    if frame is not None:
        counts.waits[f"{Path(file).name}:{line}"] += 1


class _Memory:
    """Lives as long as the device's storage. A graph holds only `host`, and so can tell that it was freed."""

    def __init__(self, host):
        self.host = host
        self.pool = None if _state.capturing is None else _state.capturing.pool


def _point_at(tensor, host):
    """Give a tensor of the device the memory and the shape of one of the CPU."""
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), DEVICE, memory.nbytes())
    storage.memory = _Memory(memory)
    place = host.storage_offset(), host.shape, host.stride()
    return aten.set_.source_Storage_storage_offset._op_dk(DispatchKey.CPU, tensor, storage, *place)


def _on_device(host):
    return _point_at(torch._C._acc.create_empty_tensor((0,), host.dtype), host)


def _on_host(tensor):
    memory = tensor.untyped_storage().memory.host if tensor.numel() else torch.UntypedStorage()
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype, device="cpu").set_(memory, *place)


def _map(function, value):
    if isinstance(value, (list, tuple)):
        return type(value)([_map(function, item) for item in value])
    return function(value) if isinstance(value, Tensor) else value


def _tensors(value):
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []


def _refuse_mixing(operation, given, written):
    """A GPU takes a CPU tensor only as a single number or as an index."""
    if operation.overloadpacket in _INDEXING and not given["self"].is_cpu:
        given = given | {"indices": None}
    if any(each.is_cpu for each in written) or any(each.is_cpu and each.ndim for each in _tensors([*given.values()])):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operation} got {DEVICE} and cpu")


def _waits(operation, given):
    if operation in _COPIES:
        ends = (given["self"].device, given["src"].device if "src" in given else given.get("device") or DEVICE)
        return ends[0].type != ends[1].type and not given.get("non_blocking")
    if operation.overloadpacket in _INDEXING:
        indices = _tensors(given["indices"])
        return any(each.dtype == torch.bool or (each.is_cpu and each.ndim) for each in indices)
    has_size = given.get("output_size") is not None
    tags = _tags_of(operation)
    return "data_dependent_output" in tags or ("dynamic_output_shape" in tags and not has_size)


@cache
def _tags_of(operation):
    return {tag.name for tag in operation.tags}


def _compute(operation, arguments):
    """The device draws from a generator of its own."""
    if "nondeterministic_seeded" not in _tags_of(operation):
        return operation(**arguments)
    hosts = torch.get_rng_state()
    torch.set_rng_state(_generator.get_state())
    try:
        return operation(**arguments)
    finally:
        _generator.set_state(torch.get_rng_state())
        torch.set_rng_state(hosts)


@cache
def _arguments_of(operation):
    """The names of all, of those that it writes to, and of those that may arrive as numbers but must be tensors."""
    schema = operation._schema.arguments
    changed = [each.name for each in schema if each.is_write or "running_" in each.name]  # BatchNorm hides its writes
    takes_numbers = torch._C._should_allow_numbers_as_tensors(operation.overloadpacket.__name__)
    only_tensors = [each.name for each in schema if str(each.type) == "Tensor" and not takes_numbers]
    return [each.name for each in schema], changed, only_tensors


def _launch(operation, *arguments, **options):
    names, changed, only_tensors = _arguments_of(operation)
    given = dict(zip(names, arguments, strict=False)) | options
    for name in only_tensors:
        if isinstance(number := given[name], (int, float)):
            given[name] = torch.tensor(number, dtype=torch.result_type(_tensors(arguments)[0], number), device="cpu")
    written = _tensors([given.get(name) for name in changed])
    if operation not in _COPIES:
        _refuse_mixing(operation, given, written)
    if _waits(operation, given):
        _wait()
    counts.launches += 1

    is_frozen = _state.capturing is not None and operation not in _COPIES  # a CPU number goes into the launch itself
    on_host = {
        name: _map(lambda each: _on_host(each) if not each.is_cpu else each.clone() if is_frozen else each, value)
        for name, value in given.items()
    }
    leaves_device = given.get("device") is not None and given["device"].type == "cpu"
    if "device" in given:
        on_host |= {"device": torch.device("cpu"), "pin_memory": False}
    targets = _tensors([on_host.get(name) for name in changed])
    if _state.capturing is not None:
        _state.capturing.before_launch(_tensors([*given.values()]), written)
    result = _compute(operation, on_host)
    if _state.capturing is not None:
        _state.capturing.launches.append((operation, on_host, _tensors(result)))

    owners = {id(host): tensor for host, tensor in zip(targets, written, strict=True)}
    for host, tensor in zip(targets, written, strict=True):
        if (host.shape, host.stride()) != (tensor.shape, tensor.stride()):  # as an `out` argument is resized
            _point_at(tensor, host)
    return _map(
        lambda host: owners[id(host)] if id(host) in owners else host if leaves_device else _on_device(host), result
    )


def _resize(tensor, size, memory_format=None):
    resized = torch.empty(size, dtype=tensor.dtype, device="cpu", memory_format=memory_format)
    if resized.numel() > tensor.numel():
        return _point_at(tensor, resized)
    return tensor.as_strided_(size, resized.stride())


class Graph:
    """A capture keeps the launches and undoes their writes. A replay repeats them on the same memory."""

    def capture_begin(self, pool=None, capture_error_mode="global"):
        self.pool, self.launches = pool or object(), []
        self._used, self._overwritten = [], []
        _state.capturing = self

    def before_launch(self, tensors, written):
        self._used += [weakref.ref(each.untyped_storage().memory) for each in tensors if self._is_older(each)]
        self._overwritten += [(host, host.clone()) for host in map(_on_host, filter(self._is_older, written))]

    def capture_end(self):
        _state.capturing = None
        while self._overwritten:
            host, values = self._overwritten.pop()
            host.copy_(values)

    def replay(self):
        if any(memory() is None for memory in self._used):
            raise RuntimeError("the graph uses memory that was freed after its capture")
        counts.replays += 1
        for operation, arguments, results in self.launches:
            for kept, new in zip(results, _tensors(_compute(operation, arguments)), strict=True):
                if kept is not new:
                    kept.copy_(new)

    def _is_older(self, tensor):
        return not tensor.is_cpu and tensor.numel() > 0 and tensor.untyped_storage().memory.pool is not self.pool


class _Event:
    """The device is as slow as can be. To wait for the newest event is to wait until it has no work left."""

    def record(self):
        self._number = counts.events = counts.events + 1

    def query(self):
        return False

    def synchronize(self):
        if self._number == counts.events:
            _wait()


def _stream(device=None):
    """Kernels run in the order of their launches, so streams have nothing to keep in order."""
    return SimpleNamespace(wait_stream=lambda other: None, synchronize=lambda: None)


_setup_privateuseone_for_python_backend(
    NAME,
    backend_module=SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 1,
        current_device=lambda: 0,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        manual_seed_all=_generator.manual_seed,
        default_generators=[_generator],
        get_rng_state=lambda device=None: _generator.get_state(),
        set_rng_state=lambda state, device=None: _generator.set_state(state),
        CUDAGraph=Graph,
        graph_pool_handle=object,
        Event=_Event,
        Stream=_stream,
        current_stream=_stream,
        stream=nullcontext,
        synchronize=lambda device=None: None,
        empty_cache=lambda: None,
        get_sync_debug_mode=lambda: _state.debug_mode,
        set_sync_debug_mode=partial(setattr, _state, "debug_mode"),
    ),
)
DEVICE = torch.device(NAME, 0)


def _lstm_cell(from_input, from_state, cell, input_bias=None, state_bias=None):
    """torch asks any device but the CPU for this fused kernel."""
    gates = from_input + from_state if input_bias is None else (from_state + state_bias) + (from_input + input_bias)
    entering, staying, candidate, leaving = gates.chunk(4, 1)
    cell = staying.sigmoid() * cell + entering.sigmoid() * candidate.tanh()
    return leaving.sigmoid() * cell.tanh(), cell, gates


def _refuse_autocast(*arguments):
    raise RuntimeError("binary_cross_entropy and BCELoss are unsafe to autocast")


def _register():
    kernels, others = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    names = [name for name in torch._C._dispatch_get_registrations_for_dispatch_key("CPU") if name.startswith("aten::")]
    for name in {*names, "aten::copy_", "aten::_to_copy", "aten::convolution", "aten::convolution_backward"}:
        packet, _, overload = name.removeprefix("aten::").partition(".")
        operation = getattr(getattr(aten, packet), overload or "default")
        if packet == "resize_":
            kernels.impl(operation, _resize, "PrivateUse1")
        elif operation.is_view or packet in ("set_", "is_set_to"):  # their CPU kernels touch no values
            kernels.impl(operation, partial(operation._op_dk, DispatchKey.CPU), "PrivateUse1")
        elif not torch._C._dispatch_has_kernel_for_dispatch_key(name, "CompositeImplicitAutograd"):
            kernels.impl(operation, partial(_launch, operation), "PrivateUse1")
    # So that `module.to` keeps each parameter's object, as it does for CUDA.
    kernels.impl("_has_compatible_shallow_copy_type", lambda first, second: True, "PrivateUse1")
    kernels.impl("_has_compatible_shallow_copy_type", torch.library.fallthrough_kernel, "AutogradPrivateUse1")
    kernels.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")
    kernels.impl("binary_cross_entropy", _refuse_autocast, "AutocastPrivateUse1")  # as on CUDA
    others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")  # so all else stays float32
    return kernels, others


_LIBRARIES = _register()  # torch drops a library's kernels when the library is freed
