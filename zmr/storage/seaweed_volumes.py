"""Locates the replicas of a SeaweedFS chunk, and reads from the nearest one."""

import os
import random
import time
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import msgspec
from urllib3 import BaseHTTPResponse

from zmr.storage.http import HttpClient
from zmr.storage.retry import RetryableError

_CACHE_SECONDS = 60.0
"""The lifetime of a cached lookup, and of a failed server's exclusion."""


class Replica(NamedTuple):
    """A volume server that has a copy of a chunk."""

    server: str
    host: str
    rack: str


class VolumeLocator:
    """Caches the SeaweedFS master's topology. While that master is unreachable, reads fall back to the filer."""

    def __init__(self, http: HttpClient, master_address: str) -> None:
        self._http, self._master_address = http, master_address
        self._cached_responses: dict[str, tuple[float, Any]] = {}
        self._excluded_until: dict[str, float] = {}

    def list_replicas(self, file_id: str) -> list[Replica]:
        """Return the replicas of the chunk `file_id`."""
        racks = {
            node["Url"]: rack["Id"]
            for data_center in self._query_master("dir/status").get("Topology", {}).get("DataCenters") or ()
            for rack in data_center.get("Racks") or ()
            for node in rack.get("DataNodes") or ()
        }
        locations = self._query_master(f"dir/lookup?volumeId={file_id.partition(',')[0]}").get("locations") or ()
        servers = [location["url"] for location in locations]
        return [Replica(server, urlsplit(f"//{server}").hostname or "", racks.get(server, "")) for server in servers]

    def fetch_chunk(self, file_id: str, start: int, end: int) -> tuple[str, BaseHTTPResponse] | None:
        """Request a byte range of a chunk from the nearest available replica. Return its server and the response."""
        headers = {"Range": f"bytes={start}-{end - 1}"}
        for server, _, _ in sorted(self.list_replicas(file_id), key=_compute_distance):
            if self._is_excluded(server):
                continue
            try:
                response = self._http.send_request("GET", f"http://{server}/{file_id}", headers=headers, stream=True)
            except RetryableError:
                self.exclude_server(server)
                continue
            if response.status == 206:
                return server, response
            response.close()
        return None

    def exclude_server(self, server: str) -> None:
        """Send no requests to `server` for `_CACHE_SECONDS`."""
        self._excluded_until[server] = time.monotonic() + _CACHE_SECONDS

    def _is_excluded(self, server: str) -> bool:
        return time.monotonic() < self._excluded_until.get(server, 0)

    def _query_master(self, endpoint: str) -> Any:
        expires_at, result = self._cached_responses.get(endpoint, (0, {}))
        if time.monotonic() > expires_at and not self._is_excluded(self._master_address):
            try:
                response = self._http.send_request("GET", f"http://{self._master_address}/{endpoint}")
                result = msgspec.json.decode(response.data, type=dict)
                self._cached_responses[endpoint] = time.monotonic() + _CACHE_SECONDS, result
            except RetryableError, msgspec.DecodeError:
                self.exclude_server(self._master_address)
        return result


def _compute_distance(replica: Replica) -> tuple[bool, bool, float]:
    local_host_names = os.environ.get("ZMR_HOST", "").lower(), os.environ.get("ZMR_ADDRESS")
    return replica.host not in local_host_names, replica.rack != os.environ.get("ZMR_RACK"), random.random()
