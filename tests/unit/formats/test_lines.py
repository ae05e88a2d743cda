"""Reading and writing the `lines` format."""

import codecs
import gzip
import io
import random

import pyarrow as pa
import pytest

import zmr
from tests.support.format_harness import (
    list_split_sizes,
    read_batches,
    read_blocks,
    read_records,
    read_records_and_errors,
    save_file,
    write_part,
)
from zmr.errors import FatalError, UsageError
from zmr.formats import get_reader, streams
from zmr.formats.text import splitter
from zmr.model.stages import FileRange


@pytest.mark.parametrize("buffer_size", [1, 2, 3, 5, 1000])
@pytest.mark.parametrize("byte_order_mark", [b"", codecs.BOM_UTF8])
def test_each_line_is_read_once_at_every_split_and_buffer_size(tmp_path, monkeypatch, buffer_size, byte_order_mark):
    monkeypatch.setattr(splitter, "MIN_READ_BYTES", buffer_size)
    monkeypatch.setattr(streams, "BLOCK_BYTES", buffer_size)
    path = save_file(tmp_path, byte_order_mark + "a\r\n\nbbbbbbbbbbbb\né\nz".encode())
    for split_size in list_split_sizes(path):
        assert read_records("lines", path, split_size) == ["a", "", "b" * 12, "é", "z"]


@pytest.mark.parametrize("seed", range(20))
def test_line_boundaries_match_universal_newlines(tmp_path, monkeypatch, seed):
    random_generator = random.Random(seed)
    monkeypatch.setattr(splitter, "MIN_READ_BYTES", random_generator.randint(1, 9))
    content = "".join(random_generator.choices(["a", "é", "\n", "\r", "\r\n", "\u2028", "\x0c"], k=40))
    expected = [line.removesuffix("\n") for line in io.StringIO(content, newline=None)]
    path = save_file(tmp_path, content)
    for split_size in (1, 2, 3, 7, 1000):
        assert read_records("lines", path, split_size) == expected
        assert read_batches("lines", path, split_size) == [{"line": line} for line in expected]


@pytest.mark.parametrize("split_size", [1, 4, 100])
def test_each_record_has_byte_offset_and_line_number(tmp_path, split_size):
    path = save_file(tmp_path, "é\r\n\nb\rc")
    locations = [
        (block.get_position(index).offset, block.describe_location(index))
        for block in read_blocks("lines", path, split_size)
        for index in range(len(block))
    ]
    assert locations == [(offset, f"{path}, line {line}") for line, offset in enumerate([0, 4, 5, 7], 1)]


@pytest.mark.parametrize(("name", "compress"), [("a.txt", bytes), ("a.gz", gzip.compress)])
def test_undecodable_line_does_not_affect_adjacent_lines(tmp_path, name, compress):
    path = save_file(tmp_path, compress(b"ok\n\xff\nok\n"), name)
    records, [message] = read_records_and_errors("lines", path, 2)
    assert records == ["ok", "ok"]
    assert message.startswith(f"{path}, line 2: not utf-8") and "encoding=" in message
    assert read_batches("lines", path) == [{"line": "ok"}] * 2


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-32-be", "utf-8-sig", "cp500"])
def test_declared_encoding_round_trips(tmp_path, encoding):
    lines = zmr.Lines(encoding=encoding)
    path = write_part(lines, tmp_path, ["café"], ["", "naïve"])
    assert path.read_bytes() == "café\n\nnaïve\n".encode(encoding)
    assert read_records(lines, path, 3) == ["café", "", "naïve"]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_file_without_a_byte_order_mark_is_rejected_when_read_as_utf8(tmp_path, encoding):
    with pytest.raises(FatalError, match="encoding='utf-16"):
        read_records("lines", save_file(tmp_path, "ab\ncd\n".encode(encoding)))


def test_offset_beyond_four_gigabytes_is_exact(tmp_path):
    path, offset = tmp_path / "sparse", 2**32 + 5
    with path.open("wb") as file:
        file.seek(offset - 1)
        file.write(b'\n{"far": 1}\n')
    [block] = get_reader("jsonl").read_blocks(FileRange(str(path), 2**32, offset + 11, offset + 11))
    assert (block.to_records(), block.get_position(0).offset) == ([{"far": 1}], offset)
    assert block.describe_location(0) == f"{path}, byte 4,294,967,301"


def test_line_longer_than_the_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(splitter.LINE_SPLITTER, "max_record_bytes", 100)
    with pytest.raises(FatalError, match="byte 2: a record is longer than the limit of 100 B"):
        read_records("lines", save_file(tmp_path, "a\n" + "b" * 101 + "\nc\n"))


def test_file_truncated_after_planning_is_an_error(tmp_path):
    with pytest.raises(FatalError, match="ends at byte 2"):
        list(get_reader("lines").read_blocks(FileRange(str(save_file(tmp_path, "a\n")), 0, 9, 9)))


@pytest.mark.parametrize(
    ("record", "message"),
    [("a\nb", "line terminator"), ("a\r", "line terminator"), (("a", 1), "a tuple"), ("\udc80", "surrogate")],
)
def test_record_that_is_not_one_encodable_line_is_rejected(tmp_path, record, message):
    with pytest.raises(FatalError, match=message):
        write_part("lines", tmp_path, [record])


def test_batch_of_one_column_is_written_as_lines(tmp_path):
    batch = pa.record_batch({"any": ["excluded", "é", ""]})[1:]
    assert write_part("lines", tmp_path, ["a"], batches=[batch]).read_text() == "a\né\n\n"


@pytest.mark.parametrize("options", [{"encoding": "klingon"}, {"compression": "rar"}, {"by": "day"}])
def test_invalid_option_is_rejected_by_the_constructor(options):
    with pytest.raises(UsageError):
        zmr.Lines(**options)
