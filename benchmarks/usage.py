"""CPU time and peak memory of a cluster's processes."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.cluster import Cluster

_SAMPLE_INTERVAL_SECONDS = 0.2


def _iter_processes(cluster: Cluster) -> Iterator[tuple[str, psutil.Process]]:
    yield "master", psutil.Process(cluster.master.process.pid)
    for worker in cluster.workers:
        daemon = psutil.Process(worker.process.pid)
        yield "worker", daemon
        for fork_server in daemon.children():
            yield "fork server", fork_server
            for task_process in fork_server.children():
                yield "task", task_process


def read_cpu_seconds(cluster: Cluster) -> dict[str, float]:
    """Return CPU seconds by role. Task processes must have exited: their time is the fork server's child time."""
    seconds_by_role = {"client": sum(psutil.Process().cpu_times()[:2]), "master": 0.0, "worker": 0.0, "task": 0.0}
    for role, process in _iter_processes(cluster):
        seconds_by_role["task" if role == "fork server" else role] += sum(process.cpu_times()[:4])
    return seconds_by_role


@contextmanager
def track_peak_memory(cluster: Cluster) -> Iterator[dict[str, int]]:
    """Yield a dict that tracks, by role, the largest resident high-water mark of any process, in bytes."""
    peak_bytes_by_role = dict.fromkeys(("master", "worker", "fork server", "task"), 0)
    stop_event = threading.Event()

    def sample_memory() -> None:
        while not stop_event.wait(_SAMPLE_INTERVAL_SECONDS):
            with suppress(psutil.NoSuchProcess, OSError):
                for role, process in _iter_processes(cluster):
                    if match := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                        peak_bytes_by_role[role] = max(peak_bytes_by_role[role], int(match[1]) * 1024)

    sampler = threading.Thread(target=sample_memory)
    sampler.start()
    try:
        yield peak_bytes_by_role
    finally:
        stop_event.set()
        sampler.join()
