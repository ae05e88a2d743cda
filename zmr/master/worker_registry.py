"""The master's worker table."""

from zmr.master.task_state import Worker

MAX_LISTED_DEAD_WORKERS = 1000


class WorkerRegistry:
    """The live workers by id, host and rack, and the most recently lost workers."""

    def __init__(self) -> None:
        self.workers: dict[str, Worker] = {}
        self.dead_workers: dict[str, Worker] = {}
        self.workers_by_host: dict[str, list[Worker]] = {}
        self.workers_by_rack: dict[str, list[Worker]] = {}
        self.last_registration_time = float("-inf")

    def add_worker(self, worker: Worker, now: float) -> None:
        """Register `worker` at time `now`."""
        self.workers[worker.id] = worker
        for host_name in worker.host_names:
            self.workers_by_host.setdefault(host_name, []).append(worker)
        self.workers_by_rack.setdefault(worker.registration.rack, []).append(worker)
        self.last_registration_time = now

    def remove_worker(self, worker: Worker) -> None:
        """Move `worker` to `dead_workers`."""
        worker.is_alive = False
        self.dead_workers[worker.id] = self.workers.pop(worker.id)
        if len(self.dead_workers) > MAX_LISTED_DEAD_WORKERS:
            del self.dead_workers[next(iter(self.dead_workers))]
        host_entries = [(self.workers_by_host, host_name) for host_name in worker.host_names]
        for table, key in (*host_entries, (self.workers_by_rack, worker.registration.rack)):
            table[key].remove(worker)
            if not table[key]:
                del table[key]
