"""A worker's local disk. Several workers may share one scratch directory.

    worker-XXXX/   the fetched data, job code, spills and task logs of one worker; deleted when the worker stops
    maps-STAGE/    the map outputs of one stage; retained for --resume if the job does not finish

A worker holds a shared lock on each directory that it uses, so that cleanup can detect the abandoned ones.
"""

import contextlib
import fcntl
import glob
import os
import secrets
import shutil
import stat
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from zmr.errors import UsageError
from zmr.mapoutput.region_file import format_map_output_name, read_trailer
from zmr.model import stages, tasks
from zmr.units import GB

MIN_FREE_BYTES = 2 * GB
"""Retained map output is evicted to keep this much disk space free, or a tenth of the disk if that is less."""
_MAP_OUTPUT_PATTERN = "*-*"


class ScratchDirectory:
    """One worker's view of the scratch directory `root`, which defaults to a private temporary directory."""

    def __init__(self, root: str | os.PathLike[str]) -> None:
        try:
            self.root = Path(root).expanduser().absolute() if root else _create_default_root()
            self.root.mkdir(parents=True, exist_ok=True)
            self.worker_directory = self.root / f"worker-{secrets.token_hex(4)}"
            self._worker_lock = _create_locked_directory(self.worker_directory)
        except OSError as error:
            raise UsageError(f"cannot use {error.filename} for --scratch: {error.strerror}") from error
        self._stage_locks: dict[str, int] = {}

    def get_stage_directory(self, fingerprint: str) -> str:
        """Return the directory for the map outputs of a stage."""
        return f"{self.root}/maps-{fingerprint}"

    def get_map_output_path(self, fingerprint: str, map_index: int, digest: int) -> str:
        """Return the path of a map output file."""
        return f"{self.get_stage_directory(fingerprint)}/{format_map_output_name(map_index, digest)}"

    def get_fetched_data_path(self, fetch_group_id: int) -> str:
        """Return the path of the file that stores a fetch group's responses."""
        return f"{self.worker_directory}/spool-{fetch_group_id}"

    def open_stage(self, fingerprint: str) -> str:
        """Create and lock the directory of a stage, and return its path."""
        directory = self.get_stage_directory(fingerprint)
        if fingerprint not in self._stage_locks or not os.path.isdir(directory):
            self.release_stage(fingerprint)
            self._stage_locks[fingerprint] = _create_locked_directory(Path(directory))
        return directory

    def release_stage(self, fingerprint: str) -> None:
        """Release this worker's lock on the directory of a stage."""
        if fingerprint in self._stage_locks:
            os.close(self._stage_locks.pop(fingerprint))

    def retain_stage(self, fingerprint: str) -> None:
        """Release the directory of a stage and start its retention period. Remove it if it has no map output."""
        self.release_stage(fingerprint)
        directory = Path(self.get_stage_directory(fingerprint))
        with contextlib.suppress(OSError):
            os.utime(directory)
            with _lock_exclusively(directory):
                if not _list_matches(directory, _MAP_OUTPUT_PATTERN):
                    remove_path(directory)

    def trash_retained_stages(self, is_superseded: Callable[[str], bool]) -> list[Path]:
        """Rename the directory of each matching stage that no worker has open. Return the paths to delete."""
        paths = []
        for directory in _list_matches(self.root, "maps-*"):
            if is_superseded(directory.name.removeprefix("maps-")):
                with contextlib.suppress(OSError), _lock_exclusively(directory):
                    paths.append(self.move_to_trash(directory))
        return list(filter(None, paths))

    def is_low_on_space(self) -> bool:
        """Return whether the disk has less free space than `MIN_FREE_BYTES` requires."""
        try:
            usage = shutil.disk_usage(self.root)
        except OSError:  # The tasks report a missing scratch directory.
            return False
        return usage.free < min(MIN_FREE_BYTES, usage.total // 10)

    def move_to_trash(self, path: str | Path) -> Path | None:
        """Rename `path` for background deletion. Return the path to delete, or None if `path` does not exist."""
        try:
            return Path(path).rename(self.worker_directory / f"trash-{secrets.token_hex(4)}")
        except OSError:
            return Path(path) if os.path.lexists(path) else None

    def list_map_outputs(self, stage: stages.StageInfo) -> dict[int, tasks.MapResult]:
        """Return the result in the trailer of each valid map output file of `stage`, by map index."""
        results = {}
        for path in _list_matches(Path(self.get_stage_directory(stage.fingerprint)), _MAP_OUTPUT_PATTERN):
            with contextlib.suppress(OSError, ValueError):
                map_index, result = int(path.name.partition("-")[0]), read_trailer(str(path), stage.reducer_count)
                if path.name == format_map_output_name(map_index, result.digest):
                    results[map_index] = result
        return results

    def remove_expired_directories(self, retention_seconds: float, retention_bytes: int) -> None:
        """Remove the directories of dead workers, and unused map output that is older than `retention_seconds`.

        Then remove unused map output, oldest first, while it exceeds `retention_bytes` or the disk is low on space.
        """
        retained, hex_digits = [], "[0-9a-f]" * 8
        worker_directories = _list_matches(self.root, f"worker-{hex_digits}")
        for directory in worker_directories + _list_matches(self.root, f"maps-{hex_digits}*"):
            with contextlib.suppress(OSError), _lock_exclusively(directory):
                modified_time = directory.stat().st_mtime
                if directory.name.startswith("worker-") or time.time() - modified_time > retention_seconds:
                    remove_path(directory)
                else:
                    size_bytes = sum(file.stat().st_size for file in directory.iterdir())
                    retained.append((modified_time, size_bytes, directory))
        retained_bytes = sum(size_bytes for _, size_bytes, _ in retained)
        for _, size_bytes, directory in sorted(retained):
            if retained_bytes > retention_bytes or self.is_low_on_space():
                with contextlib.suppress(OSError), _lock_exclusively(directory):
                    remove_path(directory)
                retained_bytes -= size_bytes

    def close(self) -> None:
        """Release all locks, and delete `worker_directory`."""
        for fingerprint in list(self._stage_locks):
            self.release_stage(fingerprint)
        remove_path(self.worker_directory)
        os.close(self._worker_lock)


def remove_path(path: Path) -> None:
    """Delete the file or directory tree at `path`, if it exists."""
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _list_matches(directory: Path, pattern: str) -> list[Path]:
    """Return the matching paths. Unlike `Path.glob`, this does not raise if `directory` is deleted concurrently."""
    return [directory / name for name in sorted(glob.glob(pattern, root_dir=directory))]


@contextlib.contextmanager
def _lock_exclusively(directory: Path) -> Iterator[None]:
    """Raise `OSError` if a worker is using `directory`."""
    with open(directory / ".lock", "r+b") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


def _create_locked_directory(directory: Path) -> int:
    """Create a private `directory`, and return the descriptor of a shared lock that cleanup never sees unlocked."""
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=directory, prefix=".") as temporary_file:
        fcntl.flock(temporary_file, fcntl.LOCK_SH)
        with contextlib.suppress(FileExistsError):
            os.link(temporary_file.name, directory / ".lock")
        descriptor = os.open(directory / ".lock", os.O_RDWR)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
    return descriptor


def _create_default_root() -> Path:
    root = Path(tempfile.gettempdir(), f"zmr-{os.getuid()}")
    root.mkdir(mode=0o700, exist_ok=True)
    status = root.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise UsageError(f"{root} is not a private directory of this user. Remove it, or set --scratch")
    return root
