"""The tables of users and items that `recommend` reads."""

import numpy as np
import pytest

import jagline as jl
from jagline.formats._roles import ITEM
from jagline.interactions._attributes import Attributes
from jagline.interactions._catalog import Spellings
from jagline.interactions._options import LogOptions
from jagline.interactions._summaries import Summaries

ROWS = ["item,price,size", *(f"i{n},{n + 0.5},{20 + n % 30}" for n in range(100))]


def read(path, **options):
    one_event = Summaries(np.ones(1, np.uint64), np.ones(1, np.uint64), np.ones(1), 0)
    found = Attributes.fit(path, ITEM, LogOptions(**options), Spellings(), one_event)
    return {(each.name, each.kind): found.table.columns[str(n)].to_pylist() for n, each in enumerate(found.fields)}


@pytest.mark.parametrize("row", ["bad,about 2.5,20", "bad,#VALUE!,20", "end of the table"])
def test_a_typo_among_prices_is_named_or_skipped_and_never_drops_the_column(file, row):
    with pytest.raises(jl.JaglineError, match=r"line 102.*--skip-bad-rows"):
        read(file([*ROWS, row]))
    prices = read(file([*ROWS, row]), skip_bad_rows=True)["price", "numeric"]
    assert [price for price in prices if price is not None] == [n + 0.5 for n in range(100)]


def test_whole_numbers_with_a_word_are_ids_and_the_word_is_named(file, capsys):
    assert read(file([*ROWS, "big,1.5,extra large"]))["size", "categorical"][-2:] == ["29", "extra large"]
    assert "line 102" in capsys.readouterr().err
