"""`Encoder`: a schema with its vocabulary, which turns a table's parsed rows into rows of the embedding table."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import accumulate, chain
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from jagline.features._joins import gathered, taken
from jagline.features._options import FeatureOptions
from jagline.features._reader import PASSED_ON, RowReader, text_column
from jagline.features._schema import Schema, stored_kind
from jagline.features._spelling import Spelling, as_lists, flat, shaped_like
from jagline.features._vocabulary import IdCounter
from jagline.features.kinds import Bucketed, IdField, NotPlain, Number, Slot
from jagline.features.kinds._field import Tally
from jagline.features.kinds._ids import MISSING_KEY, plain_texts
from jagline.formats._chunk import BadRows, Chunk, column_key
from jagline.formats._keys import KeyIndex, hash_parts
from jagline.formats._roles import ROW_ID
from jagline.util._jit import kernel

CONTEXT = "_context"  # in a batch of `Model.rank`: one row, whose lists and histories all the other rows have too
_MOST_PLAIN_BYTES = 1 << 20
_TILE_ROWS = 64  # put together from all the fields, while they are in the cache
_COMMON_SPELLING = Spelling(nulls=())
_JOINED = (
    "The cells of schema.joins[n].names are looked up in join-n.arrow, an Arrow stream. Its second column has "
    "hash_text(id, 0) of each key, and the cells begin at its fourth. A row without a match has empty cells. "
    "In its version 2, these are a column for each field, with the keys of ids and the lower edges of numbers' buckets."
)


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The shape of the batches that a `Features` gives. Its fields are those of `index`, then vectors, then histories.

    Args:
        table_rows: The rows of the one table that all fields share.
        indexed_fields: How many fields have their table rows in the batch's `index`, a `Ragged`.
        one_per_field: Each row has each of those fields once, in order. Otherwise the batch has `field` and `value`
            for each entry of `index`.
        buckets: For each field of ordered buckets: its number, its first table row, and how many rows it has.
        vector_widths: The widths of the vectors, which stand side by side in the batch's `vectors`.
        history_items: For each history, `history_0` and so on, the number of its item's field.
        turnover: Empty, or for each indexed field the share of its ids that training hides, as new ids keep coming.
    """

    table_rows: int
    indexed_fields: int
    one_per_field: bool
    buckets: tuple[tuple[int, int, int], ...] = ()
    vector_widths: tuple[int, ...] = ()
    history_items: tuple[int, ...] = ()
    turnover: tuple[float, ...] = field(default=(), compare=False)
    _lineage: tuple[str, ...] = field(default=(), compare=False, repr=False)  # of the vocabulary, for `fit` to check

    @property
    def fields(self) -> int:
        """The number of fields of all kinds."""
        return self.indexed_fields + len(self.vector_widths) + len(self.history_items)


