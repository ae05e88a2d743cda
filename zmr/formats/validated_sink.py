"""A sink that detects an unwritable record immediately, rather than when its buffer is flushed."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from zmr.errors import FatalError
from zmr.formats.base import Sink

if TYPE_CHECKING:
    import pyarrow as pa


class UnwritableRecordError(FatalError):
    """The most recent `record` was not written. The sink remains usable, so the record can be skipped."""

    def __init__(self, message: str, record: Any = None) -> None:
        super().__init__(message)
        self.record = record


class ValidatedSink(Sink):
    """Passes each record that `validate_record` accepts to `sink`. With no `sink`, it only validates."""

    def __init__(self, sink: Sink | None, validate_record: Callable[[Any], None]) -> None:
        self._sink, self._validate_record = sink, validate_record

    def write_records(self, records: Iterable[Any]) -> None:
        """Write `records` up to the first invalid one, for which it raises `UnwritableRecordError`."""
        for record in records:
            try:
                self._validate_record(record)
            except FatalError as error:
                raise UnwritableRecordError(str(error), record) from None
            if self._sink:
                self._sink.write_records((record,))

    def write_batch(self, batch: pa.RecordBatch) -> None:
        """Write `batch`, whose columns already have types."""
        if self._sink:
            self._sink.write_batch(batch)

    def close(self) -> None:
        """Close `sink`, and take its metadata."""
        if self._sink:
            self._sink.close()
            self.file_metadata = self._sink.file_metadata
