"""The lease on an output directory, and the fences that stop every job but its holder from changing the directory.

    _temporary/
        lease                 the first job to acquire the directory
        lease-after-ID        the job that took over from the lease with that id
        ended-ID              the job of that lease has ended
        run-ID/               the plans and files of one run, which a resumed job inherits
        fence-ID-RANDOM/      the staging directory of one commit or cleanup attempt
        written-RANDOM        the names outside `_temporary` that zmr wrote, recorded before `_SUCCESS` is deleted
        previous-success      a copy of the deleted `_SUCCESS`, for `zmr.commit.partition_overwrite`
        owner, owner-after-ID the lease chain of zmr 0.1, which a new chain supersedes

The current lease is the end of the chain that starts at `lease`. Each link is written by exclusive create, so one of
any two competing jobs succeeds. Every name but `lease` is random, so a process that resumes after a pause cannot
mistake a later job's files for its own. All changes outside `_temporary`, and the deletion of `lease`, go through a
fence, and fail once that fence has been deleted.

A job has a separate lease on each of its outputs.
"""

import re
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property

import msgspec

from zmr.errors import FatalError, UsageError, WorkerEnvironmentError, ZmrError
from zmr.model.jobs import JobSpec
from zmr.protocol.liveness import create_liveness_marker, get_host_id
from zmr.report import Report
from zmr.storage import get_store
from zmr.storage.base import TEMPORARY_DIRECTORY, TEMPORARY_PREFIX, FileInfo, describe_user_and_host
from zmr.storage.job_output import find_report

FORMAT_VERSION = 5
"""The version of all files under `_temporary`. Increase it when the name or the fields of one change."""

_CHAIN_HEAD = "lease"
_LEGACY_CHAIN_HEAD = "owner"
_REPLACED_REPORT = "previous-success"
_ID_PREFIXES = "lease-after|owner-after|ended|run|fence|written"
_ZMR_ENTRY = re.compile(rf"lease|owner|{_REPLACED_REPORT}|({_ID_PREFIXES})-[0-9a-f-]+|{re.escape(TEMPORARY_PREFIX)}.*")
_MAX_CLEANUP_ATTEMPTS = 5


class _LeaseHeader(msgspec.Struct, frozen=True):
    """The fields that suffice to take over a directory of any format version."""

    format_version: int = 1
    lease_id: str = ""
    run_id: str = ""
    legacy_lease_id: str = msgspec.field(name="key", default="")


class Lease(msgspec.Struct, frozen=True, kw_only=True):
    """One job's exclusive right to write an output directory."""

    format_version: int = FORMAT_VERSION
    lease_id: str
    spec: JobSpec
    """Without its `env`, which may contain secrets."""
    run_id: str
    is_resumed: bool = False
    fingerprint: str = ""
    output_index: int = 0
    created_directory: bool = False
    host_id: str = ""
    """The host that acquired the lease. See `zmr.commit.lease_heartbeat`."""

    def is_held_by(self, spec: JobSpec) -> bool:
        """Return whether this is the lease of `spec`. After each restart of the master, a job acquires a new one."""
        return (self.spec.id, self.spec.run_number) == (spec.id, spec.run_number)

    def is_inherited_by(self, spec: JobSpec) -> bool:
        """Return whether the job `spec` acquired this lease before a restart of the master."""
        return self.spec.id == spec.id and self.spec.run_number < spec.run_number


def _decode_lease(data: bytes) -> Lease:
    """Decode a lease file. Another format version yields a lease whose fingerprint matches no job."""
    header = msgspec.json.decode(data, type=_LeaseHeader)
    if header.format_version == FORMAT_VERSION:
        return msgspec.json.decode(data, type=Lease)
    spec = JobSpec(id="(from another zmr version)", name="", inputs=(), output="")
    lease_id = header.lease_id or header.legacy_lease_id
    return Lease(format_version=header.format_version, lease_id=lease_id, spec=spec, run_id=header.run_id)


def generate_id() -> str:
    """Return 16 random hex digits."""
    return secrets.token_hex(8)


