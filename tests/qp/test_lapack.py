import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import solve_triangular

from rayscreen.qp.lapack import divide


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
