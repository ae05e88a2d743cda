"""The master's state directory: an SQLite database of the unfinished jobs and the final reports.

Each method is one durable transaction. Each stored value has a checksum, since SQLite verifies only its own structure.
"""

import os
import socket
import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

import msgspec

from zmr.config import MasterSettings
from zmr.errors import UsageError
from zmr.master.stored_jobs import DurableJobState, RestoreJobs, StoredJob
from zmr.model.jobs import JobSpec
from zmr.protocol.addresses import split_address
from zmr.report import Failure, Report
from zmr.units import MB
from zmr.version import VERSION

SCHEMA_VERSION = 1
DATABASE_NAME = "jobs.sqlite"
MAX_STORED_REPORTS = 10_000
MAX_STORED_REPORT_BYTES = 256 * MB
_CHECKSUM_BYTES = 4

# A submission may contain secrets, so its deletion must leave no copy in a free page or in the journal.
_PRAGMAS = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = TRUNCATE;
PRAGMA synchronous = FULL;
PRAGMA secure_delete = ON;
"""
# `jobs` is separate from `submissions`, because an update rewrites the entire row.
_SCHEMA = f"""
PRAGMA auto_vacuum = FULL;
BEGIN;
CREATE TABLE submissions (id TEXT PRIMARY KEY, zmr_version TEXT, spec BLOB, code BLOB);
CREATE TABLE jobs (id TEXT PRIMARY KEY, restart_count INTEGER DEFAULT 0, shutdown_count INTEGER DEFAULT 0, state BLOB);
CREATE TABLE reports (sequence INTEGER PRIMARY KEY, id TEXT UNIQUE, size_bytes INTEGER, report BLOB);
CREATE INDEX report_sizes ON reports (size_bytes);
PRAGMA user_version = {SCHEMA_VERSION};
COMMIT;
"""


class StateDirectoryError(UsageError):
    """The state directory is full, read-only, corrupt or in use."""


class _JobIdentity(msgspec.Struct):
    """The fields of `JobSpec` that every version of zmr has."""

    id: str
    name: str
    user: str
    output: str


def get_state_directory(settings: MasterSettings) -> Path | None:
    """Return the configured or the default directory. A master on a random port has no default."""
    if settings.state_directory:
        return Path(settings.state_directory).expanduser().absolute()
    host, port = split_address(settings.listen)
    if not port:
        return None
    root = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"))
    # Several machines may share a home directory, and all listen on 0.0.0.0.
    return root / "zmr" / quote(f"master-{socket.gethostname()}-{host}-{port}", safe="")


class JobStore:
    """The database in `directory`, locked until `close`. Every method raises `StateDirectoryError` if it fails."""

    def __init__(self, directory: Path) -> None:
        self.directory, self._path = directory, directory / DATABASE_NAME
        with self._translate_errors():
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._path.touch(mode=0o600)
            for path in directory.glob(f"{DATABASE_NAME}*"):  # Kubernetes adds group access when it mounts a volume.
                path.chmod(0o600)
            self._database = sqlite3.connect(self._path, timeout=0)
            try:
                self._prepare_database()
            except BaseException:
                self._database.close()
                raise

    def load_jobs(self, report_count: int) -> RestoreJobs:
        """Count a restart for each unfinished job. Return those jobs and the last `report_count` final reports."""
        with self._open_transaction() as database:
            query = "SELECT id, report FROM reports ORDER BY sequence DESC LIMIT ?"
            report_rows = database.execute(query, [report_count]).fetchall()
            reports = {job_id: _decode_value(data, Report) for job_id, data in reversed(report_rows)}
            database.execute("UPDATE jobs SET restart_count = restart_count + 1")
        # The count is durable before the jobs are read, since their size may be what crashes the master.
        with self._open_transaction() as database:
            columns = "zmr_version, spec, code, state, restart_count, shutdown_count"
            rows = database.execute(f"SELECT {columns} FROM jobs LEFT JOIN submissions USING (id) ORDER BY jobs.rowid")
            return RestoreJobs(reports, [_decode_job(*row) for row in rows])

    def save_submission(self, spec: JobSpec, code: bytes) -> None:
        """Add an unfinished job."""
        with self._open_transaction() as database:
            row = spec.id, VERSION, _encode_value(spec), _encode_value(code)
            database.execute("INSERT OR REPLACE INTO submissions VALUES (?, ?, ?, ?)", row)
            job_row = spec.id, _encode_value(DurableJobState())
            database.execute("INSERT OR REPLACE INTO jobs (id, state) VALUES (?, ?)", job_row)

    def save_job_state(self, job_id: str, state: DurableJobState) -> None:
        """Replace the state of an unfinished job."""
        with self._open_transaction() as database:
            database.execute("UPDATE jobs SET state = ? WHERE id = ?", (_encode_value(state), job_id))

    def save_final_report(self, job_id: str, report: Report) -> None:
        """Replace the submission of a job with `report`, and delete the oldest reports beyond the limits."""
        data = _encode_value(report)
        with self._open_transaction() as database:
            database.execute("DELETE FROM submissions WHERE id = ?", [job_id])
            database.execute("DELETE FROM jobs WHERE id = ?", [job_id])
            database.execute("INSERT OR REPLACE INTO reports VALUES (NULL, ?, ?, ?)", (job_id, len(data), data))
            while True:
                row_count, size_bytes = database.execute("SELECT count(*), sum(size_bytes) FROM reports").fetchone()
                if row_count == 1 or (row_count <= MAX_STORED_REPORTS and size_bytes <= MAX_STORED_REPORT_BYTES):
                    return
                database.execute("DELETE FROM reports WHERE sequence = (SELECT min(sequence) FROM reports)")

    def find_final_report(self, job_id: str) -> Report | None:
        """Return the stored report of a finished job, or None."""
        with self._open_transaction() as database:
            row = database.execute("SELECT report FROM reports WHERE id = ?", [job_id]).fetchone()
            return _decode_value(row[0], Report) if row else None

    def record_shutdown(self) -> None:
        """Record that this master exits normally, so that the next restart does not count as a crash."""
        with self._open_transaction() as database:
            database.execute("UPDATE jobs SET shutdown_count = shutdown_count + 1")

    def close(self) -> None:
        """Release the database."""
        self._database.close()

    def _prepare_database(self) -> None:
        database = self._database
        database.executescript(_PRAGMAS)
        [version] = database.execute("PRAGMA user_version").fetchone()
        if not version and not database.execute("SELECT 1 FROM sqlite_schema").fetchone():
            database.executescript(_SCHEMA)
        elif version != SCHEMA_VERSION:
            raise StateDirectoryError(
                f"{self._path} has schema version {version}, and zmr {VERSION} reads version {SCHEMA_VERSION}. "
                "Run the version of zmr that wrote it, or set another state-directory"
            )
        database.execute(f"PRAGMA user_version = {SCHEMA_VERSION}")  # A write takes the lock, or fails now.
        if (result := database.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise sqlite3.DatabaseError(" ".join(result.split()))

    @contextmanager
    def _open_transaction(self) -> Iterator[sqlite3.Connection]:
        with self._translate_errors(), self._database:
            yield self._database

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.OperationalError, sqlite3.DataError) as error:
            reason = getattr(error, "strerror", None) or str(error)
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
                reason = "another master is using it"
            raise StateDirectoryError(f"the master cannot use its state-directory {self.directory}: {reason}") from None
        except (sqlite3.DatabaseError, msgspec.DecodeError, UnicodeDecodeError) as error:
            raise StateDirectoryError(
                f"{self._path} is corrupt: {error}. Move it away to start the master without its jobs and history, "
                "and for each unfinished job, submit the job again with --resume"
            ) from None


def _encode_value(value: object) -> bytearray:
    data = bytearray(_CHECKSUM_BYTES)
    msgspec.msgpack.Encoder().encode_into(value, data, _CHECKSUM_BYTES)
    data[:_CHECKSUM_BYTES] = _compute_checksum(data)
    return data


def _decode_value[Value](data: object, value_type: type[Value]) -> Value:
    if not isinstance(data, bytes) or data[:_CHECKSUM_BYTES] != _compute_checksum(data):
        raise msgspec.DecodeError(f"a stored {value_type.__name__} value has the wrong checksum")
    return msgspec.msgpack.decode(memoryview(data)[_CHECKSUM_BYTES:], type=value_type)


def _compute_checksum(data: bytes | bytearray) -> bytes:
    return zlib.crc32(memoryview(data)[_CHECKSUM_BYTES:]).to_bytes(_CHECKSUM_BYTES)


def _decode_job(
    zmr_version: str, spec_data: bytes, code_data: bytes, state_data: bytes, restart_count: int, shutdown_count: int
) -> StoredJob:
    state = _decode_value(state_data, DurableJobState)
    if zmr_version != VERSION:
        spec = JobSpec(inputs=(), **msgspec.structs.asdict(_decode_value(spec_data, _JobIdentity)))
        message = f"job {spec.id} was submitted with zmr {zmr_version}, and the master has restarted with {VERSION}"
        return StoredJob(spec, b"", state, failure=Failure(message, advice="Submit the job again with --resume"))
    spec = msgspec.structs.replace(_decode_value(spec_data, JobSpec), run_number=restart_count)
    return StoredJob(spec, _decode_value(code_data, bytes), state, restart_count - shutdown_count)
