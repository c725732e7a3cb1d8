"""The compiler and its cache, on a small package of loops that uses the real decorators."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from rayscreen.compiled import calls, jit

LOOP = f"""
from {jit.__name__} import compiled
from rayscreen.callee import scaled

@compiled
def loop(x):
    return scaled(x)
"""
CALLEE = f"""
from {jit.__name__} import leaf
from rayscreen.numbers import FACTOR

@leaf
def scaled(x):
    return FACTOR * x
"""
RUN = "from rayscreen.loop import loop; print(loop(1), loop(0.5), len(loop.stats.cache_hits))"
FULL_DISK = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300));"


def run(package, prelude=""):
    """Two results, and how many of their two loops came from the cache."""
    environment = {name: value for name, value in os.environ.items() if "NUMBA" not in name}
    command = [sys.executable, "-B", "-c", prelude + RUN]
    return subprocess.check_output(command, cwd=package.parent, env=environment, text=True).split()


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    package = tmp_path_factory.mktemp("original") / "rayscreen"
    own = package.parent / Path(*jit.__name__.split(".")).with_suffix(".py")
    own.parent.mkdir(parents=True)
    shutil.copy(jit.__file__, own)
    shutil.copy(calls.__file__, own.parent)
    sources = {"__init__": "", "loop": LOOP, "callee": CALLEE, "numbers": "FACTOR = 2", "other": ""}
    for name, text in sources.items():
        (package / f"{name}.py").write_text(text)
    assert run(package) == ["2", "1.0", "0"]
    return package


@pytest.fixture
def package(original, tmp_path):
    """A copy with new times of change, as a node or an installer makes."""
    return shutil.copytree(original, tmp_path / "rayscreen", copy_function=shutil.copy)


def test_an_update_is_noticed_in_any_file_that_goes_into_a_loop(package):
    (package / "other.py").write_text("UNRELATED = 1")
    assert run(package) == ["2", "1.0", "2"]
    before = jit.sources_digest(package)
    (package / "callee.py").write_text(CALLEE.replace("* x", "+ x"))
    assert jit.sources_digest(package) != before
    (package / "callee.py").write_text(CALLEE)
    (package / "numbers.py").write_text("FACTOR = 4")
    assert run(package) == ["4", "2.0", "0"]


def test_spoilt_files_and_a_full_disk_cost_only_time(package):
    empty, truncated = package.rglob("*.jit")
    empty.write_bytes(b"")
    truncated.write_bytes(truncated.read_bytes()[:-100])
    assert run(package, FULL_DISK) == ["2", "1.0", "0"]
    assert run(package) == ["2", "1.0", "0"]
    assert run(package) == ["2", "1.0", "2"]


@jit.part
def tail(pair):
    return pair[0][1:]


@jit.compiled
def tail_of_a_temporary(size):
    view = tail((np.arange(size) + 0.5, 0))
    return view, np.full(size, -1.0)  # which would take the temporary's memory, were it free


def test_a_returned_view_keeps_its_argument_alive():
    view, _ = tail_of_a_temporary(100)
    np.testing.assert_array_equal(view, np.arange(1, 100) + 0.5)
