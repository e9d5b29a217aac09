"""Which of a table's columns is the label, the id or the text."""

import pyarrow.compute as pc

from jagline import JaglineError
from jagline.formats import ID_COLUMNS, Chunk
from jagline.recipes.classify._rows import Form, Reading

ENDS = {"first": 0, "last": -1}
LABELS = ("label", "class", "target", "category", "sentiment", "labels", "y", "digit", "topic", "intent")
TEXTS = ("text", "sentence", "review", "content", "body", "message", "comment", "document", "tweet")
PIXEL_LISTS = ("pixels", "image", "img")
_IDS = (*ID_COLUMNS, "image_id", "idx", "index", "Unnamed: 0")
NAME_THE_LABEL = "Name it with --label NAME, --label first or --label last"


def column_names(form: Form) -> list[str]:
    """The names by which a header is known."""
    chosen = [form.seen.get("label"), form.seen.get("text"), *(form.text or "").split(",")]
    chosen += [] if form.label in ENDS else [form.label]
    return [*LABELS, *TEXTS, *_IDS, *PIXEL_LISTS, "path", *filter(None, chosen)]


def named_label(chunk: Chunk, reading: Reading) -> str | None:
    form = reading.form
    if not (reading.need_label or chunk.has_header):  # the numbers of the columns depend on whether it is there
        return None
    if form.label is None:
        return chunk.find(form.seen.get("label", "label"), *LABELS) if chunk.has_header else None
    if found := chunk.find(form.label):
        return found
    if not reading.need_label:
        return None
    if form.label in ENDS:
        return list(chunk.columns)[ENDS[form.label]]
    return chunk.require(form.label, remedy=NAME_THE_LABEL)


def label_among(chunk: Chunk, reading: Reading, others: list[str]) -> str | None:
    """The label, where `others` are the columns that are neither the example nor its id."""
    if not reading.need_label:
        return None
    if named := named_label(chunk, reading):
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


def named_texts(chunk: Chunk, form: Form) -> list[str]:
    if form.text is None:
        found = chunk.find(form.seen.get("text", "text"), *TEXTS) if chunk.has_header else None
        return [found] if found else []
    names = [form.text] if chunk.find(form.text) else form.text.split(",")
    return [chunk.require(name.strip(), remedy="Correct --text-column") for name in names]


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
