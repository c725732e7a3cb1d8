"""The linear path, judged by the duality gap and by cvxopt on the primal."""

import tracemalloc

import cvxopt
import numpy as np
import pytest
from scipy import sparse

from rayscreen.qp import newton, thresholds
from rayscreen.qp.linear import FactorGram, solve_factored
from rayscreen.qp.problem import Options, Problem

EPSILON = 0.1


def features(kind, rng):
    Z = rng.normal(size=(120, 6))
    return {
        "plain": Z,
        "unscaled": (Z + 3) * 10.0 ** np.arange(-2, 4),
        "collinear": np.column_stack([Z, Z[:, 0] - Z[:, 1], np.ones(120), np.zeros(120)]),
        "duplicated": np.tile(Z[:20], (6, 1)),
        "many": rng.normal(size=(120, 60)),
        "wide": np.tile(rng.normal(size=(30, 200)), (2, 1)),
        "sparse": sparse.random_array((120, 300), density=0.01, rng=rng, format="csr"),
        "sparse and tall": sparse.random_array((200, 50), density=0.1, rng=rng, format="csr"),
    }[kind]


KINDS = [
    "plain",
    "unscaled",
    "collinear",
    "duplicated",
    "many",
    "wide",
    "sparse",
    "sparse and tall",
]


def regression(kind, C, equality):
    rng = np.random.default_rng(1)
    Z = features(kind, rng)
    signal = Z @ rng.normal(size=Z.shape[1])
    y = signal / signal.std() + 0.5 * rng.normal(size=Z.shape[0])
    bound = C * rng.uniform(0.5, 2, len(y))
    return Problem(FactorGram(Z), y, EPSILON, -bound, bound, equality)


def violation(problem, a, tol):
    """(2), written out apart from the solver's own check."""
    r = problem.p - problem.gram.Z @ problem.gram.outputs(problem, a, tol)[1]
    least_b = max((r - np.where(a < 0, -EPSILON, EPSILON))[a < problem.hi], default=-np.inf)
    most_b = min((r + np.where(a > 0, -EPSILON, EPSILON))[a > problem.lo], default=np.inf)
    return least_b - most_b if problem.equality else 2 * max(least_b, -most_b)


def assert_feasible(problem, a, total=0.0):
    assert (problem.lo <= a).all() and (a <= problem.hi).all()
    if problem.equality:
        assert abs(a.sum() - total) <= 1e-13 * np.abs(a).sum()


def primal_optimum(problem):
    """The least ½‖w‖² + Σ Cᵢ max(0, |yᵢ − zᵢ·w − b| − ε), divided by the mean C."""
    Z, n = problem.gram.Z, len(problem.p)
    Z = np.column_stack([Z, np.ones(n)]) if problem.equality else Z
    k, unit, eye = Z.shape[1], problem.hi.mean(), np.eye(n)
    curvature = np.zeros(k + n)
    curvature[: problem.gram.Z.shape[1]] = 1 / unit
    terms = (
        np.diag(curvature),
        np.r_[np.zeros(k), problem.hi / unit],
        np.block([[-Z, -eye], [Z, -eye], [0 * Z, -eye]]),
        np.r_[EPSILON - problem.p, EPSILON + problem.p, np.zeros(n)],
    )
    options = {"show_progress": False, "abstol": 1e-9, "reltol": 1e-9}
    return cvxopt.solvers.qp(*map(cvxopt.matrix, terms), options=options)["primal objective"]


