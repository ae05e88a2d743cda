"""The writers' option `max_file_size`."""

from random import Random

import pytest

import zmr
from tests.support.format_harness import read_records, write_part

MAX_FILE_BYTES = 100_000
WRITERS = [(zmr.Parquet, {}), (zmr.Parquet, {"compression": None}), (zmr.Zmr, {}), (zmr.Jsonl, {}), (zmr.Csv, {})]
WRITERS += [(zmr.Csv, {"escape": "\\", "header": True}), (zmr.Tsv, {"encoding": "utf-16", "quote": '"'})]
WRITERS += [(zmr.Jsonl, {"compression": codec}) for codec in ("gzip", "zstd", "bz2", "xz", "lz4")]


def generate_rows(row_count):
    random = Random(0)
    lengths = (random.choice([5] * 90 + [200] * 9 + [4000]) for _ in range(row_count))
    return [{"id": str(index), "text": f'"\n{random.randbytes(length).hex()}'} for index, length in enumerate(lengths)]


@pytest.mark.parametrize(("format_class", "options"), WRITERS)
def test_files_are_within_the_limit_and_keep_the_record_order(tmp_path, format_class, options):
    rows, writer = generate_rows(8000), format_class(max_file_size=MAX_FILE_BYTES, **options)

    write_part(writer, tmp_path, rows)

    paths = sorted(tmp_path.iterdir())
    sizes = [path.stat().st_size for path in paths]
    assert len(paths) > 3 and max(sizes) <= MAX_FILE_BYTES
    assert sum(sizes) / len(sizes) > MAX_FILE_BYTES / 2
    assert [row for path in paths for row in read_records(writer, path)] == rows


@pytest.mark.parametrize(("format_class", "options"), WRITERS)
def test_record_above_the_limit_has_its_own_file(tmp_path, format_class, options):
    large_row, small_row = {"text": Random(0).randbytes(MAX_FILE_BYTES * 2).hex()}, {"text": "a"}
    rows, writer = [large_row, small_row, large_row], format_class(max_file_size="100KB", **options)

    write_part(writer, tmp_path, rows)

    assert [read_records(writer, path) for path in sorted(tmp_path.iterdir())] == [[row] for row in rows]


@pytest.mark.parametrize("separator", [None, "--"])
def test_lines_fill_each_file_however_they_are_batched(tmp_path, separator):
    lines, writer = (
        [f"-{index:098}"[: 100 - len(separator or "\n")] for index in range(25)],
        zmr.Lines(max_file_size=1000, separator=separator),
    )

    write_part(writer, tmp_path / "together", lines)
    write_part(writer, tmp_path / "apart", *([line] for line in lines))

    for name in ("together", "apart"):
        sizes = {path.name: path.stat().st_size for path in (tmp_path / name).iterdir()}
        assert sizes == {"part-00000.c0000.txt": 1000, "part-00000.c0001.txt": 1000, "part-00000.c0002.txt": 500}


def test_dataset_output_takes_the_option(tmp_path):
    report = zmr.from_items(["line"] * 1000).write_text(tmp_path / "out", max_file_size="1KB", sequential=True)

    assert len(report.files) >= 5 and list(zmr.read(tmp_path / "out")) == ["line"] * 1000


@pytest.mark.parametrize("by", [(), "group"])
def test_job_commits_and_overwrites_every_file(embedded_cluster, tmp_path, by):
    rows = [row | {"group": 1, "n": 0.5 if row["id"] == "0" else 1} for row in generate_rows(3000)]
    (tmp_path / "in").mkdir()
    path = write_part("jsonl", tmp_path / "in", rows)
    job = zmr.Job(read="jsonl", map=lambda row: [row], reducers=0, write=zmr.Parquet(by=by, max_file_size="100KB"))

    for split_size in (200_000, 300_000):
        report = embedded_cluster.run(job, input=path, output=tmp_path / "out", split_size=split_size, overwrite=True)

        assert len(report.files) == len(list((tmp_path / "out").rglob("*.parquet"))) > 2
        assert max(file.size for file in report.files) <= MAX_FILE_BYTES
        assert list(zmr.read(tmp_path / "out")) == rows


@pytest.mark.parametrize("size", [0, 10, -1, "large", True])
def test_invalid_size_is_rejected(size):
    with pytest.raises(zmr.UsageError, match="size"):
        zmr.Parquet(max_file_size=size)
