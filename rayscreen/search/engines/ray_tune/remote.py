"""What reaches a node before rayscreen's code does: the two actors of a search, and that code.

This module travels by value, so it must not import rayscreen at the top. Tune unpickles
`SearchWorker` for every trial: keep it small.
"""

import hashlib
import importlib
import io
import os
import pickle
import platform
import sys
import tarfile
import warnings
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from threading import Event
from typing import Any

import ray
from filelock import FileLock
from ray import cloudpickle, tune

_POLL_SECONDS = 1.0  # Each report costs the driver time, and a stop waits for the next.

_PACKAGE = "rayscreen"
# Their objects travel as pickles, or they decide a score, so the nodes must agree on them.
_SAME_RELEASE = ("numpy", "scipy", "scikit-learn", "pandas", "numba", "cvxopt")


class SolutionOwner:
    """Owns a search's solutions in the object store, where they outlive the worker that made them.

    It also tells workers where the code and the data are. Nothing in it is irreplaceable.
    """

    def __init__(self, search: str, inputs: list[ray.ObjectRef]) -> None:
        self._search = search
        self._inputs = inputs
        self._solutions: dict[int, ray.ObjectRef] = {}

    def __repr__(self) -> str:
        return f"solution store of {self._search}"

    def inputs(self) -> list[ray.ObjectRef]:
        return self._inputs

    def keep(self, batch: int, solutions: bytes) -> None:
        self._solutions[batch] = ray.put(solutions)

    def find(self, batches: list[int]) -> list[ray.ObjectRef]:
        return [self._solutions[batch] for batch in batches if batch in self._solutions]

    def drop(self, batch: int) -> None:
        self._solutions.pop(batch, None)


class SearchWorker(tune.Trainable):
    """One trial runs one batch, or, with no batch, only starts the worker.

    The work is done on a thread and `step` looks in on it, so that Tune can stop a trial at once.
    """

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        return tune.PlacementGroupFactory([{"CPU": config["cpus"], "memory": config["memory"]}])

    def __repr__(self) -> str:
        return f"worker of {self.config['search']}"

    def setup(self, config: dict[str, Any]) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._worker: Any = None
        self._cancel = Event()
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._cancel.set()
        self._cancel = Event()
        self._job = self._thread.submit(self._work, dict(new_config), self._cancel)
        self.config.pop("batch", None)  # Or every result would carry it back.
        return True

    def step(self) -> dict[str, Any]:
        if wait([self._job], _POLL_SECONDS).not_done:
            return {"finished": False}
        error = self._job.exception()
        if error is None:
            return {**self._job.result(), "finished": True}
        if isinstance(error, ray.exceptions.RayError):
            raise error  # The cluster's fault, which another attempt may not meet.
        node = f"{platform.node()} ({ray.util.get_node_ip_address()})"
        cause = f"{type(error).__name__}: {error}"
        return {"fault": f"the Ray node {node} cannot run this search ({cause})", "finished": True}

    def cleanup(self) -> None:
        self._cancel.set()

    def _work(self, config: dict[str, Any], cancel: Event) -> dict[str, Any]:
        self._worker = self._worker or _start_worker(config)
        return self._worker.run(config, cancel) if "batch" in config else {}


def _start_worker(config: dict[str, Any]) -> Any:
    try:
        owner = ray.get_actor(config["search"])
    except ValueError as error:
        raise ray.exceptions.RayError("the driver is replacing the solutions' owner") from error
    inputs: list[Any] = ray.get(ray.get(owner.inputs.remote()))
    shipment, objective = inputs
    if mismatches := shipment.mismatches():
        raise ImportError("; ".join(mismatches) + "; install the same on every node")
    context = ray.get_runtime_context()
    session = Path(context.get_temp_dir()) / context.get_session_name()
    folder = session / "rayscreen" / shipment.fingerprint
    shipment.install(folder)
    with suppress(OSError):  # A node without that folder stays in its own.
        os.chdir(shipment.working_folder)
    with importlib.import_module("rayscreen.system.startup").lasting_objects():
        module = importlib.import_module("rayscreen.search.engines.ray_tune.ray_worker")
        worker = module.RayWorker(config, objective, session, folder)
    return _Forwarding(worker, shipment.warning_filters)


class _Forwarding:
    """A worker under the driver's warning filters, whose results carry the warnings to show."""

    def __init__(self, worker: Any, filters: list[tuple[str, bytes]]) -> None:
        self._worker = worker
        self._filters = filters

    def run(self, *arguments: Any) -> dict[str, Any]:
        with warnings.catch_warnings(record=True) as caught:
            warnings.filters[:] = [  # type: ignore[index]
                pickle.loads(each) for module, each in self._filters if module in sys.modules
            ]
            warnings.filterwarnings("ignore", module=r"ray\.")
            result = self._worker.run(*arguments)
        shown = {(str(one.message), one.category, one.filename, one.lineno): 0 for one in caught}
        return {**result, "warnings": list(shown)}


@dataclass(frozen=True)
class Shipment:
    """rayscreen's code for a node that lacks it, and what else a worker must share with the driver.

    Ray's `py_modules` cannot do this for every search: it is fixed when a session starts, which the
    user or `ray job submit` may have done.
    """

    fingerprint: str
    archive: bytes
    versions: dict[str, str]
    working_folder: str
    warning_filters: list[tuple[str, bytes]]  # each with its module, which a worker may not need

    def mismatches(self) -> list[str]:
        """How this node's libraries differ from the driver's, in more than a patch number."""
        found = {name: _version(name) for name in self.versions}
        return [
            f"{name} is {found[name]} there and {wanted} on the driver"
            for name, wanted in self.versions.items()
            if found[name].split(".")[:2] != wanted.split(".")[:2]
        ]

    def install(self, folder: Path) -> None:
        """Make the driver's code importable, unpacking it in `folder` unless the node has it."""
        installed = _package_folder()
        if installed is not None and _fingerprint(installed) == self.fingerprint:
            return
        folder.mkdir(parents=True, exist_ok=True)
        unpacked = folder / "unpacked"
        with FileLock(folder / "unpack.lock"):
            if not unpacked.exists():
                with tarfile.open(fileobj=io.BytesIO(self.archive)) as archive:
                    # The form that tarfile's docs give, as Python before 3.11.4 has no filters.
                    archive.extraction_filter = getattr(tarfile, "data_filter", None)
                    archive.extractall(folder)
                unpacked.touch()
        sys.path.insert(0, str(folder))


def pack() -> Shipment:
    """The running code with its compiled loops, which spares nodes of the same processor compiling.

    A node checks each loop against the sources, so one that is outdated or half written is ignored.
    """
    package, buffer = _package_folder(), io.BytesIO()
    assert package is not None
    with tarfile.open(fileobj=buffer, mode="w", dereference=True) as archive:
        for path in sorted(package.rglob("*")):
            if path.suffix in (".py", ".jit"):
                entry = archive.gettarinfo(path, str(_PACKAGE / path.relative_to(package)))
                content = path.read_bytes()
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))
    versions = {name: _version(name) for name in _SAME_RELEASE}
    filters = [(each[2].__module__, cloudpickle.dumps(each)) for each in warnings.filters]
    return Shipment(_fingerprint(package), buffer.getvalue(), versions, str(Path.cwd()), filters)


def _package_folder() -> Path | None:
    spec = find_spec(_PACKAGE)
    return None if spec is None or spec.origin is None else Path(spec.origin).parent


def _fingerprint(package: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        digest.update(path.relative_to(package).as_posix().encode() + path.read_bytes())
    return digest.hexdigest()[:16]


def _version(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return "missing"
