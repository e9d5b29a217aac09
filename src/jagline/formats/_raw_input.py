"""`Source`: what a command was given to read, and how it is to be read."""

from __future__ import annotations

import os
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pyarrow as pa

from jagline.formats._chunk import BadRows, Chunk, column_key
from jagline.formats._keys import hash_integers
from jagline.formats._memory import MemoryRows
from jagline.formats._paths import input_files, opened_files
from jagline.formats._tables import read_table
from jagline.store._columns import safe_to_take
from jagline.store._store import Store
from jagline.util._errors import JaglineError
from jagline.util._messages import say_once

if TYPE_CHECKING:
    from jagline.formats._input_file import InputFile
    from jagline.formats._pieces import Pieces

Purpose = Literal["train", "validate", "evaluate", "predict", "pack"]
_NAMES_SHOWN = 8


@dataclass
class TrainingColumns:
    """The columns of the training tables. Training gathers them, the run keeps them, and scoring compares with them.

    Args:
        names: Those that `Source.note_columns` was given.
        optional: Those that some training file or JSON row lacked, as `column_key` spells them.
    """

    names: list[str] = field(default_factory=list)
    optional: list[str] = field(default_factory=list)
    _first_seen_in: dict[str, str] = field(default_factory=dict, repr=False)  # a file for each key of `names`
    _always: set[str] | None = field(default=None, repr=False)

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def add(self, file: str, names: Iterable[str]) -> tuple[str, list[str]]:
        """Record a file's columns. Returns the first file, and the columns that are new after that file."""
        first, late = next(iter(self._first_seen_in.values()), file), []
        for name in names:
            if column_key(name) not in self._first_seen_in:
                self._first_seen_in[column_key(name)] = file
                self.names.append(name)
                late.append(name)
        return first, [] if file == first else late

    def find_optional(self, chunk: Chunk) -> None:
        if chunk.has_header:
            in_every_row = getattr(chunk.columns, "in_every_row", chunk.columns)  # JSON rows may leave out keys
            self.note(set(map(column_key, chunk.columns)), set(map(column_key, in_every_row)))

    def note(self, some: set[str], every: set[str]) -> None:
        """Record further rows, by the columns that `some` of them have and that `every` one has."""
        before = some if self._always is None else self._always
        self._always = before & every
        self.optional[:] = sorted((before | some | set(self.optional)) - self._always)

    @property
    def seen(self) -> list[list[str]] | None:
        """What to `note` elsewhere of the rows so far, if any had a header."""
        return None if self._always is None else [[*self._always, *self.optional], list(self._always)]


@dataclass(eq=False)
class RowShare:
    """One side of a random division of raw rows: about `share` of them are `held_out`, and the others are not.

    A row is drawn by its file's number and its line, so that every pass over the files divides them alike.
    """

    share: float
    held_out: bool
    whole_files: bool = False
    listed: bool = field(default=False, init=False)
    """Whether the files were asked for."""
    drawn: bool = field(default=False, init=False)
    """Whether a reader has divided any rows. One that takes a file's bytes does not."""
    kept: bool = field(default=False, init=False)
    """Whether any of those rows were on this side."""

    def has(self, numbers: np.ndarray, seed: int = 0) -> np.ndarray:
        mask = (hash_integers(numbers.astype(np.uint64), seed).view(np.uint64) / 2.0**64 < self.share) == self.held_out
        self.drawn, self.kept = True, self.kept or bool(mask.any())
        return mask


