"""The tasks that end a job: the commit renames its staged files, and the abort releases its leases.

Either may be killed or paused at any point, and may run concurrently with its own retry. See `zmr.commit.lease`.

With several outputs, each step is taken in all of them before the next. So every check precedes the first change, an
old `_SUCCESS` never exists beside a new one, and that of the first output, which is written last, implies the others.
"""

import io
from contextlib import ExitStack, suppress

import msgspec

from zmr.commit.acquisition import list_output_names, list_replaceable_names, make_foreign_file_error
from zmr.commit.checkpoints import CheckpointStore, Manifest
from zmr.commit.checksums import is_staged_file_intact, verify_resumed_commit
from zmr.commit.lease import LeaseManager
from zmr.commit.part_files import StagingFile, list_output_stages
from zmr.commit.partition_overwrite import PartitionMerger, list_partitioned_writers
from zmr.commit.release import release_leases, retry_if_fenced
from zmr.commit.skip_limits import verify_skip_limits
from zmr.errors import FatalError
from zmr.fingerprint import dependencies
from zmr.fingerprint.digests import DependencyDigester
from zmr.formats import get_writer
from zmr.formats.hive_partitioning import HivePartitionedWriter
from zmr.graph.stage import StageSpec
from zmr.model.tasks import CleanupTaskSpec, CommitResult, CommitTaskSpec, StagedFile
from zmr.report import MAX_REPORTED_SKIPS, Report, merge_output_reports
from zmr.storage.base import get_parent
from zmr.storage.job_output import SKIPPED_FILE, SUCCESS_FILE, find_files, find_report


def commit_job(
    checkpoints: CheckpointStore, stages: list[StageSpec], task_spec: CommitTaskSpec, digester: DependencyDigester
) -> CommitResult:
    """Rename the files that `stages` staged for each output, write each `_SUCCESS`, and release the leases."""
    reports = retry_if_fenced(checkpoints.leases, lambda: _try_commit_job(checkpoints, stages, task_spec, digester))
    report = merge_output_reports(reports)
    # The report in `_SUCCESS` contains no keys, but the client's does.
    report.hints = list(dict.fromkeys([*task_spec.report.hints, *report.hints]))
    report.steps, report.heaviest_keys = task_spec.report.steps, task_spec.report.heaviest_keys
    return CommitResult(report)


def abort_job(leases: LeaseManager, task_spec: CleanupTaskSpec) -> None:
    """End the leases of a job that did not finish, and delete its temporary files unless `--resume` can use them."""
    with suppress(PermissionError):  # The job's failure has already reported it.
        release_leases(leases, keep_work=task_spec.keep)
    leases.close()


def _try_commit_job(
    checkpoints: CheckpointStore, stages: list[StageSpec], task_spec: CommitTaskSpec, digester: DependencyDigester
) -> dict[str, Report]:
    """Return the report in `_SUCCESS` by output directory. Raise `FileNotFoundError` if a fence is deleted first."""
    if checkpoints.leases.find_committed_report():
        return _finish_cleanup(checkpoints.leases)
    with ExitStack() as stack:
        outputs = []
        partitioned_writers = list_partitioned_writers(checkpoints.leases.spec, stages)
        for output_index, stage_index in enumerate(list_output_stages(stages)):
            output_checkpoints = checkpoints.get_output_checkpoints(output_index)
            fence = stack.enter_context(output_checkpoints.leases.open_fence(output_checkpoints.leases.lease))
            outputs.append(_OutputCommitter(output_checkpoints, fence, stage_index, stages[stage_index], task_spec))
            if writer := partitioned_writers.get(output_index):
                outputs[-1].retain_other_partitions(writer)
        if pending_outputs := [output for output in outputs if not output.is_committed]:
            observations = checkpoints.load_dependencies(checkpoints.leases.lease)
            if not all(output.has_manifest for output in pending_outputs):
                _verify_dependencies(observations, digester)
            verify_skip_limits(checkpoints.leases.spec, stages, task_spec.completed_stages)
            key = checkpoints.load_fingerprint_key()
            for output in pending_outputs:
                output.prepare_commit(observations, key)
            for output in pending_outputs:
                output.invalidate_previous_output()
            for output in pending_outputs:
                output.replace_files()
            for output in reversed(pending_outputs):
                output.write_success_file()
        for output in reversed(outputs):
            output.release_lease()
    return {output.directory: output.report for output in outputs}


def _finish_cleanup(first_output: LeaseManager) -> dict[str, Report]:
    """Return the reports that an earlier attempt committed, and delete the temporary files that it left."""
    for leases in reversed(first_output.all_outputs):
        leases.clean_up_after_commit(leases.spec.id)
    reports = {}
    for leases in first_output.all_outputs:
        if not (report := leases.find_committed_report()):
            raise FatalError(f"the job committed {leases.output_directory}, which has since been replaced or deleted")
        reports[leases.output_directory] = report
    return reports


