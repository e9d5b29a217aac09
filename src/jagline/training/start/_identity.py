"""What identifies a job: its settings, code, data and vocabularies, as JSON that a resume compares."""

import enum
import json
import math
import os
import re
import sys
import time
from collections.abc import Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack, suppress
from dataclasses import asdict
from functools import cache, partial
from itertools import count, islice
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from torch.utils.data import Dataset, Subset, TensorDataset

from jagline.loading._dataset import DatasetSource
from jagline.loading._memory_store import MemoryStore
from jagline.loading._plan import Plan
from jagline.runs._checkpoints import plain_settings
from jagline.runs._run import Run
from jagline.runs._storage import is_run
from jagline.runs._weights import model_tensors, saved_name
from jagline.store._columns import Column
from jagline.store._store import Store
from jagline.training._callbacks import Unfreeze, WeightAverage
from jagline.training._feed import digest_of, fetch_seeded
from jagline.training._job import Job
from jagline.training._losses import WholeBatch
from jagline.training._optimizer import parameter_order
from jagline.training._options import Attachments, Schedule, Scheduler
from jagline.training._rates import rates_for
from jagline.training.objects._reach import (
    MOST_ITEMS,
    Holder,
    Reach,
    codes_in,
    is_atom,
    is_jagline_code,
    is_user_code,
    items_of,
    reach_of_data,
)
from jagline.training.objects._saved import restore
from jagline.training.objects._watch import (
    CONTAINERS,
    GENERATORS,
    UserGenerators,
    digest_of_array,
    dry_run,
    generator_state,
    undoing_changes,
)
from jagline.training.start._files import describe_data_files, describe_files, have_data_files_changed, is_path
from jagline.util._errors import JaglineError
from jagline.util._files import PathLike
from jagline.util._optimizers import kind_of

# --- Describing the user's objects as text, so that a rerun can name what changed. Code is identified by its bytecode,
# since a notebook has no source files; comments and docstrings therefore do not count.

_LONGEST = 60  # characters; a longer text is given as its digest
_SAMPLED = 1 << 16  # of a larger tensor's numbers, or of a longer column's rows
_SAMPLED_OBJECTS = 2048  # of a longer container's items, unless they are all numbers or text
_ATOMS = {int, float, str, bytes, bool, type(None)}
_DEVICE = re.compile(r"(cpu|cuda|mps|xpu)(:[0-9]+)?")
_YEAR = 3.2e7  # seconds
# Any other string may be a secret, and is given as its digest.
_SHOWN_STRINGS = re.compile(
    "'(|none|mean|batchmean|sum|avg|max|min|first|last|cls|concat|dot|cosine|linear|l1|l2|relu|gelu|silu|tanh|sigmoid"
    "|softmax|same|valid|zeros|reflect|nearest|bilinear|left|right|train|test)'"
)


def describe_objects(reach: Reach) -> dict[str, Any]:
    """The values and code of all the user's objects except the data sets, which are identified by their rows."""
    values = {path: _kind_of(module) for path, module in reach.modules.items()}
    for path, module in reach.modules.items():
        if isinstance(module, (nn.Sequential, nn.ModuleList, nn.ModuleDict)):
            values[f"the number of parts of {path}"] = str(len(module))
    for holder in reach.with_role("step", "between"):
        values |= _settings_in(holder, reach)
    values = {stored_name(name): text for name, text in values.items()}
    code = {path: _code_of(function) for path, function in reach.functions.items()}
    files = {stored_name(name): found for name, found in describe_files(reach).items()}
    return {"values": values, "python": sys.implementation.cache_tag, "code": code, "files": files}


def describe_metrics(job: Job) -> dict[str, str]:
    """A digest of each metric's code and plain settings. Scores of another formula cannot be compared with the best."""
    found = {}
    for number, metric in enumerate(job.metrics):
        methods = [getattr(type(metric.given), name, None) for name in ("update", "compute")]
        reach = Reach(("metric", "between", each) for each in (methods if all(methods) else [metric.given]))
        values = ((holder, *item) for holder in reach.holders for item in holder.items().items())
        settings = [text_of(value) for holder, key, value in values if is_atom(value) and not reach.is_log(holder, key)]
        code = list(map(_code_of, reach.functions.values()))
        found[f"the metric {metric.name}" if number else "the metric that comes first"] = _digest(f"{code}{settings}")
    return found


