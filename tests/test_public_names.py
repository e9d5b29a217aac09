"""The examples and the manual use jagline's public names alone."""

import ast
import importlib
import re
from pathlib import Path

import pytest
import reference

ROOT = Path(__file__).parents[1]
PROGRAMS = {path.name: path.read_text() for path in sorted(ROOT.glob("examples/**/*.py"))} | {
    page.name: "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}


def jagline_names(code):
    """What the code imports from jagline, or reaches through `jl`."""
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("jl", "jl.nn"):
            yield ast.unparse(node).replace("jl", "jagline", 1)


@pytest.mark.parametrize("name", [name for name, code in PROGRAMS.items() if code])
def test_only_public_names_are_used(name):
    public = {f"{module}.{each}" for module in reference.MODULES for each in importlib.import_module(module).__all__}
    used = {each for each in jagline_names(PROGRAMS[name]) if each.partition(".")[0] == "jagline"}
    assert used - public - set(reference.MODULES) == set()
