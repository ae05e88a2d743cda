"""Benchmarks of each reader and writer against a baseline: the fastest common library for the format, called directly.

Both consume or produce the same Python objects. Each result is the minimum CPU time of several alternating runs.
"""

import csv
import io
import json
import lzma
import random
import tarfile
import tempfile
import time
import zipfile
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from compression import zstd
from functools import partial
from itertools import batched, chain, islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import cramjam
import lz4.block
import msgpack
import orjson
import pyarrow as pa
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet as pq
from isal import igzip, isal_zlib

import zmr
from benchmarks.binary_formats import iter_binary_inputs
from benchmarks.results import ResultTable
from zmr.formats import get_reader, get_writer
from zmr.model.jobs import Input
from zmr.model.stages import FileRange
from zmr.planner.input_listing import list_inputs
from zmr.shuffle import warm_up_libraries

type Records = Iterable[Any]

_BGZF_BLOCK_BYTES = 0xFF00


class _Comparison(NamedTuple):
    name: str
    library_name: str
    run_zmr: Callable[[], object]
    run_baseline: Callable[[], object]


class _SingleFileFactory:
    def __init__(self, path: Path) -> None:
        self._path = path

    def create_file(self, extension: str, directory: str = "") -> BinaryIO:
        """Open the one output file, regardless of `extension` and `directory`."""
        return self._path.open("wb")


def _write_zmr_records(file_format: object, path: Path, records: Records) -> None:
    sink = get_writer(file_format).open_sink(_SingleFileFactory(path))
    sink.write_records(records)
    sink.close()


def _write_zmr_batches(file_format: object, path: Path, batches: list[pa.RecordBatch]) -> None:
    sink = get_writer(file_format).open_sink(_SingleFileFactory(path))
    for batch in batches:
        sink.write_batch(batch)
    sink.close()


def _make_file_range(path: Path) -> FileRange:
    size_bytes = path.stat().st_size
    return FileRange(str(path), 0, size_bytes, size_bytes)


def _read_zmr_records(file_format: object, path: Path) -> Records:
    blocks = get_reader(file_format).read_blocks(_make_file_range(path))
    return chain.from_iterable(block.to_records() for block in blocks)


def _read_zmr_batches(file_format: object, path: Path) -> Iterator[pa.RecordBatch]:
    blocks = get_reader(file_format).read_blocks(_make_file_range(path), arrow=True)
    return (block.to_batch() for block in blocks)


def _write_lines(path: Path, records: Records, opener: Any = open) -> None:
    with opener(path, "wt", encoding="utf-8") as file:
        for line in records:
            file.write(line + "\n")


def _read_lines(path: Path | str, opener: Any = open) -> Records:
    with opener(path, "rt", encoding="utf-8") as file:
        for line in file:
            yield line.rstrip("\n")


def _write_jsonl(path: Path, records: Records) -> None:
    with path.open("wb") as file:
        for record in records:
            file.write(orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE))


def _write_jsonl_batches(path: Path, batches: list[pa.RecordBatch]) -> None:
    _write_jsonl(path, chain.from_iterable(batch.to_pylist() for batch in batches))


def _read_jsonl(path: Path) -> Records:
    with path.open("rb") as file:
        yield from map(orjson.loads, file)


def _write_csv(path: Path, records: list[dict[str, Any]], delimiter: str = ",") -> None:
    with path.open("w", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter, lineterminator="\n")
        writer.writerow(records[0])
        writer.writerows(map(dict.values, records))


def _read_csv(path: Path, **options: Any) -> Records:
    with path.open(newline="") as file:
        yield from csv.DictReader(file, **options)


def _write_parquet(path: Path, records: Records) -> None:
    pq.write_table(pa.Table.from_pylist(records), path, compression="zstd")


def _read_parquet(path: Path) -> Records:
    return chain.from_iterable(batch.to_pylist() for batch in pq.ParquetFile(path).iter_batches(2048))


def _write_msgpack(path: Path, records: Records) -> None:
    with path.open("wb") as file:
        file.writelines(map(msgpack.Packer().pack, records))


