import signal
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.stats import loguniform
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import KFold, ShuffleSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_info

from rayscreen import SVR, RayscreenError, SearchCV
from rayscreen.models.registry import MODELS
from rayscreen.search.coordinator import Coordinator
from rayscreen.search.objective import Objective
from rayscreen.search.samplers import SAMPLERS
from rayscreen.system import clock
from tests.search.problems import FOLDS, GRID, dawdling, objective, regression, search, story

RANGES = {"C": loguniform(0.1, 100), "gamma": loguniform(0.01, 1)}
EASY = {"kernel": ["rbf"], "C": [1.0]}


@pytest.fixture
def watch(monkeypatch):
    """Stops the clock. Only `watch.pass_time`, and a minute for each `watch.slow`, move it."""

    class Watch:
        def __init__(self):
            self.seconds = 1.0

        def pass_time(self, seconds):
            self.seconds += seconds

        def slow(self, A, B):
            self.pass_time(60)
            return rbf_kernel(A, B)

    watch = Watch()
    monkeypatch.setattr(clock, "now", lambda: watch.seconds)
    return watch


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_one_worker_starts_all_but_the_first_trial_warm(sampler):
    spec = GRID if sampler == "grid" else RANGES
    results = search(None, spec, sampler=sampler, n_trials=14, seed=3, workers=1).results
    assert sum(result.source_trial is not None for result in results) == 13


@pytest.mark.parametrize("race", [False, True])
@pytest.mark.parametrize("sampler", ["random", "pso"])
def test_threads_repeat_a_search_whatever_holds_them_up(sampler, race):
    def run():
        problem = objective(150, scoring=dawdling)
        options = {"sampler": sampler, "n_trials": 20, "seed": 3, "workers": 3, "race": race}
        return story(search(problem, RANGES, **options).results)

    assert run() == run()


def test_the_number_of_workers_changes_no_candidate_or_score():
    one, many = (
        search(None, RANGES, sampler="random", n_trials=12, seed=0, workers=workers).results
        for workers in (1, 7)
    )
    assert [r.params for r in one] == [r.params for r in many]
    assert [r.score for r in one] == pytest.approx([r.score for r in many], rel=5e-3)


def test_preprocessing_is_fitted_once_a_fold_on_its_training_rows():
    sizes = []

    class Counting(StandardScaler):
        def fit(self, X, y=None):
            sizes.append(len(X))
            return super().fit(X)

    grid = {"svr__C": [0.1, 1, 10], "counting__with_mean": [True, False]}
    SearchCV(make_pipeline(Counting(), SVR()), grid, "pso", cv=3, n_jobs=2).fit(*regression())
    assert sizes == [60] * 6 + [90]


def test_the_process_is_left_as_it_was():
    def state():
        limits = [pool["num_threads"] for pool in threadpool_info()]
        return limits, signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)

    search()
    before = state()
    search(workers=3)
    assert state() == before
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("rayscreen_")]


def test_a_trial_over_its_limit_is_timed_out_and_the_search_goes_on(watch):
    outcome = search(None, [{"kernel": [watch.slow]}, EASY], trial_time_limit=1.5, workers=1)
    assert [result.status for result in outcome.results] == ["timed_out", "ok"]
    assert outcome.best.number == 1


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_only_a_higher_limit_makes_a_resume_rerun_what_timed_out(tmp_path, watch, sampler):
    spec = {"kernel": [watch.slow, "rbf"], "C": [1.0, 2.0]}

    def run(limit):
        ran, options = [], {"folder": tmp_path, "resume": True, "workers": 1, "sampler": sampler}
        outcome = search(
            None, spec, lambda p: ran.extend(p.latest), trial_time_limit=limit, **options
        )
        assert len((tmp_path / "trials.csv").read_text().splitlines()) == 5
        return [result.status for result in ran], [result.params for result in outcome.results]

    statuses, candidates = run(2)
    assert sorted(statuses) == ["ok", "ok", "timed_out", "timed_out"]
    assert run(2) == run(1) == ([], candidates)
    assert run(3) == (["timed_out"] * 2, candidates)
    assert run(np.inf) == (["ok"] * 2, candidates)
    assert run(np.inf) == ([], candidates)


