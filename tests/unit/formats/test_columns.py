"""The vectorized write paths produce the same bytes as writing each row."""

import math
import random
import struct
import subprocess
import sys

import pyarrow as pa
import pytest

import zmr
from tests.support.format_harness import FakePart, save_file, write_part
from zmr.formats import get_writer

TEXTS, NUMBERS = pa.array(["x", "", "é", "b c"])[1:], pa.array([0, None, -(2**63), 7])[1:]


def generate_floats():
    random_generator = random.Random(0)
    arbitrary_floats = struct.unpack("2000d", random_generator.randbytes(16_000))
    rounded_floats = [
        round(random_generator.uniform(-1, 1) * 10 ** random_generator.randint(-6, 18), random_generator.randint(0, 20))
        for _ in range(20_000)
    ]
    finite_floats = filter(math.isfinite, arbitrary_floats)
    return pa.array([1.0, None, 0.0, -0.0, 1e-4, 1e9, 1e16, *rounded_floats, *finite_floats])[1:]


@pytest.mark.parametrize("writer", ["jsonl", "tsv", "csv", zmr.Csv(names=["a", "b"]), zmr.Tsv(encoding="utf-16")])
@pytest.mark.parametrize(
    "columns",
    [
        (TEXTS, NUMBERS),
        (NUMBERS, NUMBERS),
        (TEXTS, TEXTS),
        (generate_floats(), generate_floats()),
        (TEXTS[:0], NUMBERS[:0]),
    ],
)
def test_write_columns_matches_write_records(tmp_path, writer, columns):
    rows = list(zip(*(column.to_pylist() for column in columns), strict=True))
    part = FakePart(tmp_path / "columns")
    sink = get_writer(writer).open_sink(part)

    assert sink.write_columns(columns)
    sink.write_records(rows)
    assert sink.write_columns(columns)
    sink.close()

    assert part.paths[0].read_bytes() == write_part(writer, tmp_path / "rows", 3 * rows).read_bytes()


@pytest.mark.parametrize("writer", ["csv", "tsv", zmr.Csv(separator=";", quote="'"), zmr.Csv(separator=".")])
def test_write_batch_quotes_like_write_records(tmp_path, writer):
    texts = ["first", "", ",", None, 'a "b"', "", "it's", ";", "\r", "é\n", "\t"]
    batch = pa.record_batch({"text": texts, "number": [0.5, float("nan"), -float("inf"), None, *[2.0] * 7]})

    batch_path = write_part(writer, tmp_path / "batch", batches=[batch])

    assert batch_path.read_bytes() == write_part(writer, tmp_path / "rows", batch.to_pylist()).read_bytes()


@pytest.mark.parametrize(
    ("writer", "column"),
    [
        ("tsv", ["a\tb"]),
        ("jsonl", ['"']),
        ("jsonl", [float("nan")]),
        ("csv", [{"0": 1, "1": 2}]),
        (zmr.Csv(separator="-"), [-1]),
        (zmr.Csv(names=["a", "b", "c"]), [1]),
    ],
)
def test_write_columns_returns_false_for_unsupported_columns(tmp_path, writer, column):
    assert not get_writer(writer).open_sink(FakePart(tmp_path)).write_columns([pa.array(["key"]), pa.array(column)])


@pytest.mark.parametrize(
    ("read", "writer", "text"),
    [
        ("'lines'", "'lines'", "a\nb"),
        ("'jsonl'", "'tsv'", '{"a": 1, "b": 0.5}\n{"a": null, "b": 1.5}\n'),
        ("zmr.Csv(types={'a': int})", "'jsonl'", "a,b\n1,x\n,y\n"),
    ],
)
def test_batches_are_copied_without_importing_pandas(tmp_path, read, writer, text):
    save_file(tmp_path, "import os; os._exit(1)", "pandas.py")
    save_file(tmp_path, text)
    job = f"zmr.Job(read={read}, map_batch=lambda batch: batch, reducers=0, write={writer})"
    program = f"import zmr; zmr.run({job}, input='input', output='output', sequential=True)"

    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
