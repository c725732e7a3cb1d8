"""The solution store: which finished trial is nearest, and where its solutions are."""

import math
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from rayscreen.models.parameters import WEIGHTS
from rayscreen.qp.problem import Array

STORE_BYTES = 256 * 2**20
STORE_TRIALS = 2048  # bounds the time of a look-up

_NUMBERS = (float, int, np.floating, np.integer)
_NEAR_ZERO = 1e-3  # stands in for a parameter of zero or less
_LARGER_C = 1.15  # a solution is a better start for a larger C than for a smaller one


@dataclass(frozen=True)
class Place:
    """Where a candidate lies. Solutions pass only between places of one family."""

    family: Hashable
    point: tuple[float, ...]

    def on(self, folds: range) -> "Place":
        """Where it is filed for these folds, as a race takes a trial through only some."""
        return Place((folds.start, self.family), self.point)


@dataclass(frozen=True)
class Neighbour:
    trial: int
    solutions: Any
    distance: float


def place_of(model: Any, preprocessing: int) -> Place:
    params = vars(model)
    kernel = params["kernel"] if isinstance(params["kernel"], str) else id(params["kernel"])
    point = tuple(weight * _logarithm(params.get(name)) for name, weight in WEIGHTS.items())
    return Place((type(model).__name__, kernel, preprocessing), point)


def _logarithm(value: Any) -> float:
    if not isinstance(value, _NUMBERS) or not math.isfinite(value):
        return 0.0
    return math.log(value if value > 0 else _NEAR_ZERO)


def distances(targets: Array, sources: Array) -> Array:
    """Squared distances between the points in their rows, shape (targets, sources)."""
    in_c = sources[:, 0] - targets[:, :1]
    others = cdist(targets[:, 1:], sources[:, 1:], "sqeuclidean")
    return np.maximum(in_c, _LARGER_C * in_c) ** 2 + others


class Held:
    """A payload that is in use: by the store, or by work that was planned before its eviction.

    A payload is whatever an engine needs to reach a batch's solutions: the arrays themselves, or
    a reference into Ray's object store.
    """

    def __init__(self, payload: Any, released: list[Any]) -> None:
        self.payload = payload
        self._released = released

    def __del__(self) -> None:
        self._released.append(self.payload)


@dataclass(frozen=True, eq=False)
class _Entry:
    solutions: Any
    nbytes: int
    places: dict[int, Place]


class SolutionStore:
    """Holds the newest solutions within a memory cap."""

    def __init__(self, max_bytes: int = STORE_BYTES, max_trials: int = STORE_TRIALS) -> None:
        self.max_bytes = max_bytes
        self.max_trials = max_trials
        self.on_evict: Callable[[Any], None] = lambda payload: None
        self.nbytes = 0
        self._released: list[Any] = []
        self._entries: deque[_Entry] = deque()
        self._indexes: dict[Hashable, _Index] = {}
        self._trials = 0
        self._hits = 0
        self._requests = 0

    def __len__(self) -> int:
        return self._trials

    @property
    def hit_rate(self) -> float:
        """The share of trials that were handed a neighbour's solution."""
        return self._hits / max(self._requests, 1)

    def count(self, hits: int, requests: int) -> None:
        self._hits += hits
        self._requests += requests

    def hold(self, payload: Any) -> Held:
        """`on_evict` is told of the payload once nothing refers to what this returns."""
        while self._released:
            self.on_evict(self._released.pop())
        return Held(payload, self._released)

    def add(self, solutions: Any, nbytes: int, places: dict[int, Place]) -> None:
        """Keep the solutions of the trials in `places`, dropping the oldest to make room."""
        self._entries.append(_Entry(solutions, nbytes, places))
        self.nbytes += nbytes
        self._trials += len(places)
        for trial, place in places.items():
            if place.family not in self._indexes:
                self._indexes[place.family] = _Index()
            self._indexes[place.family].append(trial, place.point, solutions)
        while self.nbytes > self.max_bytes or self._trials > self.max_trials:
            self._evict()

    def nearest(self, family: Hashable, points: Array) -> Sequence[Neighbour | None]:
        """For the point in each row."""
        index = self._indexes.get(family)
        return [None] * len(points) if index is None else index.nearest(points)

    def clear(self) -> None:
        while self._entries:
            self._evict()

    def _evict(self) -> None:
        entry = self._entries.popleft()
        self.nbytes -= entry.nbytes
        self._trials -= len(entry.places)
        for place in entry.places.values():
            index = self._indexes[place.family]
            index.drop_oldest()
            if not index.entries:
                del self._indexes[place.family]


class _Index:
    """One family's trials, oldest first, with their points in one array."""

    def __init__(self) -> None:
        self.entries: deque[tuple[int, Any]] = deque()
        self._points = np.empty((0, len(WEIGHTS)))
        self._first = 0

    def append(self, trial: int, point: tuple[float, ...], solutions: Any) -> None:
        size = len(self.entries)
        if self._first + size == len(self._points):
            spare = np.empty((size + 16, len(WEIGHTS)))
            self._points, self._first = np.vstack([self._points[self._first :], spare]), 0
        self._points[self._first + size] = point
        self.entries.append((trial, solutions))

    def drop_oldest(self) -> None:
        self.entries.popleft()
        self._first += 1

    def nearest(self, points: Array) -> list[Neighbour]:
        squares = distances(points, self._points[self._first : self._first + len(self.entries)])
        found = zip(squares.argmin(axis=1).tolist(), squares.min(axis=1).tolist(), strict=True)
        return [Neighbour(*self.entries[index], distance) for index, distance in found]
