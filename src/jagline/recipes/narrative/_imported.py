"""The `*_inputs.h5` files of the Entity-based Narrative Graph's code: a group for each story, already tokenised."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jagline import JaglineError
from jagline.formats import Chunk
from jagline.recipes.narrative._graph import RELATIONS, Edge, Node, Story
from jagline.recipes.narrative._labels import LABELS, sentiment_flags

_EDGE_COLUMNS = ("edge_src", "edge_types", "edge_dest")


def is_needed(column: str) -> bool:
    """Such files may also hold an encoder's output for every token, which is nearly all of their size."""
    return not column.endswith("word_embeddings")


def is_imported(chunk: Chunk) -> bool:
    return "edge_src" in chunk.columns


def read_imported(chunks: Iterable[Chunk], task: str, label_count: int, vocabulary: int) -> Iterator[Story]:
    """Labels are read if `label_count` is not 0."""
    for chunk in chunks:
        # Each task has its own tokens, since they end in a list of its labels. Pre-training can take any.
        group = next((name for name in (task, *LABELS) if f"{name}.input_ids" in chunk.columns), None)
        if group is None:
            raise JaglineError(f"{chunk.where(0)}: the story has edges, but no tokens such as {task}/input_ids")
        names = {name: f"{group}.{name}" for name in ("input_ids", "input_mask", "token_type_ids")}
        names |= {name: name for name in ("record", "sentiment", *_EDGE_COLUMNS)} | {"labels": f"{task}.labels"}
        columns = {key: chunk.columns[name] for key, name in names.items() if name in chunk.columns}
        for row in range(len(chunk)):
            record = {key: cell for key, column in columns.items() if (cell := column[row].as_py()) is not None}
            try:
                nodes = _nodes(record, vocabulary)
                if label_count:
                    _label(nodes, record, task, label_count)
                yield Story(name=record.get("record", str(chunk.lines[row])), nodes=nodes, edges=_edges(record, nodes))
            except (ValueError, TypeError) as error:
                chunk.bad_rows.add(f"{chunk.where(row)} ({record.get('record')})", str(error))


def _nodes(record: dict[str, Any], vocabulary: int) -> list[Node]:
    if "input_ids" not in record:
        raise ValueError("it has no input_ids")
    ids = np.array(record["input_ids"], np.int64)
    if not ids.size:
        return []
    mask = np.array(record.get("input_mask", np.ones_like(ids))) > 0
    types = np.array(record.get("token_type_ids", np.zeros_like(ids)))
    if ids.ndim != 2 or not ids.shape == mask.shape == types.shape or not mask.any(1).all():
        raise ValueError("input_ids, input_mask and token_type_ids must be [nodes, tokens], with tokens for each node")
    if ids[mask].min() < 0 or ids[mask].max() >= vocabulary:
        raise ValueError(
            f"its token ids run from {ids[mask].min()} to {ids[mask].max()}, and the encoder has {vocabulary} tokens "
            "(--encoder must be the one that the file was made for)"
        )
    return [
        Node(line=0, sentence="", character="", tokens=row[real].tolist(), split=int((kinds[real] == 0).sum()))
        for row, real, kinds in zip(ids, mask, types, strict=True)
    ]


def _label(nodes: list[Node], record: dict[str, Any], task: str, label_count: int) -> None:
    name = "sentiment" if task == "sentiment" else "labels"
    if name not in record or not nodes:
        return
    values = np.array(record[name], np.float64)
    if values.shape != (len(nodes), label_count):
        raise ValueError(f"{name} has the shape {values.shape}, for {len(nodes)} nodes and {label_count} labels")
    if task != "sentiment" and not np.isin(values, (0, 1)).all():
        raise ValueError("labels must be 0 or 1")
    for node, row in zip(nodes, values, strict=True):  # sentiment holds VADER's neutral, positive and negative shares
        node.labels = sentiment_flags(row[1] - row[2]) if task == "sentiment" else row.astype(int).tolist()


def _edges(record: dict[str, Any], nodes: list[Node]) -> list[Edge]:
    columns = [record.get(name, []) for name in _EDGE_COLUMNS]
    if len(set(map(len, columns))) > 1:
        raise ValueError(f"{', '.join(_EDGE_COLUMNS)} differ in length")
    edges = sorted({(int(source), int(kind), int(end)) for source, kind, end in zip(*columns, strict=True)})
    for source, kind, end in edges:
        if not (0 <= source < len(nodes) and 0 <= end < len(nodes) and 0 <= kind < len(RELATIONS)) or source == end:
            raise ValueError(
                f"an edge of type {kind} joins node {source} to node {end}; "
                f"it must join two of the {len(nodes)} nodes, with a type from 0 to {len(RELATIONS) - 1}"
            )
    return edges
