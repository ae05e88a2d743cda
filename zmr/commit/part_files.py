"""The files that one task writes, from their first byte until they are staged."""

import io
import math
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, BinaryIO, Protocol, cast

from isal.isal_zlib import crc32
from msgspec.structs import replace

from zmr.commit.lease import generate_id
from zmr.errors import FatalError, ZmrError
from zmr.formats.base import Writer
from zmr.graph.stage import StageSpec
from zmr.model.tasks import StagedFile
from zmr.report import OutputFile
from zmr.storage import get_store
from zmr.storage.base import Store, Upload
from zmr.storage.job_output import format_checksum, is_safe_relative_name

_BUFFER_BYTES = 64 * 1024


class CacheCopy(Protocol):
    """A copy of a staged file in the cache. None of its methods raises an error of the cache's store."""

    @property
    def sent_bytes(self) -> int:
        """The progress of `finish_copy`."""

    def write(self, data: bytes | memoryview) -> None:
        """Append `data` to the copy."""

    def finish_copy(self) -> str:
        """Return the `cache_path` of the complete copy, or "" if it could not be stored."""

    def abort_copy(self) -> None:
        """Delete the copy, unless it is complete."""


class StagingFile(io.RawIOBase):
    """Computes the size and checksum of the data for an upload, and finishes the upload on `close`."""

    def __init__(self, name: str, upload: Upload, copy: CacheCopy | None = None) -> None:
        self.name, self.upload, self.copy = name, upload, copy
        self._size_bytes = self._checksum = 0
        self._token = self._cache_path = ""
        self._is_aborted = False

    def writable(self) -> bool:
        """Return True."""
        return True

    def tell(self) -> int:
        """Return the count of bytes written."""
        return self._size_bytes

    def write(self, data: Any) -> int:
        """Append the buffer `data` to the upload."""
        view = memoryview(data).cast("B")
        if not self._is_aborted:
            self.upload.write(view)
            if self.copy:
                self.copy.write(view)
        self._checksum = crc32(view, self._checksum)
        self._size_bytes += len(view)
        return len(view)

    def close(self) -> None:
        """Finish the upload, unless it was aborted."""
        if not self.closed:
            super().close()
            if not self._is_aborted:
                self._token = self.upload.finish_upload()
                self._cache_path = self.copy.finish_copy() if self.copy else ""

    def abort_upload(self) -> None:
        """Abort the upload. Later writes are discarded, since a writer's streams flush when they are collected."""
        self._is_aborted = True
        if self.copy:
            self.copy.abort_copy()
        with suppress(OSError, ZmrError):  # Any remaining data is deleted with the staging directory.
            self.upload.abort_upload()

    def finish_staging(self, file_metadata: bytes) -> StagedFile:
        """Close the file, and return its token, size and checksum with the writer's `file_metadata`."""
        self.close()
        if not self._token:
            raise ZmrError(f"{self.name} could not be stored")
        output_file = OutputFile(self.name, self._size_bytes, format_checksum(self._checksum))
        return StagedFile(output_file, self._token, file_metadata, self._cache_path)


class StagedPart:
    """The output files of one task.

    With no `output_directory` they are the next stage's input: they stay in `staging_directory`, and a token is a path.
    """

    def __init__(
        self,
        stem: str,
        staging_directory: str,
        output_directory: str | None,
        readable: bool = False,
        store: Store | None = None,
    ) -> None:
        self._stem, self._staging_directory, self._is_readable = stem, staging_directory, readable
        self._is_intermediate = output_directory is None
        self._path_prefix = f"{staging_directory}/{generate_id()}-" if self._is_intermediate else f"{output_directory}/"
        self._store = store or get_store(staging_directory)
        self._streams: dict[str, tuple[StagingFile, BinaryIO]] = {}
        self.start_copy: Callable[[], CacheCopy | None] = lambda: None
        """Called for each new file."""

    def count_written_bytes(self) -> int:
        """Return a count that grows while the files are written or uploaded. Safe to call from another thread."""
        files = [file for file, _ in list(self._streams.values())]
        return sum(file.tell() + file.upload.sent_bytes + (file.copy.sent_bytes if file.copy else 0) for file in files)

    def create_file(self, extension: str, directory: str = "") -> BinaryIO:
        """Open the part's file with `extension`, in the relative `directory` of the output."""
        name = f"{directory}/{self._stem}{extension}" if directory else self._stem + extension
        if "/" in extension or not is_safe_relative_name(name):
            raise FatalError(f"a writer requested the file {name!r}, which is not a name inside the output directory")
        if name in self._streams:
            raise FatalError(f"a writer requested the file {name!r} twice")
        upload = self._store.stage_file(self._path_prefix + name, self._staging_directory, readable=self._is_readable)
        file = StagingFile(name, upload, self.start_copy())
        self._streams[name] = file, cast(BinaryIO, io.BufferedWriter(file, _BUFFER_BYTES))
        return self._streams[name][1]

    def finish_files(self, file_metadata: bytes = b"") -> tuple[StagedFile, ...]:
        """Close all files, and return them in name order with the writer's `file_metadata`."""
        for _, stream in self._streams.values():
            stream.close()
        files = tuple(self._streams[name][0].finish_staging(file_metadata) for name in sorted(self._streams))
        if not self._is_intermediate:
            return files
        for staged in files:
            self._store.commit_file(staged.token)
        return tuple(replace(staged, token=self._path_prefix + staged.file.name) for staged in files)

    def abort_files(self) -> None:
        """Discard all files."""
        for file, stream in self._streams.values():
            file.abort_upload()
            stream.close()


class _DryRunPart:
    """A part that only records the extensions that a writer requests."""

    def __init__(self) -> None:
        self.extensions: list[str] = []

    def create_file(self, extension: str, directory: str = "") -> BinaryIO:
        """Record `extension`, and return a stream in memory."""
        self.extensions.append(extension)
        return io.BytesIO()


def list_output_stages(stages: list[StageSpec]) -> list[int]:
    """Return the index of the stage that writes each of the job's outputs."""
    stage_indexes = {stage.output_index: index for index, stage in enumerate(stages) if stage.output_index is not None}
    return [stage_indexes[output_index] for output_index in range(len(stage_indexes))]


def is_part_name(writer: Writer, reducer_count: int, name: str) -> bool:
    """Return whether a stage with `writer` may write the relative `name`. A map-only stage may have any part count."""
    match = re.fullmatch(r"(?P<directory>.*/)?part-(?P<index>\d{5,})(?P<extension>\..*)", name)
    if not match or int(match["index"]) >= (reducer_count or math.inf):
        return False
    part = _DryRunPart()
    writer.open_sink(part).close()
    if not part.extensions:  # The writer creates its files on demand, in Hive partition directories.
        return bool(match["directory"])
    return not match["directory"] and re.sub(r"^\.c\d{4}\.", ".c0000.", match["extension"]) in part.extensions
