"""The coordinator driven as a cluster would: out of order, with batches lost and repeated."""

import heapq
import itertools
import math
import pickle
import random
from dataclasses import replace
from threading import Event

import pytest
from scipy.stats import loguniform
from sklearn.model_selection import KFold, ShuffleSplit

from rayscreen.search.batch import BatchReport, Solved, TrialRunner
from rayscreen.search.coordinator import Coordinator
from rayscreen.search.evaluation import FoldResult
from rayscreen.search.records import SearchSettings
from rayscreen.search.samplers import SAMPLERS, make_sampler
from rayscreen.system import clock
from tests.search.problems import GRID, objective, search, space, story

OVERHEAD = 1e-4
RANGES = {"C": loguniform(0.1, 100), "gamma": loguniform(0.01, 1)}


def coordinator(spec=GRID, sampler="grid", n_trials=None, workers=1, problem=None, **settings):
    drawing = make_sampler(sampler, space(spec), n_trials=n_trials, seed=0)
    driver = Coordinator(problem or objective(), drawing, SearchSettings(**settings))
    driver.workers = workers
    return driver


def shipped(value):
    return pickle.loads(pickle.dumps(value))


def first_tasks(driver):
    """All that is done on the first fold, in its order."""
    runner, tasks = TrialRunner(driver.objective), []
    while work := driver.next_batch():
        report, solutions = runner.run(*work)
        if work[0].sweeps[0].fold == 0:
            tasks += work[0].sweeps[0].tasks[: len(report.sweeps[0])]
        driver.record(report, solutions)
    return tasks


def drive(driver, seed, lose_solutions=False):
    """On workers that come and go, end in any order, stop early and are sometimes lost."""
    rng, told, running, stored, losses = random.Random(seed), [], [], {}, 2
    driver.listeners.append(lambda progress: told.extend(progress.latest))
    driver.store.on_evict = stored.pop
    runners = [TrialRunner(shipped(driver.objective), name) for name in "abc"]
    while not driver.finished:
        for runner in rng.sample(runners, rng.randint(1, 3)):
            if work := driver.next_batch(rng.choice([0, OVERHEAD]), runner.worker):
                running.append((runner, *work))
        runner, batch, payloads = running.pop(rng.randrange(len(running)))
        sources = [] if lose_solutions and rng.random() < 0.3 else [stored[n] for n in payloads]
        batch = replace(shipped(batch), seconds=rng.choice([0, 0.003, 1]))
        report, stored[batch.number] = shipped(runner.run(batch, sources))
        if losses and rng.random() < 0.2:
            losses -= 1
            driver.give_back(batch.number)
        driver.record(report, batch.number)
        driver.record(report)
        if rng.random() < 0.5:
            driver.plan()
    assert driver.error is None
    return told


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_no_candidate_is_lost_or_counted_twice(sampler):
    told = drive(coordinator(sampler=sampler, workers=3), 0, lose_solutions=True)
    assert sorted(result.number for result in told) == list(range(16))
    expected = {str(result.params): result.score for result in search().results}
    assert {str(r.params): r.score for r in told} == pytest.approx(expected, rel=5e-3)


@pytest.mark.parametrize("race", [False, True])
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_neither_timings_nor_losses_nor_evictions_change_a_digit(sampler, race):
    def run(seed):
        spec = [GRID, {**GRID, "model": ["twsvr"]}] if sampler == "grid" else RANGES
        driver = coordinator(spec, sampler, 20, 2, objective(150, cv=KFold(4)), race=race)
        driver.store.max_trials = 5
        return drive(driver, seed)

    first, second = run(0), run(1)
    assert story(first) == story(second)
    assert race == any(result.status == "pruned" for result in first)


@pytest.mark.parametrize("folds", [1, 5])
def test_two_workers_stay_busy_on_trials_that_differ_tenfold(folds):
    problem = objective(cv=ShuffleSplit(folds, random_state=0))
    driver, rng = coordinator(RANGES, "pso", 200, 2, problem), random.Random(0)
    costs, running, now, busy = [10 ** rng.random() for _ in range(200)], [], 0.0, 0.0
    while not driver.finished:
        while len(running) < 2 and (work := driver.next_batch()):
            (sweep,) = work[0].sweeps
            seconds = costs[sweep.tasks[0].candidate.number]
            solved = Solved(FoldResult(scores={"score": rng.random()}), False, 0)
            heapq.heappush(running, (now + seconds, work[0].number, [[solved]]))
            busy += seconds
        now, number, sweeps = heapq.heappop(running)
        driver.record(BatchReport(number, "", sweeps))
    assert len(driver.results) == 200
    assert busy / (2 * now) > 0.96


