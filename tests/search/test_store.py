import numpy as np
import pytest

from rayscreen.search.store import SolutionStore
from tests.search.problems import objective

PROBLEM = objective()


def place(**params):
    return PROBLEM.resolver.resolve(params).place


def look_up(store, place):
    return store.nearest(place.family, np.array([place.point]))[0]


def nearest(stored, **params):
    store = SolutionStore()
    store.add("payload", 1, {number: place(**each) for number, each in enumerate(stored)})
    found = look_up(store, place(**params))
    return found and found.trial


def test_distance_is_in_logarithms_and_prefers_a_smaller_c():
    assert nearest([{"C": 1}, {"C": 30}], C=12) == 1
    assert nearest([{"C": 4}, {"C": 1}], C=2) == 1


def test_a_step_in_c_counts_for_less_than_one_in_gamma_or_epsilon():
    target = {"C": 2, "gamma": 2, "epsilon": 2}
    assert nearest([{**target, name: 1} for name in target], **target) == 0


@pytest.mark.parametrize(
    "other", [{"kernel": "poly"}, {"model": "twsvr"}, {"standardscaler__with_std": False}]
)
def test_solutions_stay_within_a_family(other):
    assert nearest([other]) is None
    assert nearest([{}, other], **other) == 1


@pytest.mark.parametrize("cap", [{"max_bytes": 4000}, {"max_trials": 40}])
def test_the_oldest_go_when_the_store_is_full(cap):
    store, evicted = SolutionStore(**cap), []
    store.on_evict = evicted.append
    values = 10 ** np.random.default_rng(0).uniform(-3, 3, 200)
    for number, C in enumerate(values):
        store.add(store.hold(number), 100, {number: place(C=C)})
    store.hold(None)
    assert (store.nbytes, len(store), evicted) == (4000, 40, list(range(160)))
    found = [look_up(store, place(C=C)).solutions.payload for C in values]
    assert found[160:] == list(range(160, 200))
    assert min(found) >= 160
    store.clear()
    assert (store.nbytes, look_up(store, place())) == (0, None)


def test_evicted_solutions_last_while_planned_work_needs_them():
    store, evicted = SolutionStore(max_trials=1), []
    store.on_evict = evicted.append
    store.add(store.hold("needed"), 1, {0: place()})
    planned = look_up(store, place())
    for number in (1, 2):
        store.add(store.hold("newer"), 1, {number: place()})
    assert "needed" not in evicted
    del planned
    store.hold("newest")
    assert "needed" in evicted
