"""Writing files safely: never half of a new one, and no cell that a spreadsheet would run."""

import errno
import os
import re
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

_DESCRIPTOR = re.compile(r"(?:/dev|/proc/(?P<process>\d+)(?:/task/\d+)?)/fd/(?P<number>\d+)")
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a new file that takes the place of `path` if the block ends without an error.

    A pipe, a device or an open descriptor such as /dev/stdout is written to, never replaced.
    """
    try:
        with _open_stream(Path(path)) or _replacing_file(Path(path)) as file:
            yield file
    except OSError as error:
        if error.filename is None and error.errno in (*_NO_ROOM, errno.EBADF):
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        raise


def _open_stream(path: Path) -> BinaryIO | None:
    try:
        is_file = stat.S_ISREG(path.stat().st_mode)
    except FileNotFoundError:
        return None
    # Link by link, as the last one leads from a descriptor to the file that the shell opened.
    link = path.parent.resolve() / path.name
    while not (found := _DESCRIPTOR.fullmatch(str(link))) and link.is_symlink():
        link = link.parent / link.readlink()
        link = link.parent.resolve() / link.name
    if found is None:
        return None if is_file else path.open("wb")
    if found["process"] in (None, str(os.getpid())):
        return os.fdopen(os.dup(int(found["number"])), "wb")  # It shares the shell's position.
    return path.open("ab")


@contextmanager
def _replacing_file(path: Path) -> Iterator[BinaryIO]:
    target = path.resolve()
    if target.exists() and not os.access(target, os.W_OK):  # A rename would not ask.
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), os.fspath(path))
    temporary = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with temporary.open("xb") as file:
            if target.exists():
                shutil.copymode(target, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    except OSError as error:
        if error.filename == str(temporary):
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        raise
    finally:
        temporary.unlink(missing_ok=True)


def write_atomically(path: str | os.PathLike[str], *chunks: bytes | memoryview) -> None:
    with replacing(path) as file:
        file.writelines(chunks)


def safe_cell(value: Any) -> Any:
    """Put an apostrophe before text that would start a formula. All else passes unchanged."""
    if isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value):
        return "'" + value
    return value
