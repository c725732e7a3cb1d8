"""Asynchronous particle swarm optimisation.

Particles take turns. Each flies on with the best positions known at that moment, whether or
not its last position has been scored, so no worker ever waits for a generation.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from random import Random

from rayscreen.search.samplers.population import Population, PopulationSampler, Position, inside

INERTIA = 0.5
OWN_PULL = 1.0
SWARM_PULL = 1.7
# A random nudge, in widths of the cube, keeps the leading particle from standing still.
JITTER = 0.03
# The chance that a categorical parameter takes any value, rather than one that has done well.
EXPLORE = 0.2


@dataclass(eq=False)
class Particle:
    position: Position
    velocity: list[float]
    best: Position
    best_score: float


class Swarm(Population):
    def __init__(self, ordered: Sequence[bool], budget: int, rng: Random) -> None:
        super().__init__(ordered, budget, rng)
        self._particles: list[Particle] = []
        self._turn = 0

    def move(self) -> tuple[Position, Hashable]:
        leader = max(self._particles, key=lambda each: each.best_score, default=None)
        if leader is None or leader.best_score == -math.inf:
            return self.anywhere(), None
        particle = self._particles[self._turn % len(self._particles)]
        self._turn += 1
        particle.position = [
            self._fly(particle, leader, axis) if ordered else self._pick(particle, leader, axis)
            for axis, ordered in enumerate(self.ordered)
        ]
        return particle.position, particle

    def report(self, position: Position, score: float, tag: Hashable) -> None:
        if isinstance(tag, Particle):
            if score > tag.best_score:
                tag.best, tag.best_score = position, score
            return
        velocity = [(other - own) / 2 for own, other in zip(position, self.anywhere(), strict=True)]
        self._particles.append(Particle(position, velocity, position, score))
        self._particles.sort(key=lambda each: -each.best_score)
        del self._particles[self.size :]

    def _fly(self, particle: Particle, leader: Particle, axis: int) -> float:
        here = particle.position[axis]
        velocity = (
            INERTIA * particle.velocity[axis]
            + OWN_PULL * self.rng.random() * (particle.best[axis] - here)
            + SWARM_PULL * self.rng.random() * (leader.best[axis] - here)
            + self.rng.gauss(0, JITTER)
        )
        there = inside(here + velocity)
        particle.velocity[axis] = there - here
        return there

    def _pick(self, particle: Particle, leader: Particle, axis: int) -> float:
        if self.rng.random() < EXPLORE:
            return self.rng.random()
        return self.rng.choices([particle, leader], [OWN_PULL, SWARM_PULL])[0].best[axis]


class SwarmSampler(PopulationSampler):
    name = "pso"
    population = Swarm