def test_a_suspension_counts_against_neither_the_limit_nor_the_budget(monkeypatch):
    asleep = []

    def kernel(A, B):
        if not asleep:
            asleep.append(1e6)  # the wall clock jumps, and no processor time passes
        return rbf_kernel(A, B)

    times = {"monotonic": lambda: time.monotonic() + sum(asleep), "process_time": time.process_time}
    monkeypatch.setattr(clock, "time", SimpleNamespace(**times))
    monkeypatch.setattr(clock, "_last", clock._last)
    spec = {"kernel": [kernel], "C": [1.0, 2.0]}
    outcome = search(None, spec, trial_time_limit=1e4, time_budget=1e4, workers=1)
    assert asleep
    assert [result.status for result in outcome.results] == ["ok", "ok"]
    assert outcome.seconds + outcome.best.seconds < 1e4


def test_the_clock_counts_long_work_and_watched_waits(monkeypatch):
    wall, used = [0.0], [0.0]
    times = SimpleNamespace(monotonic=lambda: sum(wall), process_time=lambda: sum(used))
    monkeypatch.setattr(clock, "time", times)
    monkeypatch.setattr(clock, "_last", (0.0, 0.0, 0.0))
    wall.append(50)
    used.append(100)  # on two cores
    assert clock.now() == 50
    for _ in range(100):
        wall.append(0.125)
        clock.now()
    assert clock.now() == 62.5
    wall.append(60)
    assert 62.5 <= clock.now() < 63


def test_an_unconverged_trial_never_wins():
    outcome = search(None, [{"C": [10.0], "max_iter": [5]}, {"C": [1e-3]}])
    assert [result.status for result in outcome.results] == ["unconverged", "ok"]
    assert outcome.best.number == 1


def test_the_time_budget_keeps_what_finished(watch):
    options = {"sampler": "random", "n_trials": 10**6, "time_budget": 1.0}
    outcome = search(None, RANGES, lambda progress: watch.pass_time(0.3), **options)
    assert outcome.stopped_by == "time_budget"
    assert {result.status for result in outcome.results} == {"ok"}


def test_the_time_budget_holds_inside_a_solve(watch):
    one_fold = objective(cv=ShuffleSplit(1, random_state=0))
    with pytest.raises(RayscreenError, match="no trial finished within"):
        search(one_fold, {"kernel": [watch.slow]}, time_budget=0.2, trial_time_limit=np.inf)


def test_an_endless_candidate_does_not_take_its_batch_past_the_budget(watch):
    def slow(A, B):
        watch.pass_time(0.9)  # more than a fold's share of the budget
        return rbf_kernel(A, B)

    spec = [{"C": [0.1, 0.2]}, {"kernel": [slow], "C": [1e3]}]
    outcome = search(None, spec, workers=1, time_budget=2.0)
    assert outcome.stopped_by == "time_budget"
    assert [result.number for result in outcome.results] == [0, 1]


def test_ctrl_c_stops_a_solve_and_keeps_the_finished_trials(monkeypatch):
    stopped, stop = threading.Event(), Coordinator.stop
    monkeypatch.setattr(Coordinator, "stop", lambda *arguments: (stop(*arguments), stopped.set()))

    def interrupted(A, B):
        if not stopped.is_set():
            signal.raise_signal(signal.SIGINT)
            stopped.wait()
        return rbf_kernel(A, B)

    # With this seed the swarm, which asks for one candidate at a time, begins with the easy one.
    problem, spec = objective(cv=ShuffleSplit(1, random_state=0)), [EASY, {"kernel": [interrupted]}]
    outcome = search(problem, spec, sampler="pso", seed=1, workers=1)
    assert outcome.stopped_by == "interrupt"
    assert [result.params["kernel"] for result in outcome.results] == ["rbf"]


