"""`Source`: what a command was given to read, and how it is to be read."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from jagline._errors import JaglineError
from jagline._messages import say
from jagline.formats._chunk import BadRows, Chunk
from jagline.formats._sources import input_files
from jagline.formats._tables import read_table

if TYPE_CHECKING:
    from jagline.formats._input_file import InputFile
    from jagline.formats._memory import MemoryRows
    from jagline.store._store import Store

_NAMES_SHOWN = 8


@dataclass(frozen=True, kw_only=True, eq=False)
class Source:
    """The input of a `Preprocessor`: raw files, stores, or rows in memory.

    Args:
        paths: As the user gave them. Empty for rows in memory.
        stores: The stores that `paths` name, if they do.
        options: The recipe's options or, when a run is scored, its scoring options.
        labelled: The rows are for training or evaluation, and not for prediction.
        scoring: The rows are for a trained model.
        part: A JSON value from `HoldOut.sources`, which says which of the rows are wanted. None for all.
    """

    paths: Sequence[str] = ()
    stores: Sequence[Store] = ()
    rows: MemoryRows | None = None
    options: Any = None
    labelled: bool = True
    scoring: bool = False
    part: Any = None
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

    def check_columns(self, file: str, *, missing: Collection[str] = (), unknown: Collection[str] = ()) -> None:
        """Warn once of columns that count as empty, or that are not read. With `--strict` they are an error."""
        problems = []
        if missing:
            problems.append((f"{file} lacks {_listed(missing)}", "they are taken as empty"))
        if unknown:
            problems.append(
                (f"{file} has columns that the model does not know: {_listed(unknown)}", "they are not read")
            )
        if problems and getattr(self.options, "strict", False):
            found = "; ".join(problem for problem, _ in problems)
            raise JaglineError(f"{found}. Correct the columns, or leave out --strict")
        for problem, consequence in problems:
            self._warn_once(f"{problem}; {consequence}", kind=problem.removeprefix(file))

    def _again(self) -> Source:
        """For one more pass over the rows, whose bad ones must not be counted twice."""
        return replace(self)

    def _warn_once(self, message: str, kind: str) -> None:
        if kind in self._warned:
            return
        self._warned.add(kind)
        if self.rows is None:
            say(f"warning: {message}")
        else:  # a service prints nothing of its own, and Python's warnings can be filtered or logged
            warnings.warn(message, stacklevel=2)


def _listed(names: Collection[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(map(repr, sorted(names)[:_NAMES_SHOWN])) + more
