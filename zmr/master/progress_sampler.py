"""Estimates the progress of a job's running tasks, by asking a few of its workers when a client displays it.

Heartbeats are too far apart for a progress bar. The sample has a fixed size, so its cost is the same on any cluster.
"""

import asyncio
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count

from zmr.master.task_state import Attempt
from zmr.protocol.client_messages import TaskFractionsResponse
from zmr.protocol.worker_messages import TaskProgressRequest, TaskProgressResponse

MAX_SAMPLED_WORKERS = 8
_RESPONSE_TIMEOUT_SECONDS = 0.1


@dataclass
class _Sample:
    pending_worker_ids: set[str]
    send_response: Callable[[TaskFractionsResponse], None]
    timer: asyncio.TimerHandle
    fractions: defaultdict[tuple[str, int], list[float]] = field(default_factory=lambda: defaultdict(list))
    """By task type and stage index."""


class ProgressSampler:
    """The samples that wait for responses. `send_request` takes a worker id and a message."""

    def __init__(self, send_request: Callable[[str, TaskProgressRequest], None]) -> None:
        self._send_request = send_request
        self._request_ids = count(1)
        self._samples: dict[int, _Sample] = {}

    def start_sample(
        self, job_id: str, attempts: Sequence[Attempt], send_response: Callable[[TaskFractionsResponse], None]
    ) -> None:
        """Query the workers of some of the running `attempts`, spaced evenly so that all ages are represented."""
        stride = math.ceil(len(attempts) / MAX_SAMPLED_WORKERS) or 1
        worker_ids = {attempt.worker.id for attempt in attempts[stride // 2 :: stride]}
        request_id, timeout_seconds = next(self._request_ids), _RESPONSE_TIMEOUT_SECONDS if worker_ids else 0
        timer = asyncio.get_running_loop().call_later(timeout_seconds, self._finish_sample, request_id)
        self._samples[request_id] = _Sample(worker_ids, send_response, timer)
        for worker_id in worker_ids:
            self._send_request(worker_id, TaskProgressRequest(request_id, job_id))

    def handle_response(self, worker_id: str, response: TaskProgressResponse) -> None:
        """Add `response` to its sample, unless that has timed out."""
        sample = self._samples.get(response.request_id)
        if sample and worker_id in sample.pending_worker_ids:
            sample.pending_worker_ids.remove(worker_id)
            for task_id, fraction in response.task_fractions:
                sample.fractions[task_id.task_type.value, task_id.stage_index].append(fraction)
            if not sample.pending_worker_ids:
                self._finish_sample(response.request_id)

    def _finish_sample(self, request_id: int) -> None:
        sample = self._samples.pop(request_id)
        sample.timer.cancel()
        means: dict[str, dict[int, float]] = {}
        for (task_type, stage_index), fractions in sample.fractions.items():
            means.setdefault(task_type, {})[stage_index] = sum(fractions) / len(fractions)
        sample.send_response(TaskFractionsResponse(means))
