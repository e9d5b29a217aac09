"""The best items for many histories at once, by a kernel that scores every pair exactly. This needs no torch.

An attention score depends only on the entry's item and the candidate, so the histories that hold an item share its
scores. Candidates go through both perceptrons in blocks that stay in the cache, with a column for each.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from jagline.exporting._form import _threads
from jagline.interactions._lists import Lists, distinct_and_places, places_in, positions_in
from jagline.recipes.din._options import Options
from jagline.util._exp2 import LOG2_E, exp2
from jagline.util._jit import CACHE_LINE, inner_kernel, kernel, pointer
from jagline.util._lanes import (
    LANES,
    Matrix,
    add_product,
    clear,
    from_row,
    get,
    larger,
    matrix_of,
    prelu,
    put,
    repeat,
    spread,
)
from jagline.util._option_set import widths

_BLOCK = 32  # candidates, and also the entries that are pooled at a time
_SCORES_IN_A_TASK = 1 << 22  # a second or two of work, so that an interrupt is soon obeyed


def suits_kernel(options: Options) -> bool:
    """Whether the model has the defaults' form, with any widths."""
    has_two_layers = all(len(widths("", each)) == 2 for each in (options.hidden, options.attention_hidden))
    return has_two_layers and (options.model, options.attention, options.activation) == ("din", "softmax", "prelu")


