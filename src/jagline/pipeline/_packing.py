"""The user's paths as stores. Raw files are packed once, through the cache."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import jagline as jl
from jagline.cluster._team import ShareDone, Team, Workers
from jagline.formats._cache import cached
from jagline.formats._input_file import read_options
from jagline.formats._paths import expand
from jagline.formats._pieces import whole_files
from jagline.formats._raw_input import Source
from jagline.loading._derived import cached_for, derived
from jagline.pipeline._preprocessor import Preprocessor, Splits
from jagline.pipeline._recipe import Data, Recipe, Setup
from jagline.pipeline._run_records import COLUMNS, EXAMPLE, HELD_OUT
from jagline.pipeline._task import Task
from jagline.remote._cache import cache_folder, temporary_folder
from jagline.remote._copies import with_local_paths
from jagline.remote._objects import locate
from jagline.runs._storage import is_run
from jagline.store._manifest import is_store
from jagline.store._shared_writing import Upload
from jagline.store._store import Store
from jagline.store._write import store_target
from jagline.util._errors import JaglineError
from jagline.util._files import PathLike, guarding_inputs, refuse_input, sweep, write_json
from jagline.util._imports import code_checksum
from jagline.util._machine import return_free_memory
from jagline.util._messages import Notice, quietly, recording_notices, say, say_again, say_progress

_ROWS = "rows"  # the store in an entry of the cache
TEXT_ENCODING = "text_encoding"  # in a store's metadata: the `--encoding` of the files that it was packed from
WORTH_WORKERS = 512 << 20  # bytes: `train` packs less than this in one process, since starting others takes seconds
_ALONE = Workers()
_EXAMPLE_ROWS = 16
_CHECKS = ("strict", "allow_missing")  # the fields of `Scoring` that decide whether rows are refused


@dataclass(frozen=True, kw_only=True)
class Prepared(Setup):
    """A task's `Setup`, with what the pipeline adds to it."""

    options: Any
    """The task's options, in which `Task.setup` may have filled in defaults. The run keeps these."""
    train_in_full: jl.Store
    """The training rows with all the columns that `valid` and `test` have, for the report."""
    leaks: Mapping[str, str]
    """A sentence for each column that looks like a later outcome of the label."""
    changes: Mapping[str, Any]
    """For `--continue-from`: the ids that were `added` and `forgotten`, and the columns that `shifted`."""
    scored_before: Sequence[str]
    """For `--continue-from`: the paths of the rows that the earlier model scores."""


def prepare(
    recipe: Recipe, data: Data, options: Any, workers: Workers = _ALONE, shared: Path | None = None
) -> Prepared:
    """Pack and split the user's data, and have the recipe's task set up the training. `shared` is for `workers.run`."""
    packer, rule, options = Packer(recipe, workers, shared), recipe.hold_out(), with_local_paths(options)
    paths = {"train": data.train, "valid": data.valid, "test": data.test}
    repeated = _roles_with_training_files(data)
    given = {role: packer.source(some, options, purpose="validate") for role, some in paths.items() if some}
    sources = rule.sources(given, data)
    sources["train"] = replace(sources["train"], purpose="train")
    preprocessor, train = packer.training_rows(sources["train"], data)
    say(preprocessor.describe(train))
    valid, test = (packer.rows(sources[role], preprocessor) if role in sources else None for role in ("valid", "test"))
    splits = rule.splits(Splits(train, valid, test), data, preprocessor)
    return_free_memory()  # or packing's would stay resident through the whole training
    task = recipe.task(preprocessor, options)
    setup = rule._adjusted(task.setup(splits, data), data)
    for role in repeated:  # a recipe may have divided the files' rows, and some warn of test rows when they score them
        is_told_later = role == "test" and recipe.task.learnt_share is not Task.learnt_share
        if not is_told_later and len(getattr(setup, role) or ()) >= len(setup.train):
            say(f"warning: the model learns the files of --{role}, so its scores on them are too good")
    columns = _training_columns([train, *sources["train"].stores])
    files = packer.saved(task.preprocessor, setup.train, columns) | dict(setup.files)
    if recipe.export is None:
        rows = setup.train
        files[EXAMPLE] = derived(rows, "its first rows", lambda: [next(rows.batches()).slice(0, _EXAMPLE_ROWS)]).path
    settings = dict(setup.settings) or {"preprocessor": task.preprocessor.fingerprint}
    if share := sources["train"]._share:
        settings[HELD_OUT] = share.share
    given_by_task = vars(replace(setup, files=files, settings=settings))
    found: dict[str, Any] = {
        "leaks": preprocessor.leaks,
        "changes": preprocessor.changes,
        "scored_before": rule._scored_before(data) if data.continued and not data.resumed else (),
    }
    return Prepared(**given_by_task, options=task.options, train_in_full=splits.train, **found)


