"""The clock of every time limit and budget. It stands still while the process is suspended.

Nothing tells a process that it was stopped, or its machine put to sleep. It shows as a long gap
between two readings in which the process used no processor time.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_TICK = 0.1  # seconds between looks at the processor time, which cost a system call
# What a suspension still costs. With less, a busy machine's delays would pass for suspensions.
_LONGEST_WAIT = 0.3

# Wall time, processor time and seconds suspended. Replaced whole, so threads need no lock.
_last = time.monotonic(), time.process_time(), 0.0


def now() -> float:
    """Seconds from an arbitrary start, which differs between processes."""
    global _last
    wall, used, suspended = _last
    present = time.monotonic()
    if present - wall > _TICK:
        total = time.process_time()
        suspended += max(0.0, present - wall - max(_LONGEST_WAIT, total - used))
        _last = present, total, suspended
    return present - suspended


@contextmanager
def ticking() -> Iterator[None]:
    """Keep reading the clock, so that time spent waiting for other processes counts as well."""
    done = threading.Event()

    def tick() -> None:
        while not done.wait(_TICK):
            now()

    thread = threading.Thread(target=tick, name="rayscreen_clock", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
