"""Problem (1) and what goes into and comes out of a solve.

    minimise ½ aᵀQa − pᵀa + ε‖a‖₁   subject to   lo ≤ a ≤ hi,  and optionally  Σa = 0

Equation numbers refer to docs/maths.md.
"""

import math
import time
from dataclasses import dataclass
from functools import cached_property
from threading import Event
from typing import Any, Protocol

from numpy.typing import NDArray

Array = NDArray[Any]


class Gram(Protocol):
    """A positive semidefinite Q, which need not be stored."""

    @property
    def diagonal(self) -> Array:
        """Qᵢᵢ, shape (n,)."""

    @property
    def roundoff(self) -> float:
        """The error of an entry, relative to √(QᵢᵢQⱼⱼ)."""

    def times(self, a: Array) -> Array:
        """Qa, shape (n,), at a cost that follows the non-zero entries of `a`."""

    def block(self, rows: Array) -> Array:
        """Q[rows][:, rows] in float64."""


@dataclass(frozen=True, eq=False)
class Problem:
    """One instance of (1). Vectors are contiguous float64 of shape (n,), with lo ≤ 0 ≤ hi."""

    gram: Gram
    p: Array
    epsilon: float
    lo: Array
    hi: Array
    equality: bool

    @cached_property
    def width(self) -> float:
        """Σ(hi − lo), which grows in proportion to C."""
        return float(self.hi.sum() - self.lo.sum())


@dataclass(frozen=True)
class Options:
    """How to solve. The answer depends on `tol` alone, which is LIBSVM's stopping tolerance."""

    tol: float = 1e-3
    solver: str = "auto"
    prove: bool = True
    set_aside: bool = True
    max_iter: int = -1
    deadline: float = math.inf  # on time.monotonic()
    cancel: Event | None = None
    threads: int = 1

    def expired(self) -> bool:
        return time.monotonic() > self.deadline or bool(self.cancel and self.cancel.is_set())


@dataclass(frozen=True, eq=False)
class Start:
    """A neighbour's solution: any vector will do, as a poor one costs only time."""

    a: Array
    width: float  # Σ(hi − lo) of its problem; the ratio of two widths is C/C₀


@dataclass(frozen=True, eq=False)
class Solution:
    """The result of a solve, checked against (2) on every sample."""

    a: Array
    b: float
    width: float
    gap: float
    converged: bool
    timed_out: bool
    iterations: int
    proved: float  # share of the samples that (4) fixed
    set_aside: float  # share that was left out without proof, then checked

    def as_start(self) -> Start:
        return Start(self.a, self.width)
