"""Keeps a worker below its memory limit by killing its largest task.

The kernel or Slurm would otherwise act first, and they may kill the entire container or Slurm job step.
"""

import asyncio
import contextlib
import glob
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from zmr.units import format_size
from zmr.worker.process_pool import JobProcessPool, evict_idle_processes
from zmr.worker.scratch import ScratchDirectory

KILL_THRESHOLD_FRACTION = 0.9
"""The remainder of the limit covers what tasks allocate between two polls."""
_POLL_SECONDS = 0.1
_STAT_BLOCK_BYTES = 512


async def monitor_memory(limit_bytes: int, scratch: ScratchDirectory, pools: Iterable[JobProcessPool]) -> None:
    """Whenever usage nears `limit_bytes`, evict the idle processes or, if there are none, kill the largest task.

    `pools` must be a live view of the worker's pools.
    """
    threshold_bytes = KILL_THRESHOLD_FRACTION * limit_bytes
    tmpfs_scratch = scratch if _is_on_tmpfs(scratch.root) else None
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        processes = [process for pool in pools for process in (*pool.busy_processes, *pool.idle_processes)]
        process_by_pid = {process.pid: process for process in processes if process.pid and process.is_alive}
        if not process_by_pid or _estimate_max_bytes(process_by_pid, tmpfs_scratch) <= threshold_bytes:
            continue
        daemon_bytes, task_bytes, scratch_bytes = await asyncio.to_thread(_measure_usage, process_by_pid, tmpfs_scratch)
        if daemon_bytes + sum(task_bytes.values()) + scratch_bytes <= threshold_bytes or evict_idle_processes(pools):
            continue
        largest_pid = max(task_bytes, key=task_bytes.__getitem__)
        usage, limit = format_size(task_bytes[largest_pid]), format_size(limit_bytes)
        reason = f"was killed for using {usage} of memory; the worker's limit for all tasks is {limit}"
        if tmpfs_scratch:
            reason += f". --scratch {scratch.root} is on tmpfs, so spills count as memory, as do "
            reason += f"{format_size(scratch_bytes)} of other files there. Set --scratch to a directory on a disk"
        await process_by_pid[largest_pid].kill_process_tree(reason)


def _estimate_max_bytes(pids: Iterable[int], tmpfs_scratch: ScratchDirectory | None) -> int:
    """Return an inexpensive upper bound on the total of `_measure_usage`."""
    total_bytes = sum(map(_read_rss_bytes, _list_process_tree(os.getpid(), *pids)))
    if tmpfs_scratch:
        with contextlib.suppress(OSError):
            total_bytes += shutil.disk_usage(tmpfs_scratch.root).used
    return total_bytes


def _measure_usage(pids: Iterable[int], tmpfs_scratch: ScratchDirectory | None) -> tuple[int, dict[int, int], int]:
    """Return the bytes of the daemon, of each of `pids` with its spills on tmpfs, and of the named files on tmpfs."""
    task_bytes = {pid: sum(map(_read_pss_bytes, _list_process_tree(pid))) for pid in pids}
    if tmpfs_scratch:
        for pid in pids:
            task_bytes[pid] += _measure_unlinked_files(_list_process_tree(pid), tmpfs_scratch.root)
    return _read_pss_bytes(os.getpid()), task_bytes, _measure_named_files(tmpfs_scratch) if tmpfs_scratch else 0


def _is_on_tmpfs(directory: Path) -> bool:
    device = directory.stat().st_dev
    device_id = f"{os.major(device)}:{os.minor(device)}"
    mounts = _read_proc_file(os.getpid(), "mountinfo").splitlines()
    return any(mount.split()[2] == device_id and " - tmpfs " in mount for mount in mounts)


def _measure_unlinked_files(pids: Iterable[int], directory: Path) -> int:
    """Return the bytes of the unlinked files, such as spills, that the processes have open in `directory`."""
    prefix, sizes_by_inode = f"{os.path.realpath(directory)}/", {}
    for pid in pids:
        for link in glob.glob(f"/proc/{pid}/fd/*"):
            with contextlib.suppress(OSError):  # The file was closed meanwhile.
                if os.readlink(link).startswith(prefix) and not (status := os.stat(link)).st_nlink:
                    sizes_by_inode[status.st_ino] = status.st_blocks * _STAT_BLOCK_BYTES
    return sum(sizes_by_inode.values())


def _measure_named_files(scratch: ScratchDirectory) -> int:
    """Return the bytes of this worker's files and of map outputs. Other programs' files on the tmpfs do not count."""
    total_bytes = 0
    for root in (str(scratch.worker_directory), *glob.glob(f"{glob.escape(scratch.get_stage_directory(''))}*")):
        for path in (f"{directory}/{name}" for directory, _, names in os.walk(root) for name in names):
            with contextlib.suppress(OSError):  # The file was removed meanwhile.
                total_bytes += os.lstat(path).st_blocks * _STAT_BLOCK_BYTES
    return total_bytes


def _list_process_tree(*pids: int) -> set[int]:
    """Return `pids` and, recursively, the ids of the processes that their main threads have started."""
    child_pids = [int(child) for pid in pids for child in _read_proc_file(pid, f"task/{pid}/children").split()]
    return {*pids, *(_list_process_tree(*child_pids) if child_pids else ())}


def _read_rss_bytes(pid: int) -> int:
    """Return the resident set size, which is fast to read but counts shared pages once for each process."""
    return _sum_memory_fields(pid, "status", ("RssAnon:", "RssShmem:"))


def _read_pss_bytes(pid: int) -> int:
    """Return the proportional set size, which is exact but makes the kernel walk every page."""
    return _sum_memory_fields(pid, "smaps_rollup", ("Pss_Anon:", "Pss_Shmem:")) or _read_rss_bytes(pid)


def _sum_memory_fields(pid: int, file_name: str, field_names: tuple[str, ...]) -> int:
    lines = _read_proc_file(pid, file_name).splitlines()
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(field_names))


def _read_proc_file(pid: int, file_name: str) -> str:
    with contextlib.suppress(OSError):  # The process has exited, or this is not Linux.
        return Path(f"/proc/{pid}/{file_name}").read_text(errors="replace")
    return ""
