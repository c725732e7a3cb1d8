"""What all subcommands share about the terminal."""

import io
import os
import re
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, redirect_stderr, redirect_stdout, suppress
from datetime import timedelta
from typing import Any, TextIO

INTERRUPTED = 130  # the shell's exit status for Ctrl-C
READER_GONE = 141  # and for SIGPIPE


class _Expendable:
    """A standard stream that drops what it cannot write."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream or io.StringIO()  # None if the command was started with it closed
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # for names that its encoding lacks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with suppress(OSError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()

    def close(self) -> None:
        """Leave nothing in the buffer, or Python would fail on it as it exits."""
        try:
            self._stream.flush()
        except OSError:
            null = os.open(os.devnull, os.O_WRONLY)
            os.dup2(null, self._stream.fileno())
            os.close(null)


@contextmanager
def expendable_output() -> Iterator[None]:
    """Messages are not the result: a closed terminal or pipe, or a full disk, only loses them."""
    # A closed standard descriptor would go to the next file opened, and messages with it.
    while (null := os.open(os.devnull, os.O_RDONLY)) <= 2:
        pass
    os.close(null)
    with (
        closing(_Expendable(sys.stdout)) as out,
        closing(_Expendable(sys.stderr)) as err,
        redirect_stdout(out),
        redirect_stderr(err),
    ):
        yield


def printable(text: str) -> str:
    """One line without control characters, so that a column's name cannot drive the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]+", " ", text)


def show_time(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds))).removeprefix("0:")


def show_score(score: float) -> str:
    return f"{score:,.0f}" if 1e4 <= abs(score) < 1e9 else f"{score:.5g}"
