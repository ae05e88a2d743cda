"""Serializes any Python value with its exact type. This is the only module that manipulates pickle opcodes."""

import copyreg
import datetime
import io
import pickle
from collections.abc import Buffer, Callable, Iterable
from contextlib import suppress
from functools import cache
from itertools import repeat
from types import FunctionType, SimpleNamespace
from typing import Any, cast

from zmr.serialization import shared_references
from zmr.serialization.definitions import reduce_definition
from zmr.serialization.shared_references import LazyTuple, LazyTupleError, has_shared_references
from zmr.serialization.value_pickler import ValuePickler

type Serializer = Callable[[Any], bytes]

# The last protocol that has no frames and has explicit memo indexes, so that its pickles can be concatenated.
_PROTOCOL = 3
_DEFINITION_TYPES = (type, FunctionType)
_INSTANCE_LIST_PREFIX = pickle.EMPTY_LIST + pickle.MARK + pickle.PROTO + bytes([_PROTOCOL]) + pickle.GLOBAL
_SEPARATOR = b"\xff" * 16
_PICKLED_SEPARATOR = pickle.SHORT_BINBYTES + bytes([len(_SEPARATOR)]) + _SEPARATOR

# Protocol 3 would drop `fold`, which shifts an ambiguous local time by one hour.
copyreg.pickle(datetime.datetime, shared_references.reduce_with_fold)
copyreg.pickle(datetime.time, shared_references.reduce_with_fold)


def make_serializer(*, is_portable: bool = False) -> Serializer:
    """Return a function that pickles a value, preserving the shared references within it.

    The bytes do not depend on which equal strings are one object, so digests and output files are reproducible.
    With `is_portable`, a class that cannot be imported is embedded even if the job defines it.
    """
    buffers: list[bytes] = []
    file = SimpleNamespace(write=buffers.append)
    dump = _make_memoless_pickler(file).dump
    reduces_definitions = False

    def serialize_value(value: Any) -> bytes:
        nonlocal dump, reduces_definitions
        try:
            if has_shared_references(value):
                return _pickle_with_memo(value, is_portable)
            dump(value)
        except LazyTupleError:
            return serialize_value(pickle.loads(_pickle_with_fallback(value)))
        except Exception:
            buffers.clear()
            # This pickler writes the same bytes, but makes a Python call for each object that is not built in.
            dump = _DefinitionPickler(file, is_portable).dump
            should_retry, reduces_definitions = not reduces_definitions, True
        else:
            data = b"".join(buffers)
            buffers.clear()
            return data
        return serialize_value(value) if should_retry else _pickle_with_fallback(value)

    return serialize_value


class _DefinitionReducer:
    """Extends a pickler to the classes and functions that cannot be imported."""

    _is_portable: bool

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, _DEFINITION_TYPES):
            return reduce_definition(obj, is_portable=self._is_portable)
        return NotImplemented


class _DefinitionPickler(_DefinitionReducer, pickle.Pickler):
    def __init__(self, file: Any, is_portable: bool) -> None:
        super().__init__(file, _PROTOCOL, fix_imports=False)
        self.fast, self._is_portable = True, is_portable


def _make_memoless_pickler(file: Any) -> pickle.Pickler:
    pickler = pickle.Pickler(file, _PROTOCOL, fix_imports=False)
    pickler.fast = True
    return pickler


class _MemoPickler(_DefinitionReducer, pickle._Pickler):
    """Memoizes strings by value, small constants never, and other objects by identity.

    The C pickler has no hook for its memo, so this extends the Python implementation.
    """

    def __init__(self, file: io.BytesIO, is_portable: bool) -> None:
        super().__init__(file, _PROTOCOL, fix_imports=False)
        self._is_portable = is_portable
        self._interned_strings: dict[tuple[type, str | bytes], str | bytes] = {}

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        if type(obj) is str or type(obj) is bytes:
            obj = self._interned_strings.setdefault((type(obj), obj), obj)
        elif isinstance(obj, LazyTuple):
            raise LazyTupleError
        super().save(obj, save_persistent_id)  # type: ignore[misc]

    def memoize(self, obj: Any) -> None:
        if type(obj) in (str, bytes) or isinstance(obj, type) or not shared_references.is_small_constant(obj):
            super().memoize(obj)  # type: ignore[misc]


def _pickle_with_memo(value: Any, is_portable: bool) -> bytes:
    file = io.BytesIO()
    _MemoPickler(file, is_portable).dump(value)
    return file.getvalue()


def _pickle_with_fallback(value: Any) -> bytes:
    """Pickle a value that is too deeply nested to traverse, or whose class cannot be imported."""
    with suppress(Exception):
        return pickle.dumps(value, _PROTOCOL, fix_imports=False)
    file = io.BytesIO()
    ValuePickler(file, _PROTOCOL).dump(value)
    return file.getvalue()