def _roles_with_training_files(data: Data) -> list[str]:
    """Which of "valid" and "test" name all the training files. To name only some is a mistake, and is refused."""

    def files(paths: Sequence[str]) -> set[str]:
        with suppress(JaglineError), quietly():  # whoever reads them says what is wrong
            found: list[Any] = [file for path in paths for file in ([locate(path)] if is_store(path) else expand(path))]
            return {os.path.realpath(file) if isinstance(file, Path) else getattr(file, "url", file) for file in found}
        return set()

    train, roles = files(data.train if data.valid or data.test else ()), []
    for role in ("valid", "test"):
        if (shared := train & files(getattr(data, role))) and shared != train:
            raise JaglineError(
                f"{min(shared)} is among the files of both --train and --{role}, so the model would be scored on rows "
                "that it has learnt; give --train its own files alone, by name or with a glob"
            )
        roles += [role] if shared else []
    return roles


def pack(
    recipe: Recipe, paths: Sequence[str], out: Path, options: Any, like: PathLike | None = None, **sharing: Any
) -> jl.Store:
    """Write a store that can stand for `paths`, with the vocabularies of the store or run `like`."""
    packer, options = Packer(recipe), with_local_paths(options)
    source = packer.source(paths, options, purpose="pack", **sharing)
    inherited = None if like is None else recipe.preprocessor.inherit(source, _store_or_run(recipe, like), None)
    preprocessor, store = packer.pack(source, out, inherited)
    source.bad_rows.report()
    say(preprocessor.describe(store))
    return store


def pack_on(
    workers: Workers, recipe: Recipe, paths: Sequence[str], out: str, options: Any, like: str | None, *, overwrite: bool
) -> int | None:
    """`jagline pack`, to a folder or a URL. Returns the number of rows, or None in a launcher's further processes."""
    is_shared = recipe.preprocessor._shares_work(Packer(recipe).source(paths, options), None)
    if not is_shared and workers.count > 1:
        say(f"{recipe.name} packs in one process, so it does not use --workers")
        workers = replace(workers, count=1)

    def job(team: Team) -> int | None:
        if not is_shared:
            if team.rank:
                return None
            team = Team()
        with guarding_inputs(), _following(team), ExitStack() as stack:
            with team.agreeing():
                folder = "" if team.rank else str(stack.enter_context(store_target(out, overwrite=overwrite)))
            folder = team.broadcast(folder)
            with team.agreeing():
                if url is None and not Path(folder).is_dir():
                    raise JaglineError(
                        f"worker {team.rank} does not see what worker 0 writes at {out}; give --out a folder that all "
                        "the machines share, or a URL"
                    )
            upload = Upload(url, overwrite) if url and team.size > 1 else None
            return len(pack(recipe, paths, Path(folder), options, like, _team=team, _upload=upload))
        return None

    url = place if isinstance(place := locate(out), str) else None
    parent = None if url else Path(place).resolve().parent
    refuse_input(place)  # other processes do not know the command's inputs
    try:
        return workers.run(job, shared=parent)
    except BaseException:
        with suppress(OSError):
            sweep(parent or cache_folder())  # the workers were killed
        raise


