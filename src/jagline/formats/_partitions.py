"""Folders that hold one table, as Spark, Hive, pyarrow and Hugging Face write them."""

import re
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from urllib.parse import unquote

import pyarrow as pa

from jagline.formats._chunk import Chunk, column_key
from jagline.util._errors import JaglineError

Parts = tuple[str, ...]
"""A file's folders and its name, beneath the folder that was given or from a glob's first wildcard."""

WRITER_FILES = re.compile(r"_(SUCCESS|temporary|(common_|spark_)?metadata|(committed|started)_\w+)")
"""What a job leaves beside its rows, in any format."""

_VERSION_LOG = re.compile(
    r"(^|/)((?P<Delta>_delta_log)|(?P<Hudi>\.hoodie\w*)|(?P<Iceberg>metadata/[^/]+\.metadata\.json))(/|$)"
)
_PARTITION = re.compile(r"[^=]+=.*", re.DOTALL)
_ARROW_SUFFIXES = (".parquet", ".parq", ".pq", ".arrow", ".feather", ".ipc")
_HUGGING_FACE_FILES = re.compile(r"(state|dataset_info|dataset_dict)\.json|cache-\w+\.arrow")


def refuse_versioned(place: object, paths: Iterable[object]) -> None:
    """Refuse a Delta, Hudi or Iceberg table, if one of the `paths` in `place` belongs to the log of its versions."""
    for path in paths:
        if log := _VERSION_LOG.search(str(path)):
            kind = next(kind for kind, found in log.groupdict().items() if found)
            raise JaglineError(
                f"{place} holds a table in {kind} format, whose files also have the rows that were changed or deleted "
                "since. Write its current rows to another folder as plain Parquet, with the tool that made it"
            )


def table_root(folder: str) -> str:
    """The folder above any partitions at the end of a path or a URL."""
    return re.sub(r"(/[^/=]+=[^/]*)+$", "", folder)


def table_files(found: Sequence[Parts]) -> set[Parts]:
    """Which files hold rows. Among Parquet and Arrow files, as in `pyarrow.dataset`, no name starts with `_`.

    Elsewhere such a name may be data: cameras write `_DSC0001.JPG`.
    """
    visible = [parts for parts in found if not any(part.startswith("_") for part in parts)]
    if any(parts[-1] in ("state.json", "dataset_info.json") for parts in visible):
        visible = [parts for parts in visible if not _HUGGING_FACE_FILES.fullmatch(parts[-1])]
    if visible and all(parts[-1].endswith(_ARROW_SUFFIXES) for parts in visible):
        return set(visible)
    return {parts for parts in found if not any(map(WRITER_FILES.fullmatch, parts))}


def partition_folders(parts: Sequence[str]) -> Parts:
    """Those named as `shop=north`."""
    return tuple(filter(_PARTITION.fullmatch, parts))


@lru_cache(maxsize=1024)
def partition_values(folders: Parts) -> Mapping[str, str]:
    """Each column's text as it is written, so that `007` stays `007`. Hive's name for a null is empty text."""
    if not folders:
        return {}
    import pyarrow.dataset as ds  # it is slow to import, and most input has no partitions

    values = {}
    for folder in folders:
        name = unquote(folder.partition("=")[0])
        try:
            partitioning = ds.HivePartitioning(pa.schema({name: pa.string()}))
            values[name] = (ds.get_partition_keys(partitioning.parse(f"/{folder}/")).get(name) or "").strip()
        except (pa.ArrowException, UnicodeError) as error:
            raise JaglineError(f"the folder {folder!r} names a partition, but not in UTF-8; rename it") from error
    return values


def with_partitions(chunks: Iterator[Chunk], folders: Parts) -> Iterator[Chunk]:
    """The chunks with a last column for each partition that the file does not hold itself."""
    for chunk in chunks:
        if chunk.has_header:  # without one, the number of columns tells what they are
            held = set(map(column_key, chunk.columns))
            added = {
                name: pa.repeat(value, len(chunk))
                for name, value in partition_values(folders).items()
                if column_key(name) not in held
            }
            chunk.columns = ChainMap(added, chunk.columns)  # type: ignore[arg-type]  # it is only read
        yield chunk