def test_ctrl_c_reaches_the_caller_of_searchcv_with_the_results_kept():
    calls = []

    def scorer(estimator, X, y):
        calls.append(1)
        if len(calls) == 7:
            signal.raise_signal(signal.SIGINT)
        return estimator.score(X, y)

    searching = SearchCV(SVR(), RANGES, "pso", 500, cv=2, scoring=scorer, n_jobs=1)
    with pytest.raises(KeyboardInterrupt):
        searching.fit(*regression())
    assert 3 <= len(searching.cv_results_["params"]) < 500
    assert searching.best_params_ in searching.cv_results_["params"]


@pytest.mark.parametrize("sampler", ["grid", "random"])
def test_a_race_prunes_most_and_keeps_the_winner_exact(sampler):
    grid = {"C": [0.1, 1.0, 10.0, 100.0], "gamma": [0.003, 0.03, 0.3, 3.0], "epsilon": [0.05, 0.2]}
    problem = objective(300, cv=KFold(5))
    options = {"sampler": sampler, "n_trials": 32, "seed": 0, "workers": 2}
    spec = grid if sampler == "grid" else RANGES
    full, raced = search(problem, spec, **options), search(problem, spec, race=True, **options)
    finished = [result for result in raced.results if result.status == "ok"]
    pruned = [result for result in raced.results if result.status == "pruned"]
    assert len(finished) + len(pruned) == 32
    assert len(pruned) > 10
    assert all(np.isnan(result.score) for result in pruned)
    assert raced.best.score == pytest.approx(full.best.score, rel=2e-3)
    for result in finished:
        assert result.score == pytest.approx(full.results[result.number].score, rel=2e-3)


def test_a_race_is_not_misled_by_a_first_fold_unlike_the_others():
    X, y = regression(400)
    noise = np.random.default_rng(0).normal(size=80)
    y[:80] = 0.3 * noise  # here a constant predicts best
    problem = Objective(SVR(), X, y, KFold(5).split(X), "neg_mean_squared_error")
    grid = {"C": [0.001, 0.01, 0.1, 1.0, 10.0], "gamma": [0.01, 0.1]}
    raced, full = search(problem, grid, race=True, workers=1), search(problem, grid)
    assert np.argmax([r.test_scores["score"][0] for r in full.results]) != full.best.number
    assert raced.best.params == full.best.params


@pytest.mark.parametrize(
    "scoring", ["r2", "neg_root_mean_squared_error", "neg_median_absolute_error"]
)
def test_a_race_with_any_scorer_and_weights_can_be_resumed(tmp_path, scoring):
    problem = objective(200, scoring, cv=KFold(5), sample_weight=np.arange(200) % 3)
    options = {"sampler": "random", "seed": 0, "race": True, "folder": tmp_path, "workers": 1}
    search(problem, RANGES, n_trials=8, **options)
    raced = search(problem, RANGES, n_trials=16, resume=True, **options)
    full = search(problem, RANGES, sampler="random", seed=0, n_trials=16)
    assert "pruned" in {result.status for result in raced.results[8:]}
    assert raced.best.params == full.best.params


@pytest.mark.parametrize("model", ["twsvr", "svc", "twsvm"])
def test_every_family_can_race(model):
    X, y = regression(200)
    y = 1000 * y if model == "twsvr" else y > 0
    problem = Objective(MODELS[model](), X, y, KFold(5).split(X))
    grid = {"C": [0.1, 1.0, 10.0], "gamma": [0.03, 0.3, 30.0]}
    raced, full = search(problem, grid, race=True), search(problem, grid)
    assert "pruned" in {result.status for result in raced.results}
    assert raced.best.score == pytest.approx(full.best.score, rel=2e-3)


@pytest.mark.parametrize("workers", [1, 3])
def test_a_race_goes_on_with_those_that_lost_only_to_a_lucky_start(workers):
    def lucky(model, X, y):
        """The largest C is far ahead on the first fold, and last in the end."""
        C, is_first = model[-1].C, np.array_equal(X, first_fold)
        return (1.0 if is_first else -9.0) if C == 12 else C / 1000

    X, _ = regression()
    first_fold = X[next(FOLDS.split(X))[1]]
    grid = {"C": [float(C) for C in range(1, 13)]}
    raced = search(objective(scoring=lucky), grid, race=True, workers=workers)
    assert raced.best.params == {"C": 11}
    assert len(raced.results) == 12
