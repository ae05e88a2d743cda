"""The totals of one stage, for the job report."""

from zmr.master.locality_queue import LocalityLevel
from zmr.master.task_set import TaskSet
from zmr.model.tasks import StageSummary, WriteResult
from zmr.protocol.worker_messages import FetchMetrics
from zmr.report import KeySize, Locality, StageReport, add_counters, select_largest_keys
from zmr.units import MB, format_size

_COUNTER_WARNINGS = {
    "zmr.skipped_empty_rows": "empty CSV rows skipped as padding: {:,}. empty_rows='keep' reads them",
    "zmr.kept_empty_rows": "empty CSV rows read as records: {:,}. empty_rows='skip' drops them",
    "zmr.skipped_members": "archive members not read because a name starts with _: {:,}. Unpack and rename them",
}


class StageMetrics:
    """Builds the `StageSummary` of the task sets `maps` and `reduces`."""

    def __init__(self, maps: TaskSet, reduces: TaskSet, fetch_metrics: list[FetchMetrics]) -> None:
        self._fetch_metrics = fetch_metrics
        self._maps = maps
        self._reduces = reduces
        self.input_bytes_by_level = dict.fromkeys(LocalityLevel, 0)
        """The input that successful attempts have read."""
        self.input_bytes = sum(task.input_bytes for task in maps.tasks)

    def build_summary(self, partition_bytes: list[int], now: float, is_final: bool) -> StageSummary:
        """Return the summary at time `now`. Only with `is_final` does it list files, skipped records and keys."""
        report = StageReport(
            maps=self._maps.get_progress(now, is_final),
            reducers=self._reduces.get_progress(now, is_final),
            input_bytes=self.input_bytes,
            fetches=sum(metrics.fetch_count for metrics in self._fetch_metrics),
            fetched_maps=sum(metrics.fetched_map_count for metrics in self._fetch_metrics),
            partition_bytes=partition_bytes,
            state="done" if is_final else "running",
        )
        # Worker-local regions are known only by uncompressed size, so they are scaled by the stage's compression ratio.
        total_bytes = max(1, sum(partition_bytes))
        ratio = min(max(0, self._maps.counters.get("zmr.shuffle_bytes", total_bytes)), total_bytes) / total_bytes
        locality = Locality(*self.input_bytes_by_level.values())
        locality.shuffle_on_worker = round(ratio * sum(metrics.local_bytes for metrics in self._fetch_metrics))
        locality.shuffle_on_rack = sum(metrics.on_rack_bytes for metrics in self._fetch_metrics)
        locality.shuffle_off_rack = sum(metrics.off_rack_bytes for metrics in self._fetch_metrics)
        summary = StageSummary(report, [], dict(self._maps.counters), [], locality)
        add_counters(summary.counters, self._reduces.counters)
        if is_final:
            self._add_task_outputs(summary)
        report.output_records = int(summary.counters.get("zmr.output_records", 0))
        return summary

    def _add_task_outputs(self, summary: StageSummary) -> None:
        summary.counters.clear()
        largest_keys: list[KeySize] = []
        for task_set in (self._maps, self._reduces):
            for output in task_set.outputs:
                add_counters(summary.counters, output.counters)
                summary.skipped.extend(output.skipped)
                if isinstance(output, WriteResult):
                    summary.files.extend(output.files)
                    largest_keys += output.largest_keys
        for counter_name, warning in _COUNTER_WARNINGS.items():
            if count := summary.counters.get(counter_name):
                summary.warnings.append(warning.format(count))
        summary.report.output_bytes = sum(staged.file.size for staged in summary.files)
        keys = summary.report.heaviest_keys = select_largest_keys(largest_keys)
        if keys and _is_skewed(keys[0], summary.report.partition_bytes):
            detail = f"key {keys[0].key} has {keys[0].values:,} values ({format_size(keys[0].bytes)})"
            summary.warnings.append(f"{detail}, which one reducer must process: add a combiner, or split the key")


def _is_skewed(key: KeySize, partition_bytes: list[int]) -> bool:
    if len(partition_bytes) < 2 or not 0 <= key.partition < len(partition_bytes):
        return False
    mean_other_bytes = (sum(partition_bytes) - partition_bytes[key.partition]) / (len(partition_bytes) - 1)
    return key.bytes > max(16 * MB, 3 * mean_other_bytes)