def _read_msgpack(path: Path) -> Records:
    with path.open("rb") as file:
        yield from msgpack.Unpacker(file)


def _read_zmr_table(file_format: object, path: Path) -> Records:
    reader = get_reader(file_format)
    for file in list_inputs([Input(str(path))], (), (), readers=[reader]).files:
        for block in reader.read_blocks(file.make_range(0, file.info.size)):
            yield from block.to_records()


def _make_consumer(reader: Callable[..., Records], *args: Any) -> Callable[[], object]:
    """Return a function that iterates over `reader(*args)` and discards the records."""
    return lambda: deque(reader(*args), maxlen=0)


def _iter_comparisons(directory: Path, record_count: int) -> Iterator[_Comparison]:
    rng = random.Random(0)
    words = [rng.randbytes(rng.randint(1, 5)).hex() for _ in range(5000)]
    lines = [" ".join(rng.choices(words, k=10)) for _ in range(record_count)]
    rows = []
    for index, line in enumerate(lines):
        text = line if index % 10 else f"{line}, too"  # The comma makes CSV writers quote the field.
        rows.append({"id": index, "user": rng.choice(words), "score": rng.random(), "text": text})

    yield from _iter_record_comparisons(directory, lines, rows)
    yield from _iter_container_comparisons(directory, lines, rows)
    yield from _iter_dialect_comparisons(directory, lines, rows)
    yield from _iter_batch_comparisons(directory, pa.Table.from_pylist(rows).to_batches(65_536))

    for name, format_name, path, library_name, read_baseline in iter_binary_inputs(directory, lines, rows):
        read_zmr = partial(_read_zmr_table if path.is_dir() else _read_zmr_records, format_name, path)
        assert list(read_zmr()) == list(read_baseline())
        yield _Comparison(f"read {name}", library_name, _make_consumer(read_zmr), _make_consumer(read_baseline))

    path = directory / "zmr.lines"
    yield _Comparison("read files", "open", _make_consumer(_read_zmr_records, "files", path), path.read_bytes)


def _iter_record_comparisons(directory: Path, lines: list[str], rows: list[dict[str, Any]]) -> Iterator[_Comparison]:
    gzip_functions = partial(_write_lines, opener=igzip.open), partial(_read_lines, opener=igzip.open)
    tsv_functions = partial(_write_csv, delimiter="\t"), partial(_read_csv, delimiter="\t")
    for name, file_format, records, library_name, writer, reader in [
        ("lines", "lines", lines, "open", _write_lines, _read_lines),
        ("lines.gz", zmr.Lines(compression="gzip"), lines, "isal", *gzip_functions),
        ("jsonl", "jsonl", rows, "orjson", _write_jsonl, _read_jsonl),
        ("csv", "csv", rows, "csv", _write_csv, _read_csv),
        ("tsv", "tsv", rows, "csv", *tsv_functions),
        ("parquet", "parquet", rows, "pyarrow", _write_parquet, _read_parquet),
        ("zmr", "zmr", rows, "msgpack", _write_msgpack, _read_msgpack),
    ]:
        zmr_path, baseline_path = directory / f"zmr.{name}", directory / f"baseline.{name}"
        write_zmr = partial(_write_zmr_records, file_format, zmr_path, records)
        write_baseline = partial(writer, baseline_path, records)
        write_zmr()
        write_baseline()
        assert list(islice(_read_zmr_records(file_format, zmr_path), 5000)) == list(islice(reader(baseline_path), 5000))
        yield _Comparison(f"write {name}", library_name, write_zmr, write_baseline)
        zmr_consumer = _make_consumer(_read_zmr_records, file_format, zmr_path)
        yield _Comparison(f"read {name}", library_name, zmr_consumer, _make_consumer(reader, baseline_path))


def _compare_readers(name: str, file_format: object, path: Path, library_name: str, reader: Any) -> _Comparison:
    assert list(islice(_read_zmr_records(file_format, path), 5000)) == list(islice(reader(path), 5000))
    zmr_consumer = _make_consumer(_read_zmr_records, file_format, path)
    return _Comparison(f"read {name}", library_name, zmr_consumer, _make_consumer(reader, path))


