"""Experiments on the reference job. Each simulation runs in a new process, so that its peak memory is measurable."""

import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache

from simulator.scale.job import MAP_SECONDS, SLOTS_PER_WORKER, Scale
from simulator.scale.run import DOWNTIME_SECONDS, SimulationConfig, SimulationMetrics, simulate_job
from zmr.master.locality_queue import LocalityLevel
from zmr.units import MB
from zmr.worker.fetch_scheduler import FetchPolicy

_SAMPLED_FETCHER_COUNT = 8


@cache
def _simulate_in_subprocess(config: SimulationConfig) -> SimulationMetrics:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(simulate_job, config).result()


def _report_memory(scale: Scale) -> Iterator[str]:
    metrics = _simulate_in_subprocess(SimulationConfig(scale))
    yield f"region table: {metrics.region_table_bytes / MB:,.0f} MB"
    yield f"peak resident size, including Python and the synthetic workers: {metrics.peak_rss_bytes / MB:,.0f} MB"


def _report_locality(scale: Scale) -> Iterator[str]:
    for label, use_locality in (("on", True), ("off", False)):
        metrics = _simulate_in_subprocess(SimulationConfig(scale, use_locality=use_locality))
        fractions = {level: metrics.read_counts[level] / metrics.read_counts.total() for level in LocalityLevel}
        yield (
            f"{label}: {fractions[LocalityLevel.HOST]:.2%} of the input read on a replica's host, "
            f"{fractions[LocalityLevel.RACK]:.2%} in its rack, {fractions[LocalityLevel.ANY]:.2%} off rack; "
            f"the maps take {metrics.maps_finished_at:.1f} s"
        )


def _report_shuffle(config: SimulationConfig) -> Iterator[str]:
    metrics = _simulate_in_subprocess(config)
    yield f"{metrics.fetch_count:,} fetches by all {config.fetcher_count:,} fetchers"
    yield f"{metrics.prefetched_bytes / metrics.shuffle_bytes:.1%} of their bytes transferred before the last map ends"
    tail_seconds = metrics.shuffle_finished_at - metrics.maps_finished_at
    yield f"the shuffle's tail is {tail_seconds:.1f} s; the job takes {metrics.job_finished_at:.1f} s"


def _report_default_policy(scale: Scale) -> Iterator[str]:
    return _report_shuffle(SimulationConfig(scale, scale.worker_count))


def _report_eager_policy(scale: Scale) -> Iterator[str]:
    return _report_shuffle(SimulationConfig(scale, scale.worker_count, FetchPolicy(batch_bytes=1), vectorized=True))


def _report_single_failure(scale: Scale) -> Iterator[str]:
    for kill_fraction in (0.5, 0.9):
        metrics = _simulate_in_subprocess(SimulationConfig(scale, kill_count=1, kill_fraction=kill_fraction))
        yield (
            f"killed with {kill_fraction:.0%} of the maps complete: its {metrics.lost_map_count} maps are rerun by "
            f"{metrics.recovery_worker_count} workers, {metrics.recovery_seconds:.1f} s after it is "
            f"declared dead (two tasks: {2 * MAP_SECONDS:.0f} s)"
        )


def _report_mass_failure(scale: Scale) -> Iterator[str]:
    kill_count = scale.worker_count // 10
    baseline = _simulate_in_subprocess(SimulationConfig(scale, _SAMPLED_FETCHER_COUNT))
    metrics = _simulate_in_subprocess(SimulationConfig(scale, _SAMPLED_FETCHER_COUNT, kill_count=kill_count))
    slot_seconds = (scale.map_count + metrics.lost_map_count) * MAP_SECONDS + metrics.lost_slot_seconds
    slot_seconds += kill_count * SLOTS_PER_WORKER * DOWNTIME_SECONDS
    tail_seconds = baseline.job_finished_at - baseline.maps_finished_at
    min_seconds = slot_seconds / (scale.worker_count * SLOTS_PER_WORKER) + tail_seconds
    yield f"{kill_count} workers killed at 50% of the maps, restarted after {DOWNTIME_SECONDS:.0f} s with empty disks"
    yield f"{metrics.lost_map_count:,} completed maps are lost; the job takes {metrics.job_finished_at:.1f} s"
    yield f"lower bound {min_seconds:.1f} s: all map work packed into the available slots, plus the baseline's tail"
    yield f"baseline without failures {baseline.job_finished_at:.1f} s; both use {_SAMPLED_FETCHER_COUNT} real fetchers"


EXPERIMENTS: dict[str, Callable[[Scale], Iterator[str]]] = {
    "memory": _report_memory,
    "locality": _report_locality,
    "one-death": _report_single_failure,
    "many-deaths": _report_mass_failure,
    "eager": _report_eager_policy,
    "default-pacing": _report_default_policy,
}


def run_experiments(scale: Scale, names: list[str]) -> None:
    """Run the `EXPERIMENTS` in `names` and print their results."""
    dimensions = f"M = {scale.map_count:,}, R = {scale.reducer_count:,}"
    print(f"{dimensions}, {scale.worker_count:,} workers in racks of {scale.hosts_per_rack}")
    for name in names:
        print(name, *EXPERIMENTS[name](scale), sep="\n  ", flush=True)
