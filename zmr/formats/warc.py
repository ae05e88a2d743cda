"""The formats of web archives: `warc` for HTTP responses, `wet` for extracted text and `wat` for metadata."""

import datetime
import json
import re
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import msgspec

from zmr.errors import UsageError, make_missing_extra_error
from zmr.formats.base import Block, Reader
from zmr.formats.blocks import ListBlock, RecordLocator
from zmr.formats.streams import BATCH_BYTES, BLOCK_BYTES, MAX_RECORD_BYTES
from zmr.formats.warc_container import ContainerRecord, FormatName, iter_container_records
from zmr.model.stages import FileRange

if TYPE_CHECKING:
    import pyarrow as pa

_CHARSET = re.compile(r"""charset\s*=\s*["']?([\w.:-]+)""", re.IGNORECASE)
_ERROR_HANDLERS = ("strict", "replace", "ignore", "backslashreplace", "surrogateescape")
_RECORD_OVERHEAD_BYTES = 512
"""The approximate memory of a record without content."""
_decode_json = msgspec.json.Decoder().decode

type _Decoder = Callable[[ContainerRecord], tuple[Any, int]]
"""Returns a record and the number of bytes that decoding added. Raises ValueError for a bad record."""


class _ResponseFields(NamedTuple):
    url: str
    status: int
    headers: dict[str, str]
    """The values by lower-case name. The values of a repeated header are joined by commas."""
    body: bytes
    """The body, with its transfer and content encodings decoded."""


class Response(_ResponseFields):
    """An HTTP response from a web archive: the tuple `(url, status, headers, body)`, with further attributes."""

    id: str | None = None
    """The `WARC-Record-ID`, as in `<urn:uuid:...>`. An ARC record has none."""
    date: datetime.datetime | None = None
    """The time of capture, with a time zone."""

    @property
    def media_type(self) -> str:
        """The media type in `Content-Type`, such as `text/html`."""
        # A repeated header has its values joined by commas.
        return self.headers.get("content-type", "").partition(";")[0].partition(",")[0].strip().lower()

    @property
    def charset(self) -> str | None:
        """The text encoding in `Content-Type`, if any."""
        match = _CHARSET.search(self.headers.get("content-type", ""))
        return match[1] if match else None

    def _replace(self, /, **changes: Any) -> Self:
        response = super()._replace(**changes)
        vars(response).update(vars(self))
        return response

    __replace__ = _replace


class WetRecord(NamedTuple):
    """The text of one page, from a WET file."""

    url: str
    text: str
    id: str | None
    date: datetime.datetime | None
    refers_to: str | None
    """The id of the response in the crawl's WARC file."""
    language: str | None
    """The detected languages as comma-separated ISO 639-3 codes, as in `deu,eng`."""


class WatRecord(NamedTuple):
    """The metadata of one WARC record, from a WAT file."""

    url: str
    metadata: Any
    """The parsed JSON, with the keys `Container` and `Envelope`."""
    id: str | None
    date: datetime.datetime | None
    refers_to: str | None
    """The id of the record in the crawl's WARC file."""


@dataclass(frozen=True)
class _WebArchiveReader(Reader):
    _format_name: ClassVar[FormatName]
    _block_bytes: ClassVar[int] = 4 * BLOCK_BYTES

    def __post_init__(self) -> None:
        try:
            import fastwarc  # noqa: F401
        except ImportError:
            raise make_missing_extra_error(f"Reading {self._format_name.upper()}", "web") from None

    @abstractmethod
    def _create_decoder(self) -> _Decoder: ...

    def read_blocks(self, file_range: FileRange, *, arrow: bool = False) -> Iterator[Block]:
        """Yield the records of the entire file."""
        decode_record = self._create_decoder()
        column_types = _get_column_types(self._format_name) if arrow else {}
        max_block_bytes = BATCH_BYTES if arrow else self._block_bytes
        container_records = iter_container_records(file_range, self._format_name)
        while True:
            records: list[Any] = []
            decode_errors: dict[int, Exception] = {}
            locator = _ByteOffsetLocator(file_range.path, 0, [])
            block_bytes = 0
            for source in container_records:
                try:
                    record, decoded_bytes = decode_record(source)
                except (ValueError, RecursionError) as error:
                    subject = "the response from" if self._format_name == "warc" else "the record for"
                    decode_errors[len(records)] = ValueError(f"{subject} {source.url} cannot be decoded: {error}")
                    record, decoded_bytes = source.content, 0
                records.append(record)
                locator.offsets.append(source.offset)
                block_bytes += len(source.content) + decoded_bytes + _RECORD_OVERHEAD_BYTES
                if block_bytes >= max_block_bytes:
                    break
            if not records:
                return
            yield _WebArchiveBlock(records, locator, decode_errors, column_types=column_types)


