"""Text to sentences, each spelled as it was."""

import re
from collections.abc import Iterator

from jagline.util._errors import import_extra

_PARAGRAPH_BREAK = re.compile(r"\n\s*\n")
_FULL_STOP = re.compile(r"[.!?][\"'\u201d\u2019)]*$")
_OPENING_QUOTE = re.compile(r"(?<=\s)[\"']+\Z")
_WRAPPED_WIDTHS = range(40, 121)


def split_sentences(text: str, language: str) -> list[str]:
    """A line break ends a sentence, except within a paragraph that was wrapped to a fixed width."""
    lines = (line for paragraph in _PARAGRAPH_BREAK.split(text) for line in _unwrapped(paragraph))
    return [sentence for line in lines for sentence in split_line(line, language)]


def split_line(line: str, language: str) -> Iterator[str]:
    pieces = import_extra("sentencex", "bertsum").segment(language, line)
    carried = ""
    for number, piece in enumerate(pieces, 1):
        # The splitter can end a sentence with the quotation mark that opens the next.
        quote = _OPENING_QUOTE.search(piece) if number < len(pieces) else None
        end = quote.start() if quote else len(piece)
        if sentence := (carried + piece[:end]).strip():
            yield sentence
        carried = piece[end:]


def _unwrapped(paragraph: str) -> list[str]:
    lines = [line.strip() for line in paragraph.strip().splitlines()]
    width = max(map(len, lines), default=0)
    if width not in _WRAPPED_WIDTHS or not _FULL_STOP.search(lines[-1]):
        return lines
    joined = [[lines[0]]]
    for line in lines[1:]:
        before = joined[-1][-1]
        if len(before) + len(line.partition(" ")[0]) >= 0.8 * width and not _FULL_STOP.search(before):
            joined[-1].append(line)
        else:
            joined.append([line])
    return [" ".join(parts) for parts in joined]
