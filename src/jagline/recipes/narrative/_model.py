"""The encoder, the R-GCN layers and each task's head and loss. Edges are rows of (source, relation, destination)."""

from collections.abc import Callable, Iterator, Mapping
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
from jagline.recipes._text import Encoder
from jagline.recipes.narrative._design import VERSION, Design, digest
from jagline.recipes.narrative._graph import RELATIONS
from jagline.recipes.narrative._packing import UNLABELLED
from jagline.remote._cache import temporary_folder
from jagline.util._messages import say_progress

_GROUP_TOKENS = 4096
_GROUP_PADDING = 48  # about what one more call of the encoder costs, in tokens

Output = Mapping[str, Tensor]

_LARGEST_WEIGHT = 10.0

_NODES_AT_ONCE = 1 << 16


class NodeReader(nn.Module):
    """Maps a node to the means of the encoder's outputs over its sentence and over its other text, side by side.

    It takes `tokens`, a Ragged with a row for each node, and `splits`, how many of them belong to the sentence.
    """

    def __init__(self, encoder: Encoder, *, pretrained: bool) -> None:
        super().__init__()
        self.encoder = encoder.model(pretrained=pretrained)
        if hasattr(self.encoder, "pooler"):  # it is not used, and is random in some published models
            self.encoder.pooler = None
        self.width = 2 * encoder.config.hidden_size
        self._padding = encoder.tokenizer.pad_token_id or 0
        self._has_segments = getattr(encoder.config, "type_vocab_size", 0) > 1

    def set_trainable(self, trainable: bool) -> None:
        self.requires_grad_(trainable)
        # Most words never occur in training, and their table is up to half of the weights.
        self.encoder.get_input_embeddings().requires_grad_(False)

    def forward(self, batch: Mapping[str, Any]) -> Tensor:
        tokens, splits = batch["tokens"], batch["splits"]
        lengths, order = tokens.lengths.sort(stable=True)
        vectors = [
            self._read(tokens[order[group]], splits[order[group]]) for group in _similar_lengths(lengths.tolist())
        ]
        return torch.cat(vectors).index_select(0, order.argsort())

    def _read(self, tokens: jl.Ragged, splits: Tensor) -> Tensor:
        return self.read(tokens.padded(self._padding).long(), tokens.mask, splits)

    def read(self, ids: Tensor, real: Tensor, splits: Tensor) -> Tensor:
        """The nodes' vectors from padded token ids. `real` is true on the tokens that are not padding."""
        second = real & (torch.arange(real.shape[1], device=real.device) >= splits[:, None])
        states = self.encoder(
            input_ids=ids,
            attention_mask=real.long(),
            **({"token_type_ids": second.long()} if self._has_segments else {}),
        ).last_hidden_state
        parts = torch.stack([real & ~second, second], 1).to(states.dtype)  # [nodes, 2, tokens]
        return (parts / parts.sum(2, keepdim=True).clamp(min=1) @ states).flatten(1)


def _similar_lengths(lengths: list[int]) -> Iterator[slice]:
    """Cut rising lengths into runs that need little padding."""
    start = total = 0
    for index, length in enumerate(lengths):
        padded = (index - start) * length
        if index > start and (padded - total > _GROUP_PADDING or padded + length > _GROUP_TOKENS):
            yield slice(start, index)
            start, total = index, 0
        total += length
    yield slice(start, len(lengths))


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


class StoryModel(nn.Module):
    """Maps a batch from `AsGraph` to `logits`, with the batch's `labels` and, for links, their `relations`."""

    def __init__(self, design: Design, reader: NodeReader) -> None:
        super().__init__()
        self.reader = reader
        reader.set_trainable(not design.freeze)
        width, reading = design.dim, design.reading
        self.entry = nn.Sequential(
            nn.LayerNorm(reader.width),
            nn.Dropout(design.dropout if design.freeze else design.dropout / 2),  # a trained encoder has its own
            nn.Linear(reader.width, width),
        )
        self.between = nn.Sequential(nn.GELU(), nn.Dropout(design.dropout))
        self.layers = nn.ModuleList(RelationalConv(width, len(RELATIONS)) for _ in range(design.layers))
        # Weights are inherited by name, so a head's name says what it predicts.
        if reading.task == "link":
            name, head = design.edge_score, EdgeScore(width, len(RELATIONS), diagonal=design.edge_score == "diagonal")
            self.heads = nn.ModuleDict({name: head})
        else:
            name = f"{reading.task}_{digest(reading.labels)[:8]}"
            self.heads = nn.ModuleDict({name: nn.Linear(width, len(reading.labels))})

    def forward(self, graph: Mapping[str, Any]) -> dict[str, Tensor]:
        nodes = self.entry(graph["vectors"] if "vectors" in graph else self.reader(graph))
        for layer in self.layers:
            nodes = nodes + layer(self.between(nodes), graph["edges"], graph["norms"])
        (head,) = self.heads.values()
        known = {"labels": graph["labels"]} if "labels" in graph else {}
        if "candidates" not in graph:
            return known | {"logits": head(self.between(nodes))}
        nodes = functional.layer_norm(nodes, nodes.shape[1:])  # or the score would grow with the square of their size
        return known | {"logits": head(nodes, graph["candidates"]), "relations": graph["candidates"][:, 1]}


def trained_model(run: jl.Run, encoder: Encoder) -> StoryModel:
    model = StoryModel(Design.of_run(run), NodeReader(encoder, pretrained=False))
    run.load_weights(model)
    return model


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
