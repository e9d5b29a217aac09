"""Raw rows that are encoded for scoring as they are read, and written nowhere."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from jagline.features._encoder import Encoder
from jagline.features._joins import Matches
from jagline.features._learnt import KeySampler, RowKeys
from jagline.features._packing import _parsed
from jagline.features._schema import no_rows
from jagline.formats._raw_input import Source


class StreamEncoder:
    """Encodes one part of the input after another, and notes what a store of them would keep beside its rows."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder, self._sampler = encoder, KeySampler(encoder.reader)
        self._unknown, self._left_out = np.zeros((2, len(encoder.schema.fields)), np.int64), Counter[str]()
        self._rows, self._matches = 0, [Matches(each) for each in encoder.schema.joins]

    def batches(self, part: Source) -> Iterator[pa.RecordBatch]:
        encoder = self._encoder
        for rows in _parsed(part, encoder, None, self._matches):
            if encoder.schema.weight and part.labelled and "weight" not in rows.schema.names:  # other files may have it
                rows = rows.append_column("weight", pa.array(np.ones(len(rows), np.float32)))
            batch = encoder.encode(self._sampler.add(rows), self._left_out)
            self._unknown, self._rows = self._unknown + encoder.count_unknown(batch), self._rows + len(batch)
            yield batch

    def finished(self, source: Source, team: Any) -> tuple[dict[str, Any], list[RowKeys]]:
        """The metadata and the keys of all the workers' rows. `source` has all the parts, and their bad rows."""
        sizes, counts, entries = zip(*team.gathered([self._rows, self._unknown, self._left_out]), strict=True)
        rows, unknown, left_out = sum(sizes), np.sum(counts, 0), sum(map(Counter, entries), Counter[str]())
        for each in self._matches:
            each.merge_over(team)
            each.report(source)
        if not rows:
            raise no_rows(source, source.bad_rows)
        team.merged(self._sampler._sample)
        metadata = {
            "counts": {"rows": rows},
            "unknown": dict(zip(self._encoder.schema.field_names, unknown[0].tolist(), strict=True)) | left_out,
            "unknown_shares": self._encoder.unknown_shares(unknown, rows),
        }
        return metadata, [self._sampler.keys()]
