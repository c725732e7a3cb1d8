"""Problem (1) and what goes into and comes out of a solve.

    minimise ½ aᵀQa − pᵀa + ε‖a‖₁   subject to   lo ≤ a ≤ hi,  and optionally  Σa = 0

Equation numbers refer to docs/maths.md.
"""

import math
from dataclasses import dataclass, field
from threading import Event
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from rayscreen.system import clock
from rayscreen.system.lazy import cached_property

Array = NDArray[Any]


class Entries(NamedTuple):
    """Q as compiled code takes it. If Python computes with it instead, `matrix` has no rows."""

    matrix: Array  # (n, n), perhaps with further columns
    diagonal: Array
    typical: float  # the mean of the diagonal, if `matrix` has rows
    roundoff: float  # as a Gram's
    noise: float
    last: Array  # the vector that was last multiplied
    product: Array  # last @ matrix
    summed: Array  # one number: the squares of all weights that went into `product`
    scratch: Array  # room for a working set's Q
    lines: Array  # room for a Cholesky factor


class Terms(NamedTuple):
    """All of (1) but Q."""

    p: Array
    lo: Array
    hi: Array
    epsilon: float
    equality: bool


# What a solve's parts tell each other, in Python or compiled. It starts as zeros, and its first
# seven fields end up in the Solution.
PROGRESS = np.dtype(
    [
        ("b", float),
        ("gap", float),
        ("converged", bool),
        ("timed_out", bool),
        ("steps", np.int64),
        ("proved", float),
        ("set_aside", float),
        ("violation", float),
        ("limit", np.int64),  # of the steps
        ("guided", bool),  # whether the guide is a neighbour's residual
        ("is_costly", bool),  # whether the last round dwarfed the cost of screening again
        ("narrowed", np.int64),  # how often screening has changed the box
        ("unwatched", float),  # nanoseconds of work since the last look at the deadline
        ("rounds", np.int64),
        ("idle", np.int64),  # rounds that lowered neither of the next two
        ("least_violation", float),
        ("least_objective", float),
        ("admm_failed", bool),
        ("smo_cost", float),  # of the last round
    ],
    align=True,
)
Progress = Any  # one such record


def new_progress() -> Progress:
    return np.zeros(1, PROGRESS)[0]


class Gram(Protocol):
    """A positive semidefinite Q, which need not be stored."""

    polish_steps: int  # the most steps worth spending on full precision
    drops_poor_starts: bool  # whether its method does better from zero than from a poor start
    noise: float  # the rounding error left in `outputs`, over ‖a‖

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

    def entries(self, tol: float) -> "Entries | None":
        """Q for one solve to `tol` that needs no Python, if all of it is in memory."""

    def method(self, tol: float) -> "Method":
        """The inner solver that suits this Q, for one solve to `tol`."""

    def subsample(self) -> "tuple[Array, Gram] | None":
        """Random rows and their Q, if solving them first would pay. Use it before this one."""


class Method(Protocol):
    """An inner solver. It sees the screened problem, and knows nothing of how it came about."""

    patience: int  # rounds without progress before the solve gives up

    def improve(self, problem: "Problem", point: "Iterate", options: "Options") -> None:
        """Improve `point.a`, keeping it feasible, and count the steps in its progress."""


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

    def __post_init__(self) -> None:
        object.__setattr__(self, "width", float(np.add.reduce(self.hi - self.lo)))

    @cached_property
    def unfixed(self) -> Array:
        return (self.hi - self.lo).nonzero()[0]

    @property
    def terms(self) -> Terms:
        return Terms(self.p, self.lo, self.hi, float(self.epsilon), self.equality)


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

    def allows(self, task: int) -> bool:
        """The answer to compiled code that asks whether to go on, its only `task`."""
        return not self.expired()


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
    progress: Progress

    @property
    def guided(self) -> bool:
        return bool(self.progress["guided"])

    @property
    def violation(self) -> float:
        return float(self.progress["violation"])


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
