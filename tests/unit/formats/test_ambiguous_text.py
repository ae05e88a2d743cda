"""Byte order marks in concatenated files, one-line JSON arrays, and empty lines in one-column CSV."""

import gzip
import shutil

import pytest

import zmr
from tests.support.format_harness import (
    list_split_sizes,
    read_batches,
    read_blocks,
    read_records,
    read_records_and_errors,
    save_file,
)
from zmr.errors import FatalError
from zmr.task_context import current_task

BOM = "\ufeff"


def write_output(cluster, tmp_path, records, writer):
    """Write `records` with a job, and return the path of its only part."""
    job = zmr.Job(map=lambda _: records, reducers=0, write=writer)
    cluster.run(job, input=save_file(tmp_path, "x\n"), output=tmp_path / "output")
    [part] = (tmp_path / "output").glob("part-*")
    return part


@pytest.mark.parametrize(
    ("reader", "files", "expected"),
    [
        ("lines", ["a\n", "b\r\n", "", f"c{BOM}\r", "\n", ""], ["a", "b", f"c{BOM}", ""]),
        ("jsonl", ['{"a":1}\n', "", '{"a":2}\r\n', "\n", ""], [{"a": 1}, {"a": 2}]),
        (zmr.Jsonl(columns=["a"]), ['{"a":1}\n', '{"a":2}\n'], [{"a": 1}, {"a": 2}]),
        (
            zmr.Csv(names=["a", "b"], types={"b": int}),
            ["x,1\n", '"y,\nz",2\n', "", f'"w\n{BOM}v",3\n', ""],
            [{"a": "x", "b": 1}, {"a": "y,\nz", "b": 2}, {"a": f"w\n{BOM}v", "b": 3}],
        ),
        ("tsv", ["", "a\tb\n1\t2\n", "3\t4\n"], [{"a": "1", "b": "2"}, {"a": "3", "b": "4"}]),
    ],
    ids=["lines", "jsonl", "jsonl columns", "csv", "tsv"],
)
def test_byte_order_marks_of_concatenated_files_are_stripped(tmp_path, reader, files, expected):
    contents = [(BOM + text).encode() for text in files]
    expected_rows = [{"line": line} for line in expected] if reader == "lines" else expected
    plain_path = save_file(tmp_path, b"".join(contents))
    gzip_path = save_file(tmp_path, b"".join(map(gzip.compress, contents)), "input.gz")
    for path, split_size in [(gzip_path, None), *((plain_path, size) for size in list_split_sizes(plain_path))]:
        assert read_records(reader, path, split_size) == expected
        assert read_batches(reader, path, split_size) == expected_rows


def test_offsets_include_stripped_byte_order_marks(tmp_path):
    [block] = read_blocks("lines", save_file(tmp_path, f"a\n{BOM}b\nc\n"))
    assert [block.get_position(index).offset for index in range(3)] == [0, 2, 7]


@pytest.mark.parametrize("content", [f"id\n1\n{BOM}id\n2\n", f"id,name\n1,a\n{BOM}name,id\nb,2\n"])
def test_header_after_a_byte_order_mark_is_not_a_record(tmp_path, content):
    path = save_file(tmp_path, content)
    for split_size in list_split_sizes(path):
        _, [error] = read_records_and_errors("csv", path, split_size)
        assert error.startswith(f"{path}, line 3") and "header" in error


