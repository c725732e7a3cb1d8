"""A steady-state genetic algorithm.

There are no generations: each child is bred from the best candidates scored so far, and takes
the place of the worst of them if it does better.
"""

import math
from collections.abc import Hashable, Sequence
from random import Random

from rayscreen.search.samplers.population import Population, PopulationSampler, Position, inside

TOURNAMENT = 2
# A gene may lie this share of the parents' distance beyond either parent (BLX-alpha).
BLEND = 0.5
MUTATION_RATE = 0.3
# In widths of the cube.
MUTATION_STEP = 0.15
# Of two members this close only the fitter stays, or a long search fills the pool with copies.
NICHE = 0.02


class GenePool(Population):
    def __init__(self, ordered: Sequence[bool], budget: int, rng: Random) -> None:
        super().__init__(ordered, budget, rng)
        self._fittest_first: list[tuple[float, Position]] = []

    def move(self) -> tuple[Position, Hashable]:
        ranks = list(range(len(self._fittest_first)))
        if len(ranks) < 2:
            return self.anywhere(), None
        mother, father = self._parent(ranks), self._parent(ranks)
        genes = zip(mother, father, self.ordered, strict=True)
        return [self._gene(*each) for each in genes], None

    def report(self, position: Position, score: float, tag: Hashable) -> None:
        alike = [each for each in self._fittest_first if math.dist(each[1], position) < NICHE]
        if score > (alike[0][0] if alike else -math.inf):
            pool = [each for each in self._fittest_first if each not in alike]
            pool.append((score, position))
            self._fittest_first = sorted(pool, key=lambda each: -each[0])[: self.size]

    def _parent(self, ranks: list[int]) -> Position:
        """The winner of a tournament, who then leaves `ranks`."""
        winner = min(self.rng.choices(ranks, k=TOURNAMENT))
        ranks.remove(winner)
        return self._fittest_first[winner][1]

    def _gene(self, mother: float, father: float, ordered: bool) -> float:
        mutates = self.rng.random() < MUTATION_RATE
        if not ordered:
            return self.rng.random() if mutates else self.rng.choice([mother, father])
        gene = mother + self.rng.uniform(-BLEND, 1 + BLEND) * (father - mother)
        return inside(gene + (self.rng.gauss(0, MUTATION_STEP) if mutates else 0))


class GeneticSampler(PopulationSampler):
    name = "ga"
    population = GenePool
