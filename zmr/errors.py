"""The errors that zmr raises deliberately. Each has a message for the user and needs no traceback.

Inside a task, the class determines the attempt's status, and so whether the failure counts against the task or worker.
"""


class ZmrError(Exception):
    """The base class. Raised directly for a transient failure, after which a retry may succeed."""


class UsageError(ZmrError):
    """A missing path, an invalid option or a job that fails to load. Never retried; exit status 2."""


class FatalError(ZmrError):
    """A deterministic failure, such as an input that has changed. Never retried; exit status 1."""


class InputChangedError(FatalError):
    """An input file was changed or deleted after the job was planned."""


class WorkerEnvironmentError(ZmrError):
    """This worker cannot run the job, though another may: its scratch disk is full, or a directory is not mounted."""


class CorruptMapOutputError(ZmrError):
    """Map output is missing, truncated or corrupt."""

    def __init__(self, map_index: int, reason: str) -> None:
        super().__init__(f"the output of map {map_index} is corrupt: {reason}")
        self.map_index = map_index


class MasterUnreachable(ZmrError, ConnectionError):
    """The master stayed unreachable, or lost its state. The result of a submitted job is unknown; exit status 3."""


def format_error(error: BaseException) -> str:
    """Return the type and message of `error`, with a hint if a relative path was not found."""
    text = f"{type(error).__name__}: {error}".removesuffix(": ")
    if isinstance(error, FileNotFoundError) and isinstance(error.filename, str) and "/" not in error.filename:
        return f"{text} (a task's working directory contains only the files passed with --file)"
    return text


def make_missing_extra_error(feature: str, extra: str) -> UsageError:
    """Return the error for a `feature` whose optional dependencies, the `extra`, are not installed."""
    return UsageError(f"{feature} needs zmr's '{extra}' extra. In zmr's source directory, run pip install '.[{extra}]'")
