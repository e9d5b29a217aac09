"""Numbers as people read them, and the axes that they lie on."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

ABSENT = "\N{EN DASH}"

_LARGEST = 1e300  # leaves an axis room to round outwards
_LOG_RATIO = 200
_TICKS = 5


def as_number(value: Any) -> float:
    """NaN for whatever cannot be drawn."""
    return float(value) if isinstance(value, (int, float)) and abs(value) < _LARGEST else math.nan


def readable(value: Any) -> str:
    """A count in full, a measure to four figures, and text as it is."""
    if isinstance(value, str):
        return value
    number = as_number(value)
    if math.isnan(number):
        return ABSENT
    if abs(number) < 1e12 and (abs(number) >= 1000 or number.is_integer()):
        return f"{number:,.0f}"
    return f"{number:#.4g}".rstrip(".")


def percentage(share: float) -> str:
    if math.isnan(share):
        return ABSENT
    return "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}" if share else "0%"


def duration(seconds: float) -> str:
    if seconds < 59.5:
        return f"{seconds:.3g} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60:,} h {minutes % 60} min"


@dataclass(frozen=True)
class Axis:
    """`low` and `high` are exponents of ten on a logarithmic axis."""

    low: float
    high: float
    step: float
    logarithmic: bool = False

    @classmethod
    def over(cls, values: np.ndarray, *, whole: bool = False, tight: bool = False, may_log: bool = False) -> "Axis":
        """An axis with round ticks. It ends at ticks too, unless it is `tight`. `whole` keeps the ticks to integers."""
        low, high = float(values.min()), float(values.max())
        if may_log and low > 0 and high > _LOG_RATIO * low:  # or one spike would flatten the rest
            low, high = math.floor(math.log10(low)), math.ceil(math.log10(high))
            return cls(low, high, math.ceil((high - low) / _TICKS), logarithmic=True)
        if high - low <= max(1e-9 * abs(high), 1 / _LARGEST):
            margin = 1 if whole or abs(high) < 1e-100 else abs(high) / 10
            low, high = max(low - margin, 0) if low >= 0 else low - margin, high + margin
        rough = (high - low) / (_TICKS + 1 if tight else _TICKS)
        if whole:
            rough = max(rough, 1)
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough * (1 - 1e-9))
        if not tight:
            low, high = math.floor(low / step + 1e-9) * step, math.ceil(high / step - 1e-9) * step
        return cls(low, high, step)

    def percent(self, values: Any) -> Any:
        """How far along the axis these values lie."""
        return 100 * ((np.log10(values) if self.logarithmic else values) - self.low) / (self.high - self.low)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """Each one's percent and label."""
        numbers = range(math.ceil(self.low / self.step - 1e-6), math.floor(self.high / self.step + 1e-6) + 1)
        places = [number * self.step for number in numbers]
        return [(round(100 * (at - self.low) / (self.high - self.low), 2), self._label(at)) for at in places]

    def _label(self, place: float) -> str:
        value = 10.0**place if self.logarithmic else place
        size = value if self.logarithmic else max(abs(self.low), abs(self.high))
        if value and not 1e-3 <= size < 1e12:
            mantissa, exponent = f"{value:.9e}".split("e")
            return f"{float(mantissa):.10g}e{int(exponent)}"
        for unit, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
            if value and size >= max(unit, 1e4):
                return f"{value / unit:.10g}{suffix}"
        if self.logarithmic or not value:
            return f"{value:g}"
        return f"{value:.{max(0, -math.floor(math.log10(self.step) + 1e-9))}f}"
