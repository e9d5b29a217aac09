"""Rows are packed again when the preprocessor's code changes, or code that it imports."""

import importlib
import sys

import pytest

from jagline.pipeline._packing import prepare
from jagline.recipes import Data

RECIPE = """
from dataclasses import dataclass

import pyarrow as pa

from jagline.recipes import Preprocessor, Recipe, Task

from .constants import FIRST

OWN = 1
packed = []


@dataclass
class Numbers(Preprocessor):
    @classmethod
    def fit(cls, source):
        return cls()

    def encode(self, source):
        import beside_mine

        packed.append(source.name)
        yield pa.record_batch({"total": [OWN + FIRST + beside_mine.LAST]})


class Nothing(Task):
    loss = None

    def build_model(self):
        pass


recipe = Recipe.from_parts("mine", summary="", Options=dataclass(type("O", (), {})), preprocessor=Numbers, task=Nothing)
"""
FILES = {
    "mine/__init__.py": "",
    "mine/recipe.py": RECIPE,
    "mine/constants.py": "from mine.deeper import FIRST\n",
    "mine/deeper.py": "FIRST = 1\n",
    "mine/unused.py": "UNUSED = 1\n",
    "beside_mine.py": "LAST = 1\n",
    "rows.csv": "a\n1\n",
}


@pytest.mark.parametrize("installed", [False, True])
def test_each_edit_of_imported_code_packs_the_rows_again(installed, tmp_path, monkeypatch):
    for folder in ["mine", *["mine-1.0.dist-info"] * installed]:
        (tmp_path / folder).mkdir()
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("JAGLINE_CACHE", str(tmp_path / "cache"))

    def total_after_editing(name):
        (tmp_path / name).write_text(FILES[name].replace(" = 1\n", " = 2\n"))
        module = importlib.import_module("mine.recipe")
        store = prepare(module.recipe, Data(train=[str(tmp_path / "rows.csv")]), module.recipe.Options()).train
        for loaded in [each for each in sys.modules if each.partition(".")[0] in ("mine", "beside_mine")]:
            del sys.modules[loaded]
        return int(store[0]["total"]), bool(module.packed)

    edits = ["rows.csv", "mine/unused.py", "mine/recipe.py", "mine/deeper.py", "beside_mine.py"]
    assert [total_after_editing(name) for name in edits] == [(3, True), (3, False), (4, True), (5, True), (6, True)]
