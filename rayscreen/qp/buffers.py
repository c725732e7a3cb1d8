"""Large scratch arrays, allocated once: a fresh one costs a page fault for every 4 kB."""

import math
from typing import Any

import numpy as np

from rayscreen.compiled.lanes import LINE_BYTES
from rayscreen.qp.problem import Array

DEFAULT_BUDGET = 1 << 30


class Buffers:
    """One thread's scratch space. `budget` is the most bytes to spend on stored kernel entries."""

    def __init__(self, budget: int = DEFAULT_BUDGET) -> None:
        self.budget = budget
        self._held: dict[str, Array] = {}
        self._touched: dict[str, int] = {}

    def take(self, name: str, shape: tuple[int, ...], dtype: Any) -> Array:
        """An uninitialised array that stays valid until `name` is taken again."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        held = self._held.get(name)
        if held is None or len(held) < size:
            # Pages that are never touched cost nothing, so leave room to grow.
            held = np.empty(size + min(15 * size, 256 << 20) + LINE_BYTES, np.uint8)
            # From a cache line's start, so that no load of lanes straddles two.
            held = self._held[name] = held[-held.ctypes.data % LINE_BYTES :]
        self._touched[name] = max(size, self._touched.get(name, 0))
        return np.ndarray(shape, dtype, held)

    def trim(self, name: str, nbytes: int) -> None:
        """Let go of that memory if more than `nbytes` of it has been used."""
        if self._touched.get(name, 0) > nbytes:
            del self._held[name], self._touched[name]
