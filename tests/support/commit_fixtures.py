"""Fixtures for the tests that use `tests.support.commit_driver`."""

import os
from collections import namedtuple

import pytest

from tests.support import commit_driver
from tests.support.store_fixtures import write_files

JobPaths = namedtuple("JobPaths", ["input_file", "output_directory"])


@pytest.fixture
def paths(root):
    """An input file and an output directory on each type of store."""
    write_files(root, {"in": b"line\n"})
    return JobPaths(f"{root}/in", f"{root}/out")


@pytest.fixture
def local_paths(tmp_path):
    """An input file and an output directory on the local disk."""
    (tmp_path / "in").write_text("line\n")
    return JobPaths(tmp_path / "in", tmp_path / "out")


@pytest.fixture(autouse=True)
def paused_process_cleanup():
    """Kill the processes that a test leaves paused."""
    yield
    for process_id in list(commit_driver.paused_process_ids):
        commit_driver.kill_process(process_id)


@pytest.fixture(autouse=True)
def disabled_fsync(monkeypatch):
    """Only a power failure could show a difference, and on a busy disk thousands of syncs take minutes."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
