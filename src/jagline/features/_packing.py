"""Raw rows to a store: with an encoder that is given, or with one that is fitted in the same pass."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from jagline.features._encoder import Encoder
from jagline.features._feature_index import FieldLookup
from jagline.features._fitting import Tally
from jagline.features._inference import infer_schema
from jagline.features._leaks import LabelCheck
from jagline.features._options import FeatureOptions
from jagline.features._parts import Part, Picker
from jagline.features._rows import RowReader
from jagline.features._schema import Schema
from jagline.features._spool import Spool
from jagline.features._vocabulary import IdCounter
from jagline.formats._raw_input import Source
from jagline.loading._prefetch import prefetched
from jagline.store._store import Store
from jagline.store._write import write
from jagline.util._messages import say

Metadata = Callable[[Encoder], Mapping[str, Any]]


class Packed(NamedTuple):
    encoder: Encoder
    store: Store
    sample: pa.RecordBatch  # of the encoded rows


# Settles the encoder once all rows are tallied, and writes the file of ids. There is no counter if ids are hashed.
Settle = Callable[[Tally, IdCounter | None], Encoder]


def fit_and_pack(source: Source, options: FeatureOptions, out: Path, ids: Path, metadata: Metadata) -> Packed:
    """`ids` is written too."""

    def settle(tally: Tally, counter: IdCounter | None) -> Encoder:
        encoder = tally.encoder()
        if counter is not None:
            counter.write(ids, encoder.vocabulary, encoder.fields_of)
        return encoder

    return count_and_pack(source, *infer_schema(source._again(), options), options, settle, out, metadata)


def count_and_pack(
    source: Source,
    schema: Schema,
    lookup: FieldLookup,
    options: FeatureOptions,
    settle: Settle,
    out: Path,
    metadata: Metadata,
) -> Packed:
    """Parse the rows once, keep them on disk while their ids are counted, and then encode them."""
    picker = picker_for(source, schema)
    with Spool() as parsed, Spool() as texts:
        counter = None if options.hash_buckets else IdCounter(texts)
        tally = Tally(schema, lookup, options, counter)
        with closing(prefetched(RowReader(schema).read(source, picker, with_text=counter is not None), 1)) as batches:
            for rows in batches:
                parsed.record(tally.add(rows))
        encoder = settle(tally, counter)
        check, by_position = (
            LabelCheck(encoder, tally.rows),
            encoder.for_positions(None if counter is None else counter.keys()),
        )
        del tally, counter  # their table may take gigabytes
        store = _write(parsed.replay(), by_position, out, {**metadata(encoder), **_division(picker)}, check.add)
    for warning in check.warnings():
        say(f"warning: {warning}")
    return Packed(encoder, store, check.sample)


def pack(source: Source, encoder: Encoder, out: Path, metadata: Mapping[str, Any]) -> Store:
    picker = picker_for(source, encoder.schema)
    rows = RowReader(encoder.schema).read(source, picker)
    return _write(rows, encoder, out, {**metadata, **_division(picker)}, lambda batch: None)


def picker_for(source: Source, schema: Schema) -> Picker | None:
    if source.part is None:
        return None
    return Picker(Part(**source.part), schema, partial(RowReader(schema).times, source._again()))


def _division(picker: Picker | None) -> dict[str, Any]:
    return {} if picker is None or picker.valid_from is None else {"valid_from": picker.valid_from}


def _write(
    parsed: Iterable[pa.RecordBatch],
    encoder: Encoder,
    out: Path,
    given: Mapping[str, Any],
    watch: Callable[[Any], None],
) -> Store:
    metadata = dict(given)

    def batches() -> Iterator[pa.RecordBatch]:
        unknown: Counter[str] = Counter()
        counts = metadata["counts"] = {"rows": 0, "clicks": 0}
        for batch in prefetched((encoder.encode(rows, unknown) for rows in parsed), 1):
            counts["rows"] += len(batch)
            if "label" in batch.schema.names and len(encoder.schema.labels) == 1:
                counts["clicks"] += pc.sum(batch["label"]).as_py() or 0
            watch(batch)
            yield batch
        metadata["unknown"] = dict.fromkeys(encoder.schema.field_names, 0) | +unknown

    return write(out, batches(), metadata=metadata, overwrite=True)