@pytest.mark.parametrize(
    ("writer", "records"),
    [
        ("lines", [f"{BOM}a", f"{BOM}b"]),
        ("lines", ["SEQ\x06"]),
        (zmr.Lines(encoding="utf-8-sig"), ["a", f"{BOM}b"]),
        ("csv", [{"a": f"{BOM}x"}, {"a": ""}, {"a": "a"}, {"a": ""}]),
        ("tsv", [("",), ("x",), ("",)]),
        (zmr.Csv(compression="gzip"), []),
        (zmr.Lines(compression="lz4"), []),
    ],
)
def test_output_of_a_job_is_read_back_unchanged(embedded_cluster, tmp_path, writer, records):
    write_output(embedded_cluster, tmp_path, records, writer)
    assert list(zmr.read(tmp_path / "output")) == records


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", '[{"a":1},{"a":2}]\n'),
        ("a.json", "[1,2,3]\n"),
        ("a.json", "[]"),
        ("a.jsonl", '[{"a":1},{"a":2}]\n'),
        ("a.txt", '[{"a":1},{"a":2}]\n'),
        ("a", "[[1,2],[3,4]]\n"),
        ("a.jsonl", '[{"a": 1}, {"a": 2}]\n'),
        ("a.jsonl", '[{"a":1},{"a":NaN}]'),
        ("a", f'{BOM}\n\n ["a", "b"]\r\n\r\n'),
    ],
)
def test_json_array_on_one_line_is_rejected(tmp_path, name, content):
    path = save_file(tmp_path, content, name)
    for split_size in list_split_sizes(path):
        with pytest.raises(FatalError, match="one JSON array"):
            read_records("jsonl", path, split_size)
    with pytest.raises(FatalError, match="one JSON array"):
        read_batches("jsonl", save_file(tmp_path, gzip.compress(content.encode()), f"{name}.gz"))


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.json", '[{"a": 1}]\n\n[{"a": 2}]', [[{"a": 1}], [{"a": 2}]]),
        ("a.jsonl", '["a", 1]', [["a", 1]]),
        ("counts.txt", '["a", 1]\n', [["a", 1]]),
    ],
)
def test_json_lines_of_arrays_are_records(tmp_path, name, content, expected):
    path = save_file(tmp_path, content, name)
    for split_size in list_split_sizes(path):
        assert read_records("jsonl", path, split_size) == expected


@pytest.mark.parametrize("record", [["a", 1], [{"a": 1}, {"b": "x, y"}], [{"a": 2**70, "b": "\udc80"}], []], ids=ascii)
def test_part_with_one_array_is_one_record_also_when_copied(embedded_cluster, tmp_path, record):
    part = write_output(embedded_cluster, tmp_path, [record], "jsonl")
    for path in (part, shutil.copy(part, tmp_path)):
        assert read_records("jsonl", path) == read_records("jsonl", path, 2) == [record]


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_empty_line_in_one_column_csv_is_not_dropped_silently(tmp_path, line_end):
    path = save_file(tmp_path, line_end.join(["age", "", "1", "", "2", ""]))
    for split_size in list_split_sizes(path):
        records, errors = read_records_and_errors("csv", path, split_size)
        assert records == [{"age": "1"}, {"age": "2"}]
        assert [error.split(": ")[0] for error in errors] == [f"{path}, line 2", f"{path}, line 4"]
        assert "empty_rows=" in errors[0]
        for read_rows in (read_records, read_batches):
            rows = read_rows(zmr.Csv(empty_rows="keep", types={"age": int}), path, split_size)
            assert [row["age"] for row in rows] == [None, 1, None, 2]
            assert read_rows(zmr.Csv(empty_rows="skip"), path, split_size) == records


def test_empty_lines_at_the_end_of_one_column_csv_are_skipped_and_counted(tmp_path):
    path, counters = save_file(tmp_path, "name\nAnn\n\r\n\n"), current_task.engine_counters
    for split_size in list_split_sizes(path):
        counters.clear()
        assert read_records("csv", path, split_size) == [{"name": "Ann"}]
        assert counters == {"zmr.skipped_empty_rows": 2}


def test_empty_lines_in_one_column_csv_without_header_are_preserved(tmp_path):
    path = save_file(tmp_path, "\na\n\nb\n")
    for split_size in list_split_sizes(path):
        assert read_records(zmr.Csv(header=False, empty_rows="keep"), path, split_size) == [
            ("",),
            ("a",),
            ("",),
            ("b",),
        ]
