"""A candidate, and how its parameters become a final estimator and the steps around it.

One that ends in no estimator of ours takes the general route, where it is fitted whole.
"""

import copy
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin, clone

from rayscreen.errors import RayscreenError
from rayscreen.models.parameters import WEIGHTS
from rayscreen.models.registry import (
    MODELS,
    counterpart,
    from_sklearn,
    is_convex,
    with_counterparts,
    with_requests,
)
from rayscreen.search.pipeline import inner, own_names, parameter_prefix, unwrap, with_final
from rayscreen.search.records import SAMPLE, Params
from rayscreen.search.store import Place, place_of
from rayscreen.system.lazy import cached_property


@dataclass(eq=False)
class Candidate:
    """One point of the space, from the sampler's draw until it has a `TrialResult`."""

    number: int  # from 0, in the sampler's order
    params: Params
    model: Any  # the final estimator as one of ours, unfitted; None on the general route
    structure: Params  # the parameters that change anything around it
    preprocessing: int  # equal for candidates that can share prepared folds
    sample: int | None = None  # the most rows of a fold to fit on
    converted: bool = False  # the user gave scikit-learn's estimator, and expects its answer

    @cached_property
    def fault(self) -> Exception | None:
        """Why its parameters cannot be used."""
        try:
            if self.model is not None:
                self.model.check_params()
        except (ValueError, TypeError) as fault:
            return fault
        return None

    @cached_property
    def place(self) -> Place:
        if self.model is None:
            return Place("general", (0.0,) * len(WEIGHTS))
        return place_of(self.model, self.preprocessing)

    @cached_property
    def kernel(self) -> Hashable:
        """Equal for candidates that share a kernel matrix."""
        if self.model is None:
            return "general", self.number
        return (self.place.family, self.model.kernel_key()) if self.fault is None else None

    @property
    def path(self) -> Hashable:
        """Equal for candidates that differ only in C."""
        return self.kernel, self.place.point[1:]

    def is_attached_to(self, other: "Candidate") -> bool:
        """Whether they share a factorisation, which costs more than all the solves that use it."""
        model = self.model
        factorised = model is not None and model.factorises and model.kernel != "linear"
        return factorised and self.fault is None and self.kernel == other.kernel

    def memory_needed(self, n_rows: int, n_features: int) -> int:
        """The bytes for one fit, as far as they are known."""
        is_known = self.model is not None and self.fault is None
        return self.model.memory_needed(n_rows, n_features) if is_known else 0


@dataclass(frozen=True)
class _Family:
    """A final estimator as given and as ours, before a candidate's parameters are set."""

    given: Any
    ours: Any  # None if it has no counterpart as it stands
    names: frozenset[str]


@dataclass(frozen=True)
class _Structure:
    """The estimator after one choice of the parameters around its final step."""

    params: Params
    prefix: str
    final: Any
    families: dict[str | None, _Family]


class Resolver:
    """Makes candidates, calling scikit-learn's slow `clone` and `get_params` once a structure.

    `translate` turns a candidate's parameters into the estimator's.
    """

    def __init__(self, estimator: Any, translate: Callable[[Params], Params] | None = None) -> None:
        self._translate = translate
        self._estimator = estimator
        self._prefix = parameter_prefix(estimator)
        self._own_names = own_names(estimator)
        self._structures: dict[Hashable, _Structure] = {}
        self._preprocessings: dict[Hashable, int] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        # Its keys hold ids, which mean nothing elsewhere.
        return Resolver, (self._estimator, self._translate)

    def resolve(self, given: Params, number: int = 0) -> Candidate:
        """Unknown names raise here. Bad values are left for the trial, which then fails."""
        params = dict(given) if self._translate is None else self._translate(given)
        sample = None if self._translate is None else params.pop(SAMPLE, None)
        name = params.pop("model") if self._names_a_family(params.get("model")) else None
        around = self._around(params)
        structure = self._structure(around)
        family = structure.families.get(name)
        if family is None:
            family = structure.families[name] = _make_family(structure.final, name)
        own = {key.removeprefix(structure.prefix): params[key] for key in params.keys() - around}
        model = _configure(family, own)
        if model is not None:
            preprocessing = self._preprocessing(structure, family, model, sample)
            candidate = Candidate(number, given, model, structure.params, preprocessing, sample)
            if name is None and family.given is not family.ours:
                candidate.converted = own.keys() <= vars(family.given).keys()
            if not candidate.converted or (not candidate.fault and is_convex(model) is not False):
                return candidate
        elif name is not None:
            from_sklearn(_restructure(family.given, own))  # raises, and names the cause
        return Candidate(number, given, None, {}, preprocessing=-1)

    def whole(self, params: Params, weighted: bool) -> Any:
        """A candidate's estimator on the general route, new and unfitted."""
        around = self._around(params)
        estimator = _restructure(self._estimator, around)
        prefix = parameter_prefix(estimator)
        if own := {
            prefix + key.removeprefix(prefix): params[key] for key in params.keys() - around
        }:
            estimator = estimator.set_params(**clone(own, safe=False))
        return with_counterparts(estimator, weighted)

    def assemble(self, candidate: Candidate) -> Any:
        """A candidate's whole estimator, new and unfitted."""
        if inner(self._estimator) is None:
            return copy.copy(candidate.model)
        around = _restructure(self._estimator, candidate.structure)
        return with_final(around, copy.copy(candidate.model))

    def settable(self, params: Params) -> Params:
        """Bare names, as a YAML space has them, in the form that `estimator.set_params` takes."""
        prefix = self._prefix
        settable = {prefix + name: value for name, value in params.items()}
        if prefix and (family := settable.pop(prefix + "model", None)):
            settable[prefix.removesuffix("__")] = self.resolve({"model": family}).model
        return settable

    def _names_a_family(self, value: Any) -> bool:
        return isinstance(value, str) and (value in MODELS or not hasattr(self._estimator, "model"))

    def _around(self, params: Params) -> Params:
        """An object must be in place before its own parameters are set, as in `kernel__nu`."""
        return {
            key: value
            for key, value in params.items()
            if self._is_structural(key) or any(other.startswith(key + "__") for other in params)
        }

    def _is_structural(self, key: str) -> bool:
        if "__" not in key:
            return key in self._own_names
        return not key.startswith(self._prefix) or "__" in key.removeprefix(self._prefix)

    def _structure(self, params: Params) -> _Structure:
        key = _identity(params)
        if key not in self._structures:
            estimator = _restructure(self._estimator, params)
            prefix, final = parameter_prefix(estimator), unwrap(estimator)[1]
            self._structures[key] = _Structure(params, prefix, final, {})
        return self._structures[key]

    def _preprocessing(
        self, structure: _Structure, family: _Family, model: Any, sample: int | None
    ) -> int:
        final_step = structure.prefix.removesuffix("__")
        before = {
            key: value
            for key, value in structure.params.items()
            if key != final_step and not key.startswith(structure.prefix)
        }
        kind = (isinstance(model, ClassifierMixin), family.given is family.ours)
        key = (_identity(before), kind, model.kernel == "precomputed", sample)
        return self._preprocessings.setdefault(key, len(self._preprocessings))


def _restructure(estimator: Any, params: Params) -> Any:
    """An unfitted copy with `params` set."""
    try:
        unfitted = clone(estimator)
        return unfitted.set_params(**clone(params, safe=False)) if params else unfitted
    except ValueError as error:
        raise RayscreenError(" ".join(str(error).split())) from error


def _identity(params: Params) -> Hashable:
    # Ids stay valid, as the Resolver keeps the parameters of every structure.
    plain = (str, int, float, np.generic, type(None))
    return frozenset(
        (key, type(value), value if isinstance(value, plain) else id(value))
        for key, value in params.items()
    )


def _make_family(final: Any, name: str | None) -> _Family:
    given, ours = final, counterpart(final) if name is None else from_sklearn(final)
    if ours is None:
        return _Family(given, None, frozenset())
    if name is not None:
        if name not in MODELS:
            raise RayscreenError(f"Unknown model {name!r}. Choose from: {', '.join(MODELS)}.")
        if type(ours) is not MODELS[name]:
            given = ours = _carry_over(ours, MODELS[name]())
    names = frozenset(ours.get_params(deep=False))
    if given is not ours:
        names -= {"max_iter"}  # LIBSVM's, which the conversion deals with
    return _Family(given, with_requests(ours, final), names)


def _carry_over(source: Any, target: Any) -> Any:
    """Give another family what the user changed from the defaults, where it has the name."""
    defaults, names = type(source)().get_params(deep=False), target.get_params(deep=False)
    for name, value in source.get_params(deep=False).items():
        if name in names and repr(value) != repr(defaults[name]):
            setattr(target, name, value)
    return target


def _configure(family: _Family, params: Params) -> Any:
    """The final estimator as ours, or None if we cannot honour it."""
    if family.ours is None and not params:
        return None
    if not params.keys() <= family.names:
        # Unknown, which raises, or scikit-learn's alone.
        ours = counterpart(_restructure(family.given, params))
        return None if ours is None else with_requests(ours, family.given)
    model = copy.copy(family.ours)
    vars(model).update(params)
    return model
