import numpy as np
import pytest
import scipy.sparse
from scipy.spatial.distance import cdist

from rayscreen.compiled.tiles import expand
from rayscreen.deploy.kernel import Kernel
from rayscreen.deploy.machine import Expansion

METRICS = {"rbf": "sqeuclidean", "laplacian": "cityblock"}


@pytest.mark.parametrize("name", METRICS)
@pytest.mark.parametrize("features", [3, 30])
@pytest.mark.parametrize("offset", [0, 1e6])
def test_plain_and_compiled_sums_match_scipy(name, features, offset):
    random = np.random.default_rng(0)
    vectors, X = (offset + random.normal(size=(n, features)) for n in (400, 2500))
    kernel, weights = Kernel(name, 1 / features), random.normal(size=(400, 2))
    expected = np.exp(-cdist(X, vectors, METRICS[name]) / features) @ weights
    np.testing.assert_allclose(expand(kernel, vectors, weights, X), expected, atol=1e-11)
    plain = Expansion(kernel, vectors, weights, np.zeros(2))(X[:5])
    np.testing.assert_allclose(plain, expected[:5], atol=1e-11)


@pytest.mark.parametrize("layout", [np.asarray, scipy.sparse.csr_array])
def test_tanimoto_is_one_minus_the_jaccard_distance(layout):
    bits = np.random.default_rng(0).random((30, 12)) < 0.2
    bits[:2] = False
    values = Kernel("tanimoto").matrix(layout(bits * 1.0), layout(bits * 1.0))
    np.testing.assert_allclose(values, 1 - cdist(bits, bits, "jaccard"), atol=1e-15)
