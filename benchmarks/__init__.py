"""Benchmarks that compare zmr with other engines and with its documented performance targets."""

from pathlib import Path

PROJECT_ROOT = Path(__file__).parent.parent
