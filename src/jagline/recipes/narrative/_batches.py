"""The `transform` that joins a batch's stories into one graph."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

import jagline as jl
from jagline.recipes.narrative._design import Design
from jagline.recipes.narrative._links import sample_links

_NODE_COLUMNS = ("tokens", "splits", "vectors", "labels")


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
    return edges.values + firsts[edges.row_ids, None] * torch.tensor([1, 0, 1])
