"""The recipe's panels of a run's report: each class's accuracy, and what is taken for what."""

from collections import Counter
from collections.abc import Iterator

import jagline as jl
from jagline.recipes.classify._defaults import scoring_batch
from jagline.recipes.classify._model import Transform
from jagline.recipes.classify._rows import Encoding
from jagline.recipes.panels import Bars, Panel, Sample, Table

_BATCHES = 8  # larger images come in smaller batches, so this bounds the work
_MOST_CLASSES = 20


def panels(sample: Sample) -> Iterator[Panel]:
    encoding = Encoding.load(sample.run.path)
    classes, batch_size = encoding.classes, scoring_batch(encoding.form)
    rows = sample.pick(_BATCHES * batch_size)
    source = f"{len(rows):,} of {len(sample.store):,} rows" if len(rows) < len(sample.store) else f"{len(rows):,} rows"
    chosen = sample.predict(rows, batch_size=batch_size, transform=Transform(encoding)).argmax(1).tolist()
    labels: list[str] = jl.take(sample.store, rows, columns=["label"])["label"]
    sizes, pairs = Counter(labels), Counter(zip(labels, (classes[number] for number in chosen), strict=True))

    accuracies = sorted(((name, pairs[name, name] / size) for name, size in sizes.items()), key=lambda pair: pair[1])
    cut = f"The worst {_MOST_CLASSES} of {len(sizes):,} classes" if len(sizes) > _MOST_CLASSES else "The worst first"
    yield Bars(title="Accuracy by class", note=f"{cut}, on {source}.", bars=accuracies[:_MOST_CLASSES], percent=True)
    if len(classes) <= _MOST_CLASSES:
        yield Table(
            title="Confusion matrix",
            note=f"A row is a true class and a column a predicted one, on {source}.",
            columns=["", *classes],
            rows=[[true, *(pairs[true, predicted] for predicted in classes)] for true in classes],
            shaded=True,
        )
    else:
        mistakes = [[true, predicted, count] for (true, predicted), count in pairs.most_common() if true != predicted]
        columns = ["true", "predicted", "rows"]
        yield Table(title="Commonest mistakes", note=f"On {source}.", columns=columns, rows=mistakes[:_MOST_CLASSES])
