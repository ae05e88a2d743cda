"""The checks of a job file against its submission, and the report that tells the client a pipeline file's outputs."""

from zmr.commit.part_files import list_output_stages
from zmr.errors import UsageError
from zmr.graph.stage import StageSpec
from zmr.model.jobs import JobSpec
from zmr.report import OutputReport, Report


def validate_job_file(spec: JobSpec, stages: list[StageSpec]) -> None:
    """Raise `UsageError` unless either the job file or the submission names the inputs and outputs."""
    paths = _list_output_paths(stages)
    if paths and not spec.is_pipeline_file:
        raise UsageError(
            f"{spec.name} is a pipeline, which names its own inputs and outputs: omit --input and --output"
        )
    if spec.is_pipeline_file and not paths:
        raise UsageError(f"`job` in {spec.name} is a zmr.Job, so --input and --output are required")
    # The paths of the first load apply, since a path may contain the current time.
    if spec.is_pipeline_file and spec.output and len(paths) != len(spec.outputs):
        counts = f"{len(spec.outputs)} when it was submitted, and is now {len(paths)}"
        raise UsageError(f"{spec.name} must define the same `job` in every process, but its output count was {counts}")


def report_output_paths(spec: JobSpec, stages: list[StageSpec]) -> Report:
    """Return the report of the dry run that loads a pipeline file: an empty output for each of its paths."""
    outputs = [OutputReport(path, 0, [], "", {}) for path in _list_output_paths(stages)]
    return Report(id=spec.id, name=spec.name, user=spec.user, state="done", output="", outputs=outputs)


def _list_output_paths(stages: list[StageSpec]) -> list[str]:
    return [path for stage_index in list_output_stages(stages) if (path := stages[stage_index].output_path)]
