"""Counts equal records in a `Counter`, which needs no tuple and no Python bytecode for each record."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import datetime, time
from itertools import chain, islice, repeat
from typing import Any

from zmr.formats.base import BufferedRecordError
from zmr.serialization.record_repr import format_record
from zmr.shuffle.key_codec import InvalidOutputError, has_ambiguous_time, validate_key

_FAST_TYPES = (str, bytes, int)
_MIN_CHUNK_RECORDS, _MAX_CHUNK_RECORDS = 64, 32_768
_CHUNK_BYTES = 4_000_000
_BYTES_PER_ENTRY = 100


def iter_pair_lists(records: Iterator[Any], max_bytes: int) -> Iterator[Iterable[tuple[Any, int]]]:
    """Yield `(record, count)` pairs whose counts add up to those of `records`, using about `max_bytes` of memory."""
    for first_record in records:
        all_records = chain([first_record], records)
        if type(first_record) in _FAST_TYPES:
            yield from (counts.items() for counts in _iter_counts(all_records, max_bytes))
        else:
            yield zip(all_records, repeat(1))


def _iter_counts(records: Iterator[Any], max_bytes: int) -> Iterator[Counter[Any]]:
    counts: Counter[Any] = Counter()
    size_bytes, chunk_length = 0, _MIN_CHUNK_RECORDS
    for first_record in records:
        previous_length = len(counts)
        try:
            counts.update(chain([first_record], islice(records, chunk_length)))
        except TypeError as error:
            if hasattr(error, "__notes__"):  # An operator raised it.
                raise
            raise InvalidOutputError(f"a record must be a valid key: {error}") from None
        new_keys = list(islice(reversed(counts), len(counts) - previous_length))
        _check_keys(new_keys)
        new_bytes = sum(map(sys.getsizeof, new_keys))
        size_bytes += new_bytes + _BYTES_PER_ENTRY * len(new_keys)
        mean_bytes = new_bytes // max(1, len(new_keys))
        chunk_length = min(_MAX_CHUNK_RECORDS, 2 * chunk_length, 1 + _CHUNK_BYTES // max(1, mean_bytes))
        if size_bytes > max_bytes:
            yield counts
            counts, size_bytes = Counter(), 0
    yield counts


def _check_keys(keys: list[Any]) -> None:
    """Validate keys of other types than the first. `==` ignores `fold`, so it may have merged two different times."""
    if set(map(type, keys)).issubset(_FAST_TYPES):
        return
    for key in keys:
        try:
            if isinstance(validate_key(key), datetime | time | tuple) and has_ambiguous_time(key):
                raise InvalidOutputError("an ambiguous local time cannot be counted with strings or integers")
        except InvalidOutputError as error:
            raise BufferedRecordError(f"the record {format_record(key)} is not a valid key: {error}") from None
