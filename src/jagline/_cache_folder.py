"""Where jagline keeps what it can make or fetch again."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """`$JAGLINE_CACHE`, else `$XDG_CACHE_HOME/jagline`, else `~/.cache/jagline`."""
    if chosen := os.environ.get("JAGLINE_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "jagline"
