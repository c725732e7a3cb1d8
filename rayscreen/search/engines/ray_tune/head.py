"""The process that holds a local cluster: `python head.py CPUS FOLDER HOME`.

Starting the head here, not in the user's process, makes the safe settings hold even if the user
has imported Ray already. It prints one line of JSON when the cluster is up. It removes every
process and file of the cluster when its input gives a line or ends, as it does if the driver is
killed.
"""

import gc
import importlib
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import Any, NoReturn

import psutil

from rayscreen.search.engines.ray_tune import forks, settings
from rayscreen.search.engines.ray_tune.session import listeners

_DYING_SECONDS = 10  # A killed process that takes longer is stuck in the system, and past our help.
_WORKER_COMMAND = "--python_worker_command="
_AGENT_COMMANDS = ("--dashboard_agent_command=", "--runtime_env_agent_command=")


def main(cpus: int, folder: str, home: str) -> None:
    gc.disable()  # This process only imports and waits.
    orders, answers = _take_stream(0), _take_stream(1)
    threading.Thread(target=_stop_on_order, args=[orders, folder]).start()
    try:
        outcome = _start(cpus, folder, home)
    except Exception as error:
        outcome = {"error": f"{type(error).__name__}: {error}"}
    with suppress(OSError):
        os.write(answers, json.dumps(outcome).encode() + b"\n")
    threading.Event().wait()  # On Linux, Ray's processes die with the thread that started them.


def _take_stream(number: int) -> int:
    """Move a standard stream to where Ray's processes do not inherit it.

    On Windows, a new process or library hangs on a standard input that is being read.
    """
    own, nothing = os.dup(number), os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, number)
    os.close(nothing)
    return own


def _stop_on_order(orders: int, folder: str) -> NoReturn:
    try:
        os.read(orders, 1)
        _kill_descendants()
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)  # Ray's exit hooks would wait for the processes that are gone.


def _start(cpus: int, folder: str, home: str) -> dict[str, Any]:
    if sys.platform == "linux":  # Windows has no fork, and macOS's libraries do not survive one.
        _start_by_forking(folder, home)
    import ray
    from ray._private import services

    # The agent that takes jobs has a fixed port, which another cluster on this machine may hold.
    start_raylet = services.start_raylet
    free_port: dict[str, Any] = {"dashboard_agent_listen_port": 0}
    services.start_raylet = lambda *given, **named: start_raylet(*given, **named | free_port)
    # With no GPUs declared, Ray does not probe for them.
    context = ray.init("local", num_cpus=cpus, num_gpus=0, log_to_driver=False)
    this = psutil.Process()
    return {
        "address": ray.get_runtime_context().gcs_address,
        "dashboard": context.dashboard_url,
        "listeners": list(listeners([this, *this.children(recursive=True)])),
    }


def _start_by_forking(folder: str, home: str) -> None:
    """Put the launchers of forks.py into the commands that Ray runs, and gives to its raylet."""
    # The agents would otherwise take a parent that is not the raylet for the raylet's death.
    os.environ["RAY_enable_pipe_based_agent_to_parent_health_check"] = "1"  # noqa: SIM112
    from ray import _raylet
    from ray._private import services

    # Ray can find the place of a process's title only until a fork replaces the variables.
    _raylet.getproctitle()  # type: ignore[attr-defined]
    worker = forks.start_server(f"{folder}/workers", lambda: _preload_worker(home))
    _preload_dashboard()
    service = forks.start_server(f"{folder}/services", lambda: None)
    start, quoted = services.start_ray_process, subprocess.list2cmdline

    def launched(argument: str) -> str:
        if not argument.startswith((_WORKER_COMMAND, *_AGENT_COMMANDS)):
            return argument
        launcher = worker if argument.startswith(_WORKER_COMMAND) else service
        return argument.replace(quoted([sys.executable]), quoted(launcher), 1)

    def start_launched(command: list[str], *arguments: Any, **options: Any) -> Any:
        program = service if command[0] == sys.executable else command[:1]
        return start([*program, *map(launched, command[1:])], *arguments, **options)

    services.start_ray_process = start_launched


def _preload_dashboard() -> None:
    with suppress(ImportError):  # Ray then runs without it.
        from ray.dashboard import utils

        utils.get_all_modules(utils.DashboardHeadModule)


def _preload_worker(home: str) -> None:
    def refuse(_: str) -> NoReturn:
        raise InterruptedError

    # OpenMP reads its limit as it loads, which is before Ray can give a worker its own.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.update(settings.worker_home(home))
    for name in ("ray.tune", "rayscreen.search.engines.ray_tune.ray_worker"):
        importlib.import_module(name)
    with suppress(InterruptedError):  # On the first run the driver compiles, and workers load that.
        importlib.import_module("rayscreen.models.warmup").compile_solver(refuse)


def _kill_descendants() -> None:
    """Nothing in the cluster needs saving, and `ray.shutdown` is slower and leaves stragglers."""
    this, deadline = psutil.Process(), time.monotonic() + _DYING_SECONDS
    for child in this.children():
        with suppress(psutil.Error):
            child.suspend()  # Or it could start a worker between the listing and the kill.
    doomed = this.children(recursive=True)
    for process in doomed:
        with suppress(psutil.Error):
            process.kill()
    for process in doomed:
        with suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.005)


if __name__ == "__main__":
    main(int(sys.argv[1]), *sys.argv[2:])
