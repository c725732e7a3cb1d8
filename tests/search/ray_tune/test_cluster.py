"""Searches on a real two-node cluster, in a Ray session that the user opened."""

import contextlib
import multiprocessing
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import ray
from ray import tune
from ray.cluster_utils import Cluster
from ray.util import state
from scipy.stats import loguniform
from sklearn.model_selection import GridSearchCV
from sklearn.svm import NuSVR
from threadpoolctl import threadpool_info

from rayscreen import RayscreenError, SearchCV
from rayscreen.search.engines.ray_tune import dispatch, settings
from rayscreen.search.engines.ray_tune.session import ray_session
from tests.search.problems import story
from tests.search.ray_tune import tools
from tests.search.ray_tune.tools import Meeting, assert_matches_libsvm, node_of, search, wait_for

RANGES = {"C": loguniform(0.1, 10), "gamma": loguniform(0.1, 1)}
QUICK = {
    "metrics_report_interval_ms": 500,
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 300,
}


class Nodes:
    """One-core nodes under rayscreen's safe settings."""

    def __init__(self, folder):
        self.folder = folder
        # A careless node's BLAS would use four threads.
        self.variables = settings.local_cluster_settings(folder) | {"OMP_NUM_THREADS": "4"}
        self.cluster = Cluster()

    def add(self, first_on_path=None, **options):
        variables = dict(self.variables)
        if first_on_path:
            variables["PYTHONPATH"] = f"{first_on_path}{os.pathsep}{variables['PYTHONPATH']}"
        with settings.environment(variables):
            return self.cluster.add_node(node_ip_address="127.0.0.1", memory=2**31, **options)


@pytest.fixture(scope="module")
def nodes(tmp_path_factory, private_folder):
    """The second node has a broken copy of rayscreen, so it works only with the shipped one."""
    stale = tmp_path_factory.mktemp("stale")
    (stale / "rayscreen").mkdir()
    (stale / "rayscreen" / "__init__.py").write_text("raise ImportError('a stale copy')")
    nodes = Nodes(private_folder)
    try:
        # Any free ports, as another test's cluster may hold the usual ones.
        nodes.add(_system_config=QUICK, dashboard_port=0, dashboard_agent_listen_port=0)
        nodes.add(stale)
        # Ray puts the driver's working folder on the workers' path.
        with contextlib.chdir(tmp_path_factory.mktemp("elsewhere")):
            port = nodes.cluster.address.rpartition(":")[2]
            ray.init(f"[::ffff:127.0.0.1]:{port}")
        yield nodes
    finally:
        ray.shutdown()
        nodes.cluster.shutdown()


def owner_name():
    (name,) = ray.util.list_named_actors()
    return name


@dataclass
class Inspector(Meeting):
    """Also checks, inside each worker, what it was given."""

    def __call__(self, estimator, X, y):
        if not (self.folder / f"worker-{os.getpid()}").exists():
            blas = [pool for pool in threadpool_info() if pool["user_api"] == "blas"]
            assert {pool["num_threads"] for pool in blas} == {1}
            (bundle,) = ray.util.get_current_placement_group().bundle_specs
            assert bundle["CPU"] == 1
            assert bundle["memory"] > 2**28
        return super().__call__(estimator, X, y)


@pytest.fixture(scope="module")
def finished(nodes, tmp_path_factory):
    """One ordinary search, and its name."""
    names = []

    def on_progress(progress):
        if progress.done:
            names.append(owner_name())

    inspector = Inspector(tmp_path_factory.mktemp("meeting"))
    outcome = search(inspector, on_progress, sampler="pso", n_trials=48)
    return outcome, names[0]


def test_scores_are_libsvms(finished):
    assert_matches_libsvm(finished[0])


def test_one_reused_worker_on_each_node_gets_work(finished):
    results = finished[0].results
    assert len({node_of(result) for result in results}) == 2
    assert len({result.worker for result in results}) == 2