def pickle_records(records: list[Any]) -> list[bytes]:
    """Return the serializer's output for each of `records`, which must contain no shared references.

    A call to the pickler costs more than a small record does, so this splits the pickle of one tuple.
    """
    items: list[Any] = [_SEPARATOR] * (2 * len(records) + 1)
    items[1::2] = records
    file = io.BytesIO()
    bodies = []
    with suppress(Exception):
        _make_memoless_pickler(file).dump(tuple(items))
        bodies = file.getvalue().split(_PICKLED_SEPARATOR)[1:-1]
    if len(bodies) != len(records):  # A class cannot be imported, or a record contains the separator.
        return list(map(make_serializer(), records))
    header, trailer = pickle.PROTO + bytes([_PROTOCOL]), pickle.STOP
    return [header + body + trailer for body in bodies]


def join_pickles(pickles: Iterable[bytes]) -> bytes:
    """Concatenate a serializer's outputs without their last byte, the STOP opcode. Results can be concatenated too."""
    return b"".join(map(bytes.removesuffix, pickles, repeat(pickle.STOP)))


_MOVED_CLASSES = {
    ("zmr.inside", "Position"): ("zmr.task_context", "Position"),
    ("zmr.job", "Job"): ("zmr", "Job"),
    ("zmr.formats.delimited", "Csv"): ("zmr", "Csv"),
    ("zmr.formats.delimited", "Tsv"): ("zmr", "Tsv"),
    ("zmr.formats.jsonl", "Jsonl"): ("zmr", "Jsonl"),
    ("zmr.formats.parquet", "Parquet"): ("zmr", "Parquet"),
    ("zmr.report", "HeavyKey"): ("zmr.report", "KeySize"),
    ("zmr.report", "Skipped"): ("zmr.report", "SkippedRecord"),
    ("zmr.report", "StepReport"): ("zmr.report", "StageReport"),
}
"""The current names of the public classes that a `zmr` file of release 0.1.0 may refer to."""


class _MovedClassUnpickler(pickle.Unpickler):
    """Looks up each class once, since every value repeats its name, and a lookup raises an audit event."""

    def __init__(self, file: Any) -> None:
        super().__init__(file, fix_imports=False)
        vars(self)["find_class"] = cache(_find_moved_class)


def _find_moved_class(module: str, name: str) -> Any:
    unpickler = pickle.Unpickler(io.BytesIO(), fix_imports=False)
    with suppress(ImportError, AttributeError):
        return unpickler.find_class(module, name)
    return unpickler.find_class(*_MOVED_CLASSES.get((module, name), (module, name)))


_DATA_TYPES = {
    "builtins": "bool bytes complex dict float frozenset int list range set str tuple bytearray",
    "collections": "Counter OrderedDict defaultdict deque",
    "datetime": "date datetime time timedelta timezone",
    "decimal": "Decimal",
    "fractions": "Fraction",
    "uuid": "UUID",
    "zoneinfo": "ZoneInfo",
    "zmr.formats.files": "File",
    "zmr.formats.warc": "Response WatRecord WetRecord",
    "zmr.serialization.arrow_values": "MapItems",
    "zmr.serialization.nanoseconds": "NanosecondDatetime NanosecondTime NanosecondTimedelta",
}
"""By module, the classes whose constructors only store or parse their arguments."""


class UntrustedClassError(pickle.UnpicklingError):
    """A pickle refers to the class or function that the message names, which is not a data type."""


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("builtins", "getattr"):
            return _get_zone_constructor
        if name not in _DATA_TYPES.get(module, "").split():
            raise UntrustedClassError(f"{module}.{name}")
        return super().find_class(module, name)


def _get_zone_constructor(cls: Any, name: Any) -> Any:
    """Replaces `getattr`, which the pickle of a `ZoneInfo` calls."""
    from zoneinfo import ZoneInfo

    if cls is not ZoneInfo or name != "_unpickle":
        raise UntrustedClassError("builtins.getattr")
    return lambda key, _: ZoneInfo(key)


def load_pickles(data: Buffer, count: int) -> list[Any]:
    """Unpickle the output of `join_pickles` as one list. Raise `ValueError` unless it has `count` values."""
    return _load_values(data, count, _load_list)


def load_data_pickles(data: Buffer, count: int) -> list[Any]:
    """As `load_pickles`, but raise `UntrustedClassError` instead of calling anything but a data type."""
    return _load_values(data, count, lambda pickled: _DataUnpickler(io.BytesIO(pickled), fix_imports=False).load())


def _load_values(data: Buffer, count: int, load_list: Callable[[bytes], list[Any]]) -> list[Any]:
    values = load_list(b"".join([pickle.EMPTY_LIST, pickle.MARK, data, pickle.APPENDS, pickle.STOP]))
    if len(values) != count:
        raise ValueError(f"expected {count:,} pickled values, found {len(values):,}")
    return values


def _load_list(data: bytes) -> list[Any]:
    # An unpickler that reads from a file is slower than `loads`, unless each value names a class.
    if not data.startswith(_INSTANCE_LIST_PREFIX):
        with suppress(ImportError, AttributeError):
            return cast(list[Any], pickle.loads(data, fix_imports=False))
    return cast(list[Any], _MovedClassUnpickler(io.BufferedReader(io.BytesIO(data))).load())
