"""The report's panels for a model that chooses among classes."""

from collections import Counter
from collections.abc import Iterator, Sequence

from jagline.recipes.panels import Bars, Panel, Table

_MOST_CLASSES = 20


def class_panels(
    classes: Sequence[str], labels: Sequence[str], chosen: Sequence[str], source: str, suffix: str = ""
) -> Iterator[Panel]:
    """Each class's accuracy, and which classes are confused. `source` names the rows, and `suffix` ends the titles."""
    sizes, pairs = Counter(labels), Counter(zip(labels, chosen, strict=True))
    accuracies = sorted(((name, pairs[name, name] / size) for name, size in sizes.items()), key=lambda pair: pair[1])
    cut = f"The worst {_MOST_CLASSES} of {len(sizes):,} classes" if len(sizes) > _MOST_CLASSES else "The worst first"
    yield Bars(
        title=f"Accuracy by class{suffix}", note=f"{cut}, on {source}.", bars=accuracies[:_MOST_CLASSES], percent=True
    )
    if len(classes) <= _MOST_CLASSES:
        yield Table(
            title=f"Confusion matrix{suffix}",
            note=f"A row is a true class and a column a predicted one, on {source}.",
            columns=["", *classes],
            rows=[[true, *(pairs[true, predicted] for predicted in classes)] for true in classes],
            shaded=True,
        )
    else:
        mistakes = [(true, predicted, count) for (true, predicted), count in pairs.most_common() if true != predicted]
        columns = ["true", "predicted", "rows"]
        yield Table(
            title=f"Commonest mistakes{suffix}", note=f"On {source}.", columns=columns, rows=mistakes[:_MOST_CLASSES]
        )
