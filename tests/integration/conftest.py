"""Fixtures of the integration tests."""

import pytest

from tests.support.cluster import write_file


@pytest.fixture
def paths(tmp_path):
    """The `input` and `output` options of a job with two input lines."""
    return {"input": write_file(tmp_path / "in.txt", "b a\nc a\n"), "output": tmp_path / "out"}
