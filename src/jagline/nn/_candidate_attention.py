"""The attention of the Deep Interest Network (Zhou et al., 2018), on the real entries of histories."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from jagline.loading._ragged import Ragged
from jagline.nn._ops import pool, softmax
from jagline.nn._perceptron import Activation, perceptron

_AGE_STEPS = 32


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
        weights = softmax(self.scores(history, candidates[:, None]))
        return pool(history.with_values(weights.values * history.values))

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
            if ages is None:
                ages = history.offsets[1:].index_select(0, rows) - 1 - torch.arange(rows.shape[0], device=rows.device)
            scores = scores + self.age_steps.cumsum(0).index_select(0, _age_step(ages))[:, None]
        return history.with_values(scores.to(entries.dtype))


def _age_step(ages: Tensor) -> Tensor:
    """floor(2 * log2(age + 1)), in whole numbers: another runtime might round a logarithm the other way."""
    powers_of_two = 2 ** torch.arange(1, _AGE_STEPS, device=ages.device)
    return (((ages + 1) * (ages + 1))[:, None] >= powers_of_two).sum(1)
