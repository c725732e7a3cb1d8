"""A cluster that grows: the test reads the demand that Ray gives an autoscaler, and adds nodes."""

import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest
import ray
from ray.autoscaler.v2.sdk import get_cluster_status
from ray.cluster_utils import Cluster

from rayscreen import RayscreenError
from rayscreen.search.engines.ray_tune import settings
from rayscreen.search.engines.ray_tune.session import ray_session
from tests.search.ray_tune import tools
from tests.search.ray_tune.tools import search, wait_for

ROOMY = 2**31


class Growing:
    """Its head has a core, but too little memory for a worker."""

    def __init__(self, folder):
        self.variables = settings.local_cluster_settings(folder)
        self.cluster = Cluster()
        quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 300}
        self.add(2**27, include_dashboard=False, _system_config=quick)

    def add(self, memory, **options):
        with settings.environment(self.variables):
            return self.cluster.add_node(node_ip_address="127.0.0.1", memory=memory, **options)

    def demand(self):
        """A shape for each worker that has no room."""
        groups = get_cluster_status(self.cluster.address).resource_demands.placement_group_demand
        shapes = (shape for group in groups for shape in group.bundles_by_count)
        return [shape.bundle for shape in shapes for _ in range(shape.count)]


@pytest.fixture(scope="module")
def growing(private_folder):
    growing = Growing(private_folder)
    try:
        with ray_session(growing.cluster.address):
            yield growing
    finally:
        growing.cluster.shutdown()


@dataclass
class Gate:
    """A scorer that says where it runs, and holds its worker until the gate opens."""

    folder: Path

    def __call__(self, estimator, X, y):
        (self.folder / f"worker-{os.getpid()}").touch()
        wait_for((self.folder / "open").exists)
        return tools.score(estimator, X, y)


def test_nodes_are_asked_for_and_used_and_a_lost_one_is_one_line(growing, tmp_path, capfd):
    said = []
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(
            search, Gate(tmp_path), announce=said.append, sampler="pso", n_trials=48
        )
        try:
            (larger,) = wait_for(growing.demand)
            assert 2**28 < larger["memory"] < ROOMY
            growing.add(ROOMY)
            wait_for(lambda: list(tmp_path.glob("worker-*")))
            wait_for(lambda: len(growing.demand()) > 2)
            assert all(shape == larger for shape in growing.demand())
            second = growing.add(ROOMY)
            wait_for(lambda: len(list(tmp_path.glob("worker-*"))) == 2)
            growing.cluster.remove_node(second, allow_graceful=False)
            wait_for(lambda: any("was lost" in line for line in said))
        finally:
            (tmp_path / "open").touch()
        assert [result.status for result in running.result().results] == ["ok"] * 48
    wait_for(lambda: not growing.demand())
    assert sum("Ray node" in line and "lost" in line for line in said) == 1
    assert "raylet" not in "".join(capfd.readouterr())


class Doubt(UserWarning):
    pass


def reads_and_warns(estimator, X, y):
    warnings.warn(Path("note.txt").read_text(), Doubt, stacklevel=1)
    return tools.score(estimator, X, y)


def test_a_scorer_has_the_drivers_folder_and_warning_filters(growing, tmp_path, monkeypatch):
    if ray.cluster_resources()["CPU"] < 2:
        growing.add(ROOMY)
    monkeypatch.chdir(tmp_path)
    Path("note.txt").write_text("few rows")
    with pytest.warns(Doubt, match="few rows") as caught:
        search(reads_and_warns, space={"C": [1.0, 2.0]})
    assert [Path(one.filename).name for one in caught if one.category is Doubt] == [
        "test_growth.py"
    ]
    with (
        warnings.catch_warnings(action="error", category=Doubt),
        pytest.raises(RayscreenError, match="few rows"),
    ):
        search(reads_and_warns, space={"C": [1.0, 2.0]})
