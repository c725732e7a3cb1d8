"""The kinds of model that the command searches: what it puts around an estimator for each.

The keys `scales`, `snv`, `derivative` and `target` of a space become parameters of those steps.
"""

import threading
from collections.abc import Iterable
from concurrent.futures import wait
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from sklearn.base import is_classifier
from sklearn.compose import TransformedTargetRegressor
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

from rayscreen.deploy.steps import Affine, Split, Step, apply_steps
from rayscreen.errors import RayscreenError
from rayscreen.models.registry import MODELS
from rayscreen.models.scaling import LearntScaler, is_skewed, learnt_with
from rayscreen.models.spectra import FEWEST_CHANNELS, SpectraTransformer, find_spectrum
from rayscreen.runs.encoder import TableEncoder, TargetScaler, needs_scaling
from rayscreen.search.candidate import Candidate
from rayscreen.search.evaluation import Fold
from rayscreen.search.identity import digest_of
from rayscreen.search.objective import Objective
from rayscreen.search.records import SAMPLE, Params, TrialResult
from rayscreen.search.space import Branch, Space
from rayscreen.system.threads import available_cores, worker_pool

_SKEWED_TARGET = 0.7
_ROWS_TO_FIND_SPECTRA = 1000
_PLAIN = {"scales": "equal", "snv": False, "derivative": 0, "target": "plain"}
_WORDS = {
    ("scales", "learnt"): "learnt scales",
    ("scales", "rotated"): "learnt and rotated scales",
    ("snv", True): "each spectrum standardised",
    ("derivative", 1): "first derivative",
    ("derivative", 2): "second derivative",
    ("target", "sqrt"): "square root of the target",
    ("target", "log"): "logarithm of the target",
}


class ScalesMemory:
    """Learnt scalers by what they were fitted on. Clones share it, and Ray's workers get a copy."""

    def __init__(self) -> None:
        self._scalers: dict[str, LearntScaler] = {}
        self._locks: dict[str, threading.Lock] = {}

    def fit(self, scaler: LearntScaler, *data: Any) -> LearntScaler:
        key = digest_of([scaler.get_params(), data])
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._scalers:
                self._scalers[key] = scaler.fit(*data)
        return self._scalers[key]

    def __sklearn_clone__(self) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {"_scalers": self._scalers.copy(), "_locks": {}}

    def __repr__(self) -> str:
        return "ScalesMemory()"  # what it holds is no part of a search's identity


class Preparation(TableEncoder):
    """A TableEncoder whose features then pass `steps_`, so that a blend can share the encoding.

    `channels` names the first and the last column of a spectrum. `kernel` is that of a
    LearntScaler, or None for equal scales.
    """

    def __init__(
        self,
        scale: bool = True,
        channels: tuple[str, str] | None = None,
        snv: bool = False,
        derivative: int = 0,
        kernel: str | None = None,
        rotate: bool = False,
        classes: bool = False,
        memory: ScalesMemory | None = None,
    ) -> None:
        self.scale = scale
        self.channels = channels
        self.snv = snv
        self.derivative = derivative
        self.kernel = kernel
        self.rotate = rotate
        self.classes = classes
        self.memory = memory

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        features = super().fit(X).encoding_.transform(X)
        steps = self._for_spectra(features) if self.snv or self.derivative else ()
        self.shares_ = None
        if self.kernel is not None:
            # One set of scales serves every transform of the target, so it takes the middle one.
            target = np.sqrt(y) if not self.classes and _is_skewed_amount(y) else y
            scaler = LearntScaler(self.kernel, self.rotate, self.classes)
            data = apply_steps(steps, features), target, sample_weight
            scaler = (self.memory or ScalesMemory()).fit(scaler, *data)
            if not steps:
                deviations = np.sqrt(np.bincount(self.encoding_.owners, scaler.shares_))
                self.shares_ = deviations / (deviations.sum() or 1.0)
            steps += scaler.steps_
        self.steps_ = steps
        return self

    def transform(self, X: Any) -> np.ndarray:
        return apply_steps(self.steps_, super().transform(X))

    def _for_spectra(self, features: np.ndarray) -> tuple[Step, ...]:
        """Back to the channels' own units, through the transformer, and standardised again."""
        encoding, owners = self.encoding_, np.array(self.encoding_.owners)
        first, last = map(encoding.names.index, self.channels or ())
        is_channel = (first <= owners) & (owners <= last)
        scale = np.nan_to_num(encoding.scale[is_channel], posinf=0.0)
        raw = Affine(scale, encoding.centre[is_channel])
        spectra = raw(features[:, is_channel])
        transformer = SpectraTransformer(self.snv, self.derivative).fit(spectra)
        scaler = StandardScaler().fit(transformer.transform(spectra))
        standard = Affine(1 / scaler.scale_, -scaler.mean_ / scaler.scale_)
        steps = (raw, *transformer.steps_, standard)
        if is_channel.all():
            return steps
        return (Split(((np.flatnonzero(is_channel), steps), (np.flatnonzero(~is_channel), ()))),)


def make_estimator(space: Space, channels: tuple[str, str] | None) -> Any:
    """The estimator whose parameters `KeyTranslation` names."""
    model = MODELS[space.models[0]]()
    classes = is_classifier(model)
    if not space.prepares:  # A run's log holds a digest of this estimator.
        plain = Pipeline([("encode", TableEncoder()), ("model", model)])
        return plain if classes else TransformedTargetRegressor(plain, transformer=StandardScaler())
    # The scales come before the target's transform, so that they are learnt once for all of them.
    preparation = Preparation(channels=channels, classes=classes, memory=ScalesMemory())
    final = model if classes else TransformedTargetRegressor(model, transformer=TargetScaler())
    return Pipeline([("encode", preparation), ("model", final)])


