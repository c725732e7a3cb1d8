"""The contract that every sampler in the registry must keep."""

import math
import statistics
import subprocess
import sys
import warnings
from collections import deque

import optuna
import pytest
from scipy import stats
from sklearn.model_selection import ParameterGrid
from sklearn.preprocessing import MinMaxScaler, StandardScaler

from rayscreen.errors import RayscreenError
from rayscreen.search.samplers import SAMPLERS, make_sampler
from rayscreen.search.samplers.optuna import WINDOW
from rayscreen.search.space import make_space

# Those of Optuna's that take any space and need no other package.
with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
    OPTUNAS = [
        optuna.samplers.RandomSampler(),
        optuna.samplers.TPESampler(),
        optuna.samplers.QMCSampler(warn_independent_sampling=False),
        optuna.samplers.NSGAIISampler(population_size=5),
        optuna.samplers.NSGAIIISampler(population_size=5),
    ]
every_sampler = pytest.mark.parametrize(
    "name", [*SAMPLERS, *(pytest.param(each, id=type(each).__name__) for each in OPTUNAS)]
)
adaptive_samplers = pytest.mark.parametrize("name", [n for n in SAMPLERS if SAMPLERS[n].adaptive])

GRID = [
    {"C": [10, 0.1, 1], "kernel": ["rbf", "poly"], "gamma": ["scale", 0.5]},
    {"C": [1, 2], "scale": [StandardScaler(), MinMaxScaler(), None]},
    {},
]
MIXED = [
    {"C": stats.loguniform(0.01, 100), "degree": stats.randint(2, 5), "kernel": ["poly", "rbf"]},
    {"C": stats.expon(scale=10), "coef0": stats.uniform(-1, 2), "n": stats.poisson(3)},
]
BOX = {name: stats.loguniform(1e-3, 1e3) for name in ("C", "epsilon", "gamma")}


def space_of(spec):
    return make_space(spec, n_features=1)


def bowl(params):
    return -sum((math.log10(params.get(name, 1)) - 1) ** 2 for name in BOX if name in params)


def nearness(params):
    return -abs(params.get("C", 0) - 3)


def run(sampler, score=nearness, in_flight=1):
    asked, running = [], deque()
    while (params := sampler.ask()) is not None:
        asked.append(params)
        running.append(params)
        if len(running) >= in_flight:
            done = running.popleft()
            sampler.tell(done, score(done))
    return asked


def keys(space, candidates):
    return [space.key(params) for params in candidates]


@every_sampler
@pytest.mark.parametrize("in_flight", [1, 4, 100])
def test_gives_the_budget_of_distinct_valid_candidates_without_waiting(name, in_flight):
    space = space_of(MIXED)
    sampler = make_sampler(name, space, n_trials=25, seed=0)
    asked = run(sampler, in_flight=in_flight)
    assert len(set(keys(space, asked))) == len(asked) == sampler.total == 25
    assert {"degree" in params for params in asked} == {True, False}
    for params in asked:
        if "degree" in params:
            assert 0.01 <= params["C"] <= 100
            assert type(params["degree"]) is int and params["degree"] in (2, 3, 4)
            assert params["kernel"] in ("poly", "rbf")
        else:
            assert params["C"] > 0 and -1 <= params["coef0"] <= 1 and type(params["n"]) is int
    assert sampler.name == (name if name in SAMPLERS else "optuna")
    assert sampler.ask() is None


@every_sampler
def test_exhausts_a_finite_space(name):
    space = space_of(GRID)
    sampler = make_sampler(name, space, n_trials=500, seed=0)
    assert sorted(keys(space, run(sampler))) == sorted(keys(space, ParameterGrid(GRID)))
    assert sampler.total == 19


@every_sampler
def test_repeated_values_and_overlapping_branches_are_paid_once(name):
    space = space_of([{"C": [1, 1.0, 2]}, {"C": [2, 3]}])
    assert sorted(params["C"] for params in run(make_sampler(name, space))) == [1, 2, 3]


@every_sampler
def test_stops_when_a_distribution_has_no_more_values(name):
    space = space_of({"C": stats.bernoulli(0.5)})
    assert sorted(params["C"] for params in run(make_sampler(name, space, seed=0))) == [0, 1]


