"""The one way to solve (1): screen, improve working sets, and check (2) on every sample."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rayscreen.compiled.calls import ask, hosted
from rayscreen.compiled.jit import compiled, leaf, part
from rayscreen.compiled.stored import add_rows
from rayscreen.qp import thresholds as tuned
from rayscreen.qp.gram import changes
from rayscreen.qp.optimality import assign, dot, has_expired, has_stalled, make_feasible, measure
from rayscreen.qp.problem import (
    Array,
    Entries,
    Iterate,
    Method,
    Options,
    Problem,
    Progress,
    Solution,
    Start,
    Terms,
    new_progress,
)
from rayscreen.qp.screening import Point, feature_norms, held_norms, is_promising, screen
from rayscreen.qp.smo import Subproblem
from rayscreen.qp.working_set import plan_round, solve_block

# What the loop asks of Python, if it does not hold Q's entries. `has_expired` asks for task 0.
_START, _MULTIPLY, _NORMS, _IMPROVE = 1, 2, 3, 4
_NO_MATRIX, _NO_VECTOR = np.empty((0, 0), np.float32), np.empty(0)


class Settings(NamedTuple):
    """The options as the loop takes them."""

    tol: float
    max_iter: int
    prove: bool
    set_aside: bool
    patience: int = tuned.PATIENCE
    drops_poor_starts: bool = True

    @staticmethod
    def of(options: Options, *further: Any) -> "Settings":
        return Settings(options.tol, options.max_iter, options.prove, options.set_aside, *further)


class Vectors(NamedTuple):
    """A solve's own. At first `a` and `guide` are the neighbour's, and the box is a proved one."""

    a: Array
    residual: Array
    used: Array
    guide: Array  # the best estimate of the optimal residual
    lo: Array
    hi: Array
    norms: Array  # of (4)


def solve(
    problem: Problem, options: Options, start: Start | None = None, known: Problem | None = None
) -> Solution:
    """Solve `problem`, from a neighbour's solution if there is one.

    `known` is the same problem in a narrower box that is already proved. Neither it nor `start`
    can change the answer: (2) is checked on every sample, in the full box.
    """
    n, box, progress = len(problem.p), known or problem, new_progress()
    own = np.empty(n), np.empty(n), np.zeros(n, np.bool_), np.empty(n)
    vectors = Vectors(*own, box.lo.copy(), box.hi.copy(), np.empty(n))
    growth = 0.0 if start is None else problem.width / start.width
    if start is not None:
        _put_start(start, vectors, progress)
    if options.expired():
        progress["timed_out"] = True
    entries = problem.gram.entries(options.tol) if is_compiled_whole(options) else None
    host = None if entries else _Host(problem, options, vectors, progress)
    if host is None:
        serve, settings = options.allows, Settings.of(options)
    else:
        serve, entries = host.serve, host.entries
        settings = Settings.of(options, host.method.patience, problem.gram.drops_poor_starts)
    hosted(run, serve, problem.terms, entries, vectors, growth, settings, progress)
    b, gap, converged, timed_out, steps, proved, set_aside = progress.item()[:7]
    outcome = gap, converged, timed_out, steps, proved, set_aside
    w = None if host is None else host.w
    return Solution(vectors.a, b, vectors.residual, problem.width, *outcome, w)


def is_compiled_whole(options: Options) -> bool:
    """Whether a solve with these options needs no Python, if its matrix is stored."""
    return options.solver == "auto" and options.set_aside


def _put_start(start: Start, vectors: Vectors, progress: Progress) -> None:
    vectors.a[:] = start.a
    if start.residual is not None:
        vectors.guide[:], progress["guided"] = start.residual, True


class _Host:
    """Does the loop's work with a Q that it does not hold, or by another inner solver."""

    def __init__(
        self, problem: Problem, options: Options, vectors: Vectors, progress: Progress
    ) -> None:
        self.problem, self.options, self.vectors, self.progress = (
            problem,
            options,
            vectors,
            progress,
        )
        self.method, gram = _method(problem, options), problem.gram
        traits = gram.diagonal, 1.0, float(gram.roundoff), gram.noise
        product = _NO_VECTOR, np.empty(len(problem.p)), _NO_VECTOR
        self.entries = Entries(_NO_MATRIX, *traits, *product, _NO_MATRIX, _NO_MATRIX)
        self.w: Array | None = None
        self._screened, self._narrowed = problem, -1

    def serve(self, task: int) -> bool:
        problem, options, vectors, progress = (
            self.problem,
            self.options,
            self.vectors,
            self.progress,
        )
        if task == _MULTIPLY:
            self.entries.product[:], self.w = problem.gram.outputs(problem, vectors.a, options.tol)
        elif task == _NORMS:
            vectors.norms[:] = feature_norms(problem)
        elif task == _START:
            if (start := _subsampled_start(problem, options)) is not None:
                _put_start(start, vectors, progress)
        elif task == _IMPROVE:
            if self._narrowed != progress["narrowed"]:
                self._screened = replace(problem, lo=vectors.lo, hi=vectors.hi)
                self._narrowed = progress["narrowed"]
            point = Iterate(vectors.a, vectors.used, vectors.residual, vectors.guide, progress)
            self.method.improve(self._screened, point, options)
        else:
            return not options.expired()
        return True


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


