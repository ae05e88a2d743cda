"""Converts the pairs that user code yields to columns, in small chunks so that Python objects are short-lived."""

import reprlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from datetime import date, datetime
from decimal import Decimal
from enum import Enum
from functools import partial
from gc import get_referents
from itertools import islice, repeat
from types import NoneType
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from zmr.errors import ZmrError
from zmr.serialization.pickles import Serializer, make_serializer
from zmr.serialization.shared_references import MAX_DUPLICATE_STRING_LENGTH
from zmr.shuffle import key_column, object_codecs, value_column
from zmr.shuffle.arrow_buffers import Array
from zmr.shuffle.key_codec import ALWAYS_VALID, InvalidOutputError, is_named_tuple_type, validate_key, validate_key_size
from zmr.shuffle.object_codecs import NUMPY_SCALAR_TYPES, get_codec, is_record_class, is_small_numeric_array
from zmr.shuffle.pair_batch import PairBatch, estimate_memory_bytes
from zmr.shuffle.value_column import MAX_TUPLE_FIELDS, PickledValue

INITIAL_CHUNK_PAIRS = 32
MAX_CHUNK_PAIRS = 4096
MAX_CHUNK_BYTES = 1 << 20

_MAX_SHORT_LENGTH = 256
"""Strings up to this length do not count towards `MAX_CHUNK_BYTES`, because `MAX_CHUNK_PAIRS` bounds their total."""
_BYTES_PER_FIELD = 16
_MAX_NESTED_FIELDS = 4
_SCALAR_TYPES: frozenset[type] = NUMPY_SCALAR_TYPES | {int, float, bool, NoneType, date, datetime, Decimal}
_MAX_LEARNED_TYPES = 256
_key_field_types = set(ALWAYS_VALID - {str, bytes})
"""The types whose instances are all small, valid keys. UUID and enum classes are added when they first occur."""


class NotAPairError(InvalidOutputError):
    """`record` is not a `(key, value)` pair."""

    def __init__(self, record: Any) -> None:
        self._record_text = reprlib.repr(record)
        self.origin = ""
        """The `Dataset` operator that needs a pair, if the code that raised this knows it."""
        super().__init__(f"map must yield (key, value) pairs, as in `yield word, 1`, not {self._record_text}")

    def describe_problem(self, default_origin: object) -> str:
        """Return the message, for the operator `default_origin` unless `origin` is set."""
        if origin := self.origin or default_origin:
            return f"{origin} needs (key, value) records, not {self._record_text}. Make pairs with map or key_by"
        return str(self)


