"""Converts objects of one class to built-in values and back, so that a column stores the class only once."""

import copyreg
import enum
import pickle
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from datetime import UTC, date, datetime
from decimal import Decimal
from functools import cache, lru_cache
from itertools import repeat
from operator import attrgetter, countOf
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from zmr.serialization.pickles import make_serializer, pickle_records
from zmr.shuffle.key_codec import is_named_tuple_type

NUMPY_SCALAR_TYPES = frozenset(np.dtype(code).type for code in "?bhilqBHILQfd")
_MAX_ARRAY_BYTES = 1 << 16
_PICKLE_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__", "__new__", "__getattribute__")
_FORBIDDEN_ATTRIBUTES = ("__setstate__", "__getnewargs__", "__getnewargs_ex__", "__slots__", "__del__")


class Codec(NamedTuple):
    """Both functions take the class and the items. `encode` returns None if it cannot represent one exactly."""

    encode: Callable[[Any, Sequence[Any]], Sequence[Any] | None]
    decode: Callable[[Any, Sequence[Any]], list[Any]]
    is_mutable: bool = False


def _encode_datetimes(_cls: type, values: Sequence[datetime]) -> list[str] | None:
    is_exact = all(not value.fold and (value.tzinfo is None or value.tzinfo is UTC) for value in values)
    return list(map(datetime.isoformat, values)) if is_exact else None


def _encode_members(cls: Any, values: Sequence[enum.Enum]) -> list[str] | None:
    names = list(map(attrgetter("_name_"), values))
    return names if cls.__members__.keys() >= set(names) else None  # A combination of flags is no member.


def is_small_numeric_array(array: np.ndarray[Any, Any]) -> bool:
    """Return whether the type code, the shape and the bytes of `array` describe it, and copying them is cheap."""
    is_numeric = array.dtype.isbuiltin == 1 and array.dtype.type in NUMPY_SCALAR_TYPES
    return is_numeric and array.flags.c_contiguous and array.nbytes <= _MAX_ARRAY_BYTES


def _encode_arrays(_cls: type, arrays: Sequence[np.ndarray[Any, Any]]) -> list[tuple[Any, ...]] | None:
    if not all(map(is_small_numeric_array, arrays)):
        return None
    return [(array.dtype.char, array.shape, array.tobytes()) for array in arrays]


def _decode_arrays(_cls: type, rows: Sequence[tuple[Any, ...]]) -> list[Any]:
    return [np.ndarray(shape, type_code, data).copy() for type_code, shape, data in rows]


def has_constant_factory(mapping: defaultdict[Any, Any]) -> bool:
    """Return whether the `default_factory` of `mapping` is None, a class, or a function that captures nothing."""
    factory = mapping.default_factory
    if isinstance(factory, FunctionType):
        return not (factory.__closure__ or factory.__defaults__ or factory.__kwdefaults__ or vars(factory))
    return factory is None or isinstance(factory, type)


def copy_counter(items: dict[Any, Any]) -> Counter[Any]:
    """Return a `Counter` of `items`, without the cost of its constructor, which is written in Python."""
    counter: Counter[Any] = dict.__new__(Counter)
    dict.update(counter, items)
    return counter


def _encode_default_dicts(_cls: type, mappings: Sequence[defaultdict[Any, Any]]) -> list[tuple[bytes, bytes]]:
    # Each evaluation of a lambda is a new function with the same code.
    identities = [getattr(mapping.default_factory, "__code__", mapping.default_factory) for mapping in mappings]
    serialize, examples = make_serializer(), dict(zip(identities, mappings, strict=True))
    factories = {identity: serialize(mapping.default_factory) for identity, mapping in examples.items()}
    return list(zip(map(factories.__getitem__, identities), pickle_records(list(map(dict, mappings))), strict=True))


def _decode_default_dicts(_cls: type, rows: Sequence[tuple[bytes, bytes]]) -> list[Any]:
    load_factory = cache(pickle.loads)
    return [defaultdict(load_factory(factory), pickle.loads(items)) for factory, items in rows]


# The mappings must be flat, as the snapshots of `pair_encoder` are.
_CODECS: dict[type, Codec] = {
    Counter: Codec(
        lambda _, counters: pickle_records(list(map(dict, counters))),
        lambda _, pickles: list(map(copy_counter, map(pickle.loads, pickles))),
        is_mutable=True,
    ),
    defaultdict: Codec(_encode_default_dicts, _decode_default_dicts, is_mutable=True),
    np.ndarray: Codec(_encode_arrays, _decode_arrays, is_mutable=True),
    date: Codec(lambda _, values: list(map(date.toordinal, values)), lambda _, days: list(map(date.fromordinal, days))),
    datetime: Codec(_encode_datetimes, lambda _, texts: list(map(datetime.fromisoformat, texts))),
    Decimal: Codec(lambda _, values: list(map(str, values)), lambda _, texts: list(map(Decimal, texts))),
}
_NUMPY_CODEC = Codec(lambda cls, values: np.array(values, cls).tolist(), lambda cls, items: list(np.array(items, cls)))
_ENUM_CODEC = Codec(_encode_members, lambda cls, names: list(map(cls.__members__.__getitem__, names)))
_NAMED_TUPLE_CODEC = Codec(
    lambda _, values: list(map(tuple, values)), lambda cls, rows: list(map(tuple.__new__, repeat(cls), rows))
)


@lru_cache(maxsize=256)
def get_codec(cls: Any) -> Codec | None:
    """Return the codec of `cls`, if it has one."""
    if cls in NUMPY_SCALAR_TYPES:
        return _NUMPY_CODEC
    if issubclass(cls, enum.Enum):
        return _ENUM_CODEC
    return _NAMED_TUPLE_CODEC if is_named_tuple_type(cls) else _CODECS.get(cls)


@lru_cache(maxsize=256)
def is_record_class(cls: Any) -> bool:
    """Return whether the pickle of an instance of `cls` is only its `__dict__`, as for most dataclasses."""
    return (
        all(getattr(cls, name) is getattr(object, name) for name in _PICKLE_HOOKS)
        and not any(hasattr(cls, name) for name in _FORBIDDEN_ATTRIBUTES)
        and cls.__dictoffset__ != 0
        and cls.__basicsize__ == object.__basicsize__
        and cls not in copyreg.dispatch_table
    )


def split_records(cls: type, records: Sequence[Any]) -> tuple[tuple[str, ...], list[Any]] | None:
    """Return the field names of dicts or instances, and all their values. Return None if the names differ."""
    dicts: Sequence[Any] = records if cls is dict else list(map(vars, records))
    names = tuple(dicts[0])
    if countOf(map(tuple, dicts), names) < len(dicts):
        return None
    values: list[Any] = []
    deque(map(values.extend, map(dict.values, dicts)), maxlen=0)
    return names, values


def build_records(cls: type, names: Sequence[str], rows: Sequence[tuple[Any, ...]]) -> list[Any]:
    """Return the dicts or instances of `cls` whose fields `names` have the values of each of `rows`."""
    fields = map(zip, repeat(names), rows)
    if cls is dict:
        return list(map(dict, fields))
    records: list[Any] = list(map(object.__new__, repeat(cls, len(rows))))
    deque(map(dict.update, map(vars, records), fields, strict=True), maxlen=0)
    return records
