"""Reading and writing CSV and TSV."""

import csv
import datetime
import io
import itertools
import json
import random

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
from zmr.formats.csv import row_boundaries
from zmr.formats.csv.row_boundaries import QuotedRowSplitter
from zmr.formats.text import splitter
from zmr.model.stages import FileRange


def test_quoted_newline_is_preserved_at_every_split_size(tmp_path):
    path = save_file(tmp_path, '\ufeffid,t\n1,"x\n2,y"\n3,z\n')
    for split_size in list_split_sizes(path):
        assert read_records("csv", path, split_size) == [{"id": "1", "t": "x\n2,y"}, {"id": "3", "t": "z"}]
        blocks = read_blocks("csv", path, split_size)
        locations = [block.describe_location(index) for block in blocks for index in range(len(block))]
        assert locations[1] == f"{path}, line 4"


@pytest.mark.parametrize("split_size", [7_000, 50_000, None])
def test_long_quoted_field_with_row_syntax_is_one_field(tmp_path, split_size):
    field = "7,row\n" * 35_000
    assert read_records("csv", save_file(tmp_path, f'id,t\n1,"{field}"\n3,z\n'), split_size) == [
        {"id": "1", "t": field},
        {"id": "3", "t": "z"},
    ]


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_csv_spectrum_samples_are_parsed_at_every_split_size(samples, tmp_path, line_end):
    sample_paths = sorted((samples / "csv-spectrum").glob("*.csv"))
    assert sample_paths
    for sample_path in sample_paths:
        path = save_file(tmp_path, sample_path.read_text().replace("\n", line_end))
        rows = json.loads(sample_path.with_suffix(".json").read_text())
        expected = [{name: text.replace("\n", line_end) for name, text in row.items()} for row in rows]
        assert read_batches("csv", path) == expected
        for split_size in list_split_sizes(path):
            assert read_records("csv", path, split_size) == expected


@pytest.mark.parametrize("seed", range(40))
def test_rows_match_csv_module_at_any_lookback_size(tmp_path, monkeypatch, seed):
    random_generator = random.Random(seed)
    monkeypatch.setattr(row_boundaries, "MIN_READ_BYTES", random_generator.randint(1, 12))
    monkeypatch.setattr(splitter, "MIN_READ_BYTES", random_generator.randint(1, 12))
    fields = random_generator.sample(["a", 'a"b', '""', '"\n"', '","', '"""\r\n"""', '"\n1,2\n"', '",\r"', "é", ""], 3)
    line_end = random_generator.choice(["\n", "\r\n", "\r"])
    content = f"x,y{line_end}" + "".join(",".join(random_generator.choices(fields, k=2)) + line_end for _ in range(30))
    expected = list(csv.DictReader(io.StringIO(content, newline="")))
    path, reader = save_file(tmp_path, content), zmr.Csv(max_row_size=24, empty_rows="keep")
    for split_size in (1, 5, 37):
        assert read_records(reader, path, split_size) == expected
    assert read_batches(reader, path, 37) == expected


@pytest.mark.parametrize("row", ["1,plain\n", '1,"two\nlines"\n', '"",""\n'])
def test_bytes_read_for_the_last_file_range_are_bounded(tmp_path, monkeypatch, row):
    path = save_file(tmp_path, "a,b\n" + row * 500_000)
    byte_counts = []
    original_readinto = streams._ReadAheadStream.readinto

    def record_read(stream, buffer):
        byte_counts.append(original_readinto(stream, buffer))
        return byte_counts[-1]

    monkeypatch.setattr(streams._ReadAheadStream, "readinto", record_read)
    reader, file_size = get_reader(zmr.Csv(max_row_size="50KB", empty_rows="keep")), path.stat().st_size
    last_range = FileRange(str(path), file_size - 100 * len(row), file_size, file_size)
    assert sum(map(len, reader.read_blocks(last_range))) == 100
    assert sum(byte_counts) < 200_000


@pytest.mark.parametrize("split_size", [None, 30])
def test_row_longer_than_max_row_size_is_fatal(tmp_path, split_size):
    with pytest.raises(FatalError, match="max_row_size="):
        read_records_and_errors(
            zmr.Csv(max_row_size=50), save_file(tmp_path, 'a,b\n1,"never closed\n' + "2,x\n" * 40), split_size
        )


EXPECTED_ROWS = [{"a": "1", "b": "x"}, {"a": "2", "b": "y"}]


@pytest.mark.parametrize(
    ("content", "option", "value"),
    [
        ("a:b\n1:x\n2:y\n", "separator", ":"),
        ("a,b\n\nc,d\na,b\n1,x\n2,y\n", "skip_lines", 3),
        ("Sales,\n,\na,b\n1,x\n2,y\n", "skip_lines", 1),
        ("a,b\n1,x\n,\n2,y\n", "empty_rows", "skip"),
    ],
)
def test_layout_option_is_applied_at_every_split_size(tmp_path, content, option, value):
    path = save_file(tmp_path, content)
    for split_size in (None, 1, 4):
        assert read_records(zmr.Csv(**{option: value}), path, split_size) == EXPECTED_ROWS


def test_spaces_after_separators_are_kept_if_the_separator_is_explicit(tmp_path):
    path = save_file(tmp_path, "a, b\n1, x\n2, y\n")
    assert read_records(zmr.Csv(separator=","), path)[0] == {"a": "1", " b": " x"}
    assert read_records(zmr.Csv(names=["a", "b"], header=True, types={"b": str.strip}), path) == EXPECTED_ROWS


