"""Hugging Face encoders for recipes: fetched once, then rebuilt from the run folder alone."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jagline.formats._cache import cached
from jagline.store._store import Store
from jagline.util._errors import JaglineError, import_extra

_NO_CONVERSION = "DISABLE_SAFETENSORS_CONVERSION"


class Encoder:
    """An encoder's name on a model hub, or its folder. No code that comes with a model is ever run.

    `save` writes the configuration and the tokenizer. An `Encoder` of that folder builds the same model offline, and a
    run's own weights then fill it.
    """

    DEFAULT = "sentence-transformers/all-MiniLM-L6-v2"

    def __init__(self, source: str | Path) -> None:
        self.source = str(source)
        self._library = import_extra("transformers", "text")
        self.config = self._load(self._library.AutoConfig)
        self.tokenizer = self._load(self._library.AutoTokenizer)
        if len(self.tokenizer) <= len(self.tokenizer.all_special_ids):  # transformers makes one up if it finds none
            raise JaglineError(f"the encoder {self.source!r} has no vocabulary; put its tokenizer's files beside it")

    def model(self, *, pretrained: bool) -> Any:
        """The encoder in float32 and in training mode, with its published weights or with random ones."""
        if not pretrained:
            return self._library.AutoModel.from_config(self.config, dtype="float32", trust_remote_code=False).train()
        with _without_bars(self._library.logging), _without_conversion():
            return self._load(self._library.AutoModel, dtype="float32", use_safetensors=True).train()

    def save(self, folder: Path) -> None:
        """Write the configuration and the tokenizer, without weights."""
        self.config.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

    def saved_for(self, store: Store) -> Path:
        """What `save` writes, in the cache, for `Setup.files`. The store's rows must depend on the tokenizer."""
        settings = {"source": self.source, "config": self.config.to_json_string()}
        return cached([store.path], settings, self.save, what=f"the configuration and tokenizer of {self.source}")

    def _load(self, kind: Any, **options: Any) -> Any:
        try:
            return kind.from_pretrained(self.source, trust_remote_code=False, **options)
        except (OSError, ValueError) as error:
            reason = str(error).strip().partition("\n")[0]
            if "file named model.safetensors" in reason:
                raise JaglineError(
                    f"the encoder {self.source!r} has no safetensors weights, and other kinds can run code. If you "
                    "trust it, load it with transformers' AutoModel and AutoTokenizer, save both to one folder with "
                    "save_pretrained, and give that folder"
                ) from error
            raise JaglineError(
                f"cannot load the encoder {self.source!r}: {reason} Give a model's name on the Hugging Face hub, or a "
                "folder with its configuration, tokenizer and safetensors weights"
            ) from error


@contextmanager
def _without_conversion() -> Iterator[None]:
    """Otherwise transformers asks the hub to convert .bin weights, and loads that unreviewed revision."""
    earlier = os.environ.get(_NO_CONVERSION)
    os.environ[_NO_CONVERSION] = "1"
    try:
        yield
    finally:
        if earlier is None:
            os.environ.pop(_NO_CONVERSION, None)
        else:
            os.environ[_NO_CONVERSION] = earlier


@contextmanager
def _without_bars(logging: Any) -> Iterator[None]:
    """Hide the library's own progress bars. Those of downloads are the hub's, and stay."""
    earlier = logging.set_tqdm_hook(lambda bar, arguments, options: bar(*arguments, **options | {"disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(earlier)
