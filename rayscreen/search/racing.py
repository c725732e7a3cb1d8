"""When a race may drop a candidate, and how loosely it may solve one before it decides.

A candidate first goes through the folds with loose solves. After each it is compared, fold by
fold, with the leader. Only one that is still a contender after the last is solved exactly.
"""

import math
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from rayscreen.qp.problem import Array

CLASSIFIER_TOLERANCE = 0.1  # a margin is 1
_TOLERANCE_PER_RESIDUAL = 0.25
_TIGHTER_IN_THE_TUBE = 10

# What a loose solve may do to a mean score: shares of the folds' spread and of the leader's loss.
_LOOSE_ERROR_PER_SPREAD = 0.15
_LOOSE_ERROR_PER_LOSS = 0.015
# Two candidates' difference is taken to vary over the folds by at least this share of the spread.
_LEAST_PAIRED_SPREAD = 0.8
_STANDARD_ERRORS = 2.0


def loose_tolerance(residuals: Array, epsilon: float) -> float:
    """A stopping tolerance that is small beside a regressor's own errors, whatever their scale."""
    middle = len(residuals) // 2
    typical = float(np.partition(np.abs(residuals), middle)[middle])
    # Where the tube and not the noise sets the errors, the solver's slack adds to them directly.
    return _TOLERANCE_PER_RESIDUAL * typical / (_TIGHTER_IN_THE_TUBE if typical < epsilon else 1)


def deficits(scores: Sequence[float], rival: Sequence[float]) -> list[float]:
    """How far a candidate is behind on each fold that both have a score for."""
    gaps = (theirs - ours for ours, theirs in zip(scores, rival, strict=False))
    return [gap for gap in gaps if math.isfinite(gap)]


class Yardstick:
    """What counts as chance, from the leader's score on every fold and the rows in a fold."""

    def __init__(self, leader: Sequence[float], test_rows: int) -> None:
        mean = fmean(leader)
        loss = 1 - mean if 0 < mean <= 1 else abs(mean)  # a perfect score is 1, or else 0
        # A few folds can agree by luck, but no mean of so many rows is steadier than this.
        self._spread = max(_spread(leader), loss / math.sqrt(test_rows))
        self._slack = max(_LOOSE_ERROR_PER_SPREAD * self._spread, _LOOSE_ERROR_PER_LOSS * loss)
        self._n_folds = len(leader)

    def is_hopeless(self, scores: Sequence[float], rival: Sequence[float]) -> bool:
        """Whether the folds still to come cannot be expected to make up the deficit."""
        behind = deficits(scores, rival)
        if not behind:
            return False
        paired = max(_spread(behind), _LEAST_PAIRED_SPREAD * self._spread)
        # The error of a mean of k of the K folds, as an estimate of the mean of all K.
        chance = paired * math.sqrt(1 / len(behind) - 1 / self._n_folds)
        return fmean(behind) > self._slack + _STANDARD_ERRORS * chance


def _spread(values: Sequence[float]) -> float:
    mean = fmean(values)
    return math.hypot(*(value - mean for value in values)) / math.sqrt(max(len(values) - 1, 1))
