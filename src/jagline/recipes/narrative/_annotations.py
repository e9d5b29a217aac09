"""StoryCommonsense's `annotations.json` (Rashkin et al., 2018), with its annotators' votes turned into labels."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from jagline import JaglineError
from jagline.formats import BadRows, InputFile
from jagline.formats._json import parse_json
from jagline.recipes.narrative._graph import Node, Story
from jagline.recipes.narrative._labels import LabelIndex

_START = re.compile(rb'\W*\{\s*"[^"]*"\s*:\s*\{.*?"lines"\s*:\s*\{', re.DOTALL)
_VOTES_NEEDED = 2
_NOT_CHOSEN, _MEAN_NEEDED = 1, 2  # on Plutchik's scale of 1 to 3


def is_annotations(file: InputFile) -> bool:
    with file.open() as stream:
        return _START.match(stream.read(1 << 16).replace(b"\0", b"")) is not None  # UTF-16 has zeros between letters


def read_annotations(file: InputFile, task: str, index: LabelIndex | None, bad_rows: BadRows) -> Iterator[Story]:
    stories = parse_json(file.read_text(), file.name)
    if not isinstance(stories, dict):
        raise JaglineError(f"{file.name} must be one JSON object, with a key for each story; take it out of its list")
    for name, content in stories.items():
        try:
            yield _story(name, content, task, index)
        except KeyError as error:
            bad_rows.add(f"{file.name}, story {name!r}", f"the key {error} is missing")
        except (TypeError, AttributeError) as error:
            bad_rows.add(f"{file.name}, story {name!r}", f"it is not laid out as in StoryCommonsense ({error})")
        except ValueError as error:
            bad_rows.add(f"{file.name}, story {name!r}", str(error))


def _story(name: str, content: Any, task: str, index: LabelIndex | None) -> Story:
    partition = content.get("partition", "").strip().lower()
    nodes, answers = [], []
    for number, line in sorted(content["lines"].items(), key=lambda item: int(item[0])):
        if not 0 <= int(number) < 2**31:
            raise ValueError(f"{number!r} is not a sentence's number in its story")
        for character, notes in line["characters"].items():
            if notes["app"] and str(notes["app"]).lower() not in ("0", "false", "no"):
                nodes.append(Node(line=int(number), sentence=line["text"], character=character))
                annotators = notes.get("emotion" if task == "plutchik" else "motiv") or {}
                answers.append([annotator[task] for annotator in annotators.values() if task in annotator])
    # The train partition has free text alone. In the others, a character with no answers has no label that applies.
    if index is not None and (any(answers) or (partition in ("dev", "test") and task != "custom")):
        for node, votes in zip(nodes, answers, strict=True):
            node.labels = _rated(votes, index) if task == "plutchik" else _voted(votes, index)
    return Story(name=name, nodes=nodes, partition=partition)


def _voted(answers: list[list[str]], index: LabelIndex) -> list[int]:
    votes = sum((np.array(index.flags(names)) for names in answers), np.zeros(len(index.labels), int))
    return (votes >= _VOTES_NEEDED).astype(int).tolist()


def _rated(answers: list[list[str]], index: LabelIndex) -> list[int]:
    ratings = np.full((max(1, len(answers)), len(index.labels)), _NOT_CHOSEN)
    for annotator, entries in enumerate(answers):
        for entry in entries:
            name, _, rating = entry.partition(":")
            if (label := index.find(name)) is not None:
                if rating.strip() not in ("1", "2", "3"):
                    raise ValueError(f"{entry!r} is not an emotion with a rating from 1 to 3, such as joy:2")
                ratings[annotator, label] = int(rating)
    return (ratings.mean(0) >= _MEAN_NEEDED).astype(int).tolist()
