"""Takes rayscreen's code to a node that lacks it, and checks the node's libraries.

Ray's `py_modules` cannot do this for every search: it is fixed when a session starts, which the
user or `ray job submit` may have done. This module reaches the nodes by value, so it must import
nothing from rayscreen.
"""

import hashlib
import io
import sys
import tarfile
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

_PACKAGE = "rayscreen"
# Their objects travel as pickles, or they decide a score, so the nodes must agree on them.
_SAME_RELEASE = ("numpy", "scipy", "scikit-learn", "pandas", "numba", "cvxopt")


@dataclass(frozen=True)
class Shipment:
    fingerprint: str
    archive: bytes
    versions: dict[str, str]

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
    return Shipment(_fingerprint(package), buffer.getvalue(), versions)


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
