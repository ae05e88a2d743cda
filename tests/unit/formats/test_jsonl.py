"""Reading and writing JSON Lines."""

import collections
import dataclasses
import datetime
import decimal
import enum
import json
import math
import uuid

import numpy as np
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

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class Box:
    size: int


def create_nested_list(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


def test_blank_lines_are_skipped_and_invalid_lines_are_decode_errors(tmp_path):
    path = save_file(tmp_path, '{"a": 1}\r\n\n \n1 2\n[\n]\nnull')
    for split_size in list_split_sizes(path):
        records, errors = read_records_and_errors("jsonl", path, split_size)
        assert records == [{"a": 1}, None]
        assert [message.split(": ")[0] for message in errors] == [f"{path}, line {line}" for line in (4, 5, 6)]


@pytest.mark.parametrize("line", [b'{"a":"\xe9"}', b'{"\xe9":1}', b'{"a":"\\n\xed\xa0\x80"}', b'{"a":1}\xa0'])
def test_invalid_utf8_line_is_a_decode_error(tmp_path, line):
    path = save_file(tmp_path, '{"a":"é"}\n'.encode() + line)
    records, (message,) = read_records_and_errors("jsonl", path)
    assert records == read_batches("jsonl", path) == [{"a": "é"}]
    assert message.startswith(f"{path}, line 2: not utf-8 text")


def test_declared_encoding_is_used_for_bytes_that_are_valid_utf8(tmp_path):
    assert read_records(zmr.Jsonl(encoding="latin-1"), save_file(tmp_path, '"é"')) == ["Ã©"]


def test_output_of_json_dumps_is_read(tmp_path):
    values = [2**100, -(2**63) - 1, math.inf, "\udc80", 0.1, create_nested_list(300)]
    assert read_records("jsonl", save_file(tmp_path, "\n".join(map(json.dumps, values)))) == values


def test_excessive_nesting_is_a_decode_error_in_records_and_batches(tmp_path):
    path = save_file(tmp_path, '{"a":' + "[" * 100_000 + "]" * 100_000 + '}\n{"a":1}\n')
    assert "nested deeper" in read_records_and_errors("jsonl", path)[1][0]
    assert read_batches("jsonl", path) == [{"a": 1}]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (("a", (1, None)), ["a", [1, None]]),
        (Point(1, 2), [1, 2]),
        ({"big": 2**100, "text": "\udc80"}, {"big": 2**100, "text": "\udc80"}),
        (datetime.date(2024, 2, 29), "2024-02-29"),
        (datetime.datetime(2024, 2, 29, 1, 2, 3, tzinfo=datetime.UTC), "2024-02-29T01:02:03+00:00"),
        ([np.int64(3), np.float32(0.5), np.arange(2)], [3, 0.5, [0, 1]]),
        ([None, 1.7e308], [None, 1.7e308]),
        (collections.Counter("aab"), {"a": 2, "b": 1}),
    ],
)
def test_values_are_written_exactly(tmp_path, value, expected):
    assert json.loads(write_part("jsonl", tmp_path, [value]).read_text()) == expected


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({1}, "a set"),
        (b"x", "a bytes"),
        ({"a": [math.nan]}, r"a float \(nan"),
        ((None, -math.inf), r"a float \(-inf"),
        (np.float64("nan"), "a float"),
        ({1: 2}, "key .* an int"),
        (decimal.Decimal("NaN"), "a Decimal"),
        (object(), "an object"),
        (create_nested_list(300), "nested"),
    ],
)
def test_unrepresentable_value_is_rejected_with_its_type(tmp_path, value, message):
    with pytest.raises(FatalError, match=message):
        write_part("jsonl", tmp_path, [value])


@pytest.mark.parametrize(
    "rows",
    [
        [{"day": "2024-01-01", "more": {"days": ["2024-01-01 10:00:00"]}}],
        [{"n": 2**63 - 1}, {"n": None}],
        [{"list": [None, 1]}, {"list": []}],
    ],
)
def test_batch_values_equal_record_values(tmp_path, rows):
    assert read_batches("jsonl", write_part("jsonl", tmp_path, rows)) == rows


def test_integer_that_a_batch_would_round_is_a_bad_record(tmp_path):
    [block] = read_blocks("jsonl", write_part("jsonl", tmp_path, [{"n": 2**70 + 1}]), arrow=True)
    assert len(block.to_batch()) == 0
    [error] = block.decode_errors.values()
    assert "column 'n'" in str(error)


