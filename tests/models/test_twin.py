"""TSVR and TWSVR against cvxopt on their primals."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from rayscreen import TSVR, TWSVR
from rayscreen.errors import RayscreenError
from rayscreen.models import twin, twin_features, twin_matrices, twin_refinement
from rayscreen.models.training import TrainContext
from rayscreen.models.twin_features import FULL_BASIS_ROWS, basis_size
from tests.models.twin_primals import (
    KERNEL_PARAMETERS,
    bound_functions,
    compress_small_fits,
    kernel_matrix,
    with_ones,
)

UNEQUAL = {"C1": 0.4, "C2": 3.0, "epsilon1": 0.05, "epsilon2": 0.2, **KERNEL_PARAMETERS}
both = pytest.mark.parametrize("family", [TSVR, TWSVR])


def sample(rows=70, columns=3):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows + 20, columns))
    y = 5 + np.sin(2 * X[:, 0]) + X[:, -1] + 0.4 * rng.normal(size=len(X))
    return X[:rows], y[:rows], X[rows:]


def assert_solves_the_primals(model, X, y, new, basis=None):
    basis = X if basis is None else basis
    functions = bound_functions(model, with_ones(model.kernel, X, basis), y)
    expected = with_ones(model.kernel, new, basis) @ functions
    assert model.converged_
    assert_allclose(model.predict_bounds(new), expected, rtol=0, atol=1e-4)
    assert_allclose(model.predict(new), expected.mean(axis=1), rtol=0, atol=1e-4)


@both
@pytest.mark.parametrize("kernel", ["linear", "poly", "rbf", "laplacian", "tanimoto"])
def test_both_bounds_match_the_primals(family, kernel):
    X, y, new = sample()
    model = family(kernel=kernel, **UNEQUAL).fit(X, y)
    assert_solves_the_primals(model, X, y, new)
    hardly_pushed = family(kernel=kernel, **{**UNEQUAL, "C1": 1e-9, "C2": 1e-9}).fit(X, y)
    assert np.abs(model.predict(new) - hardly_pushed.predict(new)).max() > 1e-2


@both
@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_a_target_in_large_units_is_as_accurate(family, kernel):
    X, y, new = sample()
    model = family(kernel=kernel, **{**UNEQUAL, "C1": 20.0, "C2": 90.0}).fit(X, 40 * y)
    assert_solves_the_primals(model, X, 40 * y, new)


@pytest.mark.parametrize("kernel", ["linear", "poly"])
def test_unscaled_and_collinear_features(kernel):
    X, y, new = sample()
    stretch = np.array([[1e6 if kernel == "linear" else 10, 0, 0, 0], [0, 1, 0, 2], [0, 0, 0.1, 0]])
    model = TWSVR(kernel=kernel, ridge=1e-3, **UNEQUAL).fit(X @ stretch, y)
    assert_solves_the_primals(model, X @ stretch, y, new @ stretch)


@pytest.mark.parametrize("store", [np.asarray, sparse.csr_array])
def test_more_features_than_rows(store):
    X, y, new = sample(rows=30, columns=90)
    X, new = X * (X > 1.4), new * (new > 1.4)
    assert_solves_the_primals(TSVR(kernel="linear", **UNEQUAL).fit(store(X), y), X, y, new)


def test_a_reduced_basis_solves_the_primal_on_that_basis():
    X, y, new = sample()
    model = TWSVR(n_basis=12, **UNEQUAL).fit(X, y)
    assert model.dual_coef_.shape == (2, 12)
    assert_solves_the_primals(model, X, y, new, X[model.support_])


def test_lemma_1_epsilon_only_shifts_tsvr():
    X, y, new = sample()
    plain = TSVR(C1=0.5, C2=2, epsilon=0).fit(X, y)
    shifted = TSVR(C1=0.5, C2=2, epsilon1=0.7, epsilon2=0.1).fit(X, y)
    assert_allclose(shifted.predict(new), plain.predict(new) - (0.7 - 0.1) / 2, atol=1e-10)
    twsvr = [TWSVR(epsilon=epsilon).fit(X, y).predict(new) for epsilon in (0, 0.3)]
    assert np.ptp(twsvr[0] - twsvr[1]) > 1e-2


def test_a_new_epsilon_costs_tsvr_no_solve():
    X, y, _ = sample()
    data = TSVR().prepare(X, y)
    first = TSVR().train(data, TrainContext())
    second = TSVR(epsilon=0.9).train(data, TrainContext(starts=first.starts))
    assert all(solution.iterations > 0 for solution in first.solutions)
    assert all(solution.iterations == 0 for solution in second.solutions)


@pytest.mark.parametrize("columns", [1, 6], ids=["low rank", "full rank"])
def test_one_kernel_matrix_serves_every_C_epsilon_and_ridge(columns):
    X, y, new = sample(columns=columns)
    calls = []

    def kernel(A, B):
        calls.append(len(A))
        return kernel_matrix("rbf", A, B)

    data, context = TWSVR().prepare(X, y, held_out=new), TrainContext()
    for family, ridge in [(TWSVR, 0.1), (TSVR, 1e-4), (TWSVR, 30.0), (TSVR, 1e-7), (TSVR, 1e-10)]:
        model = family(kernel=kernel, ridge=ridge, **UNEQUAL)
        expected = with_ones("rbf", new, X) @ bound_functions(model, with_ones("rbf", X, X), y)
        assert_allclose(model.train(data, context).held_out, expected, rtol=0, atol=1e-4)
    assert calls == [len(X), len(new)]


@pytest.fixture
def refined(monkeypatch):
    """Small fits take the route of large ones. Holds the solutions that refinement returned."""
    solutions = []

    def refine(*arguments):
        found = twin_refinement.refine(*arguments)
        solutions.extend(solution for solution, _ in found)
        return found

    monkeypatch.setattr(twin, "_FEWEST_REFINED", 0)
    monkeypatch.setattr(twin, "refine", refine)
    return solutions


@both
@pytest.mark.parametrize(
    ("kernel", "n_basis", "ridge"),
    [("rbf", 70, 1e-5), ("laplacian", 70, 0.1), ("rbf", 40, 0.03), ("rbf", 40, 1e-6)],
    ids=["kernel's factor", "rough kernel's factor", "float32 product", "float64 product"],
)
def test_refinement_matches_the_primals_without_q(
    family, kernel, n_basis, ridge, refined, monkeypatch
):
    monkeypatch.delattr(twin_matrices.Hats, "forms")
    X, y, new = sample()
    model = family(kernel=kernel, n_basis=n_basis, ridge=ridge, **UNEQUAL).fit(X, y)
    assert_solves_the_primals(model, X, y, new, X[model.support_])
    assert [solution.converged for solution in refined] == [True, True]


@pytest.mark.parametrize("n_basis", [300, 200])
def test_refinement_with_weights_whitens_few_rows(n_basis, refined):
    X, y, new = sample(rows=300)
    weights = np.random.default_rng(1).lognormal(size=len(y))
    model = TWSVR(C=0.1, n_basis=n_basis).fit(X, y, weights)
    assert [solution.converged for solution in refined] == [True, True]
    assert model.screened_set_aside_ > 0.6
    plain = TWSVR(C=0.1, n_basis=n_basis, screening=False).fit(X, y, weights)
    assert len(refined) == 2
    assert_allclose(model.predict_bounds(new), plain.predict_bounds(new), rtol=0, atol=1e-5)


def test_a_close_fit_needs_no_working_set(refined):
    X, y, new = sample(columns=30)
    model = TSVR(ridge=1e-4, **UNEQUAL).fit(X, y)
    assert_solves_the_primals(model, X, y, new)
    assert [solution.set_aside for solution in refined] == [1, 1]


def test_rows_of_z_are_the_same_from_the_inverse():
    X, y, _ = sample()
    weights = np.random.default_rng(1).lognormal(size=len(y))
    G = kernel_matrix("laplacian", X, X) * np.sqrt(weights)
    centre = np.average(G, axis=0, weights=weights)
    squares = twin_refinement.LeastSquares(G - centre, y, weights, 0.1, centre, None)
    samples = np.array([5, 0, 69])
    assert_allclose(squares.rows(samples, 3), squares.rows(samples, len(y)), rtol=0, atol=1e-5)


def test_a_refinement_that_fails_gives_way_to_q(refined, monkeypatch):
    monkeypatch.setattr(twin_refinement, "_MOST_STEPS", 2)
    X, y, new = sample()
    assert_solves_the_primals(TWSVR(**UNEQUAL).fit(X, y), X, y, new)
    assert [solution.converged for solution in refined] == [False, False]


@pytest.mark.parametrize("n_basis", [120, 90])
def test_a_smooth_kernel_takes_the_rank_that_its_ridge_needs(n_basis, monkeypatch):
    ranks = compress_small_fits(monkeypatch)
    X, y, new = sample(rows=120, columns=1)
    data, context = TWSVR().prepare(X, y, held_out=new), TrainContext()
    for ridge in (10.0, 1e-6, 0.01):
        model = TWSVR(n_basis=n_basis, ridge=ridge, **UNEQUAL)
        fit = model.train(data, context)
        assert_solves_the_primals(model.adopt(data, fit), X, y, new, X[model.support_])
        assert_allclose(fit.held_out, model.predict_bounds(new), rtol=0, atol=1e-8)
    assert len(ranks) == 2 and ranks[0] < ranks[1] < 30


@pytest.mark.parametrize("seed", range(4))
def test_few_columns_predict_as_all_do(seed, monkeypatch):
    random = np.random.default_rng(seed)
    X, y, new = sample(rows=420, columns=2)
    X[0], weights = 40, random.lognormal(size=len(y))
    ridge, C, gamma = 10 ** random.uniform([-6, -2, -2], [1, 1, -1])
    model = TSVR(ridge=ridge, C=C, gamma=gamma, n_basis=400)
    ranks = compress_small_fits(monkeypatch)
    few = model.fit(X, y, weights).predict_bounds(new)
    monkeypatch.setattr(twin_features, "_FEWEST_COMPRESSED", np.inf)
    assert_allclose(few, model.fit(X, y, weights).predict_bounds(new), rtol=0, atol=1e-4)
    assert ranks[0] < 140 and ranks[1] == 400


@pytest.mark.parametrize("store", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("kernel", ["rbf", "matern12"])
def test_many_copies_of_few_rows_are_those_rows_with_weights(kernel, store):
    X, y, new = sample(rows=20, columns=30)
    X, new = X * (X > 1.4), new * (new > 1.4)
    model = TWSVR(kernel=kernel, **UNEQUAL)
    expected = model.fit(X, y, np.full(20, 25)).predict_bounds(new)
    model.fit(store(X.repeat(25, axis=0)), y.repeat(25))
    assert_allclose(model.predict_bounds(new), expected, rtol=0, atol=1e-4)


def test_the_attributes_give_the_bounds():
    X, y, new = sample()
    model = TWSVR(**KERNEL_PARAMETERS).fit(X, y)
    bounds = kernel_matrix("rbf", new, model.support_vectors_) @ model.dual_coef_.T
    assert_allclose(bounds + model.intercept_, model.predict_bounds(new))
    assert not hasattr(model, "coef_")
    model.set_params(kernel="linear").fit(X, y)
    assert_allclose(new @ model.coef_.T + model.intercept_, model.predict_bounds(new))
    assert not hasattr(model, "dual_coef_")


def test_the_automatic_basis_bounds_the_memory():
    assert basis_size("auto", FULL_BASIS_ROWS) == FULL_BASIS_ROWS
    assert TWSVR().memory_needed(45_000, 9) < 1.5 * 2**30
    X, y, _ = sample(rows=6000)
    model = TWSVR(n_basis=150)
    model.fit(X[:200], y[:200])
    tracemalloc.start()
    model.fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert model.converged_ and model.score(X, y) > 0.85
    assert peak < 5 * 8 * 6000 * 150 < model.memory_needed(*X.shape)


def test_a_basis_that_cannot_fit_in_memory_is_refused():
    X, y, _ = sample(rows=40_000)
    with pytest.raises(RayscreenError, match="n_basis"):
        TSVR(n_basis=40_000).fit(X, y)
