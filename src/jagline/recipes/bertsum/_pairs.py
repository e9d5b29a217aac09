"""Summaries in files of their own: `summaries/town/7.txt` belongs to `articles/town/7.txt`."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from jagline import JaglineError
from jagline.formats._chunk import column_key
from jagline.util._messages import say

_Parts = tuple[str, ...]
_Folder = dict[str, str]  # the files below a folder: each one's path from there, and its whole name


def _whole_words(words: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])(?i:{words})(?![a-z])")


_SUMMARY_WORDS = "summary|summaries|highlights?|abstracts?|references?|targets?|tgt|gold"
_DOCUMENT_WORDS = "articles?|documents?|docs?|texts?|story|stories|sources?|src"
_OF_SUMMARIES, _OF_DOCUMENTS = _whole_words(_SUMMARY_WORDS), _whole_words(_DOCUMENT_WORDS)
_ROLE = _whole_words(f"{_SUMMARY_WORDS}|{_DOCUMENT_WORDS}|sum|ref")
_SUFFIXES = re.compile(r"(\.[a-z]+)+$", re.IGNORECASE)


@dataclass
class Pairs:
    """By the files' names. `summary_files` has all those in the folders of summaries, paired or not."""

    summary_of: dict[str, str] = field(default_factory=dict)
    summary_files: set[str] = field(default_factory=set)


def find_pairs(names: Sequence[str], summary_folder: str | None) -> Pairs:
    """A folder holds summaries if its name says so, and a folder beside it has files of the same names.

    The user is told of the folders that were paired, and of their files that were not.
    """
    if summary_folder is not None:
        wanted = column_key(_SUFFIXES.sub("", PurePosixPath(summary_folder).name))
        if (pairs := _pair_folders(names, lambda name: column_key(_SUFFIXES.sub("", name)) == wanted)).summary_of:
            return pairs
    return _pair_folders(names, lambda name: _OF_SUMMARIES.search(name) is not None)


def _pair_folders(names: Sequence[str], holds_summaries: Callable[[str], bool]) -> Pairs:
    pairs = Pairs()
    for parent, folders in _folders_beside_summaries(names, holds_summaries).items():
        others = {name: files for name, files in folders.items() if not holds_summaries(name)}
        for name in filter(holds_summaries, folders):
            place, summaries = PurePosixPath(*parent, name), folders[name]
            matches = {other: found for other, files in others.items() if (found := _match(files, summaries))}
            if not matches:
                continue
            twin = _folder_of_documents(list(matches), place)
            found = matches[twin]
            if not pairs.summary_of.keys().isdisjoint(found):
                raise JaglineError(
                    f"{place} is one of several folders of summaries for {place.with_name(twin)}; "
                    "give the folder of documents and just one of them"
                )
            pairs.summary_of |= found
            pairs.summary_files.update(summaries.values())
            say(f"{place} has the summaries of {place.with_name(twin)}; paired by name: {len(found):,}")
            _say_unpaired("documents with no summary of the same name", others[twin].values(), set(found))
            _say_unpaired("summaries with no document of the same name", summaries.values(), set(found.values()))
    return pairs


def _folders_beside_summaries(
    names: Sequence[str], holds_summaries: Callable[[str], bool]
) -> dict[_Parts, dict[str, _Folder]]:
    """For each folder that has one named like summaries in it, all its folders by name."""
    paths = {name: _parts(name) for name in names}
    folders = {parts[:depth] for parts in paths.values() for depth in range(1, len(parts))}
    parents = {folder[:-1] for folder in folders if holds_summaries(folder[-1])}
    found: dict[_Parts, dict[str, _Folder]] = defaultdict(lambda: defaultdict(dict))
    for name, parts in paths.items():
        for depth in range(len(parts) - 1):
            if parts[:depth] in parents:
                found[parts[:depth]][parts[depth]]["/".join(parts[depth + 1 :])] = name
    return found


def _parts(name: str) -> _Parts:
    """An archive and a folder of its own name inside it, as in `summaries.zip/summaries`, count as one folder."""
    first, *rest = PurePosixPath(name).parts
    parts = [first]
    for part in rest:
        if not parts[-1].startswith(f"{part}."):
            parts.append(part)
    return tuple(parts)


def _match(documents: _Folder, summaries: _Folder) -> dict[str, str]:
    """Equal paths first. Of the rest, `7.txt` also fits `7.summary` or `7_summary.txt`, unless others fit as well."""
    found = {documents[path]: summaries[path] for path in documents if path in summaries}
    alike: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, (own, other) in enumerate([(documents, summaries), (summaries, documents)]):
        for path in own.keys() - other.keys():
            alike[_without_role(path)][side].append(own[path])
    return found | {ours[0]: theirs[0] for ours, theirs in alike.values() if len(ours) == len(theirs) == 1}


def _without_role(path: str) -> str:
    return "/".join(part.strip("._- ") for part in _ROLE.sub("", _SUFFIXES.sub("", path)).split("/"))


def _folder_of_documents(candidates: list[str], summaries: PurePosixPath) -> str:
    likely = [name for name in candidates if _OF_DOCUMENTS.search(name)] or candidates
    if len(likely) > 1:
        raise JaglineError(
            f"{summaries} could hold the summaries of {likely[0]} or of {likely[1]} beside it; "
            "give that folder and just the one with the documents"
        )
    return likely[0]


def _say_unpaired(what: str, names: Iterable[str], paired: set[str]) -> None:
    if unpaired := [name for name in names if name not in paired]:
        say(f"warning: {what}: {len(unpaired):,}, such as {unpaired[0]}")
