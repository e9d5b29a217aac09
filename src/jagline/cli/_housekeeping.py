"""`inspect` and `cache`."""

from pathlib import Path

from jagline._errors import JaglineError
from jagline.cli._printing import JsonFlag, show
from jagline.remote._urls import as_url
from jagline.runs._remote import is_run
from jagline.runs._run import Run
from jagline.runs._summary import summarise_run, summarise_step


def inspect(path: str, /, *, step: int | None = None, as_json: JsonFlag = False) -> None:
    """Describe a store, after checking all its checksums, or a run.

    Args:
        path: A store or a run folder.
        step: Show the rows of this step of a run, counted from 0.
    """
    if step is not None:
        show(summarise_step(Run(path), step), as_json=as_json)
    elif is_run(path):
        show(summarise_run(Run(path)), as_json=as_json)
    elif as_url(path) or Path(path).is_dir():
        from jagline.store._store import Store
        from jagline.store._summary import summarise_store

        show(summarise_store(Store(path)), as_json=as_json)
    else:
        raise JaglineError(f"{path} is not a folder; inspect takes a store or a run")


def list_cache() -> None:
    """List what is in the cache, the most recently used first."""
    from jagline.formats import cache_folder
    from jagline.formats._cache import cache_entries

    entries = cache_entries()
    for entry in entries:
        print(f"{entry.used:%Y-%m-%d %H:%M}  {entry.size / 1e6:10,.1f} MB  {entry.what}")
    print(f"{len(entries)} entries, {sum(entry.size for entry in entries) / 1e6:,.1f} MB, in {cache_folder()}")


def clear_cache() -> None:
    """Empty the cache. Runs do not need it: a resume packs its input again."""
    from jagline.formats import _cache

    print(f"freed {_cache.clear_cache() / 1e6:,.1f} MB")
