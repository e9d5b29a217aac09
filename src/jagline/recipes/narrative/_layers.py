"""The layers that work on a graph. Edges are rows of (source, relation, destination)."""

import torch
from torch import Tensor, nn


class RelationalConv(nn.Module):
    """An R-GCN layer (Schlichtkrull et al., 2018): a matrix for each relation, one for the node itself, and a bias."""

    def __init__(self, width: int, relations: int) -> None:
        super().__init__()
        bound = (relations * width) ** -0.5
        self.relations = nn.Parameter(torch.empty(relations, width, width).uniform_(-bound, bound))
        self.own = nn.Linear(width, width)

    def forward(self, nodes: Tensor, edges: Tensor, norms: Tensor) -> Tensor:
        source, relation, destination = edges.unbind(1)
        kinds, width, _ = self.relations.shape
        # Summing each relation's messages first leaves one matrix product, however many edges there are.
        messages = nodes.index_select(0, source) * norms[:, None].to(nodes.dtype)
        sums = nodes.new_zeros(len(nodes) * kinds, width).index_add(0, destination * kinds + relation, messages)
        return self.own(nodes) + sums.view(len(nodes), kinds * width) @ self.relations.flatten(0, 1)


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
