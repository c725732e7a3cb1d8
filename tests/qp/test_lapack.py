import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import solve_triangular
from scipy.stats import ortho_group

from rayscreen.qp.lapack import cholesky, divide, invert


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("shape", [(1,), (37,), (2, 37), (4, 100), (5, 100)])
def test_few_rows_and_many_are_divided_by_the_upper_triangle_alone(shape, transposed, dtype):
    random, size = np.random.default_rng(0), shape[-1]
    upper = (np.eye(size) * size + random.normal(size=(size, size))).astype(dtype)
    rows = random.normal(size=shape).astype(dtype)
    expected = solve_triangular(upper, rows.T, trans=not transposed).T
    upper[np.tri(size, k=-1, dtype=bool)] = np.nan
    divide(rows, upper, transposed)
    assert_allclose(rows, expected, rtol=0, atol=10 * np.finfo(dtype).eps)


@pytest.mark.parametrize(("dtype", "condition"), [(np.float32, 1e3), (np.float64, 1e10)])
@pytest.mark.parametrize("size", [2, 96, 97, 431])
def test_an_inverse_by_halves_loses_only_what_the_condition_number_must(size, dtype, condition):
    vectors, values = ortho_group.rvs(size, random_state=0), np.geomspace(1, condition, size)
    matrix, expected = ((vectors / values) @ vectors.T).astype(dtype), vectors * values @ vectors.T
    matrix[np.tri(size, k=-1, dtype=bool)] = np.nan
    assert cholesky(matrix) and invert(matrix)
    error = np.abs(np.triu(matrix) - np.triu(expected)).max()
    assert error < 4 * np.finfo(dtype).eps * condition * np.abs(expected).max()


@pytest.mark.parametrize("row", [0, 199])
def test_a_singular_triangle_is_not_inverted(row):
    upper = np.eye(200)
    upper[row, row] = 0
    assert not invert(upper)
