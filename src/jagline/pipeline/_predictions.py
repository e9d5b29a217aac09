"""Writing what `predict` gives: one file, or a folder with a file for each part of the input."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from itertools import chain
from pathlib import Path

import pyarrow as pa

from jagline.formats import write_table
from jagline.pipeline._scorer import Scorer
from jagline.pipeline._streams import in_groups
from jagline.remote import _objects
from jagline.remote._copies import output_at
from jagline.util._errors import JaglineError
from jagline.util._files import (
    explaining_os_errors,
    files_in,
    refuse_input,
    refuse_strangers,
    remove_empty_folders,
    remove_files,
    sweep,
)

_DONE = "_SUCCESS"  # as Spark and Hadoop mark a folder that is complete
_NEW = ".predictions.partial"  # new parts wait here until all are written, so a failure leaves the earlier ones
_PART = re.compile(r"predictions-[0-9]{6,}\.(csv|jsonl|parquet)")


def write_predictions(scorer: Scorer, paths: Sequence[str], out: str) -> int:
    """Every worker calls this. Returns the number of rows, to worker 0."""
    if out.endswith(("/", os.sep)):
        return _write_parts(scorer, paths, out.rstrip("/" + os.sep))

    def tables() -> Iterator[pa.Table]:  # not begun until the file is known to be writable
        yield from in_groups(scorer.predict(scorer._encode(paths, streamed=True)))

    return sum(map(len, tables())) if scorer._team.rank else write_table(out, tables())


def _write_parts(scorer: Scorer, paths: Sequence[str], folder: str) -> int:
    """The parts' names sort in input order. They are Parquet, unless the folder's name ends in another format's."""
    suffix = ending if (ending := Path(folder).suffix.lower()) in (".csv", ".jsonl") else ".parquet"
    encoded, team, rows = scorer._encode(paths, streamed=True), scorer._team, dict[str, int]()
    with team.agreeing():
        if team.rank == 0:
            refuse_input(_objects.as_url(folder) or Path(folder))
            if not _objects.as_url(folder):
                sweep(Path(folder))
            names = _names_in(folder)
            refuse_strangers(folder, [name for name in names if not _objects.is_leftover(name)], _is_own, "predictions")
            _remove(folder, [name for name in names if name.startswith(f"{_NEW}/")])

    def write(number: int, tables: Iterable[pa.Table]) -> None:
        name = f"predictions-{number:06}{suffix}"
        rows[name] = write_table(f"{folder}/{_NEW}/{name}", in_groups(tables))

    if (parts := encoded._parts) is None:
        write(0, scorer.predict(encoded))
    else:
        with parts.working():
            for number in parts.own:
                (one := copy(parts)).own = [number]
                if (first := next(tables := scorer._tables(replace(encoded, _parts=one)), None)) is not None:
                    write(number, chain([first], tables))
    rows = {name: count for own in team.collected(rows) for name, count in own.items()}
    if team.rank == 0:
        if missing := rows.keys() - set(_names_in(f"{folder}/{_NEW}")):
            raise JaglineError(
                f"{folder} lacks {min(missing)}, which another worker wrote; name a folder that all the workers share, "
                "or one file"
            )
        _publish(folder, sorted(rows))
    return sum(rows.values())


def _names_in(folder: str) -> list[str]:
    if url := _objects.as_url(folder):
        return list(_objects.files_under(url))
    with explaining_os_errors(f"write {folder}"):
        if Path(folder).is_file():
            raise JaglineError(f"cannot write the folder {folder}, which is a file; remove it, or choose another name")
        return files_in(Path(folder)) if Path(folder).exists() else []


def _publish(folder: str, names: list[str]) -> None:
    """Replace the earlier parts. The mark goes first and comes last, so that a mixture never passes for a whole."""
    _remove(folder, sorted(filter(_is_own, _names_in(folder))))
    if url := _objects.as_url(folder):
        for name in names:
            _objects.move(f"{url}/{_NEW}/{name}", f"{url}/{name}")
    else:
        with explaining_os_errors(f"write {folder}"):
            for name in names:
                Path(folder, _NEW, name).replace(Path(folder, name))
        remove_empty_folders(Path(folder), [f"{_NEW}/{name}" for name in names])
    with output_at(f"{folder}/{_DONE}") as done:
        done.touch()


def _remove(folder: str, names: list[str]) -> None:
    if url := _objects.as_url(folder):
        for name in names:
            _objects.delete(f"{url}/{name}")
    else:
        remove_files(Path(folder), names)


def _is_own(name: str) -> bool:
    return name == _DONE or _PART.fullmatch(name) is not None
