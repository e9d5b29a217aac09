"""What training settles about a table from its options and first rows: its format, its target and its fields."""

import re
import textwrap
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain

import pyarrow as pa

from jagline.features._joins import Join, first_joins
from jagline.features._options import FeatureOptions, split_names
from jagline.features._samples import ColumnSample, late_samples, share, take_samples
from jagline.features._spelling import Spelling
from jagline.features._targets import Target
from jagline.features._timestamps import TimeColumn, find_time_column
from jagline.features.kinds import KINDS, Category, Field, History, IdField, Number, Time
from jagline.formats._chunk import BadRows, Chunk, column_key
from jagline.formats._query_files import QUERY_ID, SUFFIX
from jagline.formats._raw_input import Source
from jagline.formats._roles import LABEL, ROW_ID, USER
from jagline.formats._tables import read_table
from jagline.util._errors import JaglineError
from jagline.util._option_set import flag

_CRITEO_COUNTS = tuple(f"I{number}" for number in range(1, 14))
_CRITEO_COLUMNS = ("label", *_CRITEO_COUNTS, *(f"C{number}" for number in range(1, 27)))
_CRITEO_FIELDS = {
    column_key(name): Number(name=name) if name in _CRITEO_COUNTS else Category(name=name)
    for name in _CRITEO_COLUMNS[1:]
}
_PLACES = ("index", "vectors", "history")
_UNNAMED = re.compile(r"column1|unnamed:0|index|indexlevel0")
# A person comes back in later data, and so is a feature even as the group. A query's or a session's id does not.
_NAME_OF_PERSON = re.compile(
    r"(^uid|(user|customer|visitor|member|reviewer|client|account|student)(id|idx|key|name)?)$"
)
_NAME_OF_ROW = re.compile(r"(event|impression|request|row|record|log|transaction)(id|uuid)|uuid|guid")
_TITLES = {"time": "times", "numeric": "numeric", "categorical": "categorical", "multi-valued": "multi-valued"}
_TITLES |= {"vector": "vectors", "history": "histories", "number-id": "categorical", "hour": "", "weekday": ""}
_NAMES_SHOWN, _FEWEST_UNIQUE = 60, 100


@dataclass(frozen=True, kw_only=True)
class Schema:
    """All that a file is read by, in training and ever after.

    Args:
        fields: Those of `index` first, then vectors, and histories last.
        time: The column that orders the rows.
        positions: The names of the columns of a file without a header.
        ignored: Columns of the training file that are not used, and why.
        joins: The side tables, which have some of the fields' columns.
    """

    format: str
    fields: tuple[Field, ...]
    target: Target
    group: str | None = None
    group_spelling: Spelling = Spelling()
    weight: str | None = None
    time: TimeColumn | None = None
    positions: tuple[str, ...] = ()
    ignored: dict[str, str] = field(default_factory=dict)
    joins: tuple[Join, ...] = ()

    @cached_property
    def joined(self) -> dict[str, Join]:
        """The join of each column that is looked up."""
        return {name: join for join in self.joins for name in join.names}

    @cached_property
    def needed_columns(self) -> list[str]:
        """Those that the rows themselves must have, for the fields."""
        names = (self.joined[each.name].column if each.name in self.joined else each.name for each in self.fields)
        return list(dict.fromkeys(names))

    @cached_property
    def indexed(self) -> tuple[Field, ...]:
        """The fields whose table rows make up `index`."""
        return tuple(each for each in self.fields if each.place == "index")

    @cached_property
    def field_names(self) -> list[str]:
        """A column's first field has its name, and each other one its kind too."""
        names: dict[str, None] = {}
        for each in self.fields:
            names[f"{each.name} ({stored_kind(each)})" if each.name in names else each.name] = None
        return list(names)

    @cached_property
    def owners(self) -> list[int]:
        """For each field, the number of the one whose rows and ids it uses: its own, or for a history its item's."""
        items = {each.name: number for number, each in enumerate(self.indexed) if isinstance(each, IdField)}
        return [items[each.item] if isinstance(each, History) else number for number, each in enumerate(self.fields)]

    @cached_property
    def user(self) -> int | None:
        """The field of the rows' user. `USER.names` are in order of preference, so a session comes last."""
        fields = {column_key(each.name): n for n, each in enumerate(self.fields) if isinstance(each, Category)}
        return next((fields[key] for key in map(column_key, USER.names) if key in fields), None)

    def describe(self) -> list[str]:
        """What was made of each column, and how to correct it."""
        listings = {"label": [label.describe() for label in self.target.labels]}
        time = self.time and " and ".join(filter(None, (self.time.name, self.time.clock)))
        for title, name in (("weight", self.weight), ("group", self.group), ("ordered by", time)):
            listings[title] = [name] if name else []
        listings["joined"] = [join.describe() for join in self.joins]
        listings |= {title: [] for title in _TITLES.values()}
        for each in self.fields:
            listings.setdefault(_TITLES.get(each.kind, each.kind), []).append(each.describe())
        listings["ignored"] = [f"{name} ({reason})" for name, reason in self.ignored.items()]
        flags = "--label, --task, --numeric, --categorical, --multi-valued, --vector, --time-column, --ignore"
        return [*(listing(*pair) for pair in listings.items() if all(pair)), f"  to correct this: {flags}"]


