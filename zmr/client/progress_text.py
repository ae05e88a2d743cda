"""The text of a running job's progress, for the live display, progress lines and `zmr status`."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from zmr.logs import escape_unprintable
from zmr.report import Progress, Report, StageReport
from zmr.units import format_duration, format_size

TaskFractions = Mapping[str, Mapping[int, float]]
"""The mean fraction of their input that running tasks have processed, by phase and stage index."""


class StageRow(NamedTuple):
    """The progress of the current phase of a running stage."""

    name: str
    fraction: float
    byte_counts: str
    task_counts: str


def list_stage_rows(report: Report, task_fractions: TaskFractions) -> list[StageRow]:
    """Return one row for each running stage. The byte counts assume that a phase's tasks have equal input sizes."""
    rows = []
    for stage_index, stage in _iter_running_stages(report):
        is_mapping = stage.maps.completed < stage.maps.total or not stage.reducers.total
        phase, tasks = stage.phases[0 if is_mapping else 1]
        total_bytes = stage.input_bytes if is_mapping else sum(stage.partition_bytes)
        partial_count = tasks.running * task_fractions.get(phase, {}).get(stage_index, 0.0)
        fraction = min(1.0, (tasks.completed + partial_count) / max(1, tasks.total))
        byte_counts = f"{format_size(int(fraction * total_bytes))} / {format_size(total_bytes)}" if total_bytes else ""
        task_counts = filter(None, [f"{phase} {tasks.completed:,}/{tasks.total:,}", format_attempt_counts(tasks)])
        name = escape_unprintable(stage.name or f"step {stage_index + 1}").replace("\n", " ")
        rows.append(StageRow(name, fraction, byte_counts, ", ".join(task_counts)))
    return rows


def format_heading(report: Report) -> str:
    """Return the name and the duration of a running job, its completed stages, and what it waits for."""
    parts = [escape_unprintable(report.name), format_duration(report.seconds)]
    if report.step_count > 1:
        parts.append(f"{sum(stage.state == 'done' for stage in report.steps)}/{report.step_count} steps done")
    if report.waiting or report.phase not in ("map", "reduce"):
        parts.append(escape_unprintable(format_progress_line(report)))
    return "  ".join(parts)


def format_progress_line(report: Report) -> str:
    """Return the current phase of a running job, with the task counts of its running stages."""
    if report.waiting:
        return f"waiting: {report.waiting}"
    if report.phase not in ("map", "reduce"):
        return {"plan": "planning", "sample": "sampling", "publish": "committing"}.get(report.phase, "cleaning up")
    lines = []
    for stage_index, stage in _iter_running_stages(report):
        parts = [f"step {stage_index + 1}/{report.step_count}"] if report.step_count > 1 else []
        parts += [f"{name} {tasks.completed:,}/{tasks.total:,}" for name, tasks in stage.phases if tasks.total]
        lines.append(", ".join(parts))
    return "; ".join(lines)


def format_attempt_counts(progress: Progress, *, has_ended: bool = False) -> str:
    """Return the nonzero counts of running, retried, backup and reused attempts."""
    counts = {
        "stopped" if has_ended else "running": progress.running,
        "retried": progress.attempts - progress.backups - progress.running - progress.completed + progress.reused,
        "backed up": progress.backups,
        "reused": progress.reused,
    }
    return ", ".join(f"{count:,} {label}" for label, count in counts.items() if count > 0)


def _iter_running_stages(report: Report) -> Iterator[tuple[int, StageReport]]:
    return ((index, stage) for index, stage in enumerate(report.steps) if stage.state == "running")
