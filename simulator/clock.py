"""Simulated time, and the processes that callbacks are scheduled for."""

import heapq
from collections.abc import Callable
from itertools import count
from typing import Any


class Process:
    """The owner of scheduled callbacks. They are deferred while it is paused, and dropped once it is dead."""

    is_alive = True
    paused_until = 0.0


ENVIRONMENT = Process()
"""The process for callbacks that no fault can defer or drop."""


class Clock:
    """A discrete-event scheduler. Callbacks that are due at the same time run in the order of scheduling."""

    def __init__(self) -> None:
        self.now = 0.0
        self._queue: list[tuple[float, int, Process, Callable[..., object], tuple[Any, ...]]] = []
        self._sequence = count()

    def call_later(
        self, delay_seconds: float, process: Process, callback: Callable[..., object], *arguments: Any
    ) -> None:
        """Schedule `callback(*arguments)` in `process`, `delay_seconds` from now."""
        heapq.heappush(self._queue, (self.now + delay_seconds, next(self._sequence), process, callback, arguments))

    def run_until(self, condition: Callable[[], object], timeout_seconds: float) -> bool:
        """Run callbacks until `condition()` is true. Return False if `timeout_seconds` elapse first."""
        queue, deadline = self._queue, self.now + timeout_seconds
        while not condition():
            if not queue or queue[0][0] > deadline:
                self.now = deadline
                return False
            self.now, _, process, callback, arguments = heapq.heappop(queue)
            if process.paused_until > self.now:
                heapq.heappush(queue, (process.paused_until, next(self._sequence), process, callback, arguments))
            elif process.is_alive:
                callback(*arguments)
        return True

    def run_for(self, seconds: float) -> None:
        """Run callbacks for `seconds` of simulated time."""
        self.run_until(lambda: False, seconds)
