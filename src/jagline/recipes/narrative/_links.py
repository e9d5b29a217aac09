"""Samples for link prediction in one graph. Edges are rows of (source, relation, destination)."""

from typing import NamedTuple

import numpy as np

from jagline.recipes.narrative._graph import RELATIONS

RELATION_SHARES = np.array([0.5, 0.2, 0.05, 0.05, 0.05, 0.05, 0.05, 0.05])  # how often each relation is hidden

_NODES_TRIED = 128  # in a larger graph, a negative's new end comes from a sample of the nodes


class Sample(NamedTuple):
    shown: np.ndarray
    hidden: np.ndarray
    negatives: np.ndarray


def sample_links(edges: np.ndarray, nodes: int, rng: np.random.Generator, *, hide: float, negatives: int) -> Sample:
    """Hide a share of the edges, rounded down, and draw up to `negatives` non-edges for each.

    An edge for which there is no non-edge is not hidden.
    """
    picked = _pick(edges[:, 1], int(hide * len(edges) + 1e-9), rng)
    if not len(picked):
        return Sample(edges, edges[:0], edges[:0])
    drawn, found = _non_edges(edges[picked], edges, nodes, negatives, rng)
    picked = picked[found.any(1)]
    return Sample(np.delete(edges, picked, axis=0), edges[picked], drawn[found])


def _pick(relations: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """As if each draw chose a relation that still has edges by its share, and then one of those edges.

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
