"""The whole `tune` command on each engine, beside what Ray takes to start and stop by itself."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from benchmarks.common import Row, find, timed
from rayscreen.search.engines.ray_tune import settings

ROUNDS = 3
BARE_RAY = """
import ray

@ray.remote
class Empty:
    def ready(self):
        pass

ray.init("local", num_gpus=0)
actors = [Empty.remote() for _ in range(2)]
ray.get([actor.ready.remote() for actor in actors])
ray.shutdown()
"""


def whole_command(folder: Path) -> Iterator[Row]:
    """`tune --space svr` on abalone, from Python's start to its end: medians of rounds in turn."""
    table = find(folder, "abalone")
    rounds = [(_tune(table, "local"), _tune(table, "ray"), _bare_ray()) for _ in range(ROUNDS)]
    local, ray, bare = map(statistics.median, zip(*rounds, strict=True))
    yield {"what": "tune --engine local", "seconds": local}
    yield {"what": "tune --engine ray", "seconds": ray}
    yield {"what": "the difference", "seconds": ray - local}
    yield {"what": "ray.init, two empty actors and ray.shutdown", "seconds": bare}


def default_command(folder: Path) -> Iterator[Row]:
    """The command with no option but `--out`, on Ray, and on small tables the plain space too."""
    for name in ("concrete", "abalone", "wine_white", "bike_hour", "california"):
        table = find(folder, name)
        rows = len(table.read_bytes().splitlines()) - 1
        plain = _tune(table, "ray", "plain") if rows <= 5000 else None
        seconds = _tune(table, "ray", "default")
        yield {"table": name, "rows": rows, "default, s": seconds, "plain, s": plain}


def _tune(table: Path, engine: str, space: str = "svr") -> float:
    # The address keeps the search off any cluster that is running.
    where = ["--engine", engine, *["--address", "local"] * (engine == "ray")]
    with tempfile.TemporaryDirectory() as scratch:
        options = ["--space", space, "--out", str(Path(scratch, "run")), *where]
        return _python(["-m", "rayscreen", "tune", str(table), *options], os.environ)


def _bare_ray() -> float:
    """Under the settings that keep Ray private, and otherwise as Ray chooses."""
    folder = settings.make_private_folder()
    try:
        with settings.ensured_token(folder):
            private = settings.local_cluster_settings(folder)
            safe = {name: value for name, value in private.items() if "prestart" not in name}
            return _python(["-c", BARE_RAY], os.environ | safe)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _python(arguments: list[str], variables: Mapping[str, str]) -> float:
    command = [sys.executable, *arguments]
    return timed(lambda: subprocess.run(command, env=variables, check=True, capture_output=True))[1]