@contextmanager
def _following(team: Team) -> Iterator[None]:
    """Worker 0 tells the user all that the others would, and it alone finishes the store."""
    with suppress(ShareDone), quietly() if team.rank else nullcontext():
        yield


def _store_or_run(recipe: Recipe, like: PathLike) -> jl.Store | jl.Run:
    if stores := open_stores([str(like)], recipe.name):
        return stores[0]
    if not is_run(like) or (run := jl.Run(like)).settings.get("recipe") != recipe.name:
        raise jl.JaglineError(f"--like takes a store or a run of {recipe.name}, and {like} is neither")
    return run


def _training_columns(stores: Sequence[jl.Store]) -> dict[str, list[str]]:
    """The content of a run's `COLUMNS`."""
    keys = {"columns": "training_columns", "optional": "optional_columns"}
    return {
        name: sorted({each for store in stores for each in store.metadata.get(key, ())}) for name, key in keys.items()
    }


class Packer:
    """Packs a recipe's raw rows, through the cache."""

    def __init__(self, recipe: Recipe, workers: Workers = _ALONE, shared: Path | None = None) -> None:
        self._name, self._kind = recipe.name, recipe.preprocessor
        self._workers, self._shared = workers, shared
        self._metadata = {"recipe": recipe.name}

    def source(self, paths: Sequence[str], options: Any, **how: Any) -> Source:
        return Source(paths=tuple(paths), stores=open_stores(paths, self._name), options=options, **how)

    def training_rows(self, source: Source, data: Data) -> tuple[Preprocessor, jl.Store]:
        """The preprocessor, which is inherited, grown or fitted, and the training rows as it encodes them."""
        kind, options = self._kind, source.options
        known = kind.load(data.continued, options) if data.continued else kind.inherit(source, data.init, data.resumed)
        if known is None:
            train = self._cached(source, None, lambda source, out: self.pack(source, out, None))
        elif data.continued and not data.resumed:  # a resumed run's preprocessor has grown already

            def grow(source: Source, out: Path) -> None:
                known.grow_and_write(source, out, self._metadata_for(source), data.forget_after)[0].save(out)

            train = self._cached(source, None, grow, {"grown": known.cache_key, "forget_after": data.forget_after})
        else:
            return known, self.rows(source, known)
        return kind.load(train, options), train  # as after `pack`, the store holds the new preprocessor

    def rows(self, source: Source, preprocessor: Preprocessor) -> jl.Store:
        """The rows as `preprocessor` encodes them."""
        if source.stores and (store := preprocessor.reuse(source)) is not None:
            return store
        return self._cached(
            source, preprocessor, lambda source, out: preprocessor.write(source, out, self._metadata_for(source))
        )

    def pack(self, source: Source, out: Path, preprocessor: Preprocessor | None) -> tuple[Preprocessor, jl.Store]:
        """Write a store that holds its preprocessor. Without one, one is fitted."""
        if preprocessor is None:
            preprocessor, store = self._kind.fit_and_write(source, out, self._metadata_for(source))
        else:
            store = preprocessor.write(source, out, self._metadata_for(source))
        preprocessor.save(out)
        return preprocessor, store

    def saved(self, preprocessor: Preprocessor, train: jl.Store, columns: dict[str, list[str]]) -> dict[str, Path]:
        """What `save` writes, and the names of the training tables' columns, for the run to keep."""

        def build(folder: Path) -> None:
            preprocessor.save(folder)
            if any(columns.values()):
                write_json(folder / COLUMNS, {"format": "jagline-columns", "version": 1} | columns)

        settings = self._metadata | {"saved": preprocessor.cache_key, "columns": columns}
        folder = cached_for(train, settings, build, what=f"the {self._name} preprocessor")
        return {path.name: path for path in sorted(folder.iterdir())}

    def _metadata_for(self, source: Source) -> dict[str, Any]:
        """The lists of columns are still empty. Reading the rows fills them, before the metadata is written."""
        columns, encoding = source.training_columns, read_options().encoding
        found = {"training_columns": columns.names, "optional_columns": columns.optional}
        return self._metadata | found | ({TEXT_ENCODING: encoding} if encoding else {})

    def _cached(
        self,
        source: Source,
        preprocessor: Preprocessor | None,
        write: Callable[[Source, Path], object],
        growth: Any = None,
    ) -> jl.Store:
        def build(folder: Path, team: Team | None = None) -> None:
            own = source if team is None else replace(source, _team=team)
            if not source.scoring:
                say_progress(f"packing {source.name}" + (f" on {team.size} workers" if team else ""))
            with own._dividing(must_read=True):
                write(own, folder / _ROWS)
                own.bad_rows.report()

        known, dependencies = source.training_columns, self._kind.depends_on(source, preprocessor)
        settings = self._metadata | {
            "preprocessor": None if preprocessor is None else preprocessor.fingerprint,
            "code": code_checksum(self._kind),
            "settings": dependencies.settings,
            "growth": growth,
            "further files": len(dependencies.files),
            "use": [source.purpose, source.part],
            "share": (share := source._share) and [share.share, share.held_out, share.whole_files],
            "checks": [source.bad_rows.skip, *(getattr(source.options, name, False) for name in _CHECKS)],
            "known columns": source.scoring and [known.names, known.optional],
            "names": _relative_names(source.paths) if dependencies.names else None,
        }
        what = f"{self._name} rows of {source.name}"
        entry = partial(cached, [*source.paths, *dependencies.files], settings, what=what)
        is_shared = not source.scoring and self._kind._shares_work(source, preprocessor)
        if not (is_shared and (self._workers.count > 1 or self._workers.are_launched) and _is_large(source)):
            folder = entry(build)
        elif self._workers.are_launched:
            folder = self._workers.run(partial(_build_as_member, entry, build), self._shared) or entry(build)
        else:
            folder = entry(partial(_build_in_workers, self._workers, build))
        return jl.Store(folder / _ROWS)


