"""What `bertsum`, `narrative` and `classify` share: tables or prose, lists in cells, sentences and encoders."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

import jagline as jl
from jagline.features._samples import matches
from jagline.features._spelling import Spelling
from jagline.formats._chunk import Chunk, column_key, is_list
from jagline.formats._csv_layout import MAX_TITLE_ROWS, count_names
from jagline.formats._input_file import InputFile, first_lines
from jagline.formats._json import parse_json
from jagline.formats._raw_input import Source
from jagline.formats._tables import is_typed_table
from jagline.recipes._stores import saved_folder
from jagline.runs._run import HOW_TO_FINISH
from jagline.util._errors import JaglineError, import_extra

ENCODER = "encoder"  # the folder with an encoder's configuration and tokenizer, in a run or a packed store

_TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".arrow", ".feather")
_BETWEEN_CELLS = re.compile(r'\t|[,;|]"?[^\s\d"]|[^\s\d][,;|]\d')  # prose has a space after a comma, except in 1,000
_FEWEST_ROWS = 3  # fewer lines of prose may look like a table by chance
_OPENING_QUOTE = re.compile(r"(?<=\s)[\"']+\Z")
_NO_CONVERSION = "DISABLE_SAFETENSORS_CONVERSION"


def uncompressed_name(name: str) -> str:
    return re.sub(r"(?i)\.(gz|zst|bz2|xz)$", "", name)


def is_named_as_table(file: InputFile) -> bool:
    return PurePath(uncompressed_name(file.name)).suffix.lower() in _TABLE_SUFFIXES


def advice_for_prose(file: InputFile, chunk: Chunk) -> str:
    """The end of a message about a missing column, where the table may be prose that was taken for one."""
    if chunk.format != "csv" or is_named_as_table(file):
        return ""
    return ". A text file with a tab, or a comma and no space, in every line is a table; for prose, put spaces there"


def has_own_columns(source: Source) -> bool:
    """Whether scoring was given `--columns` of its own. Those of the run need not be meant for these files."""
    return source.scoring and bool(source.options.columns)


def is_table(
    file: InputFile, source: Source, texts: Sequence[str], others: Sequence[str], *, by_position: bool = False
) -> bool:
    """Whether a file is a table and not prose, which with its commas could be parsed as one too.

    The file's name decides, then the options, then a header with one of the names in `texts`. A file whose every line
    has cells is a table as well, so that unknown columns end in an error and are not read as sentences.

    Args:
        others: The names of further columns.
        by_position: The options count columns, so tables need no header.
    """
    needs_no_header = by_position or bool(file.columns)
    if is_named_as_table(file) or is_typed_table(file):
        return True
    if needs_no_header and (source.labelled or has_own_columns(source)):
        return True
    lines = [filled for line in first_lines(file).lines if (filled := line.strip()[:10_000])]
    if not lines:
        return False
    if re.match(r'(\[\s*)?\{\s*"|\[$|sep=.$', lines[0]) or (needs_no_header and "\t" in lines[0]):
        return True
    if (needs_no_header or len(lines) >= _FEWEST_ROWS) and all(map(_BETWEEN_CELLS.search, lines)):
        return True
    text_keys, all_keys = set(map(column_key, texts)), set(map(column_key, [*texts, *others]))
    for place, line in enumerate(lines[:MAX_TITLE_ROWS]):
        cells = re.split(r"[\t,;|]", line)
        may_be_header = len(cells) > 1 and line[-1] not in ".!?" and count_names(cells, text_keys)
        # Below the first line it takes two known names, since any line of prose may have one between commas.
        if may_be_header and (not place or count_names(cells, all_keys) > 1):
            return True
    return False


def with_column(chunk: Chunk, name: str, column: pa.Array) -> Chunk:
    """The chunk's rows with just this column. A row that is rejected there is rejected in `chunk` too."""
    other = replace(chunk, columns={name: column})
    other.usable = chunk.usable
    return other


