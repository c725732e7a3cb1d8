import pytest

from rayscreen import RayscreenError
from rayscreen.search.engines.ray_tune.cluster import Resources, count_slots, size_worker

GIB = 2**30


def test_memory_as_well_as_cores_limits_the_workers_on_a_node():
    nodes = [Resources(8, 3 * GIB), Resources(2, 64 * GIB), Resources(4, GIB // 2)]
    assert count_slots(Resources(1, GIB), nodes) == 3 + 2 + 0


@pytest.mark.parametrize(
    ("memory", "candidates", "cores", "cpus"),
    [
        (GIB, 100, None, 1),
        (GIB, 4, None, 4),  # few candidates share out the cores
        (GIB, 1, None, 8),  # but not beyond one node
        (GIB, 1, 3, 3),  # nor beyond the user's limit
        (8 * GIB, 100, None, 4),  # only two fit on a node
    ],
)
def test_cores_that_would_be_idle_go_to_each_fit(memory, candidates, cores, cpus):
    nodes = [Resources(8, 16 * GIB)] * 2
    assert size_worker(memory, candidates, cores, nodes) == Resources(cpus, memory)


def test_a_search_that_fits_on_no_node_is_refused():
    with pytest.raises(RayscreenError, match=r"needs 3\.00 GiB.* 2\.00 GiB"):
        size_worker(3 * GIB, 10, None, [Resources(4, GIB), Resources(4, 2 * GIB)])


def test_a_cluster_that_may_grow_is_asked_for_a_node_that_is_large_enough():
    assert size_worker(3 * GIB, 10, None, [Resources(4, GIB)], True) == Resources(1, 3 * GIB)
