"""Calls a user function for each record of a map task or each key of a reduce task, and tracks the current record.

The fast path chains the calls in C, and derives the current record from the position of a list iterator on demand.
The guarded path, which skips, tracks or replays records, makes one call at a time and yields the same outputs.
"""

import inspect
import pickle
import reprlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, compress, count, islice, repeat
from operator import length_hint
from typing import Any

from zmr.errors import FatalError, format_error
from zmr.executor.attempt_context import AttemptContext, add_engine_counters
from zmr.executor.error_classification import RecordError
from zmr.executor.fusion import FusedFunction
from zmr.formats.base import BufferedRecordError, Sink
from zmr.formats.validated_sink import UnwritableRecordError
from zmr.graph.operators import Origin
from zmr.graph.stage import GroupOutput
from zmr.logs import escape_unprintable
from zmr.model.tasks import BadRecord
from zmr.report import SkippedRecord
from zmr.serialization.pickles import make_serializer
from zmr.serialization.record_repr import format_record
from zmr.shuffle.key_codec import InvalidOutputError
from zmr.shuffle.pair_encoder import MAX_CHUNK_PAIRS, NotAPairError, encode_pairs
from zmr.shuffle.value_column import PickledValue
from zmr.spill import SpillBuffer, TaskScratch, compute_memory_budget
from zmr.task_context import current_task

_MAX_REPORTED_CHARS = 10_000
RANGES_PER_LOOP = 1_000_000
"""A record's id has its range index, plus this number for each loop that precedes its loop in the task."""
_USER_ERRORS = (Exception, SystemExit)

RecordFunction = Callable[..., Iterable[Any]]
ArgumentColumns = tuple[Iterable[Any], ...]
"""The records or keys, as a list or an iterator, then one iterable for each further argument of the function."""


@dataclass(frozen=True, slots=True)
class RecordRange:
    """Consecutive records of one file range, or consecutive keys of one partition."""

    range_index: int
    first_record_index: int
    load_arguments: Callable[[], ArgumentColumns]
    describe_location: Callable[[int], str]
    get_decode_errors: Callable[[], Mapping[int, Exception]] = dict


def wrap_user_function(function: Callable[..., Any], name: str, *, yields_pairs: bool = False) -> RecordFunction:
    """Return `function`, wrapped to check that it returns an iterable of outputs or None."""
    if inspect.isgeneratorfunction(function):
        return function
    output_description = "(key, value) pairs" if yields_pairs else "output records"
    requirement = f"{name} must yield {output_description} or return a list of them"

    def call_function(*arguments: Any, **keywords: Any) -> Any:
        try:
            result = function(*arguments, **keywords)
        except StopIteration as error:  # It would end the loop and silently drop the remaining records.
            raise RuntimeError(f"{name} raised StopIteration") from error
        if type(result) is list or result is None:
            return result or ()
        if _is_single_output(result, yields_pairs):
            # A reduce function may return its `values`. The first argument is the key or the record.
            groups = (*arguments[1:], *keywords.values())
            if not any(result is group for group in groups):
                raise InvalidOutputError(f"{requirement}, but returned {reprlib.repr(result)}")
        return result

    return call_function


def _is_single_output(result: Any, yields_pairs: bool) -> bool:
    """Return whether `result` could be a single output, in which case iterating over it would split that output."""
    if isinstance(result, tuple):
        return hasattr(result, "_fields") or (len(result) == 2 if yields_pairs else len(result) > 1)
    return isinstance(result, str | bytes | dict) or not (hasattr(result, "__iter__") or hasattr(result, "__getitem__"))