@pytest.mark.parametrize("equality", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_converges_for_every_C(kind, equality):
    for C in 10.0 ** np.arange(-8, 9, 4):
        problem = regression(kind, C, equality)
        a, _ = solve_factored(problem.gram.Z, problem, np.zeros_like(problem.p), Options())
        assert_feasible(problem, a)
        assert a.any()
        assert violation(problem, a, 1e-3) <= 1e-3, C


@pytest.mark.parametrize("equality", [True, False])
@pytest.mark.parametrize(("kind", "C"), [("plain", 1.0), ("many", 0.1), ("unscaled", 1e8)])
def test_the_weights_reach_the_optimum_of_the_primal(kind, C, equality):
    problem = regression(kind, C, equality)
    a, _ = solve_factored(problem.gram.Z, problem, np.zeros_like(problem.p), Options(tol=1e-7))
    w = problem.gram.outputs(problem, a, 1e-7)[1]
    r = problem.p - problem.gram.Z @ w
    intercepts = np.r_[r - EPSILON, r + EPSILON] if equality else np.zeros(1)
    loss = (np.maximum(np.abs(r - intercepts[:, None]) - EPSILON, 0) @ problem.hi).min()
    assert (w @ w / 2 + loss) / problem.hi.mean() == pytest.approx(primal_optimum(problem), 1e-6)


@pytest.mark.parametrize("kind", ["plain", "sparse"])
def test_keeps_the_sum_of_its_start_and_pinned_variables(kind):
    problem = regression(kind, 1.0, True)
    start = np.random.default_rng(2).uniform(0, 0.4, len(problem.p))
    problem.lo[:10] = problem.hi[:10] = start[:10]
    a, _ = solve_factored(problem.gram.Z, problem, start.copy(), Options(tol=1e-6))
    assert_feasible(problem, a, start.sum())
    assert violation(problem, a, 1e-6) <= 1e-6


@pytest.mark.parametrize("kind", ["plain", "sparse"])
def test_stops_at_its_limits_with_a_feasible_point(kind):
    problem = regression(kind, 100.0, True)
    start = np.zeros_like(problem.p)
    a, iterations = solve_factored(problem.gram.Z, problem, start, Options(max_iter=3))
    assert iterations == 3 and violation(problem, a, 1e-3) > 1e-3
    assert_feasible(problem, a)
    assert solve_factored(problem.gram.Z, problem, start, Options(deadline=0.0))[1] == 0


def test_an_unreachable_tolerance_ends_at_the_best_point():
    problem = regression("plain", 1.0, True)
    a, _ = solve_factored(problem.gram.Z, problem, np.zeros_like(problem.p), Options(tol=1e-30))
    assert violation(problem, a, 1e-9) <= 1e-9


def test_conjugate_gradients_solve_a_large_newton_system():
    rng = np.random.default_rng(3)
    size = thresholds.LARGEST_SYSTEM + 1
    free = sparse.random_array((size, size + 9), density=0.002, rng=rng, format="csr")
    gradient, missing, sigma = rng.normal(size=size + 9), 0.7, 5.0
    dw, db = newton.newton_step(free, sigma, gradient, missing)
    change = sigma * (free @ dw + db)
    np.testing.assert_allclose(dw + change @ free, -gradient, atol=1e-4)
    assert change.sum() == pytest.approx(-missing)


def test_memory_follows_the_rows_and_not_their_square():
    rng = np.random.default_rng(4)
    Z, ones = rng.normal(size=(200_000, 5)), np.ones(200_000)
    problem = Problem(FactorGram(Z), Z[:, 0] + rng.normal(size=len(Z)), EPSILON, -ones, ones, True)
    tracemalloc.start()
    a, _ = solve_factored(problem.gram.Z, problem, 0 * ones, Options())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert violation(problem, a, 1e-3) <= 1e-3
    assert peak < 8 * Z.nbytes


@pytest.mark.parametrize("kind", ["plain", "sparse"])
def test_the_gram_is_the_product_of_its_factor(kind):
    Z = features(kind, np.random.default_rng(5))
    Q, gram, rows = sparse.csr_array(Z @ Z.T).toarray(), FactorGram(Z), np.array([7, 3, 50])
    np.testing.assert_allclose(gram.diagonal, Q.diagonal())
    np.testing.assert_allclose(gram.times(Q[0]), Q @ Q[0])
    np.testing.assert_allclose(gram.block(rows), Q[np.ix_(rows, rows)])
    np.testing.assert_allclose(gram.restrict(rows).diagonal, Q.diagonal()[rows])
