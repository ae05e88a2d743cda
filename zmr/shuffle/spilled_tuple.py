"""The `values` of a group that is too large for memory, with the same behaviour as the tuple of a small group."""

import json.encoder
import operator
import reprlib
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import cache, total_ordering
from itertools import chain, starmap
from typing import Any

from zmr.errors import FatalError
from zmr.serialization.shared_references import LazyTuple
from zmr.shuffle import value_column
from zmr.shuffle.key_column import KeyColumn
from zmr.shuffle.mutation_tracker import LoadedBlock, MutationTracker
from zmr.shuffle.spilled_values import SpilledValues

_MAX_CACHED_BLOCKS = 3


@total_ordering
class SpilledTuple(LazyTuple, Sequence[Any]):
    """Decodes blocks on demand. Reading a block that was modified and then evicted is an error."""

    def __init__(self, spilled_values: SpilledValues, key: KeyColumn) -> None:
        self._spilled_values, self._key = spilled_values, key
        self._indices = range(len(spilled_values))
        """The indexes in `spilled_values` of this object's items. A slice has only some."""
        self._cached_blocks: dict[int, LoadedBlock] = {}
        """By block index, least recently used first."""
        self._tracker = MutationTracker()
        _register_with_json()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Makes `isinstance(values, tuple)` true. C extensions would read a real subclass as an empty tuple."""
        return tuple

    def sort_blocks(self, key: Callable[[Any], Any] | None) -> SpilledTuple:
        """Return the values in the order of `sort_values`."""
        return SpilledTuple(self._spilled_values.sort_values(key), self._key)

    def _get_block(self, block_index: int) -> LoadedBlock:
        block = self._cached_blocks.pop(block_index, None) or self._load_block(block_index)
        self._cached_blocks[block_index] = block
        return block

    def _load_block(self, block_index: int) -> LoadedBlock:
        unused_indices = [index for index, block in self._cached_blocks.items() if not block.iterator_count]
        for index in unused_indices[: 1 - _MAX_CACHED_BLOCKS]:
            self._tracker.evict_block(index, self._cached_blocks.pop(index))
        if self._tracker.is_modified(block_index):
            # Recorded in the scratch state, so that neither user code nor --skip-bad-records suppresses it.
            error = self._spilled_values.scratch.failure = FatalError(
                f"reduce modified a value of key {reprlib.repr(self._key.get_key(0))} and then read `values` again."
                f" The key has {len(self._spilled_values):,} values, which are stored on disk, where modifications are"
                " not saved. Use a single pass, copy them with `values = list(values)`, or increase --memory"
            )
            raise error
        column = self._spilled_values.read_column(block_index)
        values = value_column.to_python(column)
        if not value_column.may_be_mutable(column.type):
            return LoadedBlock(values)
        return self._tracker.track_block(block_index, values)

    def _iter_blocks(self, indices: range) -> Iterator[list[Any]]:
        """Yield the values at `indices`, one block at a time."""
        block_starts = self._spilled_values.block_starts
        while indices:
            block_index = bisect_right(block_starts, indices[0]) - 1
            block, offset = self._get_block(block_index), indices[0] - block_starts[block_index]
            if indices.step == 1 and not offset and len(indices) >= len(block.values):
                values = block.values
            else:
                end = offset + len(indices) * indices.step
                values = block.values[offset : end if end >= 0 else None : indices.step]
            indices = indices[len(values) :]
            block.iterator_count += 1
            try:
                yield values
            finally:
                block.iterator_count -= 1
            del values  # The tracker would take its items for ones that user code references.

    def _get_slice(self, indices: range) -> Sequence[Any]:
        """Return a tuple if the values are few, and otherwise a view that shares this object's blocks."""
        if len(indices) <= self._spilled_values.block_starts[1] * _MAX_CACHED_BLOCKS:
            return tuple(chain.from_iterable(self._iter_blocks(indices)))
        view = object.__new__(SpilledTuple)
        vars(view).update(vars(self), _indices=indices)
        return view

    def __len__(self) -> int:
        return len(self._indices)

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(self._iter_blocks(self._indices))

    def __reversed__(self) -> Iterator[Any]:
        return chain.from_iterable(self._iter_blocks(self._indices[::-1]))

    def __getitem__(self, index: Any) -> Any:
        try:
            position = self._indices[index]
        except IndexError:
            raise IndexError("tuple index out of range") from None
        if type(position) is range:
            return self._get_slice(position)
        block_starts = self._spilled_values.block_starts
        block_index = bisect_right(block_starts, position) - 1
        return self._get_block(block_index).values[position - block_starts[block_index]]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, tuple):
            return NotImplemented
        # One-element tuples, because a tuple compares its elements by identity first.
        pairs = zip(zip(self), zip(other), strict=True)
        return len(self) == len(other) and all(starmap(operator.eq, pairs))

    def __lt__(self, other: object) -> bool:
        return tuple(self) < tuple(other) if isinstance(other, tuple) else NotImplemented

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __add__(self, other: object) -> tuple[Any, ...]:
        return (*self, *other) if isinstance(other, tuple) else NotImplemented

    def __radd__(self, other: object) -> tuple[Any, ...]:
        return (*other, *self) if isinstance(other, tuple) else NotImplemented

    def __mul__(self, count: int) -> tuple[Any, ...]:
        return tuple(self) * count

    __rmul__ = __mul__

    def __repr__(self) -> str:
        return repr(tuple(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)


@cache
def _register_with_json() -> None:
    """Make `json.dumps` encode a `SpilledTuple` as an array.

    Its C encoder ignores `__class__` and has no type registry, so `default=str` would silently produce a string.
    """
    make_encoder = vars(json.encoder)["c_make_encoder"]

    def make_tuple_encoder(markers: Any, default: Callable[[Any], Any], *options: Any) -> Any:
        def convert_item(item: Any) -> Any:
            return tuple(item) if type(item) is SpilledTuple else default(item)

        return make_encoder(markers, convert_item, *options)

    vars(json.encoder)["c_make_encoder"] = make_tuple_encoder