@every_sampler
def test_the_seed_decides_the_candidates(name):
    space = space_of(BOX)
    first, again, other = (run(make_sampler(name, space, n_trials=16, seed=s)) for s in (1, 1, 2))
    assert first == again != other


@every_sampler
@pytest.mark.parametrize("failure", [None, math.nan, math.inf])
def test_failures_do_not_break_it(name, failure):
    for score in (lambda _: failure, lambda params: failure if params["C"] > 1 else bowl(params)):
        assert len(run(make_sampler(name, space_of(BOX), n_trials=14, seed=0), score)) == 14


@every_sampler
@pytest.mark.parametrize("spec", [MIXED, GRID], ids=["mixed", "grid"])
def test_resumes_and_extends_from_a_replayed_log(name, spec):
    space = space_of(spec)
    log = keys(space, run(make_sampler(name, space, n_trials=12, seed=3)))
    del log[4], log[7]
    resumed = make_sampler(name, space, n_trials=18, seed=3)
    for key in log:
        resumed.tell(space.params_of(key), nearness(space.params_of(key)))
    rest = keys(space, run(resumed))
    assert len(rest) == 8 and not set(rest) & set(log)
    if not resumed.adaptive:
        whole = keys(space, run(make_sampler(name, space, n_trials=18, seed=3)))
        assert rest == [key for key in whole if key not in log]


@every_sampler
def test_walks_a_huge_grid_lazily(name):
    space = space_of({letter: range(1000) for letter in "abcdefghij"})
    assert len(run(make_sampler(name, space, n_trials=12, seed=0))) == 12


@adaptive_samplers
def test_beats_random_search_on_a_bowl(name):
    def median_best(sampler):
        searches = (make_sampler(sampler, space_of(BOX), seed=seed) for seed in range(5))
        return statistics.median(max(map(bowl, run(each, bowl, 2))) for each in searches)

    assert median_best(name) > median_best("random") / 2


@adaptive_samplers
def test_learns_from_a_replayed_log(name):
    space = space_of(BOX)
    resumed = make_sampler(name, space, n_trials=110, seed=0)
    log = run(make_sampler("random", space, n_trials=100, seed=1))
    for params in log:
        resumed.tell(params, bowl(params))
    proposed = run(resumed, bowl, in_flight=100)
    assert statistics.median(map(bowl, proposed)) > statistics.median(map(bowl, log)) / 2


@adaptive_samplers
def test_favours_the_better_branch_and_category(name):
    space = space_of([{"C": BOX["C"], "kernel": list("abc")}, {"gamma": BOX["gamma"]}])
    asked = run(
        make_sampler(name, space, seed=0), lambda p: bowl(p) + 20 * (p.get("kernel") == "b")
    )
    assert sum(params.get("kernel") == "b" for params in asked[-30:]) >= 12


@pytest.mark.parametrize("name", ["pso", "ga"])
def test_a_long_search_does_not_collapse_into_one_point(name):
    last = run(make_sampler(name, space_of(BOX), n_trials=1500, seed=0), bowl)[-200:]
    assert statistics.median(map(bowl, last)) > -1 and sorted(map(bowl, last))[-20] < -1e-4


def test_grid_order_is_parameter_grids_and_a_cut_grid_keeps_it():
    space, whole = space_of(GRID), list(ParameterGrid(GRID))
    assert run(make_sampler("grid", space)) == whole
    cut = run(make_sampler("grid", space, n_trials=6, seed=0))
    assert cut == [params for params in whole if params in cut] != whole[:6]


def test_grid_spreads_ranges_evenly():
    asked = run(make_sampler("grid", space_of({"C": stats.loguniform(0.01, 100)})))
    assert [params["C"] for params in asked] == [0.01, 0.1, 1, 10, 100]


@pytest.mark.parametrize("law", [stats.loguniform(0.1, 50), stats.uniform(2, 3), stats.gamma(2)])
def test_random_follows_the_distribution(law):
    asked = run(make_sampler("random", space_of({"C": law}), n_trials=400, seed=0))
    assert stats.kstest([params["C"] for params in asked], law.cdf).pvalue > 0.01


