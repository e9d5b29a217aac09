"""`report`."""


def report(runs: list[str], /) -> None:
    """Write one HTML page about runs."""
