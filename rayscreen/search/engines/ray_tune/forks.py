"""Starts a private cluster's Python processes as forks of one that has done their imports.

Ray starts a dozen interpreters, and each imports for one to three seconds what the others do. So
on Linux its commands run this file instead, as a launcher: `python forks.py SOCKET SCRIPT ...`.
The launcher hands its arguments, variables and streams to the server at that socket, which forks
and runs the script. Each of the two ends when the other does. Where a fork would not be the process
that Ray asked for, or no server answers, the launcher runs the command itself.

The launcher sees the standard library only.
"""

import atexit
import gc
import json
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NoReturn

_STREAMS = (0, 1, 2)
_WORKER_SETUP, _CONTEXT = "setup_worker.py", "--serialized-runtime-env-context="
# Ours and Tune's. Any other variable might have been meant for a library that is loaded already.
_HARMLESS_VARIABLES = ("HOME", "USERPROFILE", "PL_DISABLE_FORK", "RAY_CHDIR_TO_TRIAL_DIR", "AWS_")


def start_server(address: str, preload: Callable[[], None]) -> list[str]:
    """Fork a server, and return what replaces `python` in the commands that it is to run.

    This process must have imported Ray, and not yet started or joined a cluster.
    """
    with socket.create_server(address, family=socket.AF_UNIX) as server:
        _fork(lambda: _serve(server, preload))
    return [sys.executable, "-I", "-S", __file__, address]


def _fork(work: Callable[[], object]) -> int:
    """The child does `work`, and then ends as an interpreter would."""
    if child := os.fork():
        return child
    status = 1
    try:
        with suppress(SystemExit):
            work()
        status = 0
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        try:
            atexit._run_exitfuncs()
        finally:
            os._exit(status)


def _serve(server: socket.socket, preload: Callable[[], None]) -> None:
    from ray._private import utils

    if utils.detect_fate_sharing_support():
        utils.set_kill_on_parent_death_linux()
    preload()
    gc.freeze()  # Or each fork's collector would copy every page.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # No fork is waited for.
    while True:
        with server.accept()[0] as launcher:
            _fork(lambda: _run(server, launcher))


def _run(server: socket.socket, launcher: socket.socket) -> None:
    import runpy

    import numpy as np
    import ray

    server.close()
    os.setpgid(0, 0)  # Ray ends a worker's whole group.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for stream, theirs in zip(_STREAMS, socket.recv_fds(launcher, 1, 3)[1], strict=True):
        os.dup2(theirs, stream)
        os.close(theirs)
    with launcher.makefile("rb") as request:
        sys.argv, variables = json.loads(request.readline())
    os.environ.clear()
    os.environ.update(variables)
    ray._config.initialize(b"")  # It reads the variables again, such as the worker's job.
    np.random.seed()
    gc.enable()
    if sys.argv[0].endswith("dashboard.py"):
        _share_imports_with_modules()
    threading.Thread(target=_end_with, args=[launcher], daemon=True).start()
    launcher.sendall(b"!")
    runpy.run_path(sys.argv[0], run_name="__main__")


def _end_with(launcher: socket.socket) -> NoReturn:
    with suppress(OSError):
        launcher.recv(1)
    os._exit(1)


def _share_imports_with_modules() -> None:
    """The dashboard forks its modules from Python's own fork server, so that is forked as well."""
    from multiprocessing import forkserver, util

    def fork_instead(python: str, arguments: Sequence[str], kept: Sequence[int]) -> int:
        def run_code() -> None:
            for number in {*map(int, os.listdir("/proc/self/fd"))} - {*_STREAMS, *kept}:  # noqa: PTH208
                with suppress(OSError):
                    os.close(number)
            exec(arguments[-1], {})

        return _fork(run_code)

    spawn, util.spawnv_passfds = util.spawnv_passfds, fork_instead  # type: ignore[assignment]
    forkserver.ensure_running()
    util.spawnv_passfds = spawn


def without_setup(command: list[str]) -> tuple[list[str], dict[str, str]] | None:
    """The script with its arguments, and the variables to add; None if a fork will not do.

    A worker's command first sets up its runtime environment, and then starts Python again.
    """
    if not command[0].endswith(_WORKER_SETUP):
        return command, {}
    given = (each.removeprefix(_CONTEXT) for each in command if each.startswith(_CONTEXT))
    context = json.loads(next(given, "{}"))
    variables = context.pop("env_vars", None) or {}
    script = [each for each in command[1:] if not each.startswith((_CONTEXT, "--language="))]
    is_usual = (
        context.pop("py_executable", sys.executable) == sys.executable
        and not any(context.values())
        and all(name.startswith(_HARMLESS_VARIABLES) for name in variables)
        and not script[0].startswith("-")
    )
    return (script, variables) if is_usual else None


def _launch(address: str, *command: str) -> None:
    if plain := without_setup([each for each in command if each != "-u"]):
        with suppress(OSError), socket.socket(socket.AF_UNIX) as fork:
            fork.connect(address)
            socket.send_fds(fork, [b"!"], _STREAMS)
            fork.sendall(json.dumps([plain[0], os.environ | plain[1]]).encode() + b"\n")
            if fork.recv(1):
                fork.recv(1)
                return
    os.execv(sys.executable, [sys.executable, *command])


if __name__ == "__main__":
    _launch(*sys.argv[1:])