@dataclass(frozen=True, kw_only=True, eq=False)
class Encoder:
    """The table's rows are: for each indexed field one for a missing and one for an unknown id; buckets; then ids.

    Args:
        vocabulary: The ids' keys, in the order of their rows.
        hash_buckets: Ids have no vocabulary, and are hashed into this many rows.
        rows_by_position: Parsed rows hold positions in place of keys, and these are their table rows. The
            missing id, which all fields share, has 0.
    """

    schema: Schema
    vocabulary: np.ndarray = field(default_factory=partial(np.empty, 0, np.uint64))
    hash_buckets: int | None = None
    rows_by_position: np.ndarray | None = None

    @cached_property
    def reader(self) -> RowReader:
        return RowReader(self.schema)

    @cached_property
    def first_id_row(self) -> int:
        return 2 * len(self.schema.indexed) + sum(each.table_rows for each in self.schema.fields)

    def slots(self, ids: Callable[[int], Iterable[dict[str, int]]]) -> list[Slot]:
        """Each field's place in the table. `ids` gives the vocabulary of the field with a number."""
        schema = self.schema
        firsts = accumulate((each.table_rows for each in schema.fields), initial=2 * len(schema.indexed))
        pairs = zip(schema.owners, firsts, strict=False)
        return [Slot(2 * owner, first, self.look_up, partial(ids, owner)) for owner, first in pairs]

    @cached_property
    def layout(self) -> Layout:
        schema, fields = self.schema, list(enumerate(self.schema.fields))
        ordered = [(number, each) for number, each in fields if isinstance(each, Bucketed) and each.is_ordered]
        return Layout(
            table_rows=max(1, self.first_id_row + (self.hash_buckets or len(self.vocabulary))),
            indexed_fields=len(schema.indexed),
            one_per_field=not any(each.is_list for each in schema.indexed),
            buckets=tuple((number, self.field_slots[number].first, each.table_rows) for number, each in ordered),
            vector_widths=tuple(each.sampled_width for each in schema.fields if each.place == "vectors"),
            history_items=tuple(schema.owners[number] for number, each in fields if each.place == "history"),
        )

    @cached_property
    def table_digest(self) -> str:
        """Equal for two encoders whose table rows stand for the same things, whatever their labels."""
        fields = [(column_key(each.name), stored_kind(each)) for each in self.schema.indexed]
        edges = [each.edges for each in self.schema.fields if isinstance(each, Bucketed)]
        digest = xxhash.xxh3_64(json.dumps([fields, edges, self.hash_buckets]).encode())
        digest.update(self.vocabulary.data)
        return digest.hexdigest()

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        """The attributes that are too large to be saved as JSON."""
        return {"vocabulary": self.vocabulary}

    def describe(self) -> str:
        count = "1 field" if len(self.schema.fields) == 1 else f"{len(self.schema.fields)} fields"
        ids = f"{len(self.vocabulary):,} ids in the vocabulary"
        if self.hash_buckets:
            ids = f"ids hashed into {self.hash_buckets:,} rows"
        return "\n".join([f"format {self.schema.format}: {count}, {ids}", *self.described_columns()])

    def described_columns(self) -> list[str]:
        return self.schema.describe()

    def steps(self) -> list[str]:
        """How a row is encoded, in words, for those who serve an export without jagline."""
        return [
            "Field f is the column schema.fields[f]. Strip white space from its cell. An empty cell has row 2f.",
            *([_JOINED] if self.schema.joins else []),
            *dict.fromkeys(each.steps for each in self.schema.fields if each.steps),
            "An id is written as its field's spelling says: in its unicode_form, with spaces for no-break spaces; with "
            "whole_numbers, 7.0 as 7; with exponents, 1e+05 as 100000; if it is all digits, with zeros in front up to "
            "digits; and with flags, any word for false or true as the first or the second. Its nulls are missing.",
            "An id's key is hash_text(id, seed). The seed is hash_text(name, 0) of the field's name in NFKC, "
            "case-folded, without white space, _ and -.",
        ]

    def tallies(self) -> dict[str, Tally]:
        """What fitting gathers besides the counts of ids, by the parsed column that it is gathered from."""
        widths: Counter[str] = Counter()
        for each in self.schema.fields:
            widths[each.place] += each.sampled_width
        made = {str(number): each.tally(widths[each.place]) for number, each in enumerate(self.schema.fields)}
        return {name: tally for name, tally in made.items() if tally is not None}

    def fitted(self, tallies: Mapping[str, Any], rows: int, options: FeatureOptions) -> Self:
        """With what the fields learn from the `tallies` of all the training rows."""
        fields = (each.fit(tallies.get(str(number)), rows, options) for number, each in enumerate(self.schema.fields))
        return replace(self, schema=replace(self.schema, fields=tuple(fields)))

    def counted(self, rows: pa.RecordBatch, counter: IdCounter) -> pa.RecordBatch:
        """Count the rows' ids. The rows come back with nulls for the ids' text, and with positions in place of keys."""
        columns = dict(zip(rows.schema.names, rows.columns, strict=True))
        for number, owner in enumerate(self.schema.owners):
            if (text := columns.get(text_column(number))) is not None:
                keys, columns[text_column(number)] = columns[str(number)], pa.nulls(len(rows))
                columns[str(number)] = shaped_like(keys, counter.add(flat(keys).to_numpy(), owner, flat(text)))
        return pa.record_batch(columns)

    def id_columns(self, rows: pa.RecordBatch) -> dict[str, str | None]:
        """The parsed columns in which `counted` puts positions, each with the column whose text it takes."""
        names, numbers = set(rows.schema.names), range(len(self.schema.fields))
        return {str(number): text_column(number) for number in numbers if text_column(number) in names}

    def restored(
        self, rows: pa.RecordBatch, keys: np.ndarray, text: Callable[[np.ndarray], pa.Array] | None = None
    ) -> pa.RecordBatch:
        """Undo `counted`, given the key of each position, and perhaps a function from positions to their text."""
        columns = dict(zip(rows.schema.names, rows.columns, strict=True))
        for name, of_text in self.id_columns(rows).items():
            positions = flat(cells := columns[name]).to_numpy()
            columns[name] = shaped_like(cells, keys.take(positions, mode="clip"))
            if text and of_text:
                columns[of_text] = shaped_like(cells, text(positions))
        return pa.record_batch(columns)

    def fields_of(self, owners: np.ndarray) -> np.ndarray:
        """The int16 field numbers of what `counted` gave the counter as owners, which in a table are those numbers."""
        return owners.astype(np.int16)

    def for_positions(self, keys: np.ndarray, owners: np.ndarray) -> Self:
        """The same encoder, for the rows that `counted` gave back, given the key and the owner of each position."""
        missing_rows = 2 * self.fields_of(owners).clip(min=0).astype(np.int32)
        return replace(self, rows_by_position=self.look_up(keys, missing_rows))

    def encode(self, rows: pa.RecordBatch, unknown: Counter[str]) -> pa.RecordBatch:
        """The store's columns for these parsed rows. Entries that are left out are counted in `unknown`."""
        passed_on = {name: rows[name] for name in PASSED_ON if name in rows.schema.names}
        labels = {"label": self.schema.target.encode(rows)} if "label" in rows.schema.names else {}
        return pa.record_batch(self.inputs(rows, unknown) | labels | passed_on)

    def inputs(self, rows: pa.RecordBatch, unknown: Counter[str]) -> dict[str, Any]:
        encoded, lengths = [], {}
        for number, (each, slot) in enumerate(zip(self.schema.fields, self.field_slots, strict=True)):
            encoded.append(each.encode(flat(cells := rows[str(number)]).to_numpy(), slot))
            if each.is_list:
                lengths[number] = cells.value_lengths().to_numpy()
        return self._joined(encoded, lengths, len(rows))

    def encode_columns(self, columns: Mapping[str, Any], count: int) -> pa.RecordBatch:
        """As reading and `encode` give, for columns that a program has made. Its numbers need no parsing."""
        chunk = Chunk(file="the rows", format="arrow", columns=columns, lines=np.arange(count), bad_rows=BadRows())
        parsed = {}
        for number, each in enumerate(self.schema.fields):
            is_plain = type(each) is Number
            cells = np.asarray(columns[each.name], np.float64) if is_plain else each.parse(chunk, each.name)
            parsed[str(number)] = each.values(cells)[0]
        return pa.record_batch(self.inputs(pa.record_batch(parsed), Counter()))

    def encode_values(self, rows: Sequence[Mapping[Any, Any]], keys: Mapping[str, Any]) -> pa.RecordBatch:
        """As reading and `encode` give, but much quicker for a service's few dicts. It may raise `NotPlain`.

        `keys` has the dicts' key for each column, as `dict_keys` gives them.
        """
        parsed: dict[str, Any] = {}
        encoded: list[Any] = []
        texts: dict[int, list[str]] = {}
        lengths, joined = dict[int, np.ndarray](), self.schema.joined
        matches = {
            join: join.rows_of_values([row.get(keys[join.column]) for row in rows]) for join in self.schema.joins
        }
        for number, (each, slot) in enumerate(zip(self.schema.fields, self.field_slots, strict=True)):
            if (join := joined.get(each.name)) is not None:
                cells = taken(join.values(each)[0], matches[join])
                lengths |= {number: cells.value_lengths().to_numpy()} if each.is_list else {}
                encoded.append(each.encode(cells if type(cells) is np.ndarray else flat(cells).to_numpy(), slot))
                continue
            if each.name not in parsed:
                key = keys[each.name]
                parsed[each.name] = each.parse_values([row.get(key) for row in rows])
            values = each.derive(parsed[each.name])
            if each.is_list:
                lengths[number] = np.fromiter(map(len, values), np.int32, len(rows))
                values = list(chain.from_iterable(values))
            if isinstance(each, IdField):
                texts[number] = values if type(values) is list else values.to_pylist()
            encoded.append(None if number in texts else each.encode(values, slot))
        # All the fields' ids are looked up at once, since each call to Arrow costs as much as a hundred cells.
        text = pa.array(list(chain.from_iterable(texts.values())), pa.string())
        if text.get_total_buffer_size() > _MOST_PLAIN_BYTES or not _COMMON_SPELLING.normalize(text).equals(text):
            raise NotPlain
        sizes, (seeds, missing) = np.fromiter(map(len, texts.values()), np.int64, len(texts)), self._seeds_and_missing
        found, start = self.look_up(hash_parts(text, sizes, seeds, empty=MISSING_KEY), missing.repeat(sizes)), 0
        for number, size in zip(texts, sizes.tolist(), strict=True):
            encoded[number] = found[start : (start := start + size)]
        columns = self._joined(encoded, lengths, len(rows))
        if "" in keys:
            if not all(map(str.isascii, ids := plain_texts([row.get(keys[""]) for row in rows]))):
                raise NotPlain
            columns["id"] = pa.array([text.strip() for text in ids])
        return pa.record_batch(columns)

    def dict_keys(self, keys: frozenset[Any]) -> dict[str, Any] | None:
        """Which of dicts' keys each column has, and under "" the row's id. None if `encode_values` cannot tell."""
        given = {column_key(str(key)): key for key in keys}
        found = {name: given.get(column_key(name)) for name in self.schema.needed_columns}
        if any(column_key(name) in given for name in self.schema.joined):
            return None
        # A name that no key matches may still be that of a nested key, or a position.
        is_nested = any(key is None and "." in name for name, key in found.items())
        if is_nested or len(given) < len(keys) or self.schema.positions[:1] == ("column_1",):
            return None
        row_ids = [given[key] for key in map(column_key, ROW_ID.names) if key in given]
        return found | ({"": row_ids[0]} if row_ids else {})

    def divided(self, keys: Iterable[Any]) -> "tuple[Encoder, Encoder] | None":
        """An encoder for the columns of these keys, and one for the others. None unless each has a column by name."""
        given, fields = {column_key(str(key)) for key in keys}, self.schema.fields
        sources = {name: join.column for name, join in self.schema.joined.items()}
        if any(column_key(name) in given and column_key(key) not in given for name, key in sources.items()):
            return None
        named = [n for n, each in enumerate(fields) if column_key(sources.get(each.name, each.name)) in given]
        others = sorted(set(range(len(fields))) - set(named))
        if not (named and others) or self.dict_keys(frozenset(self.schema.needed_columns)) is None:
            return None
        return _SomeFields.of(self, named), _SomeFields.of(self, others)

    def id_rows(self, keys: np.ndarray) -> np.ndarray:
        """Table rows, which for unknown ids lie below `first_id_row`."""
        if self.rows_by_position is not None:
            return self.rows_by_position.take(keys, mode="clip")  # which is the quickest mode
        if self.hash_buckets:
            return (keys % np.uint64(self.hash_buckets)).astype(np.int32) + self.first_id_row
        return self._index.find(keys) + self.first_id_row

    def look_up(self, keys: np.ndarray, missing_rows: Any) -> np.ndarray:
        """`missing_rows` is the field's row for missing ids, for all keys or for each. The next is for unknown ids."""
        if self.rows_by_position is not None:
            return np.maximum(self.id_rows(keys), missing_rows)
        rows, present = self.id_rows(keys), keys != MISSING_KEY
        # A field's own two rows lie below all ids'. Masks and `where` would branch on every cell.
        return np.maximum(rows * ((rows >= self.first_id_row) & present), present + missing_rows)

    def columns_of(self, batch: pa.RecordBatch) -> list[pa.Array]:
        """Encoded rows as a column for each field, which has the sum of a list's table rows."""
        columns, fields = (
            [batch[name] for name in ("vectors", *self._histories) if name in batch.schema.names],
            self.layout.indexed_fields,
        )
        if not fields:
            return columns
        index = batch["index"].flatten().to_numpy()
        if not self.layout.one_per_field:
            slots = pc.list_parent_indices(batch["index"]).to_numpy() * fields + batch["field"].flatten().to_numpy()
            index = np.bincount(slots, index * batch["value"].flatten().to_numpy().astype(float), len(batch) * fields)
        return [*map(pa.array, index.reshape(-1, fields).T), *columns]

    def entries_of(self, batch: pa.RecordBatch) -> tuple[np.ndarray, np.ndarray]:
        """The table row and the field of each entry of encoded rows' `index`."""
        index, count = batch["index"].flatten().to_numpy(), self.layout.indexed_fields
        if self.layout.one_per_field:
            return index, np.tile(np.arange(count), len(batch))
        return index, batch["field"].flatten().to_numpy().astype(np.int64)

    def rows_by_field(self, batch: pa.RecordBatch) -> list[np.ndarray]:
        """The table rows of each indexed field."""
        if not (count := self.layout.indexed_fields):
            return []
        index, fields = self.entries_of(batch)
        return [index[own] for own in entries_by_field(fields, count)]

    def count_unknown(self, batch: pa.RecordBatch) -> np.ndarray:
        """[2, fields]: how many of each field's encoded ids are unknown, and how many rows have such an id."""
        fields, indexed = len(self.schema.fields), self.layout.indexed_fields
        counts = np.zeros((2, fields), np.int64)
        for name in ("index", *self._histories) if indexed else ():
            found = _count_unknown(batch[name].offsets.to_numpy(), batch[name].values.to_numpy(), indexed)
            if name == "index":
                counts[:, :indexed] = found
            else:  # a history has the unknown row of its item's field
                counts[:, self._histories[name]] = found.sum(1)
        return counts

    def unknown_shares(self, counts: np.ndarray, rows: int) -> dict[str, float]:
        """For each column of ids, the share of the rows whose id is unknown, given the sum of `count_unknown`."""
        shares = (counts[1] / max(rows, 1)).tolist()
        return {self.schema.fields[number].name: shares[number] for number in self._id_fields}

    @cached_property
    def field_slots(self) -> list[Slot]:
        """As `slots`, without the ids' text."""
        return self.slots(_no_ids)

    @cached_property
    def _index(self) -> KeyIndex:
        return KeyIndex(self.vocabulary)

    @cached_property
    def _id_fields(self) -> list[int]:
        return [number for number, each in enumerate(self.schema.fields) if isinstance(each, IdField)]

    @cached_property
    def _seeds_and_missing(self) -> tuple[np.ndarray, np.ndarray]:
        """Of the fields whose ids the rows themselves have."""
        fields: Any = self.schema.fields
        own = [number for number in self._id_fields if fields[number].name not in self.schema.joined]
        seeds = np.array([fields[number].seed for number in own], np.uint64)
        return seeds, np.array([self.field_slots[number].missing for number in own], np.int32)

    @cached_property
    def _histories(self) -> dict[str, int]:
        """The field number of each history, by its column in a batch."""
        numbers = [number for number, each in enumerate(self.schema.fields) if each.place == "history"]
        return {f"history_{place}": number for place, number in enumerate(numbers)}

    def _joined(self, encoded: list[np.ndarray], lengths: dict[int, np.ndarray], count: int) -> dict[str, Any]:
        """A batch's columns, from each field's encoded values and the lengths of those that are lists."""
        layout, columns = self.layout, {}
        indexed = encoded[: layout.indexed_fields]
        if indexed:
            values = np.concatenate(indexed, dtype=np.int32)
            if layout.one_per_field:  # the field is the position, and every value is 1
                columns["index"] = as_lists(_transposed(values.reshape(len(indexed), -1)), np.full(count, len(indexed)))
            else:
                ones = np.ones(count, np.int32)
                counts = np.array([lengths.get(number, ones) for number in range(len(indexed))], np.int32)
                index, fields = _row_by_row(values, counts)
                columns = entries(counts.sum(0), index, fields, np.ones(len(index), np.float32))
        if layout.vector_widths:
            matrix = np.concatenate(encoded[len(indexed) : len(indexed) + len(layout.vector_widths)], axis=1)
            columns["vectors"] = pa.FixedSizeListArray.from_arrays(matrix.ravel(), matrix.shape[1])
        return columns | {name: as_lists(encoded[number], lengths[number]) for name, number in self._histories.items()}

    def to_onnx(self, graph: Any, slots: list[Slot]) -> dict[str, str]:
        """As `inputs`, padded: the values `index`, `field`, `value`, `mask`, `vectors` and the histories, as needed."""
        layout, op = self.layout, graph.op
        matches, encoded = {join: join.to_onnx(graph, self.schema.fields) for join in self.schema.joins}, []
        for each, slot in zip(self.schema.fields, slots, strict=True):
            if (join := self.schema.joined.get(each.name)) is None:
                encoded.append(each.to_onnx(graph, slot))
            else:
                encoded.append(gathered(graph, each, join.values(each)[0], slot, matches[join]))
        for number in self._id_fields:
            each = self.schema.fields[number]
            graph.note_ids(each.name, encoded[number], slots[number].unknown, is_list=each.is_list)
        indexed = encoded[: layout.indexed_fields]
        feeds = {"index": op("Concat", *indexed, axis=1)} if indexed else {}
        if not layout.one_per_field:
            numbers = (op("Expand", number, op("Shape", column)) for number, column in enumerate(indexed))
            mask = op("GreaterOrEqual", feeds["index"], 0)
            feeds |= {"field": op("Concat", *numbers, axis=1), "mask": mask, "value": graph.cast(mask, np.float32)}
        if layout.vector_widths:
            feeds["vectors"] = op("Concat", *encoded[len(indexed) : len(indexed) + len(layout.vector_widths)], axis=1)
        return feeds | {name: encoded[number] for name, number in self._histories.items()}

    def raw_sample(self, rng: np.random.Generator, rows: int, slots: list[Slot]) -> dict[str, np.ndarray]:
        """Cells for the inputs of `to_onnx`. Each of a column's fields and joins makes up some."""
        schema, columns = self.schema, dict[str, np.ndarray]()
        own = ((each, slot) for each, slot in zip(schema.fields, slots, strict=True) if each.name not in schema.joined)
        made = [(each.name, each.raw_sample(rng, rows, slot)) for each, slot in own]
        for name, cells in made + [(join.column, join.raw_sample(rng, rows, schema.fields)) for join in schema.joins]:
            columns[name] = np.where(rng.random(rows) < 0.5, cells, columns[name]) if name in columns else cells
        return columns


