"""The user's paths as stores: raw files are packed once, through the cache."""

import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import jagline as jl
from jagline.formats import BadRows, cached, input_files
from jagline.recipes import Data, announce_held_out, held_out, joined, open_stores, require_version, say
from jagline.recipes.classify._encoding import FILE, Encoding, labels_in
from jagline.recipes.classify._options import Access, Options
from jagline.recipes.classify._packing import VERSION, settled, unknown_label, write_store
from jagline.recipes.classify._reading import dependencies
from jagline.recipes.classify._rows import Form, Reading

_MOST_HELD_OUT = 10_000


@dataclass(frozen=True)
class Splits:
    encoding: Encoding
    encoding_file: Path
    train: jl.Store
    valid: jl.Store | None
    test: jl.Store | None


def open_splits(data: Data, options: Options) -> Splits:
    if data.init is None:
        whole = _training_store(data.train, options)
        classes = _classes(whole, data.train)
    else:
        first = Encoding.load(data.init.path)
        whole, classes = store_like(data.train, first.form, options, first.classes), first.classes
    train, valid = _with_held_out(whole) if data.hold_out else (whole, None)
    folder = _fitted(train, classes, options.min_count) if data.init is None else data.init.path
    encoding = Encoding.load(folder)
    form = encoding.form
    say(f"{len(train):,} {form.describe()}, in {len(classes):,} classes")
    if data.init is None and (origins := _origins(form)):
        say(origins)
    if data.valid:
        valid = store_like(data.valid, form, options, classes)
    test = store_like(data.test, form, options, classes) if data.test else None
    return Splits(encoding, folder / FILE, train, valid, test)


def store_like(paths: Sequence[str], form: Form, access: Access, classes: Sequence[str] | None) -> jl.Store:
    """The rows of raw files or packed stores, in the form of the training rows. Without `classes`, for prediction."""
    if packed := open_stores(paths, "classify"):
        store = _joined(packed, form)
        for label in sorted(set(labels_in(store)) - set(classes)) if classes else ():
            raise jl.JaglineError(f"{', '.join(paths)}: {unknown_label(label, classes or [])}; pack it without those")
        return store
    reading = reading_for(form, access, need_label=classes is not None)
    return _cached(paths, reading, classes, lambda out: write_store(paths, out, reading, classes))


def pack(paths: Sequence[str], out: Path, options: Options, like: Path | None) -> jl.Store:
    if like is None:
        return _write_first(paths, out, reading_for(_chosen_form(options), options))
    form = Encoding.load(like).form if (like / FILE).exists() else _form_of(jl.Store(like))
    return write_store(paths, out, reading_for(form, options))


def _training_store(paths: Sequence[str], options: Options) -> jl.Store:
    if packed := open_stores(paths, "classify"):
        form = _form_of(packed[0])
        if options.height_and_width() not in (None, form.size) or options.channels not in (None, form.channels):
            raise jl.JaglineError(
                f"{packed[0].url or packed[0].path} holds {form.describe()}; give --size and --channels to pack"
            )
        return _joined(packed, form)
    reading = reading_for(_chosen_form(options), options)
    return _cached(paths, reading, None, lambda out: _write_first(paths, out, reading))


def _write_first(paths: Sequence[str], out: Path, reading: Reading) -> jl.Store:
    for path in paths:
        _warn_of_test_files(path)
    return write_store(paths, out, replace(reading, form=settled(paths, reading)))


def _warn_of_test_files(path: str) -> None:
    """MNIST's and CIFAR's downloads hold both splits in one folder."""
    names = (file.name.removeprefix(str(Path(path))) for file in input_files(path))
    by_kind = {bool(re.search(r"/(test|t10k)[/_.-][^/]*(/[^/]*)?$", name)): name for name in names}
    if len(by_kind) == 2:
        say(f"warning: {path} seems to hold test data too, such as {by_kind[True]}; all of it is read as one set")


def _cached(
    paths: Sequence[str], reading: Reading, classes: Sequence[str] | None, write: Callable[[Path], jl.Store]
) -> jl.Store:
    further, names = dependencies(paths, reading)
    how = [VERSION, asdict(reading.form), reading.need_label, reading.bad_rows.skip, classes, names]
    what = f"classify rows of {', '.join(paths)}"
    return jl.Store(cached([*paths, *further], {"classify": how}, lambda to: write(to / "rows"), what=what) / "rows")


def _fitted(train: jl.Store, classes: list[str], min_count: int) -> Path:
    def build(folder: Path) -> None:
        Encoding.fit(train, _form_of(train), classes, min_count).save(folder)

    settings = {"classify": [VERSION, classes, min_count]}
    return cached([train.path], settings, build, what=f"classify statistics of {train.path}")


def _chosen_form(options: Options) -> Form:
    return Form(
        kind="text" if options.text_column else None,
        size=options.height_and_width(),
        channels=options.channels,
        interleaved=options.interleaved,
        max_words=options.max_words,
        text=options.text_column,
    )


def reading_for(form: Form, access: Access, *, need_label: bool = True) -> Reading:
    return Reading(
        form=replace(form, label=access.label or form.label),
        bad_rows=BadRows(skip=access.skip_bad_rows),
        need_label=need_label,
        image_root=access.image_root,
    )


def _form_of(store: jl.Store) -> Form:
    if store.metadata.get("recipe") != "classify":
        raise jl.JaglineError(f"the store {store.url or store.path} was not made by `jagline pack classify`")
    require_version(store.path, "classify", store.metadata["version"], VERSION)
    return Form.from_json(store.metadata["form"])


def _joined(stores: list[jl.Store], form: Form) -> jl.Store:
    for store in stores:
        if (own := _form_of(store).describe()) != form.describe():
            raise jl.JaglineError(
                f"{store.url or store.path} holds {own}, where {form.describe()} are needed. "
                "Give the raw files instead, or pack them with --like and the training store or run"
            )
    return joined(stores)


def _classes(store: jl.Store, paths: Sequence[str]) -> list[str]:
    classes, where = labels_in(store), ", ".join(paths)
    if len(classes) < 2:
        raise jl.JaglineError(
            f"every row of {where} has the label {classes[0]!r}. Name the right column with --label; put images in a "
            "folder for each class, or give the list that labels them"
        )
    if len(store) >= 20 and len(classes) == len(store):
        raise jl.JaglineError(f"no two rows of {where} have the same label; name the right column with --label")
    return classes


def _with_held_out(whole: jl.Store) -> tuple[jl.Store, jl.Store]:
    rows = len(whole)
    share = 0.25 if rows < 200 else min(0.1, _MOST_HELD_OUT / rows)
    train, valid = held_out(whole, share if rows >= 10 else 0)
    announce_held_out(train, valid, "rows")
    return train, valid


def _origins(form: Form) -> str:
    """The choices of column that were made for the user."""
    if "label_end" in form.seen:
        return f"the label is the {form.seen['label_end']} column"
    if form.kind == "text":
        return f"the text is the column {form.text or form.seen['text']}, and the label is {form.seen['label']}"
    return ""