@dataclass(frozen=True, kw_only=True, eq=False)
class Source:
    """The input of a `Preprocessor`: raw files, stores, or rows in memory.

    Attributes:
        paths: As the user gave them. Empty for rows in memory.
        options: The recipe's options or, when a run is scored, its scoring options.
        purpose: A model is to "train" on the rows, or to "validate" or test its training on them; a trained one is to
            "evaluate" or "predict" them; or `jagline pack` is to "pack" them, for any later use.
        part: A JSON value from `HoldOut.sources`, which says which of the rows are wanted. None for all.
    """

    paths: Sequence[str] = ()
    stores: Sequence[Store] = ()  # those that `paths` name, if they do
    rows: MemoryRows | None = None
    options: Any = None
    purpose: Purpose = "train"
    training_columns: TrainingColumns = field(default_factory=TrainingColumns)
    part: Any = None
    _pieces: Pieces | None = None  # those of the files' rows that are read, if not all
    _matches: list[Any] | None = None  # in a part: where its reader leaves the counts of side tables' matches
    _team: Any = None  # the `Team` whose workers all pack this source
    _upload: Any = None  # the `Upload` of their shards, if they go to object storage
    _of_all_parts: dict[str, Any] = field(default_factory=dict, repr=False)  # what need be found out only once
    _share: RowShare | None = None
    _left_out: Mapping[str, set[int]] | None = None  # for `compare`: each file's lines that are not to be read
    _warned: set[str] = field(default_factory=set, repr=False)

    @property
    def name(self) -> str:
        """For messages."""
        return ", ".join(self.paths) if self.rows is None else self.rows.name

    @property
    def labelled(self) -> bool:
        """Whether the rows must have labels, as they must for all but prediction."""
        return self.purpose != "predict"

    @property
    def scoring(self) -> bool:
        """Whether the rows are for a trained model."""
        return self.purpose in ("evaluate", "predict")

    @cached_property
    def bad_rows(self) -> BadRows:
        """Skips if the options have `skip_bad_rows` set. What it skipped is reported after the encoding."""
        bad_rows = BadRows(skip=getattr(self.options, "skip_bad_rows", False))
        bad_rows._has_option = hasattr(self.options, "skip_bad_rows")
        bad_rows._keeps_lines = self._left_out is not None
        return bad_rows

    def files(self) -> Iterator[InputFile]:
        """Each file, or one that stands for the rows in memory."""
        if self.rows is not None:
            yield self.rows.file()
            return
        if share := self._share:
            share.listed = True
        some = self._pieces and opened_files([(each.number, each.listed, each.span) for each in self._pieces])
        for number, file in enumerate(some or input_files(self.paths)):
            if self.scoring:
                file._each_chunk = self._without_left_out if self._left_out else None
            else:
                file._each_chunk = partial(self._training_chunk, number)
            if share is None or not share.whole_files or share.has(np.array([number]))[0]:
                yield file

    def chunks(self, expected: Collection[str] = ()) -> Iterator[Chunk]:
        """The rows of all the files, as `read_table` gives them."""
        for file in self.files():
            yield from read_table(file, expected=expected, bad_rows=self.bad_rows)

    def note_columns(self, chunk: Chunk, names: Iterable[str], *, expected: Collection[str | None]) -> None:
        """For a reader that picks a few of a table's columns, and passes over those that are not `expected`.

        Training records all the names in the run, and warns of unread ones that only later files have. Scoring takes
        an unread column for unknown, unless training had it too.
        """
        if self.scoring:
            known = set(map(column_key, self.training_columns))
            unknown = [name for name in names if name not in expected and column_key(name) not in known]
            self.check_columns(chunk, unknown=unknown)
            return
        first_file, late = self.training_columns.add(chunk.file, names)
        if unread := [name for name in late if name not in expected]:
            message = f"{chunk.file} has columns that {first_file} lacks: {_listed(unread)}; they are not read"
            self.warn(message, kind=message)

    def check_columns(
        self,
        chunk: Chunk,
        *,
        missing: Collection[str] = (),
        unknown: Collection[str] = (),
        consequence: str = "they are taken as empty",
        remedy: str = "",
    ) -> None:
        """Report the columns that the model reads and the chunk's file lacks, and those that it does not know.

        Scoring refuses a file or a frame that lacks a column which training always had, unless `--allow-missing` is
        given. JSON rows and dicts may leave out any key. All else is warned of once, or is an error with `--strict`.

        Args:
            consequence: What is done without the missing columns.
            remedy: How to have an unknown column read.
        """
        allowed = getattr(self.options, "allow_missing", False)
        is_table = not chunk.has_optional_keys or (self.rows is not None and self.rows.is_frame)
        needed = [name for name in missing if column_key(name) not in self.training_columns.optional]
        if needed and self.scoring and is_table and not allowed:
            misspelt = f", and has {_listed(unknown)}, which training did not" if unknown else ""
            raise JaglineError(
                f"{chunk.file} lacks {_listed(needed)}, which training always had{misspelt}. Correct the columns, or "
                f"pass --allow-missing (in Python, allow_missing=True), with which {consequence}"
            )
        problems = {f"lacks {_listed(missing)}": consequence} if missing else {}
        if unknown:
            unread = f"they are not read ({remedy})" if remedy else "they are not read"
            problems[f"has columns that the model does not know: {_listed(unknown)}"] = unread
        if getattr(self.options, "strict", False) and (unknown or (missing and not allowed)):
            raise JaglineError(f"{chunk.file} {', and '.join(problems)}. Correct the columns, or leave out --strict")
        for problem, outcome in problems.items():
            self.warn(f"{chunk.file} {problem}; {outcome}", kind=problem)

    def _training_chunk(self, file_number: int, chunk: Chunk) -> Chunk:
        """Record a chunk's columns, and keep the rows of this source's share."""
        self.training_columns.find_optional(chunk)
        if self._share is None or self._share.whole_files:
            return chunk
        return _filtered(chunk, self._share.has(chunk.lines, file_number))

    def _without_left_out(self, chunk: Chunk) -> Chunk:
        return _filtered(chunk, ~np.isin(chunk.lines, list((self._left_out or {}).get(chunk.file, ()))))

    def _of(self, pieces: Pieces | None) -> Source:
        """A part that `divided` gave, with its own count of bad rows and columns. A `_share` needs all the files."""
        columns = self.training_columns if self.scoring else TrainingColumns()
        part = replace(self, _pieces=pieces, _matches=[], training_columns=columns)
        part.bad_rows.skip, part.bad_rows._lines = self.bad_rows.skip, self.bad_rows._lines
        return part

    def _again(self) -> Source:
        """For one more pass over the rows, whose bad ones must not be counted twice."""
        return replace(self, _share=self._share and replace(self._share))

    @contextmanager
    def _dividing(self, *, must_read: bool) -> Iterator[None]:
        """Around a pass over the rows. Refuses a share that has no rows, or that the reader has gone around."""
        share = self._share
        try:
            yield
        except JaglineError:
            if share is None or not share.drawn or share.kept:  # otherwise the cause is that there were no rows
                raise
        if share is not None and not share.drawn and (must_read or share.listed):
            raise JaglineError(
                f"no rows of {self.name} can be held out, since the recipe reads them neither by source.chunks() nor "
                "by read_table or read_lines on source.files(). Pass --valid, or --epochs; if each file is one "
                "example, give the recipe a HoldOut with whole_files = True"
            )
        if share is not None and share.drawn and not share.kept:
            noun = "files" if share.whole_files else "rows"
            raise JaglineError(f"the {noun} of {self.name} are too few to hold some out; pass --valid, or --epochs")

    def warn(self, message: str, kind: str) -> None:
        """Give one warning of each `kind`. For rows in memory it is a Python warning, once for a loaded model."""
        if kind in self._warned:
            return
        self._warned.add(kind)
        if self.rows is None:
            say_once(f"warning: {message}", topic=kind)
        else:  # a service prints nothing of its own, and Python's warnings can be filtered or logged
            warnings.warn(message, stacklevel=2)


