"""What PSO and GA share: one population for each branch, moving in that branch's unit cube.

Branches have different parameters and different optima, so they do not share a population.
Each gets its starting points; after that the leading branch gets most of the trials.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from random import Random
from typing import ClassVar

from rayscreen.search.records import Params
from rayscreen.search.samplers.random import random_candidates
from rayscreen.search.samplers.sampler import Sampler
from rayscreen.search.space import Space

Position = list[float]

# Tries at a new candidate near the good ones, before taking a random one.
ATTEMPTS = 8
LEADER_SHARE = 0.5


class Population(ABC):
    """`ordered` tells for each axis whether neighbouring values are alike (numbers) or not."""

    def __init__(self, ordered: Sequence[bool], budget: int, rng: Random) -> None:
        self.ordered = ordered
        self.rng = rng
        self.size = min(max(round(math.sqrt(budget)), 4), 40)
        self.starts = _latin_hypercube(self.size, len(ordered), rng)

    @abstractmethod
    def move(self) -> tuple[Position, Hashable]:
        """A position to try, and a tag that comes back with its score."""

    @abstractmethod
    def report(self, position: Position, score: float, tag: Hashable) -> None:
        """The tag is None for a position that `move` did not give."""

    def anywhere(self) -> Position:
        return [self.rng.random() for _ in self.ordered]


class PopulationSampler(Sampler):
    adaptive = True
    population: ClassVar[type[Population]]

    def __init__(self, space: Space, n_trials: int | None, seed: int | None) -> None:
        super().__init__(space, n_trials, seed)
        budget = self.total // len(space.branches)
        self._populations = [
            self.population([each.ordered for each in branch.free.values()], budget, self.rng)
            for branch in space.branches
        ]
        self._best = [-math.inf] * len(space.branches)
        self._pending: dict[str, tuple[int, Position, Hashable]] = {}
        self._fallback = random_candidates(space, self.rng)

    def propose(self) -> Params | None:
        for _ in range(ATTEMPTS):
            index = self._next_branch()
            population = self._populations[index]
            starts = population.starts
            position, tag = (starts.pop(), None) if starts else population.move()
            params = self.space.branches[index].at(position)
            if self.is_new(params):
                self._pending[self.space.key(params)] = index, position, tag
                return params
        return next(filter(self.is_new, self._fallback), None)

    def learn(self, params: Params, score: float) -> None:
        if pending := self._pending.pop(self.space.key(params), None):
            index, position, tag = pending
        elif found := self.space.locate(params):
            (index, position), tag = found, None
            # A replayed trial has done the job of a starting point.
            del self._populations[index].starts[-1:]
        else:
            return
        self._best[index] = max(self._best[index], score)
        self._populations[index].report(position, score, tag)

    def _next_branch(self) -> int:
        waiting = [len(population.starts) for population in self._populations]
        if any(waiting):
            return waiting.index(max(waiting))
        if self.rng.random() < LEADER_SHARE:
            return self._best.index(max(self._best))
        return self.rng.randrange(len(self._populations))


def inside(unit: float) -> float:
    """Reflect at the walls of the cube; clipping would pile trials up on them."""
    return 1 - abs(1 - unit % 2)


def _latin_hypercube(count: int, axes: int, rng: Random) -> list[Position]:
    strata = [rng.sample(range(count), count) for _ in range(axes)]
    return [[(axis[row] + rng.random()) / count for axis in strata] for row in range(count)]
