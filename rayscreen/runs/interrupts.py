"""What Ctrl-C, a scheduler's SIGTERM and a closed terminal's SIGHUP do to a command.

The first of them raises KeyboardInterrupt, unless it is deferred because a model is being made.
After that only Ctrl-C counts, and it always raises: shells and schedulers repeat the other two.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]


@dataclass
class _Interrupts:
    received: bool = False
    deferred: bool = False

    @contextmanager
    def handled(self) -> Iterator[None]:
        """Take the signals, except those that are ignored, as SIGHUP is under `nohup`."""
        in_main = threading.current_thread() is threading.main_thread()
        numbers = [n for n in _SIGNALS if in_main and signal.getsignal(n) != signal.SIG_IGN]
        previous = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
            self.received = self.deferred = False

    @contextmanager
    def allowed(self) -> Iterator[None]:
        """For work that may be cut short."""
        before, self.deferred = self.deferred, False
        try:
            yield
        finally:
            self.deferred = before

    def _handle(self, number: int, frame: FrameType | None) -> None:
        repeated, self.received = self.received, True
        if repeated and number != signal.SIGINT:
            return
        on_ctrl_c = signal.getsignal(signal.SIGINT)
        if callable(on_ctrl_c) and on_ctrl_c != self._handle:
            on_ctrl_c(number, frame)  # A search is running, and winds down by itself.
        elif repeated or not self.deferred:
            raise KeyboardInterrupt


interrupts = _Interrupts()
