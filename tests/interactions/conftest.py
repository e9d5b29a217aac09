"""Fixtures that write a file and pack it through the command."""

import pytest
from interaction_logs import histories_of

import jagline as jl
from jagline.interactions._histories import HistoryRows


@pytest.fixture
def file(tmp_path):
    def written(lines, name="data.csv"):
        (tmp_path / name).write_text("".join(line + "\n" for line in lines))
        return tmp_path / name

    return written


@pytest.fixture
def pack(command, tmp_path):
    """The command's messages, and the sorted histories that it packed into `store`."""

    def packed(*arguments, recipe="din", status=0):
        said = command("pack", recipe, *arguments, "--out", tmp_path / "store", "--overwrite", status=status).err
        return said, None if status else sorted(histories_of(HistoryRows.of(jl.Store(tmp_path / "store"))))

    return packed
