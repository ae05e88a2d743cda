"""Checks a finished job against each of its skip limits. While it runs, the master checks only their sum."""

from collections.abc import Sequence

from zmr.errors import FatalError
from zmr.graph.operators import StageSource
from zmr.graph.stage import StageSpec
from zmr.model.jobs import JobSpec, format_file_limit_error
from zmr.model.tasks import StageSummary


def verify_skip_limits(spec: JobSpec, stages: Sequence[StageSpec], summaries: Sequence[StageSummary]) -> None:
    """Raise `FatalError` if the stages skipped more files or records than `spec` allows."""
    skipped = [entry for summary in summaries for entry in summary.skipped]
    files, records = [entry for entry in skipped if entry.is_file], [entry for entry in skipped if not entry.is_file]
    if len({entry.where for entry in files}) > spec.skip_bad_files:
        raise FatalError(f"{format_file_limit_error(spec.skip_bad_files)}. One is {files[-1].cause}")
    max_record_count, limit_text = float(spec.skip_bad_records), str(spec.skip_bad_records)
    if spec.max_bad_record_percent is not None:
        input_count = sum(
            summary.counters.get("zmr.input_records", 0)
            for stage, summary in zip(stages, summaries, strict=True)
            if not all(isinstance(stage_input.source, StageSource) for stage_input in stage.inputs)
        )
        max_record_count = round(input_count * spec.max_bad_record_percent / 100, 6)
        limit_text = f"{spec.max_bad_record_percent:g}% of {input_count:,} input records"
    if len(records) > max_record_count:
        message = f"the number of bad records exceeds --skip-bad-records {limit_text}"
        detail = f"The job skipped {len(records):,}, including {records[-1].where}: {records[-1].cause}"
        raise FatalError(f"{message}. Increase the limit and rerun with --resume. {detail}")
