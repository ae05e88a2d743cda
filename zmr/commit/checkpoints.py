"""The durable state of one run, which later tasks, `--resume` and `zmr replay` read.

_temporary/run-ID/
    listing, bounds-STAGE, manifest, code     immutable: the first write wins
    plan-N                                    replaced only if the upstream stages of stage N have run again
    summary-N                                 stage N is complete, provided that `plan-N` has the same fingerprint
    fingerprint-key                           encrypts the dependencies in `_SUCCESS`
    dependencies-N-DIGEST                     the dependencies of the tasks of stage N, saved before their results
    restored-N                                the summary of stage N, if it was restored from the cache
    code-snapshot, cache-warning-CAUSE        the digests that cache keys are made of; a failure of the cache
    corrupt-input                             prevents reuse of the run
    stage-N/                                  staged files, and `commit-STAGE-INDEX-RANDOM` for each completed task

All of it is in the job's first output. Each other output has only its own `manifest` and staged files.
"""

import hashlib
from collections.abc import Callable, Sequence

import msgspec
from msgspec.structs import replace

from zmr.commit.checksums import is_staged_file_intact
from zmr.commit.lease import Lease, LeaseManager, generate_id
from zmr.commit.part_files import StagedPart
from zmr.errors import UsageError, ZmrError
from zmr.fingerprint.dependencies import Dependency, merge_dependencies
from zmr.model.ids import TaskId
from zmr.model.stages import StageInfo, StagePlan
from zmr.model.tasks import StagedFile, StageSummary, WriteResult
from zmr.report import Counters, SkippedRecord, omit_key_warnings
from zmr.storage.base import FileInfo, decode_token

_COMMIT_RECORD_PREFIX = "commit-"


class StoredPlan(msgspec.Struct, frozen=True):
    """The plan of a stage, which is valid only for the upstream output that has `upstream_digest`."""

    plan: StagePlan
    upstream_digest: str


class RestoredStage(msgspec.Struct, frozen=True):
    """A stage that has no plan, since it was restored from the cache. It is valid as a `StoredPlan` is."""

    summary: StageSummary
    upstream_digest: str


def format_part_stem(task_index: int, stage: StageInfo) -> str:
    """Return the name of a task's files, without their extension. Name order must be part order."""
    digit_count = max(5, len(str((stage.reducer_count or stage.map_count) - 1)))
    return f"part-{task_index:0{digit_count}}"


class Manifest(msgspec.Struct, frozen=True):
    """The files and counters that the job commits to one output."""

    completed_stages: list[StageSummary]
    files: list[StagedFile]
    counters: Counters

    @property
    def skipped_records(self) -> list[SkippedRecord]:
        """The skipped records of all stages."""
        return [record for summary in self.completed_stages for record in summary.skipped]


