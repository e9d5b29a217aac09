"""Which files in a store's folder are jagline's: the store's own, and those that `pack` put beside them."""

import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from jagline.util._files import check_files, checksum, files_in, read_versioned, write_json

CONTENTS = ".contents.json"  # hidden, so that it is not read as data
_VERSION = 1
_STORE_FILE = r"manifest\.json|index\.bin|shard-[0-9]{5,}\.arrow"
# What the recipes put beside a store before `pack` kept a list of it.
_UNLISTED = re.compile(
    rf"(histories/(items/)?)?({_STORE_FILE})|features/features\.(json|safetensors)|classify\.json"
    r"|encoder/((config|tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab)\.json|(vocab|merges)\.txt)"
)


def checksums_of(folder: Path) -> dict[str, str | None]:
    """The checksum of each file in a folder. A store's files have checksums of their own, and get None."""
    return {
        name: None if re.fullmatch(_STORE_FILE, Path(name).name) else checksum(folder / name)
        for name in files_in(folder)
    }


def list_contents(folder: Path, elsewhere: Iterable[str] = ()) -> None:
    """`elsewhere` are the names of shards that may have been uploaded already."""
    files = dict(sorted((checksums_of(folder) | dict.fromkeys(elsewhere)).items()))
    write_json(folder / CONTENTS, {"format": "jagline-contents", "version": _VERSION, "files": files})


def check_contents(folder: Path) -> None:
    if (folder / CONTENTS).exists():
        listed = read_versioned(folder / CONTENTS, "contents", _VERSION).get("files", {})
        check_files(folder, listed, "restore it, or pack the store again")


def own_names(contents: bytes | None) -> Callable[[str], bool]:
    """A function that says whether a relative path is jagline's, given the bytes of the store's `CONTENTS`, if any."""
    try:
        listed = {CONTENTS, *json.loads(contents or b"")["files"]}
    except (ValueError, KeyError, TypeError):
        return lambda name: name == CONTENTS or bool(_UNLISTED.fullmatch(name))
    return lambda name: name in listed or bool(re.fullmatch(_STORE_FILE, name))


def own_names_in(folder: Path) -> Callable[[str], bool]:
    return own_names((folder / CONTENTS).read_bytes() if (folder / CONTENTS).is_file() else None)
