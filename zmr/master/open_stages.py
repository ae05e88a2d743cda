"""The stages of one job whose map output the workers hold."""

from zmr.master.context import MasterContext
from zmr.protocol.worker_messages import DiscardSuperseded


class OpenStages:
    """Tells the workers which map output of a job to keep, and which to delete."""

    def __init__(self, context: MasterContext) -> None:
        self._context = context
        self._is_first_stage = True
        self.fingerprints: dict[int, str] = {}
        """By stage index."""
        self.resumable_fingerprints: dict[int, str] = {}
        """By stage index, for the stages that an earlier run left unfinished and that this job has not opened yet."""

    def build_discard_message(self) -> DiscardSuperseded | None:
        """Return the message that deletes the map output which the job cannot reuse, or None if no stage is open."""
        fingerprints = (*self.fingerprints.values(), *self.resumable_fingerprints.values())
        return DiscardSuperseded(fingerprints) if self.fingerprints else None

    def open_stage(self, stage_index: int, fingerprint: str) -> None:
        """Announce the stage with `fingerprint`, which an earlier job may have closed."""
        is_plan_replaced = self.resumable_fingerprints.pop(stage_index, fingerprint) != fingerprint
        self.fingerprints[stage_index] = fingerprint
        self._context.reopen_stage(fingerprint)
        if (is_plan_replaced or self._is_first_stage) and (message := self.build_discard_message()):
            self._is_first_stage = False
            self._context.broadcast_message(message)

    def close_stage(self, stage_index: int, *, keep_map_output: bool) -> None:
        """Have the workers delete the map output of a stage, or with `keep_map_output` retain it for `--resume`."""
        self._context.close_stage(self.fingerprints[stage_index], keep_map_output=keep_map_output)
        del self.fingerprints[stage_index]

    def close_all_stages(self, *, keep_map_output: bool) -> None:
        """Call `close_stage` for every open stage."""
        for stage_index in list(self.fingerprints):
            self.close_stage(stage_index, keep_map_output=keep_map_output)