class RecordLoop:
    """The record loop for one function of an attempt, which has run `loop_index` others on the same stream."""

    def __init__(self, context: AttemptContext, scratch: TaskScratch, loop_index: int) -> None:
        self._context, self._scratch = context, scratch
        self._first_range_index = loop_index * RANGES_PER_LOOP
        self._replay_id = context.replay_record_id
        if self._replay_id and self._replay_id[0] // RANGES_PER_LOOP != loop_index:
            self._replay_id = None
        self._causes_by_skipped_id = {record.record_id: record.cause for record in context.records_to_skip}
        self._serialize = make_serializer()
        self._range: RecordRange | None = None
        self._range_length = self._loaded_count = 0
        self._cursor: Iterator[Any] = iter(())
        self._engine_error: Exception | None = None
        self.split_function_name = ""
        """The function that consumes all records, if any. Its errors are not attributed to one record."""
        self.pair_consumer: Origin | None = None
        """The keyed operator that takes the outputs."""

    @property
    def is_replaying(self) -> bool:
        """Whether the loop processes only one record."""
        return self._replay_id is not None

    def get_progress(self) -> tuple[int, int]:
        """Return a value that changes with each record."""
        return self._loaded_count, length_hint(self._cursor)

    @property
    def record_index(self) -> int:
        """The index of the current record in its `RecordRange`."""
        return max(0, self._range_length - length_hint(self._cursor) - 1)

    def get_range_fraction(self) -> float:
        """Return the fraction of the current `RecordRange` that precedes the current record."""
        return self.record_index / max(1, self._range_length) if self._range else 0.0

    def iter_outputs(
        self, ranges: Iterable[RecordRange], function: RecordFunction | None = None, *, yields_pairs: bool = False
    ) -> Iterator[Any]:
        """Yield the outputs of `function` for each record of `ranges`, or the records if `function` is None."""
        range_outputs = self._iter_range_outputs(ranges, function, yields_pairs)
        return chain.from_iterable(self._capture_engine_errors(range_outputs))

    def describe_current_record(self) -> str:
        """Return the location of the current record."""
        return self._range.describe_location(self.record_index) if self._range else "the end of the input"

    def mark_range_read(self, record_range: RecordRange, record_count: int) -> None:
        """Record that a replay has reached its record, if that is among the first `record_count` of the range."""
        self._context.mark_range_read(*self._get_record_id(record_range, 0), record_count)

    def attribute_errors[Item](self, items: Iterable[Item]) -> Iterator[Item]:
        """Yield `items`, and attribute an error to the current record. For a split function, only note the location."""
        try:
            yield from items
        except _USER_ERRORS as error:
            self._raise_engine_error()
            if isinstance(error, BufferedRecordError):
                location = f", at or before {self.describe_current_record()}" if self._range else ""
                raise FatalError(f"{error} (in {self.pair_consumer}{location})") from None
            if self._range and (not self.split_function_name or isinstance(error, InvalidOutputError)):
                raise self._make_record_error(error) from error
            if isinstance(error, InvalidOutputError) and self.pair_consumer:
                raise FatalError(self._format_cause(error)) from None
            if self.split_function_name:
                location = f"after reading {self.describe_current_record()}" if self._range else "outside its records"
                error.add_note(f"in {self.split_function_name}, {location}")
            raise
        self._raise_engine_error()

    def write_records(self, records: Iterable[Any], sink: Sink) -> None:
        """Write `records` to `sink`. If user code produces them, they must come from `attribute_errors`."""
        counter, unwritten_count = count(1), 0
        records = compress(records, counter)
        try:
            while True:
                try:
                    sink.write_records(records)
                    break
                except UnwritableRecordError as error:
                    if not (self._range and self._context.max_skipped_records):
                        raise
                    self._handle_bad_record(error.record, error)
                    unwritten_count += 1
        except FatalError as error:
            self._raise_engine_error()
            if self._range and isinstance(error, BufferedRecordError):
                error.add_note(f"at or before {self._make_bad_record().location}")
            elif self._range:
                raise RecordError(self._make_bad_record(str(error)), fatal=True) from error
            raise
        self._raise_engine_error()
        add_engine_counters(output_records=next(counter) - 1 - unwritten_count)

    def _capture_engine_errors[Item](self, items: Iterable[Item]) -> Iterator[Item]:
        """Record an error of `items`, so that user code cannot suppress it and no record is held responsible."""
        try:
            yield from items
        except Exception as error:
            self._engine_error = self._engine_error or error
            raise

    def _raise_engine_error(self) -> None:
        self._scratch.raise_if_failed()
        if self._engine_error:
            raise self._engine_error

    def _get_record_id(self, record_range: RecordRange, index: int) -> tuple[int, int]:
        return self._first_range_index + record_range.range_index, record_range.first_record_index + index

    def _make_bad_record(self, cause: str = "") -> BadRecord:
        assert self._range
        return BadRecord(self._get_record_id(self._range, self.record_index), self.describe_current_record(), cause)

    def _make_record_error(self, error: BaseException) -> RecordError:
        record = self._make_bad_record(self._format_cause(error))
        return RecordError(record, fatal=isinstance(error, InvalidOutputError))

    def _format_cause(self, error: BaseException) -> str:
        if isinstance(error, NotAPairError):
            return error.describe_problem(self.pair_consumer)
        notes = [note for note in getattr(error, "__notes__", ()) if note.startswith("in ")]
        if isinstance(error, InvalidOutputError) and self.pair_consumer and not notes:
            notes = [f"in {self.pair_consumer}"]
        cause = str(error) if isinstance(error, FatalError) else format_error(error)
        return f"{cause} ({notes[-1]})" if notes else cause

    def _iter_range_outputs(
        self, ranges: Iterable[RecordRange], function: RecordFunction | None, yields_pairs: bool
    ) -> Iterator[Iterable[Any]]:
        """Yield one lazy iterable of outputs for each range."""
        is_guarded = self._replay_id or ((function or yields_pairs) and self._context.handles_bad_records)
        for record_range in ranges:
            if self._replay_id and self._replay_id < self._get_record_id(record_range, 0):
                return
            records, *other_columns = record_range.load_arguments()
            if isinstance(records, list):
                self._range_length = len(records)
                self._cursor = records = iter(records)
            else:  # The cursor then counts the records, whose errors belong to an earlier loop.
                self._range_length, self._cursor = sys.maxsize, repeat(True, sys.maxsize)
                records = compress(self._capture_engine_errors(records), self._cursor)
            self._range = record_range
            self._loaded_count += self._range_length
            self.mark_range_read(record_range, self._range_length)
            if is_guarded or record_range.get_decode_errors():
                calls = zip(records, *other_columns, strict=True)
                outputs = self._iter_guarded_outputs(record_range, calls, function, yields_pairs)
                yield chain.from_iterable(self._capture_engine_errors(outputs))
            elif isinstance(function, FusedFunction):
                yield function.map_records(records)
            elif function:
                yield chain.from_iterable(map(function, records, *other_columns, strict=False))
            else:
                yield records
            self._range = None

    def _iter_guarded_outputs(
        self, record_range: RecordRange, calls: Iterable[Any], function: RecordFunction | None, yields_pairs: bool
    ) -> Iterator[Iterable[Any]]:
        """Yield the outputs of each record that succeeds. `calls` has one tuple of arguments for each record."""
        decode_errors, replay_id = record_range.get_decode_errors(), self._replay_id
        skip_causes = self._causes_by_skipped_id
        reloaded_calls: list[tuple[Any, ...]] = []
        for index, arguments in enumerate(calls):
            record_id = self._get_record_id(record_range, index)
            if replay_id and record_id > replay_id:
                return
            if replay_id and record_id < replay_id:
                continue
            if skip_causes and record_id in skip_causes and not replay_id:
                self._skip_record(arguments[0], skip_causes[record_id])
            elif index in decode_errors:
                self._handle_bad_record(arguments[0], decode_errors[index])
            elif not (function or yields_pairs):
                yield arguments
            else:
                result = self._try_record(function, arguments, yields_pairs)
                if isinstance(result, BaseException) and self._context.max_skipped_records:
                    if self._range_length < sys.maxsize:  # The first call may have mutated its arguments.
                        reloaded_calls = reloaded_calls or list(zip(*record_range.load_arguments(), strict=True))
                        arguments = reloaded_calls[index]
                    result = self._retry_record(function, arguments, yields_pairs, result)
                if isinstance(result, BaseException):
                    self._handle_bad_record(arguments[0], result)
                else:
                    yield result

    def _retry_record(
        self, function: RecordFunction | None, arguments: tuple[Any, ...], yields_pairs: bool, error: BaseException
    ) -> Iterable[Any] | BaseException:
        """Repeat a call that raised `error`. If the second call has no output, return `error`.

        State from the first call, such as a set of seen records, may suppress the output and hide a bad record.
        """
        saved_counters = dict.copy(current_task.counters)
        result = self._try_record(function, arguments, yields_pairs)
        if isinstance(result, BaseException):
            return result
        outputs = iter(result)
        if first_outputs := list(islice(outputs, 1)):
            return chain(first_outputs, outputs)
        current_task.counters.clear()
        current_task.counters.update(saved_counters)
        return error

    def _try_record(
        self, function: RecordFunction | None, arguments: tuple[Any, ...], yields_pairs: bool
    ) -> Iterable[Any] | BaseException:
        """Return all outputs for one record. If the call raises, roll back its counters and return the exception."""
        context, counters = self._context, current_task.counters
        saved_counters = dict.copy(counters)
        if context.track_records:
            record = self._make_bad_record()
            context.progress.set_current_record(record.record_id, record.location)
        try:
            outputs = iter(function(*arguments) if function else arguments)
            if yields_pairs:
                return self._buffer_pairs(outputs)
            pairs = self._buffer_pairs(zip(repeat(None), outputs))
            return (pickle.loads(value.data) if type(value) is PickledValue else value for _, value in pairs)
        except _USER_ERRORS as error:
            self._scratch.raise_if_failed()
            counters.clear()
            counters.update(saved_counters)
            return error
        finally:
            if context.track_records:
                context.progress.clear_current_record()

    def _buffer_pairs(self, pairs: Iterator[Any]) -> Iterable[Any]:
        """Exhaust `pairs`, and return a snapshot of each pair as of its `yield`."""
        chunk = encode_pairs(pairs, MAX_CHUNK_PAIRS, self._serialize)
        if not chunk.is_full:
            return zip(chunk.keys.to_list(), chunk.values.to_list())  # noqa: B905 (a keyword doubles the call's cost)
        buffer = SpillBuffer(self._scratch, compute_memory_budget(self._context.memory_bytes, 1 / 16))
        while chunk.keys:
            buffer.append(self._serialize((chunk.keys.to_list(), chunk.values.to_list())))
            chunk = encode_pairs(pairs, MAX_CHUNK_PAIRS, self._serialize)
        return chain.from_iterable(zip(*pickle.loads(data), strict=True) for data in buffer)

    def _handle_bad_record(self, record: Any, error: BaseException) -> None:
        limit = self._context.max_skipped_records
        if not limit:
            raise self._make_record_error(error) from error
        if len(self._context.skipped_records) >= limit:
            cause = (
                f"{self._format_cause(error)} (the bad records exceed --skip-bad-records {limit}. Increase the limit)"
            )
            raise RecordError(self._make_bad_record(cause), fatal=True) from error
        self._skip_record(record, self._format_cause(error))

    def _skip_record(self, record: Any, cause: str) -> None:
        try:
            has_groups = self._context.stage.reduce_operator is GroupOutput.GROUPS  # One may exceed memory.
            record_text = format_record(record) if has_groups else repr(record)
        except Exception:
            record_text = object.__repr__(record)
        texts = self._make_bad_record().location, record_text, cause
        fields = (escape_unprintable(text[:_MAX_REPORTED_CHARS]) for text in texts)
        self._context.skipped_records.append(SkippedRecord(*fields))
        add_engine_counters(skipped_records=1)
