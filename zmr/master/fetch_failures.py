"""Finds the cause of a fetch failure: corrupt map output, an unreachable source, or a fault of the reporting worker."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from zmr.master.context import MasterContext
from zmr.master.region_table import RegionTable
from zmr.master.task_failures import FailureTracker, JobAbortError
from zmr.master.task_state import Worker
from zmr.protocol.addresses import get_host, is_loopback
from zmr.protocol.worker_messages import FetchErrorType, FetchFailed

MAX_CONSECUTIVE_TIMEOUTS = 2
MAX_CORRUPTION_REPORTS = 3
"""After this many, all map tasks of a worker are rerun: a reduce detects only one corrupt output in each attempt."""


class Diagnosis(NamedTuple):
    """The map tasks to rerun after a fetch failure, the reason for that, and the workers that were excluded."""

    map_indexes: Sequence[int] = ()
    reason: str = ""
    excluded_workers: Sequence[Worker] = ()


class FetchFailureTracker:
    """The fetch failures of one stage."""

    def __init__(self, context: MasterContext, failure_tracker: FailureTracker, region_table: RegionTable) -> None:
        self._context = context
        self._failure_tracker = failure_tracker
        self._region_table = region_table
        self._timeout_times: dict[Worker, dict[Worker, float]] = {}
        """The time of the last timeout, by source and reporter."""
        self._corruption_counts: Counter[Worker] = Counter()
        self._rerun_causes: dict[int, tuple[Worker, Worker]] = {}
        """By map index, the reporter and the source of the failure that caused its rerun."""
        self.warnings: list[str] = []

    def diagnose_failure(self, reporter: Worker, failure: FetchFailed) -> Diagnosis:
        """Return the map tasks to rerun after `failure`. May exclude the source worker or `reporter`."""
        tracker, table = self._failure_tracker, self._region_table
        if failure.error_type is FetchErrorType.LOCAL_DISK:
            if not tracker.exclude_worker(reporter, failure.reason):
                raise JobAbortError(failure.reason)
            return Diagnosis(excluded_workers=[reporter])
        current_indexes = (index for index, attempt in failure.map_attempts if table.is_current(index, attempt))
        map_indexes = list(dict.fromkeys(current_indexes))
        source = table.get_source_worker(map_indexes[0]) if map_indexes else None
        is_timeout = failure.error_type is FetchErrorType.TIMEOUT
        if source is None or (is_timeout and not self._record_timeout(reporter, source, failure.consecutive_failures)):
            return Diagnosis()
        address, source_host = source.registration.address, source.registration.host
        if misattributed_sources := self._list_misattributed_sources(reporter, source, map_indexes, is_timeout):
            for worker in misattributed_sources:
                tracker.readmit_worker(worker)
            if tracker.exclude_worker(reporter, f"its fetches from several workers failed, most recently {address}"):
                return Diagnosis(excluded_workers=[reporter])
        # At a loopback address, a reporter on another host reaches a different worker, which lacks the output.
        is_misdirected = is_loopback(get_host(address)) and reporter.registration.host != source_host
        cause = ", a loopback address on another host" if is_misdirected else f": {failure.reason}"
        reason = f"{reporter.id} could not fetch from {address}{cause}"
        if is_timeout or is_misdirected:
            self.warnings = [
                f"{reporter.registration.host} could not reach the worker on {source_host} at {address}, so its map "
                "tasks were rerun: check that worker's --advertise and --listen, and any firewall"
            ]
        excluded_workers = [source] if is_timeout and tracker.exclude_worker(source, reason) else []
        if is_timeout:
            map_indexes = table.list_maps_on_worker(source)
        else:
            self._corruption_counts[source] += 1
        self._rerun_causes.update(dict.fromkeys(map_indexes, (reporter, source)))
        if self._corruption_counts[source] >= MAX_CORRUPTION_REPORTS:
            del self._corruption_counts[source]
            map_indexes = table.list_maps_on_worker(source)
        return Diagnosis(map_indexes, reason, excluded_workers)

    def _record_timeout(self, reporter: Worker, source: Worker, consecutive_count: int) -> bool:
        """Record a timeout, and return whether there is enough evidence to act on it."""
        if self._context.get_seconds_since_heartbeat(source) > 1.5 * self._context.settings.heartbeat_seconds:
            return False  # The source may be dead, which the heartbeat timeout will detect.
        self._timeout_times.setdefault(source, {})[reporter] = self._context.now
        return consecutive_count >= MAX_CONSECUTIVE_TIMEOUTS or len(self._list_reporters(source)) > 1

    def _list_reporters(self, source: Worker) -> list[Worker]:
        cutoff_time = self._context.now - 4 * self._context.settings.worker_timeout_seconds
        return [reporter for reporter, time in self._timeout_times.get(source, {}).items() if time >= cutoff_time]

    def _list_misattributed_sources(
        self, reporter: Worker, source: Worker, map_indexes: list[int], is_timeout: bool
    ) -> list[Worker]:
        """Return the sources that only `reporter` has reported, if the pattern indicates a fault of `reporter`."""
        if is_timeout:
            if len(self._list_reporters(source)) > 1:
                return []
            live_sources = [worker for worker in self._timeout_times if worker.is_alive]
            sources = [worker for worker in live_sources if self._list_reporters(worker) == [reporter]]
            if len(sources) > 1:
                return sources
        causes = (self._rerun_causes[index] for index in map_indexes if index in self._rerun_causes)
        return [earlier for earlier_reporter, earlier in causes if earlier_reporter is reporter and earlier != source]
