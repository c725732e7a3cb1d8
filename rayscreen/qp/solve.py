"""The one way to solve (1): screen, improve working sets, and check (2) on every sample."""

import math
from dataclasses import replace
from typing import Protocol

import numpy as np

from rayscreen.compiled.jit import brief
from rayscreen.qp.gram import KernelGram, MatrixGram
from rayscreen.qp.linear import FactorGram
from rayscreen.qp.optimality import check, make_feasible
from rayscreen.qp.problem import Array, Gram, Iterate, Options, Problem, Solution, Start
from rayscreen.qp.reduced import CvxoptMethod, FactorMethod
from rayscreen.qp.screening import Point, feature_norms, is_promising, screen
from rayscreen.qp.working_set import BlockMethod

_PART = 4


class Method(Protocol):
    """An inner solver. It sees the screened problem, and knows nothing of how it came about."""

    patience: int  # rounds without progress before the solve gives up
    is_costly: bool  # whether its last round dwarfed the cost of screening again

    def improve(self, problem: Problem, point: Iterate, options: Options) -> int:
        """Improve `point.a`, keeping it feasible, and return the steps taken."""


def solve(
    problem: Problem, options: Options, start: Start | None = None, known: Problem | None = None
) -> Solution:
    """Solve `problem`, from a neighbour's solution if there is one.

    `known` is the same problem in a narrower box that is already proved. Neither it nor `start`
    can change the answer: (2) is checked on every sample, in the full box.
    """
    if start is not None:
        warm = _Solve(problem, options, start, known or problem)
        if not warm.is_worse_than_cold():
            return warm.run()
    return _Solve(problem, options, _rehearsal(problem, options), known or problem).run()