def test_trials_start_from_solutions_made_on_another_node(finished):
    results = finished[0].results
    warm = [result for result in results if result.source_trial is not None]
    assert any(node_of(result) != node_of(results[result.source_trial]) for result in warm)


def test_the_users_session_is_left_running_and_free(finished):
    assert ray.is_initialized()
    wait_for(lambda: ray.available_resources().get("CPU") == 2)
    wait_for(lambda: not ray.util.list_named_actors())


def test_metrics_can_be_scraped(finished, nodes):
    outcome, name = finished
    url = f"http://127.0.0.1:{nodes.cluster.head_node.metrics_export_port}/metrics"
    token = os.environ.get("RAY_AUTH_TOKEN") or settings.token_file().read_text().strip()

    def scrape():
        pattern = rf'^ray_rayscreen_(\w+){{.*search="{name}".*}} (\S+)$'
        found = re.findall(pattern, tools.fetch(url, token), re.MULTILINE)
        values = {metric: float(value) for metric, value in found}
        return values if values.get("trials_done") == len(outcome.results) else None

    values = wait_for(scrape)
    assert values["best_score"] == pytest.approx(outcome.best.score)
    for share in ("screened_proved", "screened_set_aside"):
        mean = np.mean([getattr(result, share) for result in outcome.results])
        assert values[share] == pytest.approx(mean)
    hits = np.mean([result.source_trial is not None for result in outcome.results])
    assert values["store_hit_rate"] == pytest.approx(hits)
    assert values["store_bytes"] >= 8 * 60 * 3 * len(outcome.results)


def test_the_dashboard_has_readable_names_and_a_line_for_each_fit(finished, nodes):
    outcome, name = finished
    address = f"http://{nodes.cluster.webui_url}"
    actors = {(a.class_name, a.repr_name) for a in state.list_actors(address, detail=True)}
    assert ("SearchWorker", f"worker of {name}") in actors
    assert ("SolutionOwner", f"solution store of {name}") in actors
    logs = Path(nodes.cluster.head_node.get_logs_dir_path()).glob(f"{name}-*.log")
    text = "".join(log.read_text() for log in logs)
    assert re.search(r"^solving trial \d+ \(C=", text, re.MULTILINE)
    fits = re.findall(r"^trial (\d+), fold (\d): ok .*: C=.*gamma=", text, re.MULTILINE)
    assert sorted(fits) == sorted((str(r.number), fold) for r in outcome.results for fold in "012")


def test_a_killed_worker_loses_nothing_and_makes_no_noise(nodes, tmp_path, capfd):
    counted = []
    outcome = search(tools.DiesOnce(tmp_path / "died"), lambda p: counted.extend(p.latest))
    assert (tmp_path / "died").exists()
    assert len(counted) == len(outcome.results)
    assert_matches_libsvm(outcome)
    assert "Trial" not in "".join(capfd.readouterr())


def test_the_general_route_gives_scikit_learns_scores(nodes):
    grid = {"kernel": ["rbf", "sigmoid"], "nu": [0.3, 0.6]}
    ours = SearchCV(NuSVR(), grid, engine="ray").fit(*tools.data())
    expected = GridSearchCV(NuSVR(), grid).fit(*tools.data()).cv_results_["mean_test_score"]
    np.testing.assert_allclose(ours.cv_results_["mean_test_score"], expected)
    assert "local" not in {trial.worker for trial in ours.trials_}


def test_a_killed_store_actor_is_replaced(nodes):
    killed = []

    def on_progress(progress):
        if progress.done and not killed:
            ray.kill(ray.get_actor(owner_name()))
            killed.append(progress.done)
            wait_for(lambda: not ray.util.list_named_actors())
        elif killed and (names := ray.util.list_named_actors()):
            killed.append(names)

    assert_matches_libsvm(search(SlowWithoutOwner(), on_progress))
    assert len(killed) > 1


class SlowWithoutOwner:
    """Keeps the search from ending before the driver has noticed that the owner is dead."""

    def __call__(self, estimator, X, y):
        wait_for(ray.util.list_named_actors)
        return tools.score(estimator, X, y)


