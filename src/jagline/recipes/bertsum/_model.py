"""The model that scores each sentence, its heads, its losses and its training defaults."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import jagline as jl
from jagline.recipes import Training
from jagline.recipes._encoding import token_states
from jagline.recipes._stores import count_entries
from jagline.recipes.bertsum._options import Options
from jagline.recipes.bertsum._packing import CUES, REPEATS, WORD_CUES

_ENTRIES_AT_ONCE = 8192
_TEMPERATURE = 0.2  # on ROUGE-1 plus ROUGE-2, which runs from 0 to 2
_CUE_COUNTS = {"none": 0, "position": 2, "all": 2 + CUES}
_ATTENTION_HEADS, _FEED_FORWARD = 8, 2048
_CUE_RATE = 1e-2
_USUAL_LOGITS = (-2.0, -4.0, -5.0, -3.0)  # about those of a word that a document has once


class SentenceScorer(nn.Module):
    """Maps a batch of documents to ragged logits: `scores` for each scored sentence, and `words` for each token.

    The encoder reads each window alone. The head then sees all of a document's sentences together.
    """

    def __init__(self, encoder: Any, options: Options, *, marker_last: bool, with_words: bool) -> None:
        super().__init__()
        config = encoder.config
        self.encoder = encoder.get_encoder() if getattr(config, "is_encoder_decoder", False) else encoder
        self.encoder.requires_grad_(not options.freeze)
        self.head = build_head(options, config.hidden_size)
        self.cue_weights = nn.Parameter(torch.zeros(_CUE_COUNTS[options.cues])) if options.cues != "none" else None
        self.word_head = WordHead(config.hidden_size) if with_words else None
        self._intervals = has_intervals(config, options)
        self._frozen, self._pooling, self._marker_last = options.freeze, options.pooling, marker_last
        self.train()

    def train(self, mode: bool = True) -> "SentenceScorer":
        super().train(mode)
        self.encoder.train(mode and not self._frozen)
        return self

    def forward(self, batch: Mapping[str, Any]) -> dict[str, jl.Ragged]:
        sentences, windows, segments = sentences_and_windows(batch)
        if len(windows):
            states = token_states(self.encoder, windows, segments.values if self._intervals else None)
        else:
            states = torch.zeros(0, self.encoder.config.hidden_size, device=windows.offsets.device)
        output = {"scores": self._scores(batch, sentences.with_values(states))}
        if self.word_head is not None:
            output["words"] = batch["tokens"].with_values(self.word_head(states, batch["word_cues"].values).float())
        return output

    def _scores(self, batch: Mapping[str, Any], sentences: jl.Ragged) -> jl.Ragged:
        documents: jl.Ragged = batch["lengths"]
        if not len(sentences):
            return documents.with_values(sentences.values[:, 0])
        vectors = documents.with_values(self._pooled(sentences))
        filled = jl.Ragged.from_lengths(vectors.values, vectors.lengths[vectors.lengths > 0])
        groups = (filled[part] for part in _parts(filled))
        scores = torch.cat([self.head(group.padded(), group.mask)[group.mask] for group in groups]).float()
        return documents.with_values(self.add_cues(scores, documents.positions, batch["cues"].values))

    def add_cues(self, scores: Tensor, places: Tensor, recurring: Tensor) -> Tensor:
        """Add the learned terms for each sentence's place in its document, and for how its words recur."""
        if self.cue_weights is None:
            return scores
        places = places.float()[..., None]
        cues = torch.cat([places.log1p(), (places == 0).float(), recurring], dim=-1)
        return scores + (cues[..., : len(self.cue_weights)] * self.cue_weights).sum(dim=-1)

    def _pooled(self, sentences: jl.Ragged) -> Tensor:
        if self._pooling == "mean":
            return jl.nn.pool(sentences, "mean")
        return sentences.values[sentences.offsets[1:] - 1 if self._marker_last else sentences.offsets[:-1]]


