"""The user's paths as stores: raw files are packed once, through the cache."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path

import pyarrow.compute as pc

import jagline as jl
from jagline.formats import cached
from jagline.recipes import (
    Data,
    Encoder,
    Splits,
    announce_held_out,
    held_out,
    joined,
    open_stores,
    require_version,
    say,
    say_progress,
)
from jagline.recipes.bertsum._documents import Document, read_documents
from jagline.recipes.bertsum._layout import Layout
from jagline.recipes.bertsum._mapping import lists_by_split
from jagline.recipes.bertsum._options import Options, Packing, Reading
from jagline.recipes.bertsum._packer import VERSION, Packer
from jagline.recipes.bertsum._rows import MODEL_COLUMNS

ENCODER = "encoder"  # the folder with the configuration and tokenizer, in a run or a packed store

_HELD_OUT_SHARE, _MOST_HELD_OUT, _FEWEST_HELD_OUT = 0.1, 2000, 8
_GAPS = {
    "empty": "no text, so the summary is empty",
    "unlabelled": "no summary, so left out",
    "cut": "longer than the encoder's window, so the end is not scored (--windows reads it)",
}


def open_splits(data: Data, reading: Reading, packer: Packer) -> Splits:
    lists = lists_by_split(reading.mapping)

    def split(name: str, paths: Sequence[str]) -> jl.Store | None:
        if not paths and name not in lists:
            return None
        # Files given for a split are taken whole, unless they are those that the lists divide.
        mapping = lists.get(name) if not paths or list(paths) == list(data.train) else None
        return labelled(paths or data.train, replace(reading, mapping=mapping), packer)

    train, valid, test = (split(name, getattr(data, name)) for name in ("train", "valid", "test"))
    assert train is not None
    if valid is not None:
        valid = having_summaries(valid)
    elif data.hold_out:
        train, valid = _hold_out(having_summaries(train))
    return Splits(train, valid, test)


def packed(paths: Sequence[str], reading: Reading, packer: Packer, *, need_summary: bool) -> jl.Store:
    """A row for each document of raw files or stores. A store that was packed in another way is packed again."""
    stores = checked_stores(paths, reading)
    if stores and all(packer.identity.items() <= store.metadata.items() for store in stores):
        return joined(stores)

    def build(folder: Path) -> None:
        say_progress(
            f"packing {', '.join(paths)}" + (" again, for another tokenizer or other options" if stores else "")
        )
        packer.write(_documents(paths, reading, need_summary=need_summary), folder / "rows")

    sources: list[str | Path] = [*paths, *([reading.mapping] if reading.mapping else [])]
    settings = packer.identity | asdict(reading) | {"mapping": reading.mapping is not None}
    what = f"bertsum documents of {', '.join(paths)}"
    return jl.Store(cached(sources, settings, build, what=what, by_name=True) / "rows")


def labelled(paths: Sequence[str], reading: Reading, packer: Packer) -> jl.Store:
    store = packed(paths, reading, packer, need_summary=True)
    if not any(pc.any(pc.not_equal(batch["reference"], "")).as_py() for batch in store.batches(["reference"])):
        raise jl.JaglineError(
            f"no document in {', '.join(paths)} has a summary. A story gives each of its summary's sentences under an "
            "@highlight line; for a table, name the column with --summary-column"
        )
    report_gaps(store, "empty", "unlabelled")
    return store


def having_summaries(store: jl.Store) -> jl.Store:
    if not any(pc.any(pc.equal(batch["reference"], "")).as_py() for batch in store.batches(["reference"])):
        return store

    def build(folder: Path) -> None:
        batches = (batch.filter(pc.not_equal(batch["reference"], "")) for batch in store.batches())
        jl.write(folder / "rows", batches, metadata=store.metadata)

    return jl.Store(
        cached([store.path], {"summaries": True}, build, what=f"{store.url or store.path}, with summaries") / "rows"
    )


def for_training(store: jl.Store, packing: Packing, paths: Sequence[str]) -> jl.Store:
    """The rows that pass the training filters, without their text."""

    def build(folder: Path) -> None:
        columns = [*MODEL_COLUMNS, "rouge", "oracle"]
        batches = store.batches([*columns, "trainable"])
        jl.write(folder / "rows", (batch.filter(batch["trainable"]).select(columns) for batch in batches))

    kept = jl.Store(
        cached([store.path], {"trainable": True}, build, what=f"{store.url or store.path}, for training") / "rows"
    )
    needs = f"a summary and {packing.min_sentences} or more sentences of at least {packing.min_words} words"
    if not len(kept):
        raise jl.JaglineError(f"no document in {', '.join(paths)} has {needs}; lower --min-sentences or --min-words")
    if not any(pc.any(pc.list_flatten(batch["oracle"])).as_py() for batch in kept.batches(["oracle"])):
        raise jl.JaglineError(
            f"no summary in {', '.join(paths)} shares a word with its document. If the text is not English, "
            "pass its --language; otherwise check --summary-column"
        )
    if len(kept) < len(store):
        say(f"training on the {len(kept):,} of {len(store):,} documents that have {needs}")
    return kept


def pack(paths: Sequence[str], out: Path, options: Options, like: Path | None) -> jl.Store:
    source: str | Path = options.encoder or Encoder.DEFAULT
    if like is not None:
        stores = checked_stores([str(like)], Reading())
        options = following(options, stores[0].metadata if stores else run_setup(jl.Run(like)), f"--like {like}")
        source = encoder_folder(like)
    encoder = Encoder(source)
    packer = Packer(Packing.of(options), Layout.of(encoder, options.max_tokens))
    documents = _documents(paths, Reading.of(options), need_summary=False)
    store = packer.write(documents, out, encoder=options.encoder or Encoder.DEFAULT)
    encoder.save(out / ENCODER)
    report_gaps(store, "empty")
    return store


def inheriting(options: Options, earlier: dict) -> Options:
    """`options`, with a store's or a run's choice wherever they hold a default."""
    theirs = earlier["packing"] | {"encoder": earlier.get("encoder", options.encoder)}
    if options.encoder not in (None, theirs["encoder"]):
        del theirs["max_tokens"]  # which the other encoder may not take
    untouched = [field.name for field in fields(Options) if getattr(options, field.name) == field.default]
    return replace(options, **{name: theirs[name] for name in untouched if name in theirs})


def following(options: Options, earlier: dict, owner: str) -> Options:
    """As `inheriting`, where the encoder must be the earlier one."""
    options = inheriting(options, earlier)
    if options.encoder != earlier.get("encoder", options.encoder):
        raise jl.JaglineError(f"{owner} has the encoder {earlier['encoder']!r}; leave out --encoder")
    return options


def checked_stores(paths: Sequence[str], reading: Reading) -> list[jl.Store]:
    stores = open_stores(paths, "bertsum")
    for store in stores:
        require_version(store.path, "bertsum", store.metadata["version"], VERSION)
        if reading.mapping is not None:
            raise jl.JaglineError(
                f"--mapping picks among .story files, and {store.url or store.path} is a store; give it to pack"
            )
    return stores


def run_setup(run: jl.Run) -> dict:
    if run.settings.get("recipe") != "bertsum":
        raise jl.JaglineError(f"{run.url or run.path} is not a bertsum run")
    require_version(run.path, "bertsum", run.settings["setup"]["version"], VERSION)
    return run.settings["setup"]


def encoder_folder(owner: Path) -> Path:
    if not (owner / ENCODER).is_dir():
        raise jl.JaglineError(f"{owner} has no {ENCODER} folder, so it is not a whole bertsum store or run")
    return owner / ENCODER


def report_gaps(store: jl.Store, *kinds: str) -> None:
    for kind in kinds:
        count, places = (store.metadata["gaps"][kind][key] for key in ("count", "places"))
        if count:
            more = f"; and {count - len(places):,} more" if count > len(places) else ""
            say(f"{_GAPS[kind]}: {'; '.join(places)}{more}")


def _documents(paths: Sequence[str], reading: Reading, *, need_summary: bool) -> Iterator[Document]:
    stores = checked_stores(paths, reading)
    if not stores:
        yield from read_documents(paths, reading, need_summary=need_summary)
    for store in stores:
        for batch in store.batches(["id", "sentences", "reference"]):
            for row in batch.to_pylist():
                yield Document(row["id"], row["id"], row["sentences"], row["reference"].splitlines())


def _hold_out(store: jl.Store) -> tuple[jl.Store, jl.Store]:
    wanted = min(max(_HELD_OUT_SHARE * len(store), _FEWEST_HELD_OUT), _MOST_HELD_OUT)
    train, valid = held_out(store, min(wanted / len(store), 0.25))
    announce_held_out(train, valid, "documents")
    return train, valid