class ColumnBuilder(msgspec.Struct, gc=False):
    """The keys or the values of a chunk: leading flat tuples of one width, followed by all other items."""

    flat_fields: list[Any] = msgspec.field(default_factory=list)
    """The concatenation of the leading tuples. Retaining the tuples would trigger garbage collections."""
    width: int = -1
    """The length of each leading tuple."""
    items: list[Any] = msgspec.field(default_factory=list)
    item_types: set[type] = msgspec.field(default_factory=set)
    scalar_type: Any = None
    """The type of the last scalar in `items`. `encode_pairs` appends further items of this type directly."""
    string_type: Any = None
    """As `scalar_type`, for `str` or `bytes`."""
    named_tuple_type: Any = None
    """A named tuple class whose instances need only a check of their fields."""

    def __len__(self) -> int:
        return len(self.items) + len(self.flat_fields) // self.width

    def add_key(self, key: Any) -> int:
        """Validate and append any `key`. Return its approximate size in bytes."""
        key_type = type(key)
        if key_type is str or key_type is bytes:
            self.string_type, size_bytes = key_type, len(key)
        elif key_type in _key_field_types or (key_type is float and key == key):
            self.scalar_type, size_bytes = key_type, 0
        elif key_type is tuple and _is_small_key(key):
            return self._add_flat_tuple(key)
        elif key_type is self.named_tuple_type and _is_small_key(key):
            size_bytes = 0
        else:
            key = validate_key(key)
            size_bytes = _estimate_size(key)
            if len(self.items) < INITIAL_CHUNK_PAIRS:
                self._learn_key_types(key)
        self.item_types.add(type(key))
        self.items.append(key)
        return size_bytes

    def _learn_key_types(self, key: Any) -> None:
        """Enable the fast paths for the types in the valid `key`."""
        if is_named_tuple_type(type(key)):
            self.named_tuple_type = type(key)
        for field_type in map(type, key) if isinstance(key, tuple) else [type(key)]:
            is_uuid = (field_type.__module__, field_type.__name__) == ("uuid", "UUID")
            if (is_uuid or issubclass(field_type, Enum)) and len(_key_field_types) < _MAX_LEARNED_TYPES:
                _key_field_types.add(field_type)

    def add_value(self, value: Any, serialize: Serializer) -> int:
        """Append any `value`, or a snapshot of it if it may be mutable. Return its approximate size in bytes."""
        value_type: Any = type(value)
        if value_type is dict and (size_bytes := _measure_flat_record(value)):
            # A copy costs less than a pickle. `to_value_column` converts all the copies at once.
            value = value.copy()
        elif value_type in _SCALAR_TYPES:
            self.scalar_type, size_bytes = value_type, 0
        elif value_type is str or value_type is bytes:
            self.string_type, size_bytes = value_type, len(value)
        elif value_type is tuple and 0 < len(value) <= MAX_TUPLE_FIELDS and _is_flat(value):
            return self._add_flat_tuple(value)
        elif value_type is tuple and _is_nested_constant(value):
            size_bytes = 0
        elif value_type is Counter and (size_bytes := _measure_flat_record(dict(value))):
            value = object_codecs.copy_counter(value)
        elif (
            value_type is defaultdict
            and object_codecs.has_constant_factory(value)
            and (size_bytes := _measure_flat_record(dict(value)))
        ):
            value = value.copy()
        elif value_type is np.ndarray and is_small_numeric_array(value):
            value, size_bytes = value.copy(), value.nbytes
        elif isinstance(value, Enum):
            self.scalar_type, size_bytes = value_type, 0
        elif isinstance(value, tuple) and get_codec(value_type) and _is_flat(value):
            size_bytes = _BYTES_PER_FIELD * len(value)
        elif is_record_class(value_type) and (size_bytes := _measure_flat_record(fields := vars(value).copy())):
            value = object.__new__(value_type)
            vars(value).update(fields)
        else:
            try:
                value = value if value_type is PickledValue else PickledValue(serialize(value))
            except ZmrError, MemoryError:
                raise
            except Exception as error:
                raise InvalidOutputError(f"cannot pickle a value of type {value_type.__name__}: {error}") from error
            size_bytes = len(value.data)
        self.item_types.add(type(value))
        self.items.append(value)
        return size_bytes

    def _add_flat_tuple(self, fields: tuple[Any, ...]) -> int:
        if not self.items and not self.flat_fields and 0 < len(fields) <= MAX_TUPLE_FIELDS:
            self.width = len(fields)
        if not self.items and len(fields) == self.width:
            self.flat_fields += fields
        else:
            self.item_types.add(tuple)
            self.items.append(fields)
        return 0

    def to_list(self) -> list[Any]:
        """Return all items in insertion order."""
        if not self.flat_fields:
            return self.items
        return [*zip(*[iter(self.flat_fields)] * self.width, strict=True), *self.items]

    def to_key_column(self, *, preserves_keys: bool = False) -> key_column.KeyColumn:
        """Return the items as encoded keys."""
        if self.items:
            column = value_column.make_typed_column(self.to_list(), None if self.flat_fields else self.item_types)
        else:
            column = value_column.from_tuple_fields(self.flat_fields, self.width, value_column.make_typed_column)
        return key_column.from_typed(column, self.to_list, preserves_keys=preserves_keys)

    def to_value_column(self) -> Array:
        """Return the items as a value column."""
        if len(self.item_types) == 1 and not self.flat_fields:
            (item_type,) = self.item_types
            if item_type is dict or is_record_class(item_type):
                return value_column.from_flat_records(item_type, self.items)
        if self.items:
            return value_column.from_python(self.to_list(), None if self.flat_fields else self.item_types)
        return value_column.from_tuple_fields(self.flat_fields, self.width, value_column.from_python)


