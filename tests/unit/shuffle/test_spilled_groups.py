"""A reduce function returns the same result for a spilled group as for one in memory, or fails and names the key."""

import copy
import json
import operator
import pickle
import tracemalloc
from collections import Counter, deque
from contextlib import suppress
from datetime import UTC, datetime
from itertools import batched, chain, pairwise
from pathlib import Path

import numpy as np
import pytest

import zmr
from tests.support.oracle import Visit
from tests.support.stage_harness import run_stage
from zmr import Job
from zmr.errors import FatalError
from zmr.executor.error_classification import RecordError
from zmr.serialization.pickles import make_serializer
from zmr.shuffle.spilled_values import SpilledValues

SPILLING_MEMORY_BYTES, LARGE_MEMORY_BYTES = 400_000, 10**9
EVENT_COUNT = 1500


def make_events():
    return [{"time": index, "tags": ["a"], "visit": Visit(index)} for index in range(EVENT_COUNT)]


def apply_to_group(function, memory_bytes, values=None, sort_values=False, **options):
    job = Job(reduce=lambda key, group: [function(group)], sort_values=sort_values)
    pairs = [("hot-key", value) for value in values or make_events()]
    (result,) = run_stage(job, pairs, memory_bytes=memory_bytes, **options).records
    return result


def set_field_then_read(events):
    for event in events:
        event["session"] = event["time"] // 10
    return [event.get("session") for event in events]


def modify_nested_list_then_read(events):
    for event in events:
        event["tags"].append("b")
    return [event["tags"] for event in events]


def modify_attribute_then_read(events):
    events[0]["visit"].page = -1
    deque(events, maxlen=0)
    return events[0]["visit"].page


def modify_copied_list_then_read(events):
    for event in list(events):
        event["time"] = float(event["time"])
    return [repr(event["time"]) for event in events]


def modify_retained_field_then_read(events):
    for tags in [event["tags"] for event in events]:
        tags.clear()
    return [event["tags"] for event in events]


def modify_previous_value_then_read(events):
    for previous, event in pairwise(events):
        previous["next"] = event["time"]
    return [event.get("next") for event in reversed(events)]


def suppress_error_of_second_pass(events):
    with suppress(Exception):
        return set_field_then_read(events)


@pytest.mark.parametrize("options", [{}, {"max_skipped_records": 1}, {"sort_values": operator.itemgetter("time")}])
@pytest.mark.parametrize(
    "function",
    [
        set_field_then_read,
        modify_nested_list_then_read,
        modify_attribute_then_read,
        modify_copied_list_then_read,
        modify_retained_field_then_read,
        modify_previous_value_then_read,
        suppress_error_of_second_pass,
    ],
)
def test_reading_a_modified_value_again_never_returns_the_original(function, options):
    assert apply_to_group(function, LARGE_MEMORY_BYTES, **options) == function(make_events())
    with pytest.raises((FatalError, RecordError), match="hot-key"):
        apply_to_group(function, SPILLING_MEMORY_BYTES, **options)


def modify_values_in_one_pass(events):
    return [event.pop("time") for event in events]


def modify_copies_in_two_passes(events):
    return set_field_then_read(list(events))


def exclude_maximum_by_identity(events):
    latest = max(events, key=lambda event: event["time"] % 700)
    return sum(event is not latest for event in events)


def compare_values_in_nested_loops(events):
    return [sum(outer is inner for inner in events) for outer in events if outer["time"] % 400 == 0]


def extend_list(events):
    result = [0]
    result += events
    return result


READ_ONLY_OPERATIONS = {
    "two passes": lambda values: [list(values), list(values)],
    "retained fields": lambda values: [[value["tags"] for value in values] for _ in range(3)],
    "isinstance": lambda values: isinstance(values, tuple),
    "equality": lambda values: (values == tuple(values), values != list(values), values[:] == values),
    "order": lambda values: (values > (), values <= values, (values[0],) < values),
    "concatenation": lambda values: (1, *(values + values + (2,))),
    "repetition": lambda values: 2 * values + values * 1,
    "slices": lambda values: (values[5:900:7], values[::-1], values[-3:]),
    "search": lambda values: (values.index(values[-1]), values.count(values[0]), values[900] in values),
    "json with default": lambda values: json.dumps({"events": values}, default=str),
    "indented json": lambda values: json.dumps(values, default=vars, indent=1),
    "copies": lambda values: (copy.copy(values), copy.deepcopy(values), pickle.loads(pickle.dumps(values))),
    "serialized bytes": lambda values: make_serializer()(("key", values)),
    "serialized bytes with a shared value": lambda values: make_serializer()([values[0], values[0], values]),
    "use after the call": lambda values: values,
    "numpy": lambda values: np.array(values).shape,
}


@pytest.mark.parametrize(
    "function",
    [
        *(pytest.param(function, id=name) for name, function in READ_ONLY_OPERATIONS.items()),
        modify_values_in_one_pass,
        modify_copies_in_two_passes,
        exclude_maximum_by_identity,
        compare_values_in_nested_loops,
        extend_list,
    ],
)
def test_result_does_not_depend_on_group_size(function):
    expected = function(tuple(make_events()))

    assert apply_to_group(function, SPILLING_MEMORY_BYTES) == expected
    assert apply_to_group(function, LARGE_MEMORY_BYTES) == expected


