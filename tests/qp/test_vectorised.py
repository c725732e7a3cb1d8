"""The loops that rely on LLVM's vectoriser. Those written in lanes need no such check."""

import re

import numba
import numpy as np

from rayscreen.compiled.tiles import add_rows
from rayscreen.qp.smo import Subproblem, pair_steps


def code_of(loop, *arguments):
    options = loop.targetoptions | {"no_cpython_wrapper": False}
    fresh = numba.jit(loop.py_func, **options)  # cached code cannot be inspected
    fresh(*arguments)
    return fresh.inspect_llvm(fresh.signatures[0])


def test_pair_steps_and_row_sums_use_vector_instructions():
    Q, ones = np.eye(4, dtype=np.float32), np.ones(4)
    steps = code_of(pair_steps, Subproblem(Q, ones, 0 * ones, -ones, ones, 0.1, True), 0.1, 1)
    assert re.search(r"fdiv [\w ]*<\d+ x float>", steps)
    assert re.search(r"fmul [\w ]*<\d+ x float>", steps)
    assert re.search(r"fmul [\w ]*<\d+ x double>", code_of(add_rows, Q, np.arange(4), ones, ones))
