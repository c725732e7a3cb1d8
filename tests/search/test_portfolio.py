import math
from collections import Counter

import pytest

from rayscreen.search.samplers import make_sampler
from rayscreen.search.space import Range, make_space

STEERED = ["random", "pso", "ga", "optuna"]


def run(name, space, score, trials, earlier=()):
    sampler = make_sampler(name, make_space(space, n_features=1), n_trials=trials, seed=0)
    for params in earlier:
        sampler.tell(params, score(params))
    found = []
    for params in iter(sampler.ask, None):
        sampler.tell(params, score(params))
        found.append(params)
    return found


@pytest.mark.parametrize("name", STEERED)
def test_kinds_that_are_far_behind_get_few_trials(name):
    space = [{"kind": [kind], "C": Range(1, 100, log=True, widen=True)} for kind in range(10)]
    found = run(name, space, lambda p: p["kind"] - abs(math.log(p["C"] / 10)) / 10, 60)
    counts = Counter(params["kind"] for params in found)
    assert len(found) == 60 and counts[9] >= 15 and counts[0] == counts[1] == 2


@pytest.mark.parametrize("name", STEERED)
@pytest.mark.parametrize("best", [0.05, 300])
def test_a_range_grows_towards_an_optimum_beyond_it_also_after_a_resume(name, best):
    def score(params):
        return -abs(math.log(params["C"] / best))

    space = {"C": Range(1, 10, log=True, widen=True)}
    first = run(name, space, score, 25)
    assert max(map(score, first)) > -math.log(2)
    more = run(name, space, score, 35, earlier=first)
    assert len(more) == 10 and any(not 0.5 <= params["C"] <= 20 for params in more)


def test_a_range_stops_growing_and_a_fixed_one_never_starts():
    space = {"C": Range(1, 10, log=True, widen=True), "gamma": Range(1, 10, log=True)}
    found = run("pso", space, lambda params: params["C"] * params["gamma"], 100)
    assert max(params["C"] for params in found) == 810
    assert max(params["gamma"] for params in found) <= 10
