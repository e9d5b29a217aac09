import numpy as np
import pyarrow as pa

from jagline.formats._keys import KeyCounts, KeyIndex, hash_integers, hash_text


def test_hashes_stay_what_saved_vocabularies_hold():
    assert hash_text(pa.array(["a", "", "abcdefghi"])).tolist() == [
        1639314909530835369,
        12035550249420947055,
        17860812037079699306,
    ]
    assert hash_integers(np.arange(2), 2**64 - 1).tolist() == [3303439293501059696, 11917333196513764506]


def test_a_strings_hash_depends_on_the_string_and_the_seed_alone():
    words = [letter * length for letter in "a\0" for length in range(1, 20)] + [str(n) for n in range(50_000)]
    keys = hash_text(pa.array(words))
    assert len(set(keys) | set(hash_text(pa.array(words), seed=1))) == 2 * len(words)
    assert hash_text(pa.array(words, pa.large_string())[5:30]).tolist() == keys[5:30].tolist()
    assert hash_text(pa.array(words)[5:30]).tolist() == keys[5:30].tolist()
    assert hash_text(pa.array([None], pa.string())) == hash_text(pa.array([""]))


def test_counts_and_positions_equal_numpys():
    rng = np.random.default_rng(0)
    keys = np.append(rng.zipf(1.2, 100_000).astype(np.uint64) - np.uint64(1), np.full(3, 2**64 - 1, np.uint64))
    counts = KeyCounts()
    for piece in np.array_split(keys, 7):
        counts.add(piece)
    distinct, times = np.unique(keys, return_counts=True)
    frequent, frequencies = counts.frequent(3)
    assert len(counts) == len(distinct)
    assert (frequent.tolist(), frequencies.tolist()) == (distinct[times >= 3].tolist(), times[times >= 3].tolist())
    expected = np.where(np.isin(keys, frequent), np.searchsorted(frequent, keys), -1)
    np.testing.assert_array_equal(KeyIndex(frequent).find(keys), expected)
    assert KeyIndex(keys[:0]).find(keys[:2]).tolist() == [-1, -1]
