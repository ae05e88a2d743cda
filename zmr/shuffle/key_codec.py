"""The order-preserving key encoding: equal keys have equal bytes, and the bytes sort as the keys do.

A `str` is its UTF-8. Any other key starts with a tag byte that is invalid in UTF-8, so types that Python cannot
compare are ordered by tag. A number is the largest float that does not exceed it, followed by any remainder. Inside
a tuple, strings have a tag too, and strings, bytes and tuples end with a zero byte. Any other immutable value, such as
a UUID, is the name of its type and a tuple of its components.

The bytes do not distinguish `1` from `1.0`. A key that they would not restore exactly also has *type tags*: one
byte for each scalar in the key or, if that is insufficient, a pickle of the key.
"""

import math
import pickle
import struct
import sys
from collections.abc import Iterator, Sequence
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import IntEnum
from functools import lru_cache
from types import NoneType
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from zmr.errors import FatalError
from zmr.serialization.nanoseconds import NanosecondValue, get_nanosecond
from zmr.units import MB, format_size

if TYPE_CHECKING:
    from zmr.serialization.value_types import ValueType

TEXT_TAG, NONE_TAG, NUMBER_TAG, BYTES_TAG = range(0xF4, 0xF8)
DATE_TAG, DATETIME_TAG, AWARE_DATETIME_TAG, TIME_TAG, AWARE_TIME_TAG, TIMEDELTA_TAG, TUPLE_TAG = range(0xF8, 0xFF)
TERMINATOR = 0
CONTINUATION = 0xFF
"""After a zero byte, marks it as part of the string. After a float, marks the start of a remainder."""
SHORT_REMAINDER = bytes([CONTINUATION, 0])
SIGN_BIT = 1 << 63
AS_DECODED, AS_FLOAT, AS_BOOL, AS_UTC = b".fbu"
"""The type tags of scalars."""
NAMED_TUPLE_PREFIX = b"n"
"""Starts the type tags of a named tuple. Those of its scalars follow, and then a pickle of its class."""

ALWAYS_VALID = frozenset({str, bytes, int, bool, NoneType, date, datetime, time, timedelta})
MAX_DEPTH = 100
MAX_KEY_BYTES = 64 * MB
"""Encoding, sorting and merging copy a key several times, so a larger one would exceed the memory bound."""
MAX_NUMBER_DIGITS = 10_000
"""The limit on a Decimal or Fraction written without an exponent. Its encoding takes quadratic time."""

VALUE_TYPE_PREFIX = bytes([TUPLE_TAG, CONTINUATION])
"""Every tag byte is in use, but no tuple starts with these bytes."""
_INFINITE_TERM = b"\xff"
_INVERTED_BYTES = bytes(reversed(range(256)))
_LONG_REMAINDER = bytes([CONTINUATION, 1])
_ALL_BITS = (1 << 64) - 1
_DOUBLE = struct.Struct(">d")
_MICROSECOND = timedelta(microseconds=1)
_TEMPORAL_BYTES = 9
_TEMPORAL_BIAS = 1 << 71
EPOCH = datetime(1970, 1, 1)
UTC_EPOCH = EPOCH.replace(tzinfo=UTC)
_BASE_TYPES: tuple[type, ...] = (str, bytes, int, float, tuple, datetime, date, time, timedelta, NanosecondValue)
_NUMBERS_AND_DATETIMES = (np.generic, Decimal, float, datetime)
_TAG_BYTES = [bytes([tag]) for tag in range(256)]
_TAG_NAMES = ("str", "None", "number", "bytes", "date", "datetime", "zoned datetime", "time", "zoned time", "timedelta")


class TagLevel(IntEnum):
    """The type tags that a key needs. A tuple needs the highest level of any of its fields."""

    NONE = 0
    SCALARS = 1
    PICKLE = 2


class InvalidOutputError(FatalError):
    """User code yielded an invalid key, value or pair. A retry would fail too."""


