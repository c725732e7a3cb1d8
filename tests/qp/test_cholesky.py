import numba
import numpy as np
import pytest
from sklearn.metrics.pairwise import rbf_kernel

from rayscreen.qp.cholesky import extend, storage_shape, substitute


@numba.njit
def solved(Q, rows, penalty, lines, known, x):
    exists = extend(Q, rows, penalty, lines, known)
    substitute(lines, x)
    return exists


@pytest.mark.parametrize(("dtype", "accuracy"), [(np.float32, 2e-3), (np.float64, 1e-11)])
def test_a_growing_factor_solves_as_numpy_does(dtype, accuracy):
    random = np.random.default_rng(0)
    Q = rbf_kernel(random.normal(size=(400, 3)), gamma=0.3).astype(dtype)
    order, penalty = random.permutation(400), random.uniform(0.05, 1, 400)
    lines, known = np.full(storage_shape(333, dtype), np.nan, dtype), 0
    for count in (1, 7, 16, 17, 64, 150, 333):
        rows, right = order[:count], random.normal(size=count)
        x = np.pad(right, (0, -count % lines.shape[1])).astype(dtype)
        assert solved(Q, rows, penalty, lines, known, x)
        expected = np.linalg.solve(Q[np.ix_(rows, rows)] + np.diag(penalty[rows]), right)
        np.testing.assert_allclose(x[:count], expected, atol=accuracy)
        known = count


def test_an_indefinite_matrix_has_no_factor():
    Q, lines = np.array([[1.0, 2.0], [2.0, 1.0]]), np.zeros(storage_shape(2, float))
    assert not solved(Q, np.arange(2), np.full(2, 0.5), lines, 0, np.zeros(lines.shape[1]))
