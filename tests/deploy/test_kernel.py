"""Each row of the table of kernels says what is true of the kernel's values."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import pairwise_kernels

from rayscreen.compiled.tiles import expand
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