@dataclass(frozen=True)
class CatalogModel:
    """A model that `suits_kernel`, as arrays.

    Args:
        vectors: A row for each item that may be a candidate, as in `biases`.
        weights: `InterestModel.dense_weights()`.
    """

    options: Options
    vectors: np.ndarray
    biases: np.ndarray
    weights: np.ndarray

    def best(self, vectors: np.ndarray, histories: Lists, candidates: np.ndarray, hidden: Lists, top: int) -> Lists:
        """Each history's `top` candidates, apart from its `hidden` ones, before any rise for a user's own items.

        `histories` holds places in `vectors`, and none is empty. Of equal candidates, the earlier is the better.
        """
        distinct, places = distinct_and_places(histories.values)
        attention, head, by_item, age_terms = self._operands(vectors[distinct])
        ages = histories.ages + 1
        priors = age_terms[np.frexp(ages * ages)[1].clip(max=len(age_terms)) - 1]  # the steps of `CandidateAttention`
        entries = np.append(histories.starts, len(places)), places, priors
        rows, threads = len(histories), _threads()
        size = _BLOCK * max(1, min(_SCORES_IN_A_TASK // (len(distinct) + rows), len(candidates) // threads) // _BLOCK)

        def scored(start: int) -> tuple[np.ndarray, np.ndarray]:
            items = candidates[start : start + size]
            return items, _logits(self.vectors[items], attention, head, by_item, entries) + self.biases[items]

        found = _Best(rows, top, hidden, len(self.vectors))
        with ThreadPoolExecutor(threads) as pool:
            for first in range(0, len(candidates), 2 * threads * size):  # in rounds, so that no results pile up
                for each in pool.map(scored, range(first, len(candidates), size)[: 2 * threads]):
                    found.add(*each)
        return Lists(found.items, np.bincount(found.rows, minlength=rows))

    def _operands(self, vectors: np.ndarray) -> tuple["_Layers", "_Layers", "_ByItem", np.ndarray]:
        """The weights, with every term that depends on an entry's item alone worked out for these `vectors`."""
        width, rest = vectors.shape[1], self.weights

        def take(*shape: int) -> np.ndarray:
            nonlocal rest
            taken, rest = np.split(rest, [np.prod(shape)])
            return taken.reshape(shape)

        def perceptron(inputs: int, hidden: str) -> list[np.ndarray]:
            layers = pairwise([inputs * width, *widths("", hidden), 1])
            shapes = [shape for before, units in layers for shape in ((units, before), (units,), (units,))]
            return [take(*shape) for shape in shapes[:-1]]  # weights, biases and slopes, but none after the last

        first, bias, *later = perceptron(4, self.options.attention_hidden)
        on_entry, on_candidate, on_difference, on_product = np.hsplit(first, 4)
        scaled = [each * width**-0.5 for each in later[-2:]]
        attention = _Layers._make([on_candidate - on_difference, on_product, *later[:-2], *scaled])
        of_entries = vectors @ (on_entry + on_difference).T + bias

        # The attention's weights add up to 1, so these linear layers may come before the pooling.
        interests = vectors @ take(width, width).T + take(width)
        first, bias, *later = perceptron(2 if self.options.no_product else 3, self.options.hidden)
        on_interest, on_candidate, on_product = np.hsplit(np.pad(first, [(0, 0), (0, 3 * width - first.shape[1])]), 3)
        pooled = np.hstack([interests, interests @ on_interest.T + bias, np.ones_like(interests[:, :1])])
        by_item = _ByItem(vectors, of_entries, np.pad(pooled, [(0, 0), (0, -pooled.shape[1] % LANES)]))
        return *map(_contiguous, (attention, _Layers(on_candidate, on_product, *later), by_item)), rest  # type: ignore[return-value]


class _Best:
    """Each row's best items so far, in order of the rows and then from the best."""

    def __init__(self, rows: int, top: int, hidden: Lists, items: int) -> None:
        self.rows, self.items, self._logits = np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.float32)
        self._top, self._size = top, items
        self._hidden = np.sort(np.append(hidden.row_ids * items + hidden.values, rows * items))  # never empty
        self._to_beat = np.full((rows, 1), np.nan, np.float32)  # nothing, until a row has `top` items

    def add(self, items: np.ndarray, logits: np.ndarray) -> None:
        rows, columns = np.nonzero(~(logits <= self._to_beat))
        is_shown = places_in(self._hidden, rows * self._size + items[columns]) < 0
        rows, columns = rows[is_shown], columns[is_shown]
        items, logits = np.append(self.items, items[columns]), np.append(self._logits, logits[rows, columns])
        rows = np.append(self.rows, rows)
        order, ranks = np.lexsort((-logits, rows)), positions_in(np.bincount(rows))
        kept, last = order[ranks < self._top], order[ranks == self._top - 1]
        self.rows, self.items, self._logits = rows[kept], items[kept], logits[kept]
        self._to_beat[rows[last], 0] = logits[last]


# --- The kernel. Its operands are arrays outside it, and matrices inside.


class _Layers(NamedTuple):
    """A perceptron, without the part of its first layer that depends on the history alone."""

    on_candidate: Any
    on_product: Any
    slopes1: Any
    weight2: Any
    bias2: Any
    slopes2: Any
    weight3: Any
    bias3: Any


class _ByItem(NamedTuple):
    """A row for each distinct item of the histories."""

    vectors: Any
    of_entries: Any  # its term in the attention's first layer
    pooled: Any  # the interest of a history of it alone, that interest's term in the head's first layer, and a 1


class _Memory(NamedTuple):
    """With a column for each candidate of a block."""

    queries: Any
    in_attention: Any  # the candidates' terms in the first layer
    in_head: Any
    products: Any
    first: Any
    second: Any
    scores: Any  # a row for each distinct item
    powers: Any  # the softmax's numerators, for a block of entries
    largest: Any
    sums: Any  # of the rows of `_ByItem.pooled`, by `powers`
    gathered: Any  # those rows themselves, for the block of entries


def _contiguous(arrays: Any) -> Any:
    return type(arrays)(*map(np.ascontiguousarray, arrays))


def _aligned(*shape: int) -> np.ndarray:
    """Memory that starts a cache line, since a vector across two lines is slower to load."""
    spare = np.empty(np.prod(shape) + CACHE_LINE, np.float32)
    return spare[-spare.ctypes.data % CACHE_LINE // 4 :][: np.prod(shape)].reshape(shape)


def _logits(queries: np.ndarray, attention: _Layers, head: _Layers, by_item: _ByItem, entries: Any) -> np.ndarray:
    """[histories, candidates], without the candidates' biases."""
    (count, width), (items, pooled) = queries.shape, by_item.pooled.shape
    blocks = _aligned(-(-count // _BLOCK), width, _BLOCK)
    blocks[:] = np.pad(queries, [(0, -count % _BLOCK), (0, 0)]).reshape(-1, _BLOCK, width).transpose(0, 2, 1)
    units2, units1 = np.array([each.weight2.shape for each in (attention, head)]).T
    heights = *units1, width, units1.max(), units2.max(), items, _BLOCK, 1, pooled
    memory = _Memory._make([blocks, *(_aligned(rows, _BLOCK) for rows in heights), _aligned(_BLOCK, pooled)])
    logits = np.empty((len(entries[0]) - 1, len(blocks) * _BLOCK), np.float32)
    matrices = (type(arrays)(*map(matrix_of, arrays)) for arrays in (attention, head, by_item, memory))
    _score_blocks(*matrices, items, *entries, matrix_of(logits))
    return logits[:, :count]


@kernel
def _score_blocks(
    attention: _Layers,
    head: _Layers,
    by_item: _ByItem,
    memory: _Memory,
    items: int,
    offsets: Any,
    places: Any,
    priors: Any,
    logits: Matrix,
) -> None:
    width, attention_units, head_units = by_item.vectors.columns, attention.slopes1.columns, head.slopes1.columns
    for block in range(logits.columns // _BLOCK):
        queries = from_row(memory.queries, block * width)
        for layers, terms in ((attention, memory.in_attention), (head, memory.in_head)):
            clear(terms, 0, layers.slopes1.columns)
            add_product(terms, layers.on_candidate, queries, layers.slopes1.columns, width, False)
        for item in range(items):
            for c in range(width):
                value = spread(by_item.vectors, item, c)
                for i in range(0, _BLOCK, LANES):
                    put(memory.products, c, i, get(queries, c, i) * value)
            for u in range(attention_units):
                value = spread(by_item.of_entries, item, u)
                for i in range(0, _BLOCK, LANES):
                    put(memory.first, u, i, get(memory.in_attention, u, i) + value)
            _finish(attention, memory, from_row(memory.scores, item), 0)
        for row in range(len(offsets) - 1):
            _pool(by_item.pooled, memory, places, priors, offsets[row], offsets[row + 1])
            for i in range(0, _BLOCK, LANES):
                scale = repeat(1.0) / get(memory.sums, width + head_units, i)
                for c in range(width):
                    put(memory.products, c, i, get(queries, c, i) * (get(memory.sums, c, i) * scale))
                for u in range(head_units):
                    put(memory.first, u, i, get(memory.in_head, u, i) + get(memory.sums, width + u, i) * scale)
            _finish(head, memory, from_row(logits, row), block * _BLOCK)


@inner_kernel
def _finish(layers: _Layers, memory: _Memory, out: Matrix, column: int) -> None:
    """The perceptron's outputs, from `memory.products` and the first layer's other terms in `memory.first`."""
    first, second, units1, units2 = memory.first, memory.second, layers.slopes1.columns, layers.slopes2.columns
    add_product(first, layers.on_product, memory.products, units1, layers.on_product.columns, False)
    for u in range(units1):
        slope = spread(layers.slopes1, 0, u)
        for i in range(0, _BLOCK, LANES):
            put(first, u, i, prelu(get(first, u, i), slope))
    for u in range(units2):
        bias = spread(layers.bias2, 0, u)
        for i in range(0, _BLOCK, LANES):
            put(second, u, i, bias)
    add_product(second, layers.weight2, first, units2, units1, False)
    for i in range(0, _BLOCK, LANES):
        output = spread(layers.bias3, 0, 0)
        for u in range(units2):
            output = output + prelu(get(second, u, i), spread(layers.slopes2, 0, u)) * spread(layers.weight3, 0, u)
        put(out, 0, column + i, output)


@inner_kernel
def _pool(pooled: Matrix, memory: _Memory, places: Any, priors: Any, start: int, stop: int) -> None:
    """Fill `memory.sums` for the history of these entries."""
    for entry in range(start, stop):
        item, prior = places[entry], repeat(priors[entry])
        for i in range(0, _BLOCK, LANES):
            score = get(memory.scores, item, i) + prior
            put(memory.largest, 0, i, score if entry == start else larger(score, get(memory.largest, 0, i)))
    clear(memory.sums, 0, pooled.columns)
    for first in range(start, stop, _BLOCK):
        count = min(_BLOCK, stop - first)
        for j in range(count):
            item, prior = places[first + j], repeat(priors[first + j])
            for i in range(0, _BLOCK, LANES):
                exponent = get(memory.scores, item, i) + prior - get(memory.largest, 0, i)
                put(memory.powers, j, i, exponent * repeat(LOG2_E))
            for c in range(0, pooled.columns, LANES):
                put(memory.gathered, j, c, get(pooled, item, c))
        powers = pointer(memory.powers.address, np.float32)
        for place in range(count * _BLOCK):
            powers[place] = exp2(powers[place])
        add_product(memory.sums, memory.gathered, memory.powers, pooled.columns, count, True)
