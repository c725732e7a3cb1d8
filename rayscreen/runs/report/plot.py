"""The geometry of a chart: scales, ticks and marks in SVG coordinates. A template draws them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

WIDTH, HEIGHT = 480, 320
LEFT, RIGHT, TOP, BOTTOM = 78, 466, 12, 272
MAX_TICKS = 6
PADDING = 0.05


def number(value: Any, digits: int = 4) -> str:
    """A value as people read it: few digits, and exponents only at the extremes."""
    if not isinstance(value, int | float) or isinstance(value, bool):
        return "–" if value is None else str(value)
    if math.isnan(value):
        return "–"
    if 1000 <= abs(value) < 1e9 and (abs(value) >= 10 ** (digits - 1) or value == int(value)):
        return f"{value:,.0f}"
    return f"{value + 0.0:.{digits}g}"


@dataclass(frozen=True)
class AxisScale:
    """`low` and `high` are logarithms on a log scale."""

    label: str
    low: float
    high: float
    log: bool = False

    @classmethod
    def around(cls, label: str, values: Sequence[float], log: bool = False) -> "AxisScale":
        low, high = float(min(values)), float(max(values))
        if log:
            low, high = math.log10(low), math.log10(high)
        margin = PADDING * (high - low)
        if margin <= 1e-12 * abs(high):
            margin = PADDING * abs(high) or 1.0
        return cls(label, low - margin, high + margin, log)

    def share(self, value: float) -> float:
        return ((math.log10(value) if self.log else value) - self.low) / (self.high - self.low)

    def ticks(self) -> list[float]:
        if self.log:
            return self._log_ticks()
        least = (self.high - self.low) / MAX_TICKS
        power = 10.0 ** math.floor(math.log10(least))
        step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= least)
        steps = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        return [step * index for index in steps]

    def _log_ticks(self) -> list[float]:
        if self.high - self.low < 2:
            powers = range(math.floor(self.low), math.ceil(self.high))
            ticks = (factor * 10.0**power for power in powers for factor in (1, 2, 5))
            return [tick for tick in ticks if 0 <= self.share(tick) <= 1]
        stride = math.ceil((self.high - self.low) / MAX_TICKS)
        powers = range(math.ceil(self.low), math.floor(min(self.high, 308)) + 1, stride)
        return [10.0**power for power in powers]


@dataclass(frozen=True)
class Dot:
    x: float
    y: float
    style: str
    tooltip: str


@dataclass
class Plot:
    title: str
    x: AxisScale
    y: AxisScale
    dots: dict[tuple[int, int], Dot] = field(default_factory=dict)
    lines: list[tuple[str, str]] = field(default_factory=list)  # SVG points, style

    def add_dot(self, x: float, y: float, style: str, tooltip: str = "", cell: int = 3) -> None:
        """Of the dots in one square of `cell` pixels the last is kept: the page stays small."""
        left, top = self._place(x, y)
        square = (round(left / cell), round(top / cell))
        self.dots.pop(square, None)
        self.dots[square] = Dot(left, top, style, tooltip)

    def add_line(self, points: Iterable[tuple[float, float]], style: str) -> None:
        places = dict.fromkeys(self._place(x, y) for x, y in points)
        self.lines.append((" ".join(f"{left},{top}" for left, top in places), style))

    @property
    def x_ticks(self) -> list[tuple[float, str]]:
        return [(self._left(tick), number(tick, 7)) for tick in self.x.ticks()]

    @property
    def y_ticks(self) -> list[tuple[float, str]]:
        return [(self._top(tick), number(tick, 7)) for tick in self.y.ticks()]

    def _place(self, x: float, y: float) -> tuple[float, float]:
        return self._left(x), self._top(y)

    def _left(self, x: float) -> float:
        return round(LEFT + float(self.x.share(x)) * (RIGHT - LEFT), 1)

    def _top(self, y: float) -> float:
        return round(BOTTOM - float(self.y.share(y)) * (BOTTOM - TOP), 1)
