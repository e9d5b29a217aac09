"""A report as a tree of elements, read by the standard library's parser."""

import json
import re
from dataclasses import dataclass, field
from html.parser import HTMLParser

HOSTILE = "<script>alert(1)</script>"
ESCAPING = '"><img src=x onerror=alert(1)>'  # would leave an attribute

_TAGS = {"html", "head", "meta", "title", "style", "body", "header", "main", "footer", "section", "div", "p", "span"}
_TAGS |= {"h1", "h2", "h3", "h4", "b", "i", "mark", "dl", "dt", "dd", "table", "tr", "th", "td", "figure", "figcaption"}
_TAGS |= {"svg", "g", "line", "path", "circle", "text"}


@dataclass
class Element:
    tag: str
    attributes: dict
    children: list = field(default_factory=list)

    @property
    def text(self):
        return " ".join(" ".join(child if isinstance(child, str) else child.text for child in self.children).split())

    def walk(self):
        for child in self.children:
            if isinstance(child, Element):
                yield child
                yield from child.walk()

    def all(self, name):
        """By tag, class or id."""
        return [
            each
            for each in self.walk()
            if name in (each.tag, each.attributes.get("id"), *each.attributes.get("class", "").split())
        ]

    def texts(self, name):
        return [each.text for each in self.all(name)]

    def one(self, name):
        (found,) = self.all(name)
        return found

    def cards(self, title):
        return [card for card in self.all("figure") if re.fullmatch(title, card.one("h3").text)]

    def card(self, title):
        (found,) = self.cards(title)
        return found

    @property
    def table(self):
        return [[cell.text for cell in row.walk() if cell.tag in ("th", "td")] for row in self.all("tr")]


class _Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.open = [Element("document", {})]

    def handle_starttag(self, tag, attributes):
        self.open[-1].children.append(element := Element(tag, dict(attributes)))
        if tag != "meta":
            self.open.append(element)

    def handle_endtag(self, tag):
        assert self.open.pop().tag == tag

    def handle_data(self, data):
        self.open[-1].children.append(data)


def read_page(path):
    """Every page must be well nested, run nothing, fetch nothing, and have numbers for its coordinates."""
    (parser := _Parser()).feed(path.read_text(encoding="utf-8"))
    (page,) = parser.open
    for element in page.walk():
        assert element.tag in _TAGS
        for name, value in element.attributes.items():
            assert not re.match("on|src|href", name)
            assert name not in ("d", "style", "cx", "cy", "x", "y") or not re.search("nan|inf|url", value)
    assert not re.search(r"url\(|@import", page.one("style").text)
    assert any(meta.attributes.get("content", "").startswith("default-src 'none';") for meta in page.all("meta"))
    return page.one("body")


def saved_panels(run, title):
    return [panel for panel in json.loads((run / "report.json").read_text())["panels"] if panel["title"] == title]