@dataclass(eq=False)
class _KeptRows(Mapping[str, pa.Array]):
    """Columns with some of their rows. Like a reader's own columns, each is built only if it is asked for."""

    columns: Mapping[str, pa.Array]
    kept: np.ndarray

    def __getitem__(self, name: str) -> pa.Array:
        return safe_to_take(self.columns[name]).filter(self.kept)

    def __iter__(self) -> Iterator[str]:
        return iter(self.columns)

    def __len__(self) -> int:
        return len(self.columns)


def _filtered(chunk: Chunk, kept: np.ndarray) -> Chunk:
    rest = replace(chunk, columns=_KeptRows(chunk.columns, kept), lines=chunk.lines[kept])
    rest.usable = chunk.usable[kept]
    return rest


def paths_or_rows(rows: Any) -> list[str] | MemoryRows:
    if isinstance(rows, Iterator):  # such as Path.glob, or a generator of dicts
        first = list(islice(rows, 1))
        rows = [*first, *rows] if first and isinstance(first[0], (str, os.PathLike)) else chain(first, rows)
    listed = rows if isinstance(rows, (list, tuple)) else [rows]
    if listed and all(isinstance(item, (str, os.PathLike, Store)) for item in listed):
        return [str(item.url or item.path) if isinstance(item, Store) else os.fspath(item) for item in listed]
    return MemoryRows(rows)


def _listed(names: Collection[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(map(repr, sorted(names)[:_NAMES_SHOWN])) + more
