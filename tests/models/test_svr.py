import numpy as np
import pytest
import scipy.sparse
import sklearn.svm
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics.pairwise import laplacian_kernel, rbf_kernel

from rayscreen import SVR, RayscreenError
from rayscreen.models.registry import from_sklearn
from rayscreen.models.training import TrainContext, Workspace
from tests.qp.oracle import instance, points, primal

X, y = points(0, 300)
NEW = points(1, 40)[0]


@pytest.mark.parametrize("kernel", ["linear", "poly", "rbf"])
@pytest.mark.parametrize("C", [1e-4, 1, 30])
def test_gives_libsvms_model(kernel, C):
    params = {"kernel": kernel, "C": C, "coef0": 0.5, "tol": 1e-7}
    weights = np.random.default_rng(0).uniform(0.5, 2, len(y))
    ours = SVR(**params).fit(X, y, weights)
    theirs = sklearn.svm.SVR(**params).fit(X, y, weights)
    np.testing.assert_allclose(ours.predict(NEW), theirs.predict(NEW), atol=1e-3)
    np.testing.assert_array_equal(ours.support_, theirs.support_)
    np.testing.assert_allclose(ours.dual_coef_, theirs.dual_coef_, atol=0.02 * C)
    assert ours.converged_ and ours.n_iter_ > 0
    if kernel == "linear":
        np.testing.assert_allclose(ours.coef_, theirs.coef_, atol=1e-3)
    else:
        assert not hasattr(ours, "coef_")


@pytest.mark.parametrize("cache_size", [None, 1])
@pytest.mark.parametrize("features", [3, 40])
def test_a_table_too_large_to_store_whole(cache_size, features):
    rows, targets = points(0, 2200)
    rows = np.column_stack([rows, 0.1 * np.random.default_rng(0).normal(size=(2200, features - 3))])
    ours = SVR(C=5, cache_size=cache_size).fit(rows, targets)
    theirs = sklearn.svm.SVR(C=5).fit(rows, targets)
    np.testing.assert_allclose(ours.predict(rows), theirs.predict(rows), atol=0.01)


def test_repeated_rows_give_libsvms_model():
    again = np.random.default_rng(0).integers(0, 100, 300)
    rows, targets = X[again], np.where(np.arange(300) < 10, 0.0, y[again])
    ours, theirs = (f(C=3, tol=1e-7).fit(rows, targets) for f in (SVR, sklearn.svm.SVR))
    np.testing.assert_allclose(ours.predict(NEW), theirs.predict(NEW), atol=1e-4)
    K = rbf_kernel(NEW, rows[ours.support_], gamma=1 / (3 * rows.var()))
    np.testing.assert_allclose(K @ ours.dual_coef_[0] + ours.intercept_, ours.predict(NEW))
    assert np.abs(ours.dual_coef_).max() == pytest.approx(3)


def test_without_an_intercept_matches_the_primal():
    model = SVR(C=3, gamma=0.3, fit_intercept=False, tol=1e-7).fit(X[:80], y[:80])
    _, residual = primal(instance(X[:80], y[:80], C=3, gamma=0.3, equality=False))
    np.testing.assert_allclose(y[:80] - model.predict(X[:80]), residual, atol=1e-5)
    assert model.intercept_[0] == 0


def test_other_kernels_and_sparse_input():
    kept = np.arange(len(y)) % 5 > 0
    K, K_new = laplacian_kernel(X, gamma=0.3), laplacian_kernel(NEW, X, gamma=0.3)
    theirs = sklearn.svm.SVR(kernel="precomputed", tol=1e-7).fit(K[kept][:, kept], y[kept])
    padded, padded_new = (scipy.sparse.csr_matrix(np.pad(A, [(0, 0), (0, 60)])) for A in (X, NEW))
    for kernel, rows, new in [
        ("laplacian", X, NEW),
        ("laplacian", padded, padded_new),
        ("precomputed", K, K_new),
        (lambda A, B: laplacian_kernel(A, B, gamma=0.3), X, NEW),
    ]:
        ours = SVR(kernel=kernel, gamma=0.3, tol=1e-7).fit(rows, y, kept * 1.0)
        np.testing.assert_allclose(ours.predict(new), theirs.predict(K_new[:, kept]), atol=1e-5)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
