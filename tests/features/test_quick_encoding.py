"""The quick forms of reading and encoding give what plain Python or Arrow gives."""

import resource

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from jagline.features import Features
from jagline.formats._cells import null_to_empty, trimmed


@pytest.mark.parametrize("with_lists", [False, True])
def test_entries_stand_row_by_row_and_unknown_ones_are_counted(with_lists):
    rng = np.random.default_rng(0)

    def rows(ids):
        def drawn(count):
            return [f"w{number}" for number in rng.integers(ids, size=count)]

        return [
            {"a": drawn(1)[0], "b": drawn(1 + row % 4) if with_lists else drawn(1)[0], "click": row % 2}
            for row in range(150)
        ]

    features, later = Features.fit(rows(5), min_count=1), rows(8)
    known = {(each["field"], each["id"]): each["row"] for each in features.ids().to_pylist()}
    expected = [
        [known.get((name, id), 2 * field + 1) for field, name in enumerate("ab") for id in np.atleast_1d(row[name])]
        for row in later
    ]
    batch = next(features.encode(later).batches())
    assert batch["index"].to_pylist() == expected
    counts = [[own.count(unknown) for own in expected[7:]] for unknown in (1, 3)]
    assert features._encoder.count_unknown(batch[7:]).T.tolist() == [
        [sum(each), np.count_nonzero(each)] for each in counts
    ]


def test_a_full_disk_is_reported_while_other_threads_still_parse(tmp_path, command):
    header = ",".join(["click", *(f"c{number}" for number in range(20))])
    rows = "".join(label + f',"é {label} "' * 20 + "\n" for label in "01")  # slow to parse
    for name, copies in (("small.csv", 20), ("large.csv", 300_000)):
        (tmp_path / name).write_text(f"{header}\n{rows * copies}")
    command("pack", "ctr", tmp_path / "small.csv", "--out", like := tmp_path / "like")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        said = command("pack", "ctr", tmp_path / "large.csv", "--like", like, "--out", tmp_path / "out", status=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "File too large" in said.err


@pytest.mark.parametrize("cell", ["", "a b", " a", "a\t", "a\u00a0", "é", None])
def test_cells_are_trimmed_and_filled_as_arrow_does(cell):
    whole = pa.array([" x", "a", cell, "", "b c", cell, "y "])
    hidden = pc.if_else(pc.equal(whole, "a"), None, whole)  # a null may keep its bytes
    for text in (whole, whole[1:-1], whole[2:3], whole[:0], hidden[1:-1]):
        assert trimmed(text).equals(pc.utf8_trim_whitespace(text))
        assert null_to_empty(text).equals(text.fill_null(""))
