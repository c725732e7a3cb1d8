"""The coordinator driven as a cluster would: out of order, with batches lost and repeated."""

import pickle
import random

import pytest
from scipy.stats import loguniform

from rayscreen.search.batch import TrialRunner
from rayscreen.search.coordinator import Coordinator
from rayscreen.search.records import SearchSettings
from rayscreen.search.samplers import SAMPLERS, make_sampler
from tests.search.problems import GRID, objective, search, space

OVERHEAD = 1e-4


def coordinator(spec=GRID, sampler="grid", n_trials=None, **settings):
    drawing = make_sampler(sampler, space(spec), n_trials=n_trials, seed=0)
    return Coordinator(objective(), drawing, SearchSettings(**settings))


def shipped(value):
    return pickle.loads(pickle.dumps(value))


def finish(runner, batch, payloads):
    run = shipped(batch).start(runner, payloads)
    while not run.done:
        run.solve(run.steps)
    return shipped(run.report()), run.solutions()


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_no_candidate_is_lost_or_counted_twice(sampler):
    driver, rng, told = coordinator(sampler=sampler), random.Random(0), []
    driver.listeners.append(lambda progress: told.extend(progress.latest))
    runner, running, losses = TrialRunner(shipped(driver.objective)), [], 3
    while not driver.finished:
        while len(running) < 3 and (work := driver.next_batch(3, OVERHEAD)):
            running.append(work)
        batch, payloads = running.pop(rng.randrange(len(running)))
        report, solutions = finish(runner, batch, payloads if rng.random() < 0.7 else [])
        if losses and rng.random() < 0.5:
            losses -= 1
            driver.give_back(batch.number)
            driver.store.clear()
        driver.record(report, solutions)
        driver.record(report, solutions)
    assert losses < 3
    assert sorted(result.number for result in told) == list(range(16))
    expected = {str(result.params): result.score for result in search().results}
    assert {str(r.params): r.score for r in told} == pytest.approx(expected, rel=5e-3)


def test_a_candidate_that_kills_its_workers_fails_alone():
    driver = coordinator()
    runner = TrialRunner(driver.objective)
    while work := driver.next_batch(1):
        if any(candidate.number == 5 for candidate in work[0].candidates):
            driver.give_back(work[0].number, "out of memory")
        else:
            driver.record(*finish(runner, *work))
    assert driver.finished
    assert len(driver.results) == 16
    assert [n for n, result in driver.results.items() if result.status != "ok"] == [5]
    assert "out of memory" in driver.results[5].error


def test_a_grid_is_walked_in_c_paths_with_the_costliest_first():
    batch, _ = coordinator().next_batch(1)
    order = [(candidate.params["gamma"], candidate.params["C"]) for candidate in batch.candidates]
    assert order == [(gamma, C) for gamma in (0.2, 0.02) for C in GRID["C"] * 2]
    assert [candidate.path_end for candidate in batch.candidates[:4]] == [100, 100, 100, None]
    numbers = [candidate.number for candidate in batch.candidates]
    assert [candidate.source for candidate in batch.candidates[:4]] == [None, *numbers[:3]]


def test_random_candidates_mostly_start_from_a_smaller_c():
    spec = {"C": loguniform(0.1, 1000), "gamma": loguniform(0.01, 1)}
    batch, _ = coordinator(spec, "random", 50).next_batch(1)
    C = {candidate.number: candidate.params["C"] for candidate in batch.candidates}
    smaller = [C[candidate.source] < C[candidate.number] for candidate in batch.candidates[1:]]
    assert len(smaller) == 49
    assert sum(smaller) > 30


def test_cheap_candidates_come_in_large_batches_that_shrink_at_the_end():
    driver = coordinator({"C": loguniform(0.1, 10)}, "random", 1000)
    sizes = [len(batch.candidates) for batch, _ in iter(lambda: driver.next_batch(4, 0.002), None)]
    assert sum(sizes) == 1000
    assert sizes[0] > 50 > 10 > sizes[-1]


def test_a_running_batch_is_beaten_only_by_a_better_leader():
    driver = coordinator({"C": [1e-3, 10.0], "gamma": [0.1, 0.11]}, race=True)
    runner = TrialRunner(driver.objective)
    works = list(iter(lambda: driver.next_batch(4, OVERHEAD), None))
    works.sort(key=lambda work: work[0].candidates[0].number)
    runs = [batch.start(runner, payloads) for batch, payloads in works[:3]]
    for run in runs:
        run.solve(run.steps)
    assert not driver.is_beaten(runs[0].if_pruned())
    driver.record(*finish(runner, *works[3]))
    assert [driver.is_beaten(run.if_pruned()) for run in runs] == [True, True, False]
    driver.record(runs[0].if_pruned())
    assert driver.results[0].status == "pruned"


@pytest.mark.parametrize(("model", "size"), [("svr", 1), ("twsvr", 8)])
def test_candidates_of_one_factorisation_stay_together(model, size):
    batch, _ = coordinator({**GRID, "model": [model]}).next_batch(16, OVERHEAD)
    assert len(batch.candidates) == size


def test_threads_get_a_small_grid_one_kernel_at_a_time():
    driver = coordinator()
    assert [len(batch.candidates) for batch, _ in iter(lambda: driver.next_batch(2), None)] == [
        8,
        8,
    ]
