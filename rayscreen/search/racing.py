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

# All are in units of the leader's standard deviation over the folds, or multiply one.
_LOOSE_SOLVE_ERROR = 0.1
_LEAST_PAIRED_SPREAD = 0.5
_STANDARD_ERRORS = 2.0


def loose_tolerance(residuals: Array) -> float:
    """A stopping tolerance that is small beside a regressor's own errors, whatever their scale."""
    sizes = np.abs(residuals)
    middle = len(sizes) // 2
    return _TOLERANCE_PER_RESIDUAL * float(np.partition(sizes, middle)[middle])


def deficits(scores: Sequence[float], rival: Sequence[float]) -> list[float]:
    """How far a candidate is behind on each fold that both have a score for."""
    gaps = (theirs - ours for ours, theirs in zip(scores, rival, strict=False))
    return [gap for gap in gaps if math.isfinite(gap)]


def is_hopeless(scores: Sequence[float], rival: Sequence[float], leader: Sequence[float]) -> bool:
    """Whether the folds still to come cannot be expected to make up the deficit to `rival`.

    `leader` has a score for every fold, and sets the scale of what is chance.
    """
    behind = deficits(scores, rival)
    if not behind or len(leader) < 2:
        return False
    scale = _spread(leader)
    paired = max(_spread(behind), _LEAST_PAIRED_SPREAD * scale)
    # The error of a mean of k of the K folds, as an estimate of the mean of all K.
    chance = paired * math.sqrt(1 / len(behind) - 1 / len(leader))
    return fmean(behind) > _LOOSE_SOLVE_ERROR * scale + _STANDARD_ERRORS * chance


def _spread(values: Sequence[float]) -> float:
    mean = fmean(values)
    return math.sqrt(sum((value - mean) ** 2 for value in values) / max(len(values) - 1, 1))
