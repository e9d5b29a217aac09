"""From each node's tokens to one vector."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

import jagline as jl
from jagline.recipes._encoders import Encoder

_GROUP_TOKENS = 4096
_GROUP_PADDING = 48  # about what one more call of the encoder costs, in tokens


class NodeReader(nn.Module):
    """The means of the encoder's outputs over a node's sentence and over the rest of its text, side by side.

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
        vectors = [self._read(tokens[order[group]], splits[order[group]]) for group in like_lengths(lengths.tolist())]
        return torch.cat(vectors).index_select(0, order.argsort())

    def _read(self, tokens: jl.Ragged, splits: Tensor) -> Tensor:
        return self.read(tokens.padded(self._padding).long(), tokens.mask, splits)

    def read(self, ids: Tensor, real: Tensor, splits: Tensor) -> Tensor:
        """From padded tokens, where `real` is true on those that are not padding."""
        second = real & (torch.arange(real.shape[1], device=real.device) >= splits[:, None])
        states = self.encoder(
            input_ids=ids,
            attention_mask=real.long(),
            **({"token_type_ids": second.long()} if self._has_segments else {}),
        ).last_hidden_state
        parts = torch.stack([real & ~second, second], 1).to(states.dtype)  # [nodes, 2, tokens]
        return (parts / parts.sum(2, keepdim=True).clamp(min=1) @ states).flatten(1)


def like_lengths(lengths: list[int]) -> Iterator[slice]:
    """Cut rising lengths into runs that need little padding."""
    start = total = 0
    for index, length in enumerate(lengths):
        padded = (index - start) * length
        if index > start and (padded - total > _GROUP_PADDING or padded + length > _GROUP_TOKENS):
            yield slice(start, index)
            start, total = index, 0
        total += length
    yield slice(start, len(lengths))
