"""Properties of every writer: output round-trips at any split size, and its bytes depend only on the records."""

import datetime
import random

import pyarrow as pa
import pytest

import zmr
from tests.support.format_harness import read_batches, read_records, save_file, write_part
from zmr.errors import UsageError
from zmr.formats import get_reader, get_writer, native
from zmr.formats.parquet import writer

ROW_COUNT = 60
TABULAR_FORMATS = ["jsonl", "csv", "tsv", "zmr", "parquet"]


@pytest.fixture(autouse=True)
def _small_frames_and_row_groups(monkeypatch):
    monkeypatch.setattr(native, "_FRAME_BYTES", 200)
    monkeypatch.setattr(writer, "_ROW_GROUP_BYTES", 200)


def generate_rows(seed):
    random_generator = random.Random(seed)
    special_texts = random_generator.sample([",", "\t", '"', "\n", "\r", "\\", "\0", "null"], seed % 5)
    alphabet = ["a", "é", "😀", " ", *special_texts]

    def generate_text():
        return "".join(random_generator.choices(alphabet, k=random_generator.randint(0, 6)))

    return [{"id": str(index), "one": generate_text(), "other": generate_text()} for index in range(ROW_COUNT)]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("format_name", TABULAR_FORMATS)
def test_records_are_read_back_once_at_any_split_size(tmp_path, format_name, seed):
    rows = generate_rows(seed)
    path = write_part(format_name, tmp_path, rows)
    for split_size in (random.Random(seed).randint(9, 40), 333, None):
        assert read_records(format_name, path, split_size) == rows
    assert read_batches(format_name, path, 333) == rows


@pytest.mark.parametrize("format_name", [*TABULAR_FORMATS, "lines"])
def test_empty_part_has_no_records(tmp_path, format_name):
    assert read_records(format_name, write_part(format_name, tmp_path), 5) == []


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("format_name", ["jsonl", "csv", "tsv", "zmr"])
def test_output_bytes_are_independent_of_batching(tmp_path, format_name, seed):
    typed_fields = {"n": -5, "x": 1e-7, "ok": True, "day": datetime.date(2024, 1, 2), "list": [1, 2]}
    rows = [
        row | (typed_fields if index % 3 else dict.fromkeys(typed_fields))
        for index, row in enumerate(generate_rows(seed))
    ]
    batch = pa.RecordBatch.from_pylist(rows)
    original_bytes = write_part(format_name, tmp_path, rows).read_bytes()
    assert write_part(format_name, tmp_path, rows[:1], [], rows[1:17], rows[17:]).read_bytes() == original_bytes
    batches = [batch[:0], batch[:1], batch[1:17], batch[17:]]
    assert write_part(format_name, tmp_path, batches=batches).read_bytes() == original_bytes


@pytest.mark.parametrize("format_name", ["jsonl", "zmr", "parquet"])
def test_mutation_after_yield_does_not_change_written_record(tmp_path, format_name):
    def iter_mutated_records():
        record = {"seen": []}
        for index in range(9):
            record["seen"].append(index)
            yield record

    path = write_part(format_name, tmp_path, iter_mutated_records())
    assert read_records(format_name, path) == [{"seen": list(range(length))} for length in range(1, 10)]


@pytest.mark.parametrize(
    ("get_format", "value", "message"),
    [
        (get_reader, "xml", "one of lines, json, jsonl, csv"),
        (get_reader, 5, r"read\(stream\)"),
        (get_reader, zmr.Csv, r"write Csv\(\)"),
        (get_writer, "warc", "one of lines, jsonl, csv, tsv, parquet, zmr;"),
        (get_writer, zmr.Files(), "an extension"),
    ],
)
def test_unknown_format_error_lists_valid_formats(get_format, value, message):
    with pytest.raises(UsageError, match=message):
        get_format(value)


@pytest.mark.parametrize(
    ("writer", "valid_record", "invalid_record"),
    [(zmr.Lines(encoding="latin-1"), "x" * 99, "€"), ("lines", "x" * 99, "\udc80")],
)
def test_buffered_write_error_is_not_attributed_to_the_current_record(tmp_path, writer, valid_record, invalid_record):
    job = zmr.Job(map=lambda line: [invalid_record if line == "1000" else valid_record], reducers=0, write=writer)
    input_path = save_file(tmp_path, "".join(f"{index}\n" for index in range(5000)))

    with pytest.raises(zmr.JobFailed, match="at or before") as error_info:
        zmr.run(job, input=input_path, output=tmp_path / "out", sequential=True)

    assert not error_info.value.report.failure.replay
