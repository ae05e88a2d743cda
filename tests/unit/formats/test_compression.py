"""Every writable codec round-trips, and detects truncation and corruption."""

import random
import subprocess
from shutil import which

import pytest

import zmr
from tests.support.format_harness import read_records, save_file, write_part
from zmr.errors import FatalError

pytestmark = pytest.mark.parametrize("compression", ["gzip", "zstd", "bz2", "xz", "lz4"])

LINES = [random.Random(index).randbytes(20).hex() for index in range(50)]


@pytest.fixture
def member_path(tmp_path, compression):
    return write_part(zmr.Lines(compression=compression), tmp_path, LINES)


def test_all_members_are_read_and_extension_is_case_insensitive(tmp_path, member_path):
    path = save_file(tmp_path, member_path.read_bytes() * 2, member_path.name.upper())
    assert read_records("lines", path, split_size=10) == LINES * 2


def test_truncated_file_error_includes_the_path(tmp_path, member_path):
    member_bytes = member_path.read_bytes()
    for length in [*range(1, 20), len(member_bytes) - 6, len(member_bytes) - 1]:
        path = save_file(tmp_path, member_bytes + member_bytes[:length], f"input{member_path.suffix}")
        with pytest.raises(FatalError, match=f"{path.name} is truncated"):
            read_records("lines", path)


@pytest.mark.parametrize("offset_fraction", [0.25, 0.5, 0.75])
def test_bit_flip_in_any_member_is_an_error(tmp_path, member_path, offset_fraction):
    data = bytearray(member_path.read_bytes() * 2)
    data[int(offset_fraction * len(data))] ^= 4
    with pytest.raises(FatalError, match="corrupt"):
        read_records("lines", save_file(tmp_path, data, member_path.name))


def test_empty_part_is_a_valid_file(tmp_path, compression):
    path = write_part(zmr.Jsonl(compression=compression), tmp_path)
    assert path.stat().st_size > 0
    assert read_records("jsonl", path) == []


def test_reference_program_decompresses_the_output(member_path, compression):
    program = which({"bz2": "bzip2"}.get(compression, compression))
    if program is None:
        pytest.skip(f"the {compression} program is not installed")
    assert subprocess.check_output([program, "-dc", member_path], text=True).split() == LINES
