"""Reports of runs, with their recipes' panels."""

import jagline as jl


def leave_report(run: jl.Run, test_scores: dict[str, float] | None) -> None:
    """Write the run's own page into its folder."""
