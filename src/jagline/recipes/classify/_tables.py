"""Tables of pixels, of text, of image paths, or of whole image files."""

import os
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import chain, compress, takewhile
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from jagline import JaglineError
from jagline.formats import BadRows, Chunk, InputFile, input_files, read_lines, read_table
from jagline.formats._tables import is_typed_table
from jagline.recipes.classify._columns import (
    blank_rows,
    cells,
    column_names,
    id_column,
    label_among,
    longest_text,
    named_label,
    named_texts,
    note_columns,
    usual_text,
)
from jagline.recipes.classify._pictures import SUFFIX
from jagline.recipes.classify._pixels import holds_pixels, pixel_list_column, read_pixels, spread_out
from jagline.recipes.classify._rows import ReadSettings, Rows

_PATH_AND_LABEL = re.compile(rf"(.+?{SUFFIX})(?:\s+(.*))?")
_MOST_LIST_COLUMNS = 100


def read_any_table(file: InputFile, settings: ReadSettings) -> Iterator[Rows]:
    chunks = _chunks(file, settings)
    if (first := next(chunks, None)) is None:
        return
    may_be_pixels = settings.form.kind != "text" and not named_texts(first, settings)
    if may_be_pixels and (lists := pixel_list_column(first)):
        chunks = spread_out(chain([first], chunks), lists, settings)
        yield from read_pixels(file, next(chunks), chunks, settings)
    elif pictures := _picture_column(first, settings):
        for chunk in chain([first], chunks):
            yield _picture_rows(chunk, pictures, settings)
    elif may_be_pixels and holds_pixels(first):
        yield from read_pixels(file, first, chunks, settings)
    else:
        yield from _text_rows(first, chunks, settings)


def listed_pictures(file: InputFile, settings: ReadSettings) -> Iterator[str]:
    """The images that a list names, or nothing for any other table."""
    chunks = _chunks(file, replace(settings, bad_rows=BadRows(skip=True)))
    first = next(chunks, None)
    if first is not None and (name := _picture_column(first, settings)) and not _holds_bytes(first, name):
        for chunk in chain([first], chunks):
            yield from filter(None, (_located(path, chunk, settings) for path in _paths_and_labels(chunk, name)[0]))


def _chunks(file: InputFile, settings: ReadSettings) -> Iterator[Chunk]:
    """The file's chunks, without the empty columns that separators at the end of rows make."""
    spare = None
    for chunk in _whole_chunks(file, settings):
        if spare is None:
            spare = list(takewhile(partial(_is_spare, chunk), list(chunk.columns)[:0:-1]))
        chunk.columns = {name: column for name, column in chunk.columns.items() if name not in spare}
        yield chunk


def _is_spare(chunk: Chunk, name: str) -> bool:
    return chunk.format == "csv" and name.startswith("column_") and not any(chunk.text(name).to_pylist())


def _whole_chunks(file: InputFile, settings: ReadSettings) -> Iterator[Chunk]:
    """The file's chunks, with a first line that only looks like a header kept as a row."""
    form = settings.form
    read = partial(
        read_table,
        file,
        expected=column_names(form),
        keep_empty_rows=not settings.need_label,
        bad_rows=settings.bad_rows,
    )
    if is_typed_table(file):
        return read()
    predicts_texts = form.kind == "text" and not settings.need_label
    if predicts_texts and _has_a_text_on_each_line(file, settings):
        return (replace(chunk, has_header=False) for chunk in read_lines(file, bad_rows=settings.bad_rows))
    first = next(read(bad_rows=BadRows(skip=True), block_bytes=1 << 16), None)
    if first is not None and first.format != "csv":
        return read()
    names = list(first.columns) if first else []
    if predicts_texts and not (first and named_texts(first, settings)) and len(names) <= 1:
        return read(header=False)
    if first and form.seen.get("header") == "no" and not usual_text(first, form):
        return read(header=False)
    is_row = first is None or any(map(_PATH_AND_LABEL.fullmatch, names))
    return read(header=False if is_row and _names_a_picture(file) else None)


def _has_a_text_on_each_line(file: InputFile, settings: ReadSettings) -> bool:
    """Commas in a .txt file without tabs are punctuation, unless a header or this command's `--columns` names them."""
    if not file.name.lower().endswith(".txt") or settings.source.options.columns:
        return False
    lines = next(read_lines(file, block_bytes=4096), None)
    if lines is not None and any("\t" in line for line in lines.text("line").to_pylist()):
        return False
    unnamed = copy(file)
    unnamed.columns = ()  # without those that the run was trained with
    with suppress(JaglineError):  # prose need not parse as a table
        for first in read_table(unnamed, expected=column_names(settings.form), bad_rows=BadRows(skip=True)):
            return first.format == "csv" and not named_texts(first, settings)
    return True


def _names_a_picture(file: InputFile) -> bool:
    lines = next(read_lines(file, block_bytes=1 << 16), None)
    return lines is not None and bool(re.search(SUFFIX, lines.text("line")[0].as_py()))