def validate_key(key: Any, depth: int = 0) -> Any:
    """Return `key` with NumPy scalars converted to Python scalars. Raise `InvalidOutputError` if it is invalid."""
    key_type: Any = type(key)
    if key_type is tuple:
        for field in key:
            if type(field) not in ALWAYS_VALID and (type(field) is not float or field != field):
                return _validate_fields(key, depth)
        return key
    if key_type in ALWAYS_VALID or (key_type is float and key == key):
        return key
    if key_type is np.int64:
        return int(key)
    kind = get_key_kind(key_type)
    if kind == "builtin" and isinstance(key, tuple) and ALWAYS_VALID.issuperset(map(type, key)):
        return key
    if isinstance(key, _NUMBERS_AND_DATETIMES):
        if isinstance(key, np.generic) and not isinstance(key, np.void):
            return validate_key(_to_python_scalar(key))
        if (isinstance(key, Decimal) and key.is_nan()) or (isinstance(key, (float, datetime)) and key != key):
            raise InvalidOutputError("a key cannot be NaN, because NaN is not equal to itself")
    match kind:
        case "builtin":
            return tuple.__new__(key_type, _validate_fields(key, depth)) if isinstance(key, tuple) else key
        case "rational":
            _validate_digit_count(key)
        case None:
            valid_types = "None, a number, str, bytes, a date or time, a tuple, or another immutable value"
            examples = "a UUID, an enum member, a frozenset or a frozen dataclass without its own __eq__"
            raise InvalidOutputError(f"a key cannot be of type {key_type.__name__}: use {valid_types} ({examples})")
        case value_type if not value_type.is_enum:
            components = value_type.list_components(key)
            if not ALWAYS_VALID.issuperset(map(type, components)):
                _validate_fields(components, depth)
    return key


@lru_cache(maxsize=256)
def get_key_kind(key_type: Any) -> Literal["builtin", "rational"] | ValueType | None:
    """Return how keys of `key_type` are encoded, or None if they are invalid."""
    # A subclass, such as a named tuple or an IntEnum, is valid if it inherits the equality of its base type.
    if any(issubclass(key_type, base) and key_type.__eq__ is base.__eq__ for base in _BASE_TYPES):
        return "builtin"
    if issubclass(key_type, datetime | timedelta) and key_type.__module__.partition(".")[0] == "pandas":
        return "builtin"
    from fractions import Fraction

    from zmr.serialization.value_types import get_value_type

    if any(issubclass(key_type, base) and key_type.__eq__ is base.__eq__ for base in (Decimal, Fraction)):
        return "rational"
    return get_value_type(key_type)


def _validate_digit_count(number: Any) -> None:
    if isinstance(number, Decimal):
        digit_count = len(str(number)) + abs(number.adjusted()) if number else 0
    else:
        digit_count = max(number.numerator.bit_length(), number.denominator.bit_length()) * math.log10(2)
    if digit_count > MAX_NUMBER_DIGITS:
        raise InvalidOutputError(f"a {type(number).__name__} key cannot have more than {MAX_NUMBER_DIGITS:,} digits")


def validate_key_size(size_bytes: int) -> None:
    """Raise `InvalidOutputError` if a key of about `size_bytes` exceeds `MAX_KEY_BYTES`."""
    if size_bytes > MAX_KEY_BYTES:
        raise InvalidOutputError(
            f"a key has {size_bytes:,} bytes, which exceeds the limit of {format_size(MAX_KEY_BYTES)}. "
            "Use a digest of the data as the key, and yield the data as the value"
        )


def _validate_fields(key: tuple[Any, ...], depth: int) -> tuple[Any, ...]:
    if depth >= MAX_DEPTH:
        raise InvalidOutputError(f"a key cannot be nested more than {MAX_DEPTH} tuples deep")
    return tuple([validate_key(field, depth + 1) for field in key])


