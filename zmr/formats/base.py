"""The interfaces between the engine and the formats."""

import io
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any, BinaryIO, Protocol

from zmr.errors import FatalError
from zmr.model.stages import FileRange
from zmr.task_context import Position

if TYPE_CHECKING:
    import pyarrow as pa

_CONVERSION_BATCH_ROWS = 2048
_VALUE_REPR = reprlib.Repr(maxother=100)
"""The default limit would abbreviate every datetime."""


class Block(ABC):
    """A sequence of consecutive records. The same file range always yields the same blocks."""

    decode_errors: Mapping[int, Exception] = {}
    """The error of each undecodable record, by index. `to_records` has the raw bytes or text at that index."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def to_records(self) -> list[Any]:
        """Return the records as Python objects."""

    @abstractmethod
    def to_batch(self) -> pa.RecordBatch:
        """Return the records as Arrow columns, without those in `decode_errors`, to which this may add."""

    @abstractmethod
    def get_position(self, index: int) -> Position:
        """Return the path and offset of the record at `index`. This is fast enough to call for every record."""

    @abstractmethod
    def describe_location(self, index: int) -> str:
        """Return a location such as `/logs/a.txt, line 7`. The first call for a file range may be slow."""


class Reader(ABC):
    """An input format."""

    is_columnar: bool = False
    """Whether batches contain exactly the values of the records, and are much faster to read."""

    @property
    def unpacks_archives(self) -> bool:
        """Whether the reader gets each member of a zip or tar archive, rather than the archive itself."""
        return True

    def is_splittable(self, path: str) -> bool:
        """Return whether the file at `path` can be read in ranges that start at arbitrary byte offsets."""
        return False

    @abstractmethod
    def read_blocks(self, file_range: FileRange, /, *, arrow: bool = False) -> Iterator[Block]:
        """Yield the records that start in `file_range`. With `arrow`, blocks are larger and suited to `to_batch`."""

    def validate_files(self, files: Iterable[FileRange], /) -> None:  # noqa: B027
        """Raise `UsageError` if the reader's options suit none of the `files` of an input. The planner calls this."""


class TableReader(Reader):
    """An input format whose transaction log, and not a directory listing, determines the files."""

    @property
    def unpacks_archives(self) -> bool:
        """False, since a table has no archives."""
        return False

    @abstractmethod
    def list_table_files(self, path: str, report_progress: Callable[[], None], /) -> dict[str, bytes]:
        """Return the `FileRange.table_metadata` of each current data file of the table at `path`, by file path."""


class Part(Protocol):
    """The output files of one task."""

    def create_file(self, extension: str, directory: str = "", /) -> BinaryIO:
        """Open `directory/part-NNNNN` + `extension` for writing. Closing the stream stages the file."""


class MemoryPart(io.BytesIO):
    """A `Part` of one file, whose `content` is available after the sink has closed it."""

    content = b""

    def create_file(self, extension: str, directory: str = "", /) -> BinaryIO:
        """Return this stream."""
        return self

    def close(self) -> None:
        """Save the `content`."""
        self.content = self.getvalue()


class BufferedRecordError(FatalError):
    """A record in a sink's buffer cannot be written. It is not necessarily the most recent record."""


class Sink(ABC):
    """Writes the records of one task."""

    file_metadata: bytes = b""
    """Metadata, such as a schema, that must be consistent across all parts. Valid after `close`."""

    @abstractmethod
    def write_records(self, records: Iterable[Any]) -> None:
        """Write `records` in bounded memory, capturing the state of each record before requesting the next.

        An unsupported record raises `FatalError` immediately, so that the caller can report its source.
        If it is detected only later, the error is a `BufferedRecordError`.
        """

    def write_batch(self, batch: pa.RecordBatch) -> None:
        """Write each row of `batch` as a dict."""
        self.write_records(iter_batch_records(batch))

    def write_columns(self, columns: Sequence[pa.Array]) -> bool:
        """Write the rows of `columns` as tuples through a fast path. If there is none, only return False."""
        return False

    def write_rows(self, batch: pa.RecordBatch) -> bool:
        """As `write_columns`, for the dicts that are the rows of `batch`."""
        return False

    def write_values(self, column: pa.Array) -> bool:
        """As `write_columns`, for records that are not tuples."""
        return False

    @abstractmethod
    def close(self) -> None:
        """Flush and close every stream. This is not called after a failure."""


class Writer(ABC):
    """An output format."""

    name: str = ""
    """The format name, which is empty for a custom writer."""

    @abstractmethod
    def open_sink(self, part: Part) -> Sink:
        """Return a sink that writes the files of `part`."""

    def create_record_validator(self) -> Callable[[Any], None] | None:
        """Return a function that raises FatalError for a record that would later cause a `BufferedRecordError`."""
        return None

    @property
    def may_rewrite_files(self) -> bool:
        """Whether `rewrite_file` may be called, which requires staged files to be readable."""
        return False

    def get_format_options(self, file_metadata: Sequence[bytes] = (), /) -> dict[str, Any]:
        """Return `Report.format_options`: the JSON values that a reader needs for parts with `file_metadata`."""
        return {}

    def merge_metadata(self, file_metadata: list[bytes], /) -> bytes | None:
        """Merge `file_metadata`, which is in part order. Return None if the files need no common metadata."""
        return None

    def match_existing_file(self, file_metadata: list[bytes], reader: Reader, file_range: FileRange, /) -> bytes | None:
        """As `merge_metadata`, for parts that must have the schema of `file_range`. Otherwise raise `UsageError`."""
        return self.merge_metadata(file_metadata)

    def render_empty_file(self, file_metadata: Sequence[bytes], /) -> bytes | None:
        """Return the content for each file that has no `file_metadata`, or None to leave such files unchanged."""
        return None

    def rewrite_file(self, source: BinaryIO, target: BinaryIO, metadata: bytes, /) -> None:
        """Copy the seekable `source` to `target` with the merged `metadata`. The caller closes both streams."""
        raise NotImplementedError


def describe_value(value: Any) -> str:
    """Return the type and abbreviated repr of `value` for an error message, as in `a set ({1, 2})`."""
    type_name = type(value).__name__
    return f"{'an' if type_name[0] in 'aeioAEIO' else 'a'} {type_name} ({_VALUE_REPR.repr(value)})"


def iter_batch_records(batch: pa.RecordBatch) -> Iterator[dict[str, Any]]:
    """Yield the rows of `batch` as dicts, converting one slice at a time to bound memory."""
    from zmr.serialization.arrow_values import to_python_rows

    starts = range(0, len(batch), _CONVERSION_BATCH_ROWS)
    return chain.from_iterable(to_python_rows(batch.slice(start, _CONVERSION_BATCH_ROWS)) for start in starts)
