"""Iteration over the files in a zip or tar archive, in the order in which they are stored."""

import io
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from zmr.errors import FatalError
from zmr.formats.compression import DECOMPRESSION_ERRORS
from zmr.formats.streams import BLOCK_BYTES, open_file_range, reject_empty_file
from zmr.model.stages import FileRange
from zmr.units import GB, MB, format_size

MAX_MEMBER_COUNT = 2_000_000
MAX_EXPANSION_RATIO = 2000
"""About twice the maximum ratio of one layer of Deflate."""
MIN_EXPANSION_LIMIT_BYTES = GB
_MAX_ZIP_DIRECTORY_BYTES = 512 * MB
_MAX_TAR_HEADER_BYTES = 16 * MB
_ZIP_DIRECTORY_SIGNATURE = b"PK\x01\x02"
_ZIP_ENCRYPTED_FLAG, _ZIP_UTF8_FLAG = 0x1, 0x800
_FORMAT_ERRORS: Any = (*DECOMPRESSION_ERRORS, zipfile.BadZipFile, tarfile.TarError, zlib.error, ValueError, IndexError)


class ArchiveLimits:
    """Counts the members and expanded bytes of one input file, including those of nested archives."""

    def __init__(self, file_range: FileRange) -> None:
        self._path = file_range.path
        self._max_bytes = max(MIN_EXPANSION_LIMIT_BYTES, MAX_EXPANSION_RATIO * file_range.file_size)
        self._member_count = self._byte_count = 0

    def add_content(self, byte_count: int, member_count: int = 0) -> None:
        """Add to the totals, and raise FatalError if one exceeds its limit."""
        self._byte_count += byte_count
        self._member_count += member_count
        if self._member_count > MAX_MEMBER_COUNT:
            raise FatalError(f"{self._path} has more than the limit of {MAX_MEMBER_COUNT:,} members: unpack it")
        if self._byte_count > self._max_bytes:
            limit = f"{MAX_EXPANSION_RATIO:,} times its size, or {format_size(MIN_EXPANSION_LIMIT_BYTES)}"
            raise FatalError(f"{self._path} expands beyond the limit of {limit}: unpack it if you trust it")


class _ArchiveFile:
    """The file object for `zipfile` and `tarfile`. It records errors of the store, which must stay retryable."""

    def __init__(self, stream: Any, max_metadata_bytes: int) -> None:
        self.stream = stream
        self.position = 0
        """The number of bytes read."""
        self.is_reading_metadata = True
        self._max_metadata_bytes = max_metadata_bytes
        self._storage_error: Exception | None = None

    def read(self, size: int = -1) -> bytes:
        if self.is_reading_metadata and size > self._max_metadata_bytes:
            raise ValueError(f"a header of {size:,} bytes exceeds the limit of {format_size(self._max_metadata_bytes)}")
        data: bytes = self.call_stream(self.stream.read, size)
        self.position += len(data)
        if self.is_reading_metadata:
            self._check_metadata(data)
        return data

    def call_stream(self, method: Callable[[int], Any], size: int) -> Any:
        try:
            return method(size)
        except Exception as error:
            self._storage_error = error
            raise

    def _check_metadata(self, data: bytes) -> None:
        raise NotImplementedError

    def seekable(self) -> bool:
        return True

    def translate_error(self, error: Exception, path: str) -> Exception:
        """Return the error to raise for `error`, which a library raised while it read `path`."""
        if isinstance(error, NotImplementedError):
            return FatalError(f"{path} cannot be read ({error}): unpack the archive with another tool")
        return self._storage_error or FatalError(f"{path} is truncated, corrupt or not an archive: {error}")


class Entry(NamedTuple):
    """A regular file in an archive. It can be opened once, and is readable until the iteration continues."""

    name: str
    size: int
    open_stream: Callable[[Any], Any]
    info: Any
    """The argument of `open_stream`."""
    file: _ArchiveFile


class EntryStream:
    """The contents of `entry`. Invalid data raises a FatalError that names `path`."""

    def __init__(self, entry: Entry, path: str) -> None:
        self._entry, self._path = entry, path
        self._stream: Any = None
        self._remaining_bytes = entry.size

    def read(self, size: int, /) -> bytes:
        """Return the next `size` bytes, or fewer at the end of the entry."""
        entry = self._entry
        try:
            if self._stream is None:
                self._stream = entry.open_stream(entry.info)
            data: bytes = self._stream.read(size)
            self._remaining_bytes -= len(data)
            if len(data) < size and self._remaining_bytes:
                raise EOFError(f"its last {self._remaining_bytes:,} bytes are missing")
        except _FORMAT_ERRORS as error:
            raise entry.file.translate_error(error, self._path) from None
        return data


