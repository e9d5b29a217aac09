"""The nodes that `export --raw` puts in front of a model."""

import pytest

import jagline as jl
from jagline.exporting._raw import RawGraph


def test_a_graph_above_protobufs_limit_is_refused_before_it_is_built():
    graph, ids = RawGraph(), [{"x" * (1 << 16): 0}]
    column = graph.input("item", "string", ("rows",), "An id.")
    for _ in range((2**31 - 2**24) // (2**16 + 12)):
        graph.lookup(column, ids, 1)
    with pytest.raises(jl.JaglineError, match="limit of 2 GiB; leave out --raw"):
        graph.lookup(column, ids, 1)