def stored_kind(field: Field) -> str:
    """The kind in fields' names and in vocabularies' digests, where a number's reading as an id is a category."""
    return "categorical" if field.kind == "number-id" else field.kind


def listing(title: str, names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    text = ", ".join(names[:_NAMES_SHOWN]) + more
    return textwrap.fill(text, 100, initial_indent=f"  {title + ':':14}", subsequent_indent=" " * 16)


def infer_schema(source: Source, options: FeatureOptions, codes: Collection[str] = ()) -> Schema:
    """`codes` are columns whose first rows look like numbers, but whose later ones have shown that they are not."""
    return _FirstRows(source, options).schema(codes)


class _FirstRows:
    """A table's first rows, with the user's names for its columns turned into the file's own."""

    def __init__(self, source: Source, options: FeatureOptions) -> None:
        listed = options._listed_columns()
        expected = [*split_names(options.label or ""), *chain(*listed.values())]

        def read(bad_rows: BadRows) -> Iterator[Chunk]:
            return (
                chunk for file in source.files() for chunk in read_table(file, expected=expected, bad_rows=bad_rows)
            )

        bad_rows = BadRows(skip=options.skip_bad_rows)
        if (first := next(chunks := read(bad_rows), None)) is None:
            raise no_rows(source, bad_rows)
        self._options, self._file = options, first.file
        self._has_query_file = bool(next(source.files())._query)
        self._criteo = options.format == "criteo" or (options.format == "auto" and _is_criteo(first, options.label))
        self._has_names = self._criteo or first.has_header
        self._positions = _CRITEO_COLUMNS if self._criteo else () if first.has_header else tuple(first.columns)
        named = partial(by_position, positions=self._positions, labels=["label"], criteo=self._criteo, labelled=True)
        first, rest = named(first), map(named, chunks)
        keys = {option: {column_key(first.find(name) or name) for name in names} for option, names in listed.items()}
        unread = keys["ignore"] - {column_key(first.find(options.time_column or "") or "")}
        if self._criteo and not options.label:
            unread = unread | (_CRITEO_FIELDS.keys() - set(chain(*keys.values())))
        self._joins = first_joins(options.join, first, skip_bad_rows=options.skip_bad_rows)
        self._joined = {name: join for join in self._joins for name in join.names}
        unread -= {column_key(join.column) for join in self._joins}
        passes = [chain([first], rest)]  # the first pass goes on from the chunk that has been read
        self._samples = take_samples(lambda: passes.pop() if passes else map(named, read(BadRows(skip=True))), unread)
        if first.has_optional_keys:
            known = self._samples.keys() | map(column_key, self._joined)
            late = [name for name in chain(*listed.values()) if column_key(first.find(name) or name) not in known]
            self._samples |= late_samples(chain([first], rest), late)
        columns = {sample.name: sample.rows[:0] for sample in self._samples.values()}
        self._own_header = replace(first, columns=columns, has_header=True)
        for join in self._joins:
            for sample in join.samples(self._samples[column_key(join.column)].rows, unread):
                self._samples[column_key(sample.name)] = sample
        self._header = replace(self._own_header, columns=columns | dict.fromkeys(self._joined, pa.nulls(0)))

    def schema(self, codes: Collection[str]) -> Schema:
        options, labels = self._options, self._label_names()
        target = Target.settle(self._file, [self._samples[column_key(name)] for name in labels], options)
        weight, group = self._named(options.weight, "--weight"), self._group(target)
        self._refuse_joined("--weight", [weight])
        chosen = dict.fromkeys(codes, "categorical") | self._chosen(labels, weight)
        time = self._time_column(chosen)
        fields: list[Field] = []
        ignored = {}
        # By name, so that the order of the file's columns makes no difference.
        for key in sorted(self._samples, key=lambda key: re.sub(r"[0-9]+", lambda digits: digits[0].zfill(12), key)):
            join = self._joined.get((sample := self._samples[key]).name)
            if (option := chosen.get(sample.name)) == "ignore":
                ignored[sample.name] = "by --ignore"
            elif option:
                fields += [kind.named(sample) for kind in KINDS.values() if vars(kind).get("option") == option]
            elif time and sample.name == time.name:
                fields += Time.readings(sample, time.format)
            elif sample.name == group and target.whole_groups and not _NAME_OF_PERSON.search(key):
                ignored[sample.name] = "names the group; if its ids will come again, name it with --categorical"
            elif self._criteo and key in _CRITEO_FIELDS:
                fields.append(_CRITEO_FIELDS[key])
            elif reason := _why_useless(sample) or (join and _why_useless(join.own_sample(sample.name))):
                ignored[sample.name] = reason
            else:
                kinds = sorted(KINDS.values(), key=lambda kind: kind.precedence)
                fields += next(filter(None, (kind.guess(sample) for kind in kinds)))
        if not fields:
            raise JaglineError(f"{self._file} has no column to learn from besides the label {labels[0]!r}")
        fields = [self._with_item(each, fields) if isinstance(each, History) else each for each in fields]
        for name in {join.column for join in self._joins} & {*labels, *(each.name for each in fields if each.is_list)}:
            found = "the label" if name in labels else "a list"
            raise JaglineError(f"--join needs one key in each row, and {name} is {found}; name another column")
        joins = (join.checked(fields, group, skip_bad_rows=options.skip_bad_rows) for join in self._joins)
        return Schema(
            joins=tuple(join for join in joins if join.names),
            format="criteo" if self._criteo else "table",
            fields=tuple(sorted(fields, key=lambda each: _PLACES.index(each.place))),
            target=target,
            group=group,
            weight=weight,
            time=time,
            positions=self._positions,
            ignored=ignored,
        )

    def _group(self, target: Target) -> str | None:
        """In ranking it is by default `qid`, which is a column or stands for a `.query` file."""
        name = self._options.group or (QUERY_ID if target.whole_groups else None)
        if name and column_key(name) == QUERY_ID and not self._header.find(name):
            if self._has_query_file:
                return QUERY_ID
            if not self._options.group:
                raise JaglineError(
                    f"--task ranking needs groups of rows to put in order; name their column, such as the query, with "
                    f"--group, or put their sizes in {self._file}{SUFFIX}"
                )
        return self._named(name, "--group")

    def _time_column(self, chosen: dict[str, str]) -> TimeColumn | None:
        """The column that the user names may be no feature. Any other that has been given a kind is not guessed."""
        name = self._options.time_column
        if name and (name.lower() != "none" or self._header.find(name)):
            name = self._named(name, "--time-column")
        self._refuse_joined("--time-column", [name])
        others = (chosen.keys() - {name}) | self._joined.keys()
        samples = {key: each for key, each in self._samples.items() if each.name not in others}
        return find_time_column(samples, name, self._options.time_format)

    def _refuse_joined(self, flag: str, names: Sequence[str | None]) -> None:
        for name in self._joined.keys() & {self._header.find(name) for name in names if name}:
            table = self._joined[name].table.name
            raise JaglineError(f"{flag} must be a column of the rows themselves, and {name} is one of {table}")

    def _named(self, name: str | None, flag: str) -> str | None:
        return self._header.require(name, remedy=f"Correct {flag}") if name else None

    @cached_property
    def _items(self) -> dict[str, str]:
        """The item's column for each history's."""
        own = partial(self._header.require, remedy="Correct --history")
        return {own(history): own(item) for history, item in self._options._histories().items()}

    def _with_item(self, history: History, fields: list[Field]) -> History:
        """A history spells its ids as its item's column does, since they share a vocabulary."""
        item = next(each for each in fields if each.name == self._items[history.name] and isinstance(each, IdField))
        return replace(history, item=item.name, spelling=item.spelling)

    def _chosen(self, labels: list[str], weight: str | None) -> dict[str, str]:
        """The option that decides each column, where one does."""
        named = {
            option: [self._header.require(name, remedy=f"Correct {flag(option)}") for name in names]
            for option, names in self._options._listed_columns().items()
        }
        named["categorical"] += self._items.values()
        for name in self._items.keys() & self._items.values():
            raise JaglineError(f"--history takes the column of a history and that of its item, and {name!r} is both")
        chosen: dict[str, str] = {}
        for option, names in ({"label": labels, "weight": [weight] if weight else []} | named).items():
            for name in names:
                if chosen.setdefault(name, option) != option:
                    is_item = option == "categorical" and name in self._items.values()
                    second = "--history, as its item" if is_item else flag(option)
                    raise JaglineError(f"{name!r} is named by both {flag(chosen[name])} and {second}; keep one")
        return chosen

    def _label_names(self) -> list[str]:
        header, given = self._own_header, self._options.label
        if given:
            self._refuse_joined("--label", split_names(given))
            names = [given] if header.find(given) else split_names(given)
            return list(dict.fromkeys(header.require(name, remedy="Correct --label") for name in names))
        if found := LABEL.find(header):
            return [found]
        if not self._has_names and self._has_query_file:  # LightGBM's own default
            return [next(iter(header.columns))]
        if not self._has_names:
            raise JaglineError(
                f"{header.file} is not in a known format, and seems to have no header line; name its columns with "
                f"--columns, or the label's column with --label, from column_1 to column_{len(header.columns)}"
            )
        return [header.require(*LABEL.names[:2], "target", remedy="Name the column to predict with --label")]


def no_rows(source: Source, bad_rows: BadRows) -> JaglineError:
    skipped = f"; all {bad_rows.count:,} are bad, such as {bad_rows.examples[0]}" if bad_rows.count else ""
    return JaglineError(f"there are no rows in {source.name}{skipped}")


def _why_useless(sample: ColumnSample) -> str:
    """Why the column is not worth a field, or "" if it is."""
    key, cells = column_key(sample.name), sample.cells
    if not len(cells):
        return "empty in the first rows"
    distinct = len(sample.distinct) / len(cells)
    is_unique = distinct == 1 and len(cells) >= _FEWEST_UNIQUE
    if (ROW_ID.is_usual(sample.name) and distinct > 0.9) or (_NAME_OF_ROW.fullmatch(key) and is_unique):
        return "identifies the row"
    is_counter = distinct == 1 or key == "indexlevel0"  # the index of frames that were joined has repeats
    return "numbers the rows" if _UNNAMED.fullmatch(key) and is_counter and share(cells, r"^[0-9]+$") == 1 else ""


def _is_criteo(chunk: Chunk, label: str | None) -> bool:
    if chunk.has_header:
        return all(chunk.find(name) for name in _CRITEO_COLUMNS[1:])
    if label not in (None, "label") or len(chunk.columns) not in (39, 40, 41):
        return False
    # Columns 2 to 13 are counts whether or not the label is there.
    return sum(not chunk.is_number(name)[1][0] for name in list(chunk.columns)[1:13]) > 6


def by_position(chunk: Chunk, positions: tuple[str, ...], labels: list[str], *, criteo: bool, labelled: bool) -> Chunk:
    """The chunk with its columns' true names, where the file has none or a Criteo file has its own."""
    if chunk.has_header and not (criteo and len(chunk.columns) in (39, 40) and not chunk.find("I1", "C1")):
        return chunk
    if not positions:
        raise JaglineError(
            f"{chunk.file} seems to have no header line, unlike the first training file; add one, or name its columns "
            "with --columns"
        )
    old = list(chunk.columns)
    while len(old) > len(positions) and not any(chunk.text(old[-1]).to_pylist()):  # rows end in a separator
        old.pop()
    new = [name for name in positions if name not in labels or len(old) >= len(positions)]
    if len(old) != len(new):
        raise JaglineError(
            f"{chunk.where(0)}: rows have {len(old)} columns and no header, but {len(positions)} are expected, "
            f"or {len(positions) - len(labels)} without the label; check that this is the right file and --format"
        )
    if labelled and len(new) < len(positions):
        raise JaglineError(
            f"{chunk.file} has {len(old)} columns and so no label, which training and evaluation need; "
            "it can be used with jagline predict"
        )
    pairs = list(zip(old, new, strict=True))
    marks = {name: chunk.decimal_marks[was] for was, name in pairs if was in chunk.decimal_marks}
    return replace(chunk, columns={name: chunk.columns[was] for was, name in pairs}, decimal_marks=marks)
