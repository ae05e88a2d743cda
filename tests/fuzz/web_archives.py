"""Fuzz target for WARC, ARC, WET and WAT files, the HTTP responses in them, and the dictionary of a `.warc.zst`."""

import gzip
import tempfile
from compression import zstd

from tests.fuzz.mutation import DataProvider, mutate_bytes
from zmr.errors import ZmrError
from zmr.examples.demo_crawl import build_response_record
from zmr.formats import get_reader
from zmr.model.stages import FileRange

_CHUNKED = build_response_record("http://a.example/", b"3\r\none\r\n0\r\n\r\n", "Transfer-Encoding: chunked")
_COMPRESSED = build_response_record("http://b.example/", gzip.compress(b"two", mtime=0), "Content-Encoding: gzip")
_HEADERS = b"WARC/1.0\r\nWARC-Target-URI: http://a.example/\r\nWARC-Date: 2024-01-01T00:00:00Z\r\nContent-Length: 8\r\n"
_ARC_HEADER = b"filedesc://a.arc 0.0.0.0 20240101000000 text/plain 4\n1 0\n\n"
_ARC_RECORD = b"http://a.example/ 127.0.0.1 20240101000000 text/html 22\nHTTP/1.0 200 OK\r\n\r\none\n"
_DICTIONARY_FRAME = b"\x5d\x2a\x4d\x18" + len(_CHUNKED).to_bytes(4, "little") + _CHUNKED
FILES = [
    ("warc", ".warc", _CHUNKED + _COMPRESSED),
    ("warc", ".arc", _ARC_HEADER + 2 * _ARC_RECORD),
    ("warc", ".warc.zst", _DICTIONARY_FRAME + zstd.compress(_CHUNKED, zstd_dict=zstd.ZstdDict(_CHUNKED, is_raw=True))),
    ("wet", ".wet", 2 * (_HEADERS + b"WARC-Type: conversion\r\n\r\nsome tex\r\n\r\n")),
    ("wat", ".wat", _HEADERS + b'WARC-Type: metadata\r\nContent-Type: application/json\r\n\r\n{"a": 1}\r\n\r\n'),
]
_TOKENS = [
    b"\n",
    b"\r\n",
    b"\r\n\r\n",
    b" ",
    b":",
    b"\0",
    b"\xff",
    b"-1",
    b"9" * 25,
    b"WARC/1.0\r\n",
    b"0001",
    b"\\ud800",
]


def fuzz_input(data):
    """Check that a mutated file yields records that convert to a batch, or raises `ZmrError`."""
    provider = DataProvider(data)
    format_name, extension, original = provider.choose_item(FILES)
    content = mutate_bytes(original, provider, _TOKENS)
    with tempfile.NamedTemporaryFile(suffix=extension) as file:
        file.write(content)
        file.flush()
        file_range = FileRange(file.name, 0, len(content), len(content))
        try:
            for block in get_reader(format_name).read_blocks(file_range, arrow=True):
                assert len(block.to_batch()) == len(block) - len(block.decode_errors)
                assert not (content == original and block.decode_errors)
        except ZmrError:
            assert content != original
