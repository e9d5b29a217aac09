"""For gpu.py: the three ragged jobs on one made-up log, each with the same model as a padded, hand-written loop.

The log has 20,000 users, with 4 to 50 of 10,000 items each. The loops pad histories to 50, and have dense tables
under Adagrad or fused Adam. They hold their batches on the device, and nothing in their steps waits for it.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from pyarrow import parquet
from torch import Tensor, nn
from torch.nn import functional

USERS, ITEMS, LONGEST, TAGS, MOST_TAGS = 20_000, 10_000, 50, 100, 5
Batch = dict[str, Tensor]


def made_up_log() -> np.ndarray:
    """[users, LONGEST] items from 1, and then zeros. Each user keeps to one part of the catalog, most to its start."""
    generator = np.random.default_rng(0)
    steps = generator.integers(1, 20, (USERS, LONGEST)).cumsum(1)
    items = ((ITEMS * generator.random((USERS, 1)) ** 3).astype(int) + steps) % ITEMS + 1
    return items * (np.arange(LONGEST) < generator.lognormal(2.5, 0.8, (USERS, 1)).clip(4, LONGEST))


def as_lists(padded: np.ndarray) -> pa.Array:
    return pa.ListArray.from_arrays(np.append(0, (padded > 0).sum(1).cumsum()).astype(np.int32), padded[padded > 0])


def perceptron(*widths: int, after: Callable[[int], list[nn.Module]] = lambda width: [nn.PReLU(width)]) -> nn.Module:
    layers = (layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), *after(pair[1])))
    return nn.Sequential(*layers, nn.Linear(widths[-1], 1))


def table(rows: int, dim: int) -> nn.Embedding:
    return nn.Embedding.from_pretrained(0.02 * torch.randn(rows + 1, dim), freeze=False)


def attended(attention: nn.Module, history: Tensor, is_real: Tensor, candidates: Tensor) -> Tensor:
    """[rows, candidates, dim], from [rows, LONGEST, dim], [rows, LONGEST] and [rows, candidates, dim]."""
    entries, queries = torch.broadcast_tensors(history[:, None], candidates[:, :, None])
    pairs = torch.cat([entries, queries, entries - queries, entries * queries], 3)
    scores = attention(pairs.flatten(0, 2)).view(pairs.shape[:3])
    return scores.masked_fill(~is_real[:, None], -1e4).softmax(2) @ history


class Clicks(nn.Module):
    """DeepFM over a user, an item, its tags and the attended history."""

    def __init__(self) -> None:
        super().__init__()
        self.vectors, self.wide = (table(ITEMS + USERS + TAGS, dim) for dim in (16, 1))
        self.attention = perceptron(64, 80, 40)
        self.layers = perceptron(64, 256, 128, after=lambda width: [nn.ReLU(), nn.Dropout(0.2)])

    def forward(self, batch: Batch) -> Tensor:
        ids = torch.cat([batch["item"][:, None], ITEMS + batch["user"][:, None], ITEMS + USERS + batch["tags"]], 1)
        is_real = functional.pad(batch["tags"] > 0, (2, 0), value=True)[..., None]
        vectors, wide = (each(ids) * is_real for each in (self.vectors, self.wide))
        interest = attended(self.attention, self.vectors(batch["seen"]), batch["seen"] > 0, vectors[:, :1])
        fields = torch.cat([vectors[:, :2], vectors[:, 2:].sum(1, keepdim=True), interest], 1)
        pairs = (fields.sum(1).square() - fields.square().sum(1)).sum(1) / 2
        logits = self.layers(fields.flatten(1))[:, 0] + pairs + wide.sum((1, 2))
        return functional.binary_cross_entropy_with_logits(logits, batch["label"].float())


class Interest(nn.Module):
    """DIN, with a positive and a negative for each history."""

    def __init__(self) -> None:
        super().__init__()
        self.items, self.biases, self.interest = table(ITEMS, 32), table(ITEMS, 1), nn.Linear(32, 32)
        self.attention, self.head = perceptron(128, 80, 40), perceptron(96, 80, 40)

    def forward(self, batch: Batch) -> Tensor:
        candidates = torch.stack([batch["next"], batch["other"]], 1)
        queries = self.items(candidates)
        interest = self.interest(attended(self.attention, self.items(batch["seen"]), batch["seen"] > 0, queries))
        features = torch.cat([interest, queries, interest * queries], 2)
        logits = self.head(features.flatten(0, 1)).view(-1, 2, 1) + self.biases(candidates)
        return (functional.softplus(-logits[:, 0]) + functional.softplus(logits[:, 1])).mean()


class NextItem(nn.Module):
    """SASRec with the full softmax, for the real positions only."""

    def __init__(self) -> None:
        super().__init__()
        self.items, self.places = table(ITEMS, 128), table(LONGEST, 128)
        self.norm = nn.Sequential(nn.LayerNorm(128), nn.Dropout(0.15))
        layer = nn.TransformerEncoderLayer(128, 2, 512, 0.15, "gelu", batch_first=True)
        layer.dropout = nn.Identity()  # the recipe has none inside the feed-forward part
        self.layers = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.register_buffer("later", nn.Transformer.generate_square_subsequent_mask(LONGEST))

    def forward(self, batch: Batch) -> Tensor:
        vectors = functional.normalize(self.items.weight)
        inputs = self.norm(functional.embedding(batch["history"], vectors) + self.places.weight[:LONGEST])
        states = self.layers(inputs, self.later, is_causal=True).flatten(0, 1).index_select(0, batch["places"])
        return functional.cross_entropy(10 * functional.normalize(states) @ vectors.T, batch["targets"])


def example_batches(log: np.ndarray, size: int) -> Iterator[dict[str, np.ndarray]]:
    """Rows with the start of a history, and for `item` either its next item or any other. Lists end in zeros."""
    generator, targets = np.random.default_rng(1), np.argwhere(log[:, 1:])
    while True:
        users, places = targets[generator.integers(len(targets), size=size)].T
        following, other, labels = log[users, places + 1], generator.integers(ITEMS, size=size) + 1, np.arange(size) % 2
        items = np.where(labels, following, other)
        tags = ((items[:, None] * np.arange(1, MOST_TAGS + 1)) % TAGS + 1) * (
            np.arange(MOST_TAGS) <= items[:, None] % MOST_TAGS
        )
        seen = log[users] * (np.arange(LONGEST) <= places[:, None])
        yield {
            "user": users + 1,
            "item": items,
            "tags": tags,
            "seen": seen,
            "label": labels,
            "next": following,
            "other": other,
        }


def history_batches(log: np.ndarray, size: int) -> Iterator[dict[str, np.ndarray]]:
    """Whole histories, without the last two items, which the recipe holds out."""
    for start in range(0, len(log), size):
        history = log[start : start + size] * (np.pad(log[start : start + size, 2:], ((0, 0), (0, 2))) > 0)
        targets = np.pad(history[:, 1:], ((0, 0), (0, 1))).ravel()
        yield {"history": history, "places": np.flatnonzero(targets), "targets": targets[targets > 0]}


def write_clicks(log: np.ndarray, folder: Path) -> Path:
    rows = next(example_batches(log, 200_000))
    columns = {name: rows[name] for name in ("user", "item", "label")}
    parquet.write_table(
        pa.table(columns | {name: as_lists(rows[name]) for name in ("tags", "seen")}), folder / "clicks.parquet"
    )
    return folder / "clicks.parquet"


def write_histories(log: np.ndarray, folder: Path) -> Path:
    lines = (" ".join(map(str, [user, *items[items > 0]])) for user, items in enumerate(log))
    (path := folder / "histories.txt").write_text("\n".join(lines))
    return path


class RaggedJob(NamedTuple):
    batch_size: int
    write: Callable[[np.ndarray, Path], Path]
    options: str
    model: Callable[[], nn.Module]
    batches: Callable[[np.ndarray, int], Iterator[dict[str, np.ndarray]]]
    optimizer: Callable[..., torch.optim.Optimizer]


def adam(parameters: Iterator[Tensor]) -> torch.optim.Optimizer:
    return torch.optim.Adam(parameters, fused=True)


JOBS = {
    "ctr": RaggedJob(
        1024, write_clicks, "--categorical user,item --history seen:item", Clicks, example_batches, torch.optim.Adagrad
    ),
    "din": RaggedJob(512, write_histories, "--sample-history 0", Interest, example_batches, adam),
    "sasrec": RaggedJob(
        256, write_histories, f"--max-history {LONGEST} --negatives 0", NextItem, history_batches, adam
    ),
}
