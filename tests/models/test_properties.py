"""Seeded paths of all five estimators through one workspace, and what they once got wrong."""

import pickle

import numpy as np
import pytest
import scipy.sparse
import sklearn.svm
from numpy.testing import assert_allclose
from sklearn import svm
from sklearn.base import clone, is_classifier

import rayscreen
from rayscreen import SVC, SVR, TSVR, TWSVM, TWSVR
from rayscreen.errors import RayscreenError
from rayscreen.models.training import TrainContext, Workspace

pytestmark = pytest.mark.filterwarnings("error")


def awkward_rows(rng):
    """Rows that may repeat with other targets, be fewer than the features, or hold an outlier."""
    n, d = rng.choice([3, 30, 90]), rng.choice([2, 30, 60])
    X = rng.normal(size=(n, d))[rng.integers(n, size=n) if rng.random() < 0.5 else slice(None)]
    y = np.sin(X[:, 0]) + 0.3 * rng.normal(size=n)
    y[0] *= rng.choice([1, 100])
    return X, y, 10 ** (rng.choice([0, 2]) * rng.uniform(-1, 1, n)), rng.normal(size=(8, d))


@pytest.mark.parametrize("seed", range(12))
def test_a_shared_workspace_and_any_start_give_the_cold_model(seed):
    rng = np.random.default_rng(seed)
    X, y, weights, new = awkward_rows(rng)
    regression = SVR().prepare(X, y, weights, new)
    classes = SVC().prepare(X, y.argsort().argsort() * 3 // len(y), weights, new)
    models = [SVR(tol=1e-7), SVR(tol=1e-7, fit_intercept=False), TSVR(), TWSVR(), SVC(tol=1e-7)]
    workspace, starts = Workspace(rng.choice([1000, 1 << 30])), ()
    for index in rng.integers(len(models), size=4):
        model = models[index].set_params(kernel=str(rng.choice(["linear", "rbf", "poly"])))
        data, first = classes if is_classifier(model) else regression, 10.0 ** rng.integers(-6, 2)
        for C in first * np.array([1, 1.1, 3, 0.5]):
            context = TrainContext(starts=starts, workspace=workspace, path_end=3 * first)
            warm = model.set_params(C=C).train(data, context)
            cold = clone(model).set_params(screening=False).train(data, TrainContext())
            assert warm.converged
            assert_allclose(warm.held_out, cold.machine.expansion(new), atol=1e-4, rtol=1e-4)
            starts = warm.starts


@pytest.mark.parametrize("solver", ["auto", "cvxopt"])
@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_screening_may_fix_every_sample(kernel, solver):
    X = np.random.default_rng(0).normal(size=(90, 3))
    model = SVR(kernel=kernel, solver=solver, C=1e-7, fit_intercept=False)
    data = model.prepare(X, X[:, 0])
    context = TrainContext(starts=model.train(data, TrainContext()).starts)
    fit = model.set_params(epsilon=0.2).train(data, context)
    assert fit.converged and fit.proved == 1
    assert_allclose(fit.solutions[0].a, 1e-7 * np.sign(X[:, 0]) * (np.abs(X[:, 0]) > 0.2))


@pytest.mark.parametrize("family", [TSVR, TWSVR])
def test_a_ridge_gives_the_same_model_first_and_later_in_a_search(family):
    rng = np.random.default_rng(1)
    X, weights = rng.normal(size=(150, 4)), rng.uniform(0.2, 5, 140)
    data = family().prepare(X[10:], X[10:, 0] + rng.normal(size=140), weights, X[:10])
    model, context = family(C1=0.3, C2=3, ridge=0.1), TrainContext()
    family(ridge=1).train(data, context)
    first, later = model.train(data, TrainContext()), model.train(data, context)
    assert_allclose(first.held_out, later.held_out, atol=1e-5)


def test_a_twin_regressor_does_not_fit_the_rounding_error_of_its_kernel():
    rng = np.random.default_rng(2)
    X = 1e4 + rng.normal(size=(150, 1))
    model = TWSVR(kernel="poly").fit(X[:100], X[:100, 0] - 1e4 + 0.3 * rng.normal(size=100))
    assert_allclose(model.predict(X[100:]), model.predict(X[100:] * (1 + 1e-15)), atol=1e-2)
    assert np.abs(model.predict(X[100:]) - (X[100:, 0] - 1e4)).mean() < 0.1


def test_a_huge_gamma_on_many_unscaled_features_agrees_with_libsvm():
    rng = np.random.default_rng(3)
    X, y = 1e6 * rng.normal(size=(100, 30)), rng.normal(size=100)
    ours, theirs = (family(gamma=1e3).fit(X, y).predict(X) for family in (SVR, sklearn.svm.SVR))
    assert_allclose(ours, theirs, atol=5e-3)


@pytest.mark.parametrize("model", [SVR(), SVR(solver="cvxopt"), TWSVR(), SVC(), TWSVM()], ids=repr)
def test_a_passed_deadline_is_reported(model):
    X = np.random.default_rng(4).normal(size=(90, 3))
    data = model.prepare(X, np.arange(90) % 3, held_out=X[:5])
    fit = model.train(data, TrainContext(deadline=0.0))
    assert fit.timed_out and not fit.converged
    assert np.isfinite(fit.held_out).all()


def test_cvxopt_refuses_an_indefinite_kernel_by_name():
    with pytest.raises(RayscreenError, match="semidefinite"):
        SVR(kernel="precomputed", solver="cvxopt", C=10).fit(-np.eye(5), np.arange(5))


@pytest.mark.parametrize("family", [SVR, TSVR, TWSVR, SVC, TWSVM])
def test_a_model_outlives_its_workspace_and_a_pickle(family):
    X = np.random.default_rng(5).normal(size=(90, 3))
    model, context = family(), TrainContext()
    data = model.prepare(X, X[:, 0] > 0)
    expected = model.adopt(data, model.train(data, context)).predict(X)
    family(gamma=9).train(data, context)
    assert_allclose(pickle.loads(pickle.dumps(model)).predict(X) * 1.0, expected * 1.0)


def test_contradictory_rows_converge_without_an_intercept_at_a_large_C():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(25, 3)).repeat(5, axis=0)
    y = X[:, 0] + rng.normal(size=125)
    model = SVR(C=1e8, epsilon=0, gamma=3, fit_intercept=False).fit(X, y)
    assert_allclose(model.predict(X[::5]), np.median(y.reshape(25, 5), axis=1), atol=1e-2)


@pytest.mark.parametrize("name", ["SVR", "SVC"])
def test_a_sparse_fit_has_the_sparse_attributes_of_scikit_learn(name):
    X = scipy.sparse.random(40, 4, 0.6, "csr", rng=0)
    y = X @ [1, -1, 2, 0] > 0.4
    ours, theirs = (
        getattr(module, name)(kernel="linear", tol=1e-8).fit(X, y) for module in (rayscreen, svm)
    )
    for attribute in ("coef_", "dual_coef_", "support_vectors_"):
        found, expected = getattr(ours, attribute), getattr(theirs, attribute)
        assert type(found) is type(expected)
        np.testing.assert_allclose(found.toarray(), expected.toarray(), atol=1e-4)
    with pytest.raises(ValueError, match="read-only"):
        ours.fit(X.toarray(), y).coef_[0, 0] = 0
