"""The user's objects in words, so that a rerun can name what has changed. A notebook has no source files, so code is
known by its bytecode, in which comments and docstrings do not count.
"""

import enum
import os
import re
import sys
import time
from collections.abc import Iterator, Mapping, Sized
from itertools import count, islice
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from torch.utils.data import Dataset

from jagline.training.objects._reach import MOST_ITEMS, Holder, Reach, is_atom, is_jaglines, is_users, items_of
from jagline.training.objects._usage import codes_in
from jagline.training.objects._watch import CONTAINERS, GENERATORS, digest_of_array, generator_state

_LONGEST = 60  # characters; a longer text is given as its digest
_SAMPLED = 1 << 16  # of a larger tensor's numbers, or of a longer column's rows
_SAMPLED_OBJECTS = 2048  # of a longer container's items, unless they are all numbers or text
_ATOMS = {int, float, str, bytes, bool, type(None)}
_DEVICE = re.compile(r"(cpu|cuda|mps|xpu)(:[0-9]+)?")
_NOT_SHOWN = re.compile("token$|secret|password|credential|api_?key", re.IGNORECASE)
_YEAR = 3.2e7  # seconds


def describe_objects(reach: Reach) -> dict[str, Any]:
    """The settings and the code of all but the data sets, which are known by their rows."""
    values = {path: _kind_of(module) for path, module in reach.modules.items()}
    for path, module in reach.modules.items():
        if isinstance(module, (nn.Sequential, nn.ModuleList, nn.ModuleDict)):
            values[f"the number of parts of {path}"] = str(len(module))
    for holder in reach.with_role("step", "between"):
        values |= _settings_in(holder, reach)
    code = {path: _code_of(function) for path, function in reach.functions.items()}
    return {"values": values, "python": sys.implementation.cache_tag, "code": code}


def _settings_in(holder: Holder, reach: Reach) -> Iterator[tuple[str, str]]:
    owner, items = holder.owner, {key: value for key, value in holder.items().items() if holder.is_read(key)}
    if holder.is_dict:
        is_itemised = len(holder.values) <= MOST_ITEMS and all(map(is_atom, items))
        yield f"{holder.path}[...]", text_of(set(items) if is_itemised else holder.values, depth=1)
        if not is_itemised:
            return
    is_library = isinstance(getattr(owner, "__dict__", None), dict) and not holder.names and not is_users(type(owner))
    for key, value in items.items():
        if (
            key == "training"
            or reach.is_log(holder, key)
            or reach.is_installation_flag(holder, key, value is False or value)
        ):
            continue
        if not (is_library and re.search("^_|version", key)) and (text := text_of(value)):
            yield holder.name_of(key), _digest(text) if _NOT_SHOWN.search(str(key)) and isinstance(value, str) else text


def text_of(value: Any, depth: int = 0) -> str:
    """Empty for what says where or when a job runs, and not what it computes: paths, devices and the time."""
    if isinstance(value, float) and abs(value - time.time()) < _YEAR:
        return ""
    if isinstance(value, (os.PathLike, torch.device)) or (isinstance(value, str) and _is_a_place(value)):
        return ""
    if isinstance(value, (Tensor, np.ndarray)):
        text = _numbers(value)
    elif is_atom(value) or isinstance(value, (enum.Enum, torch.dtype, range, slice, count)):
        text = repr(value.item() if isinstance(value, np.generic) else value)
    elif isinstance(value, GENERATORS):
        state = generator_state(value)
        text = f"a generator at {_digest(repr(state.tolist() if isinstance(state, Tensor) else state))}"
    elif isinstance(value, Mapping) and not depth:
        text = "a dict"  # it is a holder, whose items are described one by one
    elif isinstance(value, CONTAINERS) and depth < 5:
        text = _items(value, depth)
    elif isinstance(value, FunctionType) and (is_users(value) or is_jaglines(value)):
        text = "a function"
    else:
        text = getattr(value, "__name__", "") if callable(value) and not isinstance(value, nn.Module) else ""
        text = text if isinstance(text, str) and text else _kind_of(value)
    return text if len(text) <= _LONGEST else f"a {type(value).__name__} with the digest {_digest(text)}"


def _items(container: Any, depth: int) -> str:
    is_set, is_dict = isinstance(container, (set, frozenset)), isinstance(container, dict)
    if len(container) > MOST_ITEMS and not is_set:
        flat = [*container, *container.values()] if is_dict else items_of(container)
        if _ATOMS.issuperset(map(type, flat)):  # such as a vocabulary
            return repr(flat)
    stride = 1 if is_set else len(container) // _SAMPLED_OBJECTS + 1
    texts = [text_of(item, depth + 1) for item in islice(container.items() if is_dict else container, 0, None, stride)]
    return f"[{', '.join(sorted(texts) if is_set else texts)}]"