class CheckpointStore:
    """Stores plans, summaries, range bounds, task commit records and dependencies in the run directory of a job."""

    def __init__(self, leases: LeaseManager, report_progress: Callable[[], None] = lambda: None) -> None:
        """`report_progress` is called periodically during a long plan or commit."""
        self.leases, self.store = leases, leases.store
        self.report_progress = report_progress

    def get_staging_directory(self, stage_index: int) -> str:
        """Return the directory of the staged files and commit records of a stage."""
        return self._get_path(f"stage-{stage_index}")

    def get_output_checkpoints(self, output_index: int) -> CheckpointStore:
        """Return the store in one of the job's output directories, for its staged files and its manifest."""
        return CheckpointStore(self.leases.all_outputs[output_index], self.report_progress)

    def open_part(self, task_id: TaskId, stage: StageInfo, *, readable: bool, output_index: int | None) -> StagedPart:
        """Start the output of a task. If `readable`, the job commit can read and rewrite its files."""
        stem = format_part_stem(task_id.index, stage)
        return self.open_named_part(task_id.stage_index, stem, readable=readable, output_index=output_index)

    def open_named_part(self, stage_index: int, stem: str, *, readable: bool, output_index: int | None) -> StagedPart:
        """As `open_part`, for files whose names start with `stem`."""
        target = self.get_output_checkpoints(output_index or 0)
        staging_directory = target.get_staging_directory(stage_index)
        if not target.store.has_staging_directory(staging_directory):
            self.leases.close()  # The lease is then verified again, which reports why the directory is missing.
            staging_directory = target.get_staging_directory(stage_index)
            if output_index:  # Created on first use, so that `has_completed_tasks` needs no other directory.
                target.store.make_staging_directory(staging_directory)
        if output_index is None:
            return StagedPart(stem, staging_directory, None, store=self.store)
        return StagedPart(stem, staging_directory, target.leases.output_directory, readable, target.store)

    def is_file_intact(self, staged: StagedFile, output_index: int | None) -> bool:
        """Return whether this job can use `staged`, which an earlier run wrote as an intermediate or for an output."""
        if output_index is None:
            return is_staged_file_intact(self.store, staged, self.report_progress, is_output=False)
        leases = self.leases.all_outputs[output_index]
        # The earlier run may have had another path for this output, where the file is still staged.
        has_same_path = decode_token(staged.token)[1] == f"{leases.output_directory}/{staged.file.name}"
        return has_same_path and is_staged_file_intact(leases.store, staged, self.report_progress)

    def save_commit_record(self, task_id: TaskId, stage: StageInfo, result: WriteResult) -> None:
        """Record that a task has staged all files of `result`."""
        directory = self.get_staging_directory(task_id.stage_index)
        path = f"{directory}/{_COMMIT_RECORD_PREFIX}{stage.fingerprint}-{task_id.index}-{generate_id()}"
        self.store.write_file(path, msgspec.msgpack.encode(replace(result, largest_keys=())), directory)

    def recover_outputs(
        self, stage_index: int, stage: StageInfo, output_index: int | None
    ) -> dict[int, list[WriteResult]]:
        """Return the results that have a commit record and intact files, by task index."""

        def load_intact_result(record: FileInfo) -> WriteResult | None:
            self.report_progress()
            result = msgspec.msgpack.decode(self.store.read_file(record.path) or b"", type=WriteResult)
            return result if all(self.is_file_intact(staged, output_index) for staged in result.files) else None

        prefix = f"{_COMMIT_RECORD_PREFIX}{stage.fingerprint}-"
        records = self._list_entries(self.get_staging_directory(stage_index), prefix)
        results: dict[int, list[WriteResult]] = {}
        for record, result in zip(records, self.store.map_concurrently(load_intact_result, records), strict=True):
            if result:
                results.setdefault(int(record.name.split("-")[2]), []).append(result)
        return results

    def record_corrupt_input(self, path: str) -> None:
        """Prevent reuse of this run. Storage can repair `path`, say from a replica, without changing its version."""
        self._create_or_read("corrupt-input", path)

    def find_corrupt_input(self, lease: Lease) -> str | None:
        """Return the path that the run of `lease` passed to `record_corrupt_input`."""
        return self._find_value("corrupt-input", str, lease)

    def has_completed_tasks(self, lease: Lease) -> bool:
        """Return whether the run of `lease`, which may be another job's, has output that `--resume` could use."""
        run_directory = self.leases.get_run_directory(lease)
        if lease.output_index:
            return bool(self._list_entries(run_directory, "stage-"))
        if self._list_entries(run_directory, "summary-"):
            return True
        stage_directories = self._list_entries(run_directory, "stage-")
        return any(self._list_entries(entry.path, _COMMIT_RECORD_PREFIX) for entry in stage_directories)

    def save_listing(self, listing: object) -> None:
        """Store the listing of the job's input for its later plan tasks, unless an earlier attempt did."""
        self.store.create_exclusive(self._get_path("listing"), msgspec.msgpack.encode(listing))

    def load_listing[Listing](self, listing_type: type[Listing]) -> Listing:
        """Return the listing that the first plan task stored."""
        return self._load_value("listing", listing_type)

    def find_inherited_listing[Listing](self, listing_type: type[Listing]) -> Listing | None:
        """Return the listing that this job stored before a restart of the master, or None."""
        lease = self.leases.find_current_lease() if self.leases.spec.run_number else None
        is_same_job = lease and lease.spec.id == self.leases.spec.id
        return self._find_value("listing", listing_type, lease) if is_same_job else None

    def save_plan(self, stage_index: int, stored_plan: StoredPlan) -> StoredPlan:
        """Store `stored_plan` and return it, or return the plan that an earlier attempt stored for the same input."""
        saved_plan = self._create_or_read(f"plan-{stage_index}", stored_plan)
        if saved_plan.upstream_digest == stored_plan.upstream_digest:
            return saved_plan
        self._replace_value(f"plan-{stage_index}", stored_plan)
        return stored_plan

    def save_summary(self, stage_index: int, summary: StageSummary) -> None:
        """Record that a stage is complete."""
        self._replace_value(f"summary-{stage_index}", omit_keys([summary])[0])

    def find_summary(self, stage_index: int) -> StageSummary | None:
        """Return the stored summary of a stage, or None."""
        return self._find_value(f"summary-{stage_index}", StageSummary)

    def save_restored_stage(self, stage_index: int, stage: RestoredStage) -> None:
        """Record that a stage was restored from the cache."""
        self._replace_value(f"restored-{stage_index}", stage)

    def find_restored_stage(self, stage_index: int) -> RestoredStage | None:
        """Return what `save_restored_stage` stored, or None."""
        return self._find_value(f"restored-{stage_index}", RestoredStage)

    def save_code_snapshot(self, snapshot: object) -> None:
        """Store the digests of the job's code for its other tasks."""
        self._replace_value("code-snapshot", snapshot)

    def load_code_snapshot[Snapshot](self, snapshot_type: type[Snapshot]) -> Snapshot:
        """Return the digests that the first plan task stored."""
        return self._load_value("code-snapshot", snapshot_type)

    def save_cache_warning(self, cause: str, message: str) -> None:
        """Store `message`, unless another task has stored one for `cause`."""
        self._create_or_read(f"cache-warning-{cause.replace(' ', '-')}", message)

    def load_cache_warnings(self) -> list[str]:
        """Return the messages of `save_cache_warning`."""
        entries = self._list_entries(self.leases.get_run_directory(self.leases.lease), "cache-warning-")
        return [self._load_value(entry.name, str) for entry in entries]

    def delete_intermediates(self, stage_indexes: Sequence[int]) -> None:
        """Delete the files of stages whose consumers all have a stored summary."""
        # A job that took over before the last summary was stored still needs the files.
        if stage_indexes and self.leases.find_current_lease() == self.leases.lease:
            for stage_index in stage_indexes:
                self.store.delete_entry(FileInfo(self.get_staging_directory(stage_index), file_type="directory"))
                self.report_progress()

    def find_plan(self, stage_index: int) -> StoredPlan | None:
        """Return the stored plan of a stage, or None."""
        return self._find_value(f"plan-{stage_index}", StoredPlan)

    def load_plan(self, stage_index: int) -> StagePlan:
        """Return the plan of a stage, or raise `UsageError`."""
        if stored_plan := self.find_plan(stage_index):
            return stored_plan.plan
        raise UsageError(f"the job in {self.leases.output_directory} has no plan for stage {stage_index}")

    def save_manifest(self, manifest: Manifest) -> Manifest:
        """Store `manifest` unless an earlier attempt stored one, and return the stored manifest."""
        redacted_manifest = replace(manifest, completed_stages=omit_keys(manifest.completed_stages))
        return self._create_or_read("manifest", redacted_manifest)

    def find_manifest(self, lease: Lease | None = None) -> Manifest | None:
        """Return the manifest in the run of `lease` or of this job, or None if no commit has started."""
        return self._find_value("manifest", Manifest, lease)

    def find_started_commit(self) -> Manifest | None:
        """Return the first output's manifest if every output has one, so that only the job commit remains."""
        manifests = [
            self.get_output_checkpoints(leases.output_index).find_manifest() for leases in self.leases.all_outputs
        ]
        return manifests[0] if all(manifests) else None

    def save_bounds(self, stage: StageInfo, bounds: bytes) -> None:
        """Store the range partition bounds of `stage`, unless an earlier attempt did."""
        self._create_or_read(f"bounds-{stage.fingerprint}", bounds)

    def find_bounds(self, stage: StageInfo) -> bytes | None:
        """Return the range partition bounds of `stage`, or None."""
        return self._find_value(f"bounds-{stage.fingerprint}", bytes)

    def load_bounds(self, stage: StageInfo) -> bytes:
        """Return the range partition bounds of `stage`, or raise `ZmrError`."""
        bounds = self.find_bounds(stage)
        if bounds is None:
            raise ZmrError(f"the sampled bounds of this stage are missing from {self.leases.temporary_directory}")
        return bounds

    def save_code(self, encoded_package: bytes) -> None:
        """Store the job's code package for `zmr replay`."""
        self._create_or_read("code", encoded_package)

    def load_code(self) -> bytes:
        """Return the encoded code package, or empty bytes if none was stored."""
        return self._find_value("code", bytes) or b""

    def save_dependencies(self, stage_index: int, dependencies: list[Dependency]) -> None:
        """Store a batch of dependencies. It is named by its digest, so equal batches share one file."""
        data = msgspec.msgpack.encode(dependencies)
        path = self._get_path(f"dependencies-{stage_index}-{hashlib.sha256(data).hexdigest()[:32]}")
        if not self.store.stat_file(path):
            self.store.create_exclusive(path, data)

    def load_dependencies(self, lease: Lease, stage_index: int | None = None) -> list[Dependency]:
        """Return the merged dependencies of one stage, or of all, in the run of `lease`."""

        def load_batch(entry: FileInfo) -> list[Dependency]:
            self.report_progress()
            with self.store.open_file(entry.path) as file:
                return msgspec.msgpack.decode(file.read(), type=list[Dependency])

        prefix = "dependencies-" if stage_index is None else f"dependencies-{stage_index}-"
        entries = self._list_entries(self.leases.get_run_directory(lease), prefix)
        batches = self.store.map_concurrently(load_batch, entries)
        return merge_dependencies(dependency for batch in batches for dependency in batch)

    def save_fingerprint_key(self, key: bytes) -> None:
        """Store the key for the task that commits the job."""
        self._create_or_read("fingerprint-key", key)

    def load_fingerprint_key(self) -> bytes:
        """Return the key that the plan task stored."""
        return self._load_value("fingerprint-key", bytes)

    def _get_path(self, name: str, lease: Lease | None = None) -> str:
        return f"{self.leases.get_run_directory(lease or self.leases.lease)}/{name}"

    def _list_entries(self, directory: str, prefix: str) -> list[FileInfo]:
        return sorted(entry for entry in self.store.list_directory(directory) if entry.name.startswith(prefix))

    def _find_value[Value](self, name: str, value_type: type[Value], lease: Lease | None = None) -> Value | None:
        data = self.store.read_file(self._get_path(name, lease))
        return None if data is None else msgspec.msgpack.decode(data, type=value_type)

    def _load_value[Value](self, name: str, value_type: type[Value]) -> Value:
        value = self._find_value(name, value_type)
        if value is None:
            raise FileNotFoundError(self._get_path(name))
        return value

    def _replace_value(self, name: str, value: object) -> None:
        run_directory = self.leases.get_run_directory(self.leases.lease)
        self.store.write_file(f"{run_directory}/{name}", msgspec.msgpack.encode(value), run_directory)

    def _create_or_read[Value](self, name: str, value: Value) -> Value:
        if self.store.create_exclusive(self._get_path(name), msgspec.msgpack.encode(value)):
            return value
        return self._load_value(name, type(value))


def omit_keys(summaries: list[StageSummary]) -> list[StageSummary]:
    """Remove the largest keys: they are input data, which a reader of the output directory may not be allowed."""
    redacted_summaries = []
    for summary in summaries:
        warnings = omit_key_warnings(summary.warnings, [summary.report])
        redacted_summaries.append(replace(summary, report=replace(summary.report, heaviest_keys=[]), warnings=warnings))
    return redacted_summaries
