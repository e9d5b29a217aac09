"""The model, each task's loss, and the transform that joins a batch's stories into one graph.

Edges are rows of (source, relation, destination).
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import xxhash
from torch import Tensor, nn
from torch.nn import functional

import jagline as jl
from jagline.formats._cache import cached
from jagline.loading._derived import derived
from jagline.nn._dropout import Dropout
from jagline.recipes._encoding import token_states
from jagline.recipes._text import PretrainedEncoder
from jagline.recipes.narrative._design import UNLABELLED, VERSION, Design, digest
from jagline.recipes.narrative._graph import RELATIONS
from jagline.remote._cache import temporary_folder
from jagline.util._messages import say_progress

_LARGEST_WEIGHT = 10.0
_NODES_AT_ONCE = 1 << 16
_NODE_COLUMNS = ("tokens", "splits", "vectors", "labels")
_NODES_TRIED = 128  # in a larger graph, a negative's new end comes from a sample of the nodes
RELATION_SHARES = np.array([0.5, 0.2, 0.05, 0.05, 0.05, 0.05, 0.05, 0.05])  # how often each relation is hidden
Output = Mapping[str, Tensor]


class NodeReader(nn.Module):
    """Maps a node to the means of the encoder's outputs over its sentence and over its other text, side by side.

    It takes `tokens`, a Ragged with a row for each node, and `splits`, how many of them belong to the sentence.
    """

    def __init__(self, encoder: PretrainedEncoder, *, pretrained: bool) -> None:
        super().__init__()
        self.encoder = encoder.model(pretrained=pretrained)
        if hasattr(self.encoder, "pooler"):  # it is not used, and is random in some published models
            self.encoder.pooler = None
        self.width = 2 * encoder.config.hidden_size
        self._has_segments = getattr(encoder.config, "type_vocab_size", 0) > 1

    def forward(self, batch: Mapping[str, Any]) -> Tensor:
        tokens, splits = batch["tokens"], batch["splits"]
        is_second = tokens.positions >= splits[tokens.row_ids]
        states = token_states(self.encoder, tokens, is_second if self._has_segments else None)
        texts = jl.Ragged.from_lengths(states, torch.stack([splits, tokens.lengths - splits], 1).flatten())
        return jl.nn.pool(texts, "mean").view(-1, self.width)

    def read(self, ids: Tensor, real: Tensor, splits: Tensor) -> Tensor:
        """The same for ONNX, from padded token ids. `real` is true on the tokens that are not padding."""
        second = real & (torch.arange(real.shape[1], device=real.device) >= splits[:, None])
        states = self.encoder(
            input_ids=ids,
            attention_mask=real.long(),
            **({"token_type_ids": second.long()} if self._has_segments else {}),
        ).last_hidden_state
        parts = torch.stack([real & ~second, second], 1).to(states.dtype)  # [nodes, 2, tokens]
        return (parts / parts.sum(2, keepdim=True).clamp(min=1) @ states).flatten(1)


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


def with_inverses(edges: Tensor, norms: Tensor, nodes: int) -> tuple[Tensor, Tensor]:
    """The edges, and each of them backwards under a relation of its own. One with a norm of 0 is padding."""
    source, relation, destination = edges.unbind(1)
    is_real = (norms > 0).long()
    leaving = is_real.new_zeros(nodes).index_add(0, source, is_real)
    inverses = torch.stack([destination, relation + len(RELATIONS), source], 1)
    return torch.cat([edges, inverses]), torch.cat([norms, is_real / leaving[source].clamp(min=1)])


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


class StoryModel(nn.Module):
    """Maps a batch from `AsGraph` to `logits`, with the batch's `labels` and, for links, their `relations`."""

    def __init__(self, design: Design, reader: NodeReader) -> None:
        super().__init__()
        self.reader = reader
        reader.requires_grad_(not design.freeze)
        # Most words never occur in training, and their table is up to half of the weights.
        reader.encoder.get_input_embeddings().requires_grad_(False)
        width, reading = design.dim, design.reading
        self.entry = nn.Sequential(
            nn.LayerNorm(reader.width),
            Dropout(design.dropout if design.freeze else design.dropout / 2),  # a trained encoder has its own
            nn.Linear(reader.width, width),
        )
        self.between = nn.Sequential(nn.GELU(), Dropout(design.dropout))
        self._both_ways = design.direction == "both"
        relations = len(RELATIONS) * (2 if self._both_ways else 1)
        self.layers = nn.ModuleList(RelationalConv(width, relations) for _ in range(design.layers))
        # Weights are inherited by name, so a head's name says what it predicts.
        if reading.task == "link":
            score = EdgeScore(width, len(RELATIONS), diagonal=design.edge_score == "diagonal")
            self.heads = nn.ModuleDict({design.edge_score: score})
        else:
            name = f"{reading.task}_{digest(reading.labels)[:8]}"
            self.heads = nn.ModuleDict({name: nn.Linear(width, len(reading.labels))})

    def forward(self, graph: Mapping[str, Any]) -> dict[str, Tensor]:
        nodes = self.entry(graph["vectors"] if "vectors" in graph else self.reader(graph))
        edges, norms = graph["edges"], graph["norms"]
        if self._both_ways:
            edges, norms = with_inverses(edges, norms, nodes.shape[0])
        for layer in self.layers:
            nodes = nodes + layer(self.between(nodes), edges, norms)
        (head,) = self.heads.values()
        known = {"labels": graph["labels"]} if "labels" in graph else {}
        if "candidates" not in graph:
            return known | {"logits": head(self.between(nodes))}
        nodes = functional.layer_norm(nodes, nodes.shape[1:])  # or the score would grow with the square of their size
        sources, relations, _ = graph["candidates"].T
        return known | {"logits": head(nodes, graph["candidates"]), "sources": sources, "relations": relations}


