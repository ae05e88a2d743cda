"""Parsing of the HTTP responses that crawlers record.

Servers mislabel bodies, and crawlers store decoded bodies under the original headers. An encoding that a header
names is therefore decoded only if the body is in that encoding.
"""

import re
import zlib
from collections.abc import Callable
from compression import zstd
from functools import partial
from typing import Any

import brotli
from isal import isal_zlib

_MAX_HEADER_BYTES = 1 << 20
_STATUS_LINE = re.compile(rb"\s*HTTP/[\d.]+[ \t]+(\d{3})\b[^\n]*", re.IGNORECASE)
_HEADER_END = re.compile(rb"\n[ \t\r]*(?:\n|\Z)|\Z")
_CHUNK_SIZE_LINE = re.compile(rb"[ \t]*([0-9a-fA-F]{1,16})[ \t]*(?:;[^\r\n]*)?\r\n")
_TRUNCATED_CHUNK_SIZE_LINE = re.compile(rb"\r|[0-9a-fA-F]{1,16}(?:;[^\r\n]*)?\r?")
_TRAILER_START = re.compile(rb"[\r\n]|[\w-]+:|\Z")
_BINARY_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
_SIGNATURE_BYTES = 10
_TEXT_SAMPLE_BYTES = 1024
_DECOMPRESSION_ERRORS: tuple[Any, ...] = (zlib.error, isal_zlib.error, zstd.ZstdError, brotli.error)


type _Decompressed = tuple[bytes, bool]
"""The decompressed data, and whether the input ended exactly at the end of a compressed stream."""


def parse_response(message: bytes, max_body_bytes: int) -> tuple[int, dict[str, str], bytes]:
    """Return the status, the headers by lower-case name, and the decoded body of the final response in `message`.

    A truncated body is decoded up to the truncation. Raise ValueError for a missing status line, corrupt compressed
    data, or a body longer than `max_body_bytes`.
    """
    status, headers, body_offset = _parse_head(message, 0)
    while status < 200 and _STATUS_LINE.match(message, body_offset):
        status, headers, body_offset = _parse_head(message, body_offset)
    body = message[body_offset:]
    encodings = f"{headers.get('content-encoding', '')},{headers.get('transfer-encoding', '')}"
    encoding_names = [name.strip() for name in encodings.lower().split(",")]
    if "chunked" in encoding_names:
        body = _join_chunks(body)
    for name in reversed(encoding_names):
        if name in _DECOMPRESSORS:
            body = _decompress_body(body, name, max_body_bytes + 1)
            if len(body) > max_body_bytes:
                raise ValueError(f"the decompressed body is longer than the limit of {max_body_bytes:,} bytes")
    return status, headers, body


def _parse_head(message: bytes, offset: int) -> tuple[int, dict[str, str], int]:
    """Return the status and the headers of the response at `offset`, and the offset of its body."""
    status_line = _STATUS_LINE.match(message, offset)
    if not status_line:
        raise ValueError("it has no HTTP status line")
    header_end = _HEADER_END.search(message, status_line.end())
    assert header_end
    if header_end.start() - offset > _MAX_HEADER_BYTES:
        raise ValueError(f"the HTTP headers are longer than the limit of {_MAX_HEADER_BYTES:,} bytes")
    headers: dict[str, str] = {}
    name = ""
    for line in message[status_line.end() + 1 : header_end.start()].decode("latin-1").split("\n"):
        if name and line[0] in " \t":
            headers[name] += " " + line.strip(" \t\r")
            continue
        field_name, colon, value = line.partition(":")
        if colon:
            name = field_name.strip().lower()
            value = value.strip(" \t\r")
            headers[name] = f"{headers[name]}, {value}" if name in headers else value
    return int(status_line[1]), headers, header_end.end()


def _join_chunks(body: bytes) -> bytes:
    """Remove chunked framing. From the first byte that is not valid framing, `body` is returned unchanged."""
    chunks: list[bytes] = []
    offset = 0
    while size_line := _CHUNK_SIZE_LINE.match(body, offset):
        chunk_size = int(size_line[1], 16)
        if chunk_size == 0:
            return b"".join(chunks) if chunks or _TRAILER_START.match(body, size_line.end()) else body
        offset = min(size_line.end() + chunk_size, len(body))
        chunks.append(body[size_line.end() : offset])
        if body.startswith(b"\r\n", offset):
            offset += 2
    if not (chunks and _TRUNCATED_CHUNK_SIZE_LINE.fullmatch(body, offset)):
        chunks.append(body[offset:])
    return b"".join(chunks)


def _decompress_body(body: bytes, encoding: str, max_bytes: int) -> bytes:
    """Return about `max_bytes` at most of the decompressed `body`, or `body` itself if it is not in `encoding`."""
    # Raw deflate and Brotli have no signature, so text can be a valid prefix of either.
    is_text = not _BINARY_BYTE.search(body, 0, _TEXT_SAMPLE_BYTES)
    for decompress in _DECOMPRESSORS[encoding]:
        try:
            decompress(body[:_SIGNATURE_BYTES], _SIGNATURE_BYTES)
        except _DECOMPRESSION_ERRORS:
            continue
        try:
            data, is_complete = decompress(body, max_bytes)
        except _DECOMPRESSION_ERRORS as error:
            if is_text:
                continue
            raise ValueError(f"the {encoding} body is corrupt: {error}") from None
        if is_complete or len(data) >= max_bytes or not is_text:
            return data
    return body


def _decompress_members(factory: Callable[[], Any], signature: bytes, data: bytes, max_bytes: int) -> _Decompressed:
    """Decompress the first member of `data`, and each following member that starts with a non-empty `signature`."""
    # isal does not check the signature until it has a complete header.
    if not data.startswith(signature[: len(data)]):
        raise zlib.error(f"the data does not start with {signature!r}")
    members = []
    while True:
        decompressor = factory()
        members.append(decompressor.decompress(data, max_bytes))
        max_bytes -= len(members[-1])
        data = decompressor.unused_data
        if not (max_bytes > 0 and signature and data.startswith(signature)):
            return b"".join(members), decompressor.eof and not data


def _decompress_brotli(data: bytes, max_bytes: int) -> _Decompressed:
    decompressor = brotli.Decompressor()
    blocks = []
    while max_bytes > 0 and (block := decompressor.process(data, output_buffer_limit=min(max_bytes, 1 << 20))):
        blocks.append(block)
        max_bytes -= len(block)
        data = b""
    return b"".join(blocks), decompressor.is_finished()


_decompress_gzip = partial(_decompress_members, partial(isal_zlib.decompressobj, 16 + zlib.MAX_WBITS), b"\x1f\x8b\x08")
_decompress_raw_deflate = partial(_decompress_members, partial(zlib.decompressobj, -zlib.MAX_WBITS), b"")
_DECOMPRESSORS: dict[str, list[Callable[[bytes, int], _Decompressed]]] = {
    "gzip": [_decompress_gzip],
    "x-gzip": [_decompress_gzip],
    "deflate": [partial(_decompress_members, zlib.decompressobj, b""), _decompress_raw_deflate],
    "zstd": [partial(_decompress_members, zstd.ZstdDecompressor, b"\x28\xb5\x2f\xfd")],
    "br": [_decompress_brotli],
}
