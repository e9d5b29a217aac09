"""Running a Hugging Face encoder on ragged tokens. On a CPU, BERT and its copies skip the padding and use kernels."""

from typing import Any

from torch import Tensor

import jagline as jl
from jagline.nn._cpu_attention import attend
from jagline.nn._cpu_math import GELU, suits_kernels
from jagline.nn._dropout import dropout

_LIKE_BERT = ("bert", "roberta", "xlm-roberta", "camembert")  # they differ in their embeddings alone
_GELU = GELU()


def token_states(encoder: Any, inputs: dict[str, Tensor], rows: jl.Ragged) -> Tensor:
    """The last layer's state of each token of `rows`. `inputs` has their padded ids, and perhaps their segment ids."""
    config, mask = encoder.config, rows.mask
    is_bert = config.model_type in _LIKE_BERT and config.hidden_act == "gelu" and not config.is_decoder
    if not (is_bert and suits_kernels(encoder.embeddings.LayerNorm.weight)):
        return encoder(**inputs, attention_mask=mask.long()).last_hidden_state[mask]
    states = encoder.embeddings(**inputs)[mask]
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
