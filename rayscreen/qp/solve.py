"""The one way to solve (1): screen, improve working sets, and check (2) on every sample."""

import math
from dataclasses import replace

import numpy as np

from rayscreen.compiled.jit import brief
from rayscreen.qp import thresholds as tuned
from rayscreen.qp.optimality import Stall, check, make_feasible
from rayscreen.qp.problem import Array, Iterate, Method, Options, Problem, Solution, Start
from rayscreen.qp.screening import Point, feature_norms, is_promising, screen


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
    return _Solve(problem, options, _subsampled_start(problem, options), known or problem).run()


def _subsampled_start(problem: Problem, options: Options) -> Start | None:
    """A start for a large cold problem, from the same problem on a random part of its samples.

    It puts most samples in their final state at once, so their rows are computed only once. That
    fails if much of the part's support is free.
    """
    subsample = problem.gram.subsample() if options.solver == "auto" else None
    if subsample is None:
        return None
    rows, gram = subsample
    lo, hi = tuned.SUBSAMPLE * problem.lo[rows], tuned.SUBSAMPLE * problem.hi[rows]
    part = replace(problem, gram=gram, p=problem.p[rows], lo=lo, hi=hi)
    tol = max(options.tol, tuned.SUBSAMPLE_TOL * float(part.p.std()))
    rough = solve(part, replace(options, tol=tol))
    free = np.count_nonzero((lo < rough.a) & (rough.a < hi) & (rough.a != 0))
    if not rough.converged or free > tuned.SUBSAMPLE_MOST_FREE * np.count_nonzero(rough.a):
        return None
    a = np.zeros(len(problem.p))
    a[rows] = rough.a
    residual = problem.p - problem.gram.times(a) - rough.b
    edge = problem.epsilon
    a = np.select([residual > edge, residual < -edge], [problem.hi, problem.lo])
    a[rows] = rough.a / tuned.SUBSAMPLE
    return Start(a, problem.width, residual)


def polished(problem: Problem, options: Options, solution: Solution) -> Solution:
    """The solution taken to full precision if that is quick, as it is up to `TINY` samples.

    A weight then equals repeated rows to rounding error, as scikit-learn expects of an estimator.
    """
    tol = 1e-11 * float(np.abs(problem.p).max())
    if not (solution.converged and options.max_iter < 0 and 0 < tol < options.tol):
        return solution
    finer = replace(options, tol=tol, max_iter=problem.gram.polish_steps)
    exact = solve(problem, finer, solution.as_start())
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
        self.method, self.prove = _method(problem, options), options.prove
        self.a, self.guide, self.growth = _warm_start(problem, start)
        self.used, self.steps = np.zeros(n, np.bool_), 0
        most = max(tuned.MOST_STEPS, tuned.MOST_STEPS_A_ROW * n)
        self.limit = options.max_iter if options.max_iter >= 0 else most
        self._enter_box()

    def run(self) -> Solution:
        stall, tol = Stall(self.method.patience), self.options.tol
        for _ in range(tuned.MOST_ROUNDS + len(self.a)):
            if not self.state.violation > tol:
                break
            if self.options.expired():
                return self._solution(timed_out=True)
            hopeless = self.steps >= self.limit or self.state.violation == math.inf
            if hopeless or stall.after(self.state.violation, self._objective):
                break
            self._screen()
            if self.state.violation <= tol:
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
        if not problem.gram.drops_poor_starts or self.state.violation <= self.options.tol:
            return False
        gain = a @ problem.p - problem.epsilon * np.abs(a).sum()
        return gain < tuned.POOR_START * (a @ self.product)

    def _objective(self) -> float:
        problem, a = self.problem, self.a
        return a @ (self.product / 2 - problem.p) + problem.epsilon * np.abs(a).sum()

    @property
    def estimate(self) -> Array:
        """Of the optimal residual. A neighbour's own is far nearer than its rescaled solution's."""
        return self.residual if self.guide is None else self.guide

    def _enter_box(self) -> None:
        make_feasible(self.a, self.screened.lo, self.screened.hi, self.problem.equality, 0.0)
        self._check()

    def _check(self) -> None:
        """Check (2) on every sample, in the full box."""
        problem = self.problem
        self.product, self.w = problem.gram.outputs(problem, self.a, self.options.tol)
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
        noise, scale = self.problem.gram.noise(self.a), self.problem.p
        return noise > tuned.NOISE_TOLS * self.options.tol and bool(
            noise > tuned.NOISE_SHARE * np.abs(scale).max()
        )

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


def _method(problem: Problem, options: Options) -> Method:
    if options.solver == "cvxopt":
        from rayscreen.qp.interior import CvxoptMethod  # cvxopt is slow to import

        return CvxoptMethod()
    return problem.gram.method(options.tol)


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
    growth = 1.0 if growth > 1 and bound < tuned.BINDING_BOX * support else growth
    for i in range(len(a)):
        a[i] *= growth
    return growth