def test_lost_solutions_cost_only_their_warm_starts(nodes):
    def lose_everything(progress):
        if 0 < progress.done < 7:
            owner = ray.get_actor(owner_name())
            ray.get([owner.drop.remote(batch) for batch in range(30)])

    outcome = search(on_progress=lose_everything, sampler="pso", workers=1)
    assert_matches_libsvm(outcome)
    assert sum(result.source_trial is None for result in outcome.results) > 2


@dataclass
class Trap:
    """Holds the other nodes until `node` has a batch, and that node for good."""

    folder: Path

    def __call__(self, estimator, X, y):
        (self.folder / "started").touch()
        if "doomed" in ray.get_runtime_context().get_node_labels():
            (self.folder / "caught").touch()
            wait_for(lambda: False)
        wait_for((self.folder / "caught").exists)
        return tools.score(estimator, X, y)


def test_a_node_that_joins_gets_work_and_its_removal_loses_nothing(nodes, tmp_path):
    counted = []
    with ThreadPoolExecutor(1) as pool:
        options = {"on_progress": lambda p: counted.extend(p.latest), "sampler": "pso"}
        running = pool.submit(search, Trap(tmp_path), **options)
        wait_for((tmp_path / "started").exists)
        node = nodes.add(labels={"doomed": "yes"})
        wait_for((tmp_path / "caught").exists)
        nodes.cluster.remove_node(node, allow_graceful=False)
        outcome = running.result()
    assert len(counted) == len(outcome.results)
    assert_matches_libsvm(outcome)


def test_searches_side_by_side_repeat_a_lone_one_exactly(nodes, tmp_path):
    """A start taken from the other search would change the last digits of a score."""

    def swarm(seed, scoring):
        outcome = search(scoring, None, RANGES, seed, sampler="pso", n_trials=20, workers=1)
        assert len({result.worker for result in outcome.results}) == 1
        return [(result.params, result.score, result.source_trial) for result in outcome.results]

    variables = dict(os.environ)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(swarm, [0, 1], [Meeting(tmp_path)] * 2)
    assert variables == dict(os.environ)
    assert first != second
    assert first == swarm(0, tools.score)


@pytest.mark.parametrize(("sampler", "race"), [("pso", False), ("random", True)])
def test_delays_and_a_lost_worker_leave_the_local_engines_very_results(
    nodes, tmp_path, sampler, race
):
    options = {"space": RANGES, "sampler": sampler, "n_trials": 30, "workers": 2, "race": race}
    scorer = tools.Dawdles(tools.DiesOnce(tmp_path / "died") if race else Meeting(tmp_path))
    on_ray = search(scorer, **options).results
    assert story(on_ray) == story(search(tools.score, engine="local", **options).results)
    assert race == any(result.status == "pruned" for result in on_ray)


def test_a_short_search_gets_a_core_from_a_long_one_which_then_takes_it_back(nodes, tmp_path):
    def workers():
        return len(list(tmp_path.glob("worker-*")))

    def on_progress(progress):
        if workers() > 2:
            raise RayscreenError("enough")

    slow = tools.Dawdles(Meeting(tmp_path))
    with ThreadPoolExecutor(1) as pool:
        long = pool.submit(search, slow, on_progress, RANGES, sampler="pso", n_trials=10**5)
        wait_for(lambda: workers() == 2)
        assert_matches_libsvm(search())
        with pytest.raises(RayscreenError, match="enough"):
            long.result(tools.PATIENCE)


def stalls_at_a_small_gamma(estimator, X, y):
    wait_for(lambda: estimator.gamma > 0.1)
    return tools.score(estimator, X, y)


