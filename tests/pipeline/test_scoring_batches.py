"""How encoded rows are cut into batches for scoring."""

import numpy as np
import pyarrow as pa
import pytest

import jagline as jl
from jagline.pipeline._task import Encoded, batch_bounds, list_entries


@pytest.mark.parametrize(
    ("entries", "padded", "bounds"),
    [
        ([1] * 9, False, [0, 4, 8, 9]),
        ([1, 1, 9, 2], False, [0, 2, 3, 4]),
        ([1, 1, 1, 5], False, [0, 4]),
        ([1, 1, 1, 5], True, [0, 2, 4]),
        ([99], True, [0, 1]),
    ],
)
def test_a_batch_is_halved_until_its_entries_fit(entries, padded, bounds):
    assert batch_bounds(np.array(entries), 4, 10, padded=padded) == bounds


def test_entries_are_counted_over_all_lists_down_to_the_innermost():
    rows = pa.record_batch({"flat": [[1], [], [1, 2]], "nested": [[[1]], [[1, 2], [3]], []], "label": [0, 1, 0]})
    assert list_entries(rows.slice(1)).tolist() == [3, 2]


def test_batches_do_not_depend_on_how_the_store_was_written(tmp_path):
    store = jl.write(tmp_path / "rows", [pa.record_batch({"row": np.arange(2_500_000)})])
    assert len(list(store.batches())) > 1
    batches = list(Encoded(store).batches(900_000))
    assert list(map(len, batches)) == [900_000, 900_000, 700_000]
    assert np.array_equal(np.concatenate([batch["row"] for batch in batches]), np.arange(2_500_000))
