"""One seeded run: a random cluster and jobs, random faults, and then a healed phase in which every job must succeed."""

from collections import Counter
from copy import replace
from functools import partial
from random import Random
from typing import Any

from simulator import faults
from simulator.clock import ENVIRONMENT
from simulator.cluster import TIMEOUT_SECONDS, Client, Cluster
from simulator.host import Host
from simulator.injection import InjectedError
from simulator.network import FaultRates
from simulator.workload import StageShape, TaskKey, Workload, format_task_name
from zmr import logs
from zmr.config import MasterSettings
from zmr.model.ids import TaskType
from zmr.model.limits import DEFAULT_MEMORY_BYTES
from zmr.model.tasks import AttemptStatus
from zmr.report import Report
from zmr.worker.fetch_scheduler import FetchPolicy

# Short timeouts make a seed cheap. One task may have a transient crash, a bad record and several faulty hosts.
SETTINGS = MasterSettings(
    heartbeat_seconds=1,
    worker_timeout_seconds=3,
    locality_wait_seconds=0.3,
    resume_wait_seconds=0.3,
    max_task_failures=8,
)
RESUBMIT_DELAY_SECONDS = 0.5
MASTER_CRASH_SEED_INTERVAL = 8
"""In one of this many seeds, the only fault is a killed master, and no completed task may run again."""
_FETCH_POLICIES = [FetchPolicy(), FetchPolicy(min_regions_to_copy=1), FetchPolicy(batch_bytes=1)]
_SIZE_CODES = [(60,), (0, 60, 70), (0, 0, 0, 60), (0, 60, 60, 60, 60, 60, 128)]
_MEMORY_SIZES = [DEFAULT_MEMORY_BYTES // 2, DEFAULT_MEMORY_BYTES, 2 * DEFAULT_MEMORY_BYTES]
_FAULT_SECONDS = [0.3, 1.5, 4.0, 8.0]
_FAILURE_MESSAGES = {
    "fault.fill_disk": "the disk is full",
    "fault.fail_tasks": f"failed {SETTINGS.max_task_failures} times",
}
"""The faults that may fail a job if they affect its last worker, and the message that it then fails with."""
_FAULT_RATES = [
    FaultRates(),
    FaultRates(drop=0.03, duplicate=0.05, delay=0.2, max_delay_seconds=0.2),
    FaultRates(duplicate=0.3, delay=0.3, max_delay_seconds=2.0),
    FaultRates(drop=0.15, duplicate=0.1, delay=0.05, max_delay_seconds=5.0),
]


class SeededRun:
    """The simulation that `seed` determines."""

    def __init__(self, seed: int) -> None:
        random = self._random = Random(f"parameters {seed}")
        settings = replace(SETTINGS, region_table_bytes=random.choice([20, 10**9, 10**9]))
        cluster = self.cluster = Cluster(seed, settings, random.choice(_FETCH_POLICIES))
        for index in range(random.choice([1, 2, 2, 3, 3, 4, 5])):
            cluster.add_host(random.choice([1, 1, 2]), f"rack{index % 2}")
        cluster.network.fault_rates = random.choice(_FAULT_RATES)
        for index in range(random.choice([1, 1, 1, 2, 3])):
            client = cluster.submit_workload(self._draw_workload(f"job{index}"))
            client.on_report = partial(self._check_report, client)
            client.draw_resume_options = partial(self._draw_resume_options, client)
        self._unfinished_job_count = len(cluster.clients)
        self._remaining_fault_count = random.randint(1, random.choice([4, 7, 7, 20]))
        # Few fault types in each run, so that each also occurs repeatedly.
        self._fault_types = random.sample(faults.FAULTS, random.randint(1, 4))
        self._faults_end_time = 0.0
        cluster.clock.call_later(random.uniform(0, 1.5), ENVIRONMENT, self._inject_random_fault)
        self._permanently_faulty_host: Host | None = None
        if seed % MASTER_CRASH_SEED_INTERVAL == MASTER_CRASH_SEED_INTERVAL - 1:
            self._restrict_to_master_crashes()
        elif len(cluster.hosts) > 1 and random.random() < 0.15:
            host = self._permanently_faulty_host = random.choice(list(cluster.hosts.values()))
            fault = random.choice(faults.PERMANENT_FAULTS)
            cluster.clock.call_later(
                random.uniform(0, 2), ENVIRONMENT, self._inject_fault, fault, host, 2 * TIMEOUT_SECONDS
            )

    def run_simulation(self) -> None:
        """Run until all jobs are done and the workers are idle. Raise on a violated invariant, a hang or a leak."""
        self.cluster.run_until(lambda: not self._unfinished_job_count, "the jobs to end")
        self._heal_cluster()
        while resources := self.cluster.list_held_resources(self._permanently_faulty_host):
            assert self.cluster.clock.now < self._faults_end_time + 60, f"workers still hold {resources}"
            self.cluster.clock.run_for(0.5)

    def compute_coverage(self) -> Counter[str]:
        """Return how often each fault was injected and each branch was reached."""
        coverage = self.cluster.coverage + Counter(map(_get_branch_name, self.cluster.trace))
        for client in self.cluster.clients.values():
            stages = client.workload.stages
            consumer_counts = [len(client.workload.list_consumers(index)) for index in range(len(stages))]
            coverage["several outputs"] += consumer_counts.count(0) > 1
            coverage["shared intermediate"] += max(consumer_counts) > 1
            coverage["several upstream stages"] += any(len(shape.upstream_stages) > 1 for shape in stages)
            coverage["record limit reached"] += any(shape.needed_map_count < shape.map_count for shape in stages)
            for stage in client.report.steps if client.report else ():
                coverage["maps reused"] += stage.maps.reused if stage.reducers.total else 0
                coverage["reduces reused"] += stage.reducers.reused
                coverage["empty plan"] += not (stage.maps.total or stage.reducers.total)
        return +coverage

    def _restrict_to_master_crashes(self) -> None:
        self._fault_types = [faults.kill_master]
        self.cluster.network.fault_rates, self.cluster.may_rerun_tasks = FaultRates(), False
        for client in self.cluster.clients.values():
            # A backup may leave a second output of a map task. If that differs, reduces must run again.
            client.workload.nondeterministic_maps = frozenset()
            client.workload.transient_crashes.clear()  # They can exclude a worker, and so its map output.

    def _draw_workload(self, name: str) -> Workload:
        random = self._random
        stages = [self._draw_stage_shape(index) for index in range(random.choice([1, 1, 1, 2, 2, 3, 4, 6]))]
        task_keys: list[TaskKey] = []
        for stage_index, shape in enumerate(stages):
            task_keys += [(stage_index, TaskType.MAP, index) for index in range(shape.map_count)]
            task_keys += [(stage_index, TaskType.REDUCE, index) for index in range(shape.reducer_count)]

        def draw_tasks(probability: float) -> list[TaskKey]:
            return random.sample(task_keys, min(2, len(task_keys))) if random.random() < probability else []

        statuses = [AttemptStatus.RAISED, AttemptStatus.CRASHED, AttemptStatus.TIMED_OUT]
        workload = Workload(stages, name)
        workload.bad_records = {key: random.choices(statuses, k=random.choice([1, 1, 2])) for key in draw_tasks(0.3)}
        for stage_index, shape in enumerate(stages):
            if shape.needed_map_count < shape.map_count and random.random() < 0.5:
                workload.bad_records[stage_index, TaskType.MAP, shape.needed_map_count] = [AttemptStatus.FATAL]
        workload.out_of_memory_tasks = tuple(draw_tasks(0.1))
        workload.task_seconds, workload.backups = random.choice([0.1, 0.25, 0.4]), random.random() < 0.9
        workload.skip_bad_records = max(0, workload.max_bad_record_count - random.choice([0, 0, 0, 0, 1, 9]))
        workload.memory = random.choice(_MEMORY_SIZES)
        workload.transient_crashes.update(draw_tasks(0.2) * random.choice([1, 2]))
        if random.random() < 0.05:
            workload.transient_crashes[0, TaskType.PLAN, 0] = 1
        workload.nondeterministic_maps = frozenset(random.sample(range(8), random.choice([0, 0, 3, 8])))
        workload.memory_sensitive_maps = frozenset(random.sample(range(8), random.choice([0, 3])))
        return workload

    def _draw_resume_options(self, client: Client) -> dict[str, Any]:
        random = self._random
        skip_limit = max(0, client.workload.max_bad_record_count + random.choice([-9, -1, 0, 0, 3]))
        skipped_count = sum(len(summary.skipped) for summary in client.directory.summaries.values())
        if skipped_count and random.random() < 0.5:
            skip_limit = skipped_count - 1
            self.cluster.coverage["resumed with a skip limit below that of completed stages"] += 1
        if client.directory.existing_files and not client.directory.final_report and random.random() < 0.4:
            self._lose_part_files(client)
        return {
            "skip_bad_records": skip_limit,
            "backups": random.random() < 0.8,
            "memory": random.choice(_MEMORY_SIZES),
        }

    def _lose_part_files(self, client: Client) -> None:
        directory = client.directory
        directory.lease_holder = "an ended job"  # Tasks of the previous run, which may still run, change nothing more.
        for token in self._random.sample(sorted(directory.existing_files), min(2, len(directory.existing_files))):
            if directory.existing_files.pop(token) in directory.summaries:
                self.cluster.coverage["resumed after a completed stage lost a file"] += 1

    def _draw_stage_shape(self, stage_index: int) -> StageShape:
        random = self._random
        map_count = random.choice([0, 1, 2, 3, 4, 4, 5, 6, 8, 20])
        locations = [(f"h{index}", f"rack{index % 2}") for index in range(6)]
        replicated_maps = range(map_count if random.random() < 0.3 else 0)
        replicas = {index: tuple(random.sample(locations, 2)) for index in replicated_maps}
        reducer_count = random.choice([0, 1, 2, 3, 3, 4, 6])
        shape = StageShape(map_count, reducer_count, random.random() < 0.15, random.choice(_SIZE_CODES), replicas)
        upstream_count = min(stage_index, random.choice([0, 1, 1, 1, 2, 2, 3]))
        shape = replace(shape, upstream_stages=tuple(random.sample(range(stage_index), upstream_count)))
        if random.random() < 0.15:
            record_counts = tuple(random.choices([0, 0, 1, 3], k=5))
            record_limit = random.choice([0, 1, 2, 5])
            return replace(
                shape, reducer_count=0, needs_sampling=False, record_limit=record_limit, record_counts=record_counts
            )
        return shape

    def _inject_random_fault(self) -> None:
        clock, random = self.cluster.clock, self._random
        if not self._remaining_fault_count:
            return
        self._remaining_fault_count -= 1
        fault, host = random.choice(self._fault_types), random.choice(list(self.cluster.hosts.values()))
        seconds = random.choice(_FAULT_SECONDS)
        self._inject_fault(fault, host, seconds)
        self._faults_end_time = max(self._faults_end_time, clock.now + seconds)
        if self._remaining_fault_count:
            clock.call_later(random.expovariate(2.0), ENVIRONMENT, self._inject_random_fault)
        else:
            clock.call_later(self._faults_end_time - clock.now + random.uniform(0, 3), ENVIRONMENT, self._heal_cluster)

    def _inject_fault(self, fault: faults.Fault, host: Host, seconds: float) -> None:
        self.cluster.record_event(logs.make_event("info", f"fault.{fault.__name__}", host=host.name, seconds=seconds))
        fault(self.cluster, host, seconds)

    def _heal_cluster(self) -> None:
        self._remaining_fault_count, self._faults_end_time = 0, max(self._faults_end_time, self.cluster.clock.now)
        self.cluster.network.fault_rates = FaultRates()
        if self._unfinished_job_count:
            for host in self.cluster.hosts.values():
                host.restart_worker()
            self.cluster.clock.call_later(2.0, ENVIRONMENT, self._heal_cluster)  # A worker may still be draining.

    def _check_report(self, client: Client, report: Report) -> None:
        """Check that a job that did not succeed had an injected cause, and resume it with new options."""
        cluster, workload, message = self.cluster, client.workload, report.failure.message if report.failure else ""
        if report.state == "done":
            self._unfinished_job_count -= 1
            return
        may_exceed_limit = workload.max_bad_record_count > client.spec.skip_bad_records
        bad_tasks = (*workload.bad_records, *workload.out_of_memory_tasks)
        bad_task_names = map(format_task_name, filter(workload.is_task_needed, bad_tasks))
        event_names = {event.name for event in cluster.trace}
        if InjectedError.__name__ in message:
            assert report.id in cluster.aborted_job_ids, f"{report.id} failed on another job's exception: {message}"
            cluster.coverage["failed on an injected exception"] += 1
            if cluster.master.jobs:
                cluster.coverage["another job outlived an injected exception"] += 1
        elif may_exceed_limit and any(task_name in message for task_name in bad_task_names):
            cluster.coverage["failed on a bad record"] += 1
        elif report.state == "cancelled":
            assert "fault.cancel_job" in event_names, f"{report.id} was cancelled without a request"
        else:
            has_cause = any(name in event_names and text in message for name, text in _FAILURE_MESSAGES.items())
            assert has_cause, f"{report.id} failed without an injected cause: {message}"
        cluster.clock.call_later(RESUBMIT_DELAY_SECONDS, ENVIRONMENT, client.submit_job)


def _get_branch_name(event: logs.LogEvent) -> str:
    if event.name == "task.failed":
        return f"attempt {event.fields['ending']}"
    if event.name in ("worker.lost", "worker.excluded", "worker.disconnected", "task.killed", "fetch.failed"):
        reason = str(event.fields["reason"]).partition(",")[0]
        return f"{event.name}: {'a fetch from it failed' if 'could not fetch' in reason else reason}"
    return event.name