def loss_for(design: Design, train: jl.Store) -> Callable[[Output, Any], Any]:
    if design.reading.task == "link":
        return partial(_link_loss, weights=_relation_weights(design, train))
    return _sentiment_loss if design.reading.task == "sentiment" else _label_loss


def labelled(output: Output) -> tuple[Tensor, Tensor]:
    """The logits and labels of the nodes that have labels."""
    known = output["labels"][:, 0] != UNLABELLED
    return output["logits"][known].float(), output["labels"][known].float()


def _label_loss(output: Output, batch: Any) -> Tensor:
    return functional.binary_cross_entropy_with_logits(*labelled(output), reduction="none")


def _sentiment_loss(output: Output, batch: Any) -> Tensor:
    return functional.cross_entropy(*labelled(output), reduction="none")


def _link_loss(output: Output, batch: Any, weights: Tensor) -> jl.Loss:
    logits = output["logits"].float()
    own = weights.to(logits.device)[output["relations"]]
    total = functional.binary_cross_entropy_with_logits(logits, output["labels"].float(), own, reduction="sum")
    return jl.Loss(total, own.sum())


def _relation_weights(design: Design, train: jl.Store) -> Tensor:
    """Each relation's weight in the loss: the root of its rarity. Rarity itself lets a few edges steer a step."""
    counts, most_edges = np.zeros(len(RELATIONS)), 0
    for batch in train.batches(["edges"]):
        counts += np.bincount(batch["edges"].flatten().flatten().to_numpy()[1::3], minlength=len(RELATIONS))
        most_edges = max(most_edges, np.diff(batch["edges"].offsets.to_numpy()).max(initial=0))
    if design.hide * most_edges + 1e-9 < 1:
        raise jl.JaglineError(
            f"the largest training graph has {most_edges} edges, so --hide {design.hide} hides none; "
            "give longer stories, or raise --hide"
        )
    return torch.tensor(np.sqrt(counts.max() / counts.clip(min=1)).clip(max=_LARGEST_WEIGHT), dtype=torch.float32)


def with_vectors(store: jl.Store, reader: NodeReader, **how: Any) -> jl.Store:
    """The store with a frozen encoder's outputs as the column `vectors`. `how` goes to `jl.predict`."""
    weights = xxhash.xxh3_128(reader.encoder.config.model_type.encode())
    for tensor in filter(torch.is_tensor, reader.state_dict().values()):
        weights.update(tensor.cpu().contiguous().numpy().data)
    settings = {"recipe": "narrative", "version": VERSION, "weights": weights.hexdigest()}

    def extended() -> Iterator[pa.Table]:
        for window in _windows(store):
            vectors = _vectors(window, reader, settings, how)
            rows = pa.FixedSizeListArray.from_arrays(vectors.ravel(), reader.width)
            offsets = np.cumsum([0, *map(len, window["splits"].to_pylist())])
            yield window.append_column("vectors", pa.LargeListArray.from_arrays(offsets, rows))

    return derived(store, "its stories with the encoder's outputs", extended, settings)


def _windows(store: jl.Store) -> Iterator[pa.Table]:
    batches, nodes = [], 0
    for batch in store.batches():
        batches.append(batch)
        nodes += len(batch["splits"].flatten())
        if nodes >= _NODES_AT_ONCE:
            yield pa.Table.from_batches(batches)
            batches, nodes = [], 0
    if nodes:
        yield pa.Table.from_batches(batches)


def _vectors(window: pa.Table, reader: NodeReader, settings: dict[str, Any], how: dict[str, Any]) -> np.ndarray:
    """Each node's vector. Distinct texts are encoded once and cached by their tokens, so all tasks share them."""
    tokens, splits = (window[name].combine_chunks().flatten().to_pylist() for name in ("tokens", "splits"))
    texts = list(zip(map(len, tokens), map(tuple, tokens), splits, strict=True))
    numbers = {text: number for number, text in enumerate(sorted(set(texts)))}
    with temporary_folder() as scratch:
        distinct = jl.write(scratch / "texts", ({"tokens": ids, "splits": split} for _, ids, split in numbers))

        def build(folder: Path) -> None:
            say_progress(f"running the frozen encoder on {len(distinct):,} texts")
            np.save(folder / "vectors.npy", jl.predict(reader, distinct, batch_size=256, **how).numpy())

        entry = cached([distinct.path], settings, build, what=f"encoder outputs for {len(distinct):,} texts")
    return np.load(entry / "vectors.npy", allow_pickle=False)[[numbers[text] for text in texts]]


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


def sample_links(
    edges: np.ndarray, nodes: int, rng: np.random.Generator, *, hide: float, negatives: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The edges that are shown, a share of them that is hidden, rounded down, and up to `negatives` non-edges for each.

    An edge for which there is no non-edge is not hidden.
    """
    picked = _pick(edges[:, 1], int(hide * len(edges) + 1e-9), rng)
    if not len(picked):
        return edges, edges[:0], edges[:0]
    drawn, found = _non_edges(edges[picked], edges, nodes, negatives, rng)
    picked = picked[found.any(1)]
    return np.delete(edges, picked, axis=0), edges[picked], drawn[found]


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
