"""Messages between the master and its workers.

Any message may be lost, delayed or duplicated. Handlers are idempotent, and heartbeats recover from lost messages.
"""

from enum import StrEnum
from typing import Annotated

from cityhash import CityHash64
from msgspec import Meta, Struct

from zmr.logs import LogEvent
from zmr.model.ids import AttemptId, TaskId
from zmr.model.jobs import JobSpec
from zmr.model.limits import MAX_SLOTS, Fingerprint, MapCount, ReducerCount
from zmr.model.stages import StageInfo
from zmr.model.tasks import Assignment, AttemptResult, MapResult
from zmr.version import PYTHON_VERSION, VERSION

MASTER_TIMEOUT_FACTOR = 4
"""A master that is connected but unresponsive may only be paused, so its timeout is this multiple of a worker's."""
CREDIT_BYTES = 2_000_000
"""The maximum size of the map output or code in one response to a worker."""
_OUTPUT_DIGEST_LENGTH = 16

Count = Annotated[int, Meta(ge=0, le=2**53)]
Partitions = Annotated[list[ReducerCount], Meta(min_length=1)]


class Message(Struct, frozen=True, tag=True, array_like=True):
    """The base class of all tagged messages."""


class BuildInfo(Struct, frozen=True):
    """The versions that must be equal across a cluster, for code, pickles and partitions to be compatible."""

    zmr: str = VERSION
    python: str = PYTHON_VERSION
    hash: int = CityHash64(b"a" * 100)  # A long key, because CityHash variants agree on short keys.

    def describe_mismatch(self, role: str) -> str:
        """Return why a peer with this build and `role` is incompatible with the master, or an empty string."""
        if (self.zmr, self.python) != (VERSION, PYTHON_VERSION):
            master_build = f"zmr {VERSION} on Python {PYTHON_VERSION}"
            return f"the {role} runs zmr {self.zmr} on Python {self.python}, but the master runs {master_build}"
        return "" if self.hash == BuildInfo().hash else f"the {role}'s cityhash values differ from the master's"


# From a worker.


class RegisterWorker(Message, frozen=True):
    """Requests registration with the master."""

    host: str
    address: str
    """The HOST:PORT of the shuffle server."""
    rack: str
    slot_count: Annotated[int, Meta(ge=1, le=MAX_SLOTS)]
    build: BuildInfo = BuildInfo()


class FetchMetrics(Struct, array_like=True):
    """The cumulative shuffle traffic of one fetch group."""

    fetch_count: Count = 0
    fetched_map_count: Count = 0
    local_bytes: Count = 0
    """Estimated from the region table, before compression. The next two fields count the bytes received."""
    on_rack_bytes: Count = 0
    off_rack_bytes: Count = 0


class FetchGroupStatus(Message, frozen=True):
    """The state of a fetch group, sent when the group has all its input and in each heartbeat."""

    fetch_group_id: int
    seen_sequence: Count
    """The sequence number of the last region update that was applied."""
    digest: int | None
    """The combined digest of all map outputs, or None while any is missing."""
    metrics: FetchMetrics


class Heartbeat(Message, frozen=True):
    """The worker's periodic report of its state, which the master reconciles with its tables."""

    attempt_ids: list[AttemptId]
    """The attempts that are running, or finished and not yet released."""
    fetch_groups: list[FetchGroupStatus]
    job_ids: list[str]
    stage_fingerprints: list[str]
    is_draining: bool = False


class AttemptFinished(Message, frozen=True):
    """Reports the result of an attempt. It is resent until the attempt is released."""

    attempt_id: AttemptId
    result: AttemptResult


class GetJobCode(Message, frozen=True):
    """Requests the next `JobCodeChunk`."""

    job_id: str
    offset: Count = 0
    """The number of bytes that the worker has already received."""


class GetRegionUpdates(Message, frozen=True):
    """Requests the region updates after `seen_sequence`."""

    fetch_group_id: int
    seen_sequence: Count


class FetchErrorType(StrEnum):
    """The cause of a fetch failure."""

    CORRUPT = "damaged"
    TIMEOUT = "silent"
    LOCAL_DISK = "spool"
    """The fetching worker could not store the response."""


class FetchFailed(Message, frozen=True):
    """Reports map outputs that a fetch group could not fetch."""

    fetch_group_id: int
    error_type: FetchErrorType
    map_attempts: list[tuple[Count, int]]
    """Each map's index, and the attempt whose output was requested."""
    reason: str
    consecutive_failures: int = 1


class MapOutputList(Message, frozen=True):
    """The response to `ListMapOutputs`, with the results by map index."""

    stage_fingerprint: str
    outputs: dict[Count, MapResult]


class DeregisterWorker(Message, frozen=True):
    """Reports that the worker is stopping."""


class LogEventBatch(Message, frozen=True):
    """Forwards the worker's log events to the master."""

    events: list[LogEvent]


class TaskLogResponse(Message, frozen=True):
    """The response to `TaskLogRequest`."""

    request_id: int
    text: str | None
    """None if the log file does not exist."""


class TaskProgressResponse(Message, frozen=True):
    """The response to `TaskProgressRequest`."""

    request_id: int
    task_fractions: list[tuple[TaskId, Annotated[float, Meta(ge=0, le=1)]]]


# From the master.


class RegistrationAccepted(Message, frozen=True):
    """Accepts a `RegisterWorker`, with the cluster's settings."""

    heartbeat_seconds: Annotated[float, Meta(gt=0)]
    worker_timeout_seconds: Annotated[float, Meta(gt=0)]
    updates_port: Annotated[int, Meta(ge=0, le=65535)]
    closed_stages: tuple[Fingerprint, ...] = ()
    """Recent stages whose map output was deleted. A worker that was disconnected may still have it."""