class LeaseStore:
    """The lease chain and the fences in the `_temporary` directory of one output directory."""

    def __init__(self, output_directory: str) -> None:
        self.output_directory = output_directory.rstrip("/")
        self.store = get_store(self.output_directory)
        self.temporary_directory = f"{self.output_directory}/{TEMPORARY_DIRECTORY}"
        self._head_path = f"{self.temporary_directory}/{_CHAIN_HEAD}"

    def read_leases(self, head: str = _CHAIN_HEAD) -> list[Lease]:
        """Return the chain that starts at the file `head`. The last lease is the current one."""
        chain: list[Lease] = []
        name = head
        while (data := self.store.read_file(f"{self.temporary_directory}/{name}")) is not None:
            chain.append(_decode_lease(data))
            name = f"{head}-after-{chain[-1].lease_id}"
        return chain

    def find_current_lease(self) -> Lease | None:
        """Return the current lease, which may be that of a zmr 0.1 job."""
        chain = self.read_leases()
        return chain[-1] if chain else self.find_legacy_lease()

    def find_legacy_lease(self) -> Lease | None:
        """Return the last lease that zmr 0.1 wrote, unless a later job has evicted it."""
        return next(reversed(self.read_leases(_LEGACY_CHAIN_HEAD)), None)

    def get_run_directory(self, lease: Lease) -> str:
        """Return the directory of the checkpoints and staged files of `lease`."""
        return f"{self.temporary_directory}/run-{lease.run_id}"

    def get_distributed_marker_path(self, lease: Lease) -> str:
        """Return the file that exists if the job of `lease` has run tasks on a host other than `lease.host_id`."""
        return f"{self.get_run_directory(lease)}/distributed-{lease.lease_id}"

    def has_ended(self, lease: Lease) -> bool:
        """Return whether `end_lease` was called for `lease`."""
        return bool(self.store.stat_file(f"{self.temporary_directory}/ended-{lease.lease_id}"))

    def end_lease(self, lease: Lease) -> None:
        """Record that the job of `lease` has ended, so that another job may take over without waiting."""
        self.store.create_exclusive(f"{self.temporary_directory}/ended-{lease.lease_id}", b"")

    def list_foreign_entries(self) -> list[FileInfo]:
        """Return the entries of `_temporary` that zmr did not create. Hadoop and Spark use that directory too."""
        entries = self.store.list_directory(self.temporary_directory)
        return [entry for entry in entries if not _ZMR_ENTRY.fullmatch(entry.name)]

    def append_lease(self, chain: list[Lease], lease: Lease) -> bool:
        """Try to make `lease` the successor of `chain`, and return whether that succeeded."""
        path = f"{self._head_path}-after-{chain[-1].lease_id}" if chain else self._head_path
        if not self.store.create_exclusive(path, msgspec.json.encode(lease)):
            return False
        if chain and lease not in self.read_leases():  # The chain was deleted, so the new link is unreachable.
            self.store.delete_entry(FileInfo(path))
            self.store.delete_if_empty(self.temporary_directory)
            return False
        return True

    def evict_previous_leases(self, lease: Lease) -> bool:
        """Delete the fences and runs of earlier leases. Return False if `lease` is not the current lease."""
        entries = self._list_entries()  # Listed before the check, so that none can belong to a later lease.
        if self.find_current_lease() != lease:
            return False
        current_prefixes = (f"fence-{lease.lease_id}", f"run-{lease.run_id}")
        for prefix in ("fence-", _LEGACY_CHAIN_HEAD, "run-"):
            for entry in entries:
                if entry.name.startswith(prefix) and not entry.name.startswith(current_prefixes):
                    self.store.delete_entry(entry)
        # The previous job may have deleted the head of the chain just before its fence was deleted.
        return self.find_current_lease() == lease

    @contextmanager
    def open_fence(self, lease: Lease) -> Iterator[str]:
        """Yield a staging directory that is deleted when another fence is opened or another job takes over."""
        fence = FileInfo(f"{self.temporary_directory}/fence-{lease.lease_id}-{generate_id()}", file_type="directory")
        self.store.make_staging_directory(fence.path)
        try:
            fences = self._list_entries("fence-")
            if self.find_current_lease() != lease:
                raise FileNotFoundError(self._head_path)
            for entry in fences:
                if entry.path != fence.path:
                    self.store.delete_entry(entry)
            yield fence.path
        finally:
            self.store.delete_entry(fence)
            self.store.delete_if_empty(self.temporary_directory)

    def read_written_names(self) -> set[str]:
        """Return the output names that unfinished commit attempts have found or may have created."""
        contents = (self.store.read_file(entry.path) for entry in self._list_entries("written-"))
        return {name for data in contents if data for name in msgspec.json.decode(data, type=list[str])}

    def record_written_names(self, names: set[str], fence: str) -> None:
        """Durably add `names` to the result of `read_written_names`."""
        path = f"{self.temporary_directory}/written-{generate_id()}"
        self.store.write_file(path, msgspec.json.encode(sorted(names)), fence)
        self.store.sync_directory(self.temporary_directory)

    def save_replaced_report(self, report: Report, fence: str) -> None:
        """Store the content of a `_SUCCESS` that is about to be deleted. `record_written_names` makes it durable."""
        self.store.write_file(f"{self.temporary_directory}/{_REPLACED_REPORT}", report.to_json(), fence)

    def find_replaced_report(self) -> Report | None:
        """Return the report of the last `save_replaced_report`, or None."""
        return find_report(self.temporary_directory, _REPLACED_REPORT)

    def release_lease(self, fence: str) -> None:
        """Delete the lease chain through `fence`, and then the rest of `_temporary`."""
        self.store.delete_if_fenced(self._head_path, fence)
        self._delete_unleased_entries()

    def clean_up_after_commit(self, job_id: str) -> None:
        """Delete the temporary files of the job `job_id`, whose commit task died after it wrote `_SUCCESS`."""
        lease = self.find_current_lease()
        if lease and lease.spec.id == job_id:
            with suppress(FileNotFoundError), self.open_fence(lease) as fence:
                self.release_lease(fence)
        self._delete_unleased_entries()

    def _delete_unleased_entries(self) -> None:
        """Delete `_temporary`, unless a job holds a lease."""
        for _ in range(_MAX_CLEANUP_ATTEMPTS):
            entries = self._list_entries()
            if self.find_current_lease():
                return
            for entry in sorted(entries):
                if entry.name != _CHAIN_HEAD:
                    self.store.delete_entry(entry)
            self.store.delete_if_empty(self.temporary_directory)
            if not entries or not self.store.get_file_info(self.temporary_directory):
                return

    def _list_entries(self, prefix: str = "") -> list[FileInfo]:
        entries = self.store.list_directory(self.temporary_directory)
        return [entry for entry in entries if entry.name.startswith(prefix) and _ZMR_ENTRY.fullmatch(entry.name)]