class WordHead(nn.Module):
    """Maps a token's state and cues to logits that the reference has its word, and the pair that it starts."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.state, self.cues = nn.Linear(width, REPEATS + 1, bias=False), nn.Linear(WORD_CUES, REPEATS + 1)
        nn.init.zeros_(self.state.weight)
        nn.init.zeros_(self.cues.weight)
        self.cues.bias.data.copy_(torch.tensor(_USUAL_LOGITS))

    def forward(self, states: Tensor, cues: Tensor) -> Tensor:
        return self.state(states) + self.cues(cues)


def has_intervals(config: Any, options: Options) -> bool:
    """Whether odd and even sentences get different segment ids."""
    has_segments = getattr(config, "type_vocab_size", 0) > 1 or config.model_type == "xlnet"
    return has_segments and options.segments == "interval"


def sentences_and_windows(batch: Mapping[str, Any]) -> tuple[jl.Ragged, jl.Ragged, jl.Ragged]:
    """A batch's tokens by sentence and by window, and their segment ids by window."""
    sentences = jl.Ragged.from_lengths(batch["tokens"].values.long(), batch["lengths"].values)
    sentences_by_window = jl.Ragged.from_lengths(sentences, batch["windows"].values)
    windows = jl.Ragged(sentences.values, sentences.offsets[sentences_by_window.offsets])
    return sentences, windows, windows.with_values((sentences_by_window.positions % 2)[sentences.row_ids])


def ranking_loss(scores: jl.Ragged, batch: Mapping[str, Any]) -> Tensor:
    """For each document, the KL divergence of a softmax over its scores from one over its sentences' own ROUGE."""
    wanted = _log_softmax(scores.with_values(batch["rouge"].values / _TEMPERATURE))
    divergence = jl.nn.pool(scores.with_values(wanted.exp() * (wanted - _log_softmax(scores))))
    return divergence[scores.lengths > 0]


def oracle_loss(scores: jl.Ragged, batch: Mapping[str, Any]) -> Tensor:
    """For each sentence, the binary cross-entropy of whether the oracle takes it."""
    labels = batch["oracle"].values.float()
    return nn.functional.binary_cross_entropy_with_logits(scores.values, labels, reduction="none")


def losses(output: Mapping[str, jl.Ragged], batch: Mapping[str, Any], targets: str) -> Tensor | dict[str, Tensor]:
    """The sentences' loss by their `targets`, and for each word the binary cross-entropies of its own."""
    of_sentences = (ranking_loss if targets == "rouge" else oracle_loss)(output["scores"], batch)
    if "words" not in output:
        return of_sentences
    labels = batch["word_targets"].values.float()
    of_tokens = nn.functional.binary_cross_entropy_with_logits(output["words"].values, labels, reduction="none").sum(1)
    return {"sentence_loss": of_sentences, "word_loss": of_tokens[batch["words"].values >= 0]}


