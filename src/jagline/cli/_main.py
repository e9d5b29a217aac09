"""The command tree, the small commands, and what becomes of errors.

Each command imports what it needs, so that help is quick.
"""

import os
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from cyclopts import App, CycloptsError, Parameter

from jagline import WorkerError, __version__
from jagline.cli import _scoring, _training
from jagline.cli._shared import JsonFlag, own_process, show, with_options
from jagline.exporting._folder import DESCRIPTION, Export, is_export
from jagline.pipeline._options import config_options, flag, option_name
from jagline.pipeline._recipe import find_recipe, recipe_names
from jagline.remote._cache import Cache
from jagline.remote._objects import as_url
from jagline.runs._layout import EXPORTS
from jagline.runs._run import Run, check_run, summarise_run, summarise_step
from jagline.runs._storage import is_run
from jagline.util._errors import JaglineError, printable, without_secrets
from jagline.util._files import guarding_inputs
from jagline.util._machine import reuse_freed_memory
from jagline.util._messages import one_command

_BAD_INPUT, _FAILED, _INTERRUPTED = 2, 1, 130
_NOT_THE_RUNS = re.compile(rf"\.|replaced-\d+/|{EXPORTS}/")  # drafts, earlier runs and exports


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the `jagline` command with these arguments, by default the process's, and return its exit status."""
    reuse_freed_memory()
    if arguments is None:
        own_process()
    warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")  # torch's advice, which only Python code can take
    tokens = list(sys.argv[1:] if arguments is None else arguments)
    try:
        if tokens and tokens[0] in _training.RECIPE_COMMANDS:
            tokens = with_config_file(tokens)
        if re.search(r"(^| )--model[ =][\w.]+:", " ".join(tokens)):
            sys.path.append(str(Path.cwd()))  # so that the user's class is found here; installed modules come first
        with guarding_inputs(), one_command():
            return _app(tokens)(tokens, exit_on_error=False, print_error=False) or 0
    except (JaglineError, CycloptsError) as error:
        print(f"jagline: error: {printable(str(error))}", file=sys.stderr)
        return _FAILED if isinstance(error, WorkerError) else _BAD_INPUT
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:  # the reader, such as `head`, has all it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _FAILED


def _app(tokens: list[str]) -> App:
    app = App(
        name="jagline",
        help="Train PyTorch models on ragged data, with the same result on any number of workers.",
        help_format="plaintext",
        version=__version__,
        default_parameter=Parameter(negative=(), consume_multiple=True),
        result_action="return_value",
    )
    app.command(demo, sort_key=0)
    for order, (name, (summary, command)) in enumerate(_training.RECIPE_COMMANDS.items(), 1):
        app.command(group := App(name=name, help=summary, sort_key=order))
        if tokens[:1] == [name]:
            named = [token for token in tokens[1:2] if not token.startswith("-")]
            given = {option_name(token.partition("=")[0]) for token in tokens if token.startswith("--")}
            for recipe_name in named or recipe_names():
                recipe = find_recipe(recipe_name)
                group.command(_training.for_recipe(command, recipe, given), name=recipe_name, help=recipe.summary)
    scoring = _scoring.options_for(tokens)
    app.command(with_options(_scoring.evaluate, scoring), name="eval", sort_key=1.1)
    app.command(with_options(_scoring.compare, scoring), sort_key=1.15)
    app.command(with_options(_scoring.predict, scoring), sort_key=1.2)
    app.command(_scoring.export, sort_key=1.3)
    app.command(report, sort_key=1.4)
    app.command(inspect, sort_key=10)
    app.command(cache := App(name="cache", help="List or clear the cache of packed input and downloads.", sort_key=11))
    cache.command(list_cache, name="list")
    cache.command(clear_cache, name="clear")
    return app


def with_config_file(tokens: list[str]) -> list[str]:
    """The command line, with the options of its `--config` added."""
    pairs = [token.split("=", 1) if token.startswith("--") else [token] for token in tokens]
    words = [word for pair in pairs for word in pair]
    if "--config" not in words[2:-1]:
        return tokens
    given = [word for word in words if word.startswith("--")]
    options = config_options(words[words.index("--config") + 1], find_recipe(tokens[1]).Options, given)
    return tokens + [token for name, value in options.items() for token in _flags(name, value)]


def _flags(name: str, value: Any) -> Iterator[str]:
    if isinstance(value, list) and value and all(isinstance(item, str) for item in value):
        yield from (f"{flag(name)}={item}" for item in value)
    elif isinstance(value, list):
        yield f"{flag(name)}={','.join(map(str, value))}"
    else:
        yield f"{flag(name)}={str(value).lower() if isinstance(value, bool) else value}"


def demo(*, out: Path | None = None, rows: int = 60_000, workers: int = 1) -> None:
    """Train a click model on a synthetic log, by the same path as on real data.

    Args:
        out: Keep the log and the run in this folder.
        rows: Rows in the training file.
        workers: Processes that share each step.
    """
    from jagline.recipes._demo import run_demo

    show(run_demo(out, rows, workers), as_json=False)


def inspect(path: str, /, *, step: int | None = None, as_json: JsonFlag = False) -> None:
    """Describe a store, a run or an export, after checking all its checksums.

    Args:
        path: A store, a run folder or an export.
        step: Show the rows of this step of a run, counted from 0.
    """
    from jagline.store._manifest import MANIFEST, is_store
    from jagline.store._store import Store, summarise_store

    if step is not None:
        show(summarise_step(Run(path), step), as_json=as_json)
    elif is_run(path):
        check_run(run := Run(path))
        for manifest in run.path.glob(f"**/{MANIFEST}"):  # a recipe's stores hold their own checksums
            if not _NOT_THE_RUNS.match(str(manifest.relative_to(run.path))) and is_store(manifest.parent):
                Store(manifest.parent).verify()
        for description in run.path.glob(f"{EXPORTS}/*/{DESCRIPTION}"):
            Export(description.parent).check()
        show(summarise_run(run), as_json=as_json)
    elif is_export(path):
        (export := Export(path)).check()
        kind = {name: export.description[name] for name in ("version", "recipe") if name in export.description}
        checksums = "verified" if "files" in export.description else "none"
        show({"kind": "export"} | kind | export.origin | {"checksums": checksums}, as_json=as_json)
    elif as_url(path) or Path(path).is_dir():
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


def report(runs: list[str], /, *, out: str | None = None) -> None:
    """Write one self-contained HTML page about a run, or several side by side.

    Args:
        runs: Run folders, or their URLs.
        out: The .html file to write. By default report.html: in the run, or for several runs in the current folder.
    """
    from jagline.tools._report._page import report

    print(without_secrets(report(runs, out=out)))