class PairChunk(msgspec.Struct, gc=False):
    """The result of `encode_pairs`."""

    keys: ColumnBuilder
    values: ColumnBuilder
    is_full: bool
    """Whether the chunk reached a limit, so that more pairs may follow."""


def encode_pairs(
    pairs: Iterator[Any], max_pairs: int, serialize: Serializer, chunk: PairChunk | None = None
) -> PairChunk:
    """Consume `pairs` into a new chunk, or into `chunk`, until it has `max_pairs` pairs or `MAX_CHUNK_BYTES` bytes.

    Each key is validated and each mutable value is copied before user code resumes. `add_key` and `add_value` handle
    every case. This loop runs for each pair of a job, so it first tries fast paths for the types that they have seen.
    """
    keys, values = (chunk.keys, chunk.values) if chunk else (ColumnBuilder(), ColumnBuilder())
    key_items, value_items = keys.items, values.items
    size_bytes = 0
    last_small_value = object()
    for pair in islice(pairs, max_pairs - len(keys) if chunk else max_pairs):
        if type(pair) is not tuple and not isinstance(pair, tuple | list):
            raise NotAPairError(pair)
        try:
            key, value = pair
        except ValueError:
            raise NotAPairError(pair) from None

        if type(key) is keys.string_type and len(key) <= _MAX_SHORT_LENGTH:  # noqa: SIM114
            key_items.append(key)
        elif type(key) is keys.scalar_type and key == key:  # False for NaN.
            key_items.append(key)
        elif type(key) is tuple and not key_items and len(key) == keys.width and _is_small_key(key):
            keys.flat_fields.extend(key)
        else:
            key_bytes = keys.add_key(key)
            size_bytes += key_bytes
            if size_bytes > MAX_CHUNK_BYTES:
                validate_key_size(key_bytes)
                values.add_value(value, serialize)
                break

        if value is last_small_value:  # For example, the 1 of a word count.
            value_items.append(value)
        elif type(value) is values.scalar_type:
            value_items.append(value)
            last_small_value = value
        elif type(value) is values.string_type:
            value_items.append(value)
            if len(value) <= _MAX_SHORT_LENGTH:
                last_small_value = value
            else:
                size_bytes += len(value)
                if size_bytes > MAX_CHUNK_BYTES:
                    break
        elif type(value) is tuple and not value_items and len(value) == values.width and _is_flat(value):
            values.flat_fields.extend(value)
        else:
            size_bytes += values.add_value(value, serialize)
            if size_bytes > MAX_CHUNK_BYTES:
                break
    return PairChunk(keys, values, size_bytes > MAX_CHUNK_BYTES or len(keys) == max_pairs)


def _is_flat(fields: tuple[Any, ...]) -> bool:
    """Return whether each of `fields` is a short `str` or a scalar."""
    for field in fields:
        if type(field) is str:
            if len(field) > _MAX_SHORT_LENGTH:
                return False
        elif type(field) not in _SCALAR_TYPES:
            return False
    return True


def _is_small_key(fields: tuple[Any, ...], may_nest: bool = True) -> bool:
    """Return whether `fields` is a valid key that holds only scalars, short strings and short tuples of those."""
    for field in fields:
        if type(field) is str:
            if len(field) > _MAX_SHORT_LENGTH:
                return False
        elif type(field) not in _key_field_types and (type(field) is not float or field != field):
            is_short_tuple = may_nest and type(field) is tuple and len(field) <= _MAX_NESTED_FIELDS
            if not (is_short_tuple and _is_small_key(field, may_nest=False)):
                return False
    return True