@dataclass(frozen=True, kw_only=True, eq=False)
class _SomeFields(Encoder):
    """Reads only some of the fields of `whole`, but gives its columns. The other fields are empty there, or zero."""

    whole: Encoder
    numbers: list[int]

    @classmethod
    def of(cls, whole: Encoder, numbers: list[int]) -> Self:
        fields = tuple(whole.schema.fields[number] for number in numbers)
        joins = tuple(join for join in whole.schema.joins if any(each.name in join.names for each in fields))
        schema = replace(whole.schema, fields=fields, joins=joins)
        return cls(schema=schema, hash_buckets=whole.hash_buckets, whole=whole, numbers=numbers)

    @cached_property
    def first_id_row(self) -> int:
        return self.whole.first_id_row

    @cached_property
    def field_slots(self) -> list[Slot]:
        return [self.whole.field_slots[number] for number in self.numbers]

    def id_rows(self, keys: np.ndarray) -> np.ndarray:
        return self.whole.id_rows(keys)

    def count_unknown(self, batch: pa.RecordBatch) -> np.ndarray:
        return self.whole.count_unknown(batch)

    def unknown_shares(self, counts: np.ndarray, rows: int) -> dict[str, float]:
        return self.whole.unknown_shares(counts, rows)

    def _joined(self, encoded: list[np.ndarray], lengths: dict[int, np.ndarray], count: int) -> dict[str, Any]:
        values = dict(zip(self.numbers, encoded, strict=True))
        lengths, zeros = {self.numbers[place]: each for place, each in lengths.items()}, np.zeros(count, np.int32)
        for number, each in enumerate(self.whole.schema.fields):
            if number in values:
                continue
            if each.place == "vectors":
                values[number] = np.zeros((count, each.sampled_width), np.float32)
            elif each.place == "index" and self.whole.layout.one_per_field:
                values[number] = zeros
            else:
                values[number], lengths[number] = zeros[:0], zeros
        return self.whole._joined([values[number] for number in range(len(values))], lengths, count)


