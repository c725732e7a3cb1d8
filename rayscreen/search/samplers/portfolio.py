"""Sharing a search's trials among the branches of its space, each with a sampler of its own.

Branches have different parameters and different optima, so they share no population or study. Each
starts at its middle, and then gets trials by its rank. A range marked `widen` grows where its edge
wins. With `sample`, the first trials fit on that many rows, and the last repeat the best on all.
"""

import math
from collections import deque
from dataclasses import replace
from random import Random

from rayscreen.search.records import SAMPLE, Params
from rayscreen.search.samplers.sampler import Sampler
from rayscreen.search.space import Branch, Choices, Dimension, Range, Space

_FIRST_TRIALS = 2  # of every branch
_SHARE_OF_NEXT = 0.7  # a branch's trials beside those of the one ranked above it
_EXPECTED_SHARE = 0.5  # of all trials: what the best of several branches should plan for
_EDGE = 0.2  # of a range
_TRIALS_BEFORE_WIDENING = 4  # fewer would follow a lucky draw
_WIDER, _WIDEST = 3.0, 50.0  # a range's end moves by the first factor, and in all by the second
# After a sample: the branches that go on, their trials together, and the factor above their best
# values up to which they search. More rows bear a larger C and gamma.
_PROMOTED, _PROMOTED_TRIALS, _ABOVE = 2, 4, 3.0


class _Arm:
    """One branch, its sampler and its scores."""

    def __init__(self, branch: Branch, kind: type[Sampler], plan: int, rng: Random) -> None:
        self._first, self._kind, self._plan, self._rng = branch, kind, plan, rng
        self.branch = branch
        self.pending = 0
        self.scores: list[tuple[Params, float]] = []
        self.best: tuple[Params, float] = (branch.at([0.5] * len(branch.free)), -math.inf)
        self._queue = deque([self.best[0]])
        self._sampler: Sampler | None = None

    @property
    def trials(self) -> int:
        return len(self.scores) + self.pending

    def holds(self, params: Params) -> bool:
        dimensions = self.branch.dimensions
        return params.keys() == dimensions.keys() and all(
            _widens(each) or each.unit(params[name]) is not None
            for name, each in dimensions.items()
        )

    def ask(self) -> Params | None:
        if self._queue:
            return self._queue.popleft()
        if self._sampler is None:
            space = Space((self.branch,))
            self._sampler = self._kind(space, self._plan, self._rng.getrandbits(32))
            self._sampler.total = space.size or 2**62  # the portfolio keeps the budget
            for params, score in self.scores:
                self._sampler.tell(params, score)
        return self._sampler.ask()

    def tell(self, params: Params, score: float) -> None:
        self.scores.append((params, score))
        if self._sampler is not None:
            self._sampler.tell(params, score)
        if score > self.best[1]:
            self.best = params, score
        if len(self.scores) >= _TRIALS_BEFORE_WIDENING and self.best[1] > -math.inf:
            for name in self.branch.free:
                self._widen(name)

    def around_best(self) -> "_Arm":
        """A new arm, whose ranges that may widen are narrow, and whose other values are fixed."""
        dimensions: dict[str, Dimension] = {}
        for name, value in self.best[0].items():
            dimensions[name] = Choices([value])
            if _widens(self.branch.dimensions[name]):
                dimensions[name] = Range(value, value * _ABOVE, log=True, widen=True)
        dimensions.pop(SAMPLE, None)
        return _Arm(Branch(dimensions), self._kind, _PROMOTED_TRIALS, self._rng)

    def _widen(self, name: str) -> None:
        now, first = self.branch.dimensions[name], self._first.dimensions[name]
        if not (isinstance(now, Range) and isinstance(first, Range) and now.widen):
            return
        value, margin = self.best[0][name], (first.high / first.low) ** _EDGE
        if value <= now.low * margin and now.low > first.low / _WIDEST:
            wider = replace(now, low=(beyond := now.low / _WIDER))
        elif value >= now.high / margin and now.high < first.high * _WIDEST:
            wider = replace(now, high=(beyond := now.high * _WIDER))
        else:
            return
        self.branch, self._sampler = Branch({**self.branch.dimensions, name: wider}), None
        self._queue.append(self.best[0] | {name: beyond})


class Portfolio(Sampler):
    """Goes by the name of the sampler that it runs in each branch."""

    adaptive = True

    def __init__(
        self, space: Space, n_trials: int | None, seed: int | None, kind: type[Sampler]
    ) -> None:
        super().__init__(space, n_trials, seed)
        self.name = kind.name
        plan = math.ceil(self.total * (_EXPECTED_SHARE if len(space.branches) > 1 else 1))
        self._arms = [_Arm(branch, kind, plan, self.rng) for branch in space.branches]
        self._sampled = SAMPLE in space.names
        self._pending: dict[str, _Arm] = {}

    @staticmethod
    def suits(space: Space, kind: type[Sampler]) -> bool:
        """A grid is meant whole, and so is a random search unless its space asks to be steered."""
        steered = SAMPLE in space.names or space.widens
        return kind.name != "grid" and (steered or (kind.adaptive and len(space.branches) > 1))

    def propose(self) -> Params | None:
        left = self.total - len(self._seen)
        if self._sampled and left <= min(_PROMOTED_TRIALS, self.total // 4):
            self._promote()
        while self._arms:
            arm = self._next_arm()
            if (params := arm.ask()) is None:
                self._arms.remove(arm)
            elif self.is_new(params):
                arm.pending += 1
                self._pending[self.space.key(params)] = arm
                return params
        return None

    def learn(self, params: Params, score: float) -> None:
        if self._sampled and SAMPLE not in params:
            self._promote()  # a resumed search had got that far
        if (arm := self._pending.pop(self.space.key(params), None)) is not None:
            arm.pending -= 1
        if arm := arm or next((each for each in self._arms if each.holds(params)), None):
            arm.tell(params, score)

    def _next_arm(self) -> _Arm:
        least = min(self._arms, key=lambda arm: arm.trials)
        if least.trials < _FIRST_TRIALS:
            return least
        due = [
            (math.log(arm.trials) - rank * math.log(_SHARE_OF_NEXT), rank, arm)
            for rank, arm in enumerate(self._ranked())
        ]
        return min(due)[2]

    def _ranked(self) -> list[_Arm]:
        return sorted(self._arms, key=lambda arm: -arm.best[1])

    def _promote(self) -> None:
        """Go on with all rows in the best branch of each of the leading kernels."""
        by_kernel: dict[object, _Arm] = {}
        for arm in self._ranked():
            by_kernel.setdefault((arm.best[0].get("model"), arm.best[0].get("kernel")), arm)
        self._arms = [arm.around_best() for arm in list(by_kernel.values())[:_PROMOTED]]
        self._sampled = False


def _widens(dimension: Dimension) -> bool:
    return isinstance(dimension, Range) and dimension.widen