class _OutputCommitter:
    """One attempt to commit one output through `fence`. Its public methods are the steps, in order."""

    report: Report
    """The content of the new `_SUCCESS`, after `prepare_commit` or if `is_committed`."""

    def __init__(
        self, checkpoints: CheckpointStore, fence: str, stage_index: int, stage: StageSpec, task_spec: CommitTaskSpec
    ) -> None:
        self._checkpoints, self._fence, self._task_spec = checkpoints, fence, task_spec
        self._stage_index, self._writer = stage_index, get_writer(stage.sink)
        self._leases, self._store = checkpoints.leases, checkpoints.store
        self.directory, self._report_progress = self._leases.output_directory, checkpoints.report_progress
        if self._leases.has_ended(self._leases.lease):
            raise FatalError(f"the job has ended, and no longer holds the lease on {self.directory}")
        self._previous_report = find_report(self.directory)
        self.is_committed = False
        if self._previous_report and self._previous_report.id == self._leases.spec.id:
            self.is_committed, self.report = True, self._previous_report
        self._stored_manifest = checkpoints.find_manifest()
        self._merger: PartitionMerger | None = None

    @property
    def has_manifest(self) -> bool:
        """Whether an earlier attempt has chosen the files to commit."""
        return self._stored_manifest is not None

    def retain_other_partitions(self, writer: HivePartitionedWriter) -> None:
        """Make the commit replace only the partitions that the job has written."""
        self._merger = PartitionMerger(self._leases, writer, self._previous_report, self._report_progress)

    def prepare_commit(self, observations: list[dependencies.Dependency], fingerprint_key: bytes) -> None:
        """Store the manifest, build the report, and run every check. Nothing outside `_temporary` changes."""
        if self._stored_manifest and self._leases.lease.is_resumed:
            verify_resumed_commit(self.directory, self._stored_manifest.files, self._report_progress)
        self._manifest = self._stored_manifest or self._checkpoints.save_manifest(self._build_manifest())
        # The skipped records are input data, which the readers of the other outputs may not be allowed.
        self._skipped_records = [] if self._leases.output_index else self._manifest.skipped_records
        self.report = self._build_report(observations, fingerprint_key)
        if self._merger:
            self._merger.select_retained_files([staged.file.name for staged in self._manifest.files])
            self._merger.extend_report(self.report)
        self._names = list_output_names(self.report)
        self._previous_names = list_replaceable_names(self._leases, self._previous_report)
        for name, entry in find_files(self.directory, sorted(self._names)).items():
            if name not in self._previous_names or entry.file_type == "directory":
                raise make_foreign_file_error(entry.path)

    def invalidate_previous_output(self) -> None:
        """Record which names belong to zmr, and delete any earlier `_SUCCESS`."""
        if self._merger and self._previous_report:
            self._leases.save_replaced_report(self._previous_report, self._fence)
        self._leases.record_written_names(self._previous_names | self._names, self._fence)
        if SUCCESS_FILE in self._previous_names:
            self._store.delete_if_fenced(f"{self.directory}/{SUCCESS_FILE}", self._fence)
            self._store.sync_directory(self.directory)

    def replace_files(self) -> None:
        """Give the staged files their final names, and delete the other files of an earlier output."""
        store, directory, fence = self._store, self.directory, self._fence
        names, previous_names = self._names, self._previous_names
        for _ in store.map_concurrently(store.commit_file, [staged.token for staged in self._manifest.files]):
            self._report_progress()
        if records := self._skipped_records:
            store.write_file(f"{directory}/{SKIPPED_FILE}", msgspec.json.Encoder().encode_lines(records), fence)
        stale_entries = find_files(directory, sorted(previous_names - names)).values()
        stale_paths = [entry.path for entry in stale_entries if entry.file_type != "directory"]
        for _ in store.map_concurrently(lambda path: store.delete_if_fenced(path, fence), stale_paths):
            self._report_progress()
        for name in sorted(_list_ancestors(previous_names) - _list_ancestors(names), reverse=True):
            store.delete_if_empty(f"{directory}/{name}")

        entries = find_files(directory, [file.name for file in self.report.files])
        for file in self.report.files:
            if file.name not in entries or entries[file.name].size != file.size:
                raise FileNotFoundError(f"the staged file {file.name} was lost before it was renamed")
        for path in (*(f"{directory}/{name}" for name in _list_ancestors(names)), directory, get_parent(directory)):
            store.sync_directory(path)

    def write_success_file(self) -> None:
        """Write `_SUCCESS`."""
        self._store.write_file(f"{self.directory}/{SUCCESS_FILE}", self.report.to_json(), self._fence)
        self._store.sync_directory(self.directory)
        if not self._leases.find_committed_report():
            raise FileNotFoundError(self._fence)

    def release_lease(self) -> None:
        """Delete `_temporary`."""
        with suppress(FileNotFoundError):  # The process that deleted the fence cleans up instead.
            self._leases.release_lease(self._fence)

    def _build_report(self, observations: list[dependencies.Dependency], fingerprint_key: bytes) -> Report:
        manifest, lease = self._manifest, self._leases.lease
        summary = self._task_spec.completed_stages[self._stage_index]
        staged_files = manifest.completed_stages[self._stage_index].files
        report = msgspec.structs.replace(
            self._task_spec.report,
            id=lease.spec.id,
            state="done",
            output=lease.spec.outputs[lease.output_index],
            output_step=self._stage_index,
            reducers=summary.report.reducers.total,
            # The manifest of an earlier job in this run may list the files of other attempts, with other counters.
            counters=self._task_spec.report.counters if staged_files == summary.files else manifest.counters,
            skipped=self._skipped_records[:MAX_REPORTED_SKIPS],
            files=[staged.file for staged in manifest.files],
            format=self._writer.name,
            format_options=self._writer.get_format_options([staged.file_metadata for staged in staged_files]),
            fingerprint=lease.fingerprint,
            dependencies=dependencies.encrypt_dependencies(observations, fingerprint_key, lease.spec.id),
        ).omit_keys()
        if differences := dependencies.find_worker_differences(observations):
            report.hints.append(f"these differed between workers: {dependencies.format_dependencies(differences)}")
        return report

    def _build_manifest(self) -> Manifest:
        stages = self._task_spec.completed_stages
        files = stages[self._stage_index].files
        staged_flags = self._store.map_concurrently(self._store.is_staged, [staged.token for staged in files])
        for staged, is_staged in zip(files, staged_flags, strict=True):
            if not is_staged:
                raise FileNotFoundError(f"{staged.file.name} is missing from {self._leases.temporary_directory}")
            self._report_progress()
        staging_directory = self._checkpoints.get_staging_directory(self._stage_index)
        if self._merger:  # Only here: once a manifest exists, no other run can have changed the directory.
            self._merger.select_retained_files([staged.file.name for staged in files])
            self._merger.verify_retained_files()
        metadata = (self._merger or self._writer).merge_metadata([staged.file_metadata for staged in files])
        if metadata is not None:
            files = [self._apply_metadata(staged, metadata, staging_directory) for staged in files]
        if content := self._writer.render_empty_file([staged.file_metadata for staged in files]):
            files = [
                staged if staged.file_metadata else self._replace_content(staged, content, staging_directory)
                for staged in files
            ]
        if files:
            self._store.sync_directory(staging_directory)
        files = [StagedFile(staged.file, staged.token) for staged in files]
        return Manifest(stages, files, self._task_spec.report.counters)

    def _replace_content(self, staged: StagedFile, content: bytes, staging_directory: str) -> StagedFile:
        name = staged.file.name
        file = StagingFile(name, self._store.stage_file(f"{self.directory}/{name}", staging_directory))
        file.write(content)
        self._report_progress()
        return file.finish_staging(b"")

    def _apply_metadata(self, staged: StagedFile, metadata: bytes, staging_directory: str) -> StagedFile:
        """Return `staged` if it has `metadata`, and otherwise a rewritten copy that does."""
        if staged.file_metadata == metadata:
            return staged
        name, checksum = staged.file.name, staged.file.checksum
        # The rewritten file gets a new checksum, which would hide corruption of the original.
        if not is_staged_file_intact(self._store, staged, self._report_progress):
            raise FatalError(f"the staged file {name} does not have the checksum {checksum}: rerun with --resume")
        file = StagingFile(name, self._store.stage_file(f"{self.directory}/{name}", staging_directory))
        with io.BufferedWriter(file) as target:
            try:
                with self._store.open_staged_file(staged.token) as source:
                    self._writer.rewrite_file(source, target, metadata)
            except BaseException:
                file.abort_upload()
                raise
        self._report_progress()
        return file.finish_staging(metadata)


def _verify_dependencies(observations: list[dependencies.Dependency], digester: DependencyDigester) -> None:
    """Fail the job if its output may mix two versions of a file or a module."""
    changes = dependencies.find_conflicts(observations)
    unverified = dependencies.find_unverified(observations)
    changes += [dependency for dependency in unverified if digester.compute_digest(dependency) != dependency.digest]
    if changes:
        reason = f"{dependencies.format_dependencies(changes)} changed while the job ran or differs between workers"
        raise FatalError(f"{reason}, so its output was not committed. Run it again with --overwrite")


def _list_ancestors(names: set[str]) -> set[str]:
    """Return every directory that contains one of the relative `names`."""
    return {name[:index] for name in names for index, character in enumerate(name) if character == "/"}