def _is_nested_constant(fields: tuple[Any, ...]) -> bool:
    """Return whether `fields` is short, and holds only what a flat tuple may hold, and short flat tuples."""
    if len(fields) > _MAX_NESTED_FIELDS:
        return False
    for field in fields:
        if type(field) is tuple:
            if len(field) > _MAX_NESTED_FIELDS or not _is_flat(field):
                return False
        elif type(field) not in _SCALAR_TYPES and (type(field) is not str or len(field) > _MAX_SHORT_LENGTH):
            return False
    return True


def _measure_flat_record(record: dict[Any, Any]) -> int:
    """Return the approximate size of a small dict of strings and scalars with `str` keys, or 0 for any other dict."""
    items = get_referents(record)
    size_bytes = _BYTES_PER_FIELD * (len(items) + 1)
    for item in items:
        if type(item) is str:
            size_bytes += len(item)
        elif type(item) not in _SCALAR_TYPES:
            return 0
    if len(items) != len(record):  # The keys are referents too, unless all of them are exactly `str`.
        return 0
    size_bytes += len("".join(record))
    return size_bytes if size_bytes <= MAX_DUPLICATE_STRING_LENGTH else 0


def _estimate_size(item: Any) -> int:
    """Return the approximate size in bytes of an item of a `ColumnBuilder`."""
    if type(item) is int:
        return item.bit_length() >> 3
    if isinstance(item, str | bytes):
        return len(item)
    if isinstance(item, tuple | list):
        return sum(map(_estimate_size, item))
    if type(item) is dict:
        return sum(map(_estimate_size, item.items())) + _BYTES_PER_FIELD * len(item)
    return len(item.data) if type(item) is PickledValue else 0


def iter_pair_batches(pairs: Iterator[Any], *, preserves_keys: bool = False) -> Iterator[PairBatch]:
    """Yield `pairs` as batches of bounded size. Without `preserves_keys`, a key may become an equal earlier one."""
    return _iter_batches(pairs, partial(ColumnBuilder.to_key_column, preserves_keys=preserves_keys))


def iter_value_columns(values: Iterator[Any]) -> Iterator[Array]:
    """Yield `values` as columns of bounded size."""
    batches = _iter_batches(zip(repeat(None), values), lambda keys: key_column.KeyColumn(pa.nulls(len(keys))))
    return (batch.values for batch in batches)


def _iter_batches(
    pairs: Iterator[Any], encode_keys: Callable[[ColumnBuilder], key_column.KeyColumn]
) -> Iterator[PairBatch]:
    # Short strings and big integers are not measured individually, so the pair limit follows the size of earlier pairs.
    serialize = make_serializer()
    chunk = encode_pairs(pairs, INITIAL_CHUNK_PAIRS, serialize)
    if chunk.is_full:
        size_bytes = _estimate_size([chunk.keys.to_list(), chunk.values.to_list()])
        max_pairs = _compute_max_pairs(len(chunk.keys), estimate_memory_bytes(size_bytes, len(chunk.keys)))
        if max_pairs > INITIAL_CHUNK_PAIRS:
            chunk = encode_pairs(pairs, max_pairs, serialize, chunk)
    while chunk.keys:
        batch, is_full = PairBatch(encode_keys(chunk.keys), chunk.values.to_value_column()), chunk.is_full
        del chunk
        yield batch
        if not is_full:
            return
        chunk = encode_pairs(pairs, _compute_max_pairs(len(batch), batch.estimated_memory_bytes), serialize)


def _compute_max_pairs(pair_count: int, memory_bytes: int) -> int:
    """Return the pair limit of the next chunk, given that `pair_count` earlier pairs used `memory_bytes`."""
    return max(1, min(MAX_CHUNK_PAIRS, pair_count * 4 * MAX_CHUNK_BYTES // memory_bytes))