def test_ctrl_c_keeps_finished_trials_and_frees_the_cluster(nodes):
    before = [signal.getsignal(s) for s in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)]
    variables, counted = dict(os.environ), []

    def interrupt(progress):
        if progress.done and not counted:
            signal.raise_signal(signal.SIGINT)
        counted.extend(progress.latest)

    outcome = search(stalls_at_a_small_gamma, interrupt)
    assert outcome.stopped_by == "interrupt"
    assert 0 < len(outcome.results) == len(counted) < 48
    wait_for(lambda: ray.available_resources().get("CPU") == 2)
    assert before == [signal.getsignal(s) for s in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)]
    assert variables == dict(os.environ)


def test_thousands_of_candidates_go_in_batches_over_several_experiments(nodes, monkeypatch):
    monkeypatch.setattr(dispatch, "_TRIALS_PER_WORKER", 7)
    reports = []
    outcome = search(
        on_progress=lambda progress: reports.append(len(progress.latest)),
        space={"C": loguniform(0.001, 0.01), "gamma": [0.1]},
        sampler="random",
        n_trials=5000,
    )
    assert [result.number for result in outcome.results] == list(range(5000))
    assert {result.status for result in outcome.results} == {"ok"}
    assert sum(reports) == 5000
    assert len({result.worker for result in outcome.results}) > 2
    files = [path for path in nodes.folder.rglob("*") if path.is_file()]
    assert sum(path.stat().st_size for path in files) < 100 * 2**20


def test_a_search_says_what_it_waits_for_and_its_budget_ends_the_wait(nodes):
    said, taken = [], ray.util.placement_group([{"CPU": 1}] * 2)
    ray.get(taken.ready())
    try:
        with pytest.raises(RayscreenError, match="time budget ended in the wait for 1 core and"):
            search(announce=said.append, time_budget=0.1)
    finally:
        ray.util.remove_placement_group(taken)
    (line,) = said
    assert re.fullmatch(
        r"Waiting for 1 core and 0\.\d+ GiB on one Ray node \(.*0 of 2 cores.*", line
    )
    wait_for(lambda: ray.available_resources().get("CPU") == 2)


def test_a_trainable_that_holds_the_cores_searches_on_its_own_one(nodes, tmp_path):
    def trainable(config):
        from tests.search.ray_tune.tools import searches_with_each_engine

        return {"answers": searches_with_each_engine()}

    # On the head: the other node's rayscreen is broken.
    cores = tune.PlacementGroupFactory([{"CPU": 1, "node:__internal_head__": 0.01}, {"CPU": 1}])
    options = tune.RunConfig(storage_path=str(tmp_path), verbose=0)
    with settings.signals_kept():
        (result,) = tune.Tuner(tune.with_resources(trainable, cores), run_config=options).fit()
    workers, threads, refusal = result.metrics["answers"]
    assert (workers, threads) == ({"local"}, 1)
    assert "holds cores itself" in refusal


def test_a_forked_child_searches_locally(nodes):
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe()
    child = context.Process(target=lambda: writer.send(tools.searches_with_each_engine()))
    child.start()
    try:
        assert reader.poll(tools.PATIENCE)
        workers, _, refusal = reader.recv()
    finally:
        child.kill()
        child.join()
    assert workers == {"local"}
    assert "in a fork" in refusal


def test_a_session_refuses_the_address_of_another_cluster(nodes):
    with ray_session(nodes.cluster.address):
        pass
    with pytest.raises(RayscreenError, match="cannot use the one at"), ray_session("127.0.0.1:1"):
        pass
    assert ray.is_initialized()


def test_a_node_with_another_release_of_a_library_gives_one_error(nodes, tmp_path):
    (tmp_path / "numba-0.1.0.dist-info").mkdir()
    (tmp_path / "numba-0.1.0.dist-info" / "METADATA").write_text("Name: numba\nVersion: 0.1.0\n")
    node = nodes.add(tmp_path)
    try:
        with pytest.raises(RayscreenError, match=r"node .* numba is 0\.1\.0 there and") as caught:
            search(Meeting(tmp_path, 3))
    finally:
        nodes.cluster.remove_node(node, allow_graceful=False)
    assert "\n" not in str(caught.value)
