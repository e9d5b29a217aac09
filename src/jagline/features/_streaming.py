"""Raw rows that are encoded for scoring as they are read, and written nowhere."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from jagline.cluster._team import Team
from jagline.features._encoder import Encoder
from jagline.features._learnt import KeySampler, RowKeys
from jagline.features._packing import _parsed
from jagline.features._parts import conclude, summary_of
from jagline.formats._raw_input import Source
from jagline.util._messages import recording_notices


class StreamEncoder:
    """Encodes one part of the input after another, and notes what a store of them would keep beside its rows."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder, self._sampler = encoder, KeySampler(encoder.reader)
        self._unknown, self._left_out = np.zeros((2, len(encoder.schema.fields)), np.int64), Counter[str]()
        self._summaries: list[dict[str, Any]] = []

    def batches(self, part: Source) -> Iterator[pa.RecordBatch]:
        encoder, found = self._encoder, 0
        with recording_notices() as notices:
            for rows in _parsed(part, encoder, None):
                if encoder.schema.weight and part.labelled and "weight" not in rows.schema.names:  # other files have it
                    rows = rows.append_column("weight", pa.array(np.ones(len(rows), np.float32)))
                batch = encoder.encode(self._sampler.add(rows), self._left_out)
                self._unknown, found = self._unknown + encoder.count_unknown(batch), found + len(batch)
                yield batch
        self._summaries.append(summary_of(part, found) | {"notices": list(map(list, notices))})

    def finished(self, source: Source, team: Team) -> tuple[dict[str, Any], list[RowKeys]]:
        """The metadata and the keys of all the workers' rows. `source` is told of their bad rows."""
        own: list[Any] = [summary | {"notices": summary["notices"] if team.rank else []} for summary in self._summaries]
        parts, counts, entries = zip(*team.gathered([own, self._unknown, self._left_out]), strict=True)
        conclude(source, self._encoder.reader, summaries := list(chain(*parts)))
        rows, unknown = sum(summary["found"] for summary in summaries), np.sum(counts, 0)
        by_field = dict(zip(self._encoder.schema.field_names, unknown[0].tolist(), strict=True))
        metadata = {
            "counts": {"rows": rows},
            "unknown": by_field | sum(map(Counter, entries), Counter[str]()),
            "unknown_shares": self._encoder.unknown_shares(unknown, rows),
        }
        team.merged(self._sampler.sample)
        return metadata, [self._sampler.keys()]
