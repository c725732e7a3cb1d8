"""What every sampler shares: the budget, and never giving out a candidate twice."""

import math
import random
from abc import ABC, abstractmethod
from typing import ClassVar

from rayscreen.errors import RayscreenError
from rayscreen.search.records import Params
from rayscreen.search.space import Space

DEFAULT_TRIALS = 60
MAX_TRIALS = 1_000_000


class Sampler(ABC):
    """`ask` never waits for results, and `tell` takes them in any order."""

    name: str
    # Whether scores influence later candidates. If not, the caller may draw far ahead.
    adaptive: ClassVar[bool] = False

    def __init__(self, space: Space, n_trials: int | None, seed: int | None) -> None:
        self.space = space
        self.rng = random.Random(seed)
        self.total = self.budget(n_trials)
        if self.total > MAX_TRIALS:
            raise RayscreenError(
                f"a search has at most {MAX_TRIALS:,} candidates, and this one has "
                f"{self.total:,}; use a smaller space or set a smaller number of trials"
            )
        self._seen: set[str] = set()
        self._told: set[str] = set()

    def budget(self, n_trials: int | None) -> int:
        """The most candidates that this search can have, replayed ones included."""
        wanted = n_trials or DEFAULT_TRIALS
        return min(wanted, self.space.size or wanted)

    def ask(self) -> Params | None:
        """A candidate that was neither asked for nor told before; None when there is no more."""
        while len(self._seen) < self.total and (params := self.propose()) is not None:
            if (key := self.space.key(params)) not in self._seen:
                self._seen.add(key)
                return params
        return None

    def tell(self, params: Params, score: float | None) -> None:
        """Record a score (greater is better; None for a failure), also of another's candidate."""
        key = self.space.key(params)
        if key not in self._told:
            self._seen.add(key)
            self._told.add(key)
            self.learn(params, score if score is not None and math.isfinite(score) else -math.inf)

    def reserve(self, params: Params) -> None:
        """Count a candidate as given out, though it was never asked for."""
        self._seen.add(self.space.key(params))

    def is_new(self, params: Params) -> bool:
        return self.space.key(params) not in self._seen

    @abstractmethod
    def propose(self) -> Params | None:
        """The next candidate. `ask` skips a repeated one, so this must not repeat for ever."""

    def learn(self, params: Params, score: float) -> None:  # noqa: B027 (optional hook)
        """Take note of a score; a failure scores minus infinity."""
