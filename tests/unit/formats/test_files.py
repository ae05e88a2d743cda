"""The `files` format."""

import gzip

import pytest

import zmr
from tests.support.format_harness import read_batches, read_records, save_file
from zmr.errors import FatalError
from zmr.formats import files


def test_files_are_decompressed_by_default_and_limited_in_size(tmp_path, monkeypatch):
    path = save_file(tmp_path, gzip.compress(bytes(1000)), "a.gz")
    assert read_records("files", path) == [(str(path), bytes(1000))]
    assert read_batches(zmr.Files(decompress=False), path) == [{"path": str(path), "bytes": path.read_bytes()}]
    monkeypatch.setattr(files, "MAX_RECORD_BYTES", 999)
    with pytest.raises(FatalError, match="limit of 999 B"):
        read_records("files", path)
