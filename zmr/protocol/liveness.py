"""Detects whether a job is still open in any process on this host, without relying on the locks of a file system.

Each such process binds an abstract Unix socket, which the kernel releases when the process dies. It carries no data.
"""

import hashlib
import os
import socket
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from zmr.model.jobs import JobSpec

LEASE_RENEWAL_SECONDS = 5.0
"""The interval at which a job shows other hosts that it is alive. See `zmr.commit.lease_heartbeat`."""
_MAX_MARKERS = 512


def get_host_id() -> str:
    """Return an id that processes share only if they see each other's markers. Empty where there is none."""
    try:
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        # Virtual machines that were restored from one snapshot have the same boot id.
        return f"{socket.gethostname()} {boot_id} {os.readlink('/proc/self/ns/net')}"
    except OSError:
        return ""


def create_liveness_marker(spec: JobSpec) -> socket.socket:
    """Mark the job as alive on this host until the returned socket is closed."""
    marker = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    for address in _iter_addresses(spec):
        with suppress(OSError):
            marker.bind(address)
            marker.shutdown(socket.SHUT_RD)
            break
    return marker


def has_liveness_marker(spec: JobSpec) -> bool:
    """Return whether any process on this host holds a marker for the job."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as client:
        for address in _iter_addresses(spec):
            with suppress(ConnectionRefusedError):
                client.connect(address)
                return True
    return False


def _iter_addresses(spec: JobSpec) -> Iterator[str]:
    digest = hashlib.blake2b(f"{spec.id} {spec.output}".encode(), digest_size=12).hexdigest()
    return (f"\0zmr-{digest}-{index}" for index in range(_MAX_MARKERS))