def iter_entries(file_range: FileRange, limits: ArchiveLimits) -> Generator[Entry]:
    """Yield the regular files of the archive in `file_range`. Declared sizes are added to `limits` before any read."""
    reject_empty_file(file_range, "an archive")
    with open_file_range(file_range) as stream:
        is_zip = file_range.path.lower().endswith(".zip")
        file = _ZipFile(stream, file_range.file_size) if is_zip else _TarFile(stream)
        try:
            yield from file.iter_entries(limits)
        except _FORMAT_ERRORS as error:
            raise file.translate_error(error, file_range.path) from None


class _ZipFile(_ArchiveFile):
    def __init__(self, stream: Any, file_size: int) -> None:
        super().__init__(stream, _MAX_ZIP_DIRECTORY_BYTES)
        self._file_size = file_size
        self.tell = stream.tell

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        # `zipfile` relies on this error to detect a file that is shorter than a trailer.
        position = offset + (0, self.tell(), self._file_size)[whence]
        if not 0 <= position <= self._file_size:
            raise OSError(f"offset {position:,} is outside the file")
        return int(self.stream.seek(position))

    def iter_entries(self, limits: ArchiveLimits) -> Iterator[Entry]:
        self._limits = limits
        with zipfile.ZipFile(self) as archive:
            self.is_reading_metadata = False
            infos = sorted(archive.infolist(), key=lambda info: info.header_offset)
            limits.add_content(sum(info.file_size for info in infos), len(infos))

            def open_member(info: zipfile.ZipInfo) -> Any:
                if info.flag_bits & _ZIP_ENCRYPTED_FLAG:
                    raise NotImplementedError("it is encrypted")
                return archive.open(info)

            for info in infos:
                name = _decode_zip_name(info)
                if not name.endswith("/") and not stat.S_ISLNK(info.external_attr >> 16):
                    yield Entry(name, info.file_size, open_member, info, self)

    def _check_metadata(self, data: bytes) -> None:
        # The parsed directory is ten times larger than its bytes, so its entries are counted first.
        if (member_count := data.count(_ZIP_DIRECTORY_SIGNATURE)) > MAX_MEMBER_COUNT:
            self._limits.add_content(0, member_count)


def _decode_zip_name(info: zipfile.ZipInfo) -> str:
    """Return the name with forward slashes. macOS and Info-ZIP store UTF-8 without setting its flag."""
    name = info.filename.replace("\\", "/")
    if not name.isascii() and not info.flag_bits & _ZIP_UTF8_FLAG:
        with suppress(UnicodeError):
            return name.encode("cp437").decode()
    return name


class _TarFile(_ArchiveFile):
    """Seeks only forwards, by reading, since the stream may be decompressed."""

    def __init__(self, stream: Any) -> None:
        super().__init__(stream, _MAX_TAR_HEADER_BYTES)
        self._last_block = b""

    def tell(self) -> int:
        return self.position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> None:
        if offset < self.position:
            raise ValueError(f"a header refers back to byte {offset:,}")
        while offset > self.position and self.read(min(offset - self.position, BLOCK_BYTES)):
            pass

    def iter_entries(self, limits: ArchiveLimits) -> Iterator[Entry]:
        while True:
            archive = tarfile.TarFile(fileobj=self, errors="backslashreplace", stream=True)  # type: ignore[arg-type]
            while info := archive.next():
                limits.add_content(max(info.size, 0), 1)
                if info.islnk() or info.isreg():
                    self.is_reading_metadata = False
                    open_stream = _reject_hard_link if info.islnk() else archive.extractfile
                    yield Entry(info.name, info.size, open_stream, info, self)
                    self.is_reading_metadata = True
            # `tarfile` treats a missing or corrupt header as the end of the archive.
            if self._last_block != bytes(tarfile.BLOCKSIZE):
                raise EOFError(f"expected a header or the end marker at byte {archive.offset:,}")
            if not self._skip_padding():
                return

    def _check_metadata(self, data: bytes) -> None:
        self._last_block = data

    def _skip_padding(self) -> bool:
        """Skip zero bytes, and return whether a concatenated archive follows them."""
        while buffered := self.call_stream(self.stream.peek, 1):
            if buffered.count(0) < len(buffered):
                self.read(len(buffered) - len(buffered.lstrip(b"\0")))
                return True
            self.read(len(buffered))
        return False


def _reject_hard_link(info: tarfile.TarInfo) -> None:
    raise NotImplementedError(f"it is a hard link to {info.linkname!r}, which tar --hard-dereference avoids")
