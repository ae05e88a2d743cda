"""What a master stores about a job, and the commands and events that store and restore it. No task state is stored."""

from msgspec import Struct

from zmr.model.jobs import JobSpec
from zmr.report import Failure, Report


class DurableJobState(Struct, frozen=True):
    """The decisions about an unfinished job that a restart must not reverse."""

    is_committing: bool = False
    final_report: Report | None = None
    """Set once the job has failed or was cancelled, so that only its cleanup remains."""
    should_keep_work: bool = False
    stage_fingerprints: dict[int, str] = {}
    """The stages whose map output the workers held at that time, by index."""


class PersistJobState(Struct, frozen=True):
    """Store `state` before the commands that follow this one are executed."""

    job_id: str
    state: DurableJobState


class StoredJob(Struct, frozen=True):
    """An unfinished job of an earlier master. `spec.run_number` is higher than in any earlier run."""

    spec: JobSpec
    code: bytes
    state: DurableJobState = DurableJobState()
    crash_count: int = 0
    """How often a master has exited abnormally while the job was unfinished."""
    failure: Failure | None = None
    """Why this master cannot run the job."""


class RestoreJobs(Struct, frozen=True):
    """The first event of a master that has a state directory. Both fields are in order of age, oldest first."""

    final_reports: dict[str, Report]
    unfinished_jobs: list[StoredJob]