@pytest.mark.parametrize("workers", [2, 3, 4])
def test_five_folds_take_turns_on_fewer_workers(workers):
    """One more batch waits in a queue, as on the local engine."""
    driver = coordinator(RANGES, "random", 100, workers, objective(cv=KFold(5)))
    running, free, now, fit = [], [0.0] * workers, 0.0, 0.005
    while not driver.finished:
        while len(running) <= workers and (work := driver.next_batch()):
            batch = work[0]
            count = min(len(batch.sweeps[0].tasks), math.ceil(batch.seconds / fit))
            solved = Solved(FoldResult(scores={"score": 0.0}, solve_time=fit), False, 0)
            end = max(now, heapq.heappop(free)) + count * fit
            heapq.heappush(free, end)
            heapq.heappush(running, (end, batch.number, [[solved] * count]))
        now, number, sweeps = heapq.heappop(running)
        driver.record(BatchReport(number, "", sweeps))
    assert 500 * fit / (workers * now) > 0.95


def test_a_candidate_that_kills_its_workers_fails_alone():
    driver = coordinator()
    runner = TrialRunner(driver.objective)
    while work := driver.next_batch(OVERHEAD):
        if any(task.candidate.number == 5 for sweep in work[0].sweeps for task in sweep.tasks):
            driver.give_back(work[0].number, "out of memory")
        else:
            driver.record(*runner.run(*work))
    assert driver.finished
    assert len(driver.results) == 16
    assert [n for n, result in driver.results.items() if result.status != "ok"] == [5]
    assert "out of memory" in driver.results[5].error


def test_a_grid_is_walked_in_c_paths_with_the_costliest_first():
    tasks = first_tasks(coordinator())
    order = [(task.candidate.params["gamma"], task.candidate.params["C"]) for task in tasks]
    assert order == [(gamma, C) for gamma in (0.2, 0.02) for C in GRID["C"] * 2]
    assert [task.path_end for task in tasks[:4]] == [100, 100, 100, None]
    numbers = [task.candidate.number for task in tasks]
    assert [task.source for task in tasks[:4]] == [None, *numbers[:3]]


def test_random_candidates_mostly_start_from_a_smaller_c():
    tasks = first_tasks(coordinator({**RANGES, "C": loguniform(0.1, 1000)}, "random", 50))
    C = {task.candidate.number: task.candidate.params["C"] for task in tasks}
    smaller = [C[task.source] < C[task.candidate.number] for task in tasks[1:]]
    assert len(smaller) == 49
    assert sum(smaller) > 30


def test_a_batch_that_is_out_of_time_ends_with_its_kernel():
    driver = coordinator()
    batch, sources = driver.next_batch(OVERHEAD)
    report, _ = TrialRunner(driver.objective).run(replace(batch, seconds=0), sources)
    assert [len(sweep) for sweep in report.sweeps] == [8, 0, 0]


@pytest.mark.parametrize("cause", ["cancel", "seconds", "seconds_left"])
def test_a_slow_scorer_does_not_hold_a_batch_to_all_that_it_has_solved(cause, monkeypatch):
    now, cancel = [0.0], Event()

    def slow(estimator, X, y):
        now[0] += 10
        if cause == "cancel":
            cancel.set()
        return 1.0

    monkeypatch.setattr(clock, "now", lambda: now[0])
    driver = coordinator(RANGES, "random", 20, problem=objective(150, slow))
    runner = TrialRunner(driver.objective)
    while len((work := driver.next_batch())[0].sweeps[0].tasks) == 1:
        driver.record(*runner.run(*work))
    cancel.clear()
    limits = {"seconds": 1e9, "seconds_left": 1e9} | ({} if cause == "cancel" else {cause: 5})
    report, _ = runner.run(replace(work[0], **limits), work[1], cancel)
    assert [len(sweep) for sweep in report.sweeps] == [1]


@pytest.mark.parametrize(("seconds", "prepared"), [(0, [0, 1, 2]), (10, [0])])
def test_folds_are_prepared_ahead_while_that_is_quick(seconds, prepared, monkeypatch):
    seen, runner = [], TrialRunner(objective())
    monkeypatch.setattr(clock, "now", lambda: seconds * len(seen))
    monkeypatch.setattr(runner.folds, "get", lambda _, index: seen.append(index))
    runner.prepare_ahead(runner.objective.resolver.resolve({}))
    assert seen == prepared


def test_a_worker_gets_the_folds_that_it_has_prepared():
    driver = coordinator(workers=2, problem=objective(cv=KFold(4)))
    runners = {name: TrialRunner(driver.objective, name) for name in "ab"}
    folds = {name: set() for name in runners}
    for name in itertools.islice(itertools.cycle("abba"), 6):
        batch, sources = driver.next_batch(OVERHEAD, name)
        report, solutions = runners[name].run(replace(batch, seconds=0), sources)
        folds[name].add(batch.sweeps[0].fold)
        driver.record(report, solutions)
    assert not folds["a"] & folds["b"]


@pytest.mark.parametrize(("model", "size"), [("svr", 1), ("twsvr", 8)])
def test_candidates_of_one_factorisation_stay_together(model, size):
    batch, _ = coordinator({**GRID, "model": [model]}, workers=64).next_batch()
    assert len(batch.sweeps[0].tasks) == size
