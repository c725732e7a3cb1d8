from dataclasses import replace

import numpy as np
import pytest

from rayscreen.qp.optimality import make_feasible
from rayscreen.qp.problem import Options
from rayscreen.qp.screening import Constants, Point, feature_norms, fix_constants, screen
from rayscreen.qp.solve import solve
from tests.qp.oracle import instance, points, primal


def point(problem, a):
    return Point(a, problem.gram.matrix @ a)


def screened(problem, neighbour, growth):
    a = growth * neighbour
    make_feasible(a, problem.lo, problem.hi, problem.equality, 0.0)
    box, gram = replace(problem, lo=problem.lo.copy(), hi=problem.hi.copy()), problem.gram
    ends = point(problem, neighbour), point(problem, a)
    screen(box.terms, *ends, feature_norms(problem), gram.diagonal, gram.roundoff)
    return box


def safely_fixed(problem, box):
    """The share of fixed samples, once the optimum is seen to lie in the box."""
    a, _ = primal(problem)
    margin = 1e-4 * (problem.hi - problem.lo)
    assert (box.lo - margin <= a).all() and (a <= box.hi + margin).all()
    return np.mean(box.lo == box.hi)


@pytest.mark.parametrize("equality", [True, False])
@pytest.mark.parametrize("one_sided", [True, False])
@pytest.mark.parametrize("gamma", [None, 0.05, 0.5])
def test_no_neighbour_fixes_a_sample_wrongly(equality, one_sided, gamma):
    shares = []
    for seed in range(8):
        random = np.random.default_rng(seed)
        X, y = points(seed, 50)
        form = {"equality": equality, "one_sided": one_sided, "weights": random.uniform(0.5, 2, 50)}
        C, (growth, wider, sharper) = 10 ** random.uniform(-2, 0), np.exp(random.normal(0, 0.1, 3))
        near = instance(X, y, C=C, gamma=gamma, **form)
        gamma_now = gamma * sharper if gamma and seed % 2 else gamma
        problem = instance(X, y, C=C * growth, epsilon=0.1 * wider, gamma=gamma_now, **form)
        exact, noise = primal(near)[0], C * random.normal(size=50)
        for neighbour in (exact, exact + 0.01 * noise, noise):
            shares.append(safely_fixed(problem, screened(problem, neighbour, growth)))
    assert max(shares) > 0.2


@pytest.mark.parametrize("equality", [True, False])
@pytest.mark.parametrize(("gamma", "C"), [(None, 0.01), (0.02, 0.3)])
def test_a_fine_path_fixes_over_half(equality, gamma, C):
    X, y = points(0, 120)
    start = None
    for step in range(5):
        problem = instance(X, y, C=C * 1.05**step, gamma=gamma, equality=equality)
        solution = solve(problem, Options(), start)
        if start is not None:
            assert safely_fixed(problem, screened(problem, start.a, 1.05)) > 0.5
            assert solution.proved > 0.5 or solution.iterations == 0
        start = solution.as_start()


@pytest.mark.parametrize("equality", [True, False])
@pytest.mark.parametrize("tol", [1e-6, 0.03])
def test_constant_solutions_hold_over_the_whole_range(equality, tol):
    X, y = points(1)
    first = instance(X, y, C=0.02, equality=equality)
    solution = solve(first, Options(tol=tol))
    box, gram = replace(first, lo=first.lo.copy(), hi=first.hi.copy()), first.gram
    traits = feature_norms(first), gram.diagonal, gram.roundoff
    fix_constants(box.terms, point(first, solution.a), 1.4, *traits)
    constants = Constants(first, box, 1.4)
    for scale in (1.0, 1.13, 1.4):
        problem = replace(first, lo=scale * first.lo, hi=scale * first.hi)
        known = constants.applied_to(problem)
        assert safely_fixed(problem, known) > 0.2
        # SSR-VI then runs on the rest.
        assert safely_fixed(problem, screened(known, solution.a, scale)) >= np.mean(
            box.lo == box.hi
        )
    assert constants.applied_to(replace(first, lo=2 * first.lo, hi=2 * first.hi)) is None
    assert constants.applied_to(replace(first, p=first.p + 0.1 * y)) is None


def test_the_rule_tightens_during_a_solve():
    problem = instance(*points(2), C=1.0, gamma=0.2)
    shares = [
        safely_fixed(problem, screened(problem, solve(problem, Options(tol=tol)).a, 1.0))
        for tol in (0.5, 1e-2, 1e-6)
    ]
    assert shares == sorted(shares) and shares[-1] > 0.6
