"""The start of a process: quick for rayscreen's own, and free of held locks after a fork."""

import gc
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property


@contextmanager
def lasting_objects() -> Iterator[None]:
    """For imports, whose objects stay: collecting garbage among them only takes time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _renew_property_locks() -> None:
    """All instances share a `cached_property`'s lock, and its holder is not forked with it."""
    modules = [each for name, each in sys.modules.copy().items() if name.startswith("rayscreen.")]
    members = (value for module in modules for value in getattr(module, "__dict__", {}).values())
    for owner in {value for value in members if isinstance(value, type)}:
        for attribute in vars(owner).values():
            if isinstance(attribute, cached_property):
                vars(attribute)["lock"] = threading.RLock()


if sys.version_info < (3, 12) and hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_property_locks)
