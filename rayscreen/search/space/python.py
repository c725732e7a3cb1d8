"""Spaces given as scikit-learn's `param_grid` or `param_distributions`."""

import math
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rayscreen.errors import RayscreenError
from rayscreen.search.space.dimensions import Choices, Dimension, Distribution, Draws, Range
from rayscreen.search.space.space import Branch, Space

MAX_VALUES = 1_000_000
# An object that can only draw (`rvs`) is represented by this many of its draws.
DRAWS = 1000


def python_space(spec: Any) -> Space:
    grids = [spec] if isinstance(spec, Mapping) else spec
    if not isinstance(grids, Sequence) or not all(isinstance(grid, Mapping) for grid in grids):
        raise RayscreenError(
            "a space is a dict of parameters, a list of such dicts, a YAML file or the name of "
            f"a packaged space, not {reprlib.repr(spec)}"
        )
    if not grids:
        raise RayscreenError("the space is an empty list; give at least one dict of parameters")
    return Space(tuple(map(_branch, grids)))


def _branch(grid: Mapping[Any, Any]) -> Branch:
    dimensions = {}
    for name, values in grid.items():
        if not isinstance(name, str):
            raise RayscreenError(f"a parameter's name must be text, not {name!r}")
        try:
            dimensions[name] = _dimension(values)
        except RayscreenError as error:
            raise RayscreenError(f"parameter {name!r}: {error}") from None
    return Branch(dimensions)


def _dimension(values: Any) -> Dimension:
    if isinstance(values, Range):
        return values
    if hasattr(values, "ppf"):
        return _from_scipy(values)
    if hasattr(values, "rvs"):
        random_state = np.random.RandomState(0)
        return Draws([values.rvs(random_state=random_state) for _ in range(DRAWS)])
    if type(values).__module__.startswith("optuna."):
        return _from_optuna(values)
    is_list = isinstance(values, Sequence) and not isinstance(values, str | bytes)
    if not is_list and not (isinstance(values, np.ndarray) and values.ndim == 1):
        raise RayscreenError(
            f"give a list of values or a distribution, not {reprlib.repr(values)}; "
            "wrap a single value in a list"
        )
    if not 0 < len(values) <= MAX_VALUES:
        raise RayscreenError(f"give 1 to {MAX_VALUES:,} values, not {len(values):,}")
    return Choices(list(values))


def _from_scipy(frozen: Any) -> Dimension:
    """The three usual distributions are ranges, which are faster and have edges to report."""
    try:
        median = float(frozen.ppf(0.5))
    except TypeError as error:
        raise RayscreenError(f"the distribution is incomplete: {error}") from None
    if not math.isfinite(median):
        raise RayscreenError("the distribution's arguments are invalid; is low below high?")
    family = getattr(getattr(frozen, "dist", None), "name", None)
    if family not in ("uniform", "randint", "loguniform", "reciprocal"):
        return Distribution(frozen)
    low, high = (end.item() for end in np.array(frozen.support()))
    if low == high:
        return Choices([low])
    if family in ("uniform", "randint"):
        return Range(low, high, integer=family == "randint")
    shifted = low <= 0 or not math.isclose(median, math.sqrt(low) * math.sqrt(high))
    return Distribution(frozen) if shifted else Range(low, high, log=True)


def _from_optuna(distribution: Any) -> Dimension:
    if hasattr(distribution, "choices"):
        return Choices(distribution.choices)
    low, high, step = distribution.low, distribution.high, distribution.step
    if low == high:
        return Choices([low])
    integer = isinstance(low, int)
    whole = Range(low, high, distribution.log, integer)
    if step is None or (integer and step == 1):
        return whole
    points = round((high - low) / step) + 1
    if points > MAX_VALUES:
        raise RayscreenError(f"the step gives more than {MAX_VALUES:,} values; leave it out")
    return Choices(whole.levels(points))
