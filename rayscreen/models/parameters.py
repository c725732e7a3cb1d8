"""The table of the estimators' parameters: their types, valid values and weights in a search."""

import math
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from rayscreen.deploy.kernel import KERNELS
from rayscreen.errors import RayscreenError


class Rule(NamedTuple):
    wanted: str
    accepts: Callable[[Any], bool]


def either(first: Rule, second: Rule) -> Rule:
    return Rule(
        f"{first.wanted} or {second.wanted}", lambda v: first.accepts(v) or second.accepts(v)
    )


def one_of(*choices: str | None) -> Rule:
    return Rule(
        " or ".join(map(repr, choices)), lambda v: isinstance(v, str | None) and v in choices
    )


def whole(least: int) -> Rule:
    wanted = f"a whole number from {least}"
    return Rule(wanted, lambda v: isinstance(v, Integral) and int(v) >= least)


def _is_number(value: Any) -> bool:
    return isinstance(value, float | Real) and math.isfinite(value)


NUMBER = Rule("a finite number", _is_number)
POSITIVE = Rule("a finite number above 0", lambda v: _is_number(v) and v > 0)
NOT_NEGATIVE = Rule("a finite number from 0", lambda v: _is_number(v) and v >= 0)
FLAG = Rule("True or False", lambda v: isinstance(v, bool | np.bool_))
DICT = Rule("a dict", lambda v: isinstance(v, Mapping))


class Parameter(NamedTuple):
    """A row of `PARAMETERS`. Every parameter of every model has one."""

    # Of its numbers. For `float`, a search takes 1 and 1.0 as one value, and fills a range
    # between whole numbers with fractions. `object` leaves values as they are written.
    type: type
    rule: Rule
    weight: float = 0.0  # how far a solution moves when the logarithm changes by one


# A search's planning relies on the order of the first three.
PARAMETERS = {
    "C": Parameter(float, POSITIVE, 1.0),
    "gamma": Parameter(float, either(NOT_NEGATIVE, one_of("scale", "auto")), 3.4),
    "ridge": Parameter(float, POSITIVE, 0.4),
    "epsilon": Parameter(float, NOT_NEGATIVE, 1.7),
    "C1": Parameter(float, either(POSITIVE, one_of(None)), 0.7),
    "C2": Parameter(float, either(POSITIVE, one_of(None)), 0.7),
    "epsilon1": Parameter(float, either(NOT_NEGATIVE, one_of(None)), 0.3),
    "epsilon2": Parameter(float, either(NOT_NEGATIVE, one_of(None)), 0.3),
    "degree": Parameter(int, whole(0), 8.0),
    "coef0": Parameter(float, NUMBER, 1.0),
    "kernel": Parameter(object, either(one_of(*KERNELS), Rule("a function", callable))),
    "n_basis": Parameter(int, either(whole(1), one_of("auto"))),
    "tol": Parameter(float, POSITIVE),
    "max_iter": Parameter(int, whole(-1)),
    "fit_intercept": Parameter(object, FLAG),
    "screening": Parameter(object, either(FLAG, one_of("proved"))),
    "solver": Parameter(object, one_of("auto", "cvxopt")),
    "shrinking": Parameter(object, FLAG),
    "cache_size": Parameter(object, either(POSITIVE, one_of(None))),
    "verbose": Parameter(object, either(FLAG, whole(0))),
    "class_weight": Parameter(object, either(DICT, one_of("balanced", None))),
    "decision_function_shape": Parameter(object, one_of("ovr", "ovo")),
    "random_state": Parameter(object, Rule("anything", lambda v: True)),
}

# The keys of a space by which the command prepares a table for the estimator.
PREPARATION = {
    "scales": Parameter(object, one_of("equal", "learnt", "rotated")),
    "snv": Parameter(object, FLAG),
    "derivative": Parameter(int, Rule("0, 1 or 2", lambda v: type(v) is int and 0 <= v <= 2)),
    "target": Parameter(object, one_of("plain", "sqrt", "log")),
    "sample": Parameter(int, whole(100)),
}

REAL_PARAMETERS = frozenset(name for name, row in PARAMETERS.items() if row.type is float)
WEIGHTS = {name: row.weight for name, row in PARAMETERS.items() if row.weight}
# The kernels that use each kernel parameter, the simplest first.
_SIMPLEST_FIRST = sorted(KERNELS, key=lambda kernel: len(KERNELS[kernel].parameters))
USED_BY = {
    name: users
    for name in PARAMETERS
    if (users := tuple(each for each in _SIMPLEST_FIRST if name in KERNELS[each].parameters))
}


def check_parameter(name: str, value: Any) -> None:
    row = PARAMETERS.get(name) or PREPARATION.get(name)
    if row is not None and not row.rule.accepts(value):
        raise RayscreenError(f"{name} must be {row.rule.wanted}, not {value!r}")
