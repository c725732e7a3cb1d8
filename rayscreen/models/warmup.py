"""Compile the solver once, before workers start, so that each of them loads it from disk.

numba compiles on one core, so on the first run a second process takes half of the loops. It
comes last to those that both halves need, and finds them on disk. `add_rows` comes first, and shows
whether this is the first run.
"""

import gc
import math
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from numba.core import event

from rayscreen.compiled.stored import add_rows
from rayscreen.compiled.tiles import DOUBLE, SINGLE, Precision, Tiles, place
from rayscreen.deploy.kernel import Kernel
from rayscreen.models.likelihood import likelihood
from rayscreen.models.twin_refinement import gradient_step
from rayscreen.qp.gram import Buffers, Sample, StoredGram
from rayscreen.qp.lapack import divide
from rayscreen.qp.linear import FactorGram
from rayscreen.qp.problem import Options, Problem
from rayscreen.qp.screening import Constants
from rayscreen.qp.series import Instance, Series
from rayscreen.qp.solve import solve
from rayscreen.qp.submatrices import Submatrices
from rayscreen.qp.thresholds import FEW_COLUMNS
from rayscreen.system.threads import available_cores

_SIZE = 8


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
    for dtype in (np.float32, np.float64):
        add_rows(np.eye(_SIZE, dtype=dtype), np.arange(2), np.ones(2), np.zeros(_SIZE))
    is_first = add_rows.stats.cache_misses and add_rows.stats.cache_path
    # A frozen program's executable would start the program again.
    shared = is_first and available_cores() > 1 and not getattr(sys, "frozen", False)
    with _other_half_in_a_process() if shared else nullcontext():
        _use_solver(SINGLE)
        _use_series()
        _use_refinement()
    _use_other_half()


@contextmanager
def _other_half_in_a_process() -> Iterator[None]:
    """If it fails, this process compiles that half too, and meets the fault itself."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    command, silent = [sys.executable, "-P", "-m", __name__], subprocess.DEVNULL
    with subprocess.Popen(command, env=environment, stdin=silent, stderr=silent) as process:
        try:
            yield
            process.wait()
        finally:
            process.kill()


def _problem(dtype: Any) -> Problem:
    bound = np.full(_SIZE, 0.3)
    gram = StoredGram(np.eye(_SIZE, dtype=dtype))
    return Problem(gram, np.linspace(-1, 1, _SIZE), 0.1, -bound, bound, equality=True)


def _use_entries(precision: Precision) -> None:
    wide = place(Kernel("rbf"), np.zeros((_SIZE, 64)), None, precision.dtype)
    tiles = Tiles(Kernel("rbf"), wide, precision, 1)
    tiles.fill_own(np.empty((_SIZE, _SIZE), precision.dtype))
    tiles.accumulate_own(np.ones(_SIZE), np.zeros(_SIZE))


def _use_solver(precision: Precision) -> None:
    problem = _problem(precision.dtype)
    assert isinstance(problem.gram, StoredGram)
    whole = Submatrices(problem.gram, problem.gram.at_hand, np.array([0, _SIZE]))
    whole.solve(problem.terms, Options(), None)


def _use_series() -> None:
    series = Series("rbf", Sample(np.eye(_SIZE), _SIZE), _problem(np.float32).terms, Buffers())
    only = Instance(Kernel("rbf"), 1.0, 0.1, None, 1.0, math.inf, math.inf)
    list(series.solve([only], Options(), math.inf))


def _use_refinement() -> None:
    G, ones, rows = np.eye(2), np.ones(2), np.ones((1, 2))
    gradient_step(G, ones, ones, np.ones((1, 3, 2)), rows, np.ones((1, 3)), rows)
    for dtype in (np.float32, np.float64):
        divide(rows.astype(dtype), G.astype(dtype))


def _use_other_half() -> None:
    for precision in (SINGLE, DOUBLE):
        _use_entries(precision)
    likelihood("laplacian", np.eye(_SIZE), np.ones((_SIZE, 1)), np.ones(_SIZE), 1.0, 1.0)
    _use_solver(DOUBLE)
    problem = _problem(np.float64)
    Constants(problem, replace(problem), 1.0).applied_to(problem)
    Constants.prove(problem, solve(problem, Options()), 1.0)
    ones = np.ones(2)
    for columns in (2, FEW_COLUMNS + 1):
        solve(Problem(FactorGram(np.eye(2, columns)), ones, 0.0, -ones, ones, False), Options())


if __name__ == "__main__":
    gc.disable()
    _use_other_half()
