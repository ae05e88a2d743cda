"""Keys are grouped by equality, and values pass through the shuffle unchanged."""

import enum
import pickle
import threading
from collections import namedtuple
from collections.abc import Sequence
from datetime import date, datetime
from random import Random

import numpy as np
import pytest

import zmr
from tests.support.oracle import Visit
from tests.support.stage_harness import run_stage
from zmr import Job
from zmr.executor.error_classification import RecordError
from zmr.shuffle import value_column

Cell = namedtuple("Cell", "row column")
SMALL_MEMORY_BYTES = 100_000


class Colour(enum.StrEnum):
    RED = "red"


def list_values(key, values):
    yield key, list(values)


def count_values(key, values):
    yield key, len(values)


def test_equal_keys_from_different_maps_are_one_group():
    pairs = [("foo", 1), (None, 1), (("a", None), 1)] * 20

    output = run_stage(Job(reduce=count_values), pairs, map_count=20, reducer_count=7)

    assert dict(output.records) == {"foo": 20, None: 20, ("a", None): 20}
    assert len(output.records) == 3


@pytest.mark.parametrize("map_count", [1, 6])
@pytest.mark.parametrize("job", [Job(reduce=count_values), Job(combine=sum)])
def test_equal_numbers_are_one_group_with_the_first_key(job, map_count):
    pairs = [(key, 1) for key in (1.0, 1, True, np.int64(1), -0.0, 0.0)]

    output = run_stage(job, pairs, map_count=map_count, reducer_count=3)

    assert sorted(map(repr, output.records)) == ["(-0.0, 2)", "(1.0, 4)"]


def test_numpy_scalars_and_subclasses_are_grouped_with_equal_builtin_keys():
    keys = [Colour.RED, np.str_("red"), "red", np.datetime64("2020-01-02"), date(2020, 1, 2)]
    keys += [np.datetime64("2020-01-02T03", "ns"), datetime(2020, 1, 2, 3), Cell(np.float32(1), 2), (1, 2)]
    expected = [(Colour.RED, 3), (date(2020, 1, 2), 2), (datetime(2020, 1, 2, 3), 2), (Cell(1.0, 2), 2)]

    output = run_stage(Job(reduce=count_values), [(key, 1) for key in keys])

    assert repr(output.records) == repr(expected)


@pytest.mark.parametrize(
    ("key", "type_name"),
    [({}, "dict"), ([1], "list"), (("a", [1]), "list"), (float("nan"), "NaN"), ((np.nan,), "NaN"), ({1}, "set")],
)
def test_invalid_key_error_names_the_record_and_type(key, type_name):
    with pytest.raises(RecordError, match=f"in, record 150: .*key .*{type_name}") as failure:
        run_stage(Job(), [(0.5, 1)] * 150 + [(key, 1), (0.5, 1)])

    assert failure.value.fatal
    assert failure.value.record.record_id == (0, 150)


def test_values_round_trip_with_their_types():
    values = [(1, 2), [1, 2], {1: 2}, 2**100, "\udc80", {1}, datetime(2020, 1, 2), Visit(1)]
    values += [np.arange(2), np.float64(1)]

    ((_, actual),) = run_stage(Job(reduce=list_values), [(0, value) for value in values], map_count=3).records

    assert repr(actual) == repr(values)


def test_value_larger_than_the_memory_limit_round_trips():
    large_value = bytes(range(256)) * (120 << 12)

    output = run_stage(Job(reduce=list_values), [(0, large_value), (0, b"small")], memory_bytes=64_000_000)

    assert output.records == [(0, [large_value, b"small"])]


@pytest.mark.parametrize("max_skipped_records", [0, 1])
def test_mutable_value_is_copied_when_it_is_yielded(max_skipped_records):
    def mutate_and_yield(_):
        state = {}
        for index in range(3):
            state["index"] = index
            yield "dict", state
            yield "tuple", (state,)

    output = run_stage(Job(map=mutate_and_yield, reduce=list_values), [0], max_skipped_records=max_skipped_records)

    states = [{"index": 0}, {"index": 1}, {"index": 2}]
    assert output.records == [("dict", states), ("tuple", [(state,) for state in states])]


@pytest.mark.parametrize("max_skipped_records", [0, 1])
@pytest.mark.parametrize(
    "outlier", [(), (1,), (1, "a", 2), (1.5, None), (1, (2,)), (1, "long" * 99), (2**70, "\ud800"), 7]
)
@pytest.mark.parametrize("outlier_index", [0, 3, 6])
def test_flat_tuples_round_trip_with_an_outlier_at_any_index(outlier, outlier_index, max_skipped_records):
    items = [(index, "a") for index in range(6)]
    items.insert(outlier_index, outlier)
    job = Job(map=lambda _: [(item, item) for item in items] + [("all", item) for item in items], reduce=list_values)

    groups = dict(run_stage(job, [0], max_skipped_records=max_skipped_records).records)

    assert groups == {item: [item] for item in items} | {"all": items}


def test_key_with_a_falsy_class_is_not_dropped():
    class FalsyType(type):
        def __len__(cls):
            return 0

    class Name(str, metaclass=FalsyType):
        pass

    job = Job(map=lambda _: [(Name("a"), 1), ("b", 2)], reduce=list_values)

    assert dict(run_stage(job, [0]).records) == {"a": [1], "b": [2]}


def test_unpicklable_value_error_names_the_record_and_type():
    with pytest.raises(RecordError, match=r"record 1: .* type lock") as failure:
        run_stage(Job(), [(0, 0), (0, threading.Lock())])

    assert failure.value.fatal


