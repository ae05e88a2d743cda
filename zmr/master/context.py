"""The state that all jobs of a master share."""

from collections import deque
from itertools import count

from zmr.config import MasterSettings
from zmr.master.outbox import Outbox
from zmr.master.task_state import Worker
from zmr.master.worker_registry import WorkerRegistry
from zmr.protocol.worker_messages import CloseStage, MasterMessage

MAX_CLOSED_STAGES = 200


class MasterContext:
    """The settings, the time of the current event, the worker registry and the outbox."""

    def __init__(self, incarnation: str, settings: MasterSettings) -> None:
        self.settings = settings
        self.registry = WorkerRegistry()
        self.outbox = Outbox(incarnation)
        self.now = 0.0
        self.uptime_seconds = 0.0
        """Excludes pauses of the master process, so that a pause does not time out any worker."""
        self.closed_stages: deque[str] = deque(maxlen=MAX_CLOSED_STAGES)
        """Fingerprints of the stages whose map output must be deleted. Other map output is retained for `--resume`."""
        self.fetch_group_ids = count(1)
        self.should_offer_all_slots = False
        """Set when a task may have become runnable on any worker. Otherwise only the sender's slots are offered."""

    @property
    def is_membership_stable(self) -> bool:
        """Whether no worker has registered for the `resume-wait` setting."""
        return self.now - self.registry.last_registration_time >= self.settings.resume_wait_seconds

    def get_seconds_since_heartbeat(self, worker: Worker) -> float:
        """Return the master's uptime since the last message from `worker`."""
        return self.uptime_seconds - worker.last_heartbeat_uptime

    def broadcast_message(self, message: MasterMessage) -> None:
        """Send `message` to every live worker."""
        for worker_id in self.registry.workers:
            self.outbox.send_message(worker_id, message)

    def reopen_stage(self, fingerprint: str) -> None:
        """Remove `fingerprint` from `closed_stages`."""
        while fingerprint in self.closed_stages:
            self.closed_stages.remove(fingerprint)

    def close_stage(self, fingerprint: str, *, keep_map_output: bool) -> None:
        """Have the workers delete the map output of a stage, or with `keep_map_output` retain it for `--resume`."""
        if not keep_map_output:
            self.closed_stages.append(fingerprint)
        self.broadcast_message(CloseStage(fingerprint, keep_map_output))