@dataclass(frozen=True)
class Warc(_WebArchiveReader):
    """Reads each HTTP response of a WARC or ARC file as a `Response`."""

    _format_name = "warc"

    def _create_decoder(self) -> _Decoder:
        from zmr.formats.http_response import parse_response

        def decode_response(source: ContainerRecord) -> tuple[Response, int]:
            response = Response(source.url, *parse_response(source.content, MAX_RECORD_BYTES))
            response.id, response.date = source.headers.get("WARC-Record-ID"), source.date
            return response, len(response.body)

        return decode_response


@dataclass(frozen=True, kw_only=True)
class Wet(_WebArchiveReader):
    """Reads each page of a WET file as a `WetRecord`."""

    _format_name = "wet"

    errors: str = "strict"
    """How invalid UTF-8 is decoded, as in `bytes.decode`. With `strict`, it makes a bad record."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.errors not in _ERROR_HANDLERS:
            raise UsageError(f"errors must be one of {', '.join(_ERROR_HANDLERS)}, not {self.errors!r}")

    def _create_decoder(self) -> _Decoder:
        return self._decode_record

    def _decode_record(self, source: ContainerRecord) -> tuple[WetRecord, int]:
        try:
            text = source.content.decode("utf-8", self.errors)
        except UnicodeDecodeError as error:
            raise ValueError(f"{error}. To keep such text, use zmr.Wet(errors='replace')") from None
        get_header = source.headers.get
        record_id, refers_to = get_header("WARC-Record-ID"), get_header("WARC-Refers-To")
        language = get_header("WARC-Identified-Content-Language")
        return WetRecord(source.url, text, record_id, source.date, refers_to, language), 0


@dataclass(frozen=True)
class Wat(_WebArchiveReader):
    """Reads each metadata record of a WAT file as a `WatRecord`."""

    _format_name = "wat"
    _block_bytes = BLOCK_BYTES // 2

    def _create_decoder(self) -> _Decoder:
        return _decode_wat_record


def _decode_wat_record(source: ContainerRecord) -> tuple[WatRecord, int]:
    try:
        metadata = _decode_json(source.content)
    except ValueError:
        metadata = json.loads(source.content, strict=False)  # Pages contain lone surrogates and control characters.
    get_header = source.headers.get
    return WatRecord(source.url, metadata, get_header("WARC-Record-ID"), source.date, get_header("WARC-Refers-To")), 0


class _WebArchiveBlock(ListBlock):
    def to_batch(self) -> pa.RecordBatch:
        import pyarrow as pa

        from zmr.formats.arrow.conversion import make_array

        records = [record for index, record in enumerate(self.records) if index not in self.decode_errors]
        columns = {}
        for name, arrow_type in self.column_types.items():
            values = [getattr(record, name) for record in records]
            if name == "metadata":  # Its keys include HTTP header names, so it has no fixed struct type.
                values = list(map(json.dumps, values))
            columns[name] = make_array(values, name, arrow_type)
        return pa.record_batch(columns)


@dataclass
class _ByteOffsetLocator(RecordLocator):
    offsets: list[int]

    def get_offset(self, index: int) -> int:
        return self.offsets[index]

    def describe_location(self, index: int) -> str:
        return f"{self.path}, byte {self.offsets[index]:,}"


def _get_column_types(format_name: FormatName) -> dict[str, pa.DataType]:
    import pyarrow as pa

    text = pa.string()
    identity = {"id": text, "date": pa.timestamp("us", "UTC")}
    return {
        "warc": {"url": text, "status": pa.int64(), "headers": pa.map_(text, text), "body": pa.binary(), **identity},
        "wet": {"url": text, "text": text, **identity, "refers_to": text, "language": text},
        "wat": {"url": text, "metadata": text, **identity, "refers_to": text},
    }[format_name]