def _is_large(source: Source) -> bool:
    return sum(file.size for file in whole_files(source.paths)) >= WORTH_WORKERS


def _build_in_workers(workers: Workers, build: Callable[[Path, Team], None], folder: Path) -> None:
    def job(team: Team) -> list[Notice]:
        with recording_notices() as notices, _following(team):
            build(folder, team)
        return notices

    notices = workers.run(job)
    with quietly():  # worker 0 has shown them, and the cache keeps them for later runs
        say_again(notices)


def _build_as_member(entry: Callable[..., Path], build: Callable[[Path, Team], None], team: Team) -> Path | None:
    """A launcher's processes build an entry together if they share the cache. Worker 0 then returns its folder."""
    with temporary_folder() as own:
        mark = Path(team.broadcast(str(own)))
        if not all(team.gathered(mark.is_relative_to(cache_folder()) and mark.is_dir())):
            return None
    if team.rank:
        if folder := team.broadcast(""):
            with _following(team):
                build(Path(folder), team)
        return None
    built = []

    def together(folder: Path) -> None:
        built.append(team.broadcast(str(folder)))
        build(folder, team)

    found = entry(together)
    if not built:
        team.broadcast("")
    return found


def _relative_names(paths: Sequence[str]) -> list[str]:
    """The local files' names from the folder that holds them all, so that this folder can be moved."""
    files = [file.absolute() for file in expand(paths) if isinstance(file, Path)]
    shared = os.path.commonpath([file.parent for file in files]) if files else ""
    return [str(file.relative_to(shared)) for file in files]


def open_stores(paths: Sequence[str], recipe: str) -> list[Store]:
    """The stores that `paths` name, or an empty list if they are raw files. A store's metadata names its recipe."""
    stores = [Store(path) for path in paths if is_store(path)]
    if stores and len(stores) < len(paths):
        raise JaglineError(
            f"{stores[0].url or stores[0].path} is a store and other paths beside it are not; give stores or raw files"
        )
    for store in stores:
        if store.metadata.get("recipe") != recipe:
            raise JaglineError(f"the store {store.url or store.path} was not made by `jagline pack {recipe}`")
    return stores
