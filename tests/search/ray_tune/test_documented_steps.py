"""The command on a cluster made by `ray start`, as docs/clusters.md describes."""

import json
import os
import socket
import subprocess
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest

from rayscreen import load
from rayscreen.search.engines.ray_tune import settings
from tests.search.ray_tune.tools import PATIENCE, data, wait_for

RAY = [Path(sysconfig.get_path("scripts")) / "ray"]
TUNE = [sys.executable, "-m", "rayscreen", "tune", "data.csv", "--trials", "6", "--cv", "3"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture(scope="module")
def head(private_folder):
    """Its address, its dashboard's address, and the environment of a shell on its machine."""
    folder, port, dashboard = private_folder, free_port(), free_port()
    variables = os.environ | settings.local_cluster_settings(folder)
    variables.pop("RAY_ADDRESS", None)
    # Ray Client's proxy forks a server for each client, and gRPC's fork handlers can abort it.
    variables["GRPC_ENABLE_FORK_SUPPORT"] = "0"
    ports = [f"--port={port}", f"--dashboard-port={dashboard}"]
    # The defaults are fixed numbers, which another cluster on this machine may hold.
    variables["CLIENT_PORT"] = str(free_port())
    ports += [f"--ray-client-server-port={variables['CLIENT_PORT']}"]
    ports += [f"--dashboard-agent-listen-port={free_port()}"]
    ports += ["--min-worker-port=0", "--max-worker-port=0"]
    command = [*RAY, "start", "--head", "--block", "--num-cpus=1", *ports]
    with subprocess.Popen(command, env=variables, stdout=subprocess.DEVNULL) as process:
        try:
            ready = folder / "ray" / "ray_current_cluster"
            wait_for(lambda: ready.exists() or process.poll() is not None)
            assert process.poll() is None
            yield f"127.0.0.1:{port}", f"http://127.0.0.1:{dashboard}", variables
        finally:
            # `ray stop` would also end other clusters on this machine.
            children = psutil.Process(process.pid).children(recursive=True)
            process.kill()
            for child in children:
                with suppress(psutil.NoSuchProcess):
                    child.kill()


@pytest.fixture
def project(tmp_path):
    X, y = data()
    (tmp_path / "project").mkdir()
    frame = pd.DataFrame(X, columns=["a", "b", "c"]).assign(y=y)
    frame.to_csv(tmp_path / "project" / "data.csv", index=False)
    return tmp_path / "project"


def run(command, project, variables):
    return subprocess.run(
        command, cwd=project, env=variables, capture_output=True, text=True, timeout=2 * PATIENCE
    )


def assert_finished(out, project):
    assert json.loads((out / "summary.json").read_text())["trials"] == {"ok": 6}
    frame = pd.read_csv(project / "data.csv")
    assert np.corrcoef(load(out / "model.rayscreen").predict(frame), frame["y"])[0, 1] > 0.7


def test_address_joins_the_cluster(head, project):
    address, dashboard, variables = head
    done = run([*TUNE, "--address", address, "--out", "run"], project, variables)
    assert done.returncode == 0, done.stderr
    assert (
        f"Joined the Ray cluster at {address}; dashboard: {dashboard}" in done.stdout + done.stderr
    )
    assert_finished(project / "run", project)


def test_a_job_runs_the_same_command(head, project):
    address, dashboard, variables = head
    out = project.parent / "run"
    submit = [*RAY, "job", "submit", "--address", dashboard, "--working-dir", ".", "--"]
    done = run([*submit, *TUNE, "--out", out], project, variables)
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"Joined the Ray cluster at {address}" in done.stdout
    assert_finished(out, project)


THROUGH_THE_CLIENT = """
import os, ray
from tests.search.ray_tune.tools import searches_with_each_engine
ray.init(f"ray://127.0.0.1:{os.environ['CLIENT_PORT']}")
print(*searches_with_each_engine())
"""


def test_after_connecting_with_ray_client_a_search_is_local(head, project):
    done = run([sys.executable, "-c", THROUGH_THE_CLIENT], project, head[2])
    assert done.returncode == 0, done.stderr
    assert "{'local'}" in done.stdout
    assert "through Ray Client" in done.stdout


def test_a_wrong_token_gives_one_line(head, project):
    address, _, variables = head
    wrong = variables | {"RAY_AUTH_TOKEN": "0" * 64}
    done = run([*TUNE, "--address", address, "--out", "run"], project, wrong)
    assert done.returncode != 0
    assert "cannot join the Ray cluster" in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr
