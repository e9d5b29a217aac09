"""The best items for a history, and the attention weights behind each."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

import jagline as jl
from jagline.features._spelling import as_lists
from jagline.interactions._catalog import Catalog, TableRows
from jagline.interactions._histories import prefixes
from jagline.interactions._lists import Lists, positions_in
from jagline.pipeline._scorer import Scorer
from jagline.pipeline._task import probabilities
from jagline.recipes.din._batches import Batch
from jagline.recipes.din._model import PAIRS_AT_ONCE, Embedded, InterestModel
from jagline.recipes.din._options import Scoring


def best_items(scorer: Scorer, ranker: "Ranker", encoded: Any, vocabulary: Catalog) -> Iterator[dict[str, Any]]:
    """The columns of `predict --top`."""
    histories, expander, start = encoded.rows.histories, encoded.transform, 1
    store = histories.store

    def with_seen(batch: Batch, ctx: jl.Context) -> Batch:
        """The whole history counts as seen, whatever --max-history leaves of it."""
        seen = prefixes(store, batch["history"].numpy(), batch["position"].numpy())
        table_rows = Lists(expander.table_rows.items[seen.values], seen.lengths)
        return expander(batch, ctx) | {"seen": table_rows.to_ragged()}

    for rows, found in scorer.stream(replace(encoded, transform=with_seen), ranker):
        best, because = Lists.from_ragged(found["item"]), Lists.from_ragged(found["because"].values)
        yield {
            "row": start + best.row_ids,
            **{name: rows[name].take(best.row_ids) for name in encoded.copied},
            "rank": positions_in(best.lengths) + 1,
            "item": vocabulary.ids.take(best.values),
            "score": probabilities(found["logit"].values),
            "because": as_lists(histories.catalog.ids.take(because.values), because.lengths),
            "weights": Lists(found["weights"].values.values.double().numpy().round(6), because.lengths).to_arrow(),
        }
        start += len(rows)


class Ranker(nn.Module):
    """Scores every item of the vocabulary against each history, with nothing approximated.

    The outputs are `Ragged` over the rows, with an entry for each rank: `item`, its number in the vocabulary; `logit`;
    and the lists `because`, of the history's heaviest items by their numbers in its catalog, and `weights`.
    """

    def __init__(self, model: InterestModel, vocabulary: TableRows, scoring: Scoring) -> None:
        super().__init__()
        self.model, self._scoring = model, scoring
        self._items, self._categories = torch.from_numpy(vocabulary.items), vocabulary.categories.to_ragged()
        self._is_known = torch.from_numpy(~vocabulary.is_free)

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
        candidates, at_once = (
            (allowed[1:] & self._is_known.to(allowed.device)).nonzero()[:, 0],
            max(1, PAIRS_AT_ONCE // max(1, len(ages))),
        )
        logits, order = torch.cat([score(part)[0][0] for part in candidates.split(at_once)]).sort(
            descending=True, stable=True
        )
        best = candidates[order[: self._scoring.top]]
        weights = torch.cat([score(part)[1].T.expand(len(part), -1) for part in best.split(at_once)])
        # Unnormalised weights can be negative, and those matter as much.
        heaviest = weights.abs().argsort(dim=1, descending=True, stable=True)[:, : self._scoring.explain or None]
        return best, logits[: len(best)], history.values[heaviest], weights.gather(1, heaviest)
