"""Running a Hugging Face encoder on ragged tokens. On a CPU, BERT and its copies skip the padding and use kernels."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import jagline as jl
from jagline.nn._cpu_attention import attend
from jagline.nn._cpu_math import GELU, suits_kernels
from jagline.nn._dropout import dropout

_LIKE_BERT = ("bert", "roberta", "xlm-roberta", "camembert")  # they differ in their embeddings alone
_GELU = GELU()
_TOKENS_AT_ONCE = 8192
_MOST_PADDING = 48  # about what one more call of the encoder costs on a CPU, in tokens


def token_states(encoder: Any, tokens: jl.Ragged, segments: Tensor | None) -> Tensor:
    """The last layer's state of each token. The encoder reads each row alone. `segments` has an id for each token."""
    config, (lengths, order) = encoder.config, tokens.lengths.sort(stable=True)
    is_bert = config.model_type in _LIKE_BERT and config.hidden_act == "gelu" and not config.is_decoder
    skips_padding = is_bert and suits_kernels(encoder.embeddings.LayerNorm.weight)
    places, states = tokens.with_values(torch.arange(len(tokens.values), device=order.device))[order], []
    for group in _groups(lengths.tolist(), _MOST_PADDING if order.is_cpu and not skips_padding else _TOKENS_AT_ONCE):
        rows = places[group]
        ids = rows.with_values(tokens.values[rows.values].long())
        inputs = {"input_ids": ids.padded(getattr(config, "pad_token_id", None) or 0)}
        if segments is not None:
            inputs["token_type_ids"] = rows.with_values(segments[rows.values].long()).padded()
        if skips_padding:
            states.append(_without_padding(encoder, inputs, rows))
        else:
            states.append(encoder(**inputs, attention_mask=rows.mask.long()).last_hidden_state[rows.mask])
    return torch.cat(states).float().index_select(0, places.values.argsort())


def _groups(lengths: list[int], most_padding: int) -> Iterator[slice]:
    """Cut rising lengths into runs that are small once padded, which bounds the memory of scoring."""
    start = total = 0
    for index, length in enumerate(lengths):
        padded = (index - start) * length
        if index > start and (padded - total > most_padding or padded + length > _TOKENS_AT_ONCE):
            yield slice(start, index)
            start, total = index, 0
        total += length
    yield slice(start, len(lengths))


def _without_padding(encoder: Any, inputs: dict[str, Tensor], rows: jl.Ragged) -> Tensor:
    config, states = encoder.config, encoder.embeddings(**inputs)[rows.mask]
    for layer in encoder.encoder.layer:  # these names are those of the published weights, so they do not change
        own = layer.attention.self
        heads = [
            linear(states).float().unflatten(1, (config.num_attention_heads, -1))
            for linear in (own.query, own.key, own.value)
        ]
        attended = attend(rows, *heads, causal=False, dropout=own.dropout.p if own.training else 0)
        states = _added(layer.attention.output, attended.flatten(1), states)
        states = _added(layer.output, _GELU(layer.intermediate.dense(states)), states)
    return states


def _added(output: Any, values: Tensor, states: Tensor) -> Tensor:
    return output.LayerNorm(states + dropout(output.dense(values), output.dropout.p, output.training))