def test_blank_lines_are_skipped(tmp_path):
    path = save_file(tmp_path, "\n\na,b\r\n\r\n1,x\n  \n2,y")
    assert read_records("csv", path) == read_records("csv", path, 3) == read_batches("csv", path) == EXPECTED_ROWS


@pytest.mark.parametrize("row", ["3", "3,z,z", '"3"z,z', '3,"z'])
def test_malformed_row_is_a_decode_error(tmp_path, row):
    path = save_file(tmp_path, f"a,b\n1,x\n2,y\n{row}\n")
    records, [message] = read_records_and_errors("csv", path)
    assert records == read_batches("csv", path) == EXPECTED_ROWS
    assert message.startswith(f"{path}, line 4: ")


def test_cached_quote_validation_applies_only_to_the_same_chunk():
    row_splitter, valid_row = QuotedRowSplitter(b",", b'"', 100), b'"ab",c\n'
    assert row_splitter.find_last_record_end(valid_row + b'"d"e', len(valid_row) + 4) == len(valid_row)
    assert row_splitter.is_well_quoted(valid_row)
    assert not row_splitter.is_well_quoted(b'"a"b,c\n')
    assert not row_splitter.is_well_quoted(valid_row + b'"d"e')


def test_quotes_are_literal_when_quote_is_none(tmp_path):
    assert read_records(zmr.Tsv(quote=None), save_file(tmp_path, 'a\tb\n"x\t"y" z\n'), 2) == [{"a": '"x', "b": '"y" z'}]


def test_types_convert_fields_and_invalid_field_is_a_decode_error(tmp_path):
    reader = zmr.Csv(types={"n": int, "f": float, "ok": bool, "day": datetime.date, "tags": str.split})
    content = 'n,f,ok,day,tags,zip\n1,2.5,False,2024-02-29,a b,007\n,,,,,"x"\n'
    expected = [
        {"n": 1, "f": 2.5, "ok": False, "day": datetime.date(2024, 2, 29), "tags": ["a", "b"], "zip": "007"},
        {"n": None, "f": None, "ok": None, "day": None, "tags": None, "zip": "x"},
    ]
    assert read_records(reader, save_file(tmp_path, content)) == read_batches(reader, tmp_path / "input") == expected
    path = save_file(tmp_path, content + "0x10,,,,,\n")
    assert read_batches(reader, path) == expected
    assert read_records_and_errors(reader, path) == (
        expected,
        [f"{path}, line 4: column 'n' has '0x10', which types= cannot parse as int"],
    )
    with pytest.raises(FatalError, match="types= names 'm'"):
        read_records(zmr.Csv(types={"m": int}), path)


def test_columns_without_a_header_are_numbered_or_named(tmp_path):
    path = save_file(tmp_path, "1,x\n2,y\n")
    assert read_records(zmr.Csv(header=False, types={0: int}), path, 2) == [(1, "x"), (2, "y")]
    assert read_records(zmr.Csv(names=["a", "b"]), path, 2) == EXPECTED_ROWS
    assert read_records(zmr.Csv(names=["a", "b"], header=True), path, 2) == EXPECTED_ROWS[1:]


def test_row_quoting_matches_csv_module(tmp_path):
    rows = [("a,b", 'say "hi"', "x\ny"), (None, 1.5, True), ("",), ([1, 2], datetime.date(2024, 1, 2)), ("%s", " ")]
    expected = io.StringIO()
    csv.writer(expected, lineterminator="\n").writerows(rows)
    assert write_part("csv", tmp_path, rows).read_bytes().decode() == expected.getvalue()


@pytest.mark.parametrize("separator", "\t,%.-+e1Tn")
@pytest.mark.parametrize("column_count", [1, 2, 3])
def test_quoting_matches_csv_module_for_any_separator_and_field(tmp_path, separator, column_count):
    values = ["", "x", f"x{separator}", '"', "\n", -1, 0.5, 1e100, float("nan"), True, None]
    rows = list(itertools.product(values, repeat=column_count))
    expected = io.StringIO()
    csv.writer(expected, delimiter=separator, lineterminator="\n").writerows(rows)
    assert write_part(zmr.Csv(separator=separator), tmp_path, rows).read_bytes().decode() == expected.getvalue()


def test_dict_values_are_written_in_header_order(tmp_path):
    path = write_part("tsv", tmp_path, [{"a": 1, "b": 2}, {"b": 3, "a": 4}, {"b": 5}])
    assert path.read_text() == "a\tb\n1\t2\n4\t3\n\t5\n"


@pytest.mark.parametrize("rows", [[{"a": 1}, {"b": 1}], [{"a": 1}, (1,)], [(1,), {"a": 1}], ["text"], [(b"x",)]])
def test_incompatible_row_is_rejected(tmp_path, rows):
    with pytest.raises(FatalError):
        write_part("csv", tmp_path, rows)


@pytest.mark.parametrize("options", [{"separator": "::"}, {"quote": ","}, {"names": "ab"}, {"types": {"a": "int"}}])
def test_invalid_option_is_rejected_by_the_constructor(options):
    with pytest.raises(UsageError):
        zmr.Csv(**options)
