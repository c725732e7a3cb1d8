"""The one way in which rayscreen starts or joins Ray. Importing this does not import Ray."""

import importlib
import ipaddress
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from rayscreen.errors import RayscreenError
from rayscreen.search.engines.ray_tune import service_record, settings
from rayscreen.search.engines.ray_tune.service_record import ServiceRecord
from rayscreen.system.startup import lasting_objects

if TYPE_CHECKING:
    from rayscreen.search.coordinator import Coordinator
    from rayscreen.search.objective import Objective
    from rayscreen.search.records import SearchSettings

Announce = Callable[[str], None]

_NAMESPACE = "rayscreen"
_CONNECT_SECONDS = 10
_START_SECONDS = 300  # Ray's own waits come to less, even on a cold disk.
_STOP_SECONDS = 30
_LOOPBACK_NAMES = ("127.0.0.1", "localhost")
# Ray replaces "127.0.0.1" by the network address, where a loopback-only cluster does not listen.
# It leaves this spelling of the same address alone.
_LITERAL_LOOPBACK = "[::ffff:127.0.0.1]"
_SET_BY_RAY = ("PYTHONBREAKPOINT", "RAY_CLIENT_MODE")


@dataclass
class _Shared:
    """Searches on several threads share the connection, and the last to leave closes it."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    stack: ExitStack = field(default_factory=ExitStack)
    users: int = 0
    searches: set["Coordinator"] = field(default_factory=set)
    early_head: "_Head | None" = None  # started by `head_start`, and not yet in use
    forked: bool = False  # from a process that has used Ray, which then waits for lost threads

    def after_fork(self) -> None:
        self.forked |= self.lock.locked() or _is_connected() or _listener() is not None
        self.lock = threading.Lock()


_shared = _Shared()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_shared.after_fork)


def is_ray_driver() -> bool:
    """Whether this process has a connection of its own to Ray, and is not one of its workers."""
    return _obstacle() is None and _is_connected() and reserved_cores() is None


def reserved_cores() -> float | None:
    """What Ray gave to the task, actor or trainable that this code runs in, if there is one."""
    if not _is_connected() or _worker().mode != sys.modules["ray"].WORKER_MODE:
        return None
    return sys.modules["ray"].get_runtime_context().get_assigned_resources().get("CPU", 0)


def busy_workers() -> int:
    """How many workers are solving for this process's searches. Any thread may ask."""
    return sum(coordinator.running for coordinator in _shared.searches.copy())


def connected_node() -> Any:
    """Ray's record of the node through which this process is connected."""
    return _worker().node


def _worker() -> Any:
    """Ray's record of this process, or None until Ray is imported."""
    return getattr(sys.modules.get("ray._private.worker"), "global_worker", None)


def _is_connected() -> bool:
    return _worker() is not None and _worker().connected


def _listener() -> threading.Thread | None:
    """A thread that lives while a driver is connected, and is remembered afterwards."""
    return getattr(_worker(), "listener_thread", None)


def _obstacle() -> str | None:
    """Why this process cannot run a search on Ray."""
    client = getattr(sys.modules.get("ray.util.client"), "ray", None)
    if client is not None and client.is_connected():
        return "through Ray Client (ray://); run it on the cluster with `ray job submit`"
    # The thread also tells of a fork that came before this module was imported.
    listener = _listener() if _is_connected() else None
    if _shared.forked or (listener is not None and not listener.is_alive()):
        return "in a fork of a process that has used Ray; start processes with the 'spawn' method"
    return None


@contextmanager
def ray_session(
    address: str | None = None, workers: int | None = None, announce: Announce = print
) -> Iterator[None]:
    """Be connected to Ray inside the block, and leave things as they were after it.

    A connection that exists is used and left open. Otherwise this joins the cluster at `address`
    (or RAY_ADDRESS, which `ray job submit` sets). With neither it joins the service, if that is
    up. Failing that, or with the address "local", it starts a cluster of at most `workers` cores
    that listens on loopback only, wants a token and contacts nothing outside.
    """
    with _shared.lock:
        if obstacle := _obstacle():
            raise RayscreenError(f"a search cannot use Ray {obstacle}, or use the local engine")
        if _is_connected():
            _check_same_cluster(address)
        else:
            _shared.stack = _open(_cluster_to_join(address), workers, announce)
        _shared.users += 1
    try:
        yield
    finally:
        with _shared.lock:
            _shared.users -= 1
            if not _shared.users:
                _shared.stack.close()


