"""The default model: a few perceptrons that learn side by side, and whose outputs and recent weights are averaged."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from jagline.features import Features, FieldVectors, Layout, Statistics, StatisticsLookup
from jagline.features._counts import countable_fields
from jagline.features._field_vectors import table_rows_with_context
from jagline.features.kinds import Bucketed, NumberId, Time
from jagline.nn._dropout import Dropout
from jagline.recipes.ctr._options import Options
from jagline.training._callbacks import QueuedAverage
from jagline.util._option_set import widths

_FEWEST_ROWS = 30  # of an id whose vector is learnt beside its statistics
_VECTOR_SCALE = 4  # a table starts small, and would otherwise be drowned by the curves and the statistics
_POINTS, _SEGMENTS = 256, 128
_FIRST_SLOPES, _MISSING_SCALE = 0.02, 4
_GAIN_SPEED = 10  # a gain is one number for a whole curve, so it must move faster than a slope
_WINDOW, _STEPS_PER_UPDATE = 0.25, 4


class Inputs(NamedTuple):
    """What an ensemble takes from the fields.

    Args:
        unread: Fields whose vectors are left out.
        times: Fields of times, in whose last bucket all later rows fall.
        counted: Fields with one id in each row, which can have statistics.
        is_rare: In training: for each table row, whether its vector is held still in a counted field.
    """

    unread: tuple[int, ...] = ()
    times: tuple[int, ...] = ()
    counted: tuple[int, ...] = ()
    is_rare: np.ndarray | None = None

    @classmethod
    def of(cls, features: Features, *, statistics: bool, training: bool) -> "Inputs":
        """Vectors of rare ids and of single numbers learn their rows' labels by heart, long before the layers are done.

        So a number has its curve alone, and a rare id its statistics. A time keeps its vectors, since days differ.
        An hour has no curve, whose far end would be arbitrary for the hours that a short log lacks.
        """
        unread = [
            number
            for number, each in enumerate(features._schema.indexed)
            if (isinstance(each, Bucketed) and not isinstance(each, Time)) or (statistics and type(each) is NumberId)
        ]
        times = tuple(number for number, each in enumerate(features._schema.indexed) if type(each) is Time)
        counted = [number for number in countable_fields(features) if number not in unread]
        if not (statistics and training and counted):
            return cls(tuple(unread), times)
        is_rare = features.row_frequencies() * features._settings.get("rows", np.inf) < _FEWEST_ROWS
        is_rare[: features._encoder.first_id_row] = False
        return cls(tuple(unread), times, tuple(counted), is_rare)


class Ensemble(nn.Module):
    """Gives [rows, members, tasks] in training, so that each member has its own loss, and otherwise their mean.

    The members share the ids' vectors and statistics. Each has its own curves and layers.
    """

    read: Tensor
    counted: Tensor
    is_rare: Tensor | None

    def __init__(
        self, options: Options, layout: Layout, tasks: int, statistics: Statistics | None, inputs: Inputs
    ) -> None:
        super().__init__()
        self._members, dim, std = options.members or 1, options.dim or 0, options.init_std or 0
        self.vectors = FieldVectors(layout, dim, std=std, smooth=False, weighted=not options.ignore_values)
        buckets = [each for each in layout.buckets if each[0] in (*inputs.unread, *inputs.times)]
        self.curves = Curves(buckets, self._members, dim) if buckets else None
        self.statistics = None if statistics is None else StatisticsLookup(layout, statistics)
        read = [field for field in range(layout.fields) if field not in inputs.unread]
        self.register_buffer("read", torch.tensor(read, dtype=torch.int64), persistent=False)
        self.register_buffer("counted", torch.tensor(inputs.counted, dtype=torch.int64), persistent=False)
        self.register_buffer("is_rare", None if inputs.is_rare is None else torch.tensor(inputs.is_rare), False)
        width = (len(read) + len(buckets)) * dim + (statistics.width if statistics else 0)
        self.layers = nn.Sequential()
        for sizes in pairwise([width, *widths("--hidden", options.hidden or ""), tasks]):
            self.layers.extend([nn.SiLU(), Dropout(options.dropout or 0)] if self.layers else [])
            self.layers.append(MemberLinear(self._members, *sizes))

    def forward(self, batch: Mapping[str, Any]) -> Tensor:
        table_rows = table_rows_with_context(self.vectors.layout, batch) if "index" in batch else None
        parts = [self._vectors(batch, table_rows)] if len(self.read) else []
        parts += [] if self.statistics is None else [self.statistics(batch)]
        parts = [part.expand(self._members, -1, -1) for part in parts]
        parts += [] if self.curves is None else [self.curves(table_rows)]
        outputs = self.layers(torch.cat(parts, 2))
        return outputs.transpose(0, 1) if self.training else outputs.mean(0)

    def _vectors(self, batch: Mapping[str, Any], table_rows: Any) -> Tensor:
        vectors = self.vectors(batch)
        if self.training and self.is_rare is not None:
            is_held = self.is_rare.new_zeros(vectors.shape[:2])
            is_held[:, self.counted] = self.is_rare[table_rows[:, self.counted]]
            vectors = torch.where(is_held[..., None], vectors.detach(), vectors)
        return vectors.index_select(1, self.read).flatten(1) * _VECTOR_SCALE


class MemberLinear(nn.Module):
    """A linear layer for each member, on [members, rows, inputs]."""

    def __init__(self, members: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = max(inputs, 1) ** -0.5
        self.weight = nn.Parameter(torch.empty(members, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(members, 1, outputs))

    def forward(self, values: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, values, self.weight)


class Curves(nn.Module):
    """For each member and each field of ordered buckets, a piecewise linear curve from a bucket's place to a vector.

    A field's learnt gain decides how fast its curves move, so that those that need fine detail, such as a latitude's,
    get it before the others have learnt their noise. Each curve is computed at fixed points, which rows look up.
    """

    fields: Tensor
    points: Tensor
    basis: Tensor

    def __init__(self, buckets: Sequence[tuple[int, int, int]], members: int, dim: int) -> None:
        """`buckets` are some of `Layout.buckets`."""
        super().__init__()
        fields = len(buckets)
        points = np.zeros(max(first + count for _, first, count in buckets), np.int64)  # for each table row
        for number, (field, first, count) in enumerate(buckets):
            points[first : first + count] = np.linspace(0, _POINTS - 1, count).round() * fields + number
            points[2 * field] = _POINTS * fields + number  # a missing number has one more point, off the curve
        covered = (torch.linspace(0, _SEGMENTS, _POINTS)[:, None] - torch.arange(_SEGMENTS)).clamp(0, 1)
        basis = torch.block_diag((covered - 0.5) * 0.5**0.5, torch.full((1, 1), float(_MISSING_SCALE)))
        buffers = {"fields": torch.tensor([field for field, _, _ in buckets]), "points": torch.tensor(points)}
        for name, values in (buffers | {"basis": basis}).items():
            self.register_buffer(name, values, persistent=False)
        self.slopes = nn.Parameter(torch.randn(_SEGMENTS + 1, fields, members, dim) * _FIRST_SLOPES)
        self.gains = nn.Parameter(torch.zeros(fields, 1, 1))

    def forward(self, table_rows: Tensor) -> Tensor:
        """[members, rows, fields * dim], from [rows, indexed fields] table rows."""
        _, fields, members, dim = self.slopes.shape
        curves = self.basis @ (self.slopes * (_GAIN_SPEED * self.gains).exp()).flatten(1)
        own_rows = table_rows.index_select(1, self.fields).flatten()
        points = self.points.index_select(0, own_rows.clamp(max=len(self.points) - 1))
        vectors = curves.view(-1, members * dim).index_select(0, points).view(-1, fields, members, dim)
        return vectors.permute(2, 0, 1, 3).flatten(2)


class RecentAverage(QueuedAverage):
    """Averages over about the last quarter of the steps so far, which suits a run of any length.

    Tables are left out: Adagrad's steps shrink by themselves, and a table may be too large to copy, or split.
    """

    def __init__(self) -> None:
        super().__init__(None, every=_STEPS_PER_UPDATE)

    def __repr__(self) -> str:
        return "RecentAverage()"

    def _share(self, earlier_updates: int) -> float:
        return 1 / (1 + _WINDOW * earlier_updates)

    def _weights(self, model: Any) -> list[Tensor]:
        return [weight.detach() for weight in model.parameters() if weight is not model.deep.vectors.weight]
