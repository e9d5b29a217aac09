"""What a torch DataLoader says about its batches. jagline plans the batches itself, and never iterates over it."""

from typing import Any

from torch.utils import data

from jagline._errors import JaglineError
from jagline._messages import say

_INSTEAD = {
    data.WeightedRandomSampler: "pass batching=jl.Batching(weights=sampler.weights)",
    data.DistributedSampler: "leave it out, and give the batch size of all workers together",
    data.SubsetRandomSampler: "give it Subset(dataset, sampler.indices) and shuffle=True",
}
_OTHERWISE = (
    "say the same with shuffle=True, a Subset for chosen rows, jl.Batching(weights=...) for rows by weight, or "
    "token_budget and jl.Batching(group_by_length=True) for batches by length"
)


def check_data_loader(loader: data.DataLoader) -> None:
    """Raise if its order of rows is not one that jagline can give as a function of the seed and the step."""
    if loader.batch_size is None:
        how = "no batch size" if loader.batch_sampler is None else "a batch_sampler"
        raise JaglineError(
            f"the DataLoader has {how}, and jagline plans the batches itself; give it one, or {_OTHERWISE}"
        )
    sampler: Any = loader.sampler
    is_shuffle = type(sampler) is data.RandomSampler and not sampler.replacement
    if not (is_shuffle or type(sampler) is data.SequentialSampler) or len(sampler) != len(loader.dataset):  # type: ignore[arg-type]
        raise JaglineError(
            f"the DataLoader's {type(sampler).__name__} cannot be honoured, since a batch must follow from the seed "
            f"and the step; make the DataLoader without it, and {_INSTEAD.get(type(sampler), _OTHERWISE)}"
        )
    if loader.worker_init_fn is not None:
        say("the DataLoader's worker_init_fn is not called; torch, numpy and random are seeded for each slice")


def settings_of(given: Any) -> dict[str, Any]:
    """A DataLoader's `batch_size`, `shuffle`, `drop_last` and `loaders`. For any other data, an empty dict."""
    if not isinstance(given, data.DataLoader):
        return {}
    shuffle = isinstance(given.sampler, data.RandomSampler)
    return {
        "batch_size": given.batch_size,
        "shuffle": shuffle,
        "drop_last": given.drop_last,
        "loaders": given.num_workers,
    }
