"""The `zmr` format preserves values and detects corruption."""

import datetime

import pytest

from tests.support.format_harness import read_records, save_file, write_part
from zmr.errors import FatalError
from zmr.formats import native


@pytest.fixture(autouse=True)
def _small_frames(monkeypatch):
    monkeypatch.setattr(native, "_FRAME_BYTES", 200)


def test_types_and_embedded_zmr_file_round_trip(tmp_path):
    embedded_file = write_part("zmr", tmp_path, range(500)).read_bytes()
    values = [(1, [2]), {3}, 2**100, "\udc80", embedded_file, datetime.datetime(2024, 1, 1), None]
    assert read_records("zmr", write_part("zmr", tmp_path, values), 7) == values


def test_truncation_or_bit_flip_at_any_offset_is_an_error(tmp_path):
    rows = [{"id": str(index), "text": "é" * index} for index in range(12)]
    original_bytes = write_part("zmr", tmp_path, rows).read_bytes()
    for offset in range(len(original_bytes)):
        flipped = bytearray(original_bytes)
        flipped[offset] ^= 1
        for corrupt_bytes in (original_bytes[:offset], flipped):
            with pytest.raises(FatalError, match="input"):
                read_records("zmr", save_file(tmp_path, corrupt_bytes))


def test_zeroed_footer_or_concatenated_file_is_rejected(tmp_path):
    original_bytes = write_part("zmr", tmp_path, ["a", "b"]).read_bytes()

    for corrupt_bytes in (original_bytes[:-20] + bytes(12) + original_bytes[-8:], original_bytes + original_bytes):
        with pytest.raises(FatalError, match="does not account for"):
            read_records("zmr", save_file(tmp_path, corrupt_bytes))
