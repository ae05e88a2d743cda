"""A Gantt chart of a job's attempts, by worker. Its size is bounded, and building it does not block the event loop."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Sequence
from statistics import median
from typing import Literal

from msgspec import Struct

from zmr.master.speculation import DURATION_SAMPLE_SIZE, compute_straggler_threshold
from zmr.master.task_state import Attempt, SlotType, Worker
from zmr.model.ids import TaskType
from zmr.model.tasks import AttemptStatus

_MAX_LANES = 24
_MAX_ROWS_PER_SLOT_TYPE = 4
_MAX_BARS_PER_ROW = 400
_TARGET_BAR_COUNT = 4000
"""Above this many attempts, adjacent bars with the same task type and anomaly are merged."""
_ATTEMPTS_PER_BATCH = 1000

type Anomaly = Literal["", "straggler", "backup", "rerun", "failed", "lost"]
type _DurationsByPhase = dict[tuple[int, TaskType], float]


class Bar(Struct, gc=False, rename="camel"):
    """One attempt, or several merged attempts under the first one's name. Times are relative to the job's start."""

    row_index: int
    start_seconds: float
    end_seconds: float
    task_type: TaskType
    anomaly: Anomaly
    task_name: str
    attempt_number: int
    status: str
    attempt_count: int = 1


class Lane(Struct, rename="camel"):
    """The bars of one worker."""

    worker_id: str
    rack: str
    is_alive: bool
    row_count: int
    bars: list[Bar]


class Timeline(Struct, rename="camel"):
    """The chart. Of the `worker_count` workers that match the filter, those with the most anomalies have a lane."""

    duration_seconds: float
    attempt_count: int
    worker_count: int
    anomaly_counts: dict[Anomaly, int]
    lanes: list[Lane]


async def build_timeline(attempts: Sequence[Attempt], started_at: float, now: float, pattern: str = "") -> Timeline:
    """Return the chart for the workers whose id or rack contains `pattern`.

    `attempts` must be sorted by start time, and must not change during the call.
    """
    thresholds = await _compute_straggler_thresholds(attempts)
    attempts_by_worker: dict[Worker, list[Attempt]] = defaultdict(list)
    anomalies: dict[Attempt, Anomaly] = {}
    anomaly_counts: Counter[Worker] = Counter()
    finished_at = started_at
    async for batch in _iter_batches(attempts):
        for attempt in batch:
            attempts_by_worker[attempt.worker].append(attempt)
            finished_at = max(finished_at, attempt.finished_at or now)
            if anomaly := _classify_attempt(attempt, thresholds, now):
                anomalies[attempt] = anomaly
                anomaly_counts[attempt.worker] += 1

    workers = [worker for worker in attempts_by_worker if pattern in f"{worker.id} {worker.registration.rack}"]
    visible_workers = sorted(workers, key=lambda worker: (worker.is_alive, -anomaly_counts[worker]))[:_MAX_LANES]
    visible_workers.sort(key=lambda worker: (worker.registration.rack, worker.id))
    duration_seconds, merge_seconds = finished_at - started_at, 0.0
    if sum(len(attempts_by_worker[worker]) for worker in visible_workers) > _TARGET_BAR_COUNT:
        bars_per_row = _TARGET_BAR_COUNT / sum(map(_count_rows, visible_workers))
        merge_seconds = duration_seconds / min(_MAX_BARS_PER_ROW, bars_per_row)

    async def build_lane(worker: Worker) -> Lane:
        """Put map slots in the upper rows and reduce slots in the lower. Above the row limit, slots share rows."""
        row_count = _count_rows(worker)
        row_ranges = {SlotType.MAP: range(row_count // 2), SlotType.REDUCE: range(row_count // 2, row_count)}
        row_end_times = [0.0] * row_count
        last_bars: dict[tuple[int, TaskType, Anomaly], Bar] = {}
        bars = []
        async for batch in _iter_batches(attempts_by_worker[worker]):
            for attempt in batch:
                start, end = attempt.started_at - started_at, (attempt.finished_at or now) - started_at
                row_index = min(row_ranges[attempt.slot_type], key=lambda index: max(start, row_end_times[index]))
                row_end_times[row_index] = max(row_end_times[row_index], end)
                task_id, anomaly = attempt.task.id, anomalies.get(attempt, "")
                bar = last_bars.get((row_index, task_id.task_type, anomaly))
                if bar and start - bar.start_seconds < merge_seconds:
                    bar.end_seconds = max(bar.end_seconds, end)
                    bar.attempt_count += 1
                else:
                    status = attempt.status or "running"
                    bar = Bar(row_index, start, end, task_id.task_type, anomaly, str(task_id), attempt.number, status)
                    last_bars[row_index, task_id.task_type, anomaly] = bar
                    bars.append(bar)
        return Lane(worker.id, worker.registration.rack, worker.is_alive, row_count, bars)

    lanes = [await build_lane(worker) for worker in visible_workers]
    return Timeline(round(duration_seconds, 3), len(attempts), len(workers), dict(Counter(anomalies.values())), lanes)


async def _iter_batches(attempts: Sequence[Attempt]) -> AsyncIterator[Sequence[Attempt]]:
    """Yield slices of `attempts`, and return control to the event loop after each one."""
    for offset in range(0, len(attempts), _ATTEMPTS_PER_BATCH):
        yield attempts[offset : offset + _ATTEMPTS_PER_BATCH]
        await asyncio.sleep(0)


async def _compute_straggler_thresholds(attempts: Sequence[Attempt]) -> _DurationsByPhase:
    """Return the duration above which an attempt is a straggler, by stage index and task type."""
    durations_by_phase = defaultdict(list)
    async for batch in _iter_batches(attempts):
        for attempt in batch:
            if attempt.status is AttemptStatus.SUCCEEDED:
                phase = attempt.task.id.stage_index, attempt.task.id.task_type
                durations_by_phase[phase].append(attempt.finished_at - attempt.started_at)
    return {
        phase: compute_straggler_threshold(median(durations[:: 1 + len(durations) // DURATION_SAMPLE_SIZE]))
        for phase, durations in durations_by_phase.items()
    }


def _classify_attempt(attempt: Attempt, thresholds: _DurationsByPhase, now: float) -> Anomaly:
    if attempt.status not in (None, AttemptStatus.SUCCEEDED, AttemptStatus.KILLED):
        return "lost" if attempt.status is AttemptStatus.WORKER_LOST else "failed"
    if attempt.number > 1:
        return "backup" if attempt.is_backup else "rerun"
    threshold_seconds = thresholds.get((attempt.task.id.stage_index, attempt.task.id.task_type), float("inf"))
    return "straggler" if (attempt.finished_at or now) - attempt.started_at > threshold_seconds else ""


def _count_rows(worker: Worker) -> int:
    return 2 * min(worker.registration.slot_count, _MAX_ROWS_PER_SLOT_TYPE)
