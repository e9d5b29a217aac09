"""`inspect` and `cache`."""

from dataclasses import replace
from datetime import datetime
from pathlib import Path

from jagline.cli._printing import JsonFlag, show
from jagline.exporting._folder import DESCRIPTION, Export, is_export
from jagline.remote._cache import Cache
from jagline.remote._objects import as_url
from jagline.runs._layout import EXPORTS
from jagline.runs._run import Run, check_run, summarise_run, summarise_step
from jagline.runs._storage import is_run
from jagline.util._errors import JaglineError, printable


def inspect(path: str, /, *, step: int | None = None, as_json: JsonFlag = False) -> None:
    """Describe a store, a run or an export, after checking all its checksums.

    Args:
        path: A store, a run folder or an export.
        step: Show the rows of this step of a run, counted from 0.
    """
    if step is not None:
        show(summarise_step(Run(path), step), as_json=as_json)
    elif is_run(path):
        check_run(run := Run(path))
        for description in run.path.glob(f"{EXPORTS}/*/{DESCRIPTION}"):
            Export(description.parent).check()
        show(summarise_run(run), as_json=as_json)
    elif is_export(path):
        (export := Export(path)).check()
        told = {name: export.description[name] for name in ("version", "recipe", "step") if name in export.description}
        show(
            {"kind": "export"} | told | {"checksums": "verified" if "files" in export.description else "none"},
            as_json=as_json,
        )
    elif as_url(path) or Path(path).is_dir():
        from jagline.store._store import Store, summarise_store

        show(summarise_store(Store(path)), as_json=as_json)
    else:
        raise JaglineError(f"{path} is not a folder; inspect takes a store, a run or an export")


def list_cache() -> None:
    """List what is in the cache, the most recently used first."""
    items = (cache := Cache()).items()[::-1]
    entries, downloads = [item for item in items if item.what], [item for item in items if not item.what]
    if downloads:
        total = sum(item.size for item in downloads)
        entries.append(replace(downloads[0], what=f"{len(downloads):,} downloaded shards and raw files", size=total))
    for entry in sorted(entries, key=lambda entry: -entry.used):
        used = datetime.fromtimestamp(entry.used / 1e9)
        print(f"{used:%Y-%m-%d %H:%M}  {entry.size / 1e6:10,.1f} MB  {printable(entry.what)}")
    print(f"{len(entries)} entries, {sum(entry.size for entry in entries) / 1e6:,.1f} MB, in {cache.folder}")


def clear_cache() -> None:
    """Empty the cache, but for what running jobs use. Runs do not need it: a resume packs its input again."""
    cache = Cache()
    freed, kept = cache.clear(), sum(item.size for item in cache.items())
    print(f"freed {freed / 1e6:,.1f} MB" + (f"; {kept / 1e6:,.1f} MB are in use, and stay" if kept else ""))
