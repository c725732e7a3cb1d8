"""TWSVM against cvxopt on its primals."""

from itertools import combinations

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import make_blobs

from rayscreen import TWSVM
from rayscreen.models import twsvm
from rayscreen.models.training import TrainContext, Workspace
from tests.models.twin_primals import KERNEL_PARAMETERS, compress_small_fits, unit_plane, with_ones

UNEQUAL = {"C1": 0.3, "C2": 2.0, **KERNEL_PARAMETERS}


def sample(classes):
    X, y = make_blobs(90, 3, centers=classes, center_box=(-2, 2), random_state=0)
    return X[:66], y[:66], X[66:]


def margins(model, X, y, new):
    H, at = with_ones(model.kernel, X, X), with_ones(model.kernel, new, X)
    return np.column_stack(
        [
            np.abs(at @ unit_plane(H[y == j], H[y == i], model.ridge, model.C2))
            - np.abs(at @ unit_plane(H[y == i], H[y == j], model.ridge, model.C1))
            for i, j in combinations(np.unique(y), 2)
        ]
    )


@pytest.mark.parametrize("kernel", ["linear", "poly", "rbf", "laplacian", "tanimoto"])
def test_the_nearer_plane_of_the_primals_wins(kernel):
    X, y, new = sample(2)
    model = TWSVM(kernel=kernel, **UNEQUAL).fit(X, np.array(["no", "yes"])[y])
    expected = -margins(model, X, y, new)[:, 0]
    assert_allclose(model.decision_function(new), expected, atol=1e-4)
    assert list(model.predict(new)) == list(np.where(expected > 0, "yes", "no"))
    assert len(set(model.predict(new))) == 2


@pytest.mark.parametrize("budget", [0, 1 << 28])
def test_several_classes_and_ridges_in_one_workspace(budget):
    X, y, new = sample(3)
    data, context = TWSVM().prepare(X, y, held_out=new), TrainContext(workspace=Workspace(budget))
    for ridge in (0.1, 1e-3):
        model = TWSVM(ridge=ridge, **UNEQUAL)
        fit = model.train(data, context)
        assert_allclose(fit.machine.margins(fit.held_out), margins(model, X, y, new), atol=1e-4)


def test_one_product_of_the_rows_serves_every_class(monkeypatch):
    X, y, new = sample(3)
    weights = np.random.default_rng(0).integers(1, 4, len(y))
    model = TWSVM(decision_function_shape="ovo", **UNEQUAL)
    expected = margins(model, X.repeat(weights, axis=0), y.repeat(weights), new)
    with monkeypatch.context() as patch:
        patch.delattr(twsvm, "Whitening")
        assert_allclose(model.fit(X, y, weights).decision_function(new), expected, atol=1e-4)
    # A plane that misses its own margins is found again by the other route.
    monkeypatch.setattr(twsvm, "solve_triangular", lambda upper, u, **_: u)
    assert_allclose(model.fit(X, y, weights).decision_function(new), expected, atol=1e-4)


@pytest.mark.parametrize(("apart", "factors"), [(3, 1), (0, 2)], ids=["apart", "mixed"])
def test_a_smooth_kernel_takes_few_columns_and_flat_planes_more(apart, factors, monkeypatch):
    ranks = compress_small_fits(monkeypatch)
    random, y = np.random.default_rng(0), np.arange(120) % 2
    X = 0.05 * random.normal(size=(120, 2)) + apart * y[:, None]
    new = X[:20] + 0.02
    model = TWSVM(ridge=30.0, **{**UNEQUAL, "C1": 5.0}).fit(X, y)
    expected = -margins(model, X, y, new)[:, 0]
    assert_allclose(model.decision_function(new), expected, rtol=0, atol=1e-4 * expected.std())
    assert len(ranks) == factors and max(ranks) < 30


def test_linear_planes_follow_the_lines_of_the_classes():
    t = np.arange(1.0, 21)
    X, y = np.r_[np.c_[t, t], np.c_[t, -t]], np.repeat([0, 1], 20)
    X += np.random.default_rng(0).normal(0, 0.1, X.shape)
    model = TWSVM(kernel="linear").fit(X, y)
    assert model.score(X, y) == 1
    assert_allclose(np.abs(model.coef_), np.sqrt(0.5), atol=0.02)
    assert list(model.predict([[-9, -9], [-9, 9]])) == [0, 1]


def test_a_class_weight_is_a_weight_on_the_class_rows():
    X, y, new = sample(2)
    by_class = TWSVM(kernel="linear", class_weight={0: 5}).fit(X, y).decision_function(new)
    by_row = TWSVM(kernel="linear").fit(X, y, np.where(y == 0, 5, 1)).decision_function(new)
    assert_allclose(by_class, by_row, atol=1e-4)
    assert np.abs(by_class - TWSVM(kernel="linear").fit(X, y).decision_function(new)).max() > 0.01


def test_converges_where_the_formed_matrix_is_too_ill_conditioned():
    rng = np.random.default_rng(0)
    X, y = 30 * rng.normal(size=(150, 8)), rng.integers(2, size=150)
    assert TWSVM(kernel="poly", gamma=1, C=1e8, ridge=1e-6).fit(X, y).converged_
