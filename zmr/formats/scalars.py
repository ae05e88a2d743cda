"""Parsers for scalar values in partition directory names and CSV fields."""

import datetime
from collections.abc import Callable
from typing import Any

PARSERS: dict[Any, Callable[[str], Any]] = {
    str: str,
    bool: lambda text: {"true": True, "false": False, "1": True, "0": False}[text.strip().lower()],
    int: int,
    float: float,
    datetime.datetime: datetime.datetime.fromisoformat,
    datetime.date: datetime.date.fromisoformat,
    datetime.time: datetime.time.fromisoformat,
}
"""The parser for each type. A subclass precedes its base class."""
