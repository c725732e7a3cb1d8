"""Fit the branches of a YAML file to the estimators: a branch for each kind of model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any

from sklearn.base import is_classifier

from rayscreen.errors import RayscreenError
from rayscreen.models.parameters import PREPARATION, USED_BY, check_parameter
from rayscreen.models.registry import MODELS
from rayscreen.search.space.dimensions import Choices, Range, is_number, tidy
from rayscreen.search.space.reader import Entry, LineError, unknown
from rayscreen.search.space.space import Branch, Space

DEFAULT_MODEL = "svr"

Written = Mapping[str, Entry]


def check_models(models: Sequence[str]) -> None:
    for model in models:
        if not isinstance(model, str) or model not in MODELS:
            raise RayscreenError(unknown("model", model, MODELS))


def named_space(written: Sequence[Written], models: Sequence[str], n_features: int) -> Space:
    """The space of `models`; if there are none, of those that the file names."""
    named = [_models_named(entries) for entries in written]
    chosen = tuple(models) or _models_by_default(named)
    check = cache(_check_values)
    branches: list[Branch] = []
    covered: set[str] = set()
    for entries, own in zip(written, named, strict=True):
        families = own or chosen
        _check_names(entries, families)
        for name, entry in entries.items():
            check(name, entry)
        for model in families:
            kept = {name: entry for name, entry in entries.items() if name in _parameters(model)}
            if model in chosen:
                covered.add(model)
                dimensions = {name: _scaled(name, each, n_features) for name, each in kept.items()}
                if len(chosen) > 1 or (own and not models):
                    dimensions["model"] = Choices([model])
                branches.extend(_by_kind(dimensions))
        _check_kernel_parameters(entries)
    if missing := [model for model in chosen if model not in covered]:
        offered = ", ".join(dict.fromkeys(model for own in named for model in own))
        raise RayscreenError(f"there is no branch for {', '.join(missing)}, only for {offered}")
    return Space(tuple(branches), named=True, models=chosen)


def mixes_tasks(models: Sequence[str]) -> bool:
    return len({is_classifier(MODELS[model]()) for model in models}) > 1


@cache
def _parameters(model: str) -> tuple[str, ...]:
    estimator = MODELS[model]()
    keys = (key for key in PREPARATION if key != "target" or not is_classifier(estimator))
    return (*estimator.get_params(), *keys)


def _models_named(entries: Written) -> tuple[str, ...]:
    if "model" not in entries:
        return ()
    entry = entries["model"]
    try:
        check_models(entry.dimension.levels())
    except RayscreenError as error:
        raise LineError(entry.line, str(error)) from None
    return tuple(entry.dimension.levels())


def _models_by_default(named: Sequence[tuple[str, ...]]) -> tuple[str, ...]:
    models = tuple(dict.fromkeys(model for own in named for model in own or [DEFAULT_MODEL]))
    # Regressors and classifiers cannot be ranked together, so such a file is a menu.
    return models[:1] if mixes_tasks(models) else models


def _check_names(entries: Written, models: Sequence[str]) -> None:
    valid = dict.fromkeys(name for model in models for name in ("model", *_parameters(model)))
    for name, entry in entries.items():
        if name not in valid:
            raise LineError(entry.line, unknown(f"{'/'.join(models)} parameter", name, valid))


def _check_values(name: str, entry: Entry) -> None:
    for value in entry.dimension.levels():
        try:
            check_parameter(name, value)
        except RayscreenError as error:
            raise LineError(entry.line, str(error)[:400]) from None


def _check_kernel_parameters(entries: Written) -> None:
    if "kernel" not in entries:
        return
    kernels = entries["kernel"].dimension.levels()
    for name, users in USED_BY.items():
        if name in entries and not any(kernel in users for kernel in kernels):
            message = f"{name} has no effect here: it is for the kernels {', '.join(users)}"
            raise LineError(entries[name].line, message)


def _scaled(name: str, entry: Entry, n_features: int) -> Choices | Range:
    """Squared distances between standardised rows grow with the features, so gamma shrinks."""
    dimension = entry.dimension
    if name != "gamma":
        return dimension

    def scale(value: Any) -> Any:
        return tidy(value / n_features) if is_number(value) else value

    if isinstance(dimension, Range):
        return replace(dimension, low=scale(dimension.low), high=scale(dimension.high))
    return Choices([scale(value) for value in dimension.values])


def _by_kind(dimensions: dict[str, Choices | Range]) -> Iterator[Branch]:
    """A branch for each kernel and preparation, without the parameters that its kernel ignores."""
    names = [name for name in (*reversed(PREPARATION), "kernel") if name in dimensions]
    for values in product(*(dimensions[name].levels() for name in names)):
        kind = dict(zip(names, values, strict=True))
        unused = {
            name for name, users in USED_BY.items() if kind.get("kernel") not in (*users, None)
        }
        used = {name: each for name, each in dimensions.items() if name not in unused}
        yield Branch(used | {name: Choices([value]) for name, value in kind.items()})
