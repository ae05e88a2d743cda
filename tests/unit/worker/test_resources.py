"""A worker's slots and memory limit depend on its allocation, not on the size of the host."""

import os
import shutil
from pathlib import Path

import pytest

from tests.support.cluster import wait_for_command, write_file
from tests.support.gated_job import GATED_JOB
from zmr.config import WorkerSettings
from zmr.worker.resources import Capacity, detect_capacity

GIB = 2**30
CGROUP_V2 = {"proc/self/cgroup": "0::/slice/zmr\n"}
CGROUP_V1 = {"proc/self/cgroup": "4:memory:/job\n2:cpu,cpuacct:/job\n0::/\n"}


@pytest.fixture
def large_host(monkeypatch):
    """A host with 64 cores and 256 GiB."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 256, "SC_PAGE_SIZE": GIB}.get)


@pytest.mark.parametrize(
    ("files", "environment", "expected"),
    [
        ({}, {}, Capacity(64, None)),
        (CGROUP_V2 | {"slice/zmr/cpu.max": "max 100000", "slice/zmr/memory.max": "max"}, {}, Capacity(64, None)),
        (CGROUP_V2 | {"slice/zmr/cpu.max": "250000 100000"}, {}, Capacity(3, None)),
        (CGROUP_V2 | {"slice/zmr/cpu.max": "800000 100000", "slice/cpu.max": "50000 100000"}, {}, Capacity(1, None)),
        (CGROUP_V2 | {"slice/zmr/memory.max": "max", "slice/memory.max": str(4 * GIB)}, {}, Capacity(4, 4 * GIB)),
        (CGROUP_V2 | {"memory.max": str(GIB // 2)}, {}, Capacity(1, GIB // 2)),
        (
            CGROUP_V1 | {"cpu,cpuacct/cpu.cfs_quota_us": "200", "cpu,cpuacct/cpu.cfs_period_us": "100"},
            {},
            Capacity(2, None),
        ),
        (
            CGROUP_V1 | {"cpu,cpuacct/cpu.cfs_quota_us": "-1", "cpu,cpuacct/cpu.cfs_period_us": "100"},
            {},
            Capacity(64, None),
        ),
        (CGROUP_V1 | {"memory/job/memory.limit_in_bytes": str(2**63 - 4096)}, {}, Capacity(64, None)),
        (CGROUP_V1 | {"memory/job/memory.limit_in_bytes": str(2 * GIB)}, {}, Capacity(2, 2 * GIB)),
        ({}, {"SLURM_CPUS_ON_NODE": "16", "SLURM_MEM_PER_NODE": "0"}, Capacity(16, None)),
        ({}, {"SLURM_CPUS_ON_NODE": "16", "SLURM_MEM_PER_NODE": "6144"}, Capacity(6, 6 * GIB)),
        (
            {},
            {"SLURM_CPUS_ON_NODE": "16", "SLURM_CPUS_PER_TASK": "4", "SLURM_MEM_PER_CPU": "2048"},
            Capacity(4, 8 * GIB),
        ),
    ],
)
def test_lowest_limit_determines_capacity(large_host, tmp_path, files, environment, expected):
    for name, text in files.items():
        write_file(tmp_path / (name if name.startswith("proc/") else f"sys/fs/cgroup/{name}"), text)

    assert detect_capacity(WorkerSettings(master=""), environment, tmp_path) == expected


def test_settings_override_detected_capacity(large_host, tmp_path):
    settings = WorkerSettings(master="", slots=99, memory_limit_bytes=2 * GIB)

    assert detect_capacity(settings, {}, tmp_path) == Capacity(99, 2 * GIB)


def get_slot_count(cluster, prefix):
    """Start a worker inside the command `prefix`, and return its default slot count."""
    return cluster.add_worker(slots=[], prefix=prefix).wait_for_event("worker.connected")["slots"]


@pytest.mark.skipif(not shutil.which("taskset"), reason="needs Linux")
def test_worker_under_taskset_has_one_slot(start_cluster):
    assert get_slot_count(start_cluster(0), ["taskset", "-c", min(os.sched_getaffinity(0))]) == 1


@pytest.mark.services
def test_worker_in_cgroup_with_one_core_has_one_slot(start_cluster):
    cgroup_paths = dict(line.split(":")[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    controllers = next((names for names in cgroup_paths if "cpu" in names.split(",")), "")
    cgroup = Path(f"/sys/fs/cgroup/{controllers}{cgroup_paths[controllers]}", f"zmr-test-{os.getpid()}")
    cluster = start_cluster(0)
    try:
        try:
            cgroup.mkdir()
            (cgroup / ("cpu.cfs_quota_us" if controllers else "cpu.max")).write_text("100000")
        except OSError:
            pytest.skip("no CPU quota can be set below this process's cgroup")
        assert get_slot_count(cluster, ["sh", "-c", 'echo $$ >"$0" && exec "$@"', cgroup / "cgroup.procs"]) == 1
    finally:
        for worker in cluster.workers:
            worker.process.terminate()
            worker.process.wait()
        if cgroup.exists():
            cgroup.rmdir()


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs Linux")
def test_task_that_exceeds_memory_limit_is_killed_without_affecting_other_tasks(start_cluster, gated_job, tmp_path):
    cluster = start_cluster(0, max_tries=1)
    worker = cluster.add_worker(slots=2, environment={"SLURM_MEM_PER_NODE": "500"})
    job_file = write_file(
        tmp_path / "allocate.py",
        """
        import time, zmr

        def allocate_memory(line):
            assert int(open("/proc/self/oom_score_adj").read()) > 0, "the kernel would not select this task first"
            buffer = b"x" * 500_000_000
            time.sleep(60)
            yield len(buffer)

        job = zmr.Job(map=allocate_memory, reducers=0)
        """,
    )
    gated_job.set_map_count(1)
    gated_job.close_gates("map0")
    other_command = cluster.start_job(GATED_JOB, **gated_job.build_options())
    gated_job.wait_at_gate("map0")

    result = cluster.submit_job(job_file, exit_status=1, input=tmp_path / "in.txt", output=tmp_path / "failed-output")
    gated_job.open_gates()

    assert "of memory" in result.stderr and "524.3 MB" in result.stderr
    assert wait_for_command(other_command).report["steps"][0]["maps"]["attempts"] == 1
    assert worker.process.poll() is None
