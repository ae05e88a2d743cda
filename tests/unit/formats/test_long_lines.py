"""A long line is read at any split size, and is not copied repeatedly."""

import random
import subprocess
import sys
import zlib

import pytest

import zmr
from tests.support.format_harness import read_records, save_file
from zmr.errors import ZmrError
from zmr.formats import streams
from zmr.formats.text import splitter

MB = 10**6
JOB_SCRIPT = """
import re, sys, zmr
from pathlib import Path

reader, path, output_directory = sys.argv[1:]
job = zmr.Job(read=reader, map=lambda line: [len(line)], reducers=0)
zmr.run(job, input=path, output=output_directory, sequential=True)
print(re.search(r"VmHWM:\\s+(\\d+)", Path("/proc/self/status").read_text())[1], *zmr.read(output_directory))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("reader", "expected_length"), [("lines", 200 * MB + 2), ("jsonl", 200 * MB)])
def test_peak_memory_for_a_200_mb_line_is_its_bytes_and_its_text(tmp_path, reader, expected_length):
    path = tmp_path / "input"
    with path.open("wb") as file:
        file.writelines([b'"', *[b"x" * MB] * 200, b'"\r\n'])

    output = subprocess.check_output([sys.executable, "-c", JOB_SCRIPT, reader, path, tmp_path / "output"])
    path.unlink()

    peak_kibibytes, length = map(int, output.split())
    assert length == expected_length
    assert peak_kibibytes * 1024 < 2 * 200 * MB + 130 * MB


SHUFFLE_SCRIPT = """
import re, sys, zmr
from pathlib import Path

path, writer, output_directory = sys.argv[1:]
job = zmr.Job(map=lambda line: [(len(line) % 3, line)], reduce=lambda key, lines: iter(lines), write=writer, reducers=1)
zmr.run(job, input=path, output=output_directory, sequential=True)
print(re.search(r"VmHWM:\\s+(\\d+)", Path("/proc/self/status").read_text())[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("writer", "quote", "short_line_count"), [("jsonl", b'"', 0), ("lines", b"", 500)])
def test_shuffle_of_a_200_mb_value_stays_within_the_memory_bound(tmp_path, writer, quote, short_line_count):
    short_lines = [b"a", b"ab", b"abc"] * short_line_count
    lines = [*short_lines, "é".encode() + b"x" * 200 * MB, *short_lines]
    path = tmp_path / "input"
    with path.open("wb") as file:
        file.writelines(line + b"\n" for line in lines)

    output = subprocess.check_output([sys.executable, "-c", SHUFFLE_SCRIPT, path, writer, tmp_path / "output"])
    path.unlink()

    (part_path,) = (tmp_path / "output").glob("part-*")
    with part_path.open("rb") as file:
        checksums = list(map(zlib.crc32, file))
    part_path.unlink()
    lines.sort(key=lambda line: len(line.decode()) % 3)
    assert checksums == [zlib.crc32(b"".join([quote, line, quote, b"\n"])) for line in lines]
    assert int(output) * 1024 < (512 + 100 + 200) * MB


@pytest.mark.parametrize("seed", range(10))
def test_long_lines_are_read_once_at_any_split_size(tmp_path, monkeypatch, seed):
    random_generator = random.Random(seed)
    monkeypatch.setattr(splitter, "LONG_LINE_BYTES", 8)
    monkeypatch.setattr(splitter, "MIN_READ_BYTES", random_generator.randint(1, 9))
    monkeypatch.setattr(streams, "BLOCK_BYTES", random_generator.randint(1, 9))
    values = ["é" * random_generator.randint(1, 30) for _ in range(20)]
    lines = [f'"{value}"' for value in values]
    content = "".join(line + random_generator.choice(["\n", "\r", "\r\n"]) for line in lines)
    path = save_file(tmp_path, content.rstrip() if seed % 2 else content)

    for split_size in (1, 7, 20, 50, None):
        assert read_records("lines", path, split_size) == lines
        assert read_records("jsonl", path, split_size) == values
        assert read_records("csv", path, split_size) == [{values[0]: value} for value in values[1:]]


@pytest.mark.parametrize(
    "functions",
    [
        {"map": lambda _: [("x" * 65 * MB, 1)]},
        {"map": lambda _: [((1, b"x" * 65 * MB), 1)]},
        {"map_batch": lambda batch: {"key": ["a", "x" * 65 * MB], "value": [1, 2]}},
    ],
    ids=["str", "tuple", "batch"],
)
def test_key_above_the_size_limit_is_rejected(functions):
    job = zmr.Job(**functions, reduce=lambda key, values: [len(key)])

    with pytest.raises(ZmrError, match=r"65,000,0\d\d bytes.*64 ?MB"):
        zmr.evaluate(job, ["line"])
