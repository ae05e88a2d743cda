"""Structured logs: the event type that is sent to the master's log buffer, and its rendering."""

import os
import sys
import textwrap
import time
from datetime import UTC, datetime
from functools import cache
from typing import Annotated, Any, TextIO

from msgspec import Meta, Struct

LOG_LEVELS = {"debug": 7, "info": 6, "warning": 4, "error": 3}
"""The syslog priority of each level. Lower values are more severe."""
_MAX_VALUE_CHARS = 4000
_CONTROL_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"}

FieldValue = str | int | float | bool | None


class LogEvent(Struct, frozen=True, array_like=True, gc=False):
    """One log entry. `time` is a Unix timestamp."""

    time: Annotated[float, Meta(ge=0, le=2**34)]
    level: str
    name: str
    fields: dict[str, FieldValue]


def make_event(level: str, name: str, /, **fields: FieldValue) -> LogEvent:
    """Return an event with the current time. Long strings in `fields` are truncated."""
    for field, value in fields.items():
        if type(value) is str and len(value) > _MAX_VALUE_CHARS:
            fields[field] = value[:_MAX_VALUE_CHARS] + "…"
    return LogEvent(time.time(), level, name, fields)


def escape_unprintable(text: str) -> str:
    """Escape control characters, which a terminal would interpret, and surrogates, which cannot be encoded."""
    return text if text.isprintable() else text.translate(_CONTROL_ESCAPES).encode(errors="backslashreplace").decode()


def print_to_stderr(text: str) -> None:
    """Print `text` to stderr. A closed pipe is ignored, so that it does not fail the job."""
    try:
        print(text, file=sys.stderr, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


class EventPrinter:
    """Writes events of at least `level`: in colour on a terminal, and otherwise as JSON lines."""

    def __init__(self, level: str = "info", stream: TextIO | None = None, *, json: bool = False) -> None:
        self._max_priority = LOG_LEVELS[level]
        self._stream = stream or sys.stderr
        self._is_json = json or not self._stream.isatty()
        self._is_journald = _is_journald_stream(self._stream)

    def __call__(self, event: LogEvent) -> None:
        priority = LOG_LEVELS.get(event.level, LOG_LEVELS["info"])
        if priority > self._max_priority:
            return
        timestamp = datetime.fromtimestamp(event.time, UTC)
        entry: dict[str, Any] = {"timestamp": timestamp.isoformat(timespec="milliseconds"), "level": event.level}
        entry |= {"event": event.name, **event.fields}
        line = _get_renderer(json=True)(None, event.level, entry) if self._is_json else _render_text(entry, timestamp)
        print(f"<{priority}>{line}" if self._is_journald else line, file=self._stream, flush=True)


def _render_text(entry: dict[str, Any], timestamp: datetime) -> str:
    """Render `entry` for a terminal. Task output follows with a prefix, so that it cannot be mistaken for an event."""
    entry = {escape_unprintable(name): value for name, value in entry.items() if value is not None}
    entry |= {name: escape_unprintable(value) for name, value in entry.items() if isinstance(value, str)}
    entry["timestamp"] = f"{timestamp.astimezone():%H:%M:%S}"
    text = textwrap.indent(str(entry.pop("text", "")).rstrip("\n"), "    | ", lambda _: True)
    return f"{_get_renderer(json=False)(None, '', entry)}\n{text}".rstrip("\n")


@cache
def _get_renderer(*, json: bool) -> Any:
    import structlog  # Slow to load, and most short runs log nothing.

    if json:
        return structlog.processors.JSONRenderer()
    return structlog.dev.ConsoleRenderer(colors="NO_COLOR" not in os.environ, sort_keys=False)


def _is_journald_stream(stream: TextIO) -> bool:
    if "JOURNAL_STREAM" not in os.environ:
        return False
    file_status = os.fstat(stream.fileno())
    return os.environ["JOURNAL_STREAM"] == f"{file_status.st_dev}:{file_status.st_ino}"
