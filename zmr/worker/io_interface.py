"""The I/O that `WorkerStateMachine` needs. The daemon, the sequential run and the simulator each implement it."""

from collections.abc import Callable
from typing import Protocol

from zmr.logs import LogEvent
from zmr.model import ids, jobs, stages, tasks
from zmr.protocol import worker_messages as messages
from zmr.worker.fetch_scheduler import PendingFetch


class WorkerIO(Protocol):
    """The side effects of a worker. No method may call the state machine before it returns."""

    def send_to_master(self, envelope: messages.ToMaster, /) -> None:
        """Send `envelope`, with no guarantee of delivery."""

    def log_event(self, event: LogEvent, /) -> None:
        """Write `event` to the worker's log."""

    def handle_registration(self, registration: messages.RegistrationAccepted, /) -> None:
        """Connect to the region updates of the master that sent `registration`."""

    def handle_rejection(self, reason: str, /) -> None:
        """Stop the worker, which the master has rejected for `reason`."""

    def open_job(self, spec: jobs.JobSpec, code: bytes, /) -> None:
        """Prepare to run attempts of the job with the code package `code`."""

    def close_job(self, job_id: str, /) -> None:
        """Release the processes and files of the job."""

    def start_attempt(self, assignment: tasks.Assignment, region_locations: list[tasks.RegionLocation], /) -> None:
        """Start an attempt, and call `handle_attempt_result` later unless it is killed."""

    def kill_attempt(self, attempt_id: ids.AttemptId, /) -> None:
        """Kill a running attempt."""

    def open_fetch_group(self, fetch_group_id: int, /) -> None:
        """Subscribe to the region updates of the fetch group."""

    def close_fetch_group(self, fetch_group_id: int, /) -> None:
        """Unsubscribe the fetch group, cancel its fetches and delete its fetched data."""

    def start_fetch(self, spec: messages.OpenFetchGroup, fetch: PendingFetch, /) -> None:
        """Start `fetch`, and call `handle_fetch_response` or `handle_fetch_failure` later."""

    def list_map_outputs(self, stage: stages.StageInfo, /) -> None:
        """List the map outputs of `stage` on the local disk, and call `handle_map_output_list` later."""

    def close_stage(self, fingerprint: str, /, *, keep_map_output: bool) -> None:
        """Delete the map output of the stage or, if `keep_map_output` is set, retain it for a resumed job."""

    def discard_retained_stages(self, is_superseded: Callable[[str], bool], /) -> None:
        """Delete the map output of each stage that no worker has open and whose fingerprint matches."""

    def get_map_output_path(self, fingerprint: str, map_index: int, digest: int, /) -> str:
        """Return the path of a local map output file."""

    def get_fetched_data_path(self, fetch_group_id: int, /) -> str:
        """Return the path of the file that stores the fetch group's responses."""