@pytest.mark.parametrize("values", [[2**62] * 5, [-(2**62)] * 5, [1, 0.5, 2], [True, True]])
def test_sum_combiner_matches_python_sum(values):
    assert repr(run_stage(Job(combine=sum), [(0, value) for value in values]).records) == repr([(0, sum(values))])


@pytest.mark.parametrize("map_result", [("ab", "cd"), "ab", ("a", 1, 2), 7, [("a", 1, 2)], ["ab"], [{1, 2}]])
def test_map_output_that_is_not_pairs_is_a_fatal_error(map_result):
    with pytest.raises(RecordError, match=r"record 0: map .*\(key, value\) pairs") as failure:
        run_stage(Job(map=lambda _: map_result), [0])

    assert failure.value.fatal


def test_reduce_that_returns_a_single_record_is_an_error():
    with pytest.raises(RecordError, match="key 'a': reduce must yield"):
        run_stage(Job(reduce=lambda key, values: (key, sum(values))), [("a", 1)])


def test_map_may_return_none_or_a_list():
    assert run_stage(Job(map=lambda record: [[record, record]] if record else None), [0, 1]).records == [(1, 1)]


@pytest.mark.parametrize("memory_bytes", [SMALL_MEMORY_BYTES, 10**9])
def test_values_are_a_read_only_sequence_in_memory_and_on_disk(memory_bytes):
    expected = tuple(Random(seed).randbytes(10).hex() for seed in range(5000))

    def check_values(key, values):
        assert isinstance(values, Sequence) and not hasattr(values, "sort")
        assert tuple(values) == tuple(values) == expected == values
        assert (len(values), values[0], values[-1]) == (5000, expected[0], expected[-1])
        assert values[7:4000:9] == expected[7:4000:9]
        assert tuple(reversed(values)) == expected[::-1]
        assert repr(values) == repr(pickle.loads(pickle.dumps(values))) == repr(expected)
        with pytest.raises(IndexError):
            values[5000]
        yield key

    output = run_stage(Job(reduce=check_values), [("key", value) for value in expected], memory_bytes=memory_bytes)

    assert output.records == ["key"]
    should_spill = memory_bytes == SMALL_MEMORY_BYTES
    assert bool(output.counters["zmr.reduce_spills"]) == bool(output.counters["zmr.map_spills"]) == should_spill


@pytest.mark.parametrize("sort_values", [True, lambda value: [-value[0]]])
def test_spilled_group_is_sorted_stably(sort_values):
    values = [(index * 7919 % 101, index) for index in range(6000)]
    expected = sorted(values, key=None if sort_values is True else sort_values)

    output = run_stage(Job(sort_values=sort_values), [(0, value) for value in values], memory_bytes=SMALL_MEMORY_BYTES)

    assert [value for _, value in output.records] == expected


def test_spilled_group_is_combined_in_order():
    job = Job(combine=lambda values: "".join(values))
    values = [str(index % 10) * 20 for index in range(3000)]

    output = run_stage(job, [(0, value) for value in values], map_count=50, memory_bytes=SMALL_MEMORY_BYTES)

    assert output.records == [(0, "".join(values))]


def test_keys_with_equal_partition_function_results_are_in_one_partition():
    pairs = [((user, visit), 0) for user in range(20) for visit in range(5)]

    output = run_stage(Job(partition=lambda key: key[0]), pairs, map_count=2, reducer_count=4)

    users_by_partition = [{user for (user, _), _ in part} for part in output.parts]
    assert all(users_by_partition) and sum(map(len, users_by_partition)) == 20
    assert sorted(output.records) == pairs


def test_map_tasks_of_a_join_report_their_key_types():
    inputs = {"a": [("42", 0), (None, 0)], "b": [(42, 0), (0.5, 0)], "c": [(("x", 1), 0)]}

    output = run_stage(Job(map=dict.fromkeys(inputs)), inputs)

    expected_types = [(("", "a", "str"),), (("", "b", "number"),), (("", "c", "(str, number)"),)]
    assert [result.join_key_types for result in output.map_outputs] == expected_types
    assert [key for key, _ in output.records] == ["42", None, 0.5, 42, ("x", 1)]


def test_counters_and_largest_keys_are_reported():
    def split_words(line):
        zmr.count("lines")
        return [(word, 1) for word in line.split()]

    output = run_stage(Job(map=split_words, reduce=count_values), ["a b b", "c b a d e f g"], map_count=2)

    assert output.counters.pop("zmr.shuffle_bytes") > 0
    assert output.counters == {
        "lines": 2,
        "zmr.input_records": 2,
        "zmr.map_output_records": 10,
        "zmr.reduce_keys": 7,
        "zmr.output_records": 7,
    }
    largest_keys = output.reduce_outputs[0].largest_keys
    assert [(entry.key, entry.values) for entry in largest_keys[:3]] == [("'b'", 3), ("'a'", 2), ("'c'", 1)]


@pytest.mark.parametrize(
    "job_options",
    [{"map": lambda _: [zmr.position()]}, {"map_split": lambda records: (zmr.position() for _ in records)}],
)
def test_position_is_that_of_the_current_record(job_options):
    assert run_stage(Job(reducers=0, **job_options), [0] * 250).records == [("in", index) for index in range(250)]


@pytest.mark.parametrize("values", [[1] * 5, [1, 2, 1], [2**40] * 3, [2**70] * 3, [1, True, 1], [0.0, -0.0, 0.0]])
def test_values_that_look_constant_are_preserved(values):
    assert repr(value_column.to_python(value_column.from_python(values))) == repr(values)
