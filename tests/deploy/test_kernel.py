"""Each row of the table of kernels says what is true of the kernel's values."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn import svm
from sklearn.gaussian_process.kernels import Matern
from sklearn.metrics.pairwise import pairwise_kernels

from rayscreen import SVC, SVR
from rayscreen.compiled.tiles import DOUBLE, QUICK, SINGLE, Tiles, expand, place
from rayscreen.deploy.kernel import KERNELS, Kernel

A, B = np.random.default_rng(0).random((2, 12, 3))
COMPUTED = [Kernel(name, 0.7, 2, 0.4) for name in KERNELS if name != "precomputed"]


def for_kernels(having=None):
    chosen = [each for each in COMPUTED if having is None or getattr(each.type, having)]
    return pytest.mark.parametrize("kernel", chosen, ids=lambda kernel: kernel.name)


@for_kernels()
def test_the_parameters_listed_are_those_that_change_the_values(kernel):
    effective = {
        name
        for name in ("gamma", "degree", "coef0")
        if (replace(kernel, **{name: 3}).matrix(A, B) != kernel.matrix(A, B)).any()
    }
    assert effective == set(kernel.type.parameters)


@for_kernels()
def test_the_diagonal(kernel):
    assert np.allclose(kernel.matrix(A, A).diagonal(), 1) == kernel.type.unit_diagonal


@for_kernels("distance")
def test_the_distance(kernel):
    distances = cdist(A, B, {"manhattan": "cityblock"}.get(kernel.type.distance, "sqeuclidean"))
    expected = kernel.type.of_distance(distances, kernel.gamma)
    np.testing.assert_allclose(kernel.matrix(A, B), expected)


@for_kernels("compiled")
def test_the_compiled_loops_give_the_same_values(kernel):
    np.testing.assert_allclose(expand(kernel, B, np.eye(len(B)), A), kernel.matrix(A, B))


@for_kernels("in_sklearn")
def test_scikit_learn_gives_the_same_values(kernel):
    parameters = {name: getattr(kernel, name) for name in kernel.type.parameters}
    expected = pairwise_kernels(A, B, kernel.name, **parameters)
    np.testing.assert_allclose(kernel.matrix(A, B), expected)


def near_copies(features):
    """Rows, and copies of them at distances from 0 to 1, shuffled."""
    random = np.random.default_rng(features)
    rows = random.normal(size=(15, features))
    gaps = [0, 0, *np.logspace(-10, 0, 11)]
    return random.permutation(
        np.vstack([rows + gap * random.normal(size=rows.shape) for gap in gaps])
    )


@for_kernels("nu")
@pytest.mark.parametrize("features", [2, 7, 60])
@pytest.mark.parametrize("width", [1e-4, 0.03, 1, 6, 1000])
def test_matern_entries_of_equal_and_nearly_equal_rows(kernel, features, width):
    X, kernel = near_copies(features), replace(kernel, gamma=width / features)
    expected = Matern(kernel.gamma**-0.5, nu=kernel.type.nu)(X)
    for rows in (X, sparse.csr_array(X)):
        np.testing.assert_allclose(kernel.matrix(rows, rows), expected, rtol=0, atol=1e-11)
        np.testing.assert_allclose(kernel.matrix(rows[:1], rows), expected[:1], rtol=0, atol=1e-11)
    for precision, error in [(DOUBLE, 1e-13), (SINGLE, 5e-7), (QUICK, 5e-6)]:
        points, error = place(kernel, X, None, precision.dtype), error * max(1, width**0.5)
        tiles, entries = Tiles(kernel, points, precision, 1), np.empty(expected.shape, points.dtype)
        tiles.fill_own(entries)
        np.testing.assert_allclose(entries, expected, rtol=0, atol=error)
        sums = np.zeros(len(X))
        tiles.accumulate_own(X[:150, 0], sums)
        np.testing.assert_allclose(sums, X[:150, 0] @ expected[:150], rtol=0, atol=50 * error)


@for_kernels("nu")
@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
def test_matern_models_equal_those_of_scikit_learn(kernel, layout):
    X, new = np.split(near_copies(9), [150])
    y, oracle = np.sin(X[:, 0]) + X[:, 1], Matern(0.1**-0.5, nu=kernel.type.nu)
    for ours, theirs, target, output in [
        (SVR, svm.SVR, y, "predict"),
        (SVC, svm.SVC, y > 0, "decision_function"),
    ]:
        model = ours(kernel=kernel.name, gamma=0.1, C=3, tol=1e-5).fit(layout(X), target)
        exact = theirs(kernel="precomputed", C=3, tol=1e-7).fit(oracle(X), target)
        expected = getattr(exact, output)(oracle(new, X))
        np.testing.assert_allclose(getattr(model, output)(layout(new)), expected, atol=2e-4)