@dataclass(frozen=True)
class KeyTranslation:
    """From a candidate's parameters to the estimator's. `encoder` is the path to that step."""

    encoder: str

    def __call__(self, given: Params) -> Params:
        params = {name: value for name, value in given.items() if name not in _PLAIN}
        kind = _departures(given)
        own: Params = {name: kind[name] for name in ("snv", "derivative") if name in kind}
        if not needs_scaling(given.get("kernel")):
            own["scale"] = False
        if "scales" in kind:
            own["kernel"] = learnt_with(given.get("kernel"))
            own["rotate"] = kind["scales"] == "rotated"
        if "target" in kind:
            params["model__transformer__function"] = kind["target"]
        return params | {f"{self.encoder}__{name}": value for name, value in own.items()}


def learn_scales(objective: Objective, candidates: Iterable[Params]) -> None:
    """Fill the estimator's memory for all folds: on every core, and once for all Ray's workers."""
    keys = ("scales", "snv", "derivative", SAMPLE)
    distinct = {
        (learnt_with(params.get("kernel")), *map(params.get, keys)): params
        for params in candidates
        if "scales" in _departures(params)
    }
    with worker_pool(available_cores()) as pool:
        try:
            wait(  # A fault is left for the trial that meets it.
                pool.submit(_prepare, objective, candidate, index)
                for candidate in map(objective.resolver.resolve, distinct.values())
                for index in range(len(objective.data.folds))
            )
        finally:
            pool.shutdown(cancel_futures=True)


def _prepare(objective: Objective, candidate: Candidate, index: int) -> None:
    Fold(objective, candidate, index)


def find_channels(encoder: TableEncoder, table: Any) -> tuple[str, str] | None:
    """The first and last column of the table's spectra, if it has any."""
    encoding = encoder.encoding_
    if len(encoding.columns) < FEWEST_CHANNELS:
        return None
    channels = find_spectrum(encoding.transform(table[:: len(table) // _ROWS_TO_FIND_SPECTRA + 1]))
    if channels is None:
        return None
    first, last = (encoding.names[encoding.owners[channels[end]]] for end in (0, -1))
    return first, last


def fit_space(
    space: Space, target: np.ndarray, tuning: np.ndarray, has_spectra: bool, rows: int | None
) -> Space:
    """Without the kinds that do not suit a table, and without a sample unless `rows` need one.

    Only the `tuning` rows say whether the target is skewed, but all must be able to take its root.
    """
    kinds = [(branch, _departures(branch.grid.at(0))) for branch in space.branches]
    for branch, kind in kinds:
        if kind.keys() - {"target"} and not needs_scaling(
            kernel := branch.grid.at(0).get("kernel")
        ):
            raise RayscreenError(f"the {kernel} kernel takes neither scales nor spectra")
    if not has_spectra:
        kinds = [(branch, kind) for branch, kind in kinds if not {"snv", "derivative"} & {*kind}]
        if not kinds:
            raise RayscreenError(
                f"the space is for spectra, but no {FEWEST_CHANNELS} or more neighbouring columns "
                "trace a smooth curve"
            )
    if any("target" in kind for _, kind in kinds):
        suits = {None: True, "sqrt": target.min() >= 0, "log": target.min() > 0}
        if any("target" not in kind for _, kind in kinds) and not _is_skewed_amount(target[tuning]):
            suits |= {"sqrt": False, "log": False}
        kinds = [(branch, kind) for branch, kind in kinds if suits[kind.get("target")]]
        if not kinds:
            raise RayscreenError(f"the space transforms the target, which holds {target.min():g}")
    branches = [branch for branch, _ in kinds]
    sizes = [branch.grid.axes.get(SAMPLE, [0]) for branch in branches]
    if rows is None or not all(0 < 2 * size < rows for each in sizes for size in each):
        branches = [
            Branch({name: each for name, each in branch.dimensions.items() if name != SAMPLE})
            for branch in branches
        ]
    return replace(space, branches=tuple(branches))


def describe_kind(params: Params) -> str:
    """In plain words, what sets a candidate apart from all but its numbers."""
    names = [f"{params['kernel']} kernel"] if "kernel" in params else []
    words = [_WORDS[pair] for pair in _departures(params).items()]
    return ", ".join([*names, *(words or ["standardised columns"])])


def best_of_each_kind(results: Iterable[TrialResult]) -> list[TrialResult]:
    """The best first. A trial on a sample counts only if it is the best of all."""
    ranked = sorted((each for each in results if each.status == "ok"), key=lambda t: -t.score)
    best: dict[tuple[object, ...], TrialResult] = {}
    for trial in ranked:
        alike = needs_scaling(trial.params.get("kernel")) == needs_scaling(
            ranked[0].params.get("kernel")
        )  # members of a blend share one encoding
        if alike and (SAMPLE not in trial.params or trial is ranked[0]):
            family = trial.params.get("model"), trial.params.get("kernel")
            best.setdefault((*family, *_departures(trial.params).items()), trial)
    return list(best.values())


def _departures(params: Params) -> Params:
    return {
        name: params[name] for name, plain in _PLAIN.items() if params.get(name, plain) != plain
    }


def _is_skewed_amount(target: np.ndarray) -> bool:
    """Whether it is never negative, and has a long tail of large values."""
    has_tail = target.mean() > np.median(target) and is_skewed(target, _SKEWED_TARGET)
    return bool(target.min() >= 0 and has_tail)
