"""`Ragged`, checked against plain lists and torch's own padding."""

import pickle

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import jagline as jl

ROWS = [[1, 2], [], [3], [4, 5, 6]]
NESTED = [[[1], [], [2, 3]], [], [[4]], [[]]]
WORDS = [["a", "b"], [], ["c"], ["d"]]


def ragged(rows, depth=1):
    entries = [entry for row in rows for entry in row]
    if depth > 1:
        entries = ragged(entries, depth - 1)
    elif rows is not WORDS:
        entries = torch.tensor(entries, dtype=torch.int64)
    return jl.Ragged.from_lengths(entries, [len(row) for row in rows])


def test_the_parts_describe_the_rows():
    rows = ragged(ROWS)
    assert len(rows) == 4
    assert rows.offsets.tolist() == [0, 2, 2, 3, 6]
    assert rows.lengths.tolist() == [2, 0, 1, 3]
    assert rows.row_ids.tolist() == [0, 0, 2, 3, 3, 3]
    assert rows.positions.tolist() == [0, 1, 0, 0, 1, 2]
    assert rows.mask.dtype == torch.bool
    assert rows.mask.int().tolist() == [[1, 1, 0], [0, 0, 0], [1, 0, 0], [1, 1, 1]]
    assert pickle.loads(pickle.dumps(rows)).tolist() == [row.tolist() for row in rows] == ROWS


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.int64, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("entry", [(), (3,), (2, 2)])
@pytest.mark.parametrize("fill", [0, 1])
def test_padding_matches_pad_sequence(dtype, entry, fill):
    lengths = [3, 0, 7, 1, 0]
    values = torch.randint(100, (2 * sum(lengths), *entry), generator=torch.Generator().manual_seed(0)).to(dtype)[::2]
    rows = jl.Ragged.from_lengths(values, lengths)
    expected = pad_sequence(list(values.split(lengths)), batch_first=True, padding_value=fill)
    torch.testing.assert_close(rows.padded(fill), expected, rtol=0, atol=0)
    assert torch.equal(rows.padded(fill)[rows.mask], values)
    for width in (0, 2, 7):
        assert torch.equal(rows.padded(fill, width=width), expected[:, :width])
    assert torch.equal(rows.padded(fill, width=9), torch.cat([expected, torch.full_like(expected[:, :2], fill)], 1))


@pytest.mark.parametrize("fill", [0, -1])
def test_nested_rows_are_padded_at_both_levels(fill):
    rows = ragged(NESTED, 2)
    expected = torch.full((4, 3, 2), fill)
    expected[0, 0, 0], expected[0, 2, 0], expected[0, 2, 1], expected[2, 0, 0] = 1, 2, 3, 4
    assert torch.equal(rows.padded(fill), expected)
    assert torch.equal(rows.mask, expected > 0)


@pytest.mark.parametrize(
    ("rows", "shape"),
    [([], (0, 0)), ([[], []], (2, 0)), ([], (0, 0, 0)), ([[], []], (2, 0, 0)), ([[[], []], []], (2, 2, 0))],
)
def test_rows_without_entries_pad_to_an_empty_tensor(rows, shape):
    empty = ragged(rows, len(shape) - 1)
    assert empty.padded().shape == empty.padded(1).shape == empty.mask.shape == shape
    assert torch.equal(empty.padded(width=3), torch.zeros((shape[0], 3, *shape[2:]), dtype=torch.int64))
    assert empty.tolist() == rows


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # forward mode uses it inside torch
def test_gradients_pass_through_padding_and_indexing():
    flat, nested = ragged(ROWS), ragged(NESTED, 2)
    values = torch.arange(12.0, dtype=torch.float64).reshape(6, 2).requires_grad_()
    for function in (
        lambda values: flat.with_values(values).padded(),
        lambda values: flat.with_values(values).padded(-1, width=2),
        lambda values: flat.with_values(values)[torch.tensor([3, 0, 3])].values,
        lambda values: nested.with_values(nested.values.with_values(values[:4])).padded(),
    ):
        assert function(values).requires_grad
        assert torch.equal(function(values), function(values.detach()))
        assert torch.autograd.gradcheck(function, values, check_forward_ad=True)


def test_padding_works_under_torch_func():
    values = torch.arange(12.0).reshape(2, 6)
    padded = torch.vmap(lambda one: ragged(ROWS).with_values(one).padded())(values)
    assert torch.equal(padded, torch.stack([ragged(ROWS).with_values(one).padded() for one in values]))
    gradient = torch.func.grad(lambda one: ragged(ROWS).with_values(one).padded(width=1).sum())(values[0])
    assert gradient.tolist() == [1, 0, 1, 1, 0, 0]


def test_padding_ignores_the_default_device():
    rows = ragged(ROWS)
    with torch.device("meta"):
        padded, mask = rows.padded(), rows.mask
    assert padded[mask].tolist() == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(("rows", "depth"), [(ROWS, 1), (NESTED, 2), (WORDS, 1)])
def test_indexing_matches_lists(rows, depth):
    found = ragged(rows, depth)
    for index in range(-4, 4):
        assert (found[index] if rows is WORDS else found[index].tolist()) == rows[index]
    for index in (np.s_[:], np.s_[1:3], np.s_[-2:], np.s_[3:1], np.s_[9:], np.s_[::2], np.s_[::-1], np.s_[1:3:-1]):
        assert found[index].tolist() == rows[index]
        assert found[index].offsets[0] == 0
    for form in (list, np.array, torch.tensor):
        assert found[form([3, 0, 0, -2])].tolist() == [rows[3], rows[0], rows[0], rows[2]]
        assert found[form([True, False, False, True])].tolist() == [rows[0], rows[3]]
    assert found[[]].tolist() == []
    with pytest.raises(IndexError):
        found[4]


def test_to_moves_every_level_and_casts_the_values_alone():
    moved, cast = ragged(NESTED, 2).to("meta"), ragged(NESTED, 2).to(torch.float32)
    assert moved.offsets.is_meta and moved.values.offsets.is_meta and moved.values.values.is_meta
    assert (cast.values.values.dtype, cast.values.offsets.dtype) == (torch.float32, torch.int64)
    assert ragged(WORDS).to("cpu").tolist() == WORDS


@pytest.mark.parametrize("offsets", [[0, 2, 9], [0, 2], [1, 3], [0, 4, 3], [0, -1, 3], [], [[0, 3]]])
def test_offsets_that_do_not_fit_the_values_are_refused(offsets):
    with pytest.raises(jl.JaglineError, match="offsets must rise"):
        jl.Ragged(torch.ones(3), offsets).padded()


def test_misuse_is_explained():
    with pytest.raises(jl.JaglineError, match="strings cannot be padded"):
        ragged(WORDS).padded()
    with pytest.raises(jl.JaglineError, match="width must be"):
        ragged(ROWS).padded(width=-1)
    with pytest.raises(jl.JaglineError, match="6 entries, but 2 values"):
        ragged(ROWS).with_values(torch.ones(2))