def _rehearsal(problem: Problem, options: Options) -> Start | None:
    """A start for a large cold problem, from the same problem on a random part of its samples.

    It puts most samples in their final state at once, so their rows are computed only once. That
    fails if much of the part's support is free.
    """
    gram, n = problem.gram, len(problem.p)
    if not (isinstance(gram, KernelGram) and gram.is_untouched and options.solver == "auto"):
        return None
    rows = np.sort(np.random.default_rng(0).choice(n, n // _PART, replace=False))
    lo, hi = _PART * problem.lo[rows], _PART * problem.hi[rows]
    part = replace(problem, gram=gram.restrict(rows), p=problem.p[rows], lo=lo, hi=hi)
    rough = solve(part, replace(options, tol=max(options.tol, 0.1 * float(part.p.std()))))
    free = np.count_nonzero((lo < rough.a) & (rough.a < hi) & (rough.a != 0))
    if not rough.converged or 3 * free > np.count_nonzero(rough.a):
        return None
    a = np.zeros(n)
    a[rows] = rough.a
    residual = problem.p - gram.times(a) - rough.b
    edge = problem.epsilon
    a = np.select([residual > edge, residual < -edge], [problem.hi, problem.lo])
    a[rows] = rough.a / _PART
    return Start(a, problem.width, residual)


def polished(problem: Problem, options: Options, solution: Solution) -> Solution:
    """The solution taken to full precision if that is quick, as it is up to `TINY` samples.

    A weight then equals repeated rows to rounding error, as scikit-learn expects of an estimator.
    """
    tol = 1e-11 * float(np.abs(problem.p).max())
    if not (solution.converged and options.max_iter < 0 and 0 < tol < options.tol):
        return solution
    limit = 50 if isinstance(problem.gram, FactorGram) else 5000  # Newton steps, or pair steps
    exact = solve(problem, replace(options, tol=tol, max_iter=limit), solution.as_start())
    if not exact.converged:
        return solution
    steps = solution.iterations + exact.iterations
    return replace(exact, iterations=steps, proved=solution.proved, set_aside=solution.set_aside)


class _Solve:
    def __init__(
        self, problem: Problem, options: Options, start: Start | None, screened: Problem
    ) -> None:
        n = len(problem.p)
        self.problem, self.screened, self.options = problem, screened, options
        self.method, self.prove = _method(problem.gram, options), options.prove
        self.a, self.guide, self.growth = _warm_start(problem, start)
        self.used, self.steps = np.zeros(n, np.bool_), 0
        self.limit = options.max_iter if options.max_iter >= 0 else max(2 * 10**7, 1000 * n)
        self._enter_box()

    def run(self) -> Solution:
        progress = _Progress(self.method.patience, 1000 + len(self.a))
        while self.state.violation > self.options.tol:
            if self.options.expired():
                return self._solution(timed_out=True)
            if self.steps >= self.limit or progress.stalled(self):
                break
            self._screen()
            if self.state.violation <= self.options.tol:
                break
            point = Iterate(
                self.a,
                self.used,
                self.residual,
                guide=self.estimate,
                guided=self.guide is not None,
                violation=self.state.violation,
                steps_left=self.limit - self.steps,
            )
            self.steps += max(1, self.method.improve(self.screened, point, self.options))
            self.guide, self.growth = None, 1.0
            self._check()
        return self._solution(timed_out=False)

    def is_worse_than_cold(self) -> bool:
        """Whether the objective wants a small fraction of the start, as after a long jump in γ."""
        problem, a = self.problem, self.a
        if not isinstance(problem.gram, MatrixGram) or self.state.violation <= self.options.tol:
            return False
        return 22 * (a @ problem.p - problem.epsilon * np.abs(a).sum()) < a @ self.product

    @property
    def estimate(self) -> Array:
        """Of the optimal residual. A neighbour's own is far nearer than its rescaled solution's."""
        return self.residual if self.guide is None else self.guide

    def _enter_box(self) -> None:
        make_feasible(self.a, self.screened.lo, self.screened.hi, self.problem.equality, 0.0)
        self._check()

    def _check(self) -> None:
        """Check (2) on every sample, in the full box."""
        problem, gram = self.problem, self.problem.gram
        self.w = None
        if isinstance(gram, FactorGram):
            self.w = gram.weights(problem, self.a, self.options.tol)
            self.product = gram.Z @ self.w
        else:
            self.product = gram.times(self.a)
        self.residual = problem.p - self.product
        self.state = check(problem, self.a, self.residual)
        self.residual -= self.state.b

    def _screen(self) -> None:
        """Narrow the box by (3) and (4), with a₀ the neighbour at first and then the iterate."""
        a, growth, point = self.a, self.growth, Point(self.a, self.product)
        due = self.prove and (self.steps == 0 or self.method.is_costly)
        if due and is_promising(self.screened, point, self.estimate, growth):
            neighbour = Point(a / growth, self.product / growth)
            box = screen(self.screened, neighbour, point, feature_norms(self.problem))
            self.screened = box
            if ((a < box.lo) | (a > box.hi)).any():
                self._enter_box()
        if self.screened is not self.problem:
            # A proof is about the exact optimum; a point near it may still need a fixed sample.
            within = check(self.screened, a, self.residual).violation
            if within <= self.options.tol < self.state.violation:
                self.screened, self.prove = self.problem, False

    def _is_noise(self) -> bool:
        """Whether Qa is mostly rounding error, on which (2) can hold by chance."""
        gram = self.problem.gram
        if not isinstance(gram, MatrixGram):
            return False
        noise = gram.unit * gram.typical * math.sqrt(self.a @ self.a)
        return noise > 10 * self.options.tol and noise > 0.01 * np.abs(self.problem.p).max()

    def _solution(self, timed_out: bool) -> Solution:
        n, unproved = len(self.a), self.screened.unfixed
        proved = len(self.problem.unfixed) - len(unproved)
        unused = len(unproved) - np.count_nonzero(self.used[unproved])
        return Solution(
            a=self.a,
            b=self.state.b,
            residual=self.residual,
            width=self.problem.width,
            gap=max(self.state.gap, 0.0),
            converged=self.state.violation <= self.options.tol and not self._is_noise(),
            timed_out=timed_out,
            iterations=self.steps,
            proved=proved / n,
            set_aside=unused / n if self.options.set_aside else 0.0,
            w=self.w,
        )


def _method(gram: Gram, options: Options) -> Method:
    if options.solver == "cvxopt":
        return CvxoptMethod()
    return BlockMethod(gram, options.tol) if isinstance(gram, MatrixGram) else FactorMethod()


def _warm_start(problem: Problem, start: Start | None) -> tuple[Array, Array | None, float]:
    """The neighbour's solution times C/C₀, its residuals, and the factor used."""
    if start is None:
        return np.zeros(len(problem.p)), None, 1.0
    a = start.a.copy()
    growth = _rescale(a, problem.width / start.width, problem.lo, problem.hi)
    return a, None if start.residual is None else start.residual.copy(), growth


@brief
def _rescale(a: Array, growth: float, lo: Array, hi: Array) -> float:
    bound = support = 0
    for i in range(len(a)):
        reach = (1 + 1e-12) * growth * a[i]
        support += a[i] != 0
        bound += (reach > hi[i]) | (reach < lo[i])
    # Where the box hardly binds, a wider one changes little, so scaling would overshoot.
    growth = 1.0 if growth > 1 and 10 * bound < support else growth
    for i in range(len(a)):
        a[i] *= growth
    return growth


class _Progress:
    """Ends a solve in which neither the objective nor the violation falls any more."""

    def __init__(self, patience: int, rounds: int) -> None:
        self.patience, self.rounds_left, self.idle = patience, rounds, 0
        self.objective = self.violation = math.inf

    def stalled(self, solve: _Solve) -> bool:
        problem, a, product, state = solve.problem, solve.a, solve.product, solve.state
        self.rounds_left -= 1
        self.idle += 1
        if state.violation < 0.9 * self.violation:
            self.violation, self.idle = state.violation, 0
        else:
            objective = a @ (product / 2 - problem.p) + problem.epsilon * np.abs(a).sum()
            if objective < self.objective - 1e-12 * abs(objective):
                self.objective, self.idle = objective, 0
        return self.idle > self.patience or self.rounds_left < 0 or state.violation == math.inf
