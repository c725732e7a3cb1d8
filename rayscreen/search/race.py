"""Racing: pruning a candidate between folds, by a paired test on the folds solved so far.

One fold cannot show how much a difference varies between folds, but its rows can. So a fold's loss
is kept in parts, one for each run of rows, and two candidates are compared part by part.

`Leader.beats` is the rule, and `Race` applies it between one stage of folds and the next.
"""

import heapq
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from rayscreen.qp.problem import Array
from rayscreen.search.backlog import Trial
from rayscreen.search.objective import Objective
from rayscreen.search.records import TrialResult
from rayscreen.system.lazy import cached_property

_PARTS = 32
_FEWEST_TEST_ROWS = 4
_FAVOURITES = 4  # finish first, to give the others a leader: one alone often just had a lucky fold
_KEPT = 5  # finished trials, by which to judge how much the folds differ

_STANDARD_ERRORS = 2.5
# A candidate can win back only what the leader loses, however wild its own errors are. So the
# variance of a gap counts up to this share of the leader's own. At 0.5, more races lost a winner.
_MOST_VARIANCE = 0.7
# Folds that differ this much more than their rows explain are unlike: ordered, grouped or in time.
_UNLIKE_FOLDS = 1.7
_EXTRA_CAUTION = 1.2
# For a scorer whose loss cannot be split by rows: a share of the leader's spread over the folds.
_LEAST_SPREAD = 0.8


def _variance(values: Array) -> Array:
    """Unbiased, along the last axis. NumPy's own takes four times as long on so few."""
    count = values.shape[-1]
    centred = values - np.add.reduce(values, axis=-1, keepdims=True) / count
    return np.vecdot(centred, centred) / (count - 1)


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
        return float(_variance(self.scores)) if len(self.scores) > 1 else 0.0

    @property
    def row_variances(self) -> Array:
        """For each fold, the variance of its score that the scatter of its rows explains."""
        return self.parts.shape[1] * _variance(self.parts)


@dataclass(frozen=True, eq=False)
class Leader:
    """The best finished trial, and what the finished trials have shown about chance."""

    standing: Standing
    caution: float  # multiplies the spread that the rows suggest
    least_spread: float

    def beats(self, candidate: Standing) -> bool:
        """Whether the folds to come will hardly make up the candidate's deficit."""
        gap, folds = candidate.behind(self.standing), len(candidate.scores)
        if (deficit := gap.scores.sum() / folds) <= 0:
            return False
        # Rows with large errors can turn a race, and the leader shows whether any are to come.
        (seen, later), variance = self._row_variances[folds], gap.row_variances.sum() / folds
        if 0 < seen < later:
            variance += (later - seen) * min(variance / seen, 1.0)
        if not self.least_spread:
            variance = min(variance, _MOST_VARIANCE * later)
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
        """By the number of folds seen: the leader's row variance on those, and on the others."""
        each = self.standing.row_variances
        split = ((each[:k].mean(), each[k:].mean()) for k in range(1, len(each)))
        return [(0.0, 0.0), *split, (0.0, 0.0)]


def _make_leader(finished: Sequence[Standing], by_rows: bool) -> Leader:
    """`finished` has the best first. `by_rows` says that the parts are those of the real score."""
    best, *others = finished
    of_gaps = [_excess_variance(other.behind(best)) for other in others] or [0.0]
    excess = math.sqrt(max(_excess_variance(best), sum(of_gaps) / len(of_gaps)))
    caution = _EXTRA_CAUTION * excess if excess > _UNLIKE_FOLDS else 1.0
    return Leader(best, caution, 0.0 if by_rows else _LEAST_SPREAD * math.sqrt(best.fold_variance))


def _excess_variance(standing: Standing) -> float:
    return standing.fold_variance / rows if (rows := standing.row_variances.mean()) > 0 else 1.0


def _make_standing(scores: Sequence[float], parts: Sequence[Sequence[float]]) -> Standing | None:
    """None unless every fold that was solved has a finite score."""
    folds = sum(map(bool, parts))
    if not folds or not all(parts[:folds]) or not math.isfinite(sum(scores[:folds])):
        return None
    return Standing(np.array(scores[:folds]), np.array(parts[:folds]))


def can_race(objective: Objective) -> bool:
    data = objective.data
    return not objective.pooled and len(data.folds) > 1 and data.test_rows >= _FEWEST_TEST_ROWS


class Race:
    """Who leads, and what that means for the others."""

    def __init__(self, objective: Objective) -> None:
        self._scoring = objective.scoring
        self._n_folds = len(objective.data.folds)
        self._best: list[TrialResult] = []
        self.loss_parts = min(_PARTS, objective.data.test_rows)

    def stage(self, first: int) -> range:
        """The folds from `first` to the next judgement. Pairs of them keep two cores in step."""
        return range(first, min(first + max(2 * math.ceil(first / 4), 1), self._n_folds))

    def update(self, results: Iterable[TrialResult]) -> None:
        contenders = self._best + [result for result in results if result.status == "ok"]
        best = heapq.nsmallest(_KEPT, contenders, lambda each: (-each.score, each.number))
        if [each.number for each in best] != [each.number for each in self._best]:
            self._best = best
            self.__dict__.pop("leader", None)

    @cached_property
    def leader(self) -> Leader | None:
        finished = [own for result in self._best if (own := self._final_standing(result))]
        return _make_leader(finished, self._scoring.by_formula) if finished else None

    def favourites(self, trials: list[Trial]) -> list[Trial]:
        """The best of these so far, in the order given."""
        scores = {each: own.scores.sum() for each in trials if (own := self._standing(each))}
        best = heapq.nlargest(_FAVOURITES, scores, scores.__getitem__)
        return [trial for trial in trials if trial in best]

    def is_beaten(self, trial: Trial) -> bool:
        own = self._standing(trial)
        return bool(own and self.leader and self.leader.beats(own))

    def estimate(self, pruned: TrialResult) -> float | None:
        """Its score, were it as far behind the leader on all folds as on those that it solved."""
        if not ((own := self._final_standing(pruned)) and self.leader):
            return None
        return self._best[0].score - abs(own.behind(self.leader.standing).scores.mean())

    def _standing(self, trial: Trial) -> Standing | None:
        folds = trial.folds[: trial.planned]
        if not all(fold.loss_parts for fold in folds):
            return None
        scores = [fold.scores[self._scoring.primary(fold.scores)] for fold in folds]
        return _make_standing(scores, [fold.loss_parts for fold in folds])

    def _final_standing(self, result: TrialResult) -> Standing | None:
        scores = result.test_scores
        steering = scores[self._scoring.primary(scores)] if scores else []
        return _make_standing(steering, result.loss_parts)
