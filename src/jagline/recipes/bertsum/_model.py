"""The model, which scores each sentence, and its losses."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

import jagline as jl
from jagline.recipes.bertsum._heads import build_head
from jagline.recipes.bertsum._options import Options
from jagline.recipes.bertsum._rows import CUES

SCORING_BATCH = 8  # documents

_ENTRIES_AT_ONCE = 8192
_TEMPERATURE = 0.2  # on ROUGE-1 plus ROUGE-2, which runs from 0 to 2
_CUE_COUNTS = {"none": 0, "position": 2, "all": 2 + CUES}


class SentenceScorer(nn.Module):
    """A batch of documents to a `Ragged` of logits, one for each scored sentence.

    The encoder reads each window alone. The head then sees all of a document's sentences together.
    """

    def __init__(self, encoder: Any, options: Options, *, marker_last: bool) -> None:
        super().__init__()
        config = encoder.config
        self.encoder = encoder.get_encoder() if getattr(config, "is_encoder_decoder", False) else encoder
        self.encoder.requires_grad_(not options.freeze)
        self.head = build_head(options, config.hidden_size)
        self.cue_weights = nn.Parameter(torch.zeros(_CUE_COUNTS[options.cues])) if options.cues != "none" else None
        self._intervals = has_intervals(config, options)
        self._padding = getattr(config, "pad_token_id", None) or 0
        self._frozen, self._pooling, self._marker_last = options.freeze, options.pooling, marker_last
        self.train()

    def train(self, mode: bool = True) -> "SentenceScorer":
        super().train(mode)
        self.encoder.train(mode and not self._frozen)
        return self

    def forward(self, batch: Mapping[str, Any]) -> jl.Ragged:
        documents: jl.Ragged = batch["lengths"]
        if not len(documents.values):
            return documents.with_values(torch.zeros(0, device=documents.offsets.device))
        vectors = documents.with_values(self._sentence_vectors(batch))
        filled = jl.Ragged.from_lengths(vectors.values, vectors.lengths[vectors.lengths > 0])
        groups = (filled[part] for part in _parts(filled))
        scores = torch.cat([self.head(group.padded(), group.mask)[group.mask] for group in groups]).float()
        return documents.with_values(self.add_cues(scores, documents.positions, batch["cues"].values))

    def add_cues(self, scores: Tensor, places: Tensor, word_cues: Tensor) -> Tensor:
        """Add the learned terms for each sentence's place in its document, and for how its words recur."""
        if self.cue_weights is None:
            return scores
        places = places.float()[..., None]
        cues = torch.cat([places.log1p(), (places == 0).float(), word_cues], dim=-1)
        return scores + (cues[..., : len(self.cue_weights)] * self.cue_weights).sum(dim=-1)

    def _sentence_vectors(self, batch: Mapping[str, Any]) -> Tensor:
        sentences, windows, segments = sentences_and_windows(batch)
        states = torch.cat([self._encode(windows[part], segments[part]) for part in _parts(windows)]).float()
        if self._pooling == "mean":
            return jl.nn.pool(sentences.with_values(states), "mean")
        return states[sentences.offsets[1:] - 1 if self._marker_last else sentences.offsets[:-1]]

    def _encode(self, windows: jl.Ragged, segments: jl.Ragged) -> Tensor:
        mask = windows.mask
        inputs = {"input_ids": windows.padded(self._padding), "attention_mask": mask.long()}
        if self._intervals:
            inputs["token_type_ids"] = segments.padded()
        return self.encoder(**inputs).last_hidden_state[mask]


def has_intervals(config: Any, options: Options) -> bool:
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


LOSSES = {"rouge": ranking_loss, "oracle": oracle_loss}  # by the column of targets


def _parts(rows: jl.Ragged) -> list[slice]:
    """Runs of rows that are small once padded, which bounds the memory that scoring a very long document takes."""
    step = max(1, _ENTRIES_AT_ONCE // int(rows.lengths.max()))
    return [slice(start, start + step) for start in range(0, len(rows), step)]


def _log_softmax(rows: jl.Ragged) -> Tensor:
    return rows.padded(torch.finfo(rows.values.dtype).min).log_softmax(dim=1)[rows.mask]