@contextmanager
def head_start(address: str | None, workers: int | None) -> Iterator[None]:
    """For the command: start now the private cluster that a `ray_session` in this block needs.

    This returns at once, so that imports and preparation go on meanwhile.
    """
    with ExitStack() as stack:
        if _cluster_to_join(address) is None and not _is_connected() and _obstacle() is None:
            _shared.early_head = stack.enter_context(closing(_Head(workers)))
            stack.callback(setattr, _shared, "early_head", None)
        yield


def run(
    coordinator: "Coordinator", objective: "Objective", search: "SearchSettings", announce: Announce
) -> None:
    """The Ray engine: each batch of candidates is a Ray Tune trial, on actors that are reused."""
    with ray_session(search.address, search.workers, announce), ExitStack() as stack:
        _shared.searches.add(coordinator)
        stack.callback(_shared.searches.remove, coordinator)
        # The session imports Ray first, under its own settings and while the head starts.
        from rayscreen.search.engines.ray_tune.experiments import run_on_cluster

        run_on_cluster(
            coordinator,
            objective,
            search.workers,
            announce,
            own_session=sys.modules["ray"].get_runtime_context().namespace == _NAMESPACE,
            holds_cores=bool(reserved_cores()),
        )


def _cluster_to_join(address: str | None) -> str | ServiceRecord | None:
    address = address or os.environ.get("RAY_ADDRESS")
    return None if address == "local" else address or service_record.find_service()


def _open(
    cluster: str | ServiceRecord | None, workers: int | None, announce: Announce
) -> ExitStack:
    with ExitStack() as stack:
        stack.enter_context(settings.environment({name: os.getenv(name) for name in _SET_BY_RAY}))
        if isinstance(cluster, str):
            _join(stack, cluster, announce)
        elif cluster and cluster.installation == service_record.installation():
            _join_service(stack, cluster, announce)
        else:
            if cluster:
                announce(f"Starting a private cluster, as {service_record.OUTDATED}.")
            _start_local(stack, workers, announce)
        return stack.pop_all()


def _start_local(stack: ExitStack, workers: int | None, announce: Announce) -> None:
    early, _shared.early_head = _shared.early_head, None
    head = early or _Head(workers)
    stack.callback(head.close)
    with lasting_objects() if early else nullcontext():  # Only the command's process is ours.
        stack.enter_context(settings.quiet_ray())
        _prepare_driver(announce)
    started = head.wait()
    if "error" in started:
        cause = started["error"].strip().splitlines()[0]
        raise RayscreenError(f"Ray did not start ({cause}); the local engine does not need it")
    check_loopback({(host, port) for host, port in started["listeners"]})
    driver = psutil.Process()
    users_own = listeners([driver])
    _connect(stack, started["address"], {"env_vars": settings.worker_home(str(Path.home()))})
    check_loopback(listeners([driver]) - users_own)
    if started["dashboard"]:
        announce(f"Ray dashboard: http://{started['dashboard']} ({_how_to_get_in()})")
    else:
        announce("Ray's dashboard did not start; the search does not need it.")


def listeners(processes: Iterable[psutil.Process]) -> set[tuple[str, int]]:
    """The addresses and ports on which these processes accept connections."""
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found += process.net_connections("tcp")
    return {(one.laddr.ip, one.laddr.port) for one in found if one.status == psutil.CONN_LISTEN}


def check_loopback(addresses: set[tuple[str, int]]) -> None:
    """Ray does not promise that our settings keep it on loopback, so their effect is checked."""
    for host, port in sorted(addresses):
        address = ipaddress.ip_address(host)
        if not (getattr(address, "ipv4_mapped", None) or address).is_loopback:
            raise RayscreenError(
                f"the private Ray cluster was stopped, as it listened on {host} (port {port}) and "
                "not on loopback only; the local engine does not need it"
            )


def _prepare_driver(announce: Announce) -> None:
    """Seconds of work that every search needs, done while the head starts."""
    from rayscreen.models.warmup import compile_solver

    importlib.import_module("rayscreen.search.engines.ray_tune.experiments")
    compile_solver(announce)


