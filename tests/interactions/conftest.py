"""Fixtures that write a file and pack it through the command."""

import pytest
from interaction_logs import histories_of

import jagline as jl
from jagline.interactions._histories import HistoryRows
from jagline.pipeline import _packing
from jagline.pipeline._recipe import find_recipe


@pytest.fixture
def file(tmp_path):
    def written(lines, name="data.csv"):
        (tmp_path / name).write_text("".join(line + "\n" for line in lines))
        return tmp_path / name

    return written


@pytest.fixture
def pack(command, tmp_path, capsys):
    """The command's messages, and the sorted histories that it packed into `store`."""

    def packed(*arguments, recipe="din", status=0):
        out = tmp_path / "store"
        if status or any(str(argument).startswith("--") for argument in arguments):
            said = command("pack", recipe, *arguments, "--out", out, "--overwrite", status=status).err
        else:  # building the command's parser would take most of the time
            capsys.readouterr()
            _packing.pack(found := find_recipe(recipe), list(map(str, arguments)), out, found.Options())
            said = capsys.readouterr().err
        return said, None if status else sorted(histories_of(HistoryRows.of(jl.Store(out))))

    return packed
