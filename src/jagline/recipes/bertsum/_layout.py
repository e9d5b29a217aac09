"""How sentences become an encoder's tokens: markers, and windows."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from jagline import JaglineError
from jagline.recipes._encoders import Encoder
from jagline.util._errors import import_extra

_LARGEST_DEFAULT = 4096  # attention's memory grows with the square of this


class Windows(NamedTuple):
    sentences: list[list[int]]
    """Each sentence's tokens, markers included."""
    sizes: list[int]
    """How many sentences each window holds."""


@dataclass(frozen=True)
class Layout:
    """Each sentence is wrapped as the tokenizer wraps a whole text: `[CLS] ... [SEP]`, or `... <sep> <cls>`."""

    tokenizer_json: str
    before: tuple[int, ...]
    after: tuple[int, ...]
    marker_last: bool
    window: int

    @classmethod
    def of(cls, encoder: Encoder, max_tokens: int | None) -> "Layout":
        if not hasattr(encoder.tokenizer, "backend_tokenizer"):
            raise JaglineError(f"the encoder {encoder.source!r} has no tokenizer.json; choose one that has")
        tokenizer = _parsed(encoder.tokenizer.backend_tokenizer.to_str())
        sample = tokenizer.encode("a")
        own = [place for place, sequence in enumerate(sample.sequence_ids) if sequence is not None]
        before, after = tuple(sample.ids[: own[0]]), tuple(sample.ids[own[-1] + 1 :])
        limit = _positions(encoder)
        window = max_tokens or min(limit or _LARGEST_DEFAULT, _LARGEST_DEFAULT)
        if limit is not None and window > limit:
            raise JaglineError(
                f"--max-tokens is {window}, and the encoder takes at most {limit}; "
                "lower it, and pass --windows to read longer documents"
            )
        if window <= len(before) + len(after):
            raise JaglineError(f"--max-tokens {window} leaves no room beside a sentence's markers; raise it")
        return cls(tokenizer.to_str(), before, after, not before or encoder.tokenizer.cls_token_id in after, window)

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(f"{self.window} {self.tokenizer_json}".encode()).hexdigest()[:32]

    def fill(self, sentences: Sequence[str], *, many: bool) -> Windows:
        """Whole sentences, as far as one window or `many` hold them. Only one longer than a window is cut."""
        tokenizer = _parsed(self.tokenizer_json)
        room = self.window - len(self.before) - len(self.after)
        windows, left = Windows([], []), 0
        for sentence in sentences:
            own = tokenizer.encode(sentence, add_special_tokens=False).ids[:room]
            # Without markers, a sentence of characters that the tokenizer drops would have no vector.
            tokens = [*self.before, *own, *self.after] or [0]
            if len(tokens) > left:
                if windows.sizes and not many:
                    break
                windows.sizes.append(0)
                left = self.window
            windows.sentences.append(tokens)
            windows.sizes[-1] += 1
            left -= len(tokens)
        return windows


@cache
def _parsed(tokenizer_json: str) -> Any:
    tokenizer = import_extra("tokenizers", "bertsum").Tokenizer.from_str(tokenizer_json)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True  # "[SEP]" in a document is text
    return tokenizer


def _positions(encoder: Encoder) -> int | None:
    """The longest input, or None if positions are relative and have no limit."""
    import torch

    count = getattr(encoder.config, "max_position_embeddings", None)
    if count is None or count < 1:
        return None
    with torch.device("meta"):
        model = encoder.model(pretrained=False)
    table = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return count if padding is None else count - padding - 1  # RoBERTa's positions start after the padding id