def _is_a_place(text: str) -> bool:
    return bool(_DEVICE.fullmatch(text)) or text.startswith(("/", "./", "../", "~/")) or "://" in text


def _kind_of(value: Any) -> str:
    return type(getattr(value, "_orig_mod", value) if isinstance(value, nn.Module) else value).__name__


def _numbers(values: Tensor | np.ndarray) -> str:
    """Rounded, since another processor may compute a constant with other last bits."""
    if isinstance(values, np.ndarray):
        if values.dtype.kind != "f" or values.size > _SAMPLED:
            return f"{list(values.shape)} with the digest {digest_of_array(values)}"
        values = torch.from_numpy(values.astype(np.float64))
    if values.layout != torch.strided or values.is_meta or values.is_quantized:
        return f"a tensor of {list(values.shape)}"
    if values.numel() <= 4 and not values.is_complex():
        return f"[{', '.join(f'{number:.6g}' for number in values.flatten().tolist())}]"
    return f"{list(values.shape)} with the checksum {checksum_of(values):.5g}"


def checksum_of(tensor: Tensor) -> float:
    """A weighted sum of evenly spaced elements, which rounding moves only a little."""
    flat = tensor.detach().reshape(-1)
    flat = flat[:: len(flat) // _SAMPLED | 1].cpu()
    flat = (torch.view_as_real(flat.resolve_conj()).flatten() if flat.is_complex() else flat).double()
    flat = flat.nan_to_num(0.5, 2, -3)
    return float((flat.abs() + flat / 2) @ (torch.arange(len(flat), dtype=torch.float64, device="cpu").sin() + 1.5))


def _code_of(function: FunctionType) -> str:
    parts: list[Any] = []
    for code in codes_in(function.__code__):
        constants = [each for each in code.co_consts if not isinstance(each, CodeType) and each is not function.__doc__]
        parts += [code.co_code, code.co_names]
        parts += [sorted(map(repr, each)) if isinstance(each, frozenset) else each for each in constants]
    numbers = [f"{part:g}" for part in parts if isinstance(part, float)]
    return _digest(repr(parts)) + (f" (with {', '.join(numbers[:6])})" if numbers else "")


def _digest(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode(errors="replace"))[:12]


def data_digests(name: str, dataset: Any) -> dict[str, str]:
    """Of the rows that a data set holds in memory: its tensors, arrays and lists that have an item for each row."""
    values = {name: dataset}
    for holder in Reach([(name, "data", dataset)]).holders:
        values |= {holder.name_of(key): value for key, value in holder.items().items()}
    sizes = {
        len(dataset),
        *(len(each) for each in values.values() if isinstance(each, Dataset) and isinstance(each, Sized)),
    }
    for path, value in list(values.items()):
        if type(value) in (tuple, list) and len(value) not in sizes and len(value) <= MOST_ITEMS:
            values |= {f"{path}[{number}]": each for number, each in enumerate(value)}  # a TensorDataset's, say
    found = {}
    for path, column in values.items():
        if isinstance(column, (list, tuple)) and len(column) in sizes:
            column = items_of(column)
            is_column = any(item is not None for item in column[:MOST_ITEMS])  # and not an empty cache
        else:
            is_column = _is_array(column) and column.ndim > 0 and len(column) in sizes
        if is_column:
            _feed(hasher := xxhash.xxh3_64(), column)
            found[path] = hasher.hexdigest()[:12]
    return found


def _is_array(value: Any) -> bool:
    is_pandas = type(value).__module__.startswith("pandas") and type(value).__name__ in ("DataFrame", "Series")
    return is_pandas or isinstance(value, np.ndarray) or (isinstance(value, Tensor) and value.layout == torch.strided)


def _feed(hasher: Any, value: Any, depth: int = 0) -> None:
    if isinstance(value, Tensor) and _is_array(value):
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    if _is_array(value):
        hasher.update(digest_of_array(np.atleast_1d(np.asarray(value))).encode())
    elif isinstance(value, (list, tuple, dict)) and depth < 4:
        items = list(value.values()) if isinstance(value, dict) else items_of(value)
        if items and isinstance(items[0], (int, float)) and depth:
            hasher.update(repr([item for item in items if is_atom(item)]).encode())
        else:
            for item in items[:: len(items) // _SAMPLED + 1]:
                _feed(hasher, item, depth + 1)
    elif is_atom(value):  # a folder of files may move
        hasher.update(
            repr(value.rpartition("/")[2] if isinstance(value, str) and _is_a_place(value) else value).encode()
        )
