"""Fuzz target for CSV detection and field parsing, line separators, JSON documents, archives and Hadoop's blocks."""

import io
import json
import tarfile
import tempfile
import zipfile
import zlib
from datetime import date, datetime, time
from pathlib import Path
from unittest.mock import patch

import cramjam
import lz4.block

import zmr
from tests.fuzz.mutation import DataProvider, mutate_bytes
from tests.support.format_harness import read_blocks
from zmr.errors import ZmrError
from zmr.formats.archives import members
from zmr.formats.csv import dialect
from zmr.formats.csv import reader as csv_reader
from zmr.formats.json import reader as json_reader

_TOKENS = [b"\n", b"\r", b'"', b",", b";", b" ", b"\\", b"\t", b"|", b".", b"/", b"1", b"[", b"]", b"{", b"}", b"\xff"]
_TYPES = {"n": int, "f": float, "day": date}
_TEXT_CASES = [
    (zmr.Csv(), b'sep=;\nTitle;;\n;;\na;b;\n"x\n;y";1,5;\n;;\nz;2;\n'),
    (zmr.Csv(), b'# note\nname , 2019, 2020\nAnn  , " a\n, ""b"" " , 3\nBob, c"d, 4\n'),
    (zmr.Csv(escape="\\", null=["", "\\N"]), b'a,b\n"27\\" \\\\",\\N\nC:\\d\\,""\n"\\"\n",\n'),
    (zmr.Csv(types=_TYPES), b"N;f;Day\n1.0;1.234,5;1 May 2024\n1 200;2,5e3;31/01/2024\n3;1.234;01/05/2024\n"),
    (zmr.Csv(), b"a,b\n,\n1,2\n,\n,\n"),
    (zmr.Csv(escape="\\"), b'a,b\n"\\"x\\\\",y\\\\\n"\\\\\\"",z\n'),
    (zmr.Tsv(types={"t": time, "ok": bool, "at": datetime}), b"t\tok\tat\n3:04 PM\tyes\tMay 1, 2024 9:00+02\n"),
    (zmr.Csv(names=["a", "b"]), b"Title\nA|B|\n1|2|\n3|4|\n"),
    (zmr.Csv(header=False, quote=None), b"1; x\n2; y\n"),
    (zmr.Lines(separator="\r\n", errors="replace"), b"a\rb\r\n\r\nc\nd\r\ne"),
    (zmr.Lines(separator="||"), b"a|||b||||c"),
]
_JSON_DOCUMENTS = [b'[{"a": [{"a": "\\\\"}, {"a": "\\"],"}]},\n {"a": NaN}, 12, []]', b'{"a":\n[1]}{"b": "}"}\n12\n[3]']


def fuzz_input(data):
    """Check one of the parsers with a mutated file."""
    provider = DataProvider(data)
    with tempfile.TemporaryDirectory() as directory:
        provider.choose_item([_check_text, _check_text, _check_json, _check_container])(provider, Path(directory))


def _read_records(reader, path, split_size=None):
    """Return the `repr` of each record, with None for a bad one, or None if the reader rejects the file."""
    try:
        return [
            None if index in block.decode_errors else repr(record)
            for block in read_blocks(reader, path, split_size)
            for index, record in enumerate(block.to_records())
        ]
    except ZmrError:
        return None


def _check_text(provider, directory):
    """The records depend neither on the split size, nor on which of the bulk and row parsers runs."""
    reader, content = provider.choose_item(_TEXT_CASES)
    (path := directory / "input").write_bytes(content := mutate_bytes(content, provider, _TOKENS))
    expected = _read_records(reader, path)
    with patch.object(csv_reader, "_MIN_ARROW_BYTES", 0), patch.object(dialect, "_MIN_VECTORIZED_BYTES", 0):
        assert _read_records(reader, path, 8 + provider.consume_int(64)) == expected, (reader, content)
    with patch.object(csv_reader._ChunkParser, "_should_check_rows", return_value=True):
        assert _read_records(reader, path) == expected, (reader, content)


def _check_json(provider, directory):
    """The records do not depend on the chunk size, and an array is accepted exactly if `json` accepts it."""
    content = mutate_bytes(provider.choose_item(_JSON_DOCUMENTS), provider, _TOKENS)
    (path := directory / "input").write_bytes(content)
    records = _read_records("json", path)
    with patch.object(json_reader, "BLOCK_BYTES", 1 + provider.consume_int(12)):
        assert _read_records("json", path) == records, content
    if content.startswith(b"["):
        try:
            expected = list(map(repr, json.loads(content.decode())))
        except ValueError:
            expected = None
        assert records == expected, content


def _check_container(provider, directory):
    """A corrupt archive or block file raises a zmr error, or is read."""
    name, content = provider.choose_item(_CONTAINERS)
    (path := directory / name).write_bytes(mutate_bytes(content, provider))
    with patch.object(members, "MAX_BUFFERED_MEMBER_BYTES", provider.choose_item([0, 100])):
        _read_records("lines", path)


def _create_containers():
    content = b"one\ntwo\n"
    with zipfile.ZipFile(zip_buffer := io.BytesIO(), "w") as archive:
        for method in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2):
            archive.writestr(zipfile.ZipInfo(f"{method}.txt"), content, method)
    with tarfile.open(fileobj=(tar_buffer := io.BytesIO()), mode="w") as archive:
        info = tarfile.TarInfo("é.txt")
        info.size = len(content)
        archive.addfile(info, io.BytesIO(content))
    containers = [("a.zip", zip_buffer.getvalue()), ("a.tar", tar_buffer.getvalue()[:2560])]
    chunks = {
        "a.snappy": bytes(cramjam.snappy.compress_raw(content)),
        "a.lz4": lz4.block.compress(content, store_size=False),
    }
    for name, chunk in chunks.items():
        containers.append((name, 2 * (len(content).to_bytes(4) + len(chunk).to_bytes(4) + chunk)))
    return [*containers, ("a.deflate", 2 * zlib.compress(content))]


_CONTAINERS = _create_containers()
