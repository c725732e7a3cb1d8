"""Independent draws, without repeats."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from random import Random
from typing import Any

from rayscreen.search.records import Params
from rayscreen.search.samplers.sampler import Sampler
from rayscreen.search.space import Branch, Space

# After this many repeats in a row, a finite branch is listed and any other counts as used up.
PATIENCE_FINITE = 20
PATIENCE = 1000


@dataclass(frozen=True, eq=False)
class RandomizedSpace(Space):
    """With the dicts that RandomizedSearchCV was given, so that a seed draws what it would."""

    distributions: Any = None


class RandomSampler(Sampler):
    name = "random"

    def __init__(self, space: Space, n_trials: int | None, seed: int | None) -> None:
        super().__init__(space, n_trials, seed)
        self._candidates = random_candidates(space, self.rng)
        if isinstance(space, RandomizedSpace):
            from sklearn.model_selection import ParameterSampler

            # Ours follow scikit-learn's, to take the place of any that it repeats.
            theirs = ParameterSampler(space.distributions, self.total, random_state=seed)
            self._candidates = chain(theirs, self._candidates)

    def propose(self) -> Params | None:
        return next(self._candidates, None)


def shuffled(size: int, rng: Random) -> Iterator[int]:
    """A lazy Fisher-Yates shuffle of range(size): memory grows only with the numbers taken."""
    moved: dict[int, int] = {}
    for last in range(size - 1, -1, -1):
        index = rng.randint(0, last)
        yield moved.get(index, index)
        moved[index] = moved.pop(last, last)


def random_candidates(space: Space, rng: Random) -> Iterator[Params]:
    """Draws from equally likely branches. The stream depends on nothing but `rng`."""
    streams = [_draws(space, branch, rng) for branch in space.branches]
    while streams:
        stream = rng.choice(streams)
        if (params := next(stream, None)) is None:
            streams.remove(stream)
        else:
            yield params


def _draws(space: Space, branch: Branch, rng: Random) -> Iterator[Params]:
    drawn: set[str] = set()
    repeats = 0
    while repeats < (PATIENCE_FINITE if branch.support else PATIENCE):
        params = branch.at([rng.random() for _ in branch.free])
        repeats += 1
        if (key := space.key(params)) not in drawn:
            drawn.add(key)
            repeats = 0
            yield params
    if branch.support:
        rest = map(branch.support.at, shuffled(branch.support.size, rng))
        yield from (params for params in rest if space.key(params) not in drawn)
