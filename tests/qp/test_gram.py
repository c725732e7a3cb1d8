import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from sklearn.metrics.pairwise import pairwise_kernels

from rayscreen.compiled.tiles import DOUBLE, QUICK, SINGLE
from rayscreen.deploy.kernel import Kernel
from rayscreen.qp.gram import Buffers, KernelGram, Sample, kernel_gram


@pytest.mark.parametrize(
    ("precision", "accuracy"), [(QUICK, 3e-6), (SINGLE, 3e-6), (DOUBLE, 1e-13)]
)
@pytest.mark.parametrize("name", ["rbf", "laplacian", "poly"])
@pytest.mark.parametrize("features", [1, 9, 40])
@pytest.mark.parametrize("stored_rows", [0, 30, 1000])
@pytest.mark.parametrize("layout", [np.asarray, scipy.sparse.csr_array])
def test_products_and_blocks_whatever_is_stored(
    precision, accuracy, name, features, stored_rows, layout
):
    random = np.random.default_rng(0)
    X, gamma = random.normal(size=(90, features)), 0.5 / features
    K = pairwise_kernels(X, metric=name, filter_params=True, gamma=gamma, degree=2, coef0=1)
    buffers = Buffers(stored_rows * 90 * np.dtype(precision.dtype).itemsize)
    gram = KernelGram(Kernel(name, gamma, 2, 1), Sample(layout(X), 70), precision, buffers)
    a, rows = random.normal(size=70), np.arange(5, 70, 3)
    for vector in (a, 3 * a, np.where(a > 1, 0, 3 * a), 0 * a, -a):
        expected = K[:, :70] @ vector
        np.testing.assert_allclose(gram.all_outputs(vector), expected, atol=100 * accuracy)
    np.testing.assert_allclose(gram.block(rows), K[np.ix_(rows, rows)], accuracy, accuracy)


@pytest.mark.parametrize(
    ("precision", "accuracy"), [(QUICK, 1e-4), (SINGLE, 3e-5), (DOUBLE, 1e-11)]
)
@pytest.mark.parametrize("name", ["rbf", "laplacian"])
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("size", [37, 1531])
def test_products_by_symmetry_and_from_the_last_block(precision, accuracy, name, threads, size):
    random = np.random.default_rng(size)
    X = random.standard_t(3, size=(size + 11, 5))  # the far rows cannot use dot products
    K = pairwise_kernels(X, metric=name, gamma=0.2)
    gram = KernelGram(Kernel(name, 0.2), Sample(X, size), precision, Buffers(), threads)
    a = random.normal(size=size) * (np.arange(size) % 10 > 0)
    np.testing.assert_allclose(gram.all_outputs(a), K[:, :size] @ a, atol=accuracy)
    rows = np.arange(2, size)
    gram.working_block(rows)
    a[rows] += random.normal(size=len(rows))
    np.testing.assert_allclose(gram.all_outputs(a), K[:, :size] @ a, atol=accuracy)


def test_a_small_product_keeps_no_rounding_from_a_large_one():
    random = np.random.default_rng(0)
    X, a = random.normal(size=(300, 4)), random.normal(size=300)
    gram = KernelGram(Kernel("rbf", 0.1), Sample(X, 300), QUICK, Buffers())
    gram.times(np.where(np.arange(300) < 50, 1e6 * a, a))
    np.testing.assert_allclose(
        gram.times(a), pairwise_kernels(X, metric="rbf", gamma=0.1) @ a, atol=2e-5
    )


def test_matrices_that_share_buffers_stay_within_one_budget():
    random, buffers = np.random.default_rng(0), Buffers(64 << 20)
    wide, narrow = (Sample(random.normal(size=(4000, d)), 4000) for d in (60, 2))
    tracemalloc.start()
    for sample in (wide, narrow, wide):
        kernel_gram(Kernel("rbf", 0.1), sample, QUICK, buffers).working_block(
            np.arange(4000 if sample is narrow else 10)
        )
        sizes = [trace.size for trace in tracemalloc.take_snapshot().traces]
        assert sum(size > 32 << 20 for size in sizes) == 1
    tracemalloc.stop()
