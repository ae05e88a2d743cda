"""One client's directory in a root on shared storage, and the removal of those whose clients have crashed.

    zmr-work-v1-HOST-TIME-RANDOM/    HOST is a digest of the client's host id, and TIME the Unix time of creation
        renewal-TIME                 replaced periodically while the client runs

The name identifies the owner, so a directory is never without one. On the client's host, an abstract Unix socket with
that name shows whether the client is alive. Other hosts can only wait until its renewals have stopped for a long time.
"""

import contextlib
import hashlib
import os
import re
import secrets
import socket
import stat
import time

from zmr.errors import UsageError, ZmrError
from zmr.protocol.liveness import get_host_id
from zmr.storage import get_store
from zmr.storage.base import FileInfo, describe_user_and_host
from zmr.storage.local import LocalStore

RENEWAL_INTERVAL_SECONDS = 3600.0
EXPIRY_SECONDS = 7 * 86400.0
"""Far longer than clock skew, and than the suspension of a laptop over a weekend."""
_DIRECTORY_NAME = re.compile(r"zmr-work-v1-(?P<host>[0-9a-f]{16})-(?P<time>[0-9]+)-[0-9a-f]{16}")
_RENEWAL_NAME = re.compile(r"renewal-(?P<time>[0-9]+)")


class SharedDirectory:
    """A new directory `path` in `root`. Like an output directory, it inherits the group of a local `root`."""

    def __init__(self, root: str) -> None:
        self._root, self._store, self._host_id = root.rstrip("/"), get_store(root), get_host_id()
        self._host_digest = hashlib.blake2b(self._host_id.encode(), digest_size=8).hexdigest()
        name = f"zmr-work-v1-{self._host_digest}-{int(time.time())}-{secrets.token_hex(8)}"
        self.path = f"{self._root}/{name}"
        self._next_maintenance_time = 0.0
        self._liveness_marker = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        with contextlib.ExitStack() as on_error:
            on_error.enter_context(self._liveness_marker)
            try:
                if self._host_id:
                    self._liveness_marker.bind(f"\0{name}")
                    self._liveness_marker.shutdown(socket.SHUT_RD)
                self._store.make_staging_directory(self.path, parents=True)
            except OSError as error:
                message = f"{describe_user_and_host()} cannot write to the work directory {root}"
                raise UsageError(f"{message}: {error.strerror or error}") from None
            on_error.pop_all()
        if isinstance(self._store, LocalStore):
            with contextlib.suppress(OSError):  # Some file systems have no permissions.
                os.chmod(self.path, stat.S_IMODE(os.stat(self.path).st_mode) & ~stat.S_IRWXO)

    def run_maintenance(self) -> None:
        """Renew this directory and remove abandoned ones, at most once in `RENEWAL_INTERVAL_SECONDS`."""
        if time.time() < self._next_maintenance_time:
            return
        self._next_maintenance_time = time.time() + RENEWAL_INTERVAL_SECONDS
        with contextlib.suppress(OSError, ZmrError):  # The next call retries.
            self._renew_directory()
            for entry in self._store.list_directory(self._root or "/"):
                with contextlib.suppress(OSError, ZmrError):  # The directory may belong to another group.
                    if self._is_abandoned(entry):
                        self._store.delete_entry(entry)

    def close(self) -> None:
        """Delete the directory. If the store fails, a later client removes it."""
        self.run_maintenance()  # A short-lived client may not have run it yet.
        with self._liveness_marker, contextlib.suppress(OSError, ZmrError):
            self._store.delete_entry(FileInfo(self.path, file_type="directory"))

    def _renew_directory(self) -> None:
        previous_renewals = self._list_renewals(self.path)
        if self._store.create_exclusive(path := f"{self.path}/renewal-{int(time.time())}", b""):
            for previous_path in previous_renewals.keys() - {path}:
                self._store.delete_entry(FileInfo(previous_path))

    def _list_renewals(self, directory: str) -> dict[str, int]:
        entries = self._store.list_directory(directory)
        return {entry.path: int(match["time"]) for entry in entries if (match := _RENEWAL_NAME.fullmatch(entry.name))}

    def _is_abandoned(self, entry: FileInfo) -> bool:
        match = _DIRECTORY_NAME.fullmatch(entry.name)
        if not match or entry.file_type != "directory":
            return False
        if self._host_id and match["host"] == self._host_digest:
            return not _has_liveness_marker(entry.name)
        expiry_time = time.time() - EXPIRY_SECONDS
        if int(match["time"]) > expiry_time:
            return False
        # A listing that is concurrent with a renewal may miss both files.
        return all(max(self._list_renewals(entry.path).values(), default=0) < expiry_time for _ in range(2))


def _has_liveness_marker(name: str) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as client, contextlib.suppress(ConnectionRefusedError):
        client.connect(f"\0{name}")
        return True
    return False
