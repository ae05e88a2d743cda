"""The interface of a store. A path is an absolute local path or a URL, with `/` as its separator.

A staging directory holds temporary files. Once it is deleted, no file can be created in it and no file that was staged
in it can be committed. Deleting a staging directory therefore fences off its user, even a process that is only paused.
"""

import getpass
import os
import posixpath
import secrets
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import BinaryIO, Literal, NamedTuple

from zmr.errors import FatalError, InputChangedError

TEMPORARY_DIRECTORY = "_temporary"
TEMPORARY_PREFIX = ".zmr-"


class FileInfo(NamedTuple):
    """The status of a file or directory. `version` changes when the file's content does."""

    path: str
    size: int = 0
    version: str = ""
    file_type: Literal["file", "directory", "broken link", "pipe or device"] = "file"
    is_link: bool = False
    change_time: int = 0
    """Distinguishes two local files with the same `version`. Metadata changes such as `chmod` also update it."""

    @property
    def name(self) -> str:
        """The last component of `path`."""
        return self.path.rpartition("/")[2]


class BlockLocation(NamedTuple):
    """A byte range of a file, and the hosts and racks of its replicas."""

    start: int
    end: int
    hosts: tuple[str, ...]
    racks: tuple[str, ...]


class Upload(ABC):
    """A file that is being written. It has no final name until its token is committed."""

    sent_bytes = 0
    """The progress of `finish_upload`, on stores where that call sends the data."""

    @abstractmethod
    def write(self, data: bytes | memoryview) -> None:
        """Append `data` to the file."""

    @abstractmethod
    def finish_upload(self) -> str:
        """Make the data durable, and return a token with which any process can commit the file."""

    @abstractmethod
    def abort_upload(self) -> None:
        """Delete the file. This is also valid after `finish_upload`."""


class Store(ABC):
    """A file system or object store. A missing staging directory raises `FileNotFoundError` on every store."""

    has_locality = False
    """Whether `get_block_locations` can return blocks."""

    @abstractmethod
    def get_file_info(self, path: str) -> FileInfo | None:
        """Return the status of `path`, or None if it does not exist."""

    @abstractmethod
    def list_directory(self, directory: str) -> list[FileInfo]:
        """Return the entries of `directory` in any order. A missing directory has no entries."""

    @abstractmethod
    def open_file(self, path: str, version: str = "") -> BinaryIO:
        """Open a seekable stream. If `version` is given, a file that was changed or deleted raises `ZmrError`."""

    @abstractmethod
    def make_staging_directory(self, path: str, *, parents: bool = False) -> None:
        """Create a staging directory unless it exists. Without `parents`, its parent must be a staging directory."""

    @abstractmethod
    def has_staging_directory(self, path: str) -> bool:
        """Return whether the staging directory `path` exists."""

    @abstractmethod
    def create_exclusive(self, path: str, data: bytes) -> bool:
        """Atomically create a file in a staging directory. Return False if `path` exists."""

    @abstractmethod
    def stage_file(self, path: str, staging_directory: str, *, readable: bool = False) -> Upload:
        """Start a file that will be committed as `path`. `open_staged` accepts only a `readable` file."""

    @abstractmethod
    def is_staged(self, token: str) -> bool:
        """Return whether the file of `token` can still be committed."""

    @abstractmethod
    def commit_file(self, token: str) -> None:
        """Move a staged file to its final path, replacing any file there. Do nothing if it is no longer staged."""

    @abstractmethod
    def delete_if_fenced(self, path: str, staging_directory: str) -> None:
        """Delete the file at `path`, if any, provided that `staging_directory` still exists."""

    @abstractmethod
    def delete_entry(self, entry: FileInfo) -> None:
        """Delete a file, or a staging directory with its contents and its staged files, if it exists."""

    @abstractmethod
    def delete_if_empty(self, directory: str) -> None:
        """Delete `directory` if it has no entries."""

    def open_staged_file(self, token: str) -> BinaryIO:
        """Open the staged file of `token` for reading."""
        return self.open_file(decode_token(token)[0])

    def stat_file(self, path: str) -> FileInfo | None:
        """Return the status of `path`, or None unless it is a regular file."""
        entry = self.get_file_info(path)
        return entry if entry and entry.file_type == "file" else None

    def read_file(self, path: str) -> bytes | None:
        """Return the content of `path`, or None unless it is a file."""
        try:
            with self.open_file(path) as file:
                return file.read()
        except FileNotFoundError, NotADirectoryError, IsADirectoryError:
            return None

    def write_file(self, path: str, data: bytes, staging_directory: str) -> None:
        """Atomically create or replace `path`, provided that `staging_directory` still exists."""
        upload = self.stage_file(path, staging_directory)
        upload.write(data)
        self.commit_file(upload.finish_upload())

    def resolve_links(self, path: str) -> str:
        """Return `path` with all symbolic links resolved."""
        return path

    def resolve_file(self, file: FileInfo) -> FileInfo:
        """Return the actual size and version of `file`, on stores where a plan may have only an estimate."""
        return file

    def is_splittable(self, file: FileInfo) -> bool:
        """Return whether a byte range of `file` can be read without the bytes before it."""
        return True

    def get_block_locations(self, file: FileInfo) -> list[BlockLocation]:
        """Return the blocks that cover `file`, in order, or an empty list if the store has no locality."""
        return []

    def iter_block_locations(self, files: list[FileInfo]) -> Iterable[list[BlockLocation]]:
        """Return the blocks of each of `files`. Only a store with locality needs requests, and so threads."""
        if not self.has_locality:
            return ([] for _ in files)
        return self.map_concurrently(self.get_block_locations, files)

    def map_concurrently[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> Iterable[R]:
        """Like `map`, but with concurrent calls on stores where each call waits for the network."""
        return map(function, items)

    def without_sync(self) -> Store:
        """Return this store, or a faster one whose writes may be lost if the machine loses power."""
        return self

    def sync_directory(self, directory: str) -> None:  # noqa: B027
        """Make the entries of `directory` durable, on stores where they are not durable immediately."""


def encode_token(staged_path: str, final_path: str, *store_fields: str) -> str:
    """Return the token of a file that is readable at `staged_path` and will be committed as `final_path`."""
    return "\0".join((staged_path, final_path, *store_fields))


def decode_token(token: str) -> list[str]:
    """Return the arguments that `encode_token` encoded."""
    return token.split("\0")


def make_temporary_path(directory: str) -> str:
    """Return a random hidden path in `directory`."""
    return f"{directory}/{TEMPORARY_PREFIX}{secrets.token_hex(8)}"


def get_parent(path: str) -> str:
    """Return the directory that contains `path`."""
    return posixpath.dirname(path)


def get_user_name() -> str:
    """Return the name of this process's user, or the user id if it has no name, as in a container."""
    try:
        return getpass.getuser()
    except KeyError, OSError:
        return str(os.getuid())


def describe_user_and_host() -> str:
    """Identify this process in an error message, because mounts and permissions differ between hosts."""
    return f"user {get_user_name()} on {os.environ.get('ZMR_HOST') or socket.gethostname()}"


def make_input_changed_error(path: str, *, is_missing: bool = False) -> FatalError:
    """Return the error for an input file that was changed or deleted after planning."""
    message = format_missing_input(path) if is_missing else f"{path} has changed since the job was planned"
    return InputChangedError(message)


def format_missing_input(path: str) -> str:
    """Return the message for an input file that this process cannot find."""
    return f"{path} has been deleted since the job was planned, or is not visible to {describe_user_and_host()}"
