"""`Features`: all that is learnt from the training rows before a model sees them, and packing by it."""

import hashlib
import json
import textwrap
import uuid
from collections import Counter, deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from contextvars import copy_context
from dataclasses import asdict
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar, cast, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import safetensors.numpy

import jagline as jl
from jagline.formats import BadRows, InputFile
from jagline.recipes import read_versioned, write_json
from jagline.recipes.ctr._encode import Encoder
from jagline.recipes.ctr._feature_index import FieldLookup
from jagline.recipes.ctr._fitting import Tally, find_schema
from jagline.recipes.ctr._holdout import Keep
from jagline.recipes.ctr._inputs import Inputs
from jagline.recipes.ctr._rows import BLOCK_BYTES, Paths, RowReader, Rows
from jagline.recipes.ctr._schema import SPARSE_FORMATS, Kind, Schema
from jagline.recipes.ctr._spool import Spool

__all__ = ["Features", "Inputs", "Keep"]

T = TypeVar("T")

_VERSION = 1
_DESCRIPTION, _ARRAYS = "features.json", "features.safetensors"
_NAMES_SHOWN = 60
_BATCHES_AHEAD = 3


class Features:
    """Turns raw click logs into stores of `index`, `field` and `value` lists. Made by `fit_and_pack` or `load`.

    Wherever it is taken, `keep` picks one side of a hold-out: `("valid", 0.1)` a tenth of the rows, and
    `("train", 0.1)` the other nine tenths.
    """

    def __init__(self, encoder: Encoder, *, skip_bad_rows: bool) -> None:
        self._encoder = encoder
        self._schema = encoder.schema
        self._skip_bad_rows = skip_bad_rows

    @classmethod
    def fit_and_pack(
        cls,
        paths: Paths,
        inputs: Inputs,
        out: str | PathLike[str],
        keep: Keep = None,
        *,
        overwrite: bool = False,
        block_bytes: int = BLOCK_BYTES,
    ) -> tuple["Features", jl.Store]:
        """Settle the columns' kinds, the buckets and the vocabulary, and pack the rows by them, parsing them once."""
        schema, lookup = find_schema(paths, inputs, keep)
        bad_rows = BadRows(skip=inputs.skip_bad_rows)
        pieces = RowReader(schema, bad_rows, need_label=True, block_bytes=block_bytes).read(paths, keep)
        with Spool() as spool:
            tally = Tally(schema, lookup, inputs)
            with closing(_ahead(pieces)) as parsed:
                for rows in parsed:
                    spool.record(tally.add(rows))
            encoder, keys = tally.encoder(), tally.keys()
            del tally  # its table may take gigabytes
            features, by_position = cls(encoder, skip_bad_rows=bad_rows.skip), encoder.for_positions(keys)
            return features, features._write(spool.replay(), by_position, out, bad_rows, overwrite=overwrite)

    def pack(
        self,
        paths: Paths,
        out: str | PathLike[str],
        *,
        need_label: bool,
        keep: Keep = None,
        skip_bad_rows: bool | None = None,
        overwrite: bool = False,
        block_bytes: int = BLOCK_BYTES,
    ) -> jl.Store:
        """Encode files as a store, with `label` if it is needed, else with the table's `id` if it has one.

        By default labelled rows are skipped if bad training rows were, and rows to be scored never are, since scores
        must line up with their input.
        """
        bad_rows = BadRows(skip=self._skip_bad_rows and need_label if skip_bad_rows is None else skip_bad_rows)
        reader = RowReader(self._schema, bad_rows, need_label=need_label, block_bytes=block_bytes)
        return self._write(reader.read(paths, keep), self._encoder, out, bad_rows, overwrite=overwrite)

    def encode(self, file: InputFile, *, skip_bad_rows: bool) -> list[pa.RecordBatch]:
        """The rows that `pack` would write for prediction, in memory."""
        reader = RowReader(self._schema, BadRows(skip=skip_bad_rows), need_label=False)
        return [self._encoder.encode(rows, Counter()) for rows in reader.read(cast(Paths, [file]), None)]

    def _write(
        self, pieces: Iterable[Rows], encoder: Encoder, out: str | PathLike[str], bad_rows: BadRows, *, overwrite: bool
    ) -> jl.Store:
        metadata: dict[str, Any] = {"recipe": "ctr", "features": self.fingerprint}

        def batches() -> Iterator[pa.RecordBatch]:
            unknown: Counter[str] = Counter()
            counts = metadata["counts"] = {"rows": 0, "clicks": 0}
            for batch in _ahead(encoder.encode(rows, unknown) for rows in pieces):
                counts["rows"] += len(batch)
                if "label" in batch.schema.names:
                    counts["clicks"] += pc.sum(batch["label"]).as_py() or 0
                yield batch
            metadata["unknown"] = dict.fromkeys(self.fields, 0) | +unknown
            bad_rows.report()

        return jl.write(out, batches(), metadata=metadata, overwrite=overwrite)

    @property
    def table_rows(self) -> int:
        return self._encoder.table_rows

    @property
    def fields(self) -> list[str]:
        return [field.name for field in self._schema.fields]

    @property
    def one_per_field(self) -> bool:
        """Whether every encoded row has one entry for each field, in order. Then `index` alone is stored."""
        return all(field.kind != "multi-valued" for field in self._schema.fields)

    @property
    def separators(self) -> dict[str, str]:
        """What parts the items of each multi-valued field."""
        return {field.name: field.separator for field in self._schema.fields if field.kind == "multi-valued"}

    @property
    def is_sparse(self) -> bool:
        return self._schema.format in SPARSE_FORMATS

    @property
    def has_group(self) -> bool:
        return self._schema.group is not None

    @cached_property
    def fingerprint(self) -> str:
        """Equal for two `Features` that encode every file alike."""
        digest = hashlib.sha256(json.dumps(self._description(self._schema.essence()), sort_keys=True).encode())
        for array in self._arrays().values():
            digest.update(len(array).to_bytes(8, "little"))
            digest.update(array.data)
        return digest.hexdigest()[:32]

    def describe(self) -> str:
        """What was made of the input, and how to correct it."""
        schema, encoder = self._schema, self._encoder
        ids = f"ids hashed into {encoder.hash_buckets:,} rows" if encoder.hash_buckets else ""
        count = f"{len(schema.fields)} field{'s' * (len(schema.fields) > 1)}"
        lines = [f"format {schema.format}: {count}, {ids or f'{len(encoder.vocabulary):,} ids in the vocabulary'}"]
        if schema.format in SPARSE_FORMATS:
            lines += [_listing("group", [schema.group])] if schema.group else []
            if schema.format == "feed" and len(schema.fields) == 1:
                lines.append("  to give the features their fields, pass --feature-index FILE")
            return "\n".join([*lines, "  if the format is wrong, pass --format"])
        listings = {"label": [schema.label], "group": [schema.group] if schema.group else []}
        for kind in get_args(Kind):
            listings[kind] = [
                f"{field.name} (split at {field.separator!r})" if kind == "multi-valued" else field.name
                for field in schema.fields
                if field.kind == kind
            ]
        listings["ignored"] = [f"{name} ({reason})" for name, reason in schema.ignored.items()]
        lines += [_listing(title, names) for title, names in listings.items() if names]
        return "\n".join([*lines, "  to correct this: --label, --numeric, --categorical, --multi-valued, --ignore"])

    def save(self, folder: str | PathLike[str]) -> None:
        """Add `features.json` and `features.safetensors` to a folder."""
        folder = Path(folder)
        unfinished = folder / f".{uuid.uuid4().hex}.partial"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            unfinished.write_bytes(safetensors.numpy.save(self._arrays()))
            unfinished.replace(folder / _ARRAYS)
        except OSError as error:
            raise jl.JaglineError(f"cannot write {folder / _ARRAYS}: {error.strerror or error}") from error
        header = {"format": "jagline-ctr-features", "version": _VERSION, "fingerprint": self.fingerprint}
        write_json(folder / _DESCRIPTION, header | self._description(self._schema))

    @classmethod
    def load(cls, folder: str | PathLike[str]) -> "Features":
        folder = Path(folder)
        content = read_versioned(folder / _DESCRIPTION, "ctr-features", _VERSION)
        damaged = f"{_DESCRIPTION} or {_ARRAYS} in {folder} is missing or damaged; restore it, or train again"
        try:
            arrays = safetensors.numpy.load_file(folder / _ARRAYS)
            encoder = Encoder(
                schema=Schema.from_json(content["schema"]),
                edges=content["edges"],
                vocabulary=arrays["vocabulary"],
                hash_buckets=content["hash_buckets"],
                lookup=FieldLookup(arrays["lookup_numbers"], arrays["lookup_fields"]),
            )
            features = cls(encoder, skip_bad_rows=content["skip_bad_rows"])
            if features.fingerprint == content["fingerprint"]:
                return features
        except (OSError, KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
            raise jl.JaglineError(damaged) from error
        raise jl.JaglineError(damaged)

    def _description(self, schema: Schema) -> dict[str, Any]:
        return {
            "schema": asdict(schema),
            "edges": self._encoder.edges,
            "hash_buckets": self._encoder.hash_buckets,
            "skip_bad_rows": self._skip_bad_rows,
        }

    def _arrays(self) -> dict[str, np.ndarray]:
        lookup = self._encoder.lookup
        return {
            "vocabulary": self._encoder.vocabulary,
            "lookup_numbers": lookup.numbers,
            "lookup_fields": lookup.fields,
        }


def _ahead(items: Iterator[T]) -> Generator[T, None, None]:
    """Another thread makes the next items while the caller works on this one."""
    make_next = partial(copy_context().run, lambda: next(items, None))  # messages heed the caller's context
    with ThreadPoolExecutor(1, "jagline-ctr") as thread:
        coming = deque(thread.submit(make_next) for _ in range(_BATCHES_AHEAD))
        while (item := coming.popleft().result()) is not None:
            coming.append(thread.submit(make_next))
            yield item


def _listing(title: str, names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    text = ", ".join(names[:_NAMES_SHOWN]) + more
    return textwrap.fill(text, 100, initial_indent=f"  {title + ':':14}", subsequent_indent=" " * 16)
