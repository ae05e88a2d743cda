"""Finds and stores the cache entries of one job in one task process. A failure of the cache never fails a task."""

import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import BinaryIO, NamedTuple

from msgspec.structs import replace

from zmr.cache.directory import CacheDirectory, CorruptEntryError, Entry, JobRecord, get_entry_path
from zmr.cache.snapshot import ALL_CODE, CodeSnapshot, digest_data
from zmr.commit.checkpoints import CheckpointStore, omit_keys
from zmr.commit.lease import generate_id
from zmr.errors import ZmrError
from zmr.fingerprint import dependencies
from zmr.fingerprint.dependencies import Dependency, DependencyType
from zmr.fingerprint.digests import ABSENT
from zmr.fingerprint.recorder import DependencyRecorder
from zmr.formats import get_writer
from zmr.graph.stage import StageSpec
from zmr.logs import escape_unprintable, print_to_stderr
from zmr.model.tasks import StagedFile, StageSummary, TaskMetrics
from zmr.storage.base import Upload

CORRUPT_ENTRY = "its cache entry is corrupt"


class CacheHit(NamedTuple):
    """An entry whose `dependencies` are unchanged."""

    key: str
    entry: Entry
    dependencies: list[Dependency]


class JobCache:
    """The cache of the job that `checkpoints` belongs to."""

    def __init__(self, checkpoints: CheckpointStore, recorder: DependencyRecorder) -> None:
        self._checkpoints, self.recorder, self._spec = checkpoints, recorder, checkpoints.leases.spec
        self._directory = CacheDirectory(self._spec.cache_directory)
        self._compute_digest = cache(recorder.digester.compute_digest)
        self._snapshot: CodeSnapshot | None = None
        self._failed_actions: set[str] = set()
        self.warnings: dict[str, str] = {}
        """By cause. `save_warnings` passes them on to the job's report."""
        with self.tolerate_errors("read"):
            self._directory.verify_permissions()

    @property
    def snapshot(self) -> CodeSnapshot:
        """The digests of the job's code, which the first plan task sets and the other tasks load."""
        self._snapshot = self._snapshot or self._checkpoints.load_code_snapshot(CodeSnapshot)
        return self._snapshot

    @snapshot.setter
    def snapshot(self, snapshot: CodeSnapshot) -> None:
        self._snapshot = snapshot

    @property
    def is_writable(self) -> bool:
        """Whether no access to the cache has failed in this process."""
        return not self._failed_actions

    @contextmanager
    def tolerate_errors(self, action: str) -> Iterator[None]:
        """Turn an error of the cache's store into a warning. `action` is "read" or "write to"."""
        try:
            yield
        except (OSError, ZmrError) as error:
            self._failed_actions.add(action)
            cause = getattr(error, "strerror", None) or error
            effect = "results were computed without it" if action == "read" else "new results were not stored"
            self._add_warning(action, f"cannot {action} the cache in {self._directory.path} ({cause}), so {effect}")

    def save_warnings(self) -> None:
        """Store this process's new warnings for the commit task."""
        while self.warnings:
            with suppress(OSError, ZmrError):  # The job has ended. The task's log has the warning too.
                self._checkpoints.save_cache_warning(*self.warnings.popitem())

    def mark_in_use(self, keys: Iterable[str]) -> None:
        """Protect the entries that have the same code as one of `keys` from pruning, until the job ends."""
        code_digests = sorted({key.partition("/")[0] for key in keys if key})
        if self.is_writable:
            with self.tolerate_errors("write to"):
                record = JobRecord(self._spec.id, self._spec.output, code_digests)
                self._directory.write_value(f"jobs/{self._spec.id}-{digest_data(code_digests)}", record)

    def list_entry_names(self, code_digest: str) -> list[str]:
        """Return the names of the entries for the code with `code_digest`."""
        if "read" not in self._failed_actions:
            with self.tolerate_errors("read"):
                return self._directory.list_names(f"entries/{code_digest}")
        return []

    def find_entry(self, key: str) -> CacheHit | str:
        """Return the valid entry with `key`. Otherwise return why it is invalid, or "" if there is none."""
        entry = None
        try:
            if "read" not in self._failed_actions:
                with self.tolerate_errors("read"):
                    entry = self._directory.read_value(get_entry_path(key), Entry)
        except CorruptEntryError as error:
            self._warn_about_corruption(error)
            return CORRUPT_ENTRY
        if not entry:
            return "the cache cannot be read" if "read" in self._failed_actions else ""
        observations = dependencies.decrypt_dependencies(entry.dependencies, key.encode(), entry.nonce)
        if observations is None:
            return CORRUPT_ENTRY
        if changes := [item for item in observations if self._get_current_digest(item) != item.digest]:
            return f"{dependencies.format_dependencies(changes)} changed"
        return CacheHit(key, entry, observations)

    def record_use(self, hit: CacheHit, stage_index: int) -> None:
        """Make the dependencies of `hit` those of a stage of this job, and update the entry's time of last use."""
        # A run's own observations have no digest for a definition, which only this class can compute.
        observations = [
            replace(item, digest="") if item.type is DependencyType.DEFINITION else item for item in hit.dependencies
        ]
        self._checkpoints.save_dependencies(stage_index, observations)
        self._write_entry(hit.key, replace(hit.entry, used_at=time.time()))

    def copy_data(self, staged: StagedFile, target: BinaryIO) -> bool:
        """Write the data file of `staged` to `target`, and return whether it was intact."""
        chunks = self._directory.read_data(staged, self._checkpoints.report_progress)
        try:
            while True:
                data: bytes | None = None
                with self.tolerate_errors("read"):  # Not the write, whose failure is that of the task.
                    data = next(chunks, b"")
                if not data:
                    return data is not None
                target.write(data)
        except CorruptEntryError as error:
            self._warn_about_corruption(error)
            return False

    def restore_file(self, stage_index: int, stage: StageSpec, staged: StagedFile, name: str) -> StagedFile | None:
        """Stage a copy of the cached file `staged` as the output `name` of a stage. Return None if it is corrupt."""
        readable, (directory, _, base_name) = get_writer(stage.sink).may_rewrite_files, name.rpartition("/")
        part = self._checkpoints.open_named_part(stage_index, "", readable=readable, output_index=stage.output_index)
        try:
            if self.copy_data(staged, part.create_file(base_name, directory)):
                return replace(part.finish_files(staged.file_metadata)[0], cache_path=staged.cache_path)
        except BaseException:
            part.abort_files()
            raise
        part.abort_files()
        return None

    def start_copy(self) -> DataUpload:
        """Start a new data file."""
        return DataUpload(self, self._directory, self._spec.id)

    def store_task(self, key: str, stage_index: int, metrics: TaskMetrics, files: Sequence[StagedFile]) -> None:
        """Store the output of a map task that this process has just run."""
        if not metrics.skipped:
            metrics = TaskMetrics(counters=metrics.counters, join_key_types=metrics.join_key_types)
            self._store_entry(key, stage_index, files, self.recorder.list_dependencies(), metrics=metrics)

    def store_stage(self, stage_index: int, summary: StageSummary) -> None:
        """Store the output of a complete stage, whose tasks have copied their files to the cache."""
        checkpoints, stored_plan = self._checkpoints, self._checkpoints.find_plan(stage_index)
        plan = stored_plan.plan if stored_plan else None
        if plan and plan.cache_key and plan.stage.fingerprint == summary.stage_fingerprint and not summary.skipped:
            observations = checkpoints.load_dependencies(checkpoints.leases.lease, stage_index)
            redacted_summary = replace(omit_keys([summary])[0], files=[], warnings=[])
            self._store_entry(plan.cache_key, stage_index, summary.files, observations, summary=redacted_summary)

    def _store_entry(
        self,
        key: str,
        stage_index: int,
        files: Sequence[StagedFile],
        observations: list[Dependency],
        *,
        summary: StageSummary | None = None,
        metrics: TaskMetrics | None = None,
    ) -> None:
        # No task observes a declared file, so only its present state shows that it did not change during the task.
        declared, compute_digest = self.snapshot.declared_dependencies, self.recorder.digester.compute_digest
        unverified = [item for item in declared if item.type in (DependencyType.DECLARED, DependencyType.FILE)]
        if any(compute_digest(item) != item.digest for item in unverified):
            return
        if all(staged.cache_path for staged in files):
            nonce, selected = generate_id(), self._select_dependencies([*declared, *observations])
            entry = Entry(
                job_name=self._spec.name,
                stage_index=stage_index,
                used_at=time.time(),
                files=[replace(staged, token="") for staged in files],
                summary=summary,
                metrics=metrics,
                dependencies=dependencies.encrypt_dependencies(selected, key.encode(), nonce),
                nonce=nonce,
            )
            self._write_entry(key, entry)

    def _select_dependencies(self, observations: list[Dependency]) -> list[Dependency]:
        """Drop the modules that the key covers by value, and add the digest of each definition."""
        selected, definitions = set(), self.snapshot.definitions
        all_code = Dependency(DependencyType.DEFINITION, ALL_CODE.encode(), definitions[ALL_CODE])
        for item in dependencies.merge_dependencies(observations):
            if item.type is DependencyType.DEFINITION:
                digest = definitions.get(os.fsdecode(item.name))
                selected.add(replace(item, digest=digest) if digest else all_code)
            elif item.type is not DependencyType.MODULE or item.digest == ABSENT:
                selected.add(item)
            elif item.name not in self.snapshot.covered_modules:  # It may use any value of the other modules.
                selected.update((item, all_code))
        return sorted(selected)

    def _get_current_digest(self, dependency: Dependency) -> str:
        if dependency.type is DependencyType.DEFINITION:
            return self.snapshot.definitions.get(os.fsdecode(dependency.name), ABSENT)
        return self._compute_digest(dependency)

    def _write_entry(self, key: str, entry: Entry) -> None:
        if self.is_writable:
            with self.tolerate_errors("write to"):
                self._directory.write_value(get_entry_path(key), entry)

    def _warn_about_corruption(self, error: CorruptEntryError) -> None:
        self._add_warning("corrupt", f"{self._directory.root}/{error} is missing or corrupt, so it was computed again")

    def _add_warning(self, cause: str, message: str) -> None:
        if cause not in self.warnings:
            self.warnings[cause] = escape_unprintable(message)
            print_to_stderr(f"zmr: {self.warnings[cause]}")


