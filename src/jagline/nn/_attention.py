"""The attention of the Deep Interest Network (Zhou et al., 2018), on the real entries of histories."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from jagline.loading._ragged import Ragged, _is_eager, _is_exporting
from jagline.nn._cpu_candidates import Operands, attend
from jagline.nn._cpu_math import suits_kernels
from jagline.nn._layers import Activation, PReLU, perceptron, pool, softmax
from jagline.util._lanes import LANES

_AGE_STEPS = 32
_KERNELS_LAYERS = (nn.Linear, PReLU, nn.Linear, PReLU, nn.Linear)


class CandidateAttention(nn.Module):
    """Pools each row's history, weighing its entries by how much they bear on the row's candidate.

    An entry h is scored for a candidate q by a perceptron over [h, q, h - q, h * q].

    Args:
        width: The width of an entry's vector, and of a candidate's.
        hidden: The widths of the perceptron's hidden layers.
        activation: "prelu", "dice" or "sigmoid".
        recency: Whether a score also has a learnt term for how many entries follow the entry.
    """

    def __init__(
        self, width: int, hidden: Sequence[int] = (80, 40), activation: Activation = "prelu", *, recency: bool = True
    ) -> None:
        super().__init__()
        self.layers = perceptron(4 * width, hidden, activation)
        self.scale = width**-0.5
        # Each step adds to those before it, so an age beyond any in training counts as the oldest that was seen.
        self.age_steps = nn.Parameter(torch.zeros(_AGE_STEPS)) if recency else None

    def forward(self, history: Ragged, candidates: Tensor) -> Tensor:
        """[rows, width], from each row's vectors, oldest first, and [rows, width]. An empty history gives zeros."""
        entries = history.values
        has_usual_shapes = entries.ndim == 2 and candidates.shape == (len(history), entries.shape[1])
        if has_usual_shapes and self._suits_kernels(entries, candidates):
            places = history.with_values(torch.arange(len(entries), device="cpu"))
            return self._by_kernels(entries, places, candidates[:, None])[0][:, 0]
        weights = softmax(self.scores(history, candidates[:, None]))
        return pool_finite(history.with_values(weights.values * history.values))

    def _suits_kernels(self, vectors: Tensor, candidates: Tensor) -> bool:
        """Whether `_by_kernels` gives what the layers would. It does not call them, so they must be plain ones."""
        if not suits_kernels(vectors) or tuple(map(type, self.layers)) != _KERNELS_LAYERS:
            return False
        linears: Any = list(self.layers)[::2]
        if any(each.out_features % LANES for each in linears[:-1]) or any(each.bias is None for each in linears):
            return False
        has_own_scores = getattr(self.scores, "__func__", None) is not CandidateAttention.scores
        is_changed = has_own_scores or any(map(_has_hooks, self.layers))
        return not is_changed and suits_kernels(candidates) and suits_kernels(linears[0].weight)

    def _by_kernels(
        self,
        vectors: Tensor,
        history: Ragged,
        candidates: Tensor,
        ages: Tensor | None = None,
        shares: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Pooled vectors [rows, k, width] and weights [entries, k], where `history` holds places in `vectors`.

        An entry counts as many times as its share says. The other arguments are those of `scores`.
        """
        layers: Any = self.layers
        first, activation1, second, activation2, last = layers
        on_entry, on_candidate, on_difference, on_product = first.weight.chunk(4, dim=1)
        queries, priors = candidates.flatten(0, 1), (last.bias * self.scale).expand(len(history.values))
        if self.age_steps is not None:
            priors = priors + self._age_terms(_ages(history) if ages is None else ages)
        operands = Operands(
            vectors,
            nn.functional.linear(vectors, on_entry + on_difference),
            queries,
            nn.functional.linear(queries, on_candidate - on_difference, first.bias),
            on_product,
            activation1.weight.expand(len(on_product)),
            second.weight,
            second.bias,
            activation2.weight.expand(len(second.bias)),
            last.weight * self.scale,
        )
        return attend(history, candidates.shape[1], priors if shares is None else priors + shares.log(), operands)

    def _age_terms(self, ages: Tensor) -> Tensor:
        return self.age_steps.cumsum(0).index_select(0, _age_step(ages))  # type: ignore[union-attr]

    def _shared(self, entries: Tensor, candidates: Tensor) -> Tensor:
        """As `forward`, where all the candidates have one history, of [entries, width] vectors."""
        if self._suits_kernels(entries, candidates):
            return self._shared_by_kernels(entries, candidates)[0]
        return self._shared_scores(entries, candidates).softmax(1) @ entries

    def _shared_by_kernels(self, entries: Tensor, candidates: Tensor) -> tuple[Tensor, Tensor]:
        """Pooled vectors [candidates, width] and weights [candidates, entries]."""
        rows, places = len(candidates), torch.arange(len(entries), device="cpu")
        history = Ragged(places.repeat(rows), torch.arange(rows + 1, device="cpu") * len(entries))
        pooled, weights = self._by_kernels(entries, history, candidates[:, None], places.flip(0).repeat(rows))
        return pooled[:, 0], weights.view(rows, len(entries))

    def _shared_scores(self, entries: Tensor, candidates: Tensor) -> Tensor:
        """[candidates, entries], before the softmax."""
        first: Any
        first, *rest = self.layers
        on_entry, on_candidate, on_difference, on_product = first.weight.T.chunk(4)
        # For a given entry the first layer is linear in the candidate, with a 1 appended for the constant term.
        slopes = entries.T[:, :, None] * on_product[:, None] + (on_candidate - on_difference)[:, None]
        slopes = torch.cat([slopes, (entries @ (on_entry + on_difference) + first.bias)[None]])
        candidates = nn.functional.pad(candidates, (0, 1), value=1.0)
        scores = _on_all_pairs(candidates, slopes, rest).view(candidates.shape[0], entries.shape[0]) * self.scale
        if self.age_steps is not None:
            ages = entries.shape[0] - 1 - torch.arange(entries.shape[0], device=entries.device)
            scores = scores + self._age_terms(ages)
        return scores

    def scores(self, history: Ragged, candidates: Tensor, ages: Tensor | None = None) -> Ragged:
        """The scores before the softmax, as [entries, k] values, for k candidates in each row: [rows, k, width].

        `ages` says how many entries followed each one, for histories from which some were left out.
        """
        entries, rows = history.values, history.row_ids
        first, *rest = self.layers
        # The first layer is linear, so all but the product's part is worked out per entry or per row, not per pair.
        on_entry, on_candidate, on_difference, on_product = first.weight.chunk(4, dim=1)  # type: ignore[operator]
        of_entries = nn.functional.linear(entries, on_entry + on_difference)
        of_candidates = nn.functional.linear(candidates, on_candidate - on_difference, first.bias)  # type: ignore[arg-type]
        products = candidates.index_select(0, rows) * entries[:, None]
        hidden = of_candidates.index_select(0, rows).add_(of_entries[:, None]).flatten(0, 1)
        hidden = torch.addmm(hidden, products.flatten(0, 1), on_product.T)
        for layer in rest:
            hidden = layer(hidden)
        scores = hidden.view(products.shape[:2]) * self.scale
        if self.age_steps is not None:
            scores = scores + self._age_terms(_ages(history) if ages is None else ages)[:, None]
        return history.with_values(scores.to(entries.dtype))


def _has_hooks(layer: nn.Module) -> bool:
    own = layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks, layer._backward_pre_hooks
    return any(own) or bool(nn.modules.module._has_any_global_hook())


def _on_all_pairs(candidates: Tensor, slopes: Tensor, layers: Sequence[Any]) -> Tensor:
    """The layers' outputs for each `candidate @ slopes[:, entry]`: [pairs, 1].

    PReLU equals a * x + (1 - a) * relu(x), so both factors go into the weights of the linear layer after it. The first
    PReLU's linear term then needs no pass over the pairs' hidden units.
    """

    def pairs(slopes: Tensor) -> Tensor:
        return (candidates @ slopes.flatten(1)).view(-1, slopes.shape[2])

    if not (layers and isinstance(layers[0], nn.PReLU)):
        return nn.Sequential(*layers)(pairs(slopes))
    folded = [
        ((linear.weight * prelu.weight).T, (linear.weight * (1 - prelu.weight)).T, linear.bias)
        for prelu, linear in zip(layers[::2], layers[1::2], strict=True)
    ]
    leaked = slopes @ folded[0][0]
    hidden = pairs(torch.cat([leaked[:-1], leaked[-1:] + folded[0][2]])).addmm_(pairs(slopes).relu_(), folded[0][1])
    for of_all, of_positive, bias in folded[1:]:
        hidden = torch.addmm(bias, hidden, of_all).addmm_(hidden.relu_(), of_positive)
    return hidden


def pool_finite(rows: Ragged) -> Tensor:
    """`pool` for finite values. An export takes differences of running sums, since onnxruntime's scatter is slow."""
    if not _is_exporting():
        return pool(rows)
    values = rows.values.double()
    totals = torch.cat([values.new_zeros(1, *values.shape[1:]), values]).cumsum(0).index_select(0, rows.offsets)
    return (totals[1:] - totals[:-1]).to(rows.values.dtype)


def _ages(history: Ragged) -> Tensor:
    """How many entries follow each one in its row."""
    rows = history.row_ids
    return history.offsets[1:].index_select(0, rows) - 1 - torch.arange(rows.shape[0], device=rows.device)


def _age_step(ages: Tensor) -> Tensor:
    """floor(2 * log2(age + 1)), in whole numbers: another runtime might round a logarithm the other way."""
    powers_of_two = 2 ** torch.arange(1, _AGE_STEPS, device=ages.device)
    squares = (ages + 1) * (ages + 1)
    if _is_eager():
        return torch.bucketize(squares, powers_of_two, right=True)
    return (squares[:, None] >= powers_of_two).sum(1)  # ONNX has no search
