"""The examples in the docstrings of datasets are correct, and mypy follows record types through a chain."""

import doctest
import subprocess
import sys
from pathlib import Path

import pytest

import zmr
from zmr.api import dataset, dataset_actions, sources

PROJECT_DIRECTORY = Path(__file__).parents[2]


@pytest.mark.parametrize("module", [dataset, dataset_actions, sources])
def test_docstring_examples_pass(module, embedded_cluster, monkeypatch):
    monkeypatch.setattr("zmr.api.action_context.find_entered_cluster", lambda: embedded_cluster)

    results = doctest.testmod(module, extraglobs={"zmr": zmr})

    assert results.attempted and not results.failed


def test_mypy_infers_record_types():
    pytest.importorskip("mypy")
    command = [sys.executable, "-m", "mypy", "tests/support/dataset_types.py"]

    result = subprocess.run(command, cwd=PROJECT_DIRECTORY, capture_output=True, text=True)

    assert result.returncode == 0, result.stdout + result.stderr
