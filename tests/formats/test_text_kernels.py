"""The kernels that read text a word at a time, against plain Python."""

import random

import numpy as np
import pyarrow as pa
import pytest

from jagline.formats._cells import FEW_CELLS, parse_numbers
from jagline.formats._csv import split_cells
from jagline.formats._keys import KeyCounts, hash_text

WORD = 2**64 - 1


@pytest.mark.parametrize("seed", range(4))
def test_cells_are_what_split_gives_and_an_irregular_block_is_declined(seed):
    rng = random.Random(seed)
    for _ in range(300):
        width, longest = rng.choice([1, 2, 7, 90]), rng.choice([0, 3, 17, 70])
        rows = [["".join(rng.choices("a1é ", k=rng.randint(0, longest))) for _ in range(width)]]
        rows += [rng.sample(rows[0], width) for _ in range(rng.choice([0, 1, 63, 64]))]
        if rng.random() < 0.3:
            rng.choice(rows).extend([""] * rng.choice([1, 200]))
        if rng.random() < 0.3 and width > 1:
            rng.choice(rows).pop()
        found = split_cells("".join(";".join(row) + "\n" for row in rows).encode(), len(rows), ";", width)
        if all(len(row) == width for row in rows):
            assert [column.to_pylist() for column in found] == list(map(list, zip(*rows, strict=True)))
        else:
            assert found is None


def mix(bits):
    bits = (bits + 0x9E3779B97F4A7C15) & WORD
    bits = ((bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9) & WORD
    bits = ((bits ^ (bits >> 27)) * 0x94D049BB133111EB) & WORD
    return bits ^ (bits >> 31)


def plain_hash(data, seed):
    state, whole = (mix(seed) + len(data) * 0x9E3779B97F4A7C15) & WORD, len(data) // 8 * 8
    for start in range(0, whole, 8):
        state = mix(state ^ int.from_bytes(data[start : start + 8], "little"))
    return mix(state ^ int.from_bytes(data[whole:], "big"))


def test_text_of_every_length_hashes_as_specified():
    rng = random.Random(0)
    texts = ["".join(rng.choices("ab\0é", k=size)) for size in (*range(27), *range(26, -1, -1))]
    wanted = [plain_hash(text.encode(), 7) for text in texts]
    assert hash_text(pa.array(texts), 7).tolist() == wanted
    assert [hash_text(pa.array([text]), 7)[0] for text in texts] == wanted
    assert hash_text(pa.array(texts), 7, empty=5).tolist() == [5, *wanted[1:-1], 5]


def test_whole_numbers_of_every_length_and_nothing_else():
    rng = random.Random(0)
    cells = [sign + "".join(rng.choices("0123456789", k=size)) for size in range(1, 13) for sign in ("", "-") * 9]
    for column in ([cell for cell in cells if len(cell) <= 8], cells, *([cell] for cell in cells)):
        for gap in (1, FEW_CELLS):  # a few cells are read without the kernel
            found = parse_numbers(pa.array([""] * gap + column), "point")
            assert np.isnan(found.values[:gap]).all() and found.values[gap:].tolist() == list(map(int, column))
    for wrong in ("1/", "1:", "--1", "1-", "é", "1\0", "12345 7"):
        assert parse_numbers(pa.array(["1", wrong, "22"]), "point").unreadable.tolist() == [False, True, False]


def test_counted_keys_are_numbered_as_they_first_come():
    keys, counts = np.random.default_rng(0).integers(9000, size=30_000), KeyCounts()
    positions = np.concatenate([counts.add(part) for part in np.split(keys, [0, 1, 20_000])])
    assert counts.distinct().tolist() == list(dict.fromkeys(keys.tolist()))
    assert (counts.distinct()[positions] == keys).all()
