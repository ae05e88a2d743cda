"""Asks each worker for the map outputs that an earlier run of a resumed stage left in its scratch directory."""

from math import inf

from zmr.master.context import MasterContext
from zmr.master.task_state import Worker
from zmr.model.stages import StageInfo
from zmr.protocol.worker_messages import ListMapOutputs

RETRY_INTERVAL_SECONDS = 2.0
RECOVERY_TIMEOUT_SECONDS = 30.0


class MapOutputRecovery:
    """Tracks which workers have listed their map outputs of `stage`."""

    def __init__(self, context: MasterContext, stage: StageInfo, *, is_enabled: bool) -> None:
        self._context = context
        self._stage = stage
        self._is_enabled = is_enabled
        self._started_at = context.now
        self._request_times: dict[Worker, float] = {}
        self._responders: set[Worker] = set()
        self.is_blocking_maps = is_enabled
        """No map task starts until the workers have responded. A worker that registers later is still queried."""

    def request_map_outputs(self) -> None:
        """Send or resend the request to the workers that have not responded, and unblock the map tasks when due."""
        if not self._is_enabled:
            return
        now, registry = self._context.now, self._context.registry
        pending_workers = [worker for worker in registry.workers.values() if worker not in self._responders]
        for worker in pending_workers:
            if now - self._request_times.get(worker, -inf) >= RETRY_INTERVAL_SECONDS:
                self._request_times[worker] = now
                self._context.outbox.send_message(worker.id, ListMapOutputs(self._stage))
        has_all_responses = self._context.is_membership_stable and not pending_workers
        if has_all_responses or now - self._started_at >= RECOVERY_TIMEOUT_SECONDS:
            self._context.should_offer_all_slots |= self.is_blocking_maps
            self.is_blocking_maps = False

    def record_response(self, worker: Worker) -> bool:
        """Record a response from `worker`. Return False if it is a duplicate or was not requested."""
        is_first_response = worker in self._request_times and worker not in self._responders
        self._responders.add(worker)
        return is_first_response
