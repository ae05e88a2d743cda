"""Recovery from an unexpected exception in the handling of one job.

The exception may have left the job's state partially updated, so none of that state is used again. The shared worker
table is repaired from the other jobs, and a new `JobRun` runs the job's cleanup task.
"""

import traceback

from zmr.errors import format_error
from zmr.logs import escape_unprintable
from zmr.master.context import MasterContext
from zmr.master.job_run import JobRun
from zmr.master.outbox import InternalError
from zmr.master.stage_run import StageRun
from zmr.master.task_state import SlotType
from zmr.model.tasks import AttemptStatus
from zmr.protocol.worker_messages import ReleaseAttempt
from zmr.report import Failure


def isolate_failed_job(context: MasterContext, job: JobRun, error: Exception, other_stages: list[StageRun]) -> JobRun:
    """Fail `job` because of `error`, release its resources, and return the `JobRun` that replaces it."""
    job_id, reason = job.spec.id, escape_unprintable(format_error(error))
    context.outbox.add_command(InternalError(job_id, error))
    context.outbox.log_event("error", "job.internal_error", job=job_id, reason=reason)
    _release_worker_resources(context, job_id)
    # The response to each worker's next heartbeat closes the fetch groups of `job`.
    # Only fields of the other jobs are read, because their methods could raise as well.
    for stage_run in other_stages:
        for group in stage_run.placement.fetch_groups.values():
            group.worker.assigned_partition_count += len(group.unfinished_partitions)
    message = f"internal error in the master while it handled job {job_id}: {reason}"
    detail = escape_unprintable("".join(traceback.format_exception(error)))
    suggestion = "This is a bug in zmr. To continue from the completed tasks, submit the job again with --resume"
    return JobRun.replace_aborted_job(context, job, Failure(message, detail, advice=suggestion))


def _release_worker_resources(context: MasterContext, job_id: str) -> None:
    """Kill the attempts of `job_id`, and reset the partition counts, which the caller recomputes."""
    for worker in context.registry.workers.values():
        worker.assigned_partition_count = 0
        for attempt_id in [attempt_id for attempt_id in worker.attempts if attempt_id.task_id.job_id == job_id]:
            attempt = worker.attempts.pop(attempt_id)
            attempt.status, attempt.finished_at = AttemptStatus.KILLED, context.now
            context.outbox.send_message(worker.id, ReleaseAttempt(attempt_id))
        slot_types = [attempt.slot_type for attempt in worker.attempts.values()]
        worker.busy_slots = [slot_types.count(slot_type) for slot_type in SlotType]
    context.should_offer_all_slots = True