def _no_ids(number: int) -> list[dict[str, int]]:
    return []


def entries_by_field(fields: np.ndarray, count: int) -> list[np.ndarray]:
    """The places of each field's entries, given the field of each entry."""
    order = np.argsort(fields.astype(np.int16), kind="stable")  # numpy sorts 16-bit numbers in linear time
    return np.split(order, np.cumsum(np.bincount(fields, minlength=count))[:-1])


@kernel
def _count_unknown(offsets: np.ndarray, index: np.ndarray, fields: int) -> np.ndarray:
    """[2, fields]: how many entries are each field's table row for unknown ids, and how many rows have one."""
    counts, last_row = np.zeros((2, fields), np.int64), np.full(fields, -1)
    for row in range(len(offsets) - 1):
        for table_row in index[offsets[row] : offsets[row + 1]]:
            if (np.uint32(table_row) < 2 * fields) & (table_row & 1):
                number = table_row >> 1
                counts[0, number] += 1
                counts[1, number] += last_row[number] != row
                last_row[number] = row
    return counts


@kernel
def _transposed(by_field: np.ndarray) -> np.ndarray:
    """`by_field.T.ravel()`, for which numpy misses the cache at each value."""
    fields, rows = by_field.shape
    index = np.empty(fields * rows, np.int32)
    for first in range(0, rows, _TILE_ROWS):
        for number in range(fields):
            for row in range(first, min(first + _TILE_ROWS, rows)):
                index[np.uint64(row * fields + number)] = by_field[number, np.uint64(row)]
    return index


@kernel
def _row_by_row(values: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """All fields' entries in the order of their rows, and the field of each. `counts` is [fields, rows]."""
    starts = np.zeros(len(counts) + 1, np.int64)
    for number in range(len(counts)):
        starts[number + 1] = starts[number] + counts[number].sum()
    index, fields, done = np.empty(len(values), np.int32), np.empty(len(values), np.int16), 0
    for row in range(counts.shape[1]):
        for number in range(len(counts)):
            for _ in range(counts[number, row]):
                index[done], fields[done] = values[starts[number]], number
                starts[number] += 1
                done += 1
    return index, fields


def entries(lengths: np.ndarray, index: np.ndarray, fields: np.ndarray, values: np.ndarray) -> dict[str, Any]:
    return {name: as_lists(each, lengths) for name, each in (("index", index), ("field", fields), ("value", values))}
