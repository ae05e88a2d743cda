"""The store for local and shared file systems."""

import errno
import io
import os
import shutil
import stat
from collections.abc import Callable
from contextlib import suppress
from typing import Any, BinaryIO

from zmr.errors import ZmrError
from zmr.storage import base
from zmr.storage.base import FileInfo, Store, Upload, decode_token, get_parent, make_temporary_path
from zmr.storage.exclusive_create import create_exclusive_by_rename

_UNSUPPORTED_LINK_ERRNOS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS)
_MISSING_PATH_ERRORS = (FileNotFoundError, NotADirectoryError)


class LocalStore(Store):
    """Files are staged under a temporary name and committed by renaming."""

    def __init__(self, *, should_sync: bool = True) -> None:
        self._should_sync = should_sync

    def without_sync(self) -> Store:
        """Return a store that never calls `fsync`."""
        return LocalStore(should_sync=False)

    def get_file_info(self, path: str) -> FileInfo | None:
        """Return the status of `path`, following a symbolic link."""
        try:
            status = _call_with_refresh(os.lstat, path)
        except _MISSING_PATH_ERRORS:
            return None
        is_link = stat.S_ISLNK(status.st_mode)
        if is_link:
            try:
                status = os.stat(path)
            except OSError:
                return FileInfo(path, file_type="broken link", is_link=True)
        if stat.S_ISREG(status.st_mode):
            # An archiver or `touch -r` can set the modification time, but not the change time.
            return FileInfo(path, status.st_size, format_version(status), "file", is_link, status.st_ctime_ns)
        return FileInfo(
            path, file_type="directory" if stat.S_ISDIR(status.st_mode) else "pipe or device", is_link=is_link
        )

    def list_directory(self, directory: str) -> list[FileInfo]:
        """Return the entries of `directory`, omitting any that are deleted during the listing."""
        try:
            names = _call_with_refresh(os.listdir, directory)
        except _MISSING_PATH_ERRORS:
            return []
        prefix = directory.removesuffix("/")
        return [entry for name in names if (entry := self.get_file_info(f"{prefix}/{name}"))]

    def open_file(self, path: str, version: str = "") -> BinaryIO:
        """Open `path`. If `version` is given, every read verifies it."""
        if not version:
            return _call_with_refresh(lambda path: open(path, "rb"), path)
        try:
            return _call_with_refresh(lambda path: _VersionCheckedFile(path, version), path)
        except _MISSING_PATH_ERRORS:
            # Not fatal: if only this host lacks the mount, the task can succeed on another.
            raise ZmrError(base.format_missing_input(path)) from None
        except PermissionError:
            raise ZmrError(f"{base.describe_user_and_host()} has no permission to read {path}") from None

    def resolve_links(self, path: str) -> str:
        """Return the real path of `path`."""
        return os.path.realpath(path)

    def make_staging_directory(self, path: str, *, parents: bool = False) -> None:
        """Create the directory `path` with its parent's group."""
        if parents and not os.path.lexists(get_parent(path)):
            self.make_staging_directory(get_parent(path), parents=True)
            self.sync_directory(get_parent(get_parent(path)))
        with suppress(FileExistsError):
            # A job's parameters, pickled code and intermediate records may be more confidential than its output.
            os.mkdir(path, 0o770 if path.endswith(f"/{base.TEMPORARY_DIRECTORY}") else 0o777)
            _inherit_group(path)

    def has_staging_directory(self, path: str) -> bool:
        """Return whether `path` is a directory."""
        entry = self.get_file_info(path)
        return bool(entry and entry.file_type == "directory")

    def create_exclusive(self, path: str, data: bytes) -> bool:
        """Create `path` as a hard link to a complete temporary file, or by renaming if links are unsupported."""

        def write_data(temporary_path: str) -> None:
            upload = _LocalUpload(temporary_path, path, self._should_sync)
            upload.write(data)
            upload.finish_upload()

        temporary_path = make_temporary_path(get_parent(path))
        try:
            write_data(temporary_path)
            os.link(temporary_path, path)
        except FileExistsError:
            return os.path.samefile(temporary_path, path)  # NFS can report a failure after it has succeeded.
        except OSError as error:
            if error.errno not in _UNSUPPORTED_LINK_ERRNOS:
                raise
            return create_exclusive_by_rename(self, path, write_data, os.rename)
        finally:
            self.delete_entry(FileInfo(temporary_path))
        return True

    def stage_file(self, path: str, staging_directory: str, *, readable: bool = False) -> Upload:
        """Start a temporary file in `staging_directory`. It is always readable."""
        return _LocalUpload(make_temporary_path(staging_directory), path, self._should_sync)

    def is_staged(self, token: str) -> bool:
        """Return whether the temporary file of `token` exists."""
        return bool(self.get_file_info(decode_token(token)[0]))

    def commit_file(self, token: str) -> None:
        """Rename the temporary file of `token` to its final path, creating parent directories."""
        staged_path, final_path = decode_token(token)
        if not os.path.isdir(get_parent(final_path)) and self.is_staged(token):
            self.make_staging_directory(get_parent(final_path), parents=True)
        try:
            os.rename(staged_path, final_path)
        except FileNotFoundError:
            if self.is_staged(token):
                raise

    def delete_if_fenced(self, path: str, staging_directory: str) -> None:
        """Delete `path` by renaming it into `staging_directory`, which makes the check atomic."""
        try:
            os.rename(path, make_temporary_path(staging_directory))
        except _MISSING_PATH_ERRORS:
            os.stat(staging_directory)

    def delete_entry(self, entry: FileInfo) -> None:
        """Delete a file or a directory tree. A directory is renamed first, so that no process can add to it."""
        with suppress(*_MISSING_PATH_ERRORS):
            if entry.file_type != "directory" or entry.is_link:
                os.unlink(entry.path)
                return
            trash_path = make_temporary_path(get_parent(entry.path))
            os.rename(entry.path, trash_path)
            shutil.rmtree(trash_path, ignore_errors=True)

    def delete_if_empty(self, directory: str) -> None:
        """Delete `directory` if it has no entries."""
        with suppress(OSError):
            os.rmdir(directory)

    def sync_directory(self, directory: str) -> None:
        """Call `fsync` on `directory`, if permissions and the file system allow it."""
        if not self._should_sync:
            return
        with suppress(PermissionError):
            descriptor = os.open(directory, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
                    raise
            finally:
                os.close(descriptor)


class _VersionCheckedFile(io.FileIO):
    """Checks the file's version after each read. It is unbuffered, because a buffer would bypass the check."""

    def __init__(self, path: str, version: str) -> None:
        super().__init__(path)
        self._version = version
        self._check_version(None)

    def read(self, size: int | None = -1, /) -> bytes:
        return self._check_version(super().read(size))

    def readinto(self, buffer: Any) -> int | None:
        return self._check_version(super().readinto(buffer))

    def readall(self) -> bytes:
        return self._check_version(super().readall())

    def _check_version[T](self, read_result: T) -> T:
        if format_version(os.fstat(self.fileno())) != self._version:
            self.close()
            raise base.make_input_changed_error(self.name)
        return read_result


class _LocalUpload(Upload):
    def __init__(self, staged_path: str, final_path: str, should_sync: bool) -> None:
        self._should_sync = should_sync
        self._file = open(staged_path, "xb")  # noqa: SIM115
        self._token = base.encode_token(staged_path, final_path)
        _inherit_group(staged_path)

    def write(self, data: bytes | memoryview) -> None:
        self._file.write(data)

    def finish_upload(self) -> str:
        with self._file:
            self._file.flush()
            if self._should_sync:
                os.fsync(self._file.fileno())
        return self._token

    def abort_upload(self) -> None:
        with suppress(OSError):  # Closing flushes the buffer, and the disk may be full.
            self._file.close()
        with suppress(FileNotFoundError):
            os.unlink(self._file.name)


def _call_with_refresh[T](function: Callable[[str], T], path: str) -> T:
    """Call `function` on `path`, and again if `path` seems to be missing.

    An NFS client caches a missing name for up to 60 s, until it sees that the name's directory has changed. Opening a
    directory makes it ask the server for that directory's attributes.
    """
    try:
        return function(path)
    except FileNotFoundError:
        _refresh_directory(get_parent(path))
    return function(path)


def _refresh_directory(directory: str) -> None:
    if directory != get_parent(directory) and not os.path.isdir(directory):
        _refresh_directory(get_parent(directory))
    with suppress(OSError):
        os.close(os.open(directory, os.O_RDONLY | os.O_DIRECTORY))


def format_version(status: os.stat_result) -> str:
    """Return a string that changes when a file's size or modification time does."""
    return f"{status.st_size}-{status.st_mtime_ns}"


def _inherit_group(path: str) -> None:
    """Give `path` its parent's group, and that group's permissions if the parent is group-writable or setgid."""
    parent_status, status = os.stat(get_parent(path)), os.stat(path)
    parent_mode = parent_status.st_mode
    if parent_mode & stat.S_ISVTX and not parent_mode & stat.S_ISGID:
        return  # The group of a public directory such as /tmp has no meaning.
    group_permissions = parent_mode & (stat.S_IRWXG if stat.S_ISDIR(status.st_mode) else stat.S_IRGRP | stat.S_IWGRP)
    with suppress(OSError):  # This user is not in the group, or the file system has no groups.
        if status.st_gid != parent_status.st_gid:
            os.chown(path, -1, parent_status.st_gid)
        if group_permissions & ~status.st_mode and parent_mode & (stat.S_IWGRP | stat.S_ISGID):
            os.chmod(path, stat.S_IMODE(status.st_mode) | group_permissions)