def _to_python_scalar(scalar: Any) -> Any:
    result = scalar.item()
    if isinstance(scalar, np.datetime64 | np.timedelta64) and not isinstance(result, date | timedelta):
        rounded = scalar.astype(f"{scalar.dtype.char}8[us]")
        result = rounded.item() if rounded == scalar else scalar
    if isinstance(result, np.generic):
        raise InvalidOutputError(f"a key cannot be {scalar!r}, which has no equal Python value")
    return result


def encode_key(key: Any) -> bytes:
    """Return the bytes of a validated `key`."""
    if isinstance(key, str):
        return str.encode(key, errors="surrogatepass")
    return _TAG_BYTES[BYTES_TAG] + key if isinstance(key, bytes) else encode_field(key)


def encode_field(key: Any) -> bytes:
    """Return the bytes of a validated `key` as a field of a tuple."""
    if isinstance(key, str):
        return _TAG_BYTES[TEXT_TAG] + encode_key(key).replace(b"\0", b"\0\xff") + b"\0"
    if isinstance(key, int | float):
        return _encode_number(key)
    if isinstance(key, tuple):
        return _TAG_BYTES[TUPLE_TAG] + b"".join(map(encode_field, key)) + b"\0"
    if key is None:
        return _TAG_BYTES[NONE_TAG]
    if isinstance(key, bytes):
        return _TAG_BYTES[BYTES_TAG] + key.replace(b"\0", b"\0\xff") + b"\0"
    if type(key) in ALWAYS_VALID:
        return _encode_temporal(key)
    kind: Any = get_key_kind(key.__class__)
    if kind == "builtin":
        nanosecond = get_nanosecond(key)
        return _encode_temporal(key) + (_TAG_BYTES[CONTINUATION] + nanosecond.to_bytes(2) if nanosecond else b"")
    if kind == "rational":
        return _encode_rational(key)
    if isinstance(key, complex) and not key.imag:
        return _encode_number(key.real)
    # Components may be NumPy scalars, which validation converts.
    fields = list(map(encode_field, validate_key(kind.list_components(key))))
    return (
        VALUE_TYPE_PREFIX + encode_field(kind.name) + b"".join(sorted(fields) if kind.is_unordered else fields) + b"\0"
    )


