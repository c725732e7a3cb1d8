"""What PSO and GA share: a population that moves in the unit cube of one branch."""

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
        (self._branch,) = space.branches  # a Portfolio shares the trials among several
        ordered = [each.ordered for each in self._branch.free.values()]
        self._population = self.population(ordered, self.total, self.rng)
        self._pending: dict[str, tuple[Position, Hashable]] = {}
        self._fallback = random_candidates(space, self.rng)

    def propose(self) -> Params | None:
        for _ in range(ATTEMPTS):
            starts = self._population.starts
            position, tag = (starts.pop(), None) if starts else self._population.move()
            params = self._branch.at(position)
            if self.is_new(params):
                self._pending[self.space.key(params)] = position, tag
                return params
        return next(filter(self.is_new, self._fallback), None)

    def learn(self, params: Params, score: float) -> None:
        if pending := self._pending.pop(self.space.key(params), None):
            self._population.report(pending[0], score, pending[1])
        elif (position := self._branch.position(params)) is not None:
            # A replayed trial has done the job of a starting point.
            del self._population.starts[-1:]
            self._population.report(position, score, None)


def inside(unit: float) -> float:
    """Reflect at the walls of the cube; clipping would pile trials up on them."""
    return 1 - abs(1 - unit % 2)


def _latin_hypercube(count: int, axes: int, rng: Random) -> list[Position]:
    strata = [rng.sample(range(count), count) for _ in range(axes)]
    return [[(axis[row] + rng.random()) / count for axis in strata] for row in range(count)]
