"""Builds a job's report from the summaries of its stages."""

import shlex

from msgspec.structs import astuple, replace

from zmr import report
from zmr.master.task_failures import RAISE_LIMIT_AND_RESUME, JobAbortError
from zmr.model.ids import TaskType
from zmr.model.jobs import JobSpec
from zmr.model.stages import StageNode
from zmr.model.tasks import AttemptStatus, StageSummary


def build_report(
    spec: JobSpec,
    state: report.JobState,
    nodes: list[StageNode],
    summaries: dict[int, StageSummary],
    started_at: float,
    now: float,
) -> report.Report:
    """Return the report at time `now` of a job with the stages `nodes`. Those that have started have `summaries`."""
    stages = [summaries[index] for index in sorted(summaries)]
    waiting_stage = report.StageReport(report.Progress(), report.Progress(), state="waiting")
    steps = [
        replace(
            summaries[index].report if index in summaries else waiting_stage, name=node.name, cache=node.cache_status
        )
        for index, node in enumerate(nodes[: len(nodes) if spec.dry_run else max(summaries, default=-1) + 1])
    ]
    counters: report.Counters = {}
    for stage in stages:
        report.add_counters(counters, stage.counters)
    locality_totals = map(sum, zip(*(astuple(stage.locality) for stage in stages), strict=True))
    max_skips = report.MAX_REPORTED_SKIPS
    return report.Report(
        id=spec.id,
        name=spec.name,
        user=spec.user,
        state=state,
        output=spec.output,
        maps=steps[0].maps.total if steps else 0,
        reducers=stages[-1].report.reducers.total if stages else 0,
        step_count=len(nodes),
        steps=steps,
        counters=dict(sorted(counters.items())),
        skipped=[record for stage in stages for record in stage.skipped[:max_skips]][:max_skips],
        started=round(started_at, 3),
        seconds=round(now - started_at, 3),
        locality=report.Locality(*locality_totals),
        heaviest_keys=report.select_largest_keys(key for stage in stages for key in stage.report.heaviest_keys),
        hints=[warning for stage in stages for warning in stage.warnings],
    )


def is_resumable(spec: JobSpec) -> bool:
    """Return whether a later run can find the job's work. That of an action is at a path that is never used again."""
    return 0 not in spec.work_outputs


def describe_failure(spec: JobSpec, error: JobAbortError) -> report.Failure:
    """Return the `Failure` for `error`, with a replay command and a suggestion if a record caused it."""
    task_id, result, message = error.task_id, error.result, str(error)
    if not is_resumable(spec):
        message = message.replace(RAISE_LIMIT_AND_RESUME, "Increase the limit", 1)
    if not (task_id and result):
        return report.Failure(message)
    is_plan_error = result.status is AttemptStatus.ENVIRONMENT_ERROR and task_id.is_first_plan
    is_usage_error = result.status is AttemptStatus.USAGE_ERROR or is_plan_error
    replay_command = suggestion = ""
    if result.record:
        record_id = "{}:{}".format(*result.record.record_id)
        if is_resumable(spec):
            replay_command = shlex.join(["zmr", "replay", spec.output, str(task_id), record_id])
        if result.status is not AttemptStatus.FATAL and not spec.skip_bad_records:
            is_key = task_id.task_type is TaskType.REDUCE and result.record.location.startswith("key ")
            subject = "this key and all its values" if is_key else "this record"
            suggestion = f"To continue without {subject}, reusing completed tasks, add: --resume --skip-bad-records 1"
            if not is_resumable(spec):
                suggestion = f"To skip {subject}, pass skip_bad_records=1. To use a debugger, pass sequential=True"
    return report.Failure(message, result.detail, is_usage_error, replay_command, suggestion)
