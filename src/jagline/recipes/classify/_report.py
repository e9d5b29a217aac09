"""The recipe's panels of a run's report."""

import jagline as jl


def panels(run: jl.Run) -> list[object]:
    return []
