"""Format behaviour that needs a complete job: Hive partitioning, metadata shared by parts, and custom formats."""

import datetime
import enum
import gzip
import io

import pyarrow.dataset
import pyarrow.parquet as pq
import pytest

import zmr
from tests.support.format_harness import read_batches, read_records, save_file, write_part
from zmr.errors import FatalError
from zmr.task_context import current_task


@pytest.fixture
def output_writer(tmp_path):
    """A function that writes records to several parts with a job, and returns the output directory."""

    def write_output(records, writer, reducer_count=3):
        input_path = write_part("zmr", tmp_path / "input", enumerate(records))
        job = zmr.Job(read="zmr", reduce=lambda _, values: values, reducers=reducer_count, write=writer)
        zmr.run(job, input=input_path, output=tmp_path / "output", sequential=True)
        return tmp_path / "output"

    return write_output


def read_with_job(directory, reader):
    output_directory = directory.with_name("copy")
    job = zmr.Job(read=reader, map=lambda row: [row], reducers=0, write="zmr")
    zmr.run(job, input=directory, output=output_directory, sequential=True)
    return list(zmr.read(output_directory))


def sort_by_id(rows):
    return sorted(rows, key=lambda row: int(row["id"]))


@pytest.mark.parametrize("format_class", [zmr.Jsonl, zmr.Csv, zmr.Parquet, zmr.Zmr])
def test_partition_columns_are_restored_with_their_types(output_writer, format_class):
    texts = ["007", "a/b", "..", "", None, "50%25", "é =\n", "__HIVE_DEFAULT_PARTITION__"]
    days = [datetime.date(2024, 5, 1), None]
    rows = [{"id": str(index), "text": texts[index % 8], "n": index % 3, "day": days[index % 2]} for index in range(30)]
    output_directory = output_writer(rows, format_class(by=["text", "n", "day"]))
    assert (output_directory / "text=007" / "n=0" / "day=2024-05-01").is_dir()
    assert sort_by_id(zmr.read(output_directory)) == rows
    assert sort_by_id(read_with_job(output_directory, format_class.name)) == rows


def test_pyarrow_dataset_reads_partition_directories(output_writer):
    rows = [{"id": index, "site": f"a/{index % 2}"} for index in range(6)]
    dataset = pyarrow.dataset.dataset(output_writer(rows, zmr.Parquet(by="site")), partitioning="hive")
    assert sort_by_id(dataset.to_table().to_pylist()) == rows


def test_external_partition_values_are_strings_unless_types_is_set(tmp_path):
    root = tmp_path / "above=1"
    (root / "zip=01234").mkdir(parents=True)
    path = save_file(root / "zip=01234", "a\nx\n")
    for read_rows in (read_records, read_batches):
        assert read_rows("csv", path, input_root=root) == [{"a": "x", "zip": "01234"}]
    assert read_records(zmr.Csv(types={"zip": int}), path, input_root=root) == [{"a": "x", "zip": 1234}]


def test_spilled_records_are_written_in_order_to_one_file_per_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(current_task, "memory_bytes", 64_000)
    write_part(zmr.Jsonl(by="group"), tmp_path, [{"group": index % 50, "n": index} for index in range(2000)])
    assert len(list(tmp_path.glob("*/*"))) == 50
    records = read_records("jsonl", tmp_path / "group=7/part-00000.jsonl")
    assert records == [{"n": index} for index in range(7, 2000, 50)]


@pytest.mark.parametrize("rows", [[{"k": 1}, {"k": "1"}], [{"k": 1}, {"k": True}], [{"k": [1]}], [{"j": 1}], [(1, 2)]])
def test_record_with_invalid_partition_value_is_rejected(tmp_path, rows):
    with pytest.raises(FatalError, match="by="):
        write_part(zmr.Jsonl(by="k"), tmp_path, rows)


@pytest.mark.parametrize("by", [(), "id"])
def test_parquet_parts_have_one_schema_including_empty_parts(output_writer, by):
    rows = [{"id": 0, "n": 1, "note": None}, {"id": 1, "n": 2.5, "note": "x"}]
    output_directory = output_writer(rows, zmr.Parquet(by=by), reducer_count=5)
    schemas = [pq.read_schema(path) for path in output_directory.rglob("*.parquet")]
    assert len(schemas) == (2 if by else 5)
    column_types = {(str(schema.field("n").type), str(schema.field("note").type)) for schema in schemas}
    assert column_types == {("double", "string")}
    assert sort_by_id(zmr.read(output_directory)) == rows


def test_first_row_of_headerless_output_is_read_as_data(output_writer):
    rows = [(str(index), "x;y") for index in range(9)] + [("", "")]
    output_directory = output_writer(rows, zmr.Csv(separator=";", compression="zstd"))
    assert sorted(zmr.read(output_directory)) == sorted(read_with_job(output_directory, "csv")) == sorted(rows)


def test_output_is_read_with_the_encoding_of_its_writer(output_writer):
    assert list(zmr.read(output_writer(["é"], zmr.Lines(encoding="utf-16")))) == ["é"]


class ParagraphFormat:
    extension = ".txt.gz"

    def read(self, stream):
        paragraph = []
        for line in io.TextIOWrapper(stream, "utf-8"):
            if line.strip():
                paragraph.append(line.strip())
            else:
                yield paragraph
                paragraph.clear()

    def write(self, stream, records):
        text = io.TextIOWrapper(stream, "utf-8")
        for paragraph in records:
            text.write("\n".join(paragraph) + "\n\n")


def test_custom_format_round_trips(output_writer):
    paragraphs = [["a", "b"], ["c"], ["d", "e"]]
    output_directory = output_writer(paragraphs, ParagraphFormat(), reducer_count=1)
    part_path = output_directory / "part-00000.txt.gz"
    assert gzip.decompress(part_path.read_bytes()) == b"a\nb\n\nc\n\nd\ne\n\n"
    assert read_with_job(output_directory, ParagraphFormat()) == paragraphs
    assert read_batches(ParagraphFormat(), part_path) == [{"value": lines} for lines in paragraphs]
    with pytest.raises(zmr.UsageError, match="custom writer"):
        list(zmr.read(output_directory))


def test_custom_writer_must_consume_every_record(tmp_path):
    class FirstRecordWriter(ParagraphFormat):
        def write(self, stream, records):
            stream.write(next(records))

    with pytest.raises(FatalError, match=r"FirstRecordWriter\.write"):
        write_part(FirstRecordWriter(), tmp_path, [b"a", b"b"])


class Colour(str, enum.Enum):  # noqa: UP042 (`str` of a StrEnum member already returns its value)
    RED = "red"


@pytest.mark.parametrize("writer", [zmr.Csv(by="colour", names=["colour", "n"]), zmr.Jsonl(by="colour")], ids=repr)
def test_enum_partition_column_is_restored_as_its_value(tmp_path, writer):
    job = zmr.Job(map=lambda line: [{"colour": Colour.RED, "n": line}], reducers=0, write=writer)

    zmr.run(job, input=save_file(tmp_path, "3\n"), output=tmp_path / "out", sequential=True)

    assert list(zmr.read(tmp_path / "out")) == [{"colour": "red", "n": "3"}]
