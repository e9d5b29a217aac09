"""The lists of URLs that give CNN/DailyMail its official splits. A story's name is the SHA-1 of its URL."""

import hashlib
import re
from pathlib import Path

from jagline import JaglineError
from jagline.formats import input_files, read_lines

_ENDINGS = {"train": "train(ing)?", "valid": "val(id(ation)?)?", "test": "test"}


def story_names(mapping: Path) -> set[str]:
    """The names, without `.story`, that a list stands for. It may hold the names themselves."""
    if mapping.is_dir():
        raise JaglineError(f"--mapping {mapping} is a folder; here, name one list in it, such as mapping_test.txt")
    lines = (
        line for file in input_files(mapping) for chunk in read_lines(file) for line in chunk.text("line").tolist()
    )
    return {named[1] if (named := re.fullmatch(r"([0-9a-f]{40})(\.story)?", line)) else _sha1(line) for line in lines}


def lists_by_split(mapping: Path | None) -> dict[str, Path]:
    """The list for each split that has one. A single file is the training list."""
    if mapping is None or not mapping.is_dir():
        return {} if mapping is None else {"train": mapping}
    lists = {}
    for split, ending in _ENDINGS.items():
        pattern = re.compile(rf"((mapping|all)_)?{ending}\.txt(\.\w+)?", re.IGNORECASE)
        found = sorted(path for path in mapping.iterdir() if pattern.fullmatch(path.name))
        if len(found) > 1:
            raise JaglineError(f"--mapping {mapping} has two lists for one split, {found[0].name} and {found[1].name}")
        if found:
            lists[split] = found[0]
    if "train" not in lists:
        raise JaglineError(f"--mapping {mapping} has no mapping_train.txt; name the folder with the lists of URLs")
    return lists


def _sha1(url: str) -> str:
    return hashlib.sha1(url.encode(), usedforsecurity=False).hexdigest()