def _settings_in(holder: Holder, reach: Reach) -> Iterator[tuple[str, str]]:
    owner, items = holder.owner, {key: value for key, value in holder.items().items() if holder.is_read(key)}
    if holder.is_dict:
        is_itemised = len(holder.values) <= MOST_ITEMS and all(map(is_atom, items))
        yield f"{holder.path}[...]", stored_text(set(items) if is_itemised else holder.values, depth=1)
        if not is_itemised:
            return
    has_attributes = isinstance(getattr(owner, "__dict__", None), dict) and not holder.names
    is_library = has_attributes and not is_user_code(type(owner))
    for key, value in items.items():
        is_flag = key == "training" or reach.is_installation_flag(holder, key, value is False or value)
        if is_flag or reach.is_log(holder, key):
            continue
        if not (is_library and re.search("^_|version", key)) and (text := stored_text(value)):
            yield holder.name_of(key), text


def stored_text(value: Any, depth: int = 0) -> str:
    """`text_of` as a run keeps it and a message shows it: with no string that may be a secret."""
    text = text_of(value, depth)
    has_strings = re.search("['\"]", _SHOWN_STRINGS.sub("", text))
    return f"a {type(value).__name__} with the digest {_digest(text)}" if has_strings else text


def stored_name(name: str) -> str:
    """A value's name, with a digest in place of each dict key that is no plain word."""
    return re.sub(r"\[(?!'[A-Za-z_.]*[0-9]{0,2}'])(b?['\"].*?['\"])]", lambda key: f"[{_digest(key[1])}]", name)


def is_same_text(was: str, now: str) -> bool:
    return now == was or now.endswith(_digest(was))  # a run may have kept the string itself


def text_of(value: Any, depth: int = 0) -> str:
    """A short text that identifies a value. Empty for devices and the clock, and for paths: see `describe_files`."""
    is_device = isinstance(value, torch.device) or (isinstance(value, str) and _DEVICE.fullmatch(value))
    if is_device or is_path(value) or _is_from_the_clock(value):
        return ""
    if isinstance(value, (Tensor, np.ndarray)):
        text = _numbers(value)
    elif is_atom(value) or isinstance(value, (enum.Enum, torch.dtype, range, slice, count)):
        text = repr(value.item() if isinstance(value, np.generic) else value)
    elif isinstance(value, GENERATORS):
        state = generator_state(value)
        text = f"a generator at {_digest(repr(state.tolist() if isinstance(state, Tensor) else state))}"
    elif isinstance(value, Mapping) and not depth:
        text = "a dict"  # a dict is a holder, whose items are described one by one
    elif isinstance(value, CONTAINERS) and depth < 5:
        text = _items(value, depth)
    elif isinstance(value, FunctionType) and (is_user_code(value) or is_jagline_code(value)):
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


def _is_from_the_clock(value: Any) -> bool:
    """Whether this process may have made it of `time.time()`, as a start or a deadline. A chosen time is whole."""
    return isinstance(value, float) and _process_start() - 60 < value < time.time() + _YEAR and value % 1 > 0


@cache
def _process_start() -> float:
    """In `time.time()`. Where the system does not say, a day ago."""
    with suppress(OSError, AttributeError):
        ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
        return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")
    return time.time() - 86400


def _kind_of(value: Any) -> str:
    return type(getattr(value, "_orig_mod", value) if isinstance(value, nn.Module) else value).__name__


def _numbers(values: Tensor | np.ndarray) -> str:
    """Text for an array, rounded, since another processor may compute a constant with other last bits."""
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
    """A digest of each tensor, array or list that a data set holds in memory and that has an item for each row."""
    values = {name: dataset} | Reach([(name, "data", dataset)]).named_values()
    inner = [each for each in values.values() if isinstance(each, Dataset) and isinstance(each, Sized)]
    sizes = set(map(len, [dataset, *inner]))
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
            _update_hash(hasher := xxhash.xxh3_64(), column)
            found[path] = hasher.hexdigest()[:12]
    return found


def _is_array(value: Any) -> bool:
    is_pandas = type(value).__module__.startswith("pandas") and type(value).__name__ in ("DataFrame", "Series")
    return is_pandas or isinstance(value, np.ndarray) or (isinstance(value, Tensor) and value.layout == torch.strided)


