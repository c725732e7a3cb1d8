"""The valid values of the estimators' parameters, by name."""

import math
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from rayscreen.deploy.kernel import KERNEL_NAMES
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

RULES: dict[str, Rule] = {
    "kernel": either(one_of(*KERNEL_NAMES), Rule("a function", callable)),
    "gamma": either(NOT_NEGATIVE, one_of("scale", "auto")),
    "degree": whole(0),
    "coef0": NUMBER,
    "C": POSITIVE,
    "C1": either(POSITIVE, one_of(None)),
    "C2": either(POSITIVE, one_of(None)),
    "epsilon": NOT_NEGATIVE,
    "epsilon1": either(NOT_NEGATIVE, one_of(None)),
    "epsilon2": either(NOT_NEGATIVE, one_of(None)),
    "ridge": POSITIVE,
    "n_basis": either(whole(1), one_of("auto")),
    "tol": POSITIVE,
    "max_iter": whole(-1),
    "fit_intercept": FLAG,
    "screening": either(FLAG, one_of("proved")),
    "solver": one_of("auto", "cvxopt"),
    "shrinking": FLAG,
    "cache_size": either(POSITIVE, one_of(None)),
    "verbose": either(FLAG, whole(0)),
    "class_weight": either(
        Rule("a dict", lambda v: isinstance(v, Mapping)), one_of("balanced", None)
    ),
    "decision_function_shape": one_of("ovr", "ovo"),
}


def check_parameter(name: str, value: Any) -> None:
    rule = RULES.get(name)
    if rule is not None and not rule.accepts(value):
        raise RayscreenError(f"{name} must be {rule.wanted}, not {value!r}")
