"""`Source`: what a command was given to read, and how it is to be read."""

from __future__ import annotations

import os
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from jagline.formats._chunk import BadRows, Chunk, column_key
from jagline.formats._memory import MemoryRows
from jagline.formats._paths import input_files
from jagline.formats._tables import read_table
from jagline.store._store import Store
from jagline.util._errors import JaglineError
from jagline.util._messages import say_once

if TYPE_CHECKING:
    from jagline.formats._input_file import InputFile

_NAMES_SHOWN = 8


@dataclass(frozen=True, kw_only=True, eq=False)
class Source:
    """The input of a `Preprocessor`: raw files, stores, or rows in memory.

    Args:
        paths: As the user gave them. Empty for rows in memory.
        stores: The stores that `paths` name, if they do.
        options: The recipe's options or, when a run is scored, its scoring options.
        labelled: The rows are for training or evaluation, and not for prediction.
        training: The model is to learn from these rows, and not only be measured on them.
        scoring: The rows are for a trained model.
        packing: The rows are for `jagline pack`, whose store may be used for anything later.
        training_columns: In scoring, the columns of the training tables. In training, `note_columns` gathers them here.
        part: A JSON value from `HoldOut.sources`, which says which of the rows are wanted. None for all.
    """

    paths: Sequence[str] = ()
    stores: Sequence[Store] = ()
    rows: MemoryRows | None = None
    options: Any = None
    labelled: bool = True
    training: bool = False
    scoring: bool = False
    packing: bool = False
    training_columns: list[str] = field(default_factory=list)
    part: Any = None
    _first_seen_in: dict[str, str] = field(default_factory=dict, repr=False)  # a file for each column's key
    _warned: set[str] = field(default_factory=set, repr=False)

    @property
    def name(self) -> str:
        """For messages."""
        return ", ".join(self.paths) if self.rows is None else self.rows.name

    @cached_property
    def bad_rows(self) -> BadRows:
        """Skips if the options have `skip_bad_rows` set. What it skipped is reported after the encoding."""
        return BadRows(skip=getattr(self.options, "skip_bad_rows", False))

    def files(self) -> Iterator[InputFile]:
        """Each file, or one that stands for the rows in memory."""
        return input_files(self.paths) if self.rows is None else iter([self.rows.file()])

    def chunks(self, expected: Collection[str] = ()) -> Iterator[Chunk]:
        """The rows of all the files, as `read_table` gives them."""
        for file in self.files():
            yield from read_table(file, expected=expected, bad_rows=self.bad_rows)

    def note_columns(self, file: str, names: Iterable[str], *, expected: Collection[str | None]) -> None:
        """For a reader that picks a few of a table's columns, and passes over those that are not `expected`.

        Training records all the names in the run, and warns of unread ones that only later files have. Scoring takes
        an unread column for unknown, unless training had it too.
        """
        if self.scoring:
            known = set(map(column_key, self.training_columns))
            unknown = [name for name in names if name not in expected and column_key(name) not in known]
            self.check_columns(file, unknown=unknown)
            return
        first_file, late = next(iter(self._first_seen_in.values()), file), []
        for name in names:
            if column_key(name) not in self._first_seen_in:
                self._first_seen_in[column_key(name)] = file
                self.training_columns.append(name)
                if file != first_file and name not in expected:
                    late.append(name)
        if late:
            message = f"{file} has columns that {first_file} lacks: {_listed(late)}; they are not read"
            self.warn(message, kind=message)

    def check_columns(
        self,
        file: str,
        *,
        missing: Collection[str] = (),
        unknown: Collection[str] = (),
        stand_ins: Mapping[str, str] | None = None,
        remedy: str = "",
    ) -> None:
        """Warn once of columns that count as empty, or that are not read. With `--strict` they are an error.

        `stand_ins` has further missing columns, each with the one that is read in its place. `remedy` says how to have
        an unknown column read.
        """
        problems = [
            (f"{file} lacks {name!r}", f"{other!r} is read in its place") for name, other in (stand_ins or {}).items()
        ]
        if missing:
            problems.append((f"{file} lacks {_listed(missing)}", "they are taken as empty"))
        if unknown:
            problems.append(
                (
                    f"{file} has columns that the model does not know: {_listed(unknown)}",
                    f"they are not read ({remedy})" if remedy else "they are not read",
                )
            )
        if problems and getattr(self.options, "strict", False):
            found = "; ".join(problem for problem, _ in problems)
            raise JaglineError(f"{found}. Correct the columns, or leave out --strict")
        for problem, consequence in problems:
            self.warn(f"{problem}; {consequence}", kind=problem.removeprefix(file))

    def _again(self) -> Source:
        """For one more pass over the rows, whose bad ones must not be counted twice."""
        return replace(self)

    def warn(self, message: str, kind: str) -> None:
        """Give one warning of each `kind`. For rows in memory it is a Python warning, once for a loaded model."""
        if kind in self._warned:
            return
        self._warned.add(kind)
        if self.rows is None:
            say_once(f"warning: {message}", topic=kind)
        else:  # a service prints nothing of its own, and Python's warnings can be filtered or logged
            warnings.warn(message, stacklevel=2)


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