def _parts(rows: jl.Ragged) -> list[slice]:
    """Slices of rows that are small once padded, which bounds the memory that a very long document takes."""
    step = max(1, _ENTRIES_AT_ONCE // int(rows.lengths.max()))
    return [slice(start, start + step) for start in range(0, len(rows), step)]


def _log_softmax(rows: jl.Ragged) -> Tensor:
    return rows.padded(torch.finfo(rows.values.dtype).min).log_softmax(dim=1)[rows.mask]


class LinearHead(nn.Module):
    """A head maps sentence vectors, [documents, sentences, width], to scores. `mask` is true on real sentences."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.score = nn.Linear(width, 1)

    def forward(self, vectors: Tensor, mask: Tensor) -> Tensor:
        return self.score(vectors).squeeze(-1)


class TransformerHead(nn.Module):
    """Pre-norm layers over the sentences, with sinusoidal positions."""

    def __init__(self, width: int, layers: int, dropout: float) -> None:
        super().__init__()
        heads = math.gcd(width, _ATTENTION_HEADS)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, heads, _FEED_FORWARD, dropout, "gelu", batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width)
        self.score = nn.Linear(width, 1)

    def forward(self, vectors: Tensor, mask: Tensor) -> Tensor:
        vectors = vectors + _sinusoids(vectors.shape[1], vectors.shape[2], vectors.device)
        for layer in self.layers:
            vectors = layer(vectors, src_key_padding_mask=~mask)
        return self.score(self.norm(vectors)).squeeze(-1)


class LstmHead(nn.Module):
    """A bidirectional LSTM, whose normalised output is added to its input."""

    def __init__(self, width: int, layers: int, dropout: float) -> None:
        super().__init__()
        between = dropout if layers > 1 else 0.0
        self.lstm = nn.LSTM(width, (width + 1) // 2, layers, batch_first=True, bidirectional=True, dropout=between)
        self.norm = nn.LayerNorm(width)
        self.dropout = nn.Dropout(dropout)
        self.score = nn.Linear(width, 1)

    def forward(self, vectors: Tensor, mask: Tensor) -> Tensor:
        packed = pack_padded_sequence(vectors, mask.sum(dim=1).cpu(), batch_first=True, enforce_sorted=False)
        states, _ = pad_packed_sequence(self.lstm(packed)[0], batch_first=True, total_length=vectors.shape[1])
        return self.scores(vectors, states)

    def scores(self, vectors: Tensor, states: Tensor) -> Tensor:
        return self.score(vectors + self.dropout(self.norm(states[..., : vectors.shape[2]]))).squeeze(-1)


def build_head(options: Options, width: int) -> nn.Module:
    head: nn.Module
    if options.head == "transformer":
        head = TransformerHead(width, options.head_layers or 2, options.dropout)
    elif options.head == "lstm":
        head = LstmHead(width, options.head_layers or 1, options.dropout)
    else:
        head = LinearHead(width)
    for name, parameter in head.named_parameters():
        if name.startswith("score.") and options.targets == "rouge":  # a short run cannot undo a random ranking
            nn.init.zeros_(parameter)
        elif parameter.ndim > 1:
            nn.init.xavier_uniform_(parameter)
    return head


def _sinusoids(count: int, width: int, device: torch.device) -> Tensor:
    rates = 10_000 ** (-torch.arange(0, width, 2, device=device) / width)
    angles = torch.arange(count, device=device)[:, None] * rates
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)[:, :width]


def training_defaults(train: jl.Store, options: Options, width: int, version: int) -> Training:
    """The training settings that suit the number of documents and the encoder's width, for a run of this version."""
    rows, tokens = len(train), count_entries(train, "tokens")
    documents, rate, epochs = math.sqrt(rows) / 16, 0.03, round(4000 / rows)
    if version == 1:
        documents, rate, epochs = 2 * documents, 0.02, max(math.ceil(12_000 / rows), 3)
    most_tokens = 8192 * 384 // width  # about 6 GB of activations
    return Training(
        optimizer="adamw",
        lr=_head_rate(options, width) if options.freeze else min(rate / width, 1e-3),
        weight_decay=0.01,
        schedule="linear",
        warmup=0.06,
        clip=1.0,
        token_budget=min(math.ceil(min(max(documents, 4), 32) * tokens / rows), most_tokens),
        epochs=min(max(epochs, 3 if options.freeze else 1), 20),
        valid_every_epochs=1 if rows < 2000 else 0.5 if rows < 50_000 else 0.1,
        patience=3,
    )


def _linear_rate(width: int) -> float:
    return min(0.8 / width, 1e-2)


def _head_rate(options: Options, width: int) -> float:
    return _linear_rate(width) if options.head == "linear" else min(0.08 / width, 1e-2)


def parameter_groups(model: SentenceScorer, rate: float, options: Options, width: int) -> list[dict[str, Any]]:
    """The head and the cues start from nothing, so they need larger steps than the encoder."""
    head_rate = options.head_lr or (rate if options.freeze else max(rate, _head_rate(options, width)))
    groups: list[dict[str, Any]] = [] if options.freeze else [{"params": list(model.encoder.parameters())}]
    groups.append({"params": list(model.head.parameters()), "lr": head_rate})
    cues = [] if model.cue_weights is None else [model.cue_weights]
    if model.word_head is not None:
        groups.append(
            {"params": [model.word_head.state.weight], "lr": options.head_lr or max(rate, _linear_rate(width))}
        )
        cues += model.word_head.cues.parameters()
    if cues:
        groups.append({"params": cues, "lr": options.head_lr or max(rate, _CUE_RATE)})
    return groups
