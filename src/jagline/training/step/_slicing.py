"""How a step of several slices comes to the plain loop's update. `_trial.py` finds it, and checkpoints keep it."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

Method = Literal["slices", "whole"]  # a loss for each slice, or one loss of all the slices' outputs


class Slicing(NamedTuple):
    methods: Sequence[Method]  # the first that suits a step is used
    running: Sequence[str] = ()  # the values that a forward pass changes, building on their last ones
    counting: Sequence[str] = ()  # those of them to which it only adds
    added: Sequence[str] = ()  # the values whose changes in the slices are added up, and not averaged
    reads_graph: bool = False  # the loss is one number for each slice, whose count is read from its autograd graph
