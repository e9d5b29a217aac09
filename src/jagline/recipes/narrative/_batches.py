"""The transform that joins a batch's stories into one graph, and the samples of edges for link prediction."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import jagline as jl
from jagline.recipes.narrative._design import Design
from jagline.recipes.narrative._graph import RELATIONS

_NODE_COLUMNS = ("tokens", "splits", "vectors", "labels")

RELATION_SHARES = np.array([0.5, 0.2, 0.05, 0.05, 0.05, 0.05, 0.05, 0.05])  # how often each relation is hidden

_NODES_TRIED = 128  # in a larger graph, a negative's new end comes from a sample of the nodes


def needed_columns(design: Design) -> list[str]:
    text = ["vectors"] if design.freeze else ["tokens"]
    return ["edges", "splits", *text, "key" if design.reading.task == "link" else "labels"]


@dataclass(frozen=True)
class AsGraph:
    """Gives each node column with a row for each node, `edges` by those rows, and the edges' `norms`.

    For the link task, `edges` lacks the hidden ones. They are in `candidates` with the non-edges, and `labels` is 1 for
    them. Outside training a story seeds its own sample, which is then the same in any batch and any run.
    """

    design: Design

    def __call__(self, batch: dict[str, Any], ctx: jl.Context) -> dict[str, Any] | None:
        graph = {name: batch[name].values for name in _NODE_COLUMNS if name in batch}
        firsts, edges = batch["splits"].offsets[:-1], batch["edges"].to(torch.int64)
        if self.design.reading.task == "link":
            edges, hidden, negatives = self._sampled(edges, batch, ctx)
            if ctx.training and not len(hidden.values):
                return None
            graph["candidates"] = torch.cat([_joined(hidden, firsts), _joined(negatives, firsts)])
            graph["labels"] = (torch.arange(len(graph["candidates"])) < len(hidden.values)).to(torch.int8)
        graph["edges"] = _joined(edges, firsts)
        destinations = graph["edges"][:, 2]
        graph["norms"] = 1 / torch.bincount(destinations)[destinations]
        return graph

    def _sampled(self, edges: jl.Ragged, batch: dict[str, Any], ctx: jl.Context) -> list[jl.Ragged]:
        how: dict[str, Any] = {"hide": self.design.hide, "negatives": self.design.negatives}
        samples = [
            sample_links(own.numpy(), nodes, ctx.rng.numpy if ctx.training else np.random.default_rng(key), **how)
            for own, nodes, key in zip(edges, batch["splits"].lengths.tolist(), batch["key"].tolist(), strict=True)
        ]
        return [
            jl.Ragged.from_lengths(torch.from_numpy(np.concatenate(parts)), list(map(len, parts)))
            for parts in zip(*samples, strict=True)
        ]


def _joined(edges: jl.Ragged, firsts: Tensor) -> Tensor:
    """The stories' edges with their nodes numbered through the batch. `firsts` has each story's first node."""
    return edges.values + firsts[edges.row_ids, None] * torch.tensor([1, 0, 1])


class LinkSample(NamedTuple):
    shown: np.ndarray
    hidden: np.ndarray
    negatives: np.ndarray


def sample_links(edges: np.ndarray, nodes: int, rng: np.random.Generator, *, hide: float, negatives: int) -> LinkSample:
    """Hide a share of the edges, rounded down, and draw up to `negatives` non-edges for each.

    An edge for which there is no non-edge is not hidden.
    """
    picked = _pick(edges[:, 1], int(hide * len(edges) + 1e-9), rng)
    if not len(picked):
        return LinkSample(edges, edges[:0], edges[:0])
    drawn, found = _non_edges(edges[picked], edges, nodes, negatives, rng)
    picked = picked[found.any(1)]
    return LinkSample(np.delete(edges, picked, axis=0), edges[picked], drawn[found])


def _pick(relations: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Choose `count` edges, as if each draw chose a relation that still has edges by its share, and then an edge.

    Each relation gives up its shuffled edges at the ticks of a Poisson clock with that rate; the earliest are taken.
    """
    order = np.lexsort((rng.random(len(relations)), relations))
    kinds = relations[order]
    waits = rng.exponential(1 / RELATION_SHARES[kinds])
    ticks = np.cumsum(waits)
    ticks -= (ticks - waits)[np.searchsorted(kinds, kinds)]
    return order[np.argsort(ticks)[:count]]


def _non_edges(
    hidden: np.ndarray, edges: np.ndarray, nodes: int, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """For each hidden edge, `count` distinct changes of one of its three parts, and a mask of those that exist.

    The changes are listed, not drawn until one fits, so a crowded graph takes no longer than a sparse one.
    """
    ends = np.arange(nodes) if nodes <= _NODES_TRIED else rng.choice(nodes, _NODES_TRIED, replace=False)
    values = np.concatenate([ends, np.arange(len(RELATIONS)), ends])
    parts = np.repeat([0, 1, 2], [len(ends), len(RELATIONS), len(ends)])
    changed = np.repeat(hidden[:, None], len(values), axis=1)  # [hidden, changes, 3]
    changed[:, np.arange(len(values)), parts] = values
    weights = np.array([len(RELATIONS) * nodes, nodes, 1])
    allowed = (changed[..., 0] != changed[..., 2]) & ~np.isin(changed @ weights, edges @ weights)
    # A change waits longer the more of its kind there are, so that each of the three parts is as likely to change.
    rivals = np.stack([allowed[:, parts == part].sum(1) for part in range(3)], axis=1)[:, parts]
    waits = np.where(allowed, rng.exponential(size=allowed.shape) * rivals, np.inf)
    rows, first = np.arange(len(hidden))[:, None], np.argsort(waits, axis=1)[:, :count]
    return changed[rows, first], allowed[rows, first]
