"""`report`."""


def report(runs: list[str], /, *, out: str | None = None) -> None:
    """Write one self-contained HTML page about a run, or several side by side.

    Args:
        runs: Run folders, or their URLs.
        out: The .html file to write. By default report.html: in the run, or for several runs in the current folder.
    """
    from jagline.tools._report._page import report

    print(report(runs, out=out))