def _encode_temporal(key: date | time | timedelta) -> bytes:
    tag, elapsed = _get_tag_and_elapsed_time(key)
    return _TAG_BYTES[tag] + (elapsed // _MICROSECOND + _TEMPORAL_BIAS).to_bytes(_TEMPORAL_BYTES)


def _get_tag_and_elapsed_time(key: date | time | timedelta) -> tuple[int, timedelta]:
    if isinstance(key, timedelta):
        return TIMEDELTA_TAG, key
    if isinstance(key, datetime):
        if key.utcoffset() is None:
            return DATETIME_TAG, key.replace(tzinfo=None) - EPOCH
        return AWARE_DATETIME_TAG, key - UTC_EPOCH
    if isinstance(key, date):
        return DATE_TAG, key - EPOCH.date()
    elapsed, utc_offset = datetime.combine(EPOCH, key, None) - EPOCH, key.utcoffset()
    return (TIME_TAG, elapsed) if utc_offset is None else (AWARE_TIME_TAG, elapsed - utc_offset)


def _encode_number(value: float) -> bytes:
    try:
        floor = float(value) + 0.0  # The addition converts -0.0 to 0.0.
    except OverflowError:
        floor = sys.float_info.max if value > 0 else -math.inf
    if floor > value:
        floor = math.nextafter(floor, -math.inf)
    bits = int.from_bytes(_DOUBLE.pack(floor))
    prefix = _TAG_BYTES[NUMBER_TAG] + (bits ^ (_ALL_BITS if bits & SIGN_BIT else SIGN_BIT)).to_bytes(8)
    if floor == value:
        return prefix
    remainder = int(value) - (0 if floor == -math.inf else int(floor))
    if 0 < remainder < 1 << 16:
        return prefix + SHORT_REMAINDER + remainder.to_bytes(2)
    size_bytes = remainder.bit_length() // 8 + 1
    biased_size = (1 << 31) + (size_bytes if remainder > 0 else -size_bytes)
    return prefix + _LONG_REMAINDER + biased_size.to_bytes(4) + remainder.to_bytes(size_bytes, signed=True)


def _encode_rational(value: Any) -> bytes:
    """Encode the largest int or float that does not exceed `value`, followed by the fractional part if they differ."""
    if isinstance(value, Decimal) and value.is_infinite():
        return _encode_number(float(value))
    numerator, denominator = value.as_integer_ratio()
    floor, remainder = divmod(numerator, denominator)
    if not remainder:
        return _encode_number(floor)
    if abs(floor) < 1 << 53:
        floor = numerator / denominator
        floor_numerator, floor_denominator = floor.as_integer_ratio()
        if not (excess := floor_numerator * denominator - numerator * floor_denominator):
            return _encode_number(floor)
        if excess > 0:
            floor = math.nextafter(floor, -math.inf)
    prefix = _encode_number(floor)
    if len(prefix) == 1 + _DOUBLE.size:  # An integer remainder of 0 sorts before that of any larger integer.
        prefix += SHORT_REMAINDER + bytes(2)
    return prefix + _TAG_BYTES[CONTINUATION] + _encode_continued_fraction(remainder, denominator)


def _encode_continued_fraction(numerator: int, denominator: int) -> bytes:
    """Encode a value between 0 and 1. A larger term makes it smaller and larger in turn, so odd terms are inverted."""
    terms = []
    while numerator:
        (term, numerator), denominator = divmod(denominator, numerator), numerator
        size_bytes = term.bit_length() // 8 + 1
        terms.append(size_bytes.to_bytes(2) + term.to_bytes(size_bytes))
    terms.append(_INFINITE_TERM)
    terms[::2] = [term.translate(_INVERTED_BYTES) for term in terms[::2]]
    return b"".join(terms)


def list_type_tags(key: Any) -> tuple[bytes, TagLevel]:
    """Return the type tag of each scalar in `key`, and what `decode_key` needs to restore the key exactly."""
    type_tags = bytearray()
    needs_tags = False
    for scalar in _list_scalars(key):
        value_type = type(scalar)
        if value_type is float and (scalar or math.copysign(1, scalar) > 0):
            type_tags.append(AS_FLOAT)
            needs_tags |= scalar.is_integer()
        elif value_type not in ALWAYS_VALID or (
            value_type in (datetime, time) and (scalar.tzinfo is not None or scalar.fold)
        ):
            return b"", TagLevel.PICKLE
        else:
            type_tags.append(AS_BOOL if value_type is bool else AS_DECODED)
            needs_tags |= value_type is bool
    return bytes(type_tags), TagLevel.SCALARS if needs_tags else TagLevel.NONE


def is_named_tuple_type(key_type: type) -> bool:
    """Return whether `key_type` is a subclass of tuple whose instances have no state except their fields."""
    return issubclass(key_type, tuple) and hasattr(key_type, "_fields") and not key_type.__dictoffset__


def _list_scalars(key: Any) -> Sequence[Any]:
    if type(key) is not tuple:
        return (key,)
    return [scalar for field in key for scalar in _list_scalars(field)] if tuple in map(type, key) else key


def has_ambiguous_time(key: Any) -> bool:
    """Return whether `key` contains a datetime whose UTC offset depends on `fold`."""
    if isinstance(key, tuple):
        return any(map(has_ambiguous_time, key))
    if type(key) not in ALWAYS_VALID and isinstance(value_type := get_key_kind(key.__class__), tuple):
        return has_ambiguous_time(value_type.list_components(key))
    if not isinstance(key, datetime) or key.tzinfo is None or type(key.tzinfo) is timezone:
        return False
    return key.utcoffset() != key.replace(fold=1 - key.fold).utcoffset()


def has_pickle(type_tags: bytes) -> bool:
    """Return whether `type_tags` contains a pickle of the key or of its class."""
    return pickle.PROTO in type_tags


def _apply_type_tags(key: Any, type_tags: Iterator[int]) -> Any:
    if type(key) is tuple:
        return tuple([_apply_type_tags(field, type_tags) for field in key])
    if (type_tag := next(type_tags)) == AS_UTC:
        return key.replace(tzinfo=UTC)
    return float(key) if type_tag == AS_FLOAT else bool(key) if type_tag == AS_BOOL else key


def decode_key(data: bytes, type_tags: bytes = b"") -> Any:
    """Return the key that has the encoding `data` and these `type_tags`."""
    if type_tags:
        if type_tags.startswith(pickle.PROTO):
            return pickle.loads(type_tags)
        if not type_tags.startswith(NAMED_TUPLE_PREFIX):
            return _apply_type_tags(decode_key(data), iter(type_tags))
        scalar_tags, separator, class_pickle = type_tags[1:].partition(pickle.PROTO)
        return tuple.__new__(pickle.loads(separator + class_pickle), decode_key(data, scalar_tags))
    if not data or data[0] < NONE_TAG:
        return data.decode(errors="surrogatepass")
    return data[1:] if data[0] == BYTES_TAG else _decode_field(data, 0)[0]


def _decode_field(data: bytes, offset: int) -> tuple[Any, int]:
    """Return the field at `offset` and its end offset. Only the type tags can restore a time zone."""
    tag, offset = data[offset], offset + 1
    if tag in (TEXT_TAG, BYTES_TAG):
        end = data.index(TERMINATOR, offset)
        while data[end + 1] == CONTINUATION:
            end = data.index(TERMINATOR, end + 2)
        unescaped = data[offset:end].replace(b"\0\xff", b"\0")
        return (unescaped if tag == BYTES_TAG else decode_key(unescaped)), end + 1
    if tag == NUMBER_TAG:
        return _decode_number(data, offset)
    if tag == TUPLE_TAG:
        fields = []
        while data[offset] != TERMINATOR:
            field, offset = _decode_field(data, offset)
            fields.append(field)
        return tuple(fields), offset + 1
    if tag == NONE_TAG:
        return None, offset
    end = offset + _TEMPORAL_BYTES
    elapsed = (int.from_bytes(data[offset:end]) - _TEMPORAL_BIAS) * _MICROSECOND
    if tag == TIMEDELTA_TAG:
        return elapsed, end
    timestamp = EPOCH + elapsed
    return (timestamp.date() if tag == DATE_TAG else timestamp.time() if tag == TIME_TAG else timestamp), end


def _decode_number(data: bytes, offset: int) -> tuple[float, int]:
    bits = int.from_bytes(data[offset : offset + 8])
    (floor,) = _DOUBLE.unpack((bits ^ (SIGN_BIT if bits & SIGN_BIT else _ALL_BITS)).to_bytes(8))
    offset += 8
    if data.startswith(SHORT_REMAINDER, offset):
        return int(floor) + int.from_bytes(data[offset + 2 : offset + 4]), offset + 4
    if data.startswith(_LONG_REMAINDER, offset):
        end = offset + 6 + abs(int.from_bytes(data[offset + 2 : offset + 6]) - (1 << 31))
        return (0 if floor == -math.inf else int(floor)) + int.from_bytes(data[offset + 6 : end], signed=True), end
    return (int(floor) if floor.is_integer() else floor), offset


def get_key_type_name(key: Any) -> str:
    """Return a name for the type of `key`. Keys with different type names are never equal."""
    if isinstance(key, tuple):
        return f"({', '.join(map(get_key_type_name, key))})"
    data = encode_field(key)
    if data.startswith(VALUE_TYPE_PREFIX):
        return str(_decode_field(data, len(VALUE_TYPE_PREFIX))[0])
    return _TAG_NAMES[data[0] - TEXT_TAG]
