"""The best items for a history, and the attention weights behind each."""

from typing import Any

import torch
from torch import Tensor, nn

import jagline as jl
from jagline.recipes.din._batches import as_ragged
from jagline.recipes.din._catalog import TableRows
from jagline.recipes.din._model import PAIRS_AT_ONCE, Embedded, InterestModel
from jagline.recipes.din._options import Scoring


class Ranker(nn.Module):
    """Scores every item of the vocabulary against each history, with nothing approximated.

    The outputs are `Ragged` over the rows, with an entry for each rank: `item`, its number in the vocabulary; `logit`;
    and the lists `because`, of the history's heaviest items by their numbers in its catalog, and `weights`.
    """

    def __init__(self, model: InterestModel, vocabulary: TableRows, scoring: Scoring) -> None:
        super().__init__()
        self.model, self._scoring = model, scoring
        self._items, self._categories = torch.from_numpy(vocabulary.items), as_ragged(vocabulary.categories)

    def forward(self, batch: dict[str, Any]) -> dict[str, jl.Ragged]:
        device = batch["items"].device
        everything = self.model.embed(self._items.to(device), self._categories.to(device))
        vectors = self.model.embed(batch["items"], batch["categories"]).vectors
        history = batch["history"]
        found = [
            self._rank(everything, vectors, history[row : row + 1], ages, seen)
            for row, (ages, seen) in enumerate(zip(history.with_values(batch["age"]), batch["seen"], strict=True))
        ]
        items, logits, places, weights = zip(*found, strict=True)
        ranks = torch.tensor([len(best) for best in items])
        listed = torch.tensor([each.shape[1] for each in places]).repeat_interleave(ranks)
        because = batch["numbers"][torch.cat([each.flatten() for each in places])]
        columns = {
            "item": torch.cat(items),
            "logit": torch.cat(logits),
            "because": jl.Ragged.from_lengths(because, listed),
            "weights": jl.Ragged.from_lengths(torch.cat([each.flatten() for each in weights]), listed),
        }
        return {name: jl.Ragged.from_lengths(column, ranks) for name, column in columns.items()}

    def _rank(
        self, everything: Embedded, vectors: Tensor, history: jl.Ragged, ages: Tensor, seen: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        def score(items: Tensor) -> tuple[Tensor, Tensor]:
            return self.model.score(vectors, history, ages, everything.pick(items[None]))

        allowed = torch.ones(len(self._items) + 1, dtype=torch.bool, device=vectors.device)
        allowed[seen] = self._scoring.keep_seen
        candidates, at_once = allowed[1:].nonzero()[:, 0], max(1, PAIRS_AT_ONCE // max(1, len(ages)))
        logits, order = torch.cat([score(part)[0][0] for part in candidates.split(at_once)]).sort(
            descending=True, stable=True
        )
        best = candidates[order[: self._scoring.top]]
        weights = torch.cat([score(part)[1].T.expand(len(part), -1) for part in best.split(at_once)])
        # Unnormalised weights can be negative, and those matter as much.
        heaviest = weights.abs().argsort(dim=1, descending=True, stable=True)[:, : self._scoring.explain or None]
        return best, logits[: len(best)], history.values[heaviest], weights.gather(1, heaviest)
