"""The schema, from the options and the first rows: the format, the labels, and what each other column is."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np

from jagline.features._feature_index import UNLISTED, FieldLookup, read_feature_index
from jagline.features._kinds import flagged_field, guessed_fields, useless
from jagline.features._labels import settle_label
from jagline.features._options import FeatureOptions, split_names
from jagline.features._rows import no_rows
from jagline.features._samples import ColumnSample, late_samples, take_samples
from jagline.features._schema import (
    CRITEO_CATEGORIES,
    CRITEO_COLUMNS,
    CRITEO_COUNTS,
    LABEL_NAMES,
    SPARSE_FORMATS,
    Field,
    Label,
    Schema,
    by_position,
)
from jagline.features._times import ordering_column, time_fields
from jagline.formats import Chunk
from jagline.formats._chunk import column_key
from jagline.formats._raw_input import Source
from jagline.formats._sparse import sparse_format
from jagline.util._errors import JaglineError

_CRITEO_FIELDS = {column_key(name): Field(name, "numeric") for name in CRITEO_COUNTS} | {
    column_key(name): Field(name, "categorical") for name in CRITEO_CATEGORIES
}
_LAST_KINDS = {"vector": 1, "history": 2}


def infer_schema(source: Source, options: FeatureOptions) -> tuple[Schema, FieldLookup]:
    """The fields of libffm rows are known only once all the rows have been read."""
    format = _sparse_format(source) if options.format == "auto" else options.format
    if options.feature_index and format != "feed":
        raise JaglineError("--feature-index is for feed rows; leave it out, or pass --format feed if these are such")
    if format in SPARSE_FORMATS:
        return _sparse_schema(format, options)
    chunks = source.chunks([*split_names(options.label or ""), *chain(*options._column_flags().values())])
    if (first := next(chunks, None)) is None:
        raise no_rows(source)
    return _Table(first, chunks, options).schema(), FieldLookup.empty()


def _sparse_format(source: Source) -> str:
    """The format of the first file that has any content, or "auto" if it is a table."""
    for file in source.files() if source.rows is None else ():
        with file.open() as stream:
            if any(piece.strip() for piece in iter(partial(stream.read, 1 << 16), b"")):
                return sparse_format(file) or "auto"
    return "auto"


def _sparse_schema(format: str, options: FeatureOptions) -> tuple[Schema, FieldLookup]:
    single = {"--label": options.label, "--weight": options.weight, "--time-column": options.time_column}
    for flag, named in (options._column_flags() | single).items():
        if named:
            raise JaglineError(f"{flag} names a table's column, but the input is {format} rows; leave it out")
    group = "user" if format == "feed" else "qid"
    if options.group and column_key(options.group) != group:
        raise JaglineError(f"{format} rows can be grouped by {group} alone, not by --group {options.group}")
    names, lookup = ["features"], FieldLookup(np.zeros(1, np.uint64), np.zeros(1, np.int16))
    if options.feature_index:
        names, lookup = read_feature_index(options.feature_index)
        names.append(UNLISTED)
    elif format == "feed":
        lookup = FieldLookup.empty()
    label = (
        settle_label(format, ColumnSample("label", numbers=1), options.positive) if options.positive else Label("label")
    )
    grouped = format == "feed" or options.group
    schema = Schema(format=format, fields=tuple(map(Field, names)), labels=(label,), group=group if grouped else None)
    return schema, lookup


class _Table:
    """A table's first rows, with the user's names for its columns turned into the file's own."""

    def __init__(self, first: Chunk, rest: Iterator[Chunk], options: FeatureOptions) -> None:
        self._options, self._file = options, first.file
        self._criteo = options.format == "criteo" or (options.format == "auto" and _is_criteo(first, options.label))
        self._has_names = self._criteo or first.has_header
        self._positions = CRITEO_COLUMNS if self._criteo else () if first.has_header else tuple(first.columns)
        named = partial(by_position, positions=self._positions, labels=["label"], criteo=self._criteo, labelled=True)
        first, flags = named(first), options._column_flags()
        chunks = chain([first], map(named, rest))
        keys = {flag: {column_key(first.find(name) or name) for name in names} for flag, names in flags.items()}
        unread = keys["--ignore"] - {column_key(first.find(options.time_column or "") or "")}
        if self._criteo and not options.label:
            unread = unread | (_CRITEO_FIELDS.keys() - set(chain(*keys.values())))
        self._samples = take_samples(lambda: chunks, unread)
        if first.has_optional_keys:
            late = [
                name for name in chain(*flags.values()) if column_key(first.find(name) or name) not in self._samples
            ]
            self._samples |= late_samples(chunks, late)
        columns = {sample.name: sample.rows[:0] for sample in self._samples.values()}
        self._header = replace(first, columns=columns, has_header=True)

    def schema(self) -> Schema:
        options, labels = self._options, self._labels()
        weight, group = self._named(options.weight, "--weight"), self._named(options.group, "--group")
        untimed = (options.time_column or "").lower() == "none" and not self._header.find("none")
        time = None if untimed else self._named(options.time_column, "--time-column")
        flags = self._flags([label.name for label in labels], weight)
        fields: list[Field] = []
        ignored = {}
        # By name, so that the order of the file's columns makes no difference.
        for key in sorted(self._samples, key=lambda key: re.sub(r"[0-9]+", lambda digits: digits[0].zfill(12), key)):
            sample = self._samples[key]
            flag = flags.get(sample.name)
            if flag in ("--label", "--weight"):
                continue
            if flag == "--ignore":
                ignored[sample.name] = "by --ignore"
            elif flag:
                fields.append(flagged_field(sample, flag, self._items.get(sample.name)))
            elif sample.name == time:
                fields += time_fields(sample, named=True, time_format=options.time_format)
            elif self._criteo and key in _CRITEO_FIELDS:
                fields.append(_CRITEO_FIELDS[key])
            elif reason := useless(sample):
                ignored[sample.name] = reason
            else:
                fields += guessed_fields(sample)
        if not fields:
            raise JaglineError(f"{self._file} has no column to learn from besides the label {labels[0].name!r}")
        if options.time_format and time is None:
            raise JaglineError("--time-format is that of --time-column; name the column too")
        if not untimed and time is None:
            time = ordering_column(fields)
        return Schema(
            format="criteo" if self._criteo else "table",
            fields=tuple(sorted(fields, key=lambda each: _LAST_KINDS.get(each.kind, 0))),
            labels=labels,
            group=group,
            weight=weight,
            time=time,
            time_format=self._time_format(time, fields),
            positions=self._positions,
            ignored=ignored,
        )

    def _time_format(self, time: str | None, fields: list[Field]) -> str | None:
        """The column that orders the rows may be no feature."""
        own = [each for each in fields if each.name == time and each.kind == "time"]
        if time is not None and not own:
            own = time_fields(self._samples[column_key(time)], named=True, time_format=self._options.time_format)
        return own[0].time_format if own else None

    def _named(self, name: str | None, flag: str) -> str | None:
        return self._header.require(name, remedy=f"Correct {flag}") if name else None

    @property
    def _items(self) -> dict[str | None, str | None]:
        pairs = self._options._histories().items()
        return {self._named(history, "--history"): self._named(item, "--history") for history, item in pairs}

    def _flags(self, labels: list[str], weight: str | None) -> dict[str | None, str]:
        """The flag that decides each column, where one does."""
        named = {
            flag: [self._named(name, flag) for name in names] for flag, names in self._options._column_flags().items()
        }
        named["--categorical"] += self._items.values()
        for name in self._items.keys() & self._items.values():
            raise JaglineError(f"--history takes the column of a history and that of its item, and {name!r} is both")
        flags: dict[str | None, str] = {}
        for flag, names in ({"--label": labels, "--weight": [weight] if weight else []} | named).items():
            for name in names:
                if flags.setdefault(name, flag) != flag:
                    second = (
                        "--history, as its item" if flag == "--categorical" and name in self._items.values() else flag
                    )
                    raise JaglineError(f"{name!r} is named by both {flags[name]} and {second}; keep one")
        return flags

    def _labels(self) -> tuple[Label, ...]:
        names, given = self._label_names(), self._options.positive
        positives = [given] * len(names) if given is None or len(names) == 1 else given.split(",")
        if len(positives) != len(names):
            raise JaglineError(
                f"--positive needs a value for each of the {len(names)} labels, with commas between; leave a value "
                "empty where a label is 0/1, as in --positive 'high,'"
            )
        pairs = zip(names, positives, strict=True)
        return tuple(settle_label(self._file, self._samples[column_key(name)], positive) for name, positive in pairs)

    def _label_names(self) -> list[str]:
        header, given = self._header, self._options.label
        if given:
            names = [given] if header.find(given) else split_names(given)
            return list(dict.fromkeys(header.require(name, remedy="Correct --label") for name in names))
        if found := header.find(*LABEL_NAMES):
            return [found]
        if not self._has_names:
            raise JaglineError(
                f"{header.file} is not in a known format, and seems to have no header line; name its columns with "
                f"--columns, or the label's column with --label, from column_1 to column_{len(header.columns)}"
            )
        return [header.require(*LABEL_NAMES[:2], "target", remedy="Name the column to predict with --label")]


def _is_criteo(chunk: Chunk, label: str | None) -> bool:
    if chunk.has_header:
        return all(chunk.find(name) for name in CRITEO_COLUMNS[1:])
    if label not in (None, "label") or len(chunk.columns) not in (39, 40, 41):
        return False
    # Columns 2 to 13 are counts whether or not the label is there.
    return sum(not chunk.is_number(name)[1][0] for name in list(chunk.columns)[1:13]) > 6
