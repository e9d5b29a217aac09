"""The layers that work on a graph. Edges are rows of (source, relation, destination)."""

import torch
from torch import Tensor, nn

import jagline as jl


class RelationalConv(nn.Module):
    """An R-GCN layer (Schlichtkrull et al., 2018): a matrix for each relation, one for the node itself, and a bias."""

    def __init__(self, width: int, relations: int) -> None:
        super().__init__()
        bound = (relations * width) ** -0.5
        self.relations = nn.Parameter(torch.empty(relations, width, width).uniform_(-bound, bound))
        self.own = nn.Linear(width, width)

    def forward(self, nodes: Tensor, edges: Tensor, norms: Tensor) -> Tensor:
        source, relation, destination = edges.unbind(1)
        (kinds, width, _), count = self.relations.shape, edges.shape[0]
        # Summing each relation's messages first leaves one matrix product, however many edges there are.
        slots = destination * kinds + relation
        lengths = slots.new_zeros(nodes.shape[0] * kinds).index_add(0, slots, torch.ones_like(slots))
        # Edges are sorted by slot for `pool`, which adds in a fixed order when it scores on a GPU. No two keys tie.
        order = (slots * count + torch.arange(count, device=slots.device)).argsort()
        messages = nodes.index_select(0, source[order]) * norms[order, None].to(nodes.dtype)
        sums = jl.nn.pool(jl.Ragged.from_lengths(messages, lengths))
        return self.own(nodes) + sums.view(-1, kinds * width) @ self.relations.flatten(0, 1)


class EdgeScore(nn.Module):
    """The logit that an edge exists: a bilinear form for each relation or, if `diagonal`, DistMult."""

    def __init__(self, width: int, relations: int, *, diagonal: bool) -> None:
        super().__init__()
        shape = (relations, width) if diagonal else (relations, width, width)
        self.weight = nn.Parameter(torch.randn(shape) * (width**-0.5 if diagonal else 1 / width))
        self.bias = nn.Parameter(torch.zeros(relations))

    def forward(self, nodes: Tensor, edges: Tensor) -> Tensor:
        source, relation, destination = edges.unbind(1)
        seen = (
            nodes[:, None] * self.weight if self.weight.ndim == 2 else torch.einsum("ni,rij->nrj", nodes, self.weight)
        )
        starts = seen.flatten(0, 1).index_select(0, source * len(self.weight) + relation)
        return (starts * nodes.index_select(0, destination)).sum(1) + self.bias.index_select(0, relation)
