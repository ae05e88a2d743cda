"""zmr reads what PySpark, DuckDB, Polars and pandas write, and they read what zmr writes."""

import os
import pickle
import subprocess
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import pytest

import zmr
from tests.support.format_harness import read_records, write_part
from tests.support.storage_servers import SERVICES_DIRECTORY
from zmr.model.jobs import Input
from zmr.planner.input_listing import list_inputs

pytestmark = [pytest.mark.services, pytest.mark.timeout(600)]

PEERS_PYTHON = os.environ.get("PEERS_PYTHON", SERVICES_DIRECTORY / "peers/bin/python")
TEXTS = ["plain", "comma, semicolon;", 'a 27" screen', "naïve 東京 🙂", "back\\slash"]
FLAT_ROWS = [{"id": index, "text": text, "shard": f"a/b {index % 2}"} for index, text in enumerate(TEXTS)]
NESTED_ROWS = [row | {"score": 0.1, "flag": True, "tags": ["a", "b"], "point": {"x": 1}} for row in FLAT_ROWS]
TYPED_FIELDS = {
    "day": date(2024, 2, 29),
    "instant": datetime(9999, 12, 31, 1, 2, 3, 456789, tzinfo=UTC),
    "local": datetime(1969, 12, 31, 23, 59, 59, 1),
    "price": Decimal("12.50"),
    "blob": b"\x00\xff",
}
TYPED_ROWS = [row | (TYPED_FIELDS if row["id"] else dict.fromkeys(TYPED_FIELDS)) for row in NESTED_ROWS]
ROWS = {
    "lines": [{"value": text} for text in TEXTS],
    "csv": FLAT_ROWS,
    "json": NESTED_ROWS,
    "jsonl": NESTED_ROWS,
    "parquet": TYPED_ROWS,
}
HADOOP_CODECS = "gzip bzip2 deflate lz4 snappy"
PANDAS_CODECS = "gzip bz2 xz zstd zip tar"
WRITTEN_VARIANTS = {
    "spark": {
        "lines": HADOOP_CODECS,
        "csv": f"{HADOOP_CODECS} partitioned",
        "jsonl": f"{HADOOP_CODECS} partitioned",
        "parquet": "uncompressed gzip lz4 lz4_raw zstd partitioned",
    },
    "duckdb": {
        "csv": "gzip zstd partitioned",
        "json": "gzip zstd",
        "jsonl": "gzip zstd",
        "parquet": "uncompressed gzip zstd brotli lz4 partitioned",
    },
    "polars": {
        "csv": "gzip zstd",
        "json": "",
        "jsonl": "gzip zstd",
        "parquet": "uncompressed snappy gzip brotli lz4 partitioned",
    },
    "pandas": {
        "csv": PANDAS_CODECS,
        "json": PANDAS_CODECS,
        "jsonl": PANDAS_CODECS,
        "parquet": "gzip brotli lz4 zstd partitioned",
    },
}
"""By engine and format, the variants that it writes in addition to `default` and `empty`."""
READ_VARIANTS = {
    "spark": {
        "lines": "gzip bz2 zstd",
        "csv": "gzip bz2 zstd partitioned",
        "jsonl": "gzip bz2 zstd partitioned",
        "parquet": "snappy gzip lz4 partitioned",
    },
    "duckdb": {
        "csv": "gzip zstd partitioned",
        "jsonl": "gzip zstd partitioned",
        "parquet": "snappy gzip brotli lz4 partitioned",
    },
    "polars": {"csv": "gzip zstd", "jsonl": "gzip zstd", "parquet": "snappy gzip brotli lz4 partitioned"},
    "pandas": {"csv": "gzip bz2 xz zstd", "jsonl": "gzip bz2 xz zstd", "parquet": "snappy gzip brotli lz4 partitioned"},
}
"""By engine and format, the variants of zmr's output that it reads in addition to `COMMON_VARIANTS`."""
COMMON_VARIANTS = "default empty some-empty"
EDGE_ROWS = [
    {"id": index, "shard": group, "metadata": {}, "unset": None} for index, group in enumerate(["", None, "a"])
]


def list_cases(variants_by_format, common_variants):
    return [
        (format_name, variant)
        for format_name, variants in variants_by_format.items()
        for variant in f"{common_variants} {variants}".split()
    ]


