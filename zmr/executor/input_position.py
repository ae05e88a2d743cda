"""Makes `zmr.position` raise in the operators for which the current input record is not the one that they process."""

from collections.abc import Iterable, Iterator

from zmr.errors import UsageError
from zmr.task_context import Position, current_task


def hide_position[Item](items: Iterable[Item]) -> Iterator[Item]:
    """Yield `items`, whose producer reads ahead. Only that producer can call `zmr.position`."""
    for item in items:
        position, current_task.position = current_task.position, _raise_after_buffering
        yield item
        current_task.position = position


def _raise_after_buffering() -> Position:
    raise UsageError(
        "zmr.position() is unknown in map_batches, and after a join, pipe, map_batches or map_partitions. "
        "Call it in a map that directly follows read_*"
    )
