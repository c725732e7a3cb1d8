"""`rayscreen up` and `down`, and the process that holds the service open between them.

The keeper sits in an ordinary private session, so the service is as safe as any search's cluster,
and all of it goes when the keeper does, however that ends.
"""

import json
import os
import secrets
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
from filelock import FileLock

from rayscreen.errors import RayscreenError
from rayscreen.runs.interrupts import interrupts
from rayscreen.search.engines.ray_tune import session, settings
from rayscreen.search.engines.ray_tune.service_record import (
    HOME_VARIABLE,
    ServiceRecord,
    find_service,
    installation,
    remove_record,
    service_home,
)
from rayscreen.service.dashboard import ACTIVE, Dashboard, present_token
from rayscreen.service.searches import ServiceSearches

_LOCK, _LOG = "service.lock", "service.log"
_VITAL = ("gcs_server", "raylet")
_LOOK_SECONDS = 0.25
_ENDING_SECONDS = 30


def up(workers: int | None, say: Callable[[str], None]) -> tuple[ServiceRecord, bool]:
    """The service, and whether this call started it."""
    home = service_home()
    home.mkdir(0o700, parents=True, exist_ok=True)
    with FileLock(home / _LOCK):
        if record := find_service():
            return record, False
        paths = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
        variables = {HOME_VARIABLE: str(home), "PYTHONPATH": paths}
        if os.environ.get("RAY_AUTH_TOKEN_PATH") and (token := settings.token_file()):
            variables["RAY_AUTH_TOKEN_PATH"] = str(token)  # absolute
        with (home / _LOG).open("wb") as log:
            keeper = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, secrets.token_hex(16), str(workers or 0)],
                env=os.environ | variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                cwd=home,  # or the folder that `up` ran in could not be removed
                **settings.OWN_SIGNALS,
            )
        try:
            return _await_start(keeper, say), True
        except BaseException:
            keeper.kill()
            raise


def _await_start(keeper: "subprocess.Popen[str]", say: Callable[[str], None]) -> ServiceRecord:
    assert keeper.stdout is not None
    cause = f"see {service_home() / _LOG}"
    with keeper.stdout as lines:
        for kind, text in map(json.loads, lines):
            if kind != "say":
                cause = text or cause
                break
            say(text)
    if (record := find_service()) is None:
        raise RayscreenError(f"the service did not start: {cause}")
    return record


def down(force: bool) -> list[str] | None:
    """The detached searches that it stopped, or None if the service was not up."""
    if not service_home().is_dir():
        return None
    with FileLock(service_home() / _LOCK):
        record, stopped = find_service(), []
        if record is None or (keeper := record.keeper()) is None:
            remove_record()
            return None
        searches = ServiceSearches()
        if not force and (attached := _attached(record, keeper)):
            raise RayscreenError(
                f"the service is in use by process {', '.join(attached)}, which Ray would end with "
                "it: let that finish, or add --force"
            )
        with suppress(RayscreenError):  # Even without this they lose no finished trial.
            stopped = [status.name for status in searches.statuses() if status.active]
            searches.stop(stopped)
        processes = [keeper, *keeper.children(recursive=True)]
        remove_record()
        deadline = time.monotonic() + _ENDING_SECONDS
        while processes := list(filter(_is_alive, processes)):
            time.sleep(0.05)
            for process in processes if time.monotonic() > deadline else ():
                with suppress(psutil.NoSuchProcess):
                    process.kill()
    return stopped


def _attached(record: ServiceRecord, keeper: psutil.Process) -> list[str]:
    """The user's own processes that are connected to the service."""
    own, found = {keeper, *keeper.children(recursive=True)}, []
    with suppress(RayscreenError):
        for job in Dashboard.of(record).jobs():
            with suppress(psutil.Error):
                if job["type"] == "DRIVER" and job["status"] in ACTIVE:
                    driver = psutil.Process(int(job["driver_info"]["pid"]))
                    if driver not in own and _is_alive(driver):
                        found.append(f"{driver.pid} ({driver.name()})")
    return found


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _keep(mark: str, workers: int | None, tell: Callable[[str, str], None]) -> None:
    from rayscreen.models.warmup import compile_solver
    from rayscreen.system.threads import available_cores

    welcome = []

    def announce(line: str) -> None:
        if "dashboard" in line:
            welcome.append(line)
        else:
            tell("say", line)

    compile_solver(announce)  # before the head starts, which loads it for all workers to come
    with session.ray_session("local", workers, announce):
        node = session.connected_node()
        if not node.webui_url:
            raise RayscreenError("Ray's dashboard, which takes its jobs, did not start")
        if node.dashboard_agent_listen_port <= 0:
            raise RayscreenError("Ray's agent, which runs its jobs, did not start")
        # As `ray start` does. Without it, Ray sends a job to any cluster on this machine.
        Path(node.get_temp_dir_path(), "ray_current_cluster").write_text(node.gcs_address)
        family = psutil.Process().children(recursive=True)
        session.check_loopback(session.listeners(family))
        vital = [each for each in filter(_is_alive, family) if each.name().startswith(_VITAL)]
        record = ServiceRecord(
            pid=os.getpid(),
            mark=mark,
            address=node.gcs_address,
            dashboard=node.webui_url,
            welcome=welcome[0],
            workers=min(workers or available_cores(), available_cores()),
            installation=installation(),
            token=present_token(),
        )
        record.save()
        tell("up", "")
        try:
            while _is_current(record) and all(map(_is_alive, vital)):
                time.sleep(_LOOK_SECONDS)
        finally:
            if _is_current(record):
                remove_record()


def _is_current(record: ServiceRecord) -> bool:
    return (found := find_service()) is not None and found.mark == record.mark


def main(mark: str, workers: int) -> None:
    # The pipe to `up` carries our messages alone.
    pipe = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def tell(kind: str, text: str) -> None:
        print(json.dumps([kind, text]), file=pipe, flush=True)

    try:
        with interrupts.handled(), suppress(KeyboardInterrupt):
            _keep(mark, workers or None, tell)
    except RayscreenError as error:
        tell("error", str(error))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