def _read_zip_lines(path: Path) -> Records:
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            yield from _read_lines(name, lambda name, *_, encoding: io.TextIOWrapper(archive.open(name), encoding))


def _read_tar_files(path: Path) -> Records:
    with tarfile.open(path) as archive:
        for info in archive:
            if stream := archive.extractfile(info):
                yield zmr.File(f"{path}!/{info.name}", stream.read())


def _read_hadoop_lines(path: Path, decompress: Callable[[bytes, int], Any]) -> Records:
    with path.open("rb") as file:
        while sizes := file.read(8):
            block = decompress(file.read(int.from_bytes(sizes[4:])), int.from_bytes(sizes[:4]))
            yield from str(block, "utf-8").splitlines()


def _read_deflate_lines(path: Path) -> Records:
    return isal_zlib.decompress(path.read_bytes()).decode().splitlines()


def _iter_container_comparisons(directory: Path, lines: list[str], rows: list[dict[str, Any]]) -> Iterator[_Comparison]:
    """Yield the comparisons for JSON documents, archives and read-only codecs."""
    for name, content in [
        ("json", orjson.dumps(rows)),
        ("json indented", json.dumps(rows, indent=2).encode()),
        ("json nested", orjson.dumps([{"id": 0, "rows": group} for group in batched(rows, 5, strict=False)])),
    ]:
        (path := directory / name).write_bytes(content)
        yield _compare_readers(name, "json", path, "orjson", lambda path: orjson.loads(path.read_bytes()))

    with zipfile.ZipFile(path := directory / "lines.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("lines.txt", text := "\n".join(lines).encode())
    yield _compare_readers("zip", "lines", path, "zipfile", _read_zip_lines)

    with tarfile.open(path := directory / "shard.tar", "w") as shard:
        for start in range(0, len(text), 4096):
            info, content = tarfile.TarInfo(f"{start}.txt"), text[start : start + 4096]
            info.size = len(content)
            shard.addfile(info, io.BytesIO(content))
    yield _compare_readers("tar", "files", path, "tarfile", _read_tar_files)

    blocks = ["\n".join([*group, ""]).encode() for group in batched(lines, 3000, strict=False)]
    for name, library_name, compress, decompress in [
        ("snappy", "cramjam", cramjam.snappy.compress_raw, lambda chunk, _: cramjam.snappy.decompress_raw(chunk)),
        ("lz4", "lz4", partial(lz4.block.compress, store_size=False), lz4.block.decompress),
    ]:
        with (path := directory / f"lines.{name}").open("wb") as file:
            for block in blocks:
                chunk = bytes(compress(block))
                file.write(len(block).to_bytes(4) + len(chunk).to_bytes(4) + chunk)
        yield _compare_readers(name, "lines", path, library_name, partial(_read_hadoop_lines, decompress=decompress))

    (path := directory / "lines.deflate").write_bytes(isal_zlib.compress(text))
    yield _compare_readers("deflate", "lines", path, "isal", _read_deflate_lines)

    members = (text[start : start + _BGZF_BLOCK_BYTES] for start in range(0, len(text), _BGZF_BLOCK_BYTES))
    (path := directory / "lines.bgz").write_bytes(b"".join(map(igzip.compress, members)))
    yield _compare_readers("bgz", "lines", path, "isal", partial(_read_lines, opener=igzip.open))

    (path := directory / "lines.lzma").write_bytes(lzma.compress(text, lzma.FORMAT_ALONE, preset=0))
    yield _compare_readers("lzma", "lines", path, "lzma", partial(_read_lines, opener=lzma.open))

    with zstd.open(path := directory / "lines.zst", "wb", options={zstd.CompressionParameter.window_log: 31}) as stream:
        stream.write(text)
    opener = partial(zstd.open, options={zstd.DecompressionParameter.window_log_max: 31})
    yield _compare_readers("zstd", "lines", path, "zstd", partial(_read_lines, opener=opener))


def _iter_dialect_comparisons(directory: Path, lines: list[str], rows: list[dict[str, Any]]) -> Iterator[_Comparison]:
    """Yield the comparisons for the options of lines, and for CSV that is not standard."""
    _write_lines(path := directory / "separated.txt", lines)
    reader = partial(_read_lines, opener=partial(open, newline="\n", errors="replace"))
    yield _compare_readers("lines separator", zmr.Lines(separator="\n", errors="replace"), path, "open", reader)

    _write_csv(path := directory / "standard.csv", rows)
    text = path.read_text()
    for name, file_format, content, options in [
        ("csv semicolons", "csv", text.replace(",", ";"), {"delimiter": ";"}),
        ("csv padded", "csv", text.replace(",", ", "), {"skipinitialspace": True}),
        ("csv escapes", zmr.Csv(escape="\\"), text.replace(", too", ', \\"too\\"'), {"escapechar": "\\"}),
    ]:
        (path := directory / name).write_text(content)
        yield _compare_readers(name, file_format, path, "csv", partial(_read_csv, **options))


def _iter_batch_comparisons(directory: Path, batches: list[pa.RecordBatch]) -> Iterator[_Comparison]:
    """Yield the Arrow comparisons. Their readers use the files that `_iter_record_comparisons` wrote."""
    line_options = {
        "read_options": pa.csv.ReadOptions(use_threads=False, column_names=["line"]),
        "parse_options": pa.csv.ParseOptions(delimiter="\x01", quote_char=False),
    }
    csv_options = pa.csv.ReadOptions(use_threads=False)
    for name, file_format, reader in [
        ("lines", "lines", partial(pa.csv.read_csv, **line_options)),
        ("jsonl", "jsonl", partial(pa.json.read_json, read_options=pa.json.ReadOptions(use_threads=False))),
        ("csv", zmr.Csv(types={"id": int, "score": float}), partial(pa.csv.read_csv, read_options=csv_options)),
        ("parquet", "parquet", partial(pq.read_table, use_threads=False)),
    ]:
        path = directory / f"zmr.{name}"
        zmr_consumer = _make_consumer(_read_zmr_batches, file_format, path)
        yield _Comparison(f"read {name} batches", "pyarrow", zmr_consumer, partial(reader, path))

    table, path = pa.Table.from_batches(batches), directory / "batches"
    line_batches = [batch.select(["text"]) for batch in batches]
    for name, input_batches, library_name, write_baseline in [
        ("lines", line_batches, "pyarrow", partial(pa.csv.write_csv, table.select(["text"]), path)),
        ("jsonl", batches, "orjson", partial(_write_jsonl_batches, path, batches)),
        ("csv", batches, "pyarrow", partial(pa.csv.write_csv, table, path)),
        ("parquet", batches, "pyarrow", partial(pq.write_table, table, path, compression="zstd")),
    ]:
        write_zmr = partial(_write_zmr_batches, name, path, input_batches)
        yield _Comparison(f"write {name} batches", library_name, write_zmr, write_baseline)


def _measure_cpu_ms(function: Callable[[], object]) -> float:
    start_time = time.process_time()
    function()
    return 1000 * (time.process_time() - start_time)


def compare_formats(arguments: Namespace) -> None:
    """Compare each reader and writer with the fastest common library for its format."""
    warm_up_libraries()  # A task process does the same.
    table = ResultTable(arguments.results, "formats", records=arguments.records)
    with tempfile.TemporaryDirectory() as directory:
        for name, library_name, run_zmr, run_baseline in _iter_comparisons(Path(directory), arguments.records):
            if arguments.names and name.split()[1] not in arguments.names:
                continue
            samples = [(_measure_cpu_ms(run_zmr), _measure_cpu_ms(run_baseline)) for _ in range(arguments.repeats)]
            zmr_ms, baseline_ms = map(min, zip(*samples, strict=True))
            cells = {"CPU ms": name, "zmr": zmr_ms, "baseline": baseline_ms, "ratio": zmr_ms / baseline_ms}
            table.add_row(cells | {"library": library_name})