def test_auto_is_grid_for_lists_and_optuna_otherwise():
    assert [make_sampler("auto", space_of(s)).name for s in (GRID, BOX)] == ["grid", "optuna"]


@pytest.mark.parametrize(
    ("sampler", "n_trials", "message"),
    [
        ("psp", 5, "did you mean pso.*grid, random, pso, ga, optuna"),
        (optuna.samplers.TPESampler, 5, "instance of an Optuna sampler"),
        ("random", 0, "1 or more"),
        ("random", 2.5, "1 or more"),
        ("grid", None, "at most 1,000,000 candidates"),
    ],
)
def test_refusals(sampler, n_trials, message):
    with pytest.raises(RayscreenError, match=message):
        make_sampler(sampler, space_of({name: range(1000) for name in "abc"}), n_trials=n_trials)


def test_a_users_optuna_sampler_chooses_the_candidates_and_is_left_as_it_was():
    theirs = optuna.samplers.RandomSampler(seed=4)
    asked = run(make_sampler(theirs, space_of({"C": BOX["C"]}), n_trials=5, seed=0))
    study = optuna.create_study(sampler=theirs)
    drawn = [study.ask().suggest_float("C", 1e-3, 1e3, log=True) for _ in range(5)]
    assert [params["C"] for params in asked] == pytest.approx(drawn)


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
def test_optunas_exhaustive_samplers_run_to_their_end():
    grid = {"C": [1.0, 10.0], "kernel": ["rbf", "linear"]}
    for sampler in (optuna.samplers.GridSampler(grid), optuna.samplers.BruteForceSampler()):
        assert len(run(make_sampler(sampler, space_of(grid)))) == 4


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
@pytest.mark.parametrize("kind", [optuna.samplers.TPESampler, optuna.samplers.RandomSampler])
def test_a_fixed_parameter_keeps_its_value_in_every_branch(kind):
    fixed = optuna.samplers.PartialFixedSampler({"C": 0.5}, kind())
    asked = run(make_sampler(fixed, space_of(MIXED), n_trials=12, seed=0))
    assert len(asked) == 12 and {params["C"] for params in asked} == {0.5}
    with pytest.raises(RayscreenError, match="sets C, which the space lacks"):
        make_sampler(fixed, space_of({"svr__C": [1, 2]}))


def test_optunas_grid_sampler_on_a_list_of_grids():
    spec = [
        {"kernel": ["rbf"], "C": stats.expon(), "gamma": [1, 2, 3]},
        {"kernel": ["linear"], "C": [1, 5]},
    ]
    grid = {"kernel": ["rbf", "linear"], "C": [1, 5], "gamma": [1, 2]}
    space = space_of(spec)
    expected = ParameterGrid([grid | {"kernel": ["rbf"]}, spec[1]])
    asked = run(make_sampler(optuna.samplers.GridSampler(grid), space))
    assert sorted(keys(space, asked)) == sorted(keys(space, expected))
    with pytest.raises(RayscreenError, match="no values for gamma"):
        make_sampler(optuna.samplers.GridSampler({"C": [1]}), space)


def test_tpe_keeps_a_bounded_study_with_the_best_trial():
    space = space_of(BOX)
    sampler = make_sampler("optuna", space, n_trials=1000, seed=0)
    running = sampler.ask()
    sampler.tell(dict.fromkeys(BOX, 10.0), 0.0)
    for params in run(make_sampler("random", space, n_trials=2 * WINDOW, seed=1)):
        sampler.tell(params, bowl(params))
    sampler.ask()
    assert len(sampler._study.trials) < WINDOW and sampler._study.best_value == 0
    sampler.tell(running, 1.0)
    assert sampler._study.best_value == 1


def test_optuna_is_imported_only_when_used_and_is_quiet():
    code = """
import sys
from rayscreen.search.samplers import make_sampler
from rayscreen.search.space import Range, make_space
space = make_space([{"C": Range(1, 2)}, {"gamma": Range(1, 2)}], n_features=1)
make_sampler("pso", space).ask()
assert "optuna" not in sys.modules
sampler = make_sampler("optuna", space, n_trials=14)
while params := sampler.ask():
    sampler.tell(params, params.get("C"))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
