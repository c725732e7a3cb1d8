"""The candidates still to run, and how many of them make a batch."""

import itertools
import math
from collections import deque
from collections.abc import Iterator

from rayscreen.search.objective import Objective
from rayscreen.search.planning import Entry, make_chains, make_entry
from rayscreen.search.records import Candidate, SearchSettings
from rayscreen.search.samplers import Sampler

_DRAW_AHEAD = 10_000
_DRAW_AHEAD_ON_A_BUDGET = 36  # more, once sorted, would spend the budget on one corner of the space
_BATCH_SECONDS = 4.0  # of one core: about what a kill can lose on each worker
_LARGEST_BATCH = 128
_FIRST_RACE_BATCH = 4
_WORK_PER_OVERHEAD = 8
_LARGEST_ADAPTIVE_BATCH = 16
_ADAPTIVE_ROUNDS = 25  # a sampler that learns must see results at least this often

Chain = deque[Entry]


class Agenda:
    """Draws from the sampler, ahead of time if it does not learn, and hands out runs of chains."""

    def __init__(
        self, objective: Objective, sampler: Sampler, settings: SearchSettings, taken: set[int]
    ) -> None:
        self._objective = objective
        self._sampler = sampler
        self._budgeted = settings.time_budget is not None
        self._race = settings.race and objective.can_race
        # Filling the gaps gives a resumed grid the numbers of an unbroken one.
        self._numbers: Iterator[int] = (n for n in itertools.count() if n not in taken)
        self._chains: list[Chain] = []
        self._waiting = self._at_first = sampler.total - len(taken)
        self._exhausted = False
        self._measured: float | None = None

    @property
    def empty(self) -> bool:
        return not self._chains and (self._exhausted or self._waiting <= 0)

    def observe(self, seconds: float) -> None:
        """Note a candidate's cost. A rise counts at once, as a long batch is the worse mistake."""
        self._measured = max(seconds, ((self._measured or seconds) + seconds) / 2)

    def put_back(self, entries: list[Entry]) -> None:
        self._chains.insert(0, deque(entries))
        self._waiting += len(entries)

    def take(self, workers: int, overhead: float, seconds_left: float) -> list[Entry]:
        """The next batch's entries; none if all have been handed out."""
        size = self._size(workers, overhead, seconds_left)
        if not self._chains:
            self._draw(size)
        if not self._chains:
            return []
        chain = self._chains.pop(0)
        # Alone, a candidate that may have killed its worker cannot take others with it.
        entries = [chain.popleft()] if chain[0].losses > 1 else _cut(chain, size)
        if chain:
            # Other workers take other chains, so this part is done before its rest starts.
            self._chains.insert(workers - 1, chain)
        if workers > 1 and not overhead:
            # Threads pay nothing for a batch, and short last jobs keep them all busy to the end.
            size = min(size, self._waiting // (2 * workers))
        while not (chain or entries[0].losses) and self._next_fits(size - len(entries)):
            entries += self._chains.pop(0)
        self._waiting -= len(entries)
        return entries

    def _next_fits(self, room: int) -> bool:
        return any(len(chain) <= room and not chain[0].losses for chain in self._chains[:1])

    def _draw(self, size: int) -> None:
        if not self._sampler.adaptive:
            short = self._budgeted and self._sampler.name != "grid"
            size = max(size, _DRAW_AHEAD_ON_A_BUDGET if short else _DRAW_AHEAD)
        drawn = list(itertools.islice(iter(self._sampler.ask, None), size))
        self._exhausted = len(drawn) < size
        candidates = (Candidate(next(self._numbers), params) for params in drawn)
        entries = [make_entry(self._objective, candidate) for candidate in candidates]
        # Costly ones first leave no worker idle at the end. Cheap ones first get more done on a
        # budget, and give a race a leader by which to drop the costly ones.
        self._chains = [deque(c) for c in make_chains(entries, not (self._budgeted or self._race))]

    def _size(self, workers: int, overhead: float, seconds_left: float) -> int:
        if self._budgeted and self._measured is None:
            return 1  # so that even a short budget gives a result
        # Timings differ from run to run, and one worker must repeat its batches exactly.
        measured = self._measured if workers > 1 or self._budgeted else None
        cost = max(measured or self._objective.usual_seconds(), 1e-5)
        worthwhile = _WORK_PER_OVERHEAD * overhead / cost
        if self._sampler.adaptive:
            rounds = self._sampler.total / (workers * _ADAPTIVE_ROUNDS)
            return max(1, int(min(worthwhile, rounds, _LARGEST_ADAPTIVE_BATCH)))
        size = min(_BATCH_SECONDS, seconds_left / 4) / cost
        if self._race and not (overhead or self._budgeted) and self._waiting < self._at_first:
            # Threads take all batches through a fold together, so they balance without shrinking.
            share = self._at_first / (2 * workers)
            return max(1, math.ceil(min(3 * size, share, _LARGEST_BATCH)))
        if self._race:
            # Pruning needs a finished leader, and a better one prunes more: begin small.
            size = min(size, max(_FIRST_RACE_BATCH, self._sampler.total - self._waiting))
        # Threads share a batch fold by fold, unless they race. Ray's workers take one each.
        at_once = workers if overhead or self._race else workers / len(self._objective.folds)
        if at_once > 1:
            # Batches shrink towards the end, so that all workers finish together.
            share = self._waiting / at_once
            size = min(size, max(share / 2, min(worthwhile, share)))
        return max(1, math.ceil(min(size, _LARGEST_BATCH)))


def _cut(chain: Chain, size: int) -> list[Entry]:
    """Take the first of the equal parts that are no longer than `size`, and what is attached."""
    parts = math.ceil(len(chain) / size)
    entries = [chain.popleft() for _ in range(math.ceil(len(chain) / parts))]
    while chain and len(entries) < _LARGEST_BATCH and chain[0].is_attached_to(entries[-1]):
        entries.append(chain.popleft())
    return entries
