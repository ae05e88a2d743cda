"""Messages between a worker's daemon and its task processes, over a private socket pair."""

import struct

from msgspec import Struct, msgpack

from zmr.model.jobs import JobSpec
from zmr.model.tasks import Assignment, RegionLocation

LENGTH_PREFIX = struct.Struct("<Q")
PROCESS_STATUS = struct.Struct("<i")
"""The fork server sends a process's id, and later its exit code."""


class ProcessSetup(Struct, frozen=True, tag=True):
    """The first message to a task process."""

    spec: JobSpec
    job_directory: str
    """The directory into which the job's code is extracted."""
    host: str
    address: str = ""
    rack: str = ""


class RunTask(Struct, frozen=True):
    """Requests one attempt. The response is an `AttemptResult`."""

    assignment: Assignment
    region_locations: list[RegionLocation]
    map_output_directory: str
    """The directory in which a map task writes its region file."""


class LeaseHolderSetup(Struct, frozen=True, tag=True):
    """Sent instead of `ProcessSetup` to a process that holds leases and runs no tasks."""

    job_directory: str


class StartLeaseRenewal(Struct, frozen=True, tag=True):
    """Asks the lease holder to hold a job's lease on its output directory."""

    spec: JobSpec


class StopLeaseRenewal(Struct, frozen=True, tag=True):
    """Reverts `HoldLease`."""

    job_id: str


ProcessRequest = RunTask | StartLeaseRenewal | StopLeaseRenewal


def encode_frame(message: Struct) -> bytes:
    """Return `message` as msgpack with a length prefix."""
    payload = msgpack.encode(message)
    return LENGTH_PREFIX.pack(len(payload)) + payload