def test_selected_columns_equal_fields_of_the_complete_record(tmp_path):
    rows = [{"b": 2**70, "é": "x", "a": [1, {"c": None}]}, {"z": {"a": 1}}, {"é": "\n", "z": math.nan}]
    path = save_file(tmp_path, "\r\n\n".join(map(json.dumps, rows)))
    for split_size in list_split_sizes(path):
        actual = read_records(zmr.Jsonl(columns=["é", "a", "b"]), path, split_size)
        assert actual == [{name: row.get(name) for name in ("é", "a", "b")} for row in rows]


def test_batch_of_selected_columns_equals_records(tmp_path):
    path = save_file(tmp_path, '{"day":"2024-05-01","n":1,"z":[]}\n{"n":2,"z":"mixed"}\n{}')
    reader = zmr.Jsonl(columns=["n", "day"])
    for split_size in list_split_sizes(path):
        assert read_batches(reader, path, split_size) == read_records(reader, path)
    assert read_records(reader, path) == [
        {"n": 1, "day": "2024-05-01"},
        {"n": 2, "day": None},
        {"n": None, "day": None},
    ]


@pytest.mark.parametrize("line", [b"[1]", b'{"a":1}{"a":1}', b'{"a":1,"z":[1,]}', b'{"a":1,"z":"\xe9"}', b'{"a":'])
def test_invalid_data_outside_selected_columns_is_a_decode_error(tmp_path, line):
    path, reader = save_file(tmp_path, b'{"a":0}\n' + line + b'\n{"a":2}\n'), zmr.Jsonl(columns=["a"])
    records, (message,) = read_records_and_errors(reader, path)
    assert records == read_batches(reader, path) == [{"a": 0}, {"a": 2}]
    assert message.startswith(f"{path}, line 2: ")


@pytest.mark.parametrize("columns", [["n"], ["day"], ["n", "day"]])
def test_partition_column_can_be_selected(tmp_path, columns):
    (tmp_path / "day=monday").mkdir()
    path, reader = save_file(tmp_path / "day=monday", '{"n":1,"z":2}\n'), zmr.Jsonl(columns=columns)
    expected = [{name: {"n": 1, "day": "monday"}[name] for name in columns}]
    assert read_records(reader, path, input_root=tmp_path) == expected
    assert read_batches(reader, path, input_root=tmp_path) == expected


@pytest.mark.parametrize("columns", [None, ["day"], ["day", "n"]])
@pytest.mark.parametrize("line_separator", ["\n", "\n\n"])
def test_record_field_takes_precedence_over_partition_column(tmp_path, columns, line_separator):
    (tmp_path / "day=monday").mkdir()
    lines = ['{"n":0,"day":"friday"}', '{"n":1}', '{"n":2,"day":null}']
    path, reader = save_file(tmp_path / "day=monday", line_separator.join(lines)), zmr.Jsonl(columns=columns)
    rows = [{"n": 0, "day": "friday"}, {"n": 1, "day": "monday"}, {"n": 2, "day": None}]
    expected = [{name: row[name] for name in columns or row} for row in rows]
    for split_size in list_split_sizes(path):
        assert read_records(reader, path, split_size, input_root=tmp_path) == expected
        assert read_batches(reader, path, split_size, input_root=tmp_path) == expected


@pytest.mark.parametrize("columns", ["user", [], [1], ['a"b']])
def test_invalid_columns_option_is_rejected(columns):
    with pytest.raises(UsageError, match="columns"):
        zmr.Jsonl(columns=columns)


def test_multiline_json_document_is_reported(tmp_path):
    assert "one JSON document" in read_records_and_errors("jsonl", save_file(tmp_path, '[\n  {"a": 1}\n]\n'))[1][0]


def test_value_types_are_written_exactly(tmp_path):
    values = [decimal.Decimal("0.10000000000000000001"), uuid.UUID(int=1), enum.Enum("Colour", {"RED": "red"}).RED]
    values += [Box(frozenset({10, 9}))]
    expected = f'[0.10000000000000000001,"{uuid.UUID(int=1)}","red",{{"size":[9,10]}}]\n'
    assert write_part("jsonl", tmp_path, [values]).read_text() == expected
