"""When a race may drop a candidate: a paired test against a rival, on the folds solved so far.

One fold cannot show how much a difference varies between folds, but its rows can. So a fold's loss
is kept in parts, one for each run of rows, and two candidates are compared part by part.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rayscreen.qp.problem import Array

PARTS = 32
FEWEST_TEST_ROWS = 4

_STANDARD_ERRORS = 2.5
# Folds that differ this much more than their rows explain are unlike: ordered, grouped or in time.
_UNLIKE_FOLDS = 1.7
_EXTRA_CAUTION = 1.2
# For a scorer whose loss cannot be split by rows: a share of the leader's spread over the folds.
_LEAST_SPREAD = 0.8


@dataclass(frozen=True, eq=False)
class Standing:
    """A candidate on its first k folds: scores, shape (k,), and loss parts, shape (k, parts)."""

    scores: Array
    parts: Array

    def behind(self, rival: "Standing") -> "Standing":
        folds = len(self.scores)
        return Standing(rival.scores[:folds] - self.scores, self.parts - rival.parts[:folds])

    @property
    def fold_variance(self) -> float:
        return float(self.scores.var(ddof=1)) if len(self.scores) > 1 else 0.0

    @property
    def row_variance(self) -> float:
        """The variance of a fold's score that the scatter of its rows explains."""
        return self.parts.shape[1] * float(self.parts.var(axis=1, ddof=1).mean())


@dataclass(frozen=True, eq=False)
class Leader:
    """The best finished trial, and what the finished trials have shown about chance."""

    standing: Standing
    caution: float  # multiplies the spread that the rows suggest
    least_spread: float

    def beats(self, candidate: Standing, rival: Standing | None = None) -> bool:
        """Whether the folds to come will hardly make up the deficit to it, or else to `rival`."""
        gap, folds = candidate.behind(rival or self.standing), len(candidate.scores)
        if (deficit := gap.scores.sum() / folds) <= 0:
            return False
        # Rows with large errors can turn a race, and the leader shows whether any are to come.
        (seen, later), variance = self._row_variances[folds], gap.row_variance
        if 0 < seen < later:
            variance += (later - seen) * min(variance / seen, 1.0)
        spread = max(
            self.caution * math.sqrt(variance),
            math.sqrt(gap.fold_variance),
            self.least_spread,
        )
        # The error of a mean of k of the K folds, as an estimate of the mean of all K.
        error = spread * math.sqrt(1 / folds - 1 / len(self.standing.scores))
        return bool(deficit > _STANDARD_ERRORS * error)

    @cached_property
    def _row_variances(self) -> list[tuple[float, float]]:
        """By the number of folds seen: the leader's `row_variance` on those, and on the others."""
        parts = self.standing.parts
        each = parts.shape[1] * parts.var(axis=1, ddof=1)
        split = ((each[:k].mean(), each[k:].mean()) for k in range(1, len(each)))
        return [(0.0, 0.0), *split, (0.0, 0.0)]


def make_leader(finished: Sequence[Standing], by_rows: bool) -> Leader:
    """`finished` has the best first. `by_rows` says that the parts are those of the real score."""
    best, *others = finished
    of_gaps = [_excess_variance(other.behind(best)) for other in others] or [0.0]
    excess = math.sqrt(max(_excess_variance(best), sum(of_gaps) / len(of_gaps)))
    caution = _EXTRA_CAUTION * excess if excess > _UNLIKE_FOLDS else 1.0
    return Leader(best, caution, 0.0 if by_rows else _LEAST_SPREAD * math.sqrt(best.fold_variance))


def _excess_variance(standing: Standing) -> float:
    return standing.fold_variance / rows if (rows := standing.row_variance) > 0 else 1.0


def make_standing(scores: Sequence[float], parts: Sequence[Sequence[float]]) -> Standing | None:
    """None unless every fold that was solved has a finite score."""
    folds = sum(map(bool, parts))
    if not folds or not all(parts[:folds]) or not math.isfinite(sum(scores[:folds])):
        return None
    return Standing(np.array(scores[:folds]), np.array(parts[:folds]))


def split_loss(row_losses: Array, loss: float, count: int) -> list[float]:
    """Share `loss` among `count` runs of rows, in proportion to the rows' own losses."""
    parts = np.add.reduceat(row_losses, np.arange(count) * len(row_losses) // count)
    total = parts.sum()
    return (parts * (loss / total) if total > 0 else parts).tolist()