@compiled
def run(
    host: int,
    terms: Terms,
    entries: Entries,
    vectors: Vectors,
    growth: float,
    settings: Settings,
    progress: Progress,
) -> None:
    """The rounds of a solve. `growth` is C/C₀, or 0 without a neighbour."""
    p, _, _, epsilon, equality = terms
    a, residual, used, guide, lo, hi, _ = vectors
    n, tol, prove, is_held = len(p), settings.tol, settings.prove, len(entries.matrix) > 0
    box = Terms(p, lo, hi, epsilon, equality)
    most = max(tuned.MOST_STEPS, tuned.MOST_STEPS_A_ROW * n)
    progress.limit = settings.max_iter if settings.max_iter >= 0 else most
    if growth:
        growth = _rescale(a, growth, terms.lo, terms.hi)
        make_feasible(a, lo, hi, equality, 0.0)
        _check(host, terms, entries, vectors, tol, progress)
        gain, length = _objective_terms(terms, a, entries.product)
        # The objective may want a small fraction of the start, as after a long jump in γ.
        is_poor = gain < tuned.POOR_START * length and progress.violation > tol
        growth = 0.0 if is_poor and settings.drops_poor_starts else growth
    if not growth:
        growth, progress.guided = 1.0, False
        for i in range(n):
            a[i] = 0.0
        if not is_held:
            ask(host, _START)
        make_feasible(a, lo, hi, equality, 0.0)
        _check(host, terms, entries, vectors, tol, progress)
    for _ in range(tuned.MOST_ROUNDS + n):
        work = n * tuned.round_steps(n) / 8 if is_held else np.inf
        if not progress.violation > tol or has_expired(host, progress, work):
            break
        gain, length = _objective_terms(terms, a, entries.product)
        if progress.steps >= progress.limit or progress.violation == np.inf:
            break
        if has_stalled(
            progress, progress.violation, length / 2 - gain, settings.patience, np.bool_(True)
        ):
            break
        due = prove and (progress.steps == 0 or progress.is_costly)
        if due and _screen(host, box, entries, vectors, growth, progress):
            make_feasible(a, lo, hi, equality, 0.0)
            _check(host, terms, entries, vectors, tol, progress)
            if progress.violation <= tol:
                break
        # A proof is about the exact optimum; a point near it may still need a fixed sample.
        if measure(a, residual, lo, hi, epsilon, equality)[0] <= tol:
            assign(lo, terms.lo)
            assign(hi, terms.hi)
            prove, progress.narrowed = False, progress.narrowed + 1
        before = progress.steps
        if is_held:
            plan = plan_round(box, a, guide, entries.typical, tol, progress)
            block = Subproblem(entries.matrix, residual, a, lo, hi, epsilon, equality)
            solve_block(host, block, guide, used, entries, plan, settings.set_aside, progress)
        else:
            ask(host, _IMPROVE)
        progress.steps, progress.guided, growth = max(progress.steps, before + 1), False, 1.0
        _check(host, terms, entries, vectors, tol, progress)
    _conclude(terms, vectors, entries.noise, settings, progress)


