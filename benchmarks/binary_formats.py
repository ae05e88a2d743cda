"""The inputs and the baselines with which `benchmarks.formats` measures web archives and Delta Lake tables."""

import datetime
from collections.abc import Callable, Iterable, Iterator
from compression import zstd
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import orjson
import pyarrow as pa
import warcio
from fastwarc.warc import ArchiveIterator, WarcRecordType
from isal import igzip

import zmr
from zmr.examples.demo_crawl import build_response_record

_URL = "http://a.example/"


class BinaryInput(NamedTuple):
    """A file or table, and a function that reads the same records from it with a library."""

    name: str
    format_name: str
    path: Path
    library_name: str
    read_records: Callable[[], Iterable[Any]]


def _build_derived_record(record_type: str, content_type: str, content: bytes) -> bytes:
    headers = f"WARC/1.0\r\nWARC-Type: {record_type}\r\nWARC-Target-URI: {_URL}\r\nWARC-Date: 2024-01-01T00:00:00Z\r\n"
    headers += "WARC-Record-ID: <urn:x:2>\r\nWARC-Refers-To: <urn:x:1>\r\nWARC-Identified-Content-Language: eng\r\n"
    return (
        f"{headers}Content-Type: {content_type}\r\nContent-Length: {len(content)}\r\n\r\n".encode()
        + content
        + b"\r\n\r\n"
    )


def _build_arc_record(url: str, content: bytes) -> bytes:
    return f"{url} 127.0.0.1 20240101000000 text/html {len(content)}\n".encode() + content + b"\n"


def _read_warc(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        for record in ArchiveIterator(file, WarcRecordType.response, auto_decode="all"):
            headers = {name.lower(): value for name, value in record.http_headers.items()}
            url, status = record.headers["WARC-Target-URI"], record.http_headers.status_code
            response = zmr.Response(url, status, headers, record.reader.read())
            response.id, response.date = record.record_id, record.record_date
            yield response


def _read_arc(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        for record in warcio.ArchiveIterator(file):
            if record.rec_type == "response":
                headers = {name.lower(): value for name, value in record.http_headers.headers}
                url, status = record.rec_headers["uri"], int(record.http_headers.get_statuscode())
                response = zmr.Response(url, status, headers, record.content_stream().read())
                digits = record.rec_headers["archive-date"]
                response.date = datetime.datetime.fromisoformat(f"{digits[:8]}T{digits[8:]}Z")
                yield response


def _read_wet(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        for record in ArchiveIterator(file, WarcRecordType.conversion, parse_http=False):
            headers, text = record.headers, record.reader.read().decode()
            fields = headers["WARC-Refers-To"], headers["WARC-Identified-Content-Language"]
            yield zmr.WetRecord(headers["WARC-Target-URI"], text, record.record_id, record.record_date, *fields)


def _read_wat(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        for record in ArchiveIterator(file, WarcRecordType.metadata, parse_http=False):
            headers, metadata = record.headers, orjson.loads(record.reader.read())
            fields = record.record_id, record.record_date, headers["WARC-Refers-To"]
            yield zmr.WatRecord(headers["WARC-Target-URI"], metadata, *fields)


def _read_delta(path: Path) -> Iterator[Any]:
    import deltalake

    for batch in deltalake.DeltaTable(path).to_pyarrow_dataset().to_batches(batch_size=2048, use_threads=False):
        yield from batch.to_pylist()


def iter_binary_inputs(directory: Path, lines: list[str], rows: list[dict[str, Any]]) -> Iterator[BinaryInput]:
    """Write each input to `directory`. Records are about as large as Common Crawl's, and compressed separately."""
    import deltalake  # Only this benchmark needs the extra.

    starts = range(0, len(lines), 100)
    pages = ["\n".join(lines[start : start + 400]).encode() for start in starts]
    responses = [build_response_record(_URL, page) for page in pages]
    description = b"1 0 Test\nURL IP-address Archive-date Content-type Archive-length\n"
    arc_records = [_build_arc_record("filedesc://a.arc", description)]
    arc_records += [_build_arc_record(_URL, b"HTTP/1.0 200 OK\r\nServer: a\r\n\r\n" + page) for page in pages]
    texts = ["\n".join(lines[start : start + 100]).encode() for start in starts]
    wet_records = [_build_derived_record("conversion", "text/plain", text) for text in texts]
    documents = [orjson.dumps({"Envelope": {"Links": rows[start : start + 40]}}) for start in starts]
    wat_records = [_build_derived_record("metadata", "application/json", document) for document in documents]
    for name, format_name, records, library_name, read_records in [
        ("warc", "warc", responses, "fastwarc", _read_warc),
        ("arc", "warc", arc_records, "warcio", _read_arc),
        ("wet", "wet", wet_records, "fastwarc", _read_wet),
        ("wat", "wat", wat_records, "fastwarc", _read_wat),
    ]:
        path = directory / f"crawl.{name}.gz"
        path.write_bytes(b"".join(map(igzip.compress, records)))
        yield BinaryInput(name, format_name, path, library_name, partial(read_records, path))

    path, dictionary = directory / "crawl.warc.zst", zstd.train_dict([line.encode() for line in lines[:2000]], 4096)
    header = b"\x5d\x2a\x4d\x18" + len(dictionary).to_bytes(4, "little") + dictionary.dict_content
    path.write_bytes(header + b"".join(zstd.compress(record, zstd_dict=dictionary) for record in responses))
    yield BinaryInput("warc.zst", "warc", path, "fastwarc", partial(_read_warc, path))

    path = directory / "delta"
    deltalake.write_deltalake(path, pa.Table.from_pylist(rows))
    yield BinaryInput("delta", "delta", path, "deltalake", partial(_read_delta, path))
