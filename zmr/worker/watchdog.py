"""Times out an attempt that makes no progress. Heartbeats show only that the daemon is alive."""

import asyncio
from collections.abc import Awaitable

from zmr.model.tasks import AttemptResult
from zmr.progress import ProgressTracker
from zmr.units import format_duration

MIN_SETUP_TIMEOUT_SECONDS = 600.0
"""Loading a job, constructing a class, planning and committing process no records, so they report no progress."""
_MAX_POLL_SECONDS = 1.0


class TaskTimeoutError(Exception):
    """An attempt made no progress within its timeout."""


async def watch_attempt(
    attempt: Awaitable[AttemptResult], progress: ProgressTracker, timeout_seconds: float, *, has_records: bool
) -> AttemptResult:
    """Await `attempt`, and raise `TaskTimeoutError` if `progress` does not change for `timeout_seconds`.

    Time is measured by counting polls, so that suspending the host causes no timeout.
    """
    loop, poll_seconds = asyncio.get_running_loop(), min(_MAX_POLL_SECONDS, timeout_seconds / 4)
    limit_seconds = timeout_seconds
    timer: asyncio.TimerHandle

    def poll_progress(previous_count: int, idle_seconds: float) -> None:
        nonlocal timer, limit_seconds
        progress_count = progress.progress_count
        idle_seconds = idle_seconds + poll_seconds if progress_count == previous_count else 0.0
        is_processing = progress_count and has_records and not progress.is_constructing
        limit_seconds = max(timeout_seconds, 0 if is_processing else MIN_SETUP_TIMEOUT_SECONDS)
        if idle_seconds >= limit_seconds:
            deadline.reschedule(loop.time())
        else:
            timer = loop.call_later(poll_seconds, poll_progress, progress_count, idle_seconds)

    timer = loop.call_later(poll_seconds, poll_progress, progress.progress_count, 0.0)
    try:
        async with asyncio.timeout(None) as deadline:
            return await attempt
    except TimeoutError:
        raise TaskTimeoutError(f"made no progress for {format_duration(limit_seconds)} (see --task-timeout)") from None
    finally:
        timer.cancel()