@part
def _check(
    host: int, terms: Terms, entries: Entries, vectors: Vectors, tol: float, progress: Progress
) -> None:
    """Check (2) on every sample, in the full box."""
    p, lo, hi, epsilon, equality = terms
    a, residual, product = vectors.a, vectors.residual, entries.product
    if len(entries.matrix):
        harmless = tol / (entries.roundoff * entries.typical)
        rows, weights = changes(a, entries.last, product, entries.summed, harmless)
        add_rows(entries.matrix, rows, weights, product)
    elif not ask(host, _MULTIPLY):
        progress.violation = np.inf
        return
    for i in range(len(a)):
        residual[i] = p[i] - product[i]
    progress.violation, progress.b, progress.gap, _ = measure(
        a, residual, lo, hi, epsilon, equality
    )
    for i in range(len(a)):
        residual[i] -= progress.b
    if not progress.guided:  # a neighbour's own is far nearer than its rescaled solution's
        assign(vectors.guide, residual)


@leaf
def _objective_terms(terms: Terms, a: Array, product: Array) -> tuple[float, float]:
    """pᵀa − ε‖a‖₁ and aᵀQa."""
    gain = 0.0
    for i in range(len(a)):
        gain += a[i] * terms.p[i] - terms.epsilon * abs(a[i])
    return gain, dot(a, product)


@part
def _screen(
    host: int, box: Terms, entries: Entries, vectors: Vectors, growth: float, progress: Progress
) -> bool:
    """Narrow the box by (3) and (4), with a₀ = a/growth. Returns whether `a` is now outside it."""
    a, norms, n = vectors.a, vectors.norms, len(vectors.a)
    point = Point(a, entries.product)
    if not is_promising(box, point, vectors.guide, growth):
        return False
    if len(entries.matrix):
        norms = held_norms(entries, box.equality)
    elif not ask(host, _NORMS):
        return False
    neighbour, outside = Point(np.empty(n), np.empty(n)), False
    for i in range(n):
        neighbour.a[i], neighbour.product[i] = a[i] / growth, point.product[i] / growth
    screen(box, neighbour, point, norms, entries.diagonal, entries.roundoff)
    progress.narrowed += 1
    for i in range(n):
        outside |= (a[i] < box.lo[i]) | (a[i] > box.hi[i])
    return outside


@leaf
def _conclude(
    terms: Terms, vectors: Vectors, noise: float, settings: Settings, progress: Progress
) -> None:
    n, proved, unused, scale = len(terms.p), 0, 0, 0.0
    for i in range(n):
        is_fixed = vectors.lo[i] == vectors.hi[i]
        proved += is_fixed & (terms.lo[i] < terms.hi[i])
        unused += not (is_fixed | vectors.used[i])
        scale = max(scale, abs(terms.p[i]))
    progress.proved, progress.set_aside = proved / n, settings.set_aside * unused / n
    # Where Qa is mostly rounding error, (2) can hold by chance.
    noise *= math.sqrt(dot(vectors.a, vectors.a))
    is_noise = noise > tuned.NOISE_TOLS * settings.tol and noise > tuned.NOISE_SHARE * scale
    progress.converged = progress.violation <= settings.tol and not is_noise
    progress.timed_out &= progress.violation > settings.tol
    progress.gap = max(progress.gap, 0.0)


def _method(problem: Problem, options: Options) -> Method:
    if options.solver == "cvxopt":
        from rayscreen.qp.interior import CvxoptMethod  # cvxopt is slow to import

        return CvxoptMethod()
    return problem.gram.method(options.tol)


@leaf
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
