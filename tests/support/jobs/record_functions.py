"""Deterministic functions that accept any record, for the operators of random dataset graphs."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from typing import NamedTuple
from uuid import UUID

import pyarrow.compute as pc


class Point(NamedTuple):
    """A tuple subclass, which must not become a plain tuple."""

    x: int
    y: str


@dataclass(frozen=True)
class Label:
    """A user's class that is a valid key."""

    number: int


def normalize_record(record):
    """Return `record` with each group that is backed by a file replaced by a tuple."""
    if type(record) in (tuple, list):
        return type(record)(map(normalize_record, record))
    if type(record).__module__.startswith("zmr.") and isinstance(record, Sequence):
        return tuple(map(normalize_record, record))
    return record


def compute_checksum(record):
    """Return an int that depends on the type and the content of `record`."""
    return zlib.crc32(repr(normalize_record(record)).encode())


def make_mixed_key(number):
    """Return keys of several types, no two of which are equal."""
    return [number, str(number), None, number + 0.5, (number, "x"), b"%d" % number, Label(number)][number % 7]


def make_equal_key(number):
    """Return keys that are equal to keys of other types."""
    return [int, float, Decimal, int][number % 4](number // 4)


SORTABLE_KEY_FACTORIES = [
    lambda number: number - 3,
    lambda number: number * 2**61,
    lambda number: number / 4 - 1,
    lambda number: "é\0"[: number % 3] + "k" * (number // 3 % 4) + str(number // 12 or ""),
    lambda number: number.to_bytes(3).rstrip(b"\0"),
    lambda number: (number % 3, str(number // 3)),
    lambda number: (number % 2, number)[: number % 3],
    lambda number: date(2000, 1, 1) + timedelta(number),
    lambda number: UUID(int=number),
    make_equal_key,
]
KEY_FACTORIES = [
    *SORTABLE_KEY_FACTORIES,
    make_mixed_key,
    lambda number: number or None,
    lambda number: Point(number, "p"),
    lambda number: datetime.fromtimestamp(number // 2, [UTC, timezone(timedelta(hours=2))][number % 2]),
]
VALUE_FACTORIES = [
    lambda number: number,
    lambda number: number / 8,
    lambda number: f"{number:x}" * (number % 4),
    lambda number: f"{number:08x}" * 60,
    lambda number: None,
    lambda number: number if number % 3 else None,
    lambda number: (number, None if number % 2 else "x"),
    lambda number: (number % 5, (number, b"x")) if number % 9 else None,
    lambda number: [number] * (number % 3),
    lambda number: {"id": number, "tags": ["a"] * (number % 2)},
    lambda number: Point(number, "p"),
    lambda number: [True, number, 1.5, "a", (), [], Label(number), 2**70][number % 8],
]


def make_key(factory, key_count, is_skewed, record):
    """Return one of `key_count` keys. With `is_skewed`, most records have the same one."""
    checksum = compute_checksum(record)
    return factory(1 if is_skewed and checksum % 11 > 2 else checksum // 11 % key_count)


def make_value(factory, record):
    """Return a value of `factory` that depends on `record`."""
    return factory(compute_checksum(record))


def make_pair(get_key, get_value, record):
    """Return a pair that depends on `record`."""
    return get_key(record), get_value(record)


def is_selected(modulus, record):
    """Return False for one record in `modulus`."""
    return compute_checksum(record) % modulus != 0


def repeat_record(record):
    """Return up to two copies of `record`, or None."""
    return [record] * (compute_checksum(record) % 3) or None


def repeat_records(records):
    """Apply `repeat_record` to each of `records`."""
    return [copy for record in records for copy in repeat_record(record) or ()]


def summarize_partition(records):
    """Return one record that depends on all `records` and on their order."""
    return [compute_checksum(list(records))]


def make_row(record):
    """Return a dict that every table format preserves."""
    checksum = compute_checksum(record)
    return {"id": checksum % 1000, "name": f"n{checksum}"}


def negate_ids(batch):
    """Return the columns of `batch` with negated ids."""
    return {"id": pc.negate(batch["id"]), "name": batch["name"]}


def make_line(record):
    """Return a line of text that depends on `record`."""
    return f"line {compute_checksum(record):x}"


def append_checksum(checksums, value):
    """Append to `checksums` in place, and return it."""
    checksums.append(compute_checksum(value) % 100)
    return checksums


def extend_list(left, right):
    """Extend `left` in place, and return it. This is associative, but not commutative."""
    left.extend(right)
    return left


def compute_rank(record):
    """Return a sort key with many ties."""
    return compute_checksum(record) % 5


def raise_value_error(*_):
    """Raise `ValueError`."""
    raise ValueError("injected error")


def raise_stop_iteration(*_):
    """Raise `StopIteration`, as an exhausted iterator does."""
    next(iter(()))
