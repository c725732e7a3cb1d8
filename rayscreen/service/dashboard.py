"""Ray's Jobs API and state API, which a cluster's dashboard serves.

They are called over HTTP, as Ray's own clients wait for ever, let RAY_ADDRESS override the address
that they are given, and would send the token to any proxy that the environment names.
"""

import hashlib
import json
import os
import urllib.error
import urllib.request
from contextlib import suppress
from http import HTTPStatus
from http.client import HTTPException
from typing import Any, Self
from urllib.parse import quote, urlencode

from rayscreen.errors import RayscreenError
from rayscreen.search.engines.ray_tune import session, settings
from rayscreen.search.engines.ray_tune.service_record import ServiceRecord
from rayscreen.system.lazy import cached_property

ACTIVE = ("PENDING", "RUNNING")  # of a job's statuses
MAX_UPLOAD_BYTES = 100 * 2**20  # Ray's DASHBOARD_CLIENT_MAX_SIZE
_ANSWER_SECONDS = 120


class Dashboard:
    def __init__(self, url: str, token: str) -> None:
        self._url = url.rstrip("/")
        self._token = token

    @classmethod
    def of(cls, service: ServiceRecord) -> Self:
        return cls(f"http://{service.dashboard}", service.token)

    @classmethod
    def at(cls, address: str) -> Self:
        """From the dashboard's own address, or on one of its nodes from the cluster's."""
        if not address.startswith(("http://", "https://")):
            with session.ray_session(address, announce=lambda line: None):
                if not (found := session.connected_node().webui_url):
                    raise RayscreenError(f"the Ray cluster at {address} has no dashboard")
            address = f"http://{found}"
        return cls(address, present_token())

    def jobs(self) -> list[dict[str, Any]]:
        """Submitted jobs and other drivers, oldest first."""
        return sorted(self._json("GET", "/api/jobs/"), key=lambda job: job["start_time"] or 0)

    def submit(self, job: dict[str, Any]) -> None:
        self._call("POST", "/api/jobs/", json.dumps(job).encode())

    def stop(self, job: dict[str, Any]) -> None:
        self._call("POST", f"/api/jobs/{quote(job['submission_id'])}/stop")

    def upload(self, archive: bytes) -> str:
        """The address by which a job can have this zip file as its working folder."""
        if len(archive) >= MAX_UPLOAD_BYTES:
            raise RayscreenError(
                f"the data is {len(archive) / 2**20:,.0f} MiB when compressed, and Ray takes less "
                f"than {MAX_UPLOAD_BYTES // 2**20} MiB with a job: copy it to a node of the "
                "cluster, and run without --detach there"
            )
        name = f"_ray_pkg_{hashlib.sha256(archive).hexdigest()[:16]}.zip"
        self._call("PUT", f"/api/packages/gcs/{name}", archive)
        return f"gcs://{name}"

    def log_files(self, pattern: str) -> list[str]:
        """The files that match in the head's log folder."""
        query = urlencode({"node_id": self._head, "glob": pattern})
        kinds = self._json("GET", f"/api/v0/logs?{query}")["data"]["result"]
        return [name for names in kinds.values() for name in names if not name.endswith("/")]

    def log_file(self, name: str) -> bytes:
        query = urlencode({"node_id": self._head, "filename": name, "lines": -1})
        return self._call("GET", f"/api/v0/logs/file?{query}")

    @cached_property
    def _head(self) -> str:
        query = "filter_keys=is_head_node&filter_predicates=%3D&filter_values=true"
        nodes = self._json("GET", f"/api/v0/nodes?{query}")["data"]["result"]["result"]
        return max(nodes, key=lambda node: node["state"] == "ALIVE")["node_id"]

    def _json(self, method: str, path: str) -> Any:
        answer = self._call(method, path)
        try:
            return json.loads(answer)
        except ValueError:
            raise RayscreenError(f"what answers at {self._url} is not a Ray dashboard") from None

    def _call(self, method: str, path: str, body: bytes | None = None) -> bytes:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            request = urllib.request.Request(self._url + path, body, method=method)
            request.add_header("Content-Type", "application/octet-stream")
            if self._token:
                request.add_unredirected_header("Authorization", f"Bearer {self._token}")
            with opener.open(request, timeout=_ANSWER_SECONDS) as response:
                return response.read()
        except urllib.error.HTTPError as error:
            if error.code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
                cause = "it wants its own token in ~/.ray/auth_token or RAY_AUTH_TOKEN"
            else:
                cause = (error.read().decode(errors="replace").strip() or str(error))[-300:]
            raise RayscreenError(f"the Ray dashboard at {self._url} refused: {cause}") from error
        except (OSError, HTTPException, ValueError) as error:
            raise RayscreenError(
                f"no Ray dashboard answers at {self._url} ({getattr(error, 'reason', error)}); "
                "run this on the cluster's head, or through a tunnel to it"
            ) from error


def present_token() -> str:
    """The token that Ray would use in this process, or nothing."""
    if (path := settings.token_file()) is None:
        return os.environ["RAY_AUTH_TOKEN"].strip()
    with suppress(FileNotFoundError):
        return path.read_text(encoding="utf-8").strip()
    return ""
