"""The nodes that `export --raw` puts in front of a model."""

import ast
from pathlib import Path

import numpy as np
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


def test_the_example_service_names_the_column_and_the_unit_of_a_cell_that_is_no_number():
    source = ast.parse((Path(__file__).parents[2] / "examples/serve.py").read_text())
    source.body = [node for node in source.body if getattr(node, "name", "") == "column"]  # the rest starts serving
    exec(compile(source, "serve.py", "exec"), names := {"np": np})
    port = {"name": "time", "type": "float64", "shape": ["rows"], "meaning": "Seconds since 1970."}
    assert names["column"](port, [5, "6"]).tolist() == [5, 6]
    with pytest.raises(ValueError, match="time takes numbers. Seconds since 1970"):
        names["column"](port, ["2024-05-14 00:01:50"])
