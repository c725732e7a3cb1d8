"""Which solution each trial of a leg starts from: an earlier one of the leg, or a stored one."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

import numpy as np

from rayscreen.qp.problem import Array
from rayscreen.search.backlog import Trial, Whereabouts
from rayscreen.search.batch import Task
from rayscreen.search.store import Neighbour, SolutionStore, distances

_Item = TypeVar("_Item")


def groups(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    found: dict[Hashable, list[_Item]] = defaultdict(list)
    for item in items:
        found[key(item)].append(item)
    return list(found.values())


def plan_warm_starts(
    trials: list[Trial], folds: range, store: SolutionStore
) -> tuple[list[Trial], list[Task], Whereabouts]:
    """The trials in the order to run them, their tasks, and the stored solutions that those name.

    Trials that share a kernel keep their order.
    """
    may_move = len({trial.candidate.kernel for trial in trials}) == len(trials) > 2
    sources: dict[Trial, Trial | Neighbour | None] = {}
    for family in groups(trials, lambda trial: trial.candidate.place.family):
        sources |= _sources(family, folds, store, may_move)
    trials = list(sources) if may_move else trials
    candidates = [trial.candidate for trial in trials]
    by_c = sorted(candidates, key=lambda candidate: candidate.place.point)
    last_on_path = {candidate.path: candidate for candidate in by_c}
    tasks: list[Task] = []
    needed: Whereabouts = {}
    for index, candidate in enumerate(candidates):
        source = sources[trials[index]]
        number = source.candidate.number if isinstance(source, Trial) else None
        if isinstance(source, Neighbour):
            number, keys = source.trial, [(source.trial, fold) for fold in folds]
            needed |= {key: source.solutions[key] for key in keys if key in source.solutions}
        last, before = last_on_path[candidate.path], candidates[index - 1]
        tasks.append(
            Task(
                candidate,
                number,
                path_end=None if last is candidate else last.model.C,
                new_kernel=index == 0 or candidate.kernel != before.kernel,
                attached=index > 0 and candidate.is_attached_to(before),
            )
        )
    return trials, tasks, needed


def _sources(
    family: list[Trial], folds: range, store: SolutionStore, may_move: bool
) -> dict[Trial, Trial | Neighbour | None]:
    """Each one's nearest. If they may move, in Prim's order: next is the one nearest its source."""
    points = np.array([trial.candidate.place.point for trial in family])
    stored = store.nearest(family[0].candidate.place.on(folds).family, points)
    nearest = np.array([math.inf if each is None else each.distance for each in stored])
    steps: Array = distances(points, points).T  # by source and target
    within = np.full(len(family), -1)  # the nearest in the leg, where it beats the store's
    if may_move and nearest[0] == math.inf:
        nearest[(points[:, 0] + points[:, 1]).argmin()] = 0  # the cheapest starts cold
    waiting, sources = np.ones(len(family), np.bool_), dict[Trial, Trial | Neighbour | None]()
    for turn in range(len(family)):
        index = int(nearest.argmin()) if may_move else turn
        index = index if waiting[index] else int(waiting.argmax())  # none has a source
        sources[family[index]] = stored[index] if within[index] < 0 else family[within[index]]
        nearest[index], waiting[index] = math.inf, False
        if family[index].candidate.fault is None:
            nearer = (steps[index] < nearest) & waiting
            nearest[nearer], within[nearer] = steps[index, nearer], index
    return sources
