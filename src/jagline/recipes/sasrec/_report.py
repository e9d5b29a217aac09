"""The recipe's panel of a run's report: the model beside the baselines, for lists of each length."""

from collections.abc import Iterator

import jagline as jl
from jagline.interactions._catalog import Catalog
from jagline.interactions._histories import Rows
from jagline.recipes._histories import VOCABULARY
from jagline.recipes.panels import Curves, Panel, Sample
from jagline.recipes.sasrec._baselines import COUNTS, Baselines, metrics
from jagline.recipes.sasrec._batches import Queries

_ROWS = 1024
_TOPS = (1, 2, 5, 10, 20, 50, 100)


def panels(sample: Sample) -> Iterator[Panel]:
    vocabulary, rows = Catalog.open(sample.run.path / VOCABULARY), sample.pick(_ROWS)
    queries = Queries(Rows.of(sample.store), vocabulary, vocabulary, sample.model.options)
    ranks = {"model": sample.predict(rows, transform=queries)["rank"].numpy()}
    ranks |= Baselines(jl.Store(sample.run.path / COUNTS), len(vocabulary)).ranks(queries(jl.take(sample.store, rows)))
    yield Curves(
        title="Hit rate by the length of the list",
        note=f"How often the next item is among the best K, for {len(rows):,} rows.",
        x="K",
        y="hit rate",
        lines={name: [(top, metrics(found, top)[f"hr@{top}"]) for top in _TOPS] for name, found in ranks.items()},
    )
