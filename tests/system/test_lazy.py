from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import rayscreen
from rayscreen.system.lazy import cached_property


class Meeting:
    def __init__(self, barrier):
        self.barrier = barrier

    @cached_property
    def value(self):
        return [self.barrier.wait(timeout=60)]


def values_of(*meetings):
    with ThreadPoolExecutor(len(meetings)) as pool:
        return list(pool.map(lambda meeting: meeting.value, meetings))


def test_two_instances_are_computed_at_once_and_only_once():
    barrier = Barrier(2)
    meetings = Meeting(barrier), Meeting(barrier)
    values = values_of(*meetings)
    assert sorted(values) == [[0], [1]]
    assert meetings[0].value is values[0]


def test_threads_that_race_on_one_instance_get_one_object():
    meeting = Meeting(Barrier(2))
    first, second = values_of(meeting, meeting)
    assert first is second is meeting.value


def test_no_module_takes_the_one_with_a_lock():
    lines = (
        line
        for path in Path(rayscreen.__file__).parent.rglob("*.py")
        for line in path.read_text(encoding="utf-8").splitlines()
    )
    sources = {line.split()[1] for line in lines if "import" in line and "cached_property" in line}
    assert sources == {"rayscreen.system.lazy"}
