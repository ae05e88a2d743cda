"""Detects the CPU and memory that a worker may use, from its CPU affinity, its cgroup and its Slurm allocation."""

import contextlib
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from zmr.config import WorkerSettings
from zmr.units import GB

BYTES_PER_SLOT = GB
"""Enough for one map task and one reduce task, each at about the default --memory."""
_SLURM_MEGABYTE = 2**20


@dataclass(frozen=True)
class Capacity:
    """The resources of one worker."""

    slot_count: int
    memory_limit_bytes: int | None
    """None if the worker may use all of the host's memory."""


def detect_capacity(
    settings: WorkerSettings, environment: Mapping[str, str] = os.environ, root: Path = Path("/")
) -> Capacity:
    """Return the lowest of the limits in `settings`, in `environment` and in the cgroup files under `root`."""
    slurm_cpus = _parse_limits(environment.get(name, "") for name in ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE"))
    affinity_cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cpu_limits = [affinity_cpus, *slurm_cpus]
    for directory in _iter_cgroups(root, "cpu"):
        match _parse_limits(_iter_fields(directory, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")):
            case [quota, period]:
                cpu_limits.append(math.ceil(quota / period))

    installed_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    memory_limits = [installed_bytes, settings.memory_limit_bytes]
    for directory in _iter_cgroups(root, "memory"):
        memory_limits += _parse_limits(_iter_fields(directory, "memory.max", "memory.high", "memory.limit_in_bytes"))
    for name, factor in (("SLURM_MEM_PER_NODE", 1), ("SLURM_MEM_PER_CPU", min(slurm_cpus, default=1))):
        memory_limits += [limit * factor * _SLURM_MEGABYTE for limit in _parse_limits([environment.get(name, "")])]
    memory_bytes = min(limit for limit in memory_limits if limit is not None)

    slot_count = settings.slots or max(1, min(*cpu_limits, memory_bytes // BYTES_PER_SLOT))
    return Capacity(slot_count, memory_bytes if memory_bytes < installed_bytes else None)


def _iter_cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yield this process's cgroup and its ancestors, in version 1 and 2. A container sees its cgroup as the root."""
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                cgroup = Path(name.lstrip("/"))
                yield from (root / "sys/fs/cgroup" / controllers / path for path in (cgroup, *cgroup.parents))


def _iter_fields(directory: Path, *file_names: str) -> Iterator[str]:
    for file_name in file_names:
        with contextlib.suppress(OSError):
            yield from (directory / file_name).read_text().split()


def _parse_limits(fields: Iterable[str]) -> list[int]:
    """Return the positive integers in `fields`. The values `max`, -1 and 0 mean no limit."""
    return [int(field) for field in fields if field.isdecimal() and int(field)]
