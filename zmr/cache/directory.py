"""The files of a cache directory.

    _cache-v1/
        entries/CODE/NAME     an `Entry`. CODE is a digest of the code, and NAME one of the input
        data/JOB/RANDOM       a part file, or the pairs of a map task. Entries refer to these, and may share them
        jobs/JOB-DIGEST       a `JobRecord`, which protects entries from pruning while that job runs

A key is `CODE/SECRET`, or `CODE/SECRET-RANGE` for a map task. The name of its entry has only a digest of SECRET.
Files are replaced atomically, and each has a checksum. Nothing is locked: a lost or corrupt file is only a cache miss.
"""

import hashlib
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress

import msgspec
from isal.isal_zlib import crc32

from zmr.commit.lease import generate_id
from zmr.errors import FatalError
from zmr.model.tasks import StagedFile, StageSummary, TaskMetrics
from zmr.storage import get_store
from zmr.storage.base import Upload, get_parent
from zmr.storage.job_output import format_checksum

_VERSION_DIRECTORY = "_cache-v1"
"""With another format, zmr uses another name. The underscore hides it from the listing of an input directory."""
_CHECKSUM_BYTES = 16
COPY_BYTES = 1 << 20


class CorruptEntryError(Exception):
    """An entry or one of its data files is missing, truncated or altered."""


class Entry(msgspec.Struct, frozen=True, kw_only=True):
    """The output of one stage, or of one map task."""

    job_name: str
    stage_index: int
    used_at: float
    files: list[StagedFile]
    """Without tokens. Each has a `cache_path`."""
    summary: StageSummary | None
    """Only for a stage, and without its files."""
    metrics: TaskMetrics | None
    dependencies: str
    """Encrypted with the entry's key and `nonce`, as in `_SUCCESS`."""
    nonce: str


class JobRecord(msgspec.Struct, frozen=True):
    """The directories of `entries` that a job uses for as long as it holds the lease on `output_directory`."""

    job_id: str
    output_directory: str
    code_digests: list[str]


def get_entry_path(key: str) -> str:
    """Return the relative path of the entry with `key`."""
    code_digest, _, name = key.partition("/")
    secret, separator, file_range = name.partition("-")
    return f"entries/{code_digest}/{hashlib.sha256(secret.encode()).hexdigest()[:32]}{separator}{file_range}"


class CacheDirectory:
    """Reads and writes the files of the cache at `path`. Its methods take paths that are relative to `root`."""

    def __init__(self, path: str) -> None:
        self.path = path.rstrip("/")
        self.root = f"{self.path}/{_VERSION_DIRECTORY}"
        self.store = get_store(self.root).without_sync()
        self._created_directories: set[str] = set()

    def verify_permissions(self) -> None:
        """Raise `PermissionError` if a stranger controls a local cache. Its records may be pickles, which are code."""
        if "://" in self.root or not os.path.lexists(self.root):
            return
        status = os.stat(self.root)
        if status.st_mode & stat.S_IWOTH or (status.st_uid != os.geteuid() and not self._is_shared()):
            raise PermissionError(f"{self.root} belongs to another user, or all users may write to it")

    def read_value[Value](self, relative_path: str, value_type: type[Value]) -> Value | None:
        """Return the value that `write_value` stored, or None if there is none. Raise `CorruptEntryError` if bad."""
        data = self.store.read_file(f"{self.root}/{relative_path}")
        if data is None:
            return None
        if data[:_CHECKSUM_BYTES] != _compute_checksum(relative_path, data[_CHECKSUM_BYTES:]):
            raise CorruptEntryError(relative_path)
        try:
            return msgspec.msgpack.decode(data[_CHECKSUM_BYTES:], type=value_type)
        except msgspec.DecodeError as error:
            raise CorruptEntryError(relative_path) from error

    def write_value(self, relative_path: str, value: object) -> None:
        """Create or replace a file with `value`."""
        data, path = msgspec.msgpack.encode(value), f"{self.root}/{relative_path}"
        self._make_directory(get_parent(path))
        self.store.write_file(path, _compute_checksum(relative_path, data) + data, get_parent(path))

    def list_names(self, relative_path: str) -> list[str]:
        """Return the names in a directory."""
        return [entry.name for entry in self.store.list_directory(f"{self.root}/{relative_path}")]

    def start_upload(self, job_id: str) -> tuple[str, Upload]:
        """Start a data file of the job `job_id`, and return its relative path and its upload."""
        relative_path, directory = f"data/{job_id}/{generate_id()}", f"{self.root}/data/{job_id}"
        self._make_directory(directory)
        return relative_path, self.store.stage_file(f"{self.root}/{relative_path}", directory)

    def read_data(self, staged: StagedFile, report_progress: Callable[[], None]) -> Iterator[bytes]:
        """Yield the content of the data file of `staged`. Raise `CorruptEntryError` at the end if it is not intact."""
        checksum = size_bytes = 0
        try:
            with self.store.open_file(f"{self.root}/{staged.cache_path}") as stream:
                while data := stream.read(COPY_BYTES):
                    checksum, size_bytes = crc32(data, checksum), size_bytes + len(data)
                    report_progress()
                    yield data
        except (FileNotFoundError, FatalError) as error:  # A remote store raises the second if it is deleted midway.
            raise CorruptEntryError(staged.cache_path) from error
        if (size_bytes, format_checksum(checksum)) != (staged.file.size, staged.file.checksum):
            raise CorruptEntryError(staged.cache_path)

    def _is_shared(self) -> bool:
        return bool(os.stat(self.path).st_mode & stat.S_ISGID)

    def _make_directory(self, directory: str) -> None:
        if directory in self._created_directories:
            return
        if "://" not in self.root and not os.path.isdir(self.root):
            # Entries hold the records of inputs and outputs, whose own permissions do not apply here.
            os.makedirs(self.path, exist_ok=True)
            with suppress(FileExistsError):
                os.mkdir(self.root, 0o700)
                if self._is_shared():
                    os.chmod(self.root, stat.S_ISGID | 0o770)
            self.verify_permissions()
        self.store.make_staging_directory(directory, parents=True)
        self._created_directories.add(directory)


def _compute_checksum(relative_path: str, data: bytes) -> bytes:
    return hashlib.sha256(relative_path.encode() + data).digest()[:_CHECKSUM_BYTES]
