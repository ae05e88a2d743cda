"""Sends the locations of map outputs to fetch groups: over PUB, and over ROUTER when PUB has dropped updates."""

from zmr.master.context import MasterContext
from zmr.master.reduce_placement import FetchGroup
from zmr.master.region_table import RegionTable

REPUBLISH_INTERVAL_SECONDS = 1.0
MAX_UPDATES_PER_TICK = 250
"""Thousands of updates in one tick would delay every other message."""


class LocationPublisher:
    """Publishes the changes of `region_table` to `fetch_groups`, the open fetch groups of a stage by id."""

    def __init__(self, context: MasterContext, region_table: RegionTable, fetch_groups: dict[int, FetchGroup]) -> None:
        self._context = context
        self._region_table = region_table
        self._fetch_groups = fetch_groups

    def publish_updates(self) -> None:
        """Publish to the subscribed groups that need an update, least recently updated first."""
        latest, digest = self._region_table.latest_sequence, self._region_table.digest
        cutoff_time = self._context.now - REPUBLISH_INTERVAL_SECONDS
        # PUB can drop the last update, which leaves no sequence gap to detect.
        due_groups = [
            group
            for group in self._fetch_groups.values()
            if group.published_sequence is not None
            if group.published_sequence < latest or (group.published_at <= cutoff_time and not group.is_ready(digest))
        ]
        for group in sorted(due_groups, key=lambda group: group.published_at)[:MAX_UPDATES_PER_TICK]:
            self.publish_update(group)

    def reconcile_sequence(self, group: FetchGroup, seen_sequence: int) -> None:
        """Handle the `seen_sequence` in a heartbeat. A group that PUB does not reach is updated at each heartbeat."""
        # A group that lags but advances has updates in flight, and duplicates would only increase its lag.
        if group.published_sequence is None or group.seen_sequence == seen_sequence < group.expected_sequence:
            self.send_missed_updates(group, seen_sequence)
        group.seen_sequence, group.expected_sequence = seen_sequence, self._region_table.latest_sequence

    def send_missed_updates(self, group: FetchGroup, seen_sequence: int) -> None:
        """Send `group` the changes after `seen_sequence` over the ROUTER socket."""
        if seen_sequence < self._region_table.latest_sequence:
            update = self._region_table.build_update(group.spec.fetch_group_id, group.partitions, seen_sequence)
            self._context.outbox.send_message(group.worker.id, update)

    def publish_update(self, group: FetchGroup) -> None:
        """Publish the changes that are new to `group`, which must have subscribed to its topic."""
        sequence = group.published_sequence or 0
        update = self._region_table.build_update(group.spec.fetch_group_id, group.partitions, sequence)
        self._context.outbox.publish_update(group.worker.id, update)
        # A group that lags by more than one message requests the remaining changes.
        group.published_sequence, group.published_at = update.latest, self._context.now
