"""The manual's examples run, its commands parse, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest
import reference
import torch

from jagline.cli._main import _app, with_config_file
from jagline.pipeline._recipe import find_recipe, recipe_names

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def pages_with(language):
    return pytest.mark.parametrize(
        "page", [page for page in PAGES if blocks(page, language)], ids=lambda page: page.name
    )


@pages_with("python")
def test_python_examples_run(page, tmp_path, monkeypatch, command):
    """The tutorial's commands run too, each in its turn."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    names = {"__name__": "__main__"}
    for language, block in re.findall(r"^```(python|console)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
        if language == "python":
            exec(compile(block, str(page), "exec"), names)
        elif page.stem == "tutorial":
            for line in block.splitlines():
                command(*shlex.split(line)[1:])


@pages_with("console")
def test_commands_parse(page, monkeypatch):
    # `eval` and `predict` take their options from a run. There is none here, and an example's URL must not be opened.
    scoring = find_recipe(page.stem if page.stem in recipe_names() else "ctr").Scoring
    monkeypatch.setattr("jagline.cli._scoring.options_for", lambda tokens: scoring)
    lines = "".join(blocks(page, "console")).replace("\\\n", " ").splitlines()
    commands = [
        words[1:] for line in lines if (words := shlex.split(line.removeprefix("$ "), comments=True))[:1] == ["jagline"]
    ]
    assert commands
    for words in commands:
        tokens = with_config_file(words)
        _app(tokens).parse_args(tokens, exit_on_error=False, print_error=False)


def test_the_config_example_parses(tmp_path):
    (tmp_path / "job.toml").write_text(blocks(ROOT / "docs" / "command.md", "toml")[0])
    tokens = with_config_file(["train", "ctr", "--out", "run", "--config", str(tmp_path / "job.toml")])
    assert _app(tokens).parse_args(tokens, exit_on_error=False)[1].arguments["options"].hidden == "512,256"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
    for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        text = (page.parent / (target or page.name)).read_text(errors="replace")  # it may be a picture
        titles = [
            re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")
            for title in re.findall(r"^#+ (.*)", text, re.MULTILINE)
        ]
        assert not heading or heading in titles


@pytest.mark.parametrize("name", reference.PAGES)
def test_the_reference_pages_are_what_make_docs_writes(name):
    assert (reference.DOCS / name).read_text() == reference.PAGES[name]()
