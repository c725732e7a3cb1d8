"""Descriptions of parameter values that are the same in every process."""

import functools
import inspect
import re
from collections.abc import Mapping
from typing import Any

import numpy as np


def is_plain(value: object) -> bool:
    return value is None or isinstance(value, str | int | float)


def describe_value(value: Any) -> Any:
    """A JSON scalar: the value itself if it is one, else text that describes it."""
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
