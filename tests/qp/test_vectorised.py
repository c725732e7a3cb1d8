"""The loops that rely on LLVM's vectoriser. Those written in lanes need no such check."""

import os
import platform
import re
import subprocess
import sys

import numba
import numpy as np
import pytest

from rayscreen.compiled.stored import add_rows
from rayscreen.qp.optimality import measure


def code_of(loop, *arguments):
    options = loop.targetoptions | {"no_cpython_wrapper": False}
    options["pipeline_class"] = loop._compiler.pipeline_class
    fresh = numba.jit(loop.py_func, **options)  # cached code cannot be inspected
    fresh(*arguments)
    return fresh.inspect_llvm(fresh.signatures[0])


def test_the_check_and_row_sums_use_vector_instructions():
    Q, ones = np.eye(4, dtype=np.float32), np.ones(4)
    check = code_of(measure, 0 * ones, ones, -ones, ones, 0.1, True)
    assert re.search(r"llvm\.smax\.v\d+i64", check)
    assert re.search(r"fmul [\w ]*<\d+ x double>", code_of(add_rows, Q, np.arange(4), ones, ones))


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="compiles for x86")
def test_loops_use_the_whole_width_of_avx512(tmp_path):
    compile_only = (
        "from rayscreen.compiled.stored import add_rows\n"
        "add_rows.compile('(f4[:, ::1], i8[::1], f8[::1], f8[::1])')\n"
        "print(add_rows.inspect_asm(add_rows.signatures[0]))"
    )
    target = {"NUMBA_CPU_NAME": "icelake-server", "NUMBA_CPU_FEATURES": "+avx512f"}
    environment = os.environ | target | {"NUMBA_CACHE_DIR": str(tmp_path)}
    code = subprocess.check_output([sys.executable, "-c", compile_only], env=environment, text=True)
    assert re.search(r"vfmadd\w+pd.*%zmm", code)
