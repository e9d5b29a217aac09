"""Which of a table's columns is the label, the id or the text."""

from collections.abc import Collection

import numpy as np
import pyarrow.compute as pc

from jagline import JaglineError
from jagline.formats import Chunk
from jagline.formats._chunk import ID_COLUMNS, column_key
from jagline.recipes.classify._rows import Form, ReadSettings

ENDS = {"first": 0, "last": -1}
LABELS = ("label", "class", "target", "category", "sentiment", "labels", "y", "digit", "topic", "intent")
TEXTS = ("text", "sentence", "review", "content", "body", "message", "comment", "document", "tweet")
PIXEL_LISTS = ("pixels", "image", "img")
_IDS = (*ID_COLUMNS, "image_id", "idx", "index", "Unnamed: 0")
NAME_THE_LABEL = "Name it with --label NAME, --label first or --label last"


def column_names(form: Form) -> list[str]:
    """The names by which a header is known."""
    chosen: list[str | None] = [form.trained_column("label"), form.trained_column("text")]
    chosen += (form.text or "").split(",")
    if form.label not in ENDS:
        chosen.append(form.label)
    return [*LABELS, *TEXTS, *_IDS, *PIXEL_LISTS, "path", *filter(None, chosen)]


def named_label(chunk: Chunk, settings: ReadSettings) -> str | None:
    form = settings.form
    if not (settings.need_label or chunk.has_header):  # rows to predict may lack the label, so no position is sure
        return None
    if form.label is None:
        return chunk.find(form.trained_column("label"), *LABELS) if chunk.has_header else None
    if found := chunk.find(form.label):
        return found
    if not settings.need_label:
        return None
    if form.label in ENDS:
        return list(chunk.columns)[ENDS[form.label]]
    return chunk.require(form.label, remedy=NAME_THE_LABEL)


def label_among(chunk: Chunk, settings: ReadSettings, others: list[str]) -> str | None:
    """The label, where `others` are the columns that are neither the example nor its id."""
    if not settings.need_label:
        return None
    if named := named_label(chunk, settings):
        return named
    if len(others) == 1:
        return others[0]
    if chunk.has_header:
        return chunk.require(*LABELS[:3], remedy=NAME_THE_LABEL)
    if not others:
        raise JaglineError(f"{chunk.file} has no label column; add one")
    raise JaglineError(f"{chunk.file} has no header, and any of {', '.join(others)} may be the label. {NAME_THE_LABEL}")


def id_column(chunk: Chunk) -> str | None:
    """`column_1` under a header is the nameless index that pandas writes."""
    index = ["column_1"] if "column_1" in chunk.columns and "column_2" not in chunk.columns else []
    return chunk.find(*_IDS, *index) if chunk.has_header else None


def named_texts(chunk: Chunk, settings: ReadSettings) -> list[str]:
    """The columns of `--text-column`, or else one with the training column's name or a usual one, if there is any.

    Of several columns that are joined, scoring needs only one. The others are then given as the user spelled them.
    """
    form = settings.form
    if form.text is None:
        return [found] if (found := usual_text(chunk, form)) else []
    names = [form.text] if chunk.find(form.text) else [name.strip() for name in form.text.split(",")]
    if settings.source.scoring and chunk.has_header and chunk.find(*names):
        return [chunk.find(name) or name for name in names]
    return [chunk.require(name, remedy="Correct --text-column") for name in names]


def usual_text(chunk: Chunk, form: Form) -> str | None:
    return chunk.find(form.trained_column("text"), *TEXTS) if chunk.has_header else None


def note_columns(
    chunk: Chunk, settings: ReadSettings, read: Collection[str | None], *, pixels: Collection[str] = ()
) -> None:
    """Have the columns that are not read reported. Labels and ids are expected, and `pixels` are too many to record."""
    if chunk.has_header:
        usual = set(map(column_key, (*LABELS, *_IDS)))
        names = [name for name in chunk.columns if name not in pixels]
        expected = {*read, named_label(chunk, settings), id_column(chunk)}
        expected.update(name for name in names if column_key(name) in usual)
        settings.source.note_columns(chunk, names, expected=expected)


def blank_rows(chunk: Chunk, settings: ReadSettings) -> np.ndarray:
    """In prediction, the rows whose cells are all empty. Each gets a black image, so that later ones do not shift."""
    return np.zeros(len(chunk), bool) if settings.need_label else chunk.empty_rows()


def longest_text(chunk: Chunk, names: list[str]) -> str:
    worded = [name for name in names if chunk.is_number(name)[1].any()]
    if not worded:
        raise JaglineError(
            f"{chunk.file} holds no text or image paths, and too few columns for pixels; pass --text-column"
        )
    return max(worded, key=lambda name: pc.sum(pc.binary_length(chunk.text(name))).as_py())


def cells(chunk: Chunk, name: str | None) -> list[str] | None:
    if name is None:
        return None
    return chunk.text(name).to_pylist() if name in chunk.columns else [""] * len(chunk)
