"""A batch in a race, which drops its hopeless candidates between folds by the rule in `racing`."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from rayscreen.search import racing
from rayscreen.search.batch import BatchRun, Trial
from rayscreen.search.records import BatchReport


class RaceRun(BatchRun):
    """Call `prune` after each fold, and `resume` if trials are still `parked` at the end."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.parked: dict[Trial, racing.Standing] = {}
        self._judge: racing.Standing | None = None  # who last failed to beat them
        self._resumed = False

    @property
    def spent(self) -> float:
        """Seconds of solving so far."""
        return sum(trial.spent for trial in self._trials.values())

    def prune(self, leader: racing.Leader | None, others: Iterable["RaceRun"] = ()) -> None:
        """Drop those far behind a finished trial, and park those far behind one that is running.

        Both may be here or in `others`. A parked trial is dropped once a finished one beats it.
        """
        steps = self.steps
        if leader is None or not steps:
            return
        best = self._front(self._n_folds, others)
        if best is not None and best.scores.sum() > leader.standing.scores.sum():
            leader = replace(leader, standing=best)
        if leader.standing is not self._judge:
            self._judge = leader.standing
            self.parked = {t: own for t, own in self.parked.items() if not leader.beats(own)}
        front = None if self.done or self._resumed else self._front(steps, others)
        for trial in self._live():
            if trial.left and (own := self._standing(trial, steps)):
                if leader.beats(own):
                    trial.dropped = trial.pruned = True
                elif front and leader.beats(own, front):
                    trial.dropped = trial.pruned = True
                    self.parked[trial] = own

    def resume(self) -> None:
        """Let the parked trials go on, as the ones that led them have not kept that lead."""
        for trial, own in self.parked.items():
            trial.dropped = trial.pruned = False
            self._solved[len(own.scores) :] = [False] * (self._n_folds + 1 - len(own.scores))
        self.parked, self._resumed = {}, True

    def forfeit(self) -> BatchReport:
        """The report if every candidate still running were pruned now."""
        return self._report([trial for trial in self._trials.values() if not trial.shed])

    def _settled(self) -> list[Trial]:
        return [trial for trial in super()._settled() if trial not in self.parked]

    def _front(self, n_folds: int, others: Iterable["RaceRun"]) -> racing.Standing | None:
        """The best live trial on that many folds, here or in `others`."""
        trials = (trial for run in dict.fromkeys([self, *others]) for trial in run._live())
        standings = filter(None, (self._standing(trial, n_folds) for trial in trials))
        return max(standings, key=lambda own: own.scores.sum(), default=None)

    def _standing(self, trial: Trial, n_folds: int) -> racing.Standing | None:
        folds, primary = trial.folds[:n_folds], self._objective.scoring.primary
        if n_folds not in trial.standings and all(fold.loss_parts for fold in folds):
            scores = [fold.scores[primary(fold.scores)] for fold in folds]
            trial.standings[n_folds] = racing.make_standing(scores, [f.loss_parts for f in folds])
        return trial.standings.get(n_folds)