class _Head:
    """The driver's hold on head.py, with the cluster's folder and token."""

    def __init__(self, workers: int | None) -> None:
        from rayscreen.system.threads import available_cores

        cpus = min(workers or available_cores(), available_cores())
        script = Path(__file__).with_name("head.py")
        with ExitStack() as stack:
            folder = settings.make_private_folder()
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            stack.enter_context(settings.ensured_token(folder))
            self.process = subprocess.Popen(
                [sys.executable, "-P", script, str(cpus), folder, Path.home()],
                env=os.environ | settings.local_cluster_settings(folder),
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                **settings.OWN_SIGNALS,
            )
            stack.callback(self._stop)
            self.close = stack.pop_all().close

    def wait(self) -> dict[str, Any]:
        """The cluster's address, its dashboard's and all that it listens on, or else an error."""
        lines, answers = [], self.process.stdout
        assert answers is not None
        # Windows cannot wait on a pipe with a time limit, or be interrupted in a wait.
        reader = threading.Thread(target=lambda: lines.append(answers.readline()), daemon=True)
        reader.start()
        for _ in range(_START_SECONDS):
            reader.join(1)
            if lines:
                return json.loads(lines[0] or '{"error": "its head process died"}')
        return {"error": f"it was not ready after {_START_SECONDS} s"}

    def _stop(self) -> None:
        try:
            self.process.communicate(b"stop\n", _STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()  # Ray's processes share its fate.


def _how_to_get_in() -> str:
    if os.environ.get("RAY_AUTH_MODE", "token").lower() != "token":
        return "open to every user of this machine, as RAY_AUTH_MODE turns the token off"
    return f"log in with the token in {settings.token_file() or '$RAY_AUTH_TOKEN'}"


def _join(stack: ExitStack, address: str, announce: Announce) -> None:
    if address != "auto":
        try:
            # Ray would try for minutes before it gave up.
            socket.create_connection(_host_and_port(address), _CONNECT_SECONDS).close()
        except OSError as error:
            raise RayscreenError(f"no Ray cluster answers at {address}: {error}") from error
    stack.enter_context(settings.quiet_ray())
    dashboard = _connect(stack, address, None)
    where = f"; dashboard: http://{dashboard} (log in with its token)" if dashboard else ""
    announce(f"Joined the Ray cluster at {address}{where}")


def _join_service(stack: ExitStack, service: ServiceRecord, announce: Announce) -> None:
    stack.enter_context(settings.given_token(service.token))
    stack.enter_context(settings.quiet_ray())
    # Its workers must find the user's modules wherever this process does.
    paths = [str(Path(entry).absolute()) for entry in reversed(sys.path)]
    job = settings.import_ray().job_config.JobConfig(_py_driver_sys_path=paths)
    driver = psutil.Process()
    users_own = listeners([driver])
    _connect(stack, service.address, {"env_vars": settings.worker_home(str(Path.home()))}, job)
    check_loopback(listeners([driver]) - users_own)
    announce(f"Using the service that `rayscreen up` started. {service.welcome}")


def _connect(
    stack: ExitStack, address: str, runtime_env: dict[str, Any] | None, job: Any = None
) -> str | None:
    """Connect until `stack` closes, and return the dashboard's address."""
    ray = settings.import_ray()
    host, _, port = address.rpartition(":")
    target = f"{_LITERAL_LOOPBACK}:{port}" if host in _LOOPBACK_NAMES else address
    # Even with `log_to_driver` off, Ray prints its state when a node dies. A search words that.
    worker = ray._private.worker
    stack.callback(setattr, worker, "print_to_stdstream", worker.print_to_stdstream)
    worker.print_to_stdstream = lambda *_, **__: None
    stack.callback(ray.shutdown)
    try:
        with settings.signals_kept():
            context = ray.init(
                target,
                namespace=_NAMESPACE,
                runtime_env=runtime_env,
                job_config=job,
                log_to_driver=False,
            )
    except (ConnectionError, RuntimeError, ray.exceptions.AuthenticationError) as error:
        cause = " ".join(str(error.__cause__ or error).split())
        raise RayscreenError(
            f"cannot join the Ray cluster at {address} (run this on one of its nodes, with its "
            f"token): {cause}"
        ) from error
    return context.dashboard_url


def _host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if "://" in address or not host or not port.isdecimal() or int(port) > 65535:
        raise RayscreenError(
            f"the Ray address must be 'auto' or HOST:PORT as `ray start` prints it, not "
            f"{address!r}; from outside the cluster, use `ray job submit`"
        )
    return host.strip("[]"), int(port)


def _check_same_cluster(address: str | None) -> None:
    if address in (None, "auto", "local"):
        return
    present = sys.modules["ray"].get_runtime_context().gcs_address
    (host, port), (present_host, present_port) = map(_host_and_port, (address, present))
    same_host = host in _LOOPBACK_NAMES or bool(_resolve(host) & _resolve(present_host))
    if port != present_port or not same_host:
        raise RayscreenError(
            f"this process is connected to the Ray cluster at {present}, so it cannot use the one "
            f"at {address}; call ray.shutdown() first"
        )


def _resolve(host: str) -> set[object]:
    return {entry[4][0] for entry in socket.getaddrinfo(host, None)}
