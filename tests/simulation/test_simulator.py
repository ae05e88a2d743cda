"""Seeded fault-injection runs, and the reference job at a reduced scale."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from simulator.faults import FAULTS
from simulator.scale.job import MAP_SECONDS, Scale
from simulator.scale.run import SimulationConfig, simulate_job
from simulator.seeds import SeededRun
from zmr.master.locality_queue import LocalityLevel
from zmr.worker.fetch_scheduler import FetchPolicy

SEED_COUNT = 500
RARE_BRANCHES = [
    "another job outlived an injected exception",
    "attempt bad shuffle input",
    "attempt crashed",
    "attempt fatal",
    "attempt raised",
    "attempt timed out",
    "attempt unfit worker",
    "attempt worker lost",
    "empty plan",
    "missed updates resent",
    "failed on a bad record",
    "failed on an injected exception",
    "fetch.failed: no response",
    "fetch.failed: the disk is full",
    "job restored during its cleanup",
    "job restored during its commit",
    "job.cancelled",
    "job.waiting",
    "map.lost",
    "maps reused",
    "partial segment continued",
    "record limit reached",
    "record.skipped",
    "reduce.restarted",
    "reduces reused",
    "resumed with a skip limit below that of completed stages",
    "resumed after a completed stage lost a file",
    "several outputs",
    "several upstream stages",
    "shared intermediate",
    "task.backed_up",
    "task.killed: the stage is complete",
    "task.killed: the output of a rerun map task changed",
    "task.killed: another attempt finished first",
    "worker.disconnected: the master does not answer",
    "worker.disconnected: the master does not know this worker",
    "worker.excluded: a fetch from it failed",
    "worker.excluded: its fetches from several workers failed",
    "worker.excluded: tasks that failed there succeeded elsewhere",
    "worker.excluded: the disk is full",
    "worker.lost: a new worker has its address",
    "worker.lost: it shut down",
    "worker.lost: no heartbeat for 3 s",
    *(f"fault.{fault.__name__}" for fault in FAULTS),
]
SMALL_SCALE = Scale(worker_count=40, wave_count=12)


def test_all_seeds_pass_and_cover_every_rare_branch():
    coverage = Counter()
    for seed in range(SEED_COUNT):
        run = SeededRun(seed)
        try:
            run.run_simulation()
        except Exception as error:
            error.add_note(f"To print the trace: scripts/simulate trace {seed}")
            raise
        coverage += run.compute_coverage()

    assert [branch for branch in RARE_BRANCHES if not coverage[branch]] == []


def test_trace_is_independent_of_hash_seed():
    def capture_traces(hash_seed):
        command = [sys.executable, "-c", "from simulator.__main__ import *; [print_trace(seed) for seed in range(40)]"]
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        return subprocess.check_output(command, cwd=Path(__file__).parents[2], env=environment, text=True).splitlines()

    trace_lines = capture_traces("1")

    assert len(trace_lines) > 1000
    assert trace_lines == capture_traces("2")


def test_reference_job_reads_locally_and_fetches_at_most_twice_per_worker_pair():
    scale = Scale(worker_count=160, wave_count=6)
    metrics = simulate_job(SimulationConfig(scale, fetcher_count=4))

    assert metrics.read_counts[LocalityLevel.HOST] > 0.9 * scale.map_count
    assert metrics.fetch_count <= 4 * 2 * (scale.worker_count - 1)
    assert metrics.prefetched_bytes > metrics.shuffle_bytes / 2


def test_input_reads_are_remote_without_locality():
    metrics = simulate_job(SimulationConfig(SMALL_SCALE, use_locality=False))

    assert metrics.read_counts[LocalityLevel.HOST] < SMALL_SCALE.map_count / 5


def test_eager_fetch_policy_sends_more_requests():
    eager_metrics = simulate_job(SimulationConfig(SMALL_SCALE, 2, FetchPolicy(batch_bytes=1)))
    default_metrics = simulate_job(SimulationConfig(SMALL_SCALE, 2))

    assert eager_metrics.fetch_count > 1.5 * default_metrics.fetch_count


@pytest.mark.parametrize("fetch_policy", [FetchPolicy(), FetchPolicy(batch_bytes=1)], ids=["default", "eager"])
def test_batched_fetch_simulation_matches_per_request_simulation(fetch_policy):
    scale = Scale(worker_count=12, wave_count=6)
    per_request, batched = (
        simulate_job(SimulationConfig(scale, scale.worker_count, fetch_policy, is_batched))
        for is_batched in (False, True)
    )

    assert batched.fetch_count == per_request.fetch_count > 0
    assert (batched.shuffle_bytes, batched.prefetched_bytes) == (
        per_request.shuffle_bytes,
        per_request.prefetched_bytes,
    )
    assert batched.shuffle_finished_at == pytest.approx(per_request.shuffle_finished_at)


def test_maps_of_lost_worker_are_rerun_in_parallel():
    metrics = simulate_job(SimulationConfig(SMALL_SCALE, kill_count=1))

    assert metrics.recovery_worker_count > metrics.lost_map_count / 2 > 2
    assert metrics.recovery_seconds < 2.2 * MAP_SECONDS
