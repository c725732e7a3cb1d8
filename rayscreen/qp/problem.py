"""Problem (1) and what goes into and comes out of a solve.

    minimise ½ aᵀQa − pᵀa + ε‖a‖₁   subject to   lo ≤ a ≤ hi,  and optionally  Σa = 0

Equation numbers refer to docs/maths.md.
"""

import math
from dataclasses import dataclass, field
from threading import Event
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from rayscreen.system import clock

Array = NDArray[Any]


class Gram(Protocol):
    """A positive semidefinite Q, which need not be stored."""

    polish_steps: int  # the most steps worth spending on full precision
    drops_poor_starts: bool  # whether its method does better from zero than from a poor start

    @property
    def diagonal(self) -> Array:
        """Qᵢᵢ, shape (n,)."""

    @property
    def roundoff(self) -> float:
        """The error of an entry, relative to √(QᵢᵢQⱼⱼ)."""

    def times(self, a: Array) -> Array:
        """Qa, shape (n,), at a cost that follows the non-zero entries of `a`."""

    def mean_row(self, rows: Array) -> Array:
        """The mean of Q[rows], shape (n,)."""

    def block(self, rows: Array) -> Array:
        """Q[rows][:, rows] in float64."""

    def outputs(self, problem: "Problem", a: Array, tol: float) -> tuple[Array, Array | None]:
        """Qa as (2) is checked on it at `tol`, and the w behind it if Q = ZZᵀ."""

    def noise(self, a: Array) -> float:
        """The rounding error left in those outputs."""

    def method(self, tol: float) -> "Method":
        """The inner solver that suits this Q, for one solve to `tol`."""

    def subsample(self) -> "tuple[Array, Gram] | None":
        """Random rows and their Q, if solving them first would pay. Use it before this one."""


class Method(Protocol):
    """An inner solver. It sees the screened problem, and knows nothing of how it came about."""

    patience: int  # rounds without progress before the solve gives up
    is_costly: bool  # whether its last round dwarfed the cost of screening again

    def improve(self, problem: "Problem", point: "Iterate", options: "Options") -> int:
        """Improve `point.a`, keeping it feasible, and return the steps taken."""


@dataclass(frozen=True, eq=False)
class Problem:
    """One instance of (1). Vectors are contiguous float64 of shape (n,).

    A model gives lo ≤ 0 ≤ hi. Screening narrows the box, down to lo = hi for a fixed sample.
    """

    gram: Gram
    p: Array
    epsilon: float
    lo: Array
    hi: Array
    equality: bool
    width: float = field(init=False)  # Σ(hi − lo), which grows in proportion to C
    unfixed: Array = field(init=False)

    def __post_init__(self) -> None:
        room = self.hi - self.lo
        object.__setattr__(self, "width", float(np.add.reduce(room)))
        object.__setattr__(self, "unfixed", room.nonzero()[0])


@dataclass(frozen=True)
class Options:
    """How to solve. The answer depends on `tol` alone, which is LIBSVM's stopping tolerance."""

    tol: float = 1e-3
    solver: str = "auto"
    prove: bool = True
    set_aside: bool = True
    max_iter: int = -1
    deadline: float = math.inf  # on clock.now()
    cancel: Event | None = None

    def expired(self) -> bool:
        return clock.now() > self.deadline or bool(self.cancel and self.cancel.is_set())


@dataclass(frozen=True, eq=False)
class Start:
    """A neighbour's solution: any vector will do, as a poor one costs only time."""

    a: Array
    width: float  # of its problem; the ratio of two widths is C/C₀
    residual: Array | None = None  # its own r, which tells who will be near the tube's edge

    @property
    def nbytes(self) -> int:
        return self.a.nbytes + (0 if self.residual is None else self.residual.nbytes)


@dataclass(eq=False)
class Iterate:
    """A solve's feasible point. An inner solver improves `a` and marks the samples it `used`."""

    a: Array
    used: Array
    residual: Array  # p − Qa − b
    guide: Array  # the best estimate of the optimal residual: a neighbour's, if `guided`
    guided: bool
    violation: float
    steps_left: int


@dataclass(frozen=True, eq=False)
class Solution:
    """The result of a solve, checked against (2) on every sample."""

    a: Array
    b: float
    residual: Array
    width: float
    gap: float
    converged: bool
    timed_out: bool
    iterations: int
    proved: float  # share of the samples that (4) fixed
    set_aside: float  # share that no working set held, though unproved
    w: Array | None = None  # Zᵀa, on the linear path

    def as_start(self) -> Start:
        return Start(self.a, self.width, self.residual)