def _update_hash(hasher: Any, value: Any, depth: int = 0) -> None:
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
                _update_hash(hasher, item, depth + 1)
    elif is_atom(value):  # a folder of files may move
        hasher.update(repr(value.rpartition("/")[2] if is_path(value) else value).encode())


# --- Identifying a Dataset, which has no fingerprint, by its rows in memory and by a sample of its rows.

_GROUPS, _GROUP_ROWS = 8, 8
_SECONDS = 0.5  # the time after which no more rows are sampled
_LEAST_SECONDS, _SHARE_OF_TRAINING = 3.0, 0.1  # the time for reading all rows, at the run's end


def _datasets(job: Job) -> Iterator[tuple[str, Plan, DatasetSource]]:
    for name, plan in (("train", job.train), ("valid", job.valid)):
        if plan is not None and isinstance(plan.source, DatasetSource):
            yield name, plan, plan.source


def digests_in_memory(job: Job) -> dict[str, str]:
    digests = (data_digests(name, source.user_parts[0]) for name, _, source in _datasets(job))
    return {path: digest for found in digests for path, digest in found.items()}


def sample_datasets(job: Job, step: int, finished_after: float | None = None) -> dict[str, Any]:
    """Digests of some rows of each Dataset, for a checkpoint. Training rows come from the rest of the epoch.

    A rerun of a finished run trains nothing, so it must miss no change. `finished_after`, the seconds that training
    took, therefore adds a digest of all rows.
    """
    samples: dict[str, Any] = {}
    for name, plan, source in _datasets(job):
        groups, deadline, reach = [], time.monotonic() + _SECONDS, reach_of_data(source)
        is_under_way = name == "train" and step < job.length.after(step)
        epoch, first = plan.position(step if is_under_way else max(step - 1, 0) if name == "train" else 0)
        for rows in _sample_rows(plan, epoch, first if is_under_way else 0):
            digest = _rows_digest(source, reach, rows)
            groups.append({"rows": rows, "digest": digest if digest == _rows_digest(source, reach, rows) else None})
            if time.monotonic() > deadline:
                break
        samples[name] = {"columns": [asdict(column) for column in source.columns], **groups[0], "more": groups[1:]}
        if finished_after is not None and all(group["digest"] for group in groups) and _may_read_files(source, reach):
            seconds = max(_LEAST_SECONDS, _SHARE_OF_TRAINING * finished_after)
            samples[name]["all"] = _digest_of_all(source, reach, len(plan.rows(0, 0)), len(source), seconds)
            if samples[name]["all"]["rows"] < len(source):
                samples[name]["files"] = describe_data_files(reach)
    return samples


def _may_read_files(source: DatasetSource, reach: Reach) -> bool:
    rows = source.dataset
    while type(rows) is Subset:
        rows = rows.dataset
    return type(rows) not in (list, TensorDataset, MemoryStore) or bool(reach.functions)


def _digest_of_all(source: DatasetSource, reach: Reach, size: int, rows: int, seconds: float) -> dict[str, Any]:
    """The digest of the first `rows`, or of as many as can be read in time, in batches of `size`."""
    digests, deadline = [], time.monotonic() + seconds
    generators = UserGenerators(reach.holders, from_own_state=False)
    with undoing_changes(reach):
        for first in range(0, rows, size):
            digests.append(_batch_digest(source, generators, range(first, min(first + size, rows))))
            if time.monotonic() > deadline:
                break
    return {"size": size, "rows": min(len(digests) * size, rows), "digest": _digest(repr(digests))}


