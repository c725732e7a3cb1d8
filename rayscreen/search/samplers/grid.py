"""Every combination, in the order of scikit-learn's ParameterGrid."""

from collections.abc import Iterable, Iterator
from itertools import islice

from rayscreen.search.records import Params
from rayscreen.search.samplers.random import shuffled
from rayscreen.search.samplers.sampler import Sampler
from rayscreen.system.lazy import cached_property


class GridSampler(Sampler):
    name = "grid"

    def budget(self, n_trials: int | None) -> int:
        return min(n_trials or self._size, self._size)

    def propose(self) -> Params | None:
        return next(self._candidates, None)

    @cached_property
    def _size(self) -> int:
        return sum(branch.grid.size for branch in self.space.branches)

    @cached_property
    def _candidates(self) -> Iterator[Params]:
        indices: Iterable[int] = range(self._size)
        if self.total < self._size:
            # The grid's first rows would all have the smallest C: spread the trials instead.
            indices = sorted(islice(shuffled(self._size, self.rng), self.total))
        return map(self._at, indices)

    def _at(self, index: int) -> Params:
        for branch in self.space.branches:
            if index < branch.grid.size:
                break
            index -= branch.grid.size
        return branch.grid.at(index)