@pytest.mark.parametrize("screening", [True, "proved", False])
@pytest.mark.parametrize("path", [0.02 * 1.04 ** np.arange(6), 6.0 ** np.arange(-4, 3)])
def test_every_step_of_a_path_gives_libsvms_predictions(kernel, screening, path):
    data, workspace, starts, proved = SVR().prepare(X, y, held_out=NEW), Workspace(), (), []
    for C in path:
        params = {"kernel": kernel, "C": C, "gamma": 0.05, "tol": 1e-6}
        context = TrainContext(starts, workspace=workspace, path_end=path[-1])
        fit = SVR(screening=screening, **params).train(data, context)
        expected = sklearn.svm.SVR(**params).fit(X, y).predict(NEW)
        np.testing.assert_allclose(fit.held_out[:, 0], expected, atol=5e-4)
        starts, proved = fit.starts, [*proved, fit.proved]
        assert screening is True or fit.set_aside == 0
    if path[-1] < 1:
        assert (max(proved) > 0.5) == bool(screening)


@pytest.mark.parametrize("scale", [1e-30, 1e-6, 1e6, 1e30])
def test_the_targets_units_do_not_matter(scale):
    expected = SVR(C=50, tol=1e-4).fit(X, y).predict(NEW)
    model = SVR(C=50 * scale, epsilon=0.1 * scale, tol=1e-4 * scale).fit(X, y * scale)
    np.testing.assert_allclose(model.predict(NEW) / scale, expected, atol=5e-3)


@pytest.mark.parametrize("C", [1e-8, 1e4, 1e8])
def test_extreme_penalties_meet_the_optimality_conditions(C):
    model = SVR(C=C, gamma=1.0).fit(X, y)
    a = np.zeros(len(y))
    a[model.support_] = model.dual_coef_[0]
    residual = y - rbf_kernel(X, gamma=1.0) @ a - model.intercept_
    assert np.abs(residual[np.abs(a) < C]).max() < 0.102
    assert (residual * np.sign(a))[a != 0].min() > 0.098


def test_running_out_of_steps_is_reported():
    with pytest.warns(ConvergenceWarning):
        assert not SVR(max_iter=3).fit(X, y).converged_


@pytest.mark.parametrize(
    "params", [{"C": 0}, {"kernel": "sigmoid"}, {"gamma": "big"}, {"epsilon": -1}, {"tol": np.nan}]
)
def test_a_bad_parameter_is_refused_by_name(params):
    with pytest.raises(RayscreenError, match=f"^{next(iter(params))} must be"):
        SVR(**params).fit(X, y)


def test_scikit_learns_estimators_convert_or_are_refused():
    converted = from_sklearn(sklearn.svm.SVR(C=3, cache_size=500, shrinking=False))
    assert converted.get_params() == SVR(C=3, cache_size=500, shrinking=False).get_params()
    with pytest.raises(RayscreenError, match="probability"):
        from_sklearn(sklearn.svm.SVC(probability=True))
    with pytest.raises(RayscreenError, match="NuSVR"):
        from_sklearn(sklearn.svm.NuSVR())


def test_an_array_that_skips_validation_meets_the_same_refusals():
    X = np.random.default_rng(0).normal(size=(30, 2))
    model = SVR().fit(X, X[:, 0])
    np.testing.assert_array_equal(model.predict(X[:1]), model.predict(X[:1].tolist()))
    for rows, cause in ((np.full((1, 2), np.nan), "NaN"), (X[:0], "0 sample"), (X[0], "2D")):
        with pytest.raises(ValueError, match=cause):
            model.predict(rows)
    with pytest.raises(ValueError, match="3 features"):
        model.predict(np.ones((1, 3)))
