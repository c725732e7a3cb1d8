import signal
import threading
from dataclasses import replace

import numpy as np
import pytest

from rayscreen.qp.gram import StoredGram
from rayscreen.qp.problem import Options, Problem, Start
from rayscreen.qp.solve import solve
from tests.qp.oracle import instance, objective, points, primal


def assert_optimal(problem, solution):
    a, residual = primal(problem)
    assert solution.converged
    assert (problem.lo <= solution.a).all() and (solution.a <= problem.hi).all()
    assert not problem.equality or abs(solution.a.sum()) < 1e-9 * problem.width
    np.testing.assert_allclose(solution.residual, residual, atol=1e-4)
    assert objective(problem, solution.a) == pytest.approx(objective(problem, a), rel=1e-7)


@pytest.mark.parametrize("solver", ["auto", "cvxopt"])
@pytest.mark.parametrize("equality", [True, False])
@pytest.mark.parametrize("one_sided", [True, False])
@pytest.mark.parametrize("C", [0.3, 500])
def test_matches_the_primal_cold_and_warm(solver, equality, one_sided, C):
    X, y = points(0, 90)
    form = {"equality": equality, "one_sided": one_sided}
    options, problem = Options(tol=1e-7, solver=solver), instance(X, y, C=C, gamma=0.3, **form)
    assert_optimal(problem, solve(problem, options))
    neighbour = solve(instance(X, y, C=C / 3, gamma=0.2, epsilon=0.3, **form), options)
    assert_optimal(problem, solve(problem, options, neighbour.as_start()))


@pytest.mark.parametrize("seed", range(4))
def test_a_senseless_start_costs_only_time(seed):
    random, problem = np.random.default_rng(seed), instance(*points(seed), C=30, gamma=0.3)
    start = Start(100 * random.normal(size=70), random.uniform(1, 1e4), random.normal(size=70))
    assert_optimal(problem, solve(problem, Options(tol=1e-7), start))


def test_a_wrong_proof_cannot_change_the_answer():
    problem = instance(*points(0), C=1, gamma=0.3)
    half = np.arange(70) % 2
    wrong = replace(problem, lo=half * problem.lo, hi=half * problem.hi)
    assert_optimal(problem, solve(problem, Options(tol=1e-7), known=wrong))


@pytest.mark.parametrize("tol", [0.3, 1e-3])
def test_the_gap_bounds_the_distance_from_the_optimum(tol):
    problem = instance(*points(0), C=3, gamma=0.3)
    solution = solve(problem, Options(tol=tol))
    excess = objective(problem, solution.a) - objective(problem, primal(problem)[0])
    assert 0 < excess <= solution.gap <= tol * problem.width


def test_limits_end_a_solve_and_say_so():
    problem, cancel = instance(*points(0), C=100, gamma=0.3), threading.Event()
    cancel.set()
    short = solve(problem, Options(max_iter=5))
    assert (short.converged, short.timed_out, short.iterations) == (False, False, 5)
    for options in (Options(deadline=0.0), Options(cancel=cancel)):
        late = solve(problem, options)
        assert late.timed_out and not late.converged


def test_a_stored_matrix_is_solved_without_python(monkeypatch):
    monkeypatch.setattr(StoredGram, "method", None)
    monkeypatch.setattr(StoredGram, "outputs", None)
    problem = instance(*points(0), C=300, gamma=0.3)
    assert_optimal(problem, solve(problem, Options(tol=1e-7)))


@pytest.mark.parametrize("set_aside", [True, False])  # the latter's rounds are run from Python
def test_a_cancellation_and_ctrl_c_reach_inside_a_solve(set_aside):
    class Later:
        def __init__(self, act):
            self.act, self.looks = act, 0

        def is_set(self):
            self.looks += 1
            return self.looks > 2 and self.act()

    problem = instance(*points(0, 1200), C=1000, gamma=1.0)
    options = Options(tol=1e-9, set_aside=set_aside, cancel=Later(lambda: True))
    late = solve(problem, options)
    assert late.timed_out and not late.converged and late.iterations > 0
    with pytest.raises(KeyboardInterrupt):
        solve(problem, replace(options, cancel=Later(lambda: signal.raise_signal(signal.SIGINT))))


def test_a_product_that_is_only_rounding_error_is_not_converged():
    p, bound = np.array([1.0, -1.0]), np.ones(2)
    problem = Problem(StoredGram(np.full((2, 2), 1e24)), p, 0.0, -bound, bound, True)
    solution = solve(problem, Options(), Start(p, problem.width))
    assert solution.gap == 0 and not solution.converged


def test_a_tolerance_beyond_float64_ends_unconverged():
    solution = solve(instance(*points(0), C=100, gamma=0.3), Options(tol=1e-30))
    assert not solution.converged and solution.gap < 1e-6


@pytest.mark.parametrize("equality", [True, False])
def test_an_indefinite_matrix_ends_at_a_feasible_point(equality):
    random = np.random.default_rng(0)
    half, bound = random.normal(size=(60, 60)), np.full(60, 1e3)
    gram = StoredGram(half + half.T + 5 * np.eye(60))
    problem = Problem(gram, random.normal(size=60), 0.1, -bound, bound, equality)
    solution = solve(problem, Options())
    assert np.abs(solution.a).max() <= 1e3 and objective(problem, solution.a) < 0


def test_a_start_far_too_large_is_given_up():
    problem = instance(*points(0), C=30, gamma=1.0)
    far = Start(np.resize([30.0, -30.0], 70), problem.width)
    assert solve(problem, Options(), far).iterations == solve(problem, Options()).iterations
