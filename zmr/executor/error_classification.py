"""Converts a task's exception to an `AttemptResult`, with a traceback that is limited to user code."""

import contextlib
import traceback
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from zmr.errors import CorruptMapOutputError, FatalError, UsageError, WorkerEnvironmentError, ZmrError, format_error
from zmr.executor.fusion import GENERATED_FILE_NAME
from zmr.logs import escape_unprintable
from zmr.model.tasks import AttemptResult, AttemptStatus, BadRecord

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_MAX_TEXT_CHARS = 20_000


class RecordError(ZmrError):
    """One record or one key failed. `__cause__` is the exception that user code raised."""

    def __init__(self, record: BadRecord, *, fatal: bool = False) -> None:
        super().__init__(f"{record.location}: {record.cause}")
        self.record, self.fatal = record, fatal


class JobLoadError(Exception):
    """The job's code raised `__cause__` while it was being loaded."""

    def __init__(self, job_name: str, interpreter: str) -> None:
        self.job_name, self.interpreter = job_name, interpreter


def classify_error(error: BaseException, host: str, origins: Mapping[str, str]) -> AttemptResult:
    """Return the result of an attempt that raised `error`. `origins` maps extracted module paths to the user's."""
    result = _build_result(error, host)
    message, detail, record = result.message, result.detail, result.record
    for extracted_path, origin in origins.items():
        message, detail = message.replace(extracted_path, origin), detail.replace(extracted_path, origin)
    if record:
        record = BadRecord(record.record_id, _sanitize_text(record.location), _sanitize_text(record.cause))
    return replace(result, message=_sanitize_text(message), detail=_sanitize_text(detail), record=record)


def _build_result(error: BaseException, host: str) -> AttemptResult:
    cause, message = error.__cause__, str(error) if isinstance(error, ZmrError) else format_error(error)
    match error:
        case JobLoadError() if cause:
            status, message = AttemptStatus.USAGE_ERROR, f"{error.job_name} cannot be loaded: {format_error(cause)}"
            if isinstance(cause, UsageError):
                message = str(cause)
            elif isinstance(cause, ImportError):
                status = AttemptStatus.ENVIRONMENT_ERROR
                message = f"{error.job_name} cannot be loaded on {host} by {error.interpreter}: {cause}"
            return AttemptResult(status, message=message, detail=_format_user_traceback(cause))
        case RecordError():
            status = AttemptStatus.FATAL if error.fatal else AttemptStatus.RAISED
            return AttemptResult(status, message=message, detail=_format_user_traceback(cause), record=error.record)
        case CorruptMapOutputError(map_index=map_index):
            return AttemptResult(AttemptStatus.INVALID_SHUFFLE_INPUT, message=message, corrupt_map_index=map_index)
        case WorkerEnvironmentError():
            message = message if host in message else f"on {host}, {message}"
            return AttemptResult(AttemptStatus.ENVIRONMENT_ERROR, message=message)
        case UsageError():
            status = AttemptStatus.USAGE_ERROR
        case _:
            status = AttemptStatus.FATAL if isinstance(error, FatalError) else AttemptStatus.RAISED
    notes = getattr(error, "__notes__", ())
    if isinstance(error, RuntimeError) and isinstance(cause, StopIteration) and notes:
        message = "the function raised StopIteration"
    if notes:
        message += f" ({'; '.join(notes)})"
    detail = _format_user_traceback(error)
    # A bug in the engine needs its frames. A note attributes the error to a function, which may be a builtin.
    if not (detail or notes or isinstance(error, ZmrError | OSError)):
        detail = "".join(traceback.format_exception(error))
    return AttemptResult(status, message=message, detail=detail)


def _format_user_traceback(error: BaseException | None) -> str:
    """Return the traceback of `error` without leading and trailing engine frames, or "" if it has no other frames."""
    if error is None:
        return ""
    if isinstance(error, RuntimeError) and isinstance(error.__cause__, StopIteration):
        error = error.__cause__  # A generator or the engine has replaced it.
    summary = traceback.TracebackException.from_exception(error)
    for index in (0, -1):
        while summary.stack and _is_engine_file(summary.stack[index].filename):
            del summary.stack[index]
    return "".join(summary.format()) if summary.stack or isinstance(error, SyntaxError) else ""


def _is_engine_file(filename: str) -> bool:
    path = Path(filename)
    in_package = path.is_relative_to(_PACKAGE_DIRECTORY) and not path.is_relative_to(_PACKAGE_DIRECTORY / "examples")
    in_importlib = filename.startswith("<frozen importlib") or path.parent.name == "importlib"
    return in_package or in_importlib or filename in (contextlib.__file__, GENERATED_FILE_NAME)


def _sanitize_text(text: str) -> str:
    """Escape unprintable characters, and elide the middle of a text that exceeds `_MAX_TEXT_CHARS`."""
    half_length = _MAX_TEXT_CHARS // 2
    if len(text) > _MAX_TEXT_CHARS:
        text = f"{text[:half_length]}\n…\n{text[-half_length:]}"
    return escape_unprintable(text)