class DataUpload:
    """Writes one data file. After an error of the cache it discards the data, and `finish_copy` returns ""."""

    def __init__(self, job_cache: JobCache, directory: CacheDirectory, job_id: str) -> None:
        self._cache, self._store, self._path = job_cache, directory.store, ""
        self._upload: Upload | None = None
        if job_cache.is_writable:
            with job_cache.tolerate_errors("write to"):
                self._path, self._upload = directory.start_upload(job_id)

    def write(self, data: bytes | memoryview) -> None:
        """Append `data` to the file."""
        if self._upload and self._cache.is_writable:
            with self._cache.tolerate_errors("write to"):
                self._upload.write(data)

    def finish_copy(self) -> str:
        """Complete the file, and return its path in the cache."""
        if self._upload and self._cache.is_writable:
            with self._cache.tolerate_errors("write to"):
                self._store.commit_file(self._upload.finish_upload())
                self._upload = None
                return self._path
        self.abort_copy()
        return ""

    def abort_copy(self) -> None:
        """Delete the file, unless it is complete."""
        if self._upload:
            with suppress(OSError, ZmrError):
                self._upload.abort_upload()
            self._upload = None

    @property
    def sent_bytes(self) -> int:
        """The progress of `finish_copy`."""
        upload = self._upload
        return upload.sent_bytes if upload else 0
