"""Compile the solver once, before workers start, so that each of them loads it from disk."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numba.core import event

from rayscreen.deploy.kernel import Kernel
from rayscreen.deploy.tiles import FEW_FEATURES
from rayscreen.qp.buffers import Buffers
from rayscreen.qp.constants import Constants
from rayscreen.qp.factor import compile_factored
from rayscreen.qp.gram import KernelGram, Sample, kernel_gram
from rayscreen.qp.problem import Options, Problem
from rayscreen.qp.screening import Point, feature_norms, screen
from rayscreen.qp.solve import solve


class _FirstCompilation(event.Listener):
    def __init__(self, announce: Callable[[str], None]) -> None:
        self.announce: Callable[[str], None] | None = announce

    def on_start(self, _: Any) -> None:
        if self.announce is not None:
            self.announce("Compiling the solver for this machine; only the first run does this.")
        self.announce = None

    def on_end(self, _: Any) -> None:
        """numba requires it."""


def compile_solver(announce: Callable[[str], None] = print) -> None:
    """Load the compiled solver, or compile it, with a message, if this is the first run."""
    with event.install_listener("numba:compile", _FirstCompilation(announce)):
        _use_every_loop()


@cache
def _use_every_loop() -> None:
    random, kernel, size = np.random.default_rng(0), Kernel("rbf", 0.01), 24
    p, bound = random.normal(size=size), np.full(size, 1e4)
    for dtype in (np.float32, np.float64):
        for features in (2, FEW_FEATURES + 1):
            sample = Sample(random.normal(size=(size, features)), size)
            KernelGram(kernel, sample, dtype, Buffers(0)).times(p)
            kernel_gram(kernel, sample, dtype, Buffers())
        gram = kernel_gram(kernel, Sample(sample.points[:, :2], size), dtype, Buffers())
        gram.block(np.arange(2))
        problem = Problem(gram, p, 0.1, -bound, bound, equality=True)
        rough = solve(problem, Options(tol=1.0, max_iter=100))
        solve(problem, Options(max_iter=100), rough.as_start())
    point = Point(rough.a, gram.times(rough.a))
    screened = screen(problem, point, point, feature_norms(problem))
    Constants(problem, screened, 1.0).applied_to(problem)
    compile_factored()