class RegistrationRejected(Message, frozen=True):
    """Rejects a `RegisterWorker`. The worker stops."""

    reason: str


class Reregister(Message, frozen=True):
    """The master does not know this worker, or has declared it dead."""


class HeartbeatAck(Message, frozen=True):
    """The response to `Heartbeat`."""


class AssignTask(Message, frozen=True):
    """Starts an attempt on the worker."""

    assignment: Assignment
    released_attempt_id: AttemptId | None = None
    """Equivalent to a preceding `ReleaseAttempt`, which saves one message between consecutive tasks."""


class ReleaseAttempt(Message, frozen=True):
    """Instructs the worker to kill an attempt if it is running, and to stop reporting it."""

    attempt_id: AttemptId


class JobCodeChunk(Message, frozen=True):
    """A chunk of a job's code. Complete copies for all workers at once could exhaust the master's memory."""

    spec: JobSpec
    offset: Count
    data: bytes
    is_last: bool


class OpenFetchGroup(Message, frozen=True):
    """Creates a fetch group: reduce partitions on one worker, which fetches their regions together."""

    fetch_group_id: Annotated[int, Meta(ge=0, lt=2**31)]
    job_id: str
    stage: StageInfo
    partitions: Partitions
    """In ascending order."""
    input_starts: list[MapCount]
    """The index of the first map task of each input of a join."""


class CloseFetchGroup(Message, frozen=True):
    """Deletes a fetch group and its fetched data."""

    fetch_group_id: int


class SourceWorker(Struct, frozen=True, array_like=True):
    """A worker that stores map output."""

    worker_id: str
    address: str
    rack: str


REGION_ENTRY = [("map", "<u4"), ("source", "<i4"), ("attempt", "<u2"), ("digest", "<u8")]
"""The NumPy dtype of `RegionUpdate.entries`."""
NO_SOURCE = -1
"""The source id of a lost map output."""


class RegionUpdate(Message, frozen=True):
    """The current state of the maps that changed at sequence numbers `since + 1` to `until`."""

    fetch_group_id: int
    since: int
    until: int
    latest: int
    entries: bytes
    sizes: bytes
    """For each entry, one size code for each partition of the fetch group."""
    sources: dict[int, SourceWorker]
    """The sources that may be new to the fetch group, by source id."""


class ListMapOutputs(Message, frozen=True):
    """Requests the map outputs that remain from an earlier run of `stage`."""

    stage: StageInfo


class CloseStage(Message, frozen=True):
    """Reports that a stage no longer needs its map output."""

    stage_fingerprint: Fingerprint
    keep_map_output: bool = False
    """Retain the map output for `--resume`, within the worker's `keep-maps` limits."""


class DiscardSuperseded(Message, frozen=True):
    """A job can use only the map output of these stages, and none of other stages with its output directory."""

    stage_fingerprints: Annotated[tuple[Fingerprint, ...], Meta(min_length=1)]

    def is_superseded(self, fingerprint: str) -> bool:
        """Return whether `fingerprint` is superseded. It starts with a digest of the output directory."""
        has_same_output = fingerprint[:_OUTPUT_DIGEST_LENGTH] == self.stage_fingerprints[0][:_OUTPUT_DIGEST_LENGTH]
        return has_same_output and fingerprint not in self.stage_fingerprints


class CloseJob(Message, frozen=True):
    """Releases the worker's processes and files for a job."""

    job_id: str


class TaskLogRequest(Message, frozen=True):
    """Requests the captured stdout and stderr of an attempt."""

    request_id: int
    attempt: str


class TaskProgressRequest(Message, frozen=True):
    """Requests the fraction of its input that each running task of a job has processed."""

    request_id: int
    job_id: str


_WorkerLifecycleMessage = RegisterWorker | Heartbeat | DeregisterWorker | LogEventBatch
_WorkerShuffleMessage = GetRegionUpdates | FetchGroupStatus | FetchFailed | MapOutputList
_WorkerResponse = TaskLogResponse | TaskProgressResponse
WorkerMessage = _WorkerLifecycleMessage | _WorkerShuffleMessage | AttemptFinished | GetJobCode | _WorkerResponse

_MasterLifecycleMessage = RegistrationAccepted | RegistrationRejected | Reregister | HeartbeatAck
_MasterTaskMessage = AssignTask | ReleaseAttempt | JobCodeChunk | CloseJob | TaskLogRequest | TaskProgressRequest
_MapOutputMessage = ListMapOutputs | CloseStage | DiscardSuperseded
_FetchGroupMessage = OpenFetchGroup | CloseFetchGroup | RegionUpdate
MasterMessage = _MasterLifecycleMessage | _MasterTaskMessage | _MapOutputMessage | _FetchGroupMessage


class ToMaster(Struct, frozen=True, array_like=True):
    """The envelope of a message from a worker."""

    master_id: str
    """The master's incarnation; empty in a `RegisterWorker`."""
    worker_id: str
    body: WorkerMessage


class ToWorker(Struct, frozen=True, array_like=True):
    """The envelope of a message from the master."""

    master_id: str
    worker_id: str
    body: MasterMessage


def encode_topic(fetch_group_id: int) -> bytes:
    """Return the PUB topic of a fetch group. It has a fixed width, because subscriptions match by prefix."""
    return fetch_group_id.to_bytes(8)
