"""Prometheus metrics. Only running jobs have per-job series, which bounds the cardinality."""

from collections import Counter
from collections.abc import Iterator, Mapping

import msgspec
from prometheus_client import CollectorRegistry, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from zmr.master.server import MasterServer
from zmr.protocol.client_messages import WorkerReport
from zmr.report import Report

type Samples = Mapping[tuple[str, ...], float]
"""A metric's values by label values."""


def create_metrics_registry(server: MasterServer) -> CollectorRegistry:
    """Return a registry with the metrics of the cluster and of the master process."""
    registry = CollectorRegistry()
    registry.register(_ClusterCollector(server))
    ProcessCollector(registry=registry)
    return registry


class _ClusterCollector(Collector):
    def __init__(self, server: MasterServer) -> None:
        self._server = server

    def collect(self) -> Iterator[Metric]:
        """Yield the current worker, job and event metrics."""
        yield from _collect_worker_metrics(self._server.master.list_workers())
        yield from _collect_job_metrics([job.get_report() for job in self._server.master.jobs.values()])
        yield from _collect_event_metrics(self._server.event_counts)


def _collect_worker_metrics(workers: list[WorkerReport]) -> Iterator[Metric]:
    state_counts = Counter(worker.state for worker in workers)
    worker_counts: Samples = {(state,): state_counts[state] for state in ("alive", "draining", "dead")}
    live_workers = [worker for worker in workers if worker.state != "dead"]
    busy_slot_counts: Samples = {
        ("map",): sum(worker.maps for worker in live_workers),
        ("reduce",): sum(worker.reduces for worker in live_workers),
    }
    slot_counts = dict.fromkeys(busy_slot_counts, sum(worker.slots for worker in live_workers))
    yield _build_metric("zmr_workers", "Workers known to the master.", "state", worker_counts)
    yield _build_metric("zmr_slots", "Slots of live workers.", "kind", slot_counts)
    yield _build_metric("zmr_slots_busy", "Slots that are running a task.", "kind", busy_slot_counts)


def _collect_job_metrics(reports: list[Report]) -> Iterator[Metric]:
    task_counts: dict[tuple[str, ...], float] = {}
    byte_counts: dict[tuple[str, ...], float] = {}
    for report in reports:
        for path, size_bytes in msgspec.structs.asdict(report.locality).items():
            byte_counts[report.id, path] = size_bytes
        for stage_index, stage in enumerate(report.steps):
            for phase, progress in stage.phases:
                labels = report.id, str(stage_index), phase
                task_counts[*labels, "idle"] = progress.total - progress.running - progress.completed
                task_counts[*labels, "running"] = progress.running
                task_counts[*labels, "completed"] = progress.completed
    counters: Samples = {(report.id, name): value for report in reports for name, value in report.counters.items()}
    waiting_count = sum(1 for report in reports if report.waiting)
    yield GaugeMetricFamily("zmr_jobs_running", "Unfinished jobs.", len(reports))
    yield GaugeMetricFamily("zmr_jobs_waiting", "Jobs with no schedulable worker.", waiting_count)
    yield _build_metric("zmr_job_tasks", "Tasks of a running job.", "job_id step phase state", task_counts)
    yield _build_metric("zmr_job_bytes", "Input and shuffle bytes of a job, by locality.", "job_id path", byte_counts)
    yield _build_metric("zmr_job_counter", "Counters of a running job.", "job_id name", counters)


def _collect_event_metrics(event_counts: Counter[str]) -> Iterator[Metric]:
    jobs: Samples = {(state,): event_counts[f"job.{state}"] for state in ("done", "failed", "cancelled")}
    attempts: Samples = {(status,): event_counts[f"task.{status}"] for status in ("succeeded", "failed", "killed")}
    yield _build_metric("zmr_jobs_ended", "Finished jobs.", "state", jobs, is_counter=True)
    yield _build_metric("zmr_attempts_ended", "Finished attempts.", "ending", attempts, is_counter=True)
    for name, description, event_name in (
        ("zmr_backups", "Backup attempts started.", "task.backed_up"),
        ("zmr_maps_lost", "Completed maps whose output was lost.", "map.lost"),
        ("zmr_workers_lost", "Workers that died or deregistered.", "worker.lost"),
        ("zmr_messages_refused", "Malformed messages from authenticated peers.", "message.refused"),
    ):
        yield CounterMetricFamily(name, description, event_counts[event_name])


def _build_metric(name: str, description: str, label_names: str, samples: Samples, is_counter: bool = False) -> Metric:
    """Return a gauge or a counter with `samples`. `label_names` is separated by spaces."""
    metric = (CounterMetricFamily if is_counter else GaugeMetricFamily)(name, description, labels=label_names.split())
    for label_values, value in samples.items():
        metric.add_metric(label_values, value)
    return metric
