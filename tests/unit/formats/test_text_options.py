"""Line separators, error handlers, UTF-16 byte order marks and long compression windows."""

import codecs
import lzma
from compression import zstd

import pytest

import zmr
from tests.support.format_harness import (
    list_split_sizes,
    read_batches,
    read_records,
    read_records_and_errors,
    save_file,
    write_part,
)
from zmr.errors import FatalError, UsageError


@pytest.mark.parametrize("encoding", ["utf-8", "shift_jis", "utf-16"])
@pytest.mark.parametrize("separator", ["\n", "\r\n", "\0", "|", "<end>", "\n\n", "§"])
def test_lines_end_only_at_the_separator(tmp_path, separator, encoding):
    lines = ["a\rb", "", "ポ", "\rc" if separator == "\n" else "\nc\nd", "", "e\r"]
    text_format = zmr.Lines(separator=separator, encoding=encoding)
    path = write_part(text_format, tmp_path, lines)
    assert path.read_bytes().decode(encoding) == separator.join([*lines, ""])
    for split_size in list_split_sizes(path):
        assert read_records(text_format, path, split_size) == lines
    assert read_batches(text_format, path) == [{"line": line} for line in lines]


def test_line_numbers_count_separators(tmp_path):
    path = save_file(tmp_path, b"a\rb\n\xff\r\nc")
    records, [message] = read_records_and_errors(zmr.Lines(separator="\n"), path)
    assert records == ["a\rb", "c"] and "line 2" in message and "errors='replace'" in message


@pytest.mark.parametrize("line", ["a\n\nb", "a\n"])
def test_line_that_would_be_split_is_not_written(tmp_path, line):
    with pytest.raises(FatalError, match="would be split"):
        write_part(zmr.Lines(separator="\n\n"), tmp_path, [line])


@pytest.mark.parametrize("errors", ["replace", "ignore", "backslashreplace"])
def test_error_handler_applies_to_every_text_format(tmp_path, errors):
    expected = [{"line": b"a\xffb".decode(errors=errors)}]
    assert read_records(zmr.Lines(errors=errors), save_file(tmp_path, b"a\xffb\n")) == [expected[0]["line"]]
    assert read_batches(zmr.Lines(errors=errors), tmp_path / "input") == expected
    cases = [(zmr.Csv, b"line\na\xffb\n"), (zmr.Jsonl, b'{"line": "a\xffb"}\n'), (zmr.Json, b'[{"line": "a\xffb"}]')]
    for format_class, content in cases[: 1 if errors == "backslashreplace" else None]:
        path, reader = save_file(tmp_path, content), format_class(errors=errors)
        assert read_records(reader, path) == read_batches(reader, path) == expected


@pytest.mark.parametrize("options", [{"errors": "skip"}, {"separator": ""}, {"separator": b"\n"}])
def test_invalid_option_is_rejected(options):
    with pytest.raises(UsageError):
        zmr.Lines(**options)


@pytest.mark.parametrize(("mark", "encoding"), [(codecs.BOM_UTF16_LE, "utf-16-le"), (codecs.BOM_UTF16_BE, "utf-16-be")])
def test_utf16_with_a_byte_order_mark_needs_no_option(tmp_path, mark, encoding):
    path = save_file(tmp_path, mark + '"é"\r\n"上"\r\n'.encode(encoding))
    for split_size in list_split_sizes(path):
        assert read_records("lines", path, split_size) == ['"é"', '"上"']
        assert read_records("jsonl", path, split_size) == ["é", "上"]


def test_zstd_window_is_accepted_up_to_the_limit(tmp_path):
    def create_frame(window_log):
        return b"\x28\xb5\x2f\xfd\0" + bytes([(window_log - 10) << 3]) + (2 << 3 | 1).to_bytes(3, "little") + b"a\n"

    with pytest.raises(zstd.ZstdError):
        zstd.decompress(create_frame(31))
    assert read_records("lines", save_file(tmp_path, create_frame(31) * 2, "a.zst")) == ["a", "a"]
    with pytest.raises(FatalError, match="window above the limit"):
        read_records("lines", save_file(tmp_path, create_frame(32), "a.zst"))


def test_lzma_window_above_the_limit_is_refused(tmp_path):
    content = lzma.compress(b"a\n", lzma.FORMAT_ALONE, preset=0)
    assert read_records("lines", save_file(tmp_path, content, "a.lzma")) == ["a"]
    with pytest.raises(FatalError, match="window above the limit"):
        read_records(
            "lines", save_file(tmp_path, content[:1] + (3 << 30).to_bytes(4, "little") + content[5:], "a.lzma")
        )
