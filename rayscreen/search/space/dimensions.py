"""The values of one parameter.

Every dimension maps the unit interval onto its values (`at`) and back (`unit`), so a sampler
works in the unit cube and never asks about scales or types.
"""

import functools
import inspect
import math
import re
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from rayscreen.errors import RayscreenError
from rayscreen.system.lazy import cached_property

GRID_POINTS = 5
GRID_QUANTILES = [(index + 0.5) / GRID_POINTS for index in range(GRID_POINTS)]
LARGEST_INTEGER = 2**53
# Unbounded distributions are cut this far from either end.
TAIL = 1e-4


def is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def is_plain(value: object) -> bool:
    return value is None or isinstance(value, str | int | float)


def describe_value(value: Any) -> Any:
    """A JSON scalar: the value itself if it is one, else text that is the same in every process."""
    if isinstance(value, np.generic):
        value = value.item()
    return value if is_plain(value) else _spell(value)


def _spell(value: Any) -> str:
    if isinstance(value, np.ndarray | np.generic):
        return _spell(value.tolist())
    if isinstance(value, Mapping):
        pairs = sorted(f"{_spell(key)}: {_spell(item)}" for key, item in value.items())
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_spell, value)) + "]"
    if isinstance(value, set | frozenset):
        return "{" + ", ".join(sorted(map(_spell, value))) + "}"
    if isinstance(value, functools.partial):
        return f"partial({_spell([value.func, value.args, value.keywords])})"
    if hasattr(value, "__qualname__"):
        return str(value.__qualname__)
    if hasattr(value, "get_params"):
        # An estimator's repr is shortened when long, and depends on scikit-learn's settings.
        return f"{type(value).__name__}({_spell(_changed_params(value))})"
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


def _changed_params(estimator: Any) -> dict[str, Any]:
    """Without the defaults, so that a release that adds a parameter can resume older runs."""
    declared = inspect.signature(type(estimator)).parameters
    return {
        name: value
        for name, value in estimator.get_params(deep=False).items()
        if name not in declared or _spell(value) != _spell(declared[name].default)
    }


def spans_decades(low: float, high: float) -> bool:
    """Whether values from `low` to `high` are best drawn on a log scale."""
    return low > 0 and high >= 10 * low


def tidy(value: float) -> float:
    """Drop rounding noise, so that a grid holds 0.5 and not 0.49999999999999994."""
    return float(f"{value:.12g}")


@dataclass(frozen=True, eq=False)
class Choices:
    """A list of values. Numbers lie on the unit interval by rank, anything else as listed."""

    values: Sequence[Any]

    @cached_property
    def ordered(self) -> bool:
        return all(map(is_number, self.values))

    @cached_property
    def ranked(self) -> Sequence[Any]:
        return sorted(self.values) if self.ordered else self.values

    @property
    def support(self) -> Sequence[Any]:
        return self.values

    def levels(self) -> Sequence[Any]:
        return self.values

    def at(self, unit: float) -> Any:
        return self.ranked[min(int(unit * len(self.values)), len(self.values) - 1)]

    def unit(self, value: Any) -> float | None:
        """Where the value lies, or None if it is not one of ours."""
        rank = self.rank(value)
        return None if rank is None else (rank + 0.5) / len(self.values)

    def rank(self, value: Any) -> int | None:
        if self.ordered and is_number(value):
            rank = bisect_left(self.ranked, value)
            return rank if rank < len(self.values) and self.ranked[rank] == value else None
        for rank, choice in enumerate(self.ranked):
            if choice is value:
                return rank
        described = [describe_value(choice) for choice in self.ranked]
        wanted = describe_value(value)
        return described.index(wanted) if wanted in described else None

    def describe(self) -> Any:
        return [describe_value(value) for value in self.values]


class Draws(Choices):
    """Many draws from a distribution that cannot give its quantiles."""

    def levels(self) -> Sequence[Any]:
        return [self.at(quantile) for quantile in GRID_QUANTILES]


@dataclass(frozen=True)
class Range:
    """Every number, or every whole number, from `low` to `high` inclusive."""

    low: float
    high: float
    log: bool = False
    integer: bool = False
    widen: bool = False  # a search may go past an end that wins
    ordered = True

    def __post_init__(self) -> None:
        ends = (self.low, self.high)
        if not all(map(is_number, ends)) or not math.isfinite(self.high - self.low):
            raise RayscreenError(f"low and high must be finite numbers, not {ends}")
        if self.low >= self.high:
            raise RayscreenError(f"low ({self.low:g}) must be below high ({self.high:g})")
        if self.log and self.low <= 0:
            raise RayscreenError(f"a log range needs low above 0, not {self.low:g}")
        if self.widen and (self.integer or not self.log):
            raise RayscreenError("only a log range of real numbers can widen")
        if self.integer and any(end != int(end) or abs(end) > LARGEST_INTEGER for end in ends):
            raise RayscreenError(f"low and high must be whole numbers up to 2^53, not {ends}")

    @property
    def support(self) -> Sequence[int] | None:
        return range(int(self.low), int(self.high) + 1) if self.integer else None

    def levels(self, points: int = GRID_POINTS) -> Sequence[Any]:
        """Evenly spread values, both ends included."""
        spread = np.linspace(self._warp(self.low), self._warp(self.high), points)
        return list(dict.fromkeys(self._unwarp(float(position)) for position in spread))

    def at(self, unit: float) -> float:
        start, stop = self._span
        return self._unwarp(start + unit * (stop - start))

    def unit(self, value: Any) -> float | None:
        if not is_number(value) or not self.low <= value <= self.high:
            return None
        start, stop = self._span
        return (self._warp(value) - start) / (stop - start) if stop > start else 0.5

    def describe(self) -> Any:
        low, high = float(self.low), float(self.high)
        return {"low": low, "high": high, "log": self.log, "integer": self.integer}

    @cached_property
    def _span(self) -> tuple[float, float]:
        # Half a step of margin gives the two end integers their fair share.
        margin = 0.5 if self.integer else 0.0
        return self._warp(self.low - margin), self._warp(self.high + margin)

    def _warp(self, value: float) -> float:
        return math.log(value) if self.log else value

    def _unwarp(self, position: float) -> float:
        value = math.exp(min(position, math.log(self.high))) if self.log else position
        if self.integer:
            return int(min(max(round(value), self.low), self.high))
        return float(min(max(tidy(value), self.low), self.high))


@dataclass(frozen=True, eq=False)
class Distribution:
    """A SciPy distribution; the unit interval holds its quantiles."""

    frozen: Any
    ordered = True
    support = None

    def levels(self) -> Sequence[Any]:
        return list(dict.fromkeys(map(self.at, GRID_QUANTILES)))

    def at(self, unit: float) -> float:
        value = float(self.frozen.ppf(TAIL + unit * (1 - 2 * TAIL)))
        return int(value) if hasattr(self.frozen, "pmf") and value.is_integer() else value

    def unit(self, value: Any) -> float | None:
        if not is_number(value):
            return None
        return min(max((float(self.frozen.cdf(value)) - TAIL) / (1 - 2 * TAIL), 0.0), 1.0)

    def describe(self) -> Any:
        return {"quantiles": [tidy(level) for level in self.levels()]}


Dimension = Choices | Range | Distribution
