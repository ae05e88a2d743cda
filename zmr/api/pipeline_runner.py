"""Runs the job behind an action or a list of sinks, and reads the records that it stores in the work directory."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, cast

import msgspec

from zmr.api.job_submission import run_sequentially
from zmr.api.persistence import Persistence, StoredRecords, find_persistence
from zmr.client.submission import build_submission
from zmr.client.work_directory import WorkDirectory, WorkPath
from zmr.code_package.captured_variables import check_captured_variables
from zmr.code_package.import_scanner import is_user_module
from zmr.config import ClusterOptions, JobOptions, RunOptions
from zmr.errors import UsageError
from zmr.graph import pipeline
from zmr.graph.operators import Limit, PersistedSource
from zmr.graph.optimizer import CompiledPipeline, compile_pipeline
from zmr.graph.pipeline import Node, Sink
from zmr.graph.stage import StageSpec
from zmr.model.stages import FileContents, StoredFile
from zmr.protocol.client_messages import SubmitJob
from zmr.report import OutputReport, Report
from zmr.serialization.function_references import ReferenceGraph

if TYPE_CHECKING:
    import pyarrow as pa

    from zmr.formats.base import Block
    from zmr.formats.intermediate.blocks import ColumnBlock


class _Cluster(Protocol):
    options: ClusterOptions

    def run_submission(self, submission: SubmitJob, options: JobOptions) -> Report: ...


@dataclass(frozen=True)
class ActionContext:
    """Runs the jobs of one action. `cluster` is None if `options.sequential` is set."""

    options: JobOptions
    work_directory: WorkDirectory
    cluster: _Cluster | None

    def run_submission(self, submission: SubmitJob, stages: list[StageSpec] | None = None) -> Report:
        """Run `submission`, and return its report or raise `JobFailed`. Only a sequential run uses `stages`."""
        if self.cluster:
            return self.cluster.run_submission(submission, self.options)
        assert isinstance(self.options, RunOptions)
        return run_sequentially(submission, self.options, stages)

    def can_read(self, work_path: WorkPath) -> bool:
        """Return whether tasks can read `work_path`, which may belong to another cluster."""
        is_remote = bool(self.cluster and self.cluster.options.master)
        return not work_path.is_deleted and (work_path.directory is self.work_directory or not is_remote)


class PipelineRun:
    """The job that writes `sinks`, or the records of `result`, and each persisted dataset that is not stored yet."""

    def __init__(
        self,
        context: ActionContext,
        sinks: Sequence[Sink] = (),
        result: Node | None = None,
        take: Limit | None = None,
        *,
        is_detached: bool = False,
    ) -> None:
        """If `is_detached`, the job may outlive the work directory, so it stores no persisted dataset."""
        self._context, self._sinks = context, sinks
        self._stored_inputs: list[StoredRecords] = []
        """Keeps the files that the job reads from being deleted."""
        outputs = pipeline.describe_sinks(sinks)
        if result and not (find_persistence(result) and not take):
            outputs.append((result, {"take": take}))
        nodes = pipeline.sort_nodes([node for node, _ in outputs] or [result], self._substitute_stored_node)  # type: ignore[list-item]
        self._persistences: list[Persistence | None] = [None] * (len(outputs) - len(sinks))
        """For each output in the work directory, the persisted dataset that it stores, if any."""
        for node in reversed(nodes):
            if not is_detached and nodes[node] is node and (persistence := find_persistence(node)):
                outputs.append((node, {}))
                self._persistences.append(persistence)
        self._plan = pipeline.build_pipeline(nodes, outputs)
        self.compiled: CompiledPipeline = compile_pipeline(self._plan)
        self.results: list[StoredRecords] = []
        """After `run_job`, the outputs in the work directory. That of `result` is the first."""

    def build_submission(self, work_paths: Sequence[WorkPath] = ()) -> SubmitJob:
        """Return the job's submission. `work_paths` are its outputs after those of the sinks."""
        context = self._context
        output, *extra_outputs = [sink.path for sink in self._sinks] + [work_path.path for work_path in work_paths]
        submission = build_submission(self._plan, dataclasses.replace(context.options, output=output))
        if context.cluster:
            check_captured_variables(self._plan)
        work_outputs = tuple(range(len(self._sinks), len(self._plan.outputs)))
        spec = msgspec.structs.replace(submission.spec, extra_outputs=tuple(extra_outputs), work_outputs=work_outputs)
        return msgspec.structs.replace(submission, spec=spec)

    def run_job(self, *, dry_run: bool = False) -> Report:
        """Run the job and return its report, or raise `JobFailed`."""
        work_paths = [self._context.work_directory.create_path() for _ in self._persistences]
        submission = self.build_submission(work_paths)
        submission = msgspec.structs.replace(submission, spec=msgspec.structs.replace(submission.spec, dry_run=dry_run))
        report = self._context.run_submission(submission, self.compiled.stages)
        definitions = self._list_classes() if self._persistences else ()
        for index, work_path, persistence in zip(
            submission.spec.work_outputs, work_paths, self._persistences, strict=True
        ):
            if index >= len(report.outputs):  # A dry run, or `resume=True` found that the sinks are complete.
                break
            source = PersistedSource(_list_stored_files(report.outputs[index]), definitions)
            self.results.append(
                StoredRecords(work_path, dataclasses.replace(self.compiled.outputs[index], source=source))
            )
            if persistence:
                persistence.store_records(self.results[-1])
        report.outputs = report.outputs[: len(self._sinks)]
        return report

    def _substitute_stored_node(self, node: Node) -> Node | None:
        if stored := find_stored_records(self._context, node):
            self._stored_inputs.append(stored)
            return Node(stored.read)
        return None

    def _list_classes(self) -> tuple[type, ...]:
        """Return the user's classes that the records may have. A later job needs them, even if it names none."""
        objects = ReferenceGraph(self._plan, is_user_module).objects.values()
        return tuple(
            value for value in objects if issubclass(type(value), type) and is_user_module(str(value.__module__))
        )