class LeaseManager(LeaseStore):
    """The lease store of one output of the job `spec`, which verifies in each process that the job holds the lease."""

    def __init__(self, spec: JobSpec, output_index: int = 0) -> None:
        super().__init__(spec.outputs[output_index])
        self.spec, self.output_index = spec, output_index
        # A power failure would also end the client, which is the only reader of a work output.
        if spec.is_single_host and output_index in spec.work_outputs:
            self.store = self.store.without_sync()
        self._liveness_marker: socket.socket | None = None
        self._verified_lease: Lease | None = None

    @property
    def lease(self) -> Lease:
        """The job's verified lease."""
        self.verify_lease()
        if not self._verified_lease:
            raise ZmrError(f"the job has already committed {self.output_directory}")
        return self._verified_lease

    @cached_property
    def all_outputs(self) -> list[LeaseManager]:
        """The manager of each of the job's outputs, including this one."""
        indexes = range(len(self.spec.outputs))
        return [self if index == self.output_index else LeaseManager(self.spec, index) for index in indexes]

    def verify_all_leases(self) -> None:
        """Call `verify_lease` for each of the job's outputs."""
        for leases in self.all_outputs:
            leases.verify_lease()

    def verify_lease(self) -> None:
        """Check that the job holds the lease or has committed, and signal to other jobs that it is alive."""
        if self._verified_lease:
            return
        try:
            chain = self.read_leases()
            if chain and chain[-1].is_held_by(self.spec):
                self.mark_job_alive()
                marker_path = self.get_distributed_marker_path(chain[-1])
                if get_host_id() != chain[-1].host_id and not self.store.stat_file(marker_path):
                    self.store.create_exclusive(marker_path, b"")
                self._verified_lease = chain[-1]
                return
            if self.find_committed_report():
                return
        except FileNotFoundError:
            chain = []
        except OSError as error:
            message = f"{describe_user_and_host()} cannot use the output directory {self.output_directory}"
            raise WorkerEnvironmentError(f"{message}: {error.strerror or error}") from None
        if any(lease.is_held_by(self.spec) for lease in chain):
            raise make_lease_lost_error(self.output_directory, chain[-1])
        message = f"{describe_user_and_host()} does not see this job's output directory {self.output_directory}"
        raise WorkerEnvironmentError(f"{message}: it was deleted, or is not on storage that all workers share")

    def mark_job_alive(self) -> None:
        """Signal to other jobs on this host that the job is alive, until `close` or the end of this process."""
        self._liveness_marker = self._liveness_marker or create_liveness_marker(self.spec)

    def close(self) -> None:
        """Remove the liveness markers of all outputs. The next use of a lease verifies it again."""
        for leases in self.all_outputs:
            if leases._liveness_marker:
                leases._liveness_marker.close()
            leases._verified_lease = leases._liveness_marker = None

    def find_committed_report(self) -> Report | None:
        """Return the report in `_SUCCESS` if this job wrote it."""
        report = find_report(self.output_directory)
        return report if report and report.id == self.spec.id else None


def make_lease_lost_error(output_directory: str, successor: Lease) -> FatalError:
    """Return the error for a job whose lease was superseded by `successor`."""
    return FatalError(f"job {successor.spec.id} has taken over the output directory {output_directory}")


def load_spec(output_directory: str) -> JobSpec:
    """Return the spec, without `env`, of the unfinished job in `output_directory`."""
    try:
        lease = LeaseStore(output_directory).find_current_lease()
    except PermissionError:
        message = f"{describe_user_and_host()} may not read the job in {output_directory}"
        raise UsageError(f"{message}: only its workers' user and group may") from None
    if not lease:
        raise UsageError(f"{output_directory} contains no unfinished job")
    if lease.format_version != FORMAT_VERSION:
        raise UsageError(f"the unfinished job in {output_directory} was run by another version of zmr")
    if lease.output_index:
        raise UsageError(f"the job in {output_directory} keeps its state in its first output: use {lease.spec.output}")
    return msgspec.structs.replace(lease.spec, output=output_directory)
