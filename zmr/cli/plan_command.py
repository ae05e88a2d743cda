"""`zmr plan`, which estimates the size of a job from a dry run."""

import math
from functools import partial

import msgspec

from zmr.cli.app import BooleanFlag, ConfigFile
from zmr.cli.formatting import format_count, format_table, list_cache_lines
from zmr.cli.job_commands import DEFAULT_RUN_FLAGS, RunFlags, print_result
from zmr.client.job_handle import run_job
from zmr.client.output_discovery import discover_outputs
from zmr.client.session import Session
from zmr.client.submission import build_submission
from zmr.logs import escape_unprintable, print_to_stderr
from zmr.protocol.worker_messages import CREDIT_BYTES
from zmr.report import JobFailed, Report
from zmr.units import format_size


def plan_job(
    job: str,
    /,
    *,
    options: RunFlags = DEFAULT_RUN_FLAGS,
    workers: int | None = None,
    json: BooleanFlag = False,
    config: ConfigFile = None,
) -> int:
    """Show how a job's first stage would be split into tasks, without running it.

    Args:
        job: A job file or module, as for submit.
        workers: The number of workers for the fetch estimate. Default: the number of live workers.
        json: Print the statistics as JSON.
    """
    submission = build_submission(job, options, dry_run=True)
    with Session(options) as session:
        try:
            report = run_job(session, discover_outputs(submission, partial(run_job, session)))
        except JobFailed as error:
            report = error.report
        live_worker_count = sum(worker.state == "alive" for worker in session.list_workers())
    if report.state != "done":
        return print_result(report, submission.spec.id, json)
    statistics = _compute_statistics(report, workers or live_worker_count)
    if json:
        cache = {"cache": [step.cache for step in report.steps]} if submission.spec.cache_directory else {}
        print(msgspec.json.encode(statistics | cache).decode())
    else:
        print(_format_statistics(statistics), *list_cache_lines(report), sep="\n")
    for warning in report.hints if submission.spec.cache_directory else ():
        print_to_stderr(f"hint: {escape_unprintable(warning)}")
    return 0


def _compute_statistics(report: Report, worker_count: int) -> dict[str, int]:
    """Assume that the map output, whose size is unknown until the maps run, is as large as the input."""
    input_bytes, region_count = report.steps[0].input_bytes, report.maps * report.reducers
    source_count, fetcher_count = min(worker_count, report.maps), min(worker_count, report.reducers)
    fetch_count = source_count * fetcher_count - min(source_count, fetcher_count)  # One per pair of distinct workers.
    if fetch_count:
        round_count = min(2, math.ceil(report.maps / source_count))
        fetch_count *= max(round_count, math.ceil(input_bytes / (source_count * fetcher_count * CREDIT_BYTES)))
    return {
        "input_bytes": input_bytes,
        "maps": report.maps,
        "reducers": report.reducers,
        "region_table_bytes": region_count,
        "mean_region_bytes": input_bytes // region_count if region_count else 0,
        "workers": worker_count,
        "fetches": fetch_count,
    }


def _format_statistics(statistics: dict[str, int]) -> str:
    rows = [
        ("input", format_size(statistics["input_bytes"])),
        ("maps (M)", f"{statistics['maps']:,}"),
        ("reducers (R)", f"{statistics['reducers']:,}"),
        ("region table", format_size(statistics["region_table_bytes"])),
        ("mean region", format_size(statistics["mean_region_bytes"]) + ", if map output is as large as the input"),
        ("fetches", f"about {statistics['fetches']:,}, on {format_count(statistics['workers'], 'worker')}"),
    ]
    return format_table(rows)
