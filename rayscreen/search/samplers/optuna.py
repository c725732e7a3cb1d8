"""Optuna's TPE, or any Optuna sampler, through Optuna's ask-and-tell interface."""

import copy
import math
import threading
from dataclasses import dataclass, replace
from random import Random
from typing import TYPE_CHECKING, Any

from rayscreen.errors import RayscreenError
from rayscreen.search.records import Params
from rayscreen.search.samplers.random import random_candidates
from rayscreen.search.samplers.sampler import Sampler
from rayscreen.search.space import Branch, Choices, Dimension, Range, Space
from rayscreen.search.space.dimensions import describe_value

if TYPE_CHECKING:
    from optuna import Trial
    from optuna.distributions import BaseDistribution

# Tries at a new candidate, before taking a random one.
ATTEMPTS = 3
STARTUP_TRIALS = 10
# TPE's cost grows with its study, so a study of WINDOW trials is cut to its best and latest.
WINDOW = 200
KEEP_BEST = 25
KEEP_LATEST = 75


@dataclass(frozen=True)
class Axis:
    """A dimension as Optuna sees it: by value, or else as a place on the unit interval."""

    name: str
    dimension: Dimension
    distribution: "BaseDistribution"
    labels: list[Any] | None = None

    def to_optuna(self, value: Any) -> Any:
        if self.labels is not None and isinstance(self.dimension, Choices):
            return self.labels[self.dimension.rank(value) or 0]
        return value if isinstance(self.dimension, Range) else self.dimension.unit(value)

    def from_optuna(self, value: Any) -> Any:
        if self.labels is not None and isinstance(self.dimension, Choices):
            return self.dimension.ranked[self.labels.index(value)]
        return value if isinstance(self.dimension, Range) else self.dimension.at(value)

    def suggest(self, trial: "Trial") -> Any:
        distribution: Any = self.distribution
        if self.labels is not None:
            return self.from_optuna(trial.suggest_categorical(self.name, self.labels))
        suggest: Any = trial.suggest_int if distribution.step else trial.suggest_float
        value = suggest(self.name, distribution.low, distribution.high, log=distribution.log)
        return self.from_optuna(value)


class OptunaSampler(Sampler):
    name = "optuna"
    adaptive = True

    def __init__(
        self, space: Space, n_trials: int | None, seed: int | None, sampler: Any = None
    ) -> None:
        from optuna.samplers import TPESampler

        # A user's sampler may keep state about its study, and may expect the listed values.
        self._is_ours = sampler is None
        space, sampler, n_trials = _narrowed(space, sampler, n_trials)
        super().__init__(space, n_trials, seed)
        if self._is_ours:
            sampler = TPESampler(
                n_startup_trials=STARTUP_TRIALS,
                constant_liar=True,  # or trials that run at the same time crowd together
                seed=self.rng.getrandbits(32),
            )
        else:
            sampler = _own_copy(sampler, self.rng)
        self._study = new_study(sampler=sampler)
        self._branch = _axis("branch", Choices(range(len(space.branches))), by_rank=False)
        self._axes = [self._axes_of(index) for index in range(len(space.branches))]
        self._pending: dict[str, Trial] = {}
        self._scores: dict[str, float] = {}
        self._fallback = random_candidates(space, self.rng)

    def propose(self) -> Params | None:
        for _ in range(ATTEMPTS):
            self._forget()
            trial = self._study.ask()
            params = self._suggest(trial)
            key = self.space.key(params)
            if self.is_new(params):
                self._pending[key] = trial
                return params
            _finish(trial, self._scores.get(key))
        return next(filter(self.is_new, self._fallback), None)

    def learn(self, params: Params, score: float) -> None:
        key = self.space.key(params)
        self._scores[key] = score
        trial = self._pending.pop(key, None)
        if trial is not None and trial.study is self._study:
            _finish(trial, score)
        elif found := self.space.locate(params):
            self._add(found[0], params, score)

    def _axes_of(self, index: int) -> dict[str, Axis]:
        # Optuna wants one distribution to a name, and branches may differ in theirs.
        prefix = f"{index}/" if len(self.space.branches) > 1 else ""
        return {
            name: _axis(prefix + name, dimension, by_rank=self._is_ours)
            for name, dimension in self.space.branches[index].free.items()
        }

    def _suggest(self, trial: "Trial") -> Params:
        index = self._branch.suggest(trial) if len(self._axes) > 1 else 0
        params = self.space.branches[index].at([0.5] * len(self._axes[index]))
        return params | {name: axis.suggest(trial) for name, axis in self._axes[index].items()}

    def _add(self, index: int, params: Params, score: float) -> None:
        from optuna.trial import create_trial

        pairs = [(axis, params[name]) for name, axis in self._axes[index].items()]
        if len(self._axes) > 1:
            pairs.append((self._branch, index))
        trial = create_trial(
            state=_state(score),
            value=score if math.isfinite(score) else None,
            params={axis.name: axis.to_optuna(value) for axis, value in pairs},
            distributions={axis.name: axis.distribution for axis, _ in pairs},
        )
        self._study.add_trial(trial)

    def _forget(self) -> None:
        if not self._is_ours or len(trials := self._study.get_trials(deepcopy=False)) < WINDOW:
            return
        finished = [trial for trial in trials if trial.state.is_finished()]
        older, latest = finished[:-KEEP_LATEST], finished[-KEEP_LATEST:]
        older.sort(key=lambda trial: -math.inf if trial.value is None else trial.value)
        self._study = new_study(sampler=self._study.sampler)
        self._study.add_trials(older[-KEEP_BEST:] + latest)


