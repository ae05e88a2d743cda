"""Fuzz target for the readers whose framing zmr implements: lines, JSON, JSON Lines, CSV, TSV and the native format."""

import tempfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace

from tests.fuzz.mutation import DataProvider, mutate_bytes
from zmr.errors import ZmrError
from zmr.formats import get_reader, get_writer
from zmr.model.stages import FileRange

NATIVE_RECORDS = [{"id": 1, "text": "é"}, [2.5, None], "three"]
CONTENT_BY_FORMAT = {
    "lines": "first\nsecond é\r\n\nlast".encode(),
    "jsonl": b'{"id": 1, "tags": ["a", null]}\n\n2.5\r\n"three"\n',
    "csv": b'id,text\r\n1,"two\nlines"\n2,"say ""so"", then"\n3,\n',
    "json": b'[{"id": 1, "tags": [{"id": "\\"],"}]},\n {"id": 2.5}, "three", []]',
    "tsv": b'id\ttext\n1\t"a\tb"\n2\tplain\n',
}
_TOKENS = [b"\n", b"\r", b"\r\n", b'"', b'""', b",", b"\t", b"\0", b"\xff", b"\xef\xbb\xbf", b"[", b"{", b"\\"]
_DECODE_ERROR = "decode error"


def fuzz_input(data):
    """Check that a mutated file yields the same records at any split offset, or raises `ZmrError`."""
    provider = DataProvider(data)
    format_name = provider.choose_item([*CONTENT_BY_FORMAT, "zmr"])
    content = mutate_bytes(CONTENT_BY_FORMAT.get(format_name) or _build_native_file(), provider, _TOKENS)
    size_bytes = len(content)
    with tempfile.NamedTemporaryFile() as file:
        file.write(content)
        file.flush()
        expected = _read_records(format_name, FileRange(file.name, 0, size_bytes, size_bytes))
        if format_name == "zmr" and expected is not None and size_bytes:
            assert expected == list(map(repr, NATIVE_RECORDS))
        if size_bytes > 1 and get_reader(format_name).is_splittable(file.name):
            split_offset = 1 + provider.consume_int(size_bytes - 1)
            head = _read_records(format_name, FileRange(file.name, 0, split_offset, size_bytes))
            tail = _read_records(format_name, FileRange(file.name, split_offset, size_bytes, size_bytes))
            if all(records is not None and _DECODE_ERROR not in records for records in (expected, head, tail)):
                assert head + tail == expected, (content, split_offset)


def _read_records(format_name, file_range):
    """Return the `repr` of each record in `file_range`, or None if the reader rejects the file."""
    try:
        return [
            _DECODE_ERROR if index in block.decode_errors else repr(record)
            for block in get_reader(format_name).read_blocks(file_range)
            for index, record in enumerate(block.to_records())
        ]
    except ZmrError:
        return None


@cache
def _build_native_file():
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "part")
        sink = get_writer("zmr").open_sink(SimpleNamespace(create_file=lambda *_: path.open("wb")))
        sink.write_records(NATIVE_RECORDS)
        sink.close()
        return path.read_bytes()
