"""Behaviour that is specific to the local store."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from zmr.errors import FatalError
from zmr.storage.exclusive_create import create_exclusive_by_rename
from zmr.storage.local import LocalStore

store = LocalStore()


def test_file_truncated_during_read_raises(tmp_path):
    path = tmp_path / "log"
    path.write_bytes(bytes(100_000))
    with store.open_file(str(path), store.stat_file(str(path)).version) as file:
        file.read(10)
        os.truncate(path, 50_000)

        with pytest.raises(FatalError, match="has changed"):
            file.read(90_000)


def test_exclusive_create_works_without_hard_links(tmp_path, monkeypatch):
    def raise_permission_error(*paths):
        raise OSError(errno.EPERM, "hard links are not supported")

    monkeypatch.setattr(os, "link", raise_permission_error)
    with ThreadPoolExecutor(6) as pool:
        results = list(
            pool.map(
                lambda thread_index: store.create_exclusive(str(tmp_path / "file"), bytes([thread_index])), range(6)
            )
        )

    assert results.count(True) == 1
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"file": bytes([results.index(True)])}


def test_exclusive_create_retries_when_candidate_is_deleted(tmp_path):
    candidate_paths = []

    def write_candidate(candidate_path):
        candidate_paths.append(candidate_path)
        if len(candidate_paths) == 1:
            raise FileNotFoundError(candidate_path)
        with open(candidate_path, "w") as file:
            file.write("content")

    assert create_exclusive_by_rename(store, str(tmp_path / "file"), write_candidate, os.rename)
    assert (tmp_path / "file").read_text() == "content"
    with pytest.raises(FileNotFoundError):
        create_exclusive_by_rename(store, str(tmp_path / "missing/file"), write_candidate, os.rename)


def test_exclusive_create_succeeds_when_link_reports_false_failure(tmp_path, monkeypatch):
    link = os.link
    monkeypatch.setattr(os, "link", lambda *paths: (link(*paths), link(*paths)))

    assert store.create_exclusive(str(tmp_path / "file"), b"")
