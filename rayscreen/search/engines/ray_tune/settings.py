"""The settings under which Ray stays on this machine, asks for a token and leaves no trace.

By default a Ray head listens on the network, asks cloud metadata addresses where it runs and posts
a usage report. Importing this does not import Ray, which reads some of these variables on import.
"""

import importlib
import logging
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

# Ray's longest socket path adds 85 bytes to the temp folder, and macOS allows 103 in all.
_LONGEST_TEMP_FOLDER = 18

# Despite its name, the first keeps Ray on loopback on every system. Under `uv run`, the second
# stops Ray from uploading the working folder and rebuilding the environment.
IMPORT_SETTINGS = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}

# For `Popen`: Ctrl-C and a closed terminal do not reach the new process.
OWN_SIGNALS: dict[str, Any] = {"start_new_session": True}
if sys.platform == "win32":
    OWN_SIGNALS = {
        "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW
    }

_lock = threading.Lock()
_earlier: defaultdict[str, list[str | None]] = defaultdict(list)


@contextmanager
def environment(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Set or unset variables, and put back what was there. Threads may leave in any order."""
    with _lock:
        for name, value in variables.items():
            _earlier[name].append(os.environ.get(name))
            _set(name, value)
    try:
        yield
    finally:
        with _lock:
            for name in variables:
                # Always the newest, so that the last to leave restores what the first one found.
                _set(name, _earlier[name].pop())


def _set(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def make_private_folder() -> Path:
    """A new folder that only this user can enter, with a path short enough for Ray's sockets."""
    parent = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    if os.name == "posix" and len(os.fsencode(parent)) > _LONGEST_TEMP_FOLDER:
        parent = "/tmp"
    return Path(tempfile.mkdtemp(prefix="rs-", dir=parent))


def local_cluster_settings(folder: Path) -> dict[str, str]:
    """Variables for the processes of a loopback-only cluster that keeps its files in `folder`."""
    # No setting turns the metadata requests off, but Ray skips them when it finds this file in
    # the home folder. So Ray's own processes get a private home.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    token = token_file()
    return {
        **IMPORT_SETTINGS,
        **({"RAY_AUTH_TOKEN_PATH": str(token)} if token else {}),
        "HOME": str(folder),
        "USERPROFILE": str(folder),
        # Without the real home, Python would not find the user's site-packages by itself.
        "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
        "RAY_TMPDIR": str(folder),
        "TMPDIR": str(folder),  # The dashboard makes a socket there.
        "RAY_AUTH_MODE": os.environ.get("RAY_AUTH_MODE", "token"),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        # Tune's actors have their own runtime environment, so they never use prestarted workers.
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
    }


def worker_home(home: str) -> dict[str, str]:
    """Variables that give workers the real home back, with its credentials and numba's cache."""
    return dict.fromkeys(("HOME", "USERPROFILE"), home)


def token_file() -> Path | None:
    """The file with the token that Ray will use, or None if it is in RAY_AUTH_TOKEN."""
    if os.environ.get("RAY_AUTH_TOKEN"):
        return None
    named = os.environ.get("RAY_AUTH_TOKEN_PATH")
    return Path(named).absolute() if named else Path.home() / ".ray" / "auth_token"


@contextmanager
def ensured_token(folder: Path) -> Iterator[None]:
    """A user without a token gets one in the cluster's `folder`, so that it goes when that does."""
    usual = token_file()
    if usual is None or usual.is_file() or os.environ.get("RAY_AUTH_TOKEN_PATH"):
        yield
        return
    (folder / "token").write_text(secrets.token_hex(32))
    with _other_token({"RAY_AUTH_TOKEN_PATH": str(folder / "token")}):
        yield


def given_token(token: str) -> AbstractContextManager[None]:
    return _other_token({"RAY_AUTH_TOKEN": token})


@contextmanager
def _other_token(variables: Mapping[str, str]) -> Iterator[None]:
    _forget_token()
    try:
        with environment(variables):
            yield
    finally:
        _forget_token()


def _forget_token() -> None:
    """Ray keeps the first token that it reads, which the next cluster would refuse."""
    if (core := sys.modules.get("ray._raylet")) is not None:
        core.AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def quiet_ray() -> Iterator[None]:
    """Silence Ray's loggers. It resets their levels as it loads, so this filters their handlers."""
    import_ray()
    with ExitStack() as stack:
        for handler in logging.getLogger("ray").handlers:
            silence = logging.Filter("no such logger")
            handler.addFilter(silence)
            stack.callback(handler.removeFilter, silence)
        yield


@contextmanager
def signals_kept() -> Iterator[None]:
    """Undo the signal handlers that `ray.init` and Tune install."""
    numbers = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGUSR1")]
    handlers = {number: signal.getsignal(number) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            if handler is not None and threading.current_thread() is threading.main_thread():
                signal.signal(number, handler)


def import_ray() -> Any:
    with environment(IMPORT_SETTINGS):
        return importlib.import_module("ray")