def _sample_rows(plan: Plan, epoch: int, first: int) -> list[list[int]]:
    """Groups of rows, each of which is spread over the epoch's batches from `first` on."""
    places = np.linspace(first, plan.steps_in(epoch), _GROUPS * _GROUP_ROWS, endpoint=False)
    batches = ((plan.rows(epoch, int(place)), place % 1) for place in places)
    rows = list(dict.fromkeys(int(batch[int(share * len(batch))]) for batch, share in batches))
    groups = -(-len(rows) // _GROUP_ROWS)
    return [rows[start::groups] for start in range(groups)]


def data_differences(job: Job, samples: dict[str, Any], state: dict[str, Any]) -> list[str]:
    """How the Datasets differ from a checkpoint's samples. Also restores their column types, to spare a scan."""
    found, datasets = [], {name: source for name, _, source in _datasets(job)}
    for name in datasets.keys() ^ samples.keys():
        found.append(f"{name}: was a {'Dataset' if name in samples else 'store'}, and now is not")
    with ExitStack() as undo:
        if state and datasets:  # give the data sets the state that training had given them
            undo.enter_context(dry_run(job.reach(with_weights=True), torch.device("cpu")))
            restore(job.reach(), state, torch.device("cpu"))
        for name in datasets.keys() & samples.keys():
            source, reach = datasets[name], reach_of_data(datasets[name])
            source.known_columns = tuple(map(Column.from_json, samples[name]["columns"]))
            found += (f"{name}: {change}" for change in islice(_changed_rows(source, reach, samples[name]), 1))
    return sorted(found)


def _changed_rows(source: DatasetSource, reach: Reach, sample: dict[str, Any]) -> Iterator[str]:
    for group in (sample, *sample.get("more", ())):
        if group["digest"] is not None and (now := _rows_digest(source, reach, group["rows"])) != group["digest"]:
            yield f"the data's rows {group['rows']} had the digest {group['digest']}, now {now}"
    if "files" in sample and have_data_files_changed(sample["files"], describe_data_files(reach)):
        yield "some of the data's files have changed since the run finished"
    if was := sample.get("all"):
        read = partial(_digest_of_all, source, reach, was["size"], was["rows"], math.inf)
        if (again := read()) != was and read() == again:  # otherwise some rows are random, and show nothing
            yield f"the data's {was['rows']} rows had the digest {was['digest']}, now {again['digest']}"


def _rows_digest(source: DatasetSource, reach: Reach, rows: list[int]) -> str | None:
    with undoing_changes(reach):
        return _batch_digest(source, UserGenerators(reach.holders, from_own_state=False), rows)


def _batch_digest(source: DatasetSource, generators: UserGenerators, rows: Sequence[int]) -> str | None:
    with suppress(Exception):  # the types have changed, or a row cannot be read, which training will report
        return digest_of(fetch_seeded(source, generators, (np.array(rows), 0, (0, 0, 1))))
    return None


# --- Refusing an earlier run's table when its rows now stand for other ids.
#
# `Features` marks its layout and its encoded rows with a lineage: a digest of each vocabulary that it grew from,
# oldest first, and last of its own. A run records the last ones, and a run that starts from it must have one in each
# lineage.

VOCABULARIES = "vocabularies"  # the key in `config.json`


def vocabularies_of(job: Job) -> list[str]:
    """The digest of each current vocabulary, which the run records."""
    return sorted({lineage[-1] for lineage in _lineages(job)})


def refuse_other_vocabulary(job: Job, earlier: PathLike) -> None:
    """Raise unless the job's vocabularies descend from those of `earlier`. Weight files and old runs record none."""
    lineages = _lineages(job)
    recorded = set(Run(earlier)._config.get(VOCABULARIES, ())) if lineages and is_run(earlier) else None
    if recorded and any(recorded.isdisjoint(lineage) for lineage in lineages):
        raise JaglineError(
            f"cannot start from {earlier}: these features are not the ones that it was trained with, nor grown from "
            "them, so its table's rows would stand for other ids. Keep that run's features with features.save(folder), "
            "and call Features.load(folder).grow(rows) in place of Features.fit(rows)"
        )


def _lineages(job: Job) -> list[Sequence[str]]:
    """The vocabulary lineages of the training rows, and of each `FieldVectors` in the model."""
    source = job.train.source
    rows: Any = source.dataset if isinstance(source, DatasetSource) else source.store
    while isinstance(rows, Subset):
        rows = rows.dataset
    found = [getattr(getattr(module, "layout", None), "_lineage", None) for module in job.model.modules()]
    if isinstance(rows, (Store, MemoryStore)):
        found.append(rows.metadata.get("vocabulary_lineage"))
    return [lineage for lineage in found if lineage]


# --- The settings in `config.json`.

# The values of these settings in a run from before they were recorded.
_LEGACY_DEFAULTS = {"weights": None, "drop_last": False, "hooks": list[str](), "whole_batch": False, "sampler": None}


def with_legacy_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    """A run's settings as this release would have recorded them."""
    found: dict[str, Any] = _LEGACY_DEFAULTS | settings
    found["parameters"] = {saved_name(name): kind for name, kind in found["parameters"].items()}
    if isinstance(schedule := found["schedule"], dict) and schedule.get("every", "") is None:
        found["schedule"] = schedule | {"every": "validation" if schedule["type"] == "ReduceLROnPlateau" else "step"}
    return found


def describe(job: Job, attachments: Attachments) -> dict[str, Any]:
    """The content of `config.json`."""
    names = {id(parameter): name for name, parameter in job.parameters().items()}
    trained = {
        names[id(parameter)]: f", in group {number}"
        for number, group in enumerate(job.optimizer.param_groups)
        for parameter in group["params"]
        if parameter.requires_grad
    }
    metrics = [each.given for each in job.metrics]
    settings = {
        "train": job.train.source.identity(),
        "valid": job.valid and job.valid.source.identity(),
        "parameters": {
            name: f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}{trained.get(name, '')}"
            for name, tensor in (model_tensors(job.model) | job.parameters()).items()
        },
        "optimizer": {"type": kind_of(job.optimizer)}
        | {f"group {number}": plain_settings(group) for number, group in enumerate(job.optimizer.param_groups)},
        "batch_size": job.train.batch_size,
        "token_budget": job.train.token_budget,
        "length_column": job.train.length_column,
        "group_by_length": job.batching.group_by_length,
        "shuffle_shards": job.batching.shuffle_shards,
        "shards": job.train.by_shards and job.train.by_shards.layout,
        "weights": job.train.by_weight and job.train.by_weight.identity,
        "drop_last": job.train.drop_last,
        "sampler": job.train.sampler_identity,
        "valid_sampler": job.valid and job.valid.sampler_identity,
        "schedule": _describe_schedule(job),
        "hooks": [_hook_name(hook) for hook in job.hooks],
        "whole_batch": isinstance(job.loss, WholeBatch),
        "first_metric": next((name if isinstance(name, str) else "a function" for name in metrics), None),
        "best": job.validation.best,
        "direction": job.validation.direction,
        "shuffle": job.train.shuffle,
    } | {name: getattr(job, name) for name in ("seed", "exact", "clip", "precision", "target")}
    config: dict[str, Any] = {
        "settings": settings,
        "attached": dict(attachments.settings),
        "files": list(attachments.files),
        "parameter_order": parameter_order(job.parameters(), job.optimizer),
        "patience": job.validation.patience,
        VOCABULARIES: vocabularies_of(job),
    }
    store = None if isinstance(job.train.source, DatasetSource) else job.train.source.store
    config["train_store"] = None if store is None else str(store.url or store.path)
    try:
        return json.loads(json.dumps(config, default=_plain_number))
    except (TypeError, ValueError) as error:
        raise JaglineError(f"attached settings must be JSON values: {error}") from error


