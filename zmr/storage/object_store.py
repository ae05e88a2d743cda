"""The base class of stores with a flat key space, in which a directory is only a common prefix of keys."""

import io
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from zmr.storage.base import FileInfo, get_parent
from zmr.storage.remote import DIRECTORY_MARKER, RemoteStore


class ObjectStore(RemoteStore):
    """The objects of one bucket."""

    @abstractmethod
    def _head_object(self, path: str) -> FileInfo | None: ...

    @abstractmethod
    def _has_descendants(self, directory: str) -> bool: ...

    @abstractmethod
    def _iter_descendants(self, directory: str) -> Iterator[FileInfo]: ...

    @abstractmethod
    def _delete_objects(self, directory: str, entries: list[FileInfo]) -> None: ...

    def stat_file(self, path: str) -> FileInfo | None:
        """Return the status of the object at `path`, with its ETag as the version."""
        return self._head_object(path) if self._get_key(path) else None

    def get_file_info(self, path: str) -> FileInfo | None:
        """Return the status of the object or prefix at `path`."""
        directory = FileInfo(path, file_type="directory")
        try:
            file = self.stat_file(path)
        except PermissionError:  # Rights on `team/*` do not include the key `team`.
            return directory if self._has_descendants(path) else None
        if not file:
            return directory if self._has_descendants(path) or not self._get_key(path) else None
        # Some clients mark a directory with an empty object that has the name of the prefix.
        with suppress(PermissionError):
            if not file.size and self._has_descendants(path):
                return directory
        return file

    def list_directory(self, directory: str) -> list[FileInfo]:
        """Return the objects and prefixes below `directory`, without empty objects that only mark a prefix."""
        entries = super().list_directory(directory)
        prefixes = {entry.path for entry in entries if entry.file_type == "directory"}
        return [
            entry for entry in entries if entry.file_type == "directory" or entry.size or entry.path not in prefixes
        ]

    def write_file(self, path: str, data: bytes, staging_directory: str) -> None:
        """Write a file inside `staging_directory` with one request, which is atomic. Stage any other file."""
        if get_parent(path) != staging_directory:
            super().write_file(path, data, staging_directory)
            return
        with self._fence_writes(staging_directory, partial(self._delete_path, path)):
            self._put_file(path, io.BytesIO(data))

    def _get_key(self, path: str) -> str:
        return path.removeprefix(self._root_url)[1:]

    def _delete_empty_directory(self, directory: str) -> None:
        """A prefix disappears with its last key."""

    def _delete_tree(self, directory: str) -> None:
        entries = list(self._iter_descendants(directory))
        if markers := [entry for entry in entries if entry.name == DIRECTORY_MARKER]:
            self._delete_objects(directory, markers)
            entries = list(self._iter_descendants(directory))  # Files were created until their marker was deleted.
        if entries:
            self._delete_objects(directory, entries)
