"""The sequential run on records in memory, for `zmr.evaluate`."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from zmr.commit.part_files import StagedPart
from zmr.errors import ZmrError
from zmr.executor.error_classification import RecordError
from zmr.formats import get_writer
from zmr.graph.compiler import compile_job
from zmr.graph.job import Job
from zmr.graph.operators import FileSource
from zmr.local.sequential import SequentialRunner
from zmr.protocol.client_messages import SubmitJob
from zmr.report import Report

_FORMAT = "zmr"


def store_inputs(job: Job, records: Iterable[Any] | Mapping[str, Iterable[Any]], directory: str) -> list[str]:
    """Write the records of each input to a file in `directory`, and return the corresponding `--input` values."""
    if isinstance(records, Mapping) and compile_job(job)[0].input_names:
        return [f"{name}={_store_records(records[name], directory, name)}" for name in records]
    return [_store_records(records, directory, "records")]


def run_on_stored_records(job: Job, submission: SubmitJob, scratch_directory: str) -> Report:
    """Run `job` with the native format for every reader and sink. Re-raise an exception of the job's functions."""
    stages = compile_job(job)
    inputs = tuple(replace(item, source=FileSource(index, _FORMAT)) for index, item in enumerate(stages[0].inputs))
    stages[0] = replace(stages[0], inputs=inputs)
    stages[-1] = replace(stages[-1], sink=_FORMAT)
    runner = SequentialRunner(submission, scratch_directory, stages, sample=False)
    try:
        report = runner.run_job()
    except KeyboardInterrupt as interrupt:
        interrupt.__notes__ = []  # They explain how to resume, but the output directory is temporary.
        raise
    error = runner.task_runner and runner.task_runner.last_error
    if isinstance(error, RecordError) and error.__cause__ and not error.fatal:
        error = error.__cause__
    if error and not isinstance(error, ZmrError):
        raise error
    return report


def _store_records(records: Iterable[Any], directory: str, name: str) -> str:
    part = StagedPart(name, directory, None)
    sink = get_writer(_FORMAT).open_sink(part)
    sink.write_records(records)
    sink.close()
    return part.finish_files()[0].token