def differences(saved: Any, given: Any, name: str = "") -> Iterator[str]:
    """A line for each setting that differs.

    A key that only one side has is no difference, so that later versions can add settings. But a parameter or an
    optimiser's group that only one side has is one.
    """
    if isinstance(saved, Mapping) and isinstance(given, Mapping):
        for key in dict.fromkeys([*saved, *given]):
            if (key in saved and key in given) or name in ("parameters.", "optimizer."):
                yield from differences(saved.get(key), given.get(key), f"{name}{key}.")
    elif saved != given:
        yield f"{name.removesuffix('.')}: was {json.dumps(saved)}, now {json.dumps(given)}"


def _describe_schedule(job: Job) -> Any:
    if not isinstance(job.schedule, Scheduler):
        return job.schedule and (asdict(job.schedule) if isinstance(job.schedule, Schedule) else "a function")
    with job.restoring_optimizer(), undoing_changes(job.reach()):
        return rates_for(job).describe()


def _hook_name(hook: Any) -> str:
    """A hook's name in the settings. Checkpoints store hook states by position, so the hooks must not change."""
    return repr(hook) if isinstance(hook, (Unfreeze, WeightAverage)) else getattr(hook, "__name__", type(hook).__name__)


def _plain_number(value: Any) -> Any:
    if isinstance(value, (np.generic, torch.Tensor)):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} is not")
