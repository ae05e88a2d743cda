"""Lists the entries of a cache directory, and deletes those that were used least recently."""

import math
import time
from collections import Counter
from typing import NamedTuple

from zmr.cache.directory import CacheDirectory, CorruptEntryError, Entry, JobRecord
from zmr.commit.lease import LeaseStore
from zmr.commit.lease_heartbeat import LeaseHeartbeat
from zmr.errors import ZmrError
from zmr.storage.base import FileInfo, get_parent


class EntryStatus(NamedTuple):
    """One file in `entries`."""

    path: str
    """Relative to the cache's root."""
    entry: Entry | None
    """None if the file is corrupt, or is still being written."""
    is_in_use: bool

    @property
    def data_sizes(self) -> dict[str, int]:
        """The size in bytes of each data file, by relative path."""
        return {staged.cache_path: staged.file.size for staged in self.entry.files} if self.entry else {}


class PruneResult(NamedTuple):
    """What `CacheInventory.prune_entries` deleted and kept."""

    deleted_count: int
    deleted_bytes: int
    kept_count: int
    kept_bytes: int
    in_use_count: int


class CacheInventory:
    """The files that `directory` has now."""

    def __init__(self, directory: CacheDirectory) -> None:
        self._directory, self._store = directory, directory.store
        self._running_jobs: set[str] = set()
        self._used_directories: set[str] = set()
        self._finished_records: set[str] = set()
        # Jobs may start and end during the listing.
        self._read_job_records()
        self._files = self._list_files("data") | self._list_files("entries")
        paths = [path for path in self._files if path.startswith("entries/")]
        entries = list(self._store.map_concurrently(lambda path: self._read_value(path, Entry), paths))
        self._read_job_records()
        statuses = (
            EntryStatus(path, entry, get_parent(path) in self._used_directories)
            for path, entry in zip(paths, entries, strict=True)
        )
        self.entries = sorted(statuses, key=lambda status: status.entry.used_at if status.entry else 0)
        """From least to most recently used."""

    @property
    def size_bytes(self) -> int:
        """The total size of the files."""
        return sum(file.size for file in self._files.values())

    def prune_entries(self, max_bytes: float = math.inf, max_age_seconds: float = math.inf) -> PruneResult:
        """Delete corrupt entries and unreferenced data, and then entries that are not in use until both limits hold."""
        reference_counts = Counter(path for status in self.entries for path in status.data_sizes)
        kept_files, kept_bytes, deleted_count = dict(self._files), self.size_bytes, 0

        def release_file(path: str) -> int:
            is_kept = reference_counts[path] or get_parent(path) in self._used_directories or path not in kept_files
            return 0 if is_kept else kept_files.pop(path).size

        kept_bytes -= sum(release_file(path) for path in self._files if path.startswith("data/"))
        min_used_at = time.time() - max_age_seconds
        for status in self.entries:
            is_obsolete = not status.entry or status.entry.used_at < min_used_at or kept_bytes > max_bytes
            if is_obsolete and not status.is_in_use:
                reference_counts.subtract(status.data_sizes.keys())
                kept_bytes -= sum(map(release_file, (status.path, *status.data_sizes)))
                deleted_count += 1
        self._delete_files(self._files.keys() - kept_files.keys())
        in_use_count = sum(status.is_in_use for status in self.entries)
        kept_count = len(self.entries) - deleted_count
        return PruneResult(deleted_count, self.size_bytes - kept_bytes, kept_count, kept_bytes, in_use_count)

    def _delete_files(self, paths: set[str]) -> None:
        root, store = self._directory.root, self._store
        for prefix in ("entries/", "data/", "jobs/"):  # In this order, no remaining entry lacks its data.
            files = [FileInfo(f"{root}/{path}") for path in paths | self._finished_records if path.startswith(prefix)]
            list(store.map_concurrently(store.delete_entry, files))
        for directory in set(map(get_parent, paths)):
            store.delete_if_empty(f"{root}/{directory}")

    def _list_files(self, name: str) -> dict[str, FileInfo]:
        root = self._directory.root
        directories = [entry.path for entry in self._store.list_directory(f"{root}/{name}")]
        listings = self._store.map_concurrently(self._store.list_directory, directories)
        return {file.path.removeprefix(f"{root}/"): file for listing in listings for file in listing}

    def _read_value[Value](self, path: str, value_type: type[Value]) -> Value | None:
        try:
            return self._directory.read_value(path, value_type)
        except CorruptEntryError:
            return None

    def _read_job_records(self) -> None:
        for path in {f"jobs/{name}" for name in self._directory.list_names("jobs")} - self._finished_records:
            record = self._read_value(path, JobRecord)
            if record and (record.job_id in self._running_jobs or _is_job_running(record)):
                self._running_jobs.add(record.job_id)
                self._used_directories.add(f"data/{record.job_id}")
                self._used_directories.update(f"entries/{digest}" for digest in record.code_digests)
            elif not path.startswith("jobs/."):  # A job is about to rename such a temporary file.
                self._finished_records.add(path)


def _is_job_running(record: JobRecord) -> bool:
    """If the job ran on other hosts and was killed, this waits for its lease to expire."""
    try:
        leases = LeaseStore(record.output_directory)
        lease = leases.find_current_lease()
        if not lease or lease.spec.id != record.job_id:
            return False
        return not LeaseHeartbeat(leases, lease).wait_for_expiry(lambda: None)
    except OSError, ZmrError:  # It may be the job of another user.
        return True
