"""Racing: pruning a candidate between folds, by a paired test on the folds solved so far.

One fold cannot show how much a difference varies between folds, but its rows can. So a fold's loss
is kept in parts, one for each run of rows, and two candidates are compared part by part.

`Leader.beats` is the rule. `Race` keeps the leader on the driver, and `RaceRun` prunes on a worker.
"""

import math
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from rayscreen.models.training import Fit
from rayscreen.qp.problem import Array
from rayscreen.search.batch import Batch, BatchRun, Trial, TrialRunner
from rayscreen.search.candidate import Candidate
from rayscreen.search.evaluation import Fold, FoldResult, held_out
from rayscreen.search.objective import Objective
from rayscreen.search.records import BatchReport, Solutions, TrialResult

_PARTS = 32
_FEWEST_TEST_ROWS = 4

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
    def row_variances(self) -> Array:
        """For each fold, the variance of its score that the scatter of its rows explains."""
        return self.parts.shape[1] * self.parts.var(axis=1, ddof=1)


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
        (seen, later), variance = self._row_variances[folds], gap.row_variances.mean()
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


def _split_loss(row_losses: Array, loss: float, count: int) -> list[float]:
    """Share `loss` among `count` runs of rows, in proportion to the rows' own losses."""
    parts = np.add.reduceat(row_losses, np.arange(count) * len(row_losses) // count)
    total = parts.sum()
    return (parts * (loss / total) if total > 0 else parts).tolist()


def can_race(objective: Objective) -> bool:
    data = objective.data
    return not objective.pooled and len(data.folds) > 1 and data.test_rows >= _FEWEST_TEST_ROWS


class Race:
    """The driver's side: who leads, and what that means for the others."""

    def __init__(self, objective: Objective) -> None:
        self._scoring = objective.scoring
        self.leader: Leader | None = None

    def update(self, best: Sequence[TrialResult]) -> None:
        """Take the best finished trials, best first."""
        if finished := [own for result in best if (own := self._standing(result))]:
            self.leader = _make_leader(finished, self._scoring.by_formula)

    def enter(self, batch: Batch) -> "RaceBatch":
        return RaceBatch(**vars(batch), leader=self.leader)

    def is_beaten(self, report: BatchReport) -> bool:
        """Whether the leader leaves no hope for anything in a report from `if_pruned`."""
        leader, standings = self.leader, map(self._standing, report.results)
        return leader is not None and all(own and leader.beats(own) for own in standings)

    def deficit(self, pruned: TrialResult) -> float | None:
        """How far a trial was behind the leader, on the folds that it solved."""
        own = self._standing(pruned)
        return abs(own.behind(self.leader.standing).scores.mean()) if own and self.leader else None

    def _standing(self, result: TrialResult) -> Standing | None:
        scores = result.test_scores
        steering = scores[self._scoring.primary(scores)] if scores else []
        return _make_standing(steering, result.loss_parts)


@dataclass(frozen=True)
class RaceBatch(Batch):
    leader: Leader | None  # when the batch went out

    def start(
        self,
        runner: TrialRunner,
        solutions: Iterable[Solutions],
        cancel: threading.Event | None = None,
    ) -> "RaceRun":
        return RaceRun(runner, self, solutions, cancel)


class RaceRun(BatchRun):
    """Call `prune` after each fold, and `resume` if trials are still `paused` at the end."""

    batch: RaceBatch

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.paused: dict[Trial, Standing] = {}
        self._judge: Standing | None = None  # who last failed to beat them
        self._resumed = False
        self._standings: dict[tuple[Trial, int], Standing | None] = {}  # by the number of folds

    @property
    def spent(self) -> float:
        """Seconds of solving so far."""
        return sum(trial.spent for trial in self._trials.values())

    def solve_all(self, threads: int, on_fold: Callable[[BatchReport], None]) -> None:
        while not self.done:
            self.solve(self.steps, threads)
            self.prune(self.batch.leader)
            if self.done and self.paused:
                self.resume()
            if not self.done:
                on_fold(self.if_pruned())

    def prune(self, leader: Leader | None, others: Iterable["RaceRun"] = ()) -> None:
        """Prune those far behind a finished trial, and pause those far behind one that is running.

        Both may be here or in `others`. A paused trial is pruned once a finished one beats it.
        """
        steps = self.steps
        if leader is None or not steps:
            return
        best = self._front(self._n_folds, others)
        if best is not None and best.scores.sum() > leader.standing.scores.sum():
            leader = replace(leader, standing=best)
        if leader.standing is not self._judge:
            self._judge = leader.standing
            self.paused = {t: own for t, own in self.paused.items() if not leader.beats(own)}
        front = None if self.done or self._resumed else self._front(steps, others)
        for trial in self._live():
            if trial.left and (own := self._standing(trial, steps)):
                if leader.beats(own):
                    trial.dropped = trial.pruned = True
                elif front and leader.beats(own, front):
                    trial.dropped = trial.pruned = True
                    self.paused[trial] = own

    def resume(self) -> None:
        """Let the paused trials go on, as the ones that led them have not kept that lead."""
        for trial, own in self.paused.items():
            trial.dropped = trial.pruned = False
            self._solved[len(own.scores) :] = [False] * (self._n_folds + 1 - len(own.scores))
        self.paused, self._resumed = {}, True

    def if_pruned(self) -> BatchReport:
        """The report if every candidate still running were pruned now."""
        return self._report([trial for trial in self._trials.values() if not trial.deferred])

    def _score(self, candidate: Candidate, fold: Fold, fit: Fit) -> FoldResult:
        """Also share the loss that steers among runs of rows."""
        result, scoring = super()._score(candidate, fold, fit), self._objective.scoring
        if result.status == "ok" and result.scores:
            predicted = fold.preprocessing.restore(held_out(fit))
            losses = scoring.row_losses(fold.test, predicted, fold.classifier)
            loss = scoring.loss(result.scores[scoring.primary(result.scores)])
            count = min(_PARTS, self._objective.data.test_rows)
            result.loss_parts = _split_loss(losses, loss, count)
        return result

    def _settled(self) -> list[Trial]:
        return [trial for trial in super()._settled() if trial not in self.paused]

    def _front(self, n_folds: int, others: Iterable["RaceRun"]) -> Standing | None:
        """The best live trial on that many folds, here or in `others`."""
        runs = dict.fromkeys([self, *others])
        standings = (run._standing(trial, n_folds) for run in runs for trial in run._live())
        return max(filter(None, standings), key=lambda own: own.scores.sum(), default=None)

    def _standing(self, trial: Trial, n_folds: int) -> Standing | None:
        folds, primary = trial.folds[:n_folds], self._objective.scoring.primary
        key = trial, n_folds
        if key not in self._standings and all(fold.loss_parts for fold in folds):
            scores = [fold.scores[primary(fold.scores)] for fold in folds]
            self._standings[key] = _make_standing(scores, [f.loss_parts for f in folds])
        return self._standings.get(key)
