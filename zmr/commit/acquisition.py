"""Acquires the leases on a job's output directories, under the rules of `--overwrite` and `--resume`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from msgspec.structs import replace

from zmr.commit.checkpoints import CheckpointStore
from zmr.commit.checksums import verify_output
from zmr.commit.lease import FORMAT_VERSION, Lease, LeaseStore, generate_id, make_lease_lost_error
from zmr.commit.lease_heartbeat import LeaseHeartbeat
from zmr.commit.partition_overwrite import PartitionMerger
from zmr.commit.release import release_leases
from zmr.errors import FatalError, UsageError, ZmrError
from zmr.fingerprint.dependencies import decrypt_dependencies
from zmr.fingerprint.job_fingerprint import JobFingerprint, digest_value
from zmr.formats.hive_partitioning import HivePartitionedWriter
from zmr.protocol.liveness import get_host_id
from zmr.report import Report, merge_output_reports
from zmr.storage.base import TEMPORARY_DIRECTORY, describe_user_and_host
from zmr.storage.job_output import SKIPPED_FILE, SUCCESS_FILE, find_report

_MAX_ATTEMPTS = 10


class _ConflictError(Exception):
    """Another job changed an output directory during an attempt, which must be repeated."""


def acquire_leases(
    checkpoints: CheckpointStore,
    fingerprint: JobFingerprint,
    part_name_filters: Sequence[Callable[[str], bool]],
    partitioned_writers: Mapping[int, HivePartitionedWriter] = {},
) -> Report | None:
    """Acquire a lease on every output and return None, or return the report of committed outputs that can be reused.

    Each of `part_name_filters` returns whether the job may write a part with a given relative name to that output.
    `partitioned_writers` has the outputs in which the job replaces only the partitions that it writes, by index.
    """
    outputs: list[_LeaseAcquirer] = []
    has_written_lease = False
    for _ in range(_MAX_ATTEMPTS):
        try:
            outputs = [
                _LeaseAcquirer(checkpoints, fingerprint, index, is_part_name, partitioned_writers.get(index))
                for index, is_part_name in enumerate(part_name_filters)
            ]
            return _try_acquire_leases(outputs)
        except _ConflictError as error:
            directory = str(error)
            has_written_lease |= any(output.has_written_lease for output in outputs)
        except UsageError:
            if has_written_lease or any(output.has_written_lease for output in outputs):
                with suppress(OSError, ZmrError):
                    release_leases(checkpoints.leases, keep_work=False)
            raise
    reason = "the directory cannot be created, or other jobs keep changing it"
    raise ZmrError(f"{describe_user_and_host()} cannot write to {directory}: {reason}")


def _try_acquire_leases(outputs: list[_LeaseAcquirer]) -> Report | None:
    """Every output passes each step before any takes the next, so that a refusal changes none of them."""
    first_output = outputs[0]
    if first_output.is_committed:
        return merge_output_reports({output.directory: output.reuse_output() for output in outputs})
    # A work output is no reason to replace finished outputs: the client computes it when it needs it.
    user_outputs = [output for output in outputs if output is first_output or not output.is_work_output]
    if all(output.has_same_fingerprint() for output in user_outputs) and all(
        output.is_intact() for output in user_outputs
    ):
        return merge_output_reports({output.directory: output.reuse_output() for output in user_outputs})
    leases = [first_output.prepare_lease(None)]
    leases += [output.prepare_lease(leases[0]) for output in outputs[1:]]
    if leases[0].is_resumed and not all(lease.is_resumed for lease in leases) and first_output.has_manifest(leases[0]):
        # A manifest is final, so its output could differ from one whose upstream stages must now run again.
        run_id = generate_id()
        leases = [
            replace(lease, run_id=_derive_run_id(run_id, lease.output_index), is_resumed=False) for lease in leases
        ]
    for index, output in enumerate(outputs):
        try:
            output.create_directory()
        except UsageError:
            for previous_output, lease in zip(outputs[: index + 1], leases, strict=False):
                previous_output.delete_unused_directory(lease)
            raise
    for output, lease in zip(outputs, leases, strict=True):
        output.write_lease(lease)
    for output, lease in zip(outputs, leases, strict=True):
        output.start_run(lease)
    return None


def _derive_run_id(first_run_id: str, output_index: int) -> str:
    """Return the run id in one output. Its staged files belong to the checkpoints in the first output."""
    return digest_value((first_run_id, output_index)) if output_index else first_run_id


class _LeaseAcquirer:
    """One attempt to acquire the lease on one output directory, based on the state that it had at the start."""

    def __init__(
        self,
        job_checkpoints: CheckpointStore,
        job_fingerprint: JobFingerprint,
        output_index: int,
        is_part_name: Callable[[str], bool],
        partitioned_writer: HivePartitionedWriter | None,
    ) -> None:
        checkpoints = self._checkpoints = job_checkpoints.get_output_checkpoints(output_index)
        self._fingerprint, self._is_part_name = job_fingerprint.derive_for_output(output_index), is_part_name
        self.has_written_lease = False
        self.is_work_output = output_index in checkpoints.leases.spec.work_outputs
        self._leases, self._store = checkpoints.leases, checkpoints.store
        self._spec, self.directory = self._leases.spec, self._leases.output_directory
        self._partitioned_writer = partitioned_writer
        self._may_overwrite = self._spec.overwrite or partitioned_writer is not None
        with self._translate_errors():
            self._chain, self._report = self._leases.read_leases(), find_report(self.directory)
        self._has_lease = any(lease.is_held_by(self._spec) for lease in self._chain)
        self._has_started = any(lease.spec.id == self._spec.id for lease in self._chain)
        """Whether the job has acquired a lease, possibly before a restart of the master."""

    @property
    def is_committed(self) -> bool:
        """Whether this job has committed the output, so that this is a late attempt of its plan task."""
        return bool(self._report and self._report.id == self._spec.id)

    def has_same_fingerprint(self) -> bool:
        """Return whether the job resumes, and the directory has a committed output with the job's fingerprint."""
        if not (self._spec.resume and self._report) or self._has_started:
            return False
        with self._translate_errors():
            return not self._describe_changes(self._report)

    def is_intact(self) -> bool:
        """Return whether the committed files have their checksums. If not, raise unless the job may overwrite them."""
        assert self._report
        with self._translate_errors():
            try:
                verify_output(self.directory, self._report, self._checkpoints.report_progress)
            except UsageError as error:
                if self._may_overwrite:
                    return False
                raise UsageError(f"{error}. Add --overwrite to run the job again") from None
        return True

    def reuse_output(self) -> Report:
        """Return the committed report, and delete any temporary files that its job left."""
        with self._translate_errors():
            if not self._report:
                raise FileNotFoundError(SUCCESS_FILE)
            self._leases.clean_up_after_commit(self._report.id)
        return self._report

    def prepare_lease(self, first_lease: Lease | None) -> Lease:
        """Return the job's lease without writing it. `first_lease` is that of the first output, unless this is it."""
        if self._has_started and not self._has_lease:
            if not self._chain[-1].is_inherited_by(self._spec):
                raise make_lease_lost_error(self.directory, self._chain[-1])
            with self._translate_errors():
                return self._inherit_lease(self._chain[-1], first_lease)
        if not self._has_lease:
            self._reject_later_output()
            with self._translate_errors():
                previous_lease = self._chain[-1] if self._chain else self._leases.find_legacy_lease()
                return self._build_lease(previous_lease, self._report, first_lease)
        lease = self._chain[-1]
        if not lease.is_held_by(self._spec):
            raise make_lease_lost_error(self.directory, lease)
        if lease.fingerprint != self._fingerprint.text:
            raise FatalError(f"the input changed during planning, after the lease on {self.directory} was acquired")
        return lease

    def has_manifest(self, lease: Lease) -> bool:
        """Return whether the run that the unwritten `lease` would inherit has started its commit."""
        with self._translate_errors():
            return not self._has_lease and self._checkpoints.find_manifest(lease) is not None

    def create_directory(self) -> None:
        """Create `_temporary`, which shows whether the job may write to the directory."""
        if not self._chain:
            with self._translate_errors():
                self._store.make_staging_directory(self._leases.temporary_directory, parents=True)

    def delete_unused_directory(self, lease: Lease) -> None:
        """Undo `create_directory`."""
        with suppress(OSError):
            self._store.delete_if_empty(self._leases.temporary_directory)
            if lease.created_directory:
                self._store.delete_if_empty(self.directory)

    def write_lease(self, lease: Lease) -> None:
        """Append `lease` to the chain, unless an earlier attempt did."""
        if self._has_lease:
            return
        with self._translate_errors():
            self._leases.mark_job_alive()
            if not self._leases.append_lease(self._chain, lease):
                raise _ConflictError(self.directory)
            self.has_written_lease = True
            if not self._chain and find_report(self.directory) != self._report:  # Another job has committed meanwhile.
                with self._leases.open_fence(lease) as fence:
                    self._leases.release_lease(fence)
                raise _ConflictError(self.directory)

    def start_run(self, lease: Lease) -> None:
        """Delete the work of earlier runs that `lease` does not inherit, and create its run directory."""
        with self._translate_errors():
            if not self._leases.evict_previous_leases(lease):
                raise _ConflictError(self.directory)
            self._store.make_staging_directory(self._leases.get_run_directory(lease))
            self._leases.verify_lease()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:  # Another job is deleting `_temporary`.
            raise _ConflictError(self.directory) from None
        except OSError as error:
            message = f"{describe_user_and_host()} cannot write to {self.directory}"
            raise UsageError(f"{message}: {error.strerror or error}") from None

    def _build_lease(self, previous_lease: Lease | None, report: Report | None, first_lease: Lease | None) -> Lease:
        """Return the lease that succeeds `previous_lease`, or raise `UsageError` if the job may not write here."""
        spec, directory = self._spec, self.directory
        directory_info = self._store.get_file_info(directory)
        if directory_info and directory_info.file_type != "directory":
            raise UsageError(f"the output {directory} is a {directory_info.file_type}, not a directory")
        if previous_lease:
            if not LeaseHeartbeat(self._leases, previous_lease).wait_for_expiry(self._checkpoints.report_progress):
                suggestion = "wait for it, cancel it, or change --output"
                raise UsageError(f"job {previous_lease.spec.id} is writing to {directory}: {suggestion}")
        elif foreign_entries := self._leases.list_foreign_entries():
            raise make_foreign_file_error(foreign_entries[0].path)
        resumed_lease = None
        if spec.resume and (previous_run := previous_lease or report):
            changes = self._describe_changes(previous_run)
            if changes and not self._may_overwrite:
                raise UsageError(f"cannot resume the job in {directory}: {changes}. Add --overwrite to start a new run")
            resumed_lease = None if changes else previous_lease
        self._validate_contents(previous_lease, report)
        self._validate_partitions(previous_lease, report)
        lease = self._create_lease(previous_lease, first_lease, resumed_lease)
        return lease if previous_lease else replace(lease, created_directory=not directory_info)

    def _inherit_lease(self, previous_lease: Lease, first_lease: Lease | None) -> Lease:
        """Return the successor of the job's own `previous_lease`, which has already passed the checks of its flags."""
        # A commit that has started must complete. Otherwise the job starts again if one of its dependencies changed.
        can_resume = self._checkpoints.find_manifest(previous_lease) or not self._describe_changes(previous_lease)
        return self._create_lease(previous_lease, first_lease, previous_lease if can_resume else None)

    def _reject_later_output(self) -> None:
        """A job that waited for its master to restart must not replace what another cluster has written meanwhile."""
        spec, report = self._spec, self._report
        if spec.run_number and report and report.id != spec.id and report.started > spec.submitted_at:
            raise FatalError(f"job {report.id} wrote {self.directory} while the master of job {spec.id} was stopped")

    def _create_lease(
        self, previous_lease: Lease | None, first_lease: Lease | None, resumed_lease: Lease | None
    ) -> Lease:
        spec, output_index = self._spec, self._leases.output_index
        run_id, is_resumed = (resumed_lease.run_id, True) if resumed_lease else (generate_id(), False)
        if first_lease:
            run_id = _derive_run_id(first_lease.run_id, output_index)
            is_resumed = bool(previous_lease and previous_lease.run_id == run_id)
        return Lease(
            lease_id=generate_id(),
            spec=replace(spec, env={}, env_changes={}),
            run_id=run_id,
            is_resumed=is_resumed,
            fingerprint=self._fingerprint.text,
            output_index=output_index,
            created_directory=bool(previous_lease and previous_lease.created_directory),
            host_id=get_host_id(),
        )

    def _describe_changes(self, previous_run: Lease | Report) -> str:
        """Return why the output of an unfinished or a committed job cannot be reused, or "" if it can."""
        if isinstance(previous_run, Report):
            decrypt = partial(decrypt_dependencies, previous_run.dependencies, self._fingerprint.key, previous_run.id)
            return self._fingerprint.describe_changes(previous_run.fingerprint, decrypt)
        if path := self._checkpoints.find_corrupt_input(previous_run):
            return f"its tasks read {path} while that file had the wrong checksum"
        load_dependencies = partial(self._checkpoints.load_dependencies, previous_run)
        return self._fingerprint.describe_changes(previous_run.fingerprint, load_dependencies)

    def _validate_partitions(self, lease: Lease | None, report: Report | None) -> None:
        """Raise `UsageError` if the job cannot add partitions to the existing output."""
        if not self._partitioned_writer:
            return
        merger = PartitionMerger(self._leases, self._partitioned_writer, report, self._checkpoints.report_progress)
        merger.validate_format()
        # A new run would delete the staged files that complete the partitions of that commit.
        if lease and merger.has_interrupted_commit and not self._spec.overwrite and self._describe_changes(lease):
            raise UsageError(
                f"{self.directory} contains an interrupted commit, and the unfinished work of job {lease.spec.id}. "
                "To complete it, run the job again with --resume. "
                "To discard that work and write its partitions again, pass --overwrite with --overwrite-partitions"
            )

    def _validate_contents(self, lease: Lease | None, report: Report | None) -> None:
        """Raise `UsageError` if the job would replace a foreign file, or any output without a flag that allows it."""
        directory = self.directory
        entries = self._store.list_directory(directory)
        entries = [entry for entry in entries if entry.name != TEMPORARY_DIRECTORY or entry.file_type != "directory"]
        if not (self._may_overwrite or self._spec.resume):
            if lease and (lease.format_version != FORMAT_VERSION or self._checkpoints.has_completed_tasks(lease)):
                flags = "--overwrite to start a new run"
                if not self._describe_changes(lease):
                    flags = f"--resume to continue it, or {flags}"
                raise UsageError(f"{directory} contains the unfinished work of job {lease.spec.id}: add {flags}")
            if entries:
                raise UsageError(f"{directory} is not empty: add --overwrite to replace the output in it")
        replaceable_names = list_replaceable_names(self._leases, report)
        reserved_names = {SUCCESS_FILE, TEMPORARY_DIRECTORY}
        if (self._spec.skip_bad_records or self._spec.skip_bad_files) and not self._leases.output_index:
            reserved_names.add(SKIPPED_FILE)
        while entries:
            entry = entries.pop()
            name = entry.path.removeprefix(f"{directory}/")
            if name not in replaceable_names and (name in reserved_names or self._is_part_name(name)):
                raise make_foreign_file_error(entry.path)
            if entry.file_type == "directory" and "=" in entry.name and not entry.is_link:
                entries += self._store.list_directory(entry.path)


def list_replaceable_names(leases: LeaseStore, report: Report | None) -> set[str]:
    """Return the relative names that zmr wrote in an output directory, and may therefore delete or replace."""
    return leases.read_written_names() | (list_output_names(report) if report else set())


def list_output_names(report: Report) -> set[str]:
    """Return the relative names of all files of the output that `report` describes."""
    return {SUCCESS_FILE, *(file.name for file in report.files), *([SKIPPED_FILE] if report.skipped else [])}


def make_foreign_file_error(path: str) -> UsageError:
    """Return the error for an output `path` at which another program has created a file."""
    return UsageError(f"cannot write {path}: the file exists and was not created by zmr. Move it, or change --output")
