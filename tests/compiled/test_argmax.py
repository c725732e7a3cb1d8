import numba
import numpy as np
import pytest

from rayscreen.compiled.argmax import best_place, keep_best, no_best, over_root
from rayscreen.compiled.lanes import LINE_BYTES, load_until


@numba.njit
def best_ratio(x, y):
    best = no_best(x)
    for k in range(0, len(x), LINE_BYTES // x.itemsize):
        top, bottom = load_until(x, (k,), len(x)), load_until(y, (k,), len(x))
        best = keep_best(best, over_root(top, bottom + 1e-20), k)
    return best_place(best)


@numba.njit
def best_value(x):
    best = no_best(x)
    for k in range(0, len(x), LINE_BYTES // x.itemsize):
        best = keep_best(best, load_until(x, (k,), len(x)), k)
    return best_place(best)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_place_is_that_of_nearly_the_largest(dtype):
    random = np.random.default_rng(0)
    for size in (*range(1, 40), 1000, 16384):
        whole = random.normal(size=size + 16).astype(dtype)
        whole[random.integers(size, size=size // 4)] = -np.inf
        whole[random.integers(size)], whole[size:] = 0.5, 1e9  # the end must not be read
        x, y = whole[:size], (10 ** random.uniform(-6, 2, size)).astype(dtype)
        assert x[best_value(x)] >= 0.99 * x.max()
        assert (x / np.sqrt(y))[best_ratio(x, y)] >= 0.88 * (x / np.sqrt(y)).max()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_without_a_finite_score_the_place_is_the_first(dtype):
    x = np.resize(np.array([np.nan, -np.inf], dtype), 32)
    assert best_value(x) == 0
    x[21] = -5
    assert best_value(x) == 21