def find_stored_records(context: ActionContext, node: Node) -> StoredRecords | None:
    """Return the records of `node`, if it is persisted where the tasks of `context` can read it."""
    persistence = find_persistence(node)
    stored = persistence and persistence.stored
    return stored if stored and context.can_read(stored.work_path) else None


def compute_records(context: ActionContext, node: Node, take: Limit | None = None) -> StoredRecords:
    """Return the records of `node`, or at least the first of them that `take` needs. A job runs if necessary."""
    if stored := find_stored_records(context, node):
        return stored
    run = PipelineRun(context, result=node, take=None if find_persistence(node) else take)
    run.run_job()
    return run.results[0]


def iter_stored_blocks(stored: StoredRecords, *, arrow: bool = False) -> Iterator[Block]:
    """Yield the blocks of `stored`, which stay on disk for as long as the iterator exists."""
    from zmr.formats.intermediate.format import Intermediate

    for file in stored.source.files:
        if stored.work_path.is_deleted:
            raise UsageError("the records were deleted with their cluster. Read them before the cluster is closed")
        yield from Intermediate().read_blocks(file.make_range(0, file.contents.record_count), arrow=arrow)


def iter_stored_records(stored: StoredRecords) -> Iterator[Any]:
    """Yield the records of `stored`."""
    for block in iter_stored_blocks(stored):
        yield from block.to_records()


def read_stored_table(stored: StoredRecords) -> pa.Table | None:
    """Return the records of `stored` with their Arrow types, or None unless all are rows with compatible types."""
    import pyarrow as pa

    from zmr.formats.intermediate.blocks import RowBlock

    tables = []
    for block in iter_stored_blocks(stored, arrow=True):
        if not isinstance(block, RowBlock):
            return None
        tables.append(pa.Table.from_batches([block.batch]))
    try:
        return pa.concat_tables(tables, promote_options="default") if tables else None
    except pa.ArrowInvalid, pa.ArrowTypeError:
        return None


def count_row_fields(stored: StoredRecords) -> int:
    """Return the number of named fields in the first record of `stored`, if they are stored as columns."""
    block = next(iter_stored_blocks(stored), None)
    return 0 if block is None else cast("ColumnBlock", block).count_fields()


def _list_stored_files(output: OutputReport) -> tuple[StoredFile, ...]:
    contents = msgspec.convert(output.format_options["contents"], list[FileContents])
    entries = zip(output.files, contents, strict=True)
    return tuple(StoredFile(f"{output.path}/{file.name}", file.size, file_contents) for file, file_contents in entries)
