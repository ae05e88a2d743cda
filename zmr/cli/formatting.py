"""Formats job reports and worker lists as plain text."""

import time
from collections.abc import Iterable, Sequence

from zmr.client.progress_text import format_attempt_counts, format_progress_line
from zmr.logs import escape_unprintable
from zmr.protocol.client_messages import WorkerReport
from zmr.report import OutputReport, Report
from zmr.storage.job_output import SKIPPED_FILE
from zmr.units import format_duration, format_size


def format_table(rows: Iterable[Sequence[object]], indent: str = "") -> str:
    """Return `rows` as left-aligned columns, with control characters escaped."""
    cells = [[escape_unprintable(str(cell)).replace("\n", "\\n") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(indent + "  ".join(map(str.ljust, row, widths, strict=False)).rstrip() for row in cells)


def format_count(count: int, noun: str) -> str:
    """Return `count` with the singular or plural of `noun`."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_summary(report: Report, *, is_reused: bool) -> str:
    """Return the summary of a successful job. `is_reused` means that an earlier run completed the output."""
    outputs = [_format_output(output) for output in report.outputs]
    output_directory = escape_unprintable(report.output)
    outcome = f"Done in {format_duration(report.seconds)}"
    if is_reused:
        outcome = f"Nothing ran, since {'the output was' if len(outputs) == 1 else 'all outputs were'} complete"
    lines = [f"{outcome}: {outputs[0]}"] if len(outputs) == 1 else [f"{outcome}:", *(f"  {line}" for line in outputs)]
    if not is_reused:
        lines += list_cache_lines(report)
    if skipped_count := int(report.counters.get("zmr.skipped_records", 0)):
        key_count = int(report.counters.get("zmr.skipped_keys", 0))
        parts = [format_count(skipped_count - key_count, "bad record")] if skipped_count != key_count else []
        if key_count:
            parts.append(f"all values of {format_count(key_count, 'key')}")
        lines.append(f"Skipped {' and '.join(parts)}: see {output_directory}/{SKIPPED_FILE}")
    if file_count := int(report.counters.get("zmr.skipped_files", 0)):
        lines.append(f"Skipped {format_count(file_count, 'bad file')}: see {output_directory}/{SKIPPED_FILE}")
    if counters := [(name, f"{value:,}") for name, value in report.counters.items() if not name.startswith("zmr.")]:
        lines.append(format_table(counters, "  "))
    return "\n".join(lines)


def list_cache_lines(report: Report) -> list[str]:
    """Return a line for each stage that says what the cache supplied, or nothing if the job had no cache."""
    steps = enumerate(report.steps)
    return [escape_unprintable(f"Stage {index}: {step.describe_cache_use()}") for index, step in steps if step.cache]


def _format_output(output: OutputReport) -> str:
    size = format_size(sum(file.size for file in output.files))
    records, files = format_count(output.record_count, "record"), format_count(len(output.files), "file")
    return f"{records} ({size}, {files}) in {escape_unprintable(output.path)}"


def format_job_table(reports: list[Report]) -> str:
    """Return a table with one row per job."""
    rows = [("ID", "NAME", "USER", "STATE", "STARTED", "TIME", "PROGRESS")]
    for job in reports:
        start_time = time.strftime("%Y-%m-%d %H:%M", time.localtime(job.started))
        progress = format_progress_line(job) if job.state == "running" else ""
        rows.append((job.id, job.name, job.user, job.state, start_time, format_duration(job.seconds), progress))
    return format_table(rows)


def format_job_details(report: Report) -> str:
    """Return the state, task counts, counters, largest keys, hints and failure of one job."""
    rows = [("output", path) for path in [output.path for output in report.outputs] or [report.output]]
    for stage_index, stage in enumerate(report.steps):
        if stage.name:
            rows.append((f"step-{stage_index}", stage.name))
        for name, progress in stage.phases if stage.state != "waiting" else ():
            completion = f"{progress.completed:,}/{progress.total:,} in {format_duration(progress.seconds)}"
            attempt_counts = format_attempt_counts(progress, has_ended=report.state != "running")
            rows.append((f"{name}-{stage_index}", f"{completion}, {attempt_counts}" if attempt_counts else completion))
    rows += [(name, f"{value:,}") for name, value in report.counters.items()]
    for entry in report.heaviest_keys:
        rows.append(("large key", f"{entry.key}: {format_count(entry.values, 'value')}, {format_size(entry.bytes)}"))
    rows += [("hint", warning) for warning in report.hints]
    sections = format_job_table([report]), format_table(rows), escape_unprintable(str(report.failure or ""))
    return "\n\n".join(filter(None, sections))


def format_worker_table(workers: list[WorkerReport]) -> str:
    """Return a table with one row per worker."""
    rows = [("ID", "STATE", "HOST", "SHUFFLE", "RACK", "MAPS", "REDUCES", "HEARTBEAT AGE")]
    for worker in workers:
        load = f"{worker.maps}/{worker.slots}", f"{worker.reduces}/{worker.slots}"
        heartbeat_age = format_duration(worker.silent_s)
        rows.append((worker.id, worker.state, worker.host, worker.address, worker.rack, *load, heartbeat_age))
    return format_table(rows)
