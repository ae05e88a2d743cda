"""Fair-share scheduling: offers free slots to the job that occupies the fewest."""

from collections.abc import Callable, Collection

from zmr.master.job_run import JobRun
from zmr.master.task_state import SlotType, Worker


class FairScheduler:
    """Fills slots from `jobs`, the master's table of running jobs. A job that raises is passed to `abort_job`."""

    def __init__(self, jobs: dict[str, JobRun], abort_job: Callable[[JobRun, Exception], None]) -> None:
        self._jobs = jobs
        self._abort_job = abort_job

    def fill_slots(self, workers: Collection[Worker]) -> None:
        """Offer the free slots of `workers`, one for each worker in each round, so that tasks spread evenly."""
        for slot_type in (SlotType.REDUCE, SlotType.MAP):
            jobs = [job for job in list(self._jobs.values()) if self._call_job(job, job.has_work, slot_type)]
            available_workers = [worker for worker in workers if worker.count_free_slots(slot_type)] if jobs else []
            available_workers.sort(key=lambda worker: worker.busy_slots[slot_type] / worker.registration.slot_count)
            while available_workers:
                assigned_workers = [worker for worker in available_workers if self._fill_slot(jobs, worker, slot_type)]
                available_workers = [worker for worker in assigned_workers if worker.count_free_slots(slot_type)]

    def _fill_slot(self, jobs: list[JobRun], worker: Worker, slot_type: SlotType) -> bool:
        jobs.sort(key=lambda job: job.attempts.busy_slots[slot_type])
        return any(self._call_job(job, job.offer_slot, worker, slot_type) for job in jobs)

    def _call_job[*Args](self, job: JobRun, method: Callable[[*Args], bool], *arguments: *Args) -> bool:
        """Return the result of `method` of `job`, or False if it raises or the job was aborted."""
        if self._jobs.get(job.spec.id) is not job:
            return False
        try:
            return method(*arguments)
        except Exception as error:
            self._abort_job(job, error)
            return False
