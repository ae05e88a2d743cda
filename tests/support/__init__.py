"""Harnesses, test doubles and paths that the tests share."""

from pathlib import Path

PROJECT_DIRECTORY = Path(__file__).parents[2]
CONFIG_DIRECTORY = PROJECT_DIRECTORY / "configs"
