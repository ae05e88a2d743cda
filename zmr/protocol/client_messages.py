"""A client's requests to the master, and their responses. Every request is idempotent."""

from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from zmr.logs import LogEvent
from zmr.model.ids import format_attempt_name
from zmr.model.jobs import JobSpec
from zmr.protocol.worker_messages import BuildInfo, Count, Message
from zmr.report import Report

WaitSeconds = Annotated[float, Meta(ge=0, le=60)]


class HelloRequest(Message, frozen=True):
    """Checks that the master is reachable and compatible with `build`."""

    build: BuildInfo = BuildInfo()


class SubmitJob(Message, frozen=True):
    """Starts a job with the code package `code`."""

    spec: JobSpec
    code: bytes

    def mark_single_host(self) -> SubmitJob:
        """Return a copy for a cluster that runs all tasks on the client's machine."""
        return SubmitJob(replace(self.spec, is_single_host=True), self.code)


class GetReport(Message, frozen=True):
    """Requests the report of one job."""

    job_id: str
    wait_seconds: WaitSeconds = 0
    """The master delays the response for this long, or until the job finishes."""


class GetTaskFractions(Message, frozen=True):
    """Requests an estimate of the progress of a job's running tasks."""

    job_id: str


class CancelJob(Message, frozen=True):
    """Cancels a job."""

    job_id: str


class ListJobs(Message, frozen=True):
    """Requests the report of each job."""


class ListWorkers(Message, frozen=True):
    """Requests the state of each worker."""


class ReadLog(Message, frozen=True):
    """Requests the log events from `cursor` that match the other fields."""

    cursor: Count = 0
    job: str = ""
    task: str = ""
    worker: str = ""
    level: str = "info"
    log_id: str = ""
    """That of the `LogPage` that had `cursor`."""


class GetTaskLog(Message, frozen=True):
    """Requests the captured stdout and stderr of an attempt."""

    worker: str
    attempt: str

    @classmethod
    def from_event(cls, event: LogEvent) -> GetTaskLog:
        """Return the request for the log that the `task.printed` event `event` refers to."""
        worker, job, task, attempt = (event.fields.get(name) for name in ("worker", "job", "task", "attempt"))
        return cls(str(worker), format_attempt_name(job, task, attempt))


class GetDashboardUrl(Message, frozen=True):
    """Requests the URL of the dashboard."""


class HelloResponse(Message, frozen=True):
    """The response to `HelloRequest`."""

    worker_timeout_seconds: float
    client_timeout_seconds: float
    """How long the client should wait for the master after it has lost the connection."""


class ReportList(Message, frozen=True):
    """The response to a request about jobs."""

    reports: list[Report]


class WorkerReport(Struct, frozen=True):
    """The state of one worker. The field names are those of `zmr workers --json`."""

    id: str
    host: str
    address: str
    rack: str
    state: str
    slots: int
    maps: int
    reduces: int
    silent_s: float


class WorkerList(Message, frozen=True):
    """The response to `ListWorkers`."""

    workers: list[WorkerReport]


class LogPage(Message, frozen=True):
    """The response to `ReadLog`, with the `cursor` for the next request."""

    events: list[LogEvent]
    cursor: int
    missed_count: int
    """An upper bound on the events that were evicted from the ring buffer before they were read."""
    has_more: bool
    log_id: str
    """Changes when the master restarts."""


class TextResponse(Message, frozen=True):
    """The response to `GetTaskLog` or `GetDashboardUrl`."""

    text: str | None


class TaskFractionsResponse(Message, frozen=True):
    """The response to `GetTaskFractions`."""

    fractions: dict[str, dict[int, float]]
    """The mean fraction of their input that the sampled tasks have processed, by task type and stage index."""


class RequestRejected(Message, frozen=True):
    """The error response to any request."""

    reason: str


_JobRequest = SubmitJob | GetReport | GetTaskFractions | CancelJob | ListJobs
Request = HelloRequest | _JobRequest | ListWorkers | ReadLog | GetTaskLog | GetDashboardUrl
Response = HelloResponse | ReportList | WorkerList | LogPage | TextResponse | TaskFractionsResponse | RequestRejected


class RequestEnvelope(Struct, frozen=True, array_like=True):
    """A request, with an id that the client chooses."""

    id: int
    body: Request


class ResponseEnvelope(Struct, frozen=True, array_like=True):
    """A response, with the id of its request."""

    id: int
    body: Response
