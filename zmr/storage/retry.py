"""Retries with exponential backoff, and the progress reports that keep a task alive while it waits for a store."""

import itertools
import os
import random
import time
from collections.abc import Callable, Iterator

from zmr.errors import UsageError, ZmrError
from zmr.storage.base import describe_user_and_host
from zmr.units import format_duration, parse_duration

_RETRY_TIMEOUT_VARIABLE = "ZMR_RETRY_TIMEOUT"
_DEFAULT_RETRY_TIMEOUT = "5m"
_MAX_CONSECUTIVE_ERRORS = 6
_INITIAL_DELAY_SECONDS = 0.1
_MAX_DELAY_SECONDS = 5.0
_PROGRESS_INTERVAL_SECONDS = 0.1

_progress_callback: Callable[[], None] | None = None


class RetryableError(ConnectionError):
    """A request failed in a way that is often permanent, such as a refused connection. It gets a few attempts.

    The message is shown to the user, so it must not contain a URL or the text of a library's exception.
    """


class ServerBusyError(RetryableError):
    """The server throttled a request, or a connection broke. The request is retried until the retry timeout."""

    def __init__(self, cause: str, retry_after_seconds: float = 0) -> None:
        super().__init__(cause)
        self.retry_after_seconds = retry_after_seconds


def set_progress_callback(callback: Callable[[], None] | None) -> None:
    """Make `report_progress` call `callback`. Stores are shared by the whole process, so this setting is too."""
    global _progress_callback
    _progress_callback = callback


def report_progress() -> None:
    """Report that a transfer advances or that a bounded wait continues, so that the task does not time out."""
    if callback := _progress_callback:
        callback()


def iter_backoff(max_attempts: int, initial_delay_seconds: float) -> Iterator[int]:
    """Yield up to `max_attempts` attempt indexes, with exponential backoff and jitter between them."""
    for attempt_index in range(max_attempts):
        time.sleep(initial_delay_seconds * (2**attempt_index - 1) * random.uniform(0.5, 1.5))
        yield attempt_index


def call_with_retries[T](server_name: str, path: str, function: Callable[[], T], max_attempts: int | None = None) -> T:
    """Call `function` until it raises no `RetryableError`. `server_name` and `path` are for the error message.

    `max_attempts`, if given, replaces both the retry timeout and the limit on consecutive errors.
    """
    started_at, error_count, delay_seconds = time.monotonic(), 0, _INITIAL_DELAY_SECONDS
    for attempt_count in itertools.count(1):
        try:
            return function()
        except ServerBusyError as error:
            cause, error_count, min_delay_seconds = str(error), 0, error.retry_after_seconds
        except RetryableError as error:
            cause, error_count, min_delay_seconds = str(error), error_count + 1, 0
        timeout_seconds = _get_retry_timeout()
        remaining_seconds = timeout_seconds - (time.monotonic() - started_at)
        if max_attempts:
            if attempt_count >= max_attempts:
                break
            remaining_seconds = timeout_seconds
        elif error_count >= _MAX_CONSECUTIVE_ERRORS:
            break
        elif remaining_seconds <= 0:
            cause += f" (retried for {format_duration(timeout_seconds)}, see {_RETRY_TIMEOUT_VARIABLE})"
            break
        sleep_with_progress(min(max(delay_seconds * random.uniform(0.5, 1), min_delay_seconds), remaining_seconds))
        delay_seconds = min(delay_seconds * 2, _MAX_DELAY_SECONDS)
    requester = describe_user_and_host()
    raise ZmrError(f"{attempt_count} requests by {requester} to {server_name} for {path} failed: {cause}")


def sleep_with_progress(seconds: float) -> None:
    """Sleep for `seconds`, and report progress meanwhile."""
    deadline = time.monotonic() + seconds
    report_progress()
    while (remaining_seconds := deadline - time.monotonic()) > 0:
        time.sleep(min(remaining_seconds, _PROGRESS_INTERVAL_SECONDS))
        report_progress()


def _get_retry_timeout() -> float:
    try:
        return parse_duration(os.environ.get(_RETRY_TIMEOUT_VARIABLE) or _DEFAULT_RETRY_TIMEOUT)
    except UsageError, ValueError:
        raise UsageError(f"{_RETRY_TIMEOUT_VARIABLE} must be a duration, such as 90s or 10m") from None
