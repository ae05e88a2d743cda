"""Detects modifications of a spilled group's values, which decoding their block again would silently undo.

A block is checksummed when it is loaded and when it is evicted. User code may still reference its objects
after that. Their reference counts identify them, and they are tracked until user code releases them.
"""

import io
import sys
from dataclasses import dataclass
from gc import get_referents
from itertools import compress, filterfalse
from operator import gt
from types import FunctionType
from typing import Any

from zmr.serialization.shared_references import get_identity, is_immutable_type
from zmr.serialization.value_pickler import ValuePickler

_MIN_PRUNE_INTERVAL = 4


@dataclass(slots=True)
class _TrackedObjects:
    """Parallel lists that describe a subset of the objects of one block."""

    objects: list[Any]
    reference_counts: list[int]
    """Each object's reference count when user code has no reference to it."""
    offsets: dict[int, int]
    """By object id, the offset in the block of each object that is a value rather than part of one."""
    checksum: int | None = None

    def select_referenced(self, released_count: int) -> _TrackedObjects:
        """Return the objects that user code references. Each is about to lose `released_count` other references."""
        is_referenced = list(map(gt, map(sys.getrefcount, self.objects), self.reference_counts, strict=True))
        objects = list(compress(self.objects, is_referenced))
        reference_counts = [count - released_count for count in compress(self.reference_counts, is_referenced)]
        offsets = {object_id: self.offsets[object_id] for object_id in self.offsets.keys() & map(get_identity, objects)}
        return _TrackedObjects(objects, reference_counts, offsets, _compute_checksum(objects))


@dataclass(slots=True)
class LoadedBlock:
    """The decoded values of one block."""

    values: list[Any]
    tracked: _TrackedObjects | None = None
    """None if the values are immutable."""
    iterator_count: int = 0
    """The number of iterators that are positioned in the block, which prevent its eviction."""


class MutationTracker:
    """Tracks the blocks of one group."""

    def __init__(self) -> None:
        self._modified_indices: set[int] = set()
        self._retained: dict[int, list[_TrackedObjects]] = {}
        """By block index, the objects that user code referenced at each eviction of the block."""
        self._retentions_until_pruning = _MIN_PRUNE_INTERVAL

    def is_modified(self, block_index: int) -> bool:
        """Return whether user code has modified an object of this evicted block."""
        if any(_compute_checksum(item.objects) != item.checksum for item in self._retained.get(block_index, ())):
            self._modified_indices.add(block_index)
        return block_index in self._modified_indices

    def track_block(self, block_index: int, values: list[Any]) -> LoadedBlock:
        """Start to track newly decoded `values`. Those that user code still references retain their identity."""
        objects = _list_compound_objects(values)
        offsets = dict(zip(map(get_identity, values), range(len(values)), strict=True))
        tracked = _TrackedObjects(objects, list(map(sys.getrefcount, objects)), offsets)
        for retained in self._retained.get(block_index, ()):
            for item in retained.objects:
                if get_identity(item) in retained.offsets:
                    values[retained.offsets[get_identity(item)]] = item
        tracked.checksum = _compute_checksum(values)
        return LoadedBlock(values, tracked)

    def evict_block(self, block_index: int, block: LoadedBlock) -> None:
        """Record whether `block` was modified, and continue to track the objects that user code references."""
        if block.tracked is None:
            return
        if _compute_checksum(block.values) != block.tracked.checksum:
            self._modified_indices.add(block_index)
            return
        if self._retentions_until_pruning <= 0:
            self._prune_released_objects()
        retained = block.tracked.select_referenced(released_count=1)  # The reference from its parent.
        if retained.objects:
            self._retained.setdefault(block_index, []).append(retained)
            self._retentions_until_pruning -= 1

    def _prune_released_objects(self) -> None:
        """Untrack released objects. This runs when the size of `_retained` doubles, for a constant amortized cost."""
        remaining: dict[int, list[_TrackedObjects]] = {}
        for block_index in filterfalse(self.is_modified, self._retained):
            for tracked in self._retained[block_index]:
                if (referenced := tracked.select_referenced(released_count=0)).objects:
                    remaining.setdefault(block_index, []).append(referenced)
        self._retained = remaining
        self._retentions_until_pruning = max(_MIN_PRUNE_INTERVAL, sum(map(len, self._retained.values())))


def _list_compound_objects(values: list[Any]) -> list[Any]:
    """Return every object reachable from `values` that is not an immutable scalar, breadth first."""
    visited: dict[int, Any] = {}
    level = values
    while compound_types := {item_type for item_type in set(map(type, level)) if not is_immutable_type(item_type)}:
        level = list(compress(level, map(compound_types.__contains__, map(type, level))))
        new_objects = dict(zip(map(get_identity, level), level, strict=True))
        for object_id in new_objects.keys() & visited.keys():
            del new_objects[object_id]
        visited |= new_objects
        level = get_referents(*new_objects.values())
    return list(visited.values())


class _ChecksumPickler(ValuePickler):
    """Represents a class or function by its id, because its state is not part of a value."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type | FunctionType):
            return NotImplemented if obj is int else (int, (get_identity(obj),))
        return super().reducer_override(obj)


def _compute_checksum(objects: list[Any]) -> int | None:
    file = io.BytesIO()
    try:
        _ChecksumPickler(file).dump(objects)
        return hash(file.getvalue())
    except MemoryError:
        raise
    except Exception:  # They were unpickled, so only a modification can have caused this.
        return None
