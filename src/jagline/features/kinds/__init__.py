"""One class for each kind of column. `_field.py` has the protocol, and defining a subclass of `Field` adds a kind."""

from jagline.features.kinds._field import KINDS, Field, NotPlain, Slot
from jagline.features.kinds._ids import Category, History, IdField, IdList
from jagline.features.kinds._numbers import Bucketed, HoldsCodes, Number, NumberId, Time, Vector

__all__ = [
    "KINDS",
    "Bucketed",
    "Category",
    "Field",
    "History",
    "HoldsCodes",
    "IdField",
    "IdList",
    "NotPlain",
    "Number",
    "NumberId",
    "Slot",
    "Time",
    "Vector",
]