def _narrowed(space: Space, sampler: Any, n_trials: int | None) -> tuple[Space, Any, int | None]:
    """Move the values that a sampler dictates into the space.

    It knows them by name and value, whereas an `Axis` may have a prefix and hold quantiles.
    """
    from optuna.samplers import GridSampler, PartialFixedSampler, RandomSampler

    if isinstance(sampler, PartialFixedSampler):
        fixed = {name: [value] for name, value in sampler._fixed_params.items()}
        return _narrowed(_with_values(space, fixed), sampler._base_sampler, n_trials)
    if not isinstance(sampler, GridSampler):
        return space, sampler, n_trials
    space = _with_values(space, sampler._search_space)
    free = {name for branch in space.branches for name in branch.free}
    if missing := sorted(free - sampler._search_space.keys()):
        raise RayscreenError(f"the GridSampler has no values for {', '.join(missing)}")
    shuffle = RandomSampler(seed=copy.deepcopy(sampler._rng).rng.randint(2**31 - 1))
    return space, shuffle, n_trials or space.size


def _with_values(space: Space, given: dict[str, list[Any]]) -> Space:
    """Branches that list a parameter share out its values. One that none lists goes to them all."""
    if unknown := sorted(given.keys() - space.names):
        raise RayscreenError(f"the sampler sets {', '.join(unknown)}, which the space lacks")
    branches = [dict(branch.dimensions) for branch in space.branches]
    for name, values in given.items():
        holders = [branch for branch in branches if name in branch]
        kept: list[list[Any]] = [[] for _ in holders]
        for value in values:
            found = [_listed(branch[name], value) for branch in holders]
            for own, each in zip(kept, found, strict=True):
                own += each if any(found) else [value]
        for branch, own in zip(holders, kept, strict=True):
            branch[name] = Choices(own)
    left = [
        Branch(each)
        for each in branches
        if all(d.support is None or len(d.support) for d in each.values())
    ]
    if not left:
        raise RayscreenError("no dict of the space holds all the values that the sampler sets")
    return replace(space, branches=tuple(left))


def _listed(dimension: Dimension, value: Any) -> list[Any]:
    """The dimension's own object for a value or its label; nothing if it has none."""
    if not isinstance(dimension, Choices):
        return [] if dimension.unit(value) is None else [value]
    rank = dimension.rank(value)
    return [] if rank is None else [dimension.ranked[rank]]


def _own_copy(sampler: Any, rng: Random) -> Any:
    """With the search's seed wherever it has none of its own. Optuna has no public way to that."""
    lock = type(threading.Lock())
    parts: dict[int, Any] = {
        id(v): threading.Lock() for v in vars(sampler).values() if type(v) is lock
    }
    sampler = copy.deepcopy(sampler, parts)
    for part in parts.values():
        if type(part).__name__ == "LazyRandomState" and part._rng is None:
            part.rng.seed(rng.getrandbits(32))
    return sampler


def _axis(name: str, dimension: Dimension, *, by_rank: bool) -> Axis:
    from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

    if isinstance(dimension, Range):
        kind: Any = IntDistribution if dimension.integer else FloatDistribution
        return Axis(name, dimension, kind(dimension.low, dimension.high, log=dimension.log))
    if isinstance(dimension, Choices) and not (by_rank and dimension.ordered):
        labels = [describe_value(value) for value in dimension.ranked]
        if len(set(labels)) < len(labels):
            labels = list(range(len(labels)))
        return Axis(name, dimension, CategoricalDistribution(labels), labels)
    return Axis(name, dimension, FloatDistribution(0.0, 1.0))


def _state(score: float | None) -> Any:
    """Samplers ignore a FAIL trial, but TPE steers away from a PRUNED one."""
    from optuna.trial import TrialState

    if score is None:
        return TrialState.FAIL
    return TrialState.COMPLETE if math.isfinite(score) else TrialState.PRUNED


def _finish(trial: "Trial", score: float | None) -> None:
    """A score of None closes a repeat of a candidate that is still running."""
    value = score if score is not None and math.isfinite(score) else None
    try:
        trial.study.tell(trial, value, _state(score))
    except RuntimeError as error:
        # Exhaustive samplers call Study.stop at their end, which raises outside Study.optimize.
        if "Study.stop" not in str(error):
            raise


def new_study(**options: Any) -> Any:
    """`optuna.create_study` without its log line; the user's verbosity stays as it was."""
    import optuna

    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(max(verbosity, optuna.logging.WARNING))
    try:
        return optuna.create_study(direction="maximize", **options)
    finally:
        optuna.logging.set_verbosity(verbosity)