@pytest.mark.parametrize("function", [json.dumps, hash, str, sum])
def test_group_of_integers_behaves_as_a_tuple(function):
    assert apply_to_group(function, SPILLING_MEMORY_BYTES, range(5000)) == function(tuple(range(5000)))


@pytest.mark.parametrize("memory_bytes", [SPILLING_MEMORY_BYTES, LARGE_MEMORY_BYTES])
def test_reduce_may_return_its_values(memory_bytes):
    output = run_stage(
        Job(reduce=lambda key, values: values), [("key", index) for index in range(5000)], memory_bytes=memory_bytes
    )

    assert output.records == list(range(5000))


def test_join_detects_a_modified_value():
    job = Job(map=dict.fromkeys(["events", "users"]), reduce=lambda key, events, users: set_field_then_read(events))
    inputs = {"events": [("hot-key", event) for event in make_events()], "users": [("hot-key", "Ada")]}

    with pytest.raises(FatalError, match="hot-key"):
        run_stage(job, inputs, memory_bytes=SPILLING_MEMORY_BYTES)


def test_retry_of_a_key_receives_unmodified_values():
    attempts = []

    def fail_first_attempt(events):
        attempts.append(modify_values_in_one_pass(events))
        if len(attempts) == 1:
            raise ConnectionError
        return attempts[-1]

    assert apply_to_group(fail_first_attempt, SPILLING_MEMORY_BYTES, max_skipped_records=1) == list(range(EVENT_COUNT))


def test_values_that_reduce_releases_are_freed():
    values = [{"text": str(index) * 500} for index in range(3000)]

    def measure_peak_bytes(group):
        tracemalloc.start()
        try:
            deque(batched(group, 100, strict=False), maxlen=0)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert apply_to_group(measure_peak_bytes, 8_000_000, values) < sum(len(value["text"]) for value in values) / 3


@pytest.mark.parametrize("output_format", ["jsonl", "csv", "lines", "parquet", "zmr"])
@pytest.mark.parametrize("make_record", [lambda key, values: (key, values), lambda key, values: values])
def test_output_with_the_values_does_not_depend_on_group_size(make_record, output_format, tmp_path):
    (tmp_path / "input").write_text("line\n")
    job = Job(
        map=lambda _: [("hot-key", str(index) * 200) for index in range(300)],
        reduce=lambda key, values: [make_record(key, values)],
        write=output_format,
    )

    outcomes = []
    for memory in ("1MB", "512MB"):
        try:
            zmr.run(job, input=tmp_path / "input", output=tmp_path / memory, memory=memory, sequential=True)
        except zmr.JobFailed as error:
            outcomes.append("hot-key" in str(error))
        else:
            outcomes.append(list(zmr.read(tmp_path / memory)))

    assert outcomes[0] == outcomes[1]
    assert outcomes[0]


def test_class_state_is_not_a_modification_of_a_value():
    class Event:
        read_count = 0

        def record_read(self):
            type(self).read_count += 1
            return 1

    def read_values_twice(events):
        return [sum(event.record_read() for event in events) for _ in range(2)]

    assert apply_to_group(read_values_twice, SPILLING_MEMORY_BYTES, [Event() for _ in range(100)]) == [100, 100]


def test_reading_values_of_library_types_is_not_a_modification():
    values = [
        (np.arange(3), Path("a", str(index)), datetime(2024, 1, 2, tzinfo=UTC), Counter("ab"), {index})
        for index in range(300)
    ]

    def read_values_twice(group):
        return [list(map(str, chain.from_iterable(group))) for _ in range(2)]

    assert apply_to_group(read_values_twice, SPILLING_MEMORY_BYTES, values) == read_values_twice(values)


def test_slices_of_slices_equal_those_of_a_tuple():
    slices = [slice(1, None), slice(None, None, -1), slice(7, -9, 2), slice(-3, 5, -3), slice(40, 45), slice(9, 2)]

    def list_slices(values):
        parts = [values[outer][inner] for outer in slices for inner in slices]
        return [(len(part), list(part), list(reversed(part)), part and part[-1]) for part in parts]

    assert apply_to_group(list_slices, SPILLING_MEMORY_BYTES, range(3000)) == list_slices(tuple(range(3000)))


def test_large_slice_is_not_loaded_and_a_window_decodes_each_block_twice(monkeypatch):
    block_indices = []
    read_column = SpilledValues.read_column
    monkeypatch.setattr(
        SpilledValues, "read_column", lambda self, index: block_indices.append(index) or read_column(self, index)
    )

    def sum_differences(values):
        tail = values[1000:]
        assert not block_indices
        return sum(tail[index] - values[index] for index in range(len(tail)))

    assert apply_to_group(sum_differences, SPILLING_MEMORY_BYTES, range(5000)) == 4000 * 1000
    assert max(Counter(block_indices).values()) == 2
