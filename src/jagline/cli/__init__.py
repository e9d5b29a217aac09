"""The `jagline` command: parsing and printing. Results go to standard output, and all else to standard error."""

from jagline.cli._main import main

__all__ = ["main"]