def write_with_zmr(directory, format_name, variant):
    rows = {"empty": [], "edge": EDGE_ROWS}.get(variant, ROWS[format_name])
    records = [row["value"] for row in rows] if format_name == "lines" else rows
    options = {"by": "shard"} if variant in ("partitioned", "edge") else {"compression": variant}
    if variant in COMMON_VARIANTS.split():  # Without any row, only `names` can give a CSV file its header.
        options = {"names": list(FLAT_ROWS[0])} if (format_name, variant) == ("csv", "empty") else {}
    writer = getattr(zmr, format_name.capitalize())(**options)
    reducer_count = 9 if variant == "some-empty" else 1
    job = zmr.Job(read="zmr", reduce=lambda _, values: values, reducers=reducer_count, write=writer)
    zmr.run(job, input=write_part("zmr", directory, enumerate(records)), output=directory / "out", sequential=True)
    return str(directory / "out")


def run_engine(engine, request, directory):
    (directory / f"{engine}-request.pickle").write_bytes(pickle.dumps(request))
    subprocess.run([PEERS_PYTHON, Path(__file__).with_name("engines.py"), engine, directory], check=True, cwd=directory)
    return pickle.loads((directory / f"{engine}-results.pickle").read_bytes())


def sort_rows(rows):
    assert isinstance(rows, list), rows
    return sorted(rows, key=lambda row: row["value"] if "value" in row else int(row["id"]))


def convert_to_text(rows):
    return [{name: str(value) for name, value in row.items()} for row in rows]


def check_engine_output(engine, format_name, variant, directory):
    reader, expected = format_name, [] if variant == "empty" else ROWS[format_name]
    if format_name == "csv":
        expected = convert_to_text(expected)
    if (engine, format_name) == ("pandas", "csv"):  # Its index is a column without a name.
        expected = [row | {"": row["id"]} for row in expected]
    if (engine, format_name) == ("spark", "csv"):  # It has no header.
        reader = zmr.Csv(names=["id", "text"] if variant == "partitioned" else list(FLAT_ROWS[0]), escape="\\")
    if (engine, format_name) == ("spark", "parquet"):  # An INT96 timestamp has no time zone.
        expected = [row | {"instant": row["instant"] and row["instant"].replace(tzinfo=None)} for row in expected]
    paths = [file.info.path for file in list_inputs([Input(str(directory))], (), ()).files]
    records = [record for path in paths for record in read_records(reader, path, input_root=directory)]
    assert sort_rows([{"value": row} if type(row) is str else row for row in records]) == sort_rows(expected)


def check_engine_rows(format_name, variant, rows):
    edge_rows = [row | {"shard": row["shard"] or None, "metadata": []} for row in EDGE_ROWS]
    actual, expected = sort_rows(rows), sort_rows({"empty": [], "edge": edge_rows}.get(variant, ROWS[format_name]))
    if format_name == "csv":
        actual, expected = convert_to_text(actual), convert_to_text(expected)
    assert actual == expected


@pytest.mark.parametrize("engine", WRITTEN_VARIANTS)
def test_round_trips_in_both_directions(subtests, tmp_path, engine):
    """All cases share one process of the engine, since Spark starts slowly."""
    request = {}
    for format_name, variant in list_cases(WRITTEN_VARIANTS[engine], "default empty"):
        directory = tmp_path / f"{engine}-{format_name}-{variant}"
        directory.mkdir()
        codec, by = ("default", ["shard"]) if variant == "partitioned" else (variant, [])
        request[engine, format_name, variant] = "write_rows", ROWS[format_name], format_name, codec, directory, by
    for format_name, variant in [*list_cases(READ_VARIANTS[engine], COMMON_VARIANTS), ("parquet", "edge")]:
        directory = write_with_zmr(tmp_path / f"zmr-{format_name}-{variant}", format_name, variant)
        request["zmr", format_name, variant] = "read_rows", directory, format_name

    results = run_engine(engine, request, tmp_path)

    assert results.keys() == request.keys()
    for (writer, format_name, variant), result in results.items():
        with subtests.test(writer=writer, format=format_name, variant=variant):
            if writer == "zmr":
                check_engine_rows(format_name, variant, result)
            else:
                assert result is None
                check_engine_output(engine, format_name, variant, tmp_path / f"{engine}-{format_name}-{variant}")