def texts_or_lists(chunk: Chunk, name: str, separators: str = "") -> list[Any]:
    """Each cell as a string, or as a list of strings and of lists of strings.

    Text is a list if it is printed as one, such as `['It rained.', 'We left.']`, or if there are `separators`.
    """
    column = chunk.columns[name]
    if is_list(column.type):
        if is_list(column.type.value_type):  # spelt as the JSON reader gives a list within a list
            rows = [[_as_json(inner or []) for inner in cell or []] for cell in column.to_pylist()]
            chunk = with_column(chunk, name, pa.array(rows, pa.list_(pa.string())))
        return [list(map(_from_json, cell)) for cell in chunk.lists(name).to_pylist()]
    text = chunk.text(name)
    chunk.reject(
        matches(text, r"""(?s)^\[(\[\],?\s*)*\[['"].*\]\]$"""),
        lambda _: f"{name} is a list of lists, which text cannot hold; save the table as JSON Lines or Parquet",
        skippable=False,
    )
    listed = matches(text, "" if separators else r"""(?s)^\[['"].*['"]\]$""")
    if not listed.any():
        return text.to_pylist()
    lists = Spelling().items(with_column(chunk, name, pc.if_else(listed, text, "")), name, separators).to_pylist()
    return [items if split else cell for cell, items, split in zip(text.to_pylist(), lists, listed, strict=True)]


def _as_json(items: list[Any]) -> str:
    return json.dumps([str(item) for item in items if item is not None], ensure_ascii=False)


def _from_json(item: str) -> str | list[str]:
    if item.startswith(('["', "[]")):
        with suppress(JaglineError):
            return list(map(str, parse_json(item, "")))
    return item


def split_line(line: str, language: str) -> Iterator[str]:
    """A line's sentences, each spelt as it was."""
    pieces = import_extra("sentencex", "text").segment(language, line)
    carried = ""
    for number, piece in enumerate(pieces, 1):
        # The splitter can end a sentence with the quotation mark that opens the next.
        quote = _OPENING_QUOTE.search(piece) if number < len(pieces) else None
        end = quote.start() if quote else len(piece)
        if sentence := (carried + piece[:end]).strip():
            yield sentence
        carried = piece[end:]


def shortened(sentence: str, characters: int) -> str:
    return sentence if len(sentence) <= characters else sentence[:characters] + "…"


def refuse_if_finished(run: jl.Run, missing: str) -> None:
    """A job writes the `missing` file after its last step, and may have been stopped between the two."""
    if run.finished:
        raise JaglineError(f"{run.url or run.path} is unfinished: it has no {missing} yet. {HOW_TO_FINISH}")


class PretrainedEncoder:
    """An encoder's name on a model hub, or its folder. No code that comes with a model is ever run.

    `save` writes the configuration and the tokenizer into a run or a store. From there `load` builds the same model
    offline, and a run's own weights then fill it.
    """

    DEFAULT = "sentence-transformers/all-MiniLM-L6-v2"

    def __init__(self, source: str | Path) -> None:
        self.source = str(source)
        self._library = import_extra("transformers", "text")
        self.config = self._pretrained(self._library.AutoConfig)
        self.tokenizer = self._pretrained(self._library.AutoTokenizer)
        if len(self.tokenizer) <= len(self.tokenizer.all_special_ids):  # transformers makes one up if it finds none
            raise JaglineError(f"the encoder {self.source!r} has no vocabulary; put its tokenizer's files beside it")

    @classmethod
    def load(cls, owner: jl.Store | jl.Run) -> PretrainedEncoder:
        return cls(saved_folder(owner, ENCODER))

    def model(self, *, pretrained: bool) -> Any:
        """The encoder in float32 and in training mode, with its published weights or with random ones."""
        if not pretrained:
            return self._library.AutoModel.from_config(self.config, dtype="float32", trust_remote_code=False).train()
        with _without_bars_or_conversion(self._library.logging):
            return self._pretrained(self._library.AutoModel, dtype="float32", use_safetensors=True).train()

    def save(self, folder: Path) -> None:
        """Write the configuration and the tokenizer, without weights."""
        self.config.save_pretrained(folder / ENCODER)
        self.tokenizer.save_pretrained(folder / ENCODER)

    def _pretrained(self, kind: Any, **options: Any) -> Any:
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
def _without_bars_or_conversion(logging: Any) -> Iterator[None]:
    """Hide transformers' progress bars, and keep it from having the hub convert .bin weights, which nobody reviewed."""
    earlier, os.environ[_NO_CONVERSION] = os.environ.get(_NO_CONVERSION), "1"
    hook = logging.set_tqdm_hook(lambda bar, arguments, options: bar(*arguments, **options | {"disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(hook)
        if earlier is None:
            os.environ.pop(_NO_CONVERSION, None)
        else:
            os.environ[_NO_CONVERSION] = earlier