def _picture_column(chunk: Chunk, settings: ReadSettings) -> str | None:
    if settings.form.kind == "text" or len(chunk.columns) > _MOST_LIST_COLUMNS:
        return None
    if settings.form.kind is None and named_texts(chunk, settings):
        return None
    for name in chunk.columns:
        if _holds_bytes(chunk, name):
            return name
    pattern = f"{SUFFIX}$" if len(chunk.columns) > 1 else rf"{SUFFIX}(\s|$)"
    shares = {name: pc.mean(pc.match_substring_regex(chunk.text(name), pattern)).as_py() for name in chunk.columns}
    return next((name for name, share in shares.items() if share >= 0.5), None)


def _holds_bytes(chunk: Chunk, name: str) -> bool:
    return chunk.columns[name].type in (pa.binary(), pa.large_binary())


def _paths_and_labels(chunk: Chunk, name: str) -> tuple[list[str], list[str]]:
    """Lines such as `cat/a.jpeg 7` arrive as one column."""
    lines = chunk.text(chunk.require(name)).to_pylist()
    matches = [_PATH_AND_LABEL.fullmatch(line) if len(chunk.columns) == 1 else None for line in lines]
    paths = [match[1] if match else line for match, line in zip(matches, lines, strict=True)]
    return paths, [(match and match[2]) or "" for match in matches]


def _located(path: str, chunk: Chunk, settings: ReadSettings) -> str | None:
    roots = [settings.image_root] if settings.image_root else [Path(chunk.file).parent, Path()]
    # A file system may keep accents apart from their letters, as cells never do.
    spellings = [each for one in (path, unicodedata.normalize("NFD", path)) for each in (one, one.replace("\\", "/"))]
    places = (root / spelling for root in roots for spelling in spellings)
    return next((str(place) for place in places if os.path.isfile(place)), None)  # noqa: PTH113 - Path raises on a long name


def _picture_rows(chunk: Chunk, name: str, settings: ReadSettings) -> Rows:
    key, files = id_column(chunk), list[InputFile | None]()
    ids, labels, label, blank = cells(chunk, key), None, None, blank_rows(chunk, settings)
    if _holds_bytes(chunk, name):
        for row, content in enumerate(chunk.columns[name].to_pylist()):
            files.append(None if blank[row] else InputFile(chunk.where(row), partial(pa.BufferReader, content or b"")))
    else:
        ids, labels = _paths_and_labels(chunk, name)
        for row, path in enumerate(ids):
            if (place := _located(path, chunk, settings)) is None and not blank[row]:
                settings.bad_rows.add(chunk.where(row), f"there is no image {path!r} (--image-root names its folder)")
                chunk.usable[row] = False
            files.append(next(input_files(place)) if place else None)
    if len(chunk.columns) > 1:
        others = [other for other in chunk.columns if other not in (name, key)]
        label = label_among(chunk, settings, others)
        labels = cells(chunk, label)
    note_columns(chunk, settings, [name, label, f"{name.removesuffix('.bytes')}.path"])  # as Hugging Face stores images
    return Rows(content=files, labels=labels, ids=ids, where=chunk.where, usable=chunk.usable)


def _unnamed_text(chunk: Chunk, free: list[str], settings: ReadSettings) -> str:
    """Once training has named the text's column, another stands in only if it is the one column of words."""
    if "text" not in settings.form.seen or not chunk.has_header:
        return longest_text(chunk, free)
    trained = settings.form.trained_column("text")
    with_words = [name for name in free if chunk.is_number(name)[1].any()]
    if len(with_words) != 1:
        return chunk.require(trained, remedy="It held the text in training")
    settings.source.check_columns(chunk, missing=[trained], consequence=f"{with_words[0]!r} is read in its place")
    return with_words[0]


def _reject_totals(chunk: Chunk, texts: pa.Array, labels: list[str], classes: set[str]) -> None:
    """Keep a row of totals or units from becoming a class. `classes` gathers the labels of the rows with text."""
    empty = pc.equal(pc.utf8_trim_whitespace(texts), "").to_numpy(zero_copy_only=False)
    classes.update(compress(labels, ~empty))
    if empty.any():
        chunk.reject(
            empty & [bool(label) and label not in classes for label in labels],
            lambda row: f"the row has no text, and no row with text has its label {labels[row][:60]!r}",
        )


def _text_rows(first: Chunk, rest: Iterator[Chunk], settings: ReadSettings) -> Iterator[Rows]:
    if settings.form.kind == "images":
        raise JaglineError(f"{first.file} holds neither pixels nor image paths, and the model is for images")
    key, named = id_column(first), named_label(first, settings)
    free = [name for name in first.columns if name not in (key, named)]
    texts = named_texts(first, settings) or [_unnamed_text(first, free, settings)]
    label = label_among(first, settings, [name for name in free if name not in texts])
    seen = {"text": texts[0], "header": "yes" if first.has_header else "no"}
    if label:
        seen["label"] = label
    classes: set[str] = set()
    for chunk in chain([first], rest):
        found = [chunk.find(name) or name for name in texts]  # a JSON key may first come in a later chunk
        note_columns(chunk, settings, [*found, label])
        content = pc.binary_join_element_wise(*(pa.array(cells(chunk, name), pa.string()) for name in found), " ")
        if (labels := cells(chunk, label)) and not settings.classes_known:
            _reject_totals(chunk, content, labels, classes)
        yield Rows(
            content=content,
            labels=labels,
            ids=cells(chunk, id_column(chunk)),
            where=chunk.where,
            usable=chunk.usable,
            seen=seen,
        )
    settings.source.check_columns(chunk, missing=chunk.never_seen(texts))
