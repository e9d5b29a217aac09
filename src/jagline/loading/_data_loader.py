"""What a torch DataLoader says about its batches. jagline plans the batches itself, and never iterates over it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch.utils import data

from jagline.loading._dataset import DatasetSource
from jagline.loading._sampler import Sampler
from jagline.util._errors import JaglineError

_ITERATION = ("__iter__", "_get_iterator", "_index_sampler", "_auto_collation")


class SampledSource(DatasetSource):
    """The dataset of a DataLoader whose own sampler chooses the rows."""

    def __init__(self, loader: data.DataLoader, sampler: Sampler, columns: Sequence[str] | None, target: str) -> None:
        dataset: Any = loader.dataset
        collate_fn = loader.collate_fn
        self.sampler, self.sampled_dataset = sampler, dataset
        if loader.batch_sampler is None:
            dataset = _ReadyBatches(dataset, takes_lists=isinstance(loader.sampler, data.BatchSampler))
            collate_fn = partial(_convert_only_item, collate_fn)
        super().__init__(dataset, columns, target, collate_fn=collate_fn)

    @property
    def user_parts(self) -> list[Any]:
        return [self.sampled_dataset, self._collate]


class _ReadyBatches:
    """Under `batch_size=None`, one lookup gives a whole batch: by one number, or by a BatchSampler's list."""

    def __init__(self, dataset: Any, *, takes_lists: bool) -> None:
        self.dataset, self._takes_lists = dataset, takes_lists

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitems__(self, rows: list[int]) -> list[Any]:
        return [self.dataset[rows if self._takes_lists else rows[0]]]


def _convert_only_item(convert: Callable[[Any], Any], items: list[Any]) -> Any:
    return convert(items[0])


def source_of(loader: data.DataLoader, columns: Sequence[str] | None, target: str) -> DatasetSource:
    check_data_loader(loader)
    source = _source_of(loader, columns, target)
    source.start_loader = loader.worker_init_fn
    return source


def _source_of(loader: data.DataLoader, columns: Sequence[str] | None, target: str) -> DatasetSource:
    if (sampler := _sampler_of(loader)) is None:
        return DatasetSource(loader.dataset, columns, target, collate_fn=loader.collate_fn)
    for part in sampler.parts():
        if (replicas := getattr(part, "num_replicas", None) or 1) > 1:
            raise JaglineError(
                f"the DataLoader's {type(part).__name__} gives one share in {replicas} of the rows, but jagline shares "
                "out each batch itself; leave it out or give it num_replicas=1 and rank=0, and give the batch size of "
                "all workers together"
            )
    return SampledSource(loader, sampler, columns, target)


def check_data_loader(loader: data.DataLoader) -> None:
    """Raise if a plain loop over it would give other batches than its dataset, sampler and `collate_fn` say."""
    kind = type(loader)
    changed = [name for name in _ITERATION if getattr(kind, name, None) is not getattr(data.DataLoader, name, None)]
    if kind.__len__ is not data.DataLoader.__len__ and not changed and len(loader) != _plain_length(loader):
        changed = ["__len__"]
    if changed:
        raise JaglineError(
            f"{kind.__name__} has its own {changed[0]}, which would be ignored, since jagline makes the batches "
            "itself. Give a plain DataLoader: change its batches in a collate_fn or in fit's transform, and choose "
            "its rows with a sampler or batch_sampler"
        )


def _plain_length(loader: data.DataLoader) -> int:
    try:
        return data.DataLoader.__len__(loader)
    except TypeError:  # the sampler has no length, and the subclass supplies one
        return len(loader)


def _sampler_of(loader: data.DataLoader) -> Sampler | None:
    """None for all rows in order or shuffled by the global generator, which a `Plan` does without a sampler."""
    sampler: Any = loader.sampler
    if loader.batch_sampler is None:  # each item is a batch
        batches = sampler if isinstance(sampler, data.BatchSampler) else data.BatchSampler(sampler, 1, False)
        return Sampler(batches, True, loader.generator)
    if loader.batch_size is None:
        return Sampler(loader.batch_sampler, True, loader.generator)
    is_shuffle = type(sampler) is data.RandomSampler and not sampler.replacement and sampler.generator is None
    is_plain = is_shuffle or type(sampler) is data.SequentialSampler
    if is_plain and len(sampler) == len(sampler.data_source) == len(loader.dataset):  # type: ignore[arg-type]
        return None
    return Sampler(sampler, False, loader.generator)


def settings_of(given: Any) -> dict[str, Any]:
    """A DataLoader's `batch_size`, `shuffle`, `drop_last` and `loaders`. For any other data, an empty dict.

    With a sampler of its own, `shuffle` is False. With a batch sampler, `batch_size` is None.
    """
    if not isinstance(given, data.DataLoader):
        return {}
    return {
        "batch_size": given.batch_size,
        "shuffle": isinstance(given.sampler, data.RandomSampler) and _sampler_of(given) is None,
        "drop_last": given.drop_last,
        "loaders": given.num_workers,
    }


def has_batch_sampler(given: Any) -> bool:
    """Whether it is a DataLoader that decides the size of each batch itself."""
    return isinstance(given, data.DataLoader) and given.batch_size is None
