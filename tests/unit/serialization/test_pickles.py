"""Values round-trip through the serializer, and its pickles can be concatenated."""

import dataclasses
import datetime
import decimal
import threading
from collections import OrderedDict, namedtuple

import numpy as np
import pytest

from zmr.serialization.pickles import join_pickles, load_pickles, make_serializer
from zmr.task_context import Position

Point = namedtuple("Point", "x y")


@dataclasses.dataclass
class Visit:
    page: str


VALUES = [
    *(None, True, 1, 1.0, -0.0, 2**100, -(2**63) - 1, "é", "\udc80", b"", "x" * 300),
    *((1, 2), [1, 2], {1: 2}, {(1, 2): [(3,)]}, {1, 2}, frozenset("a"), ("x" * 70_000, b"y" * 70_000)),
    *(bytearray(b"a"), [bytearray()], {"a": bytearray(b"b")}, [b"a"]),
    *(datetime.datetime(2020, 1, 2, fold=1), decimal.Decimal("1.10"), Point(1, 2), Visit("/"), OrderedDict(a=1)),
    *(np.float64(2), [np.int8(2)], np.arange(3)),
]


@pytest.fixture
def serialize():
    return make_serializer()


def test_values_round_trip_with_their_types(serialize):
    assert repr(load_pickles(join_pickles(map(serialize, VALUES)), len(VALUES))) == repr(VALUES)


def test_pickle_does_not_depend_on_string_identity(serialize):
    word = "shared"

    assert serialize((word, word)) == serialize((word, "".join(["sha", "red"])))


def test_cyclic_value_round_trips_in_concatenated_pickles(serialize):
    cyclic_list = []
    cyclic_list.append(cyclic_list)

    first, second = load_pickles(join_pickles([serialize(cyclic_list)]) + join_pickles([serialize(([1],))]), 2)

    assert first[0] is first
    assert second == ([1],)


def test_class_that_cannot_be_imported_is_pickled_by_value(serialize):
    @dataclasses.dataclass
    class LocalRecord:
        value: int

    assert load_pickles(join_pickles([serialize(LocalRecord(1))]), 1) == [LocalRecord(1)]


def test_serializer_recovers_after_an_unpicklable_value(serialize):
    with pytest.raises(TypeError, match="lock"):
        serialize([b"x" * 100_000, threading.Lock()])

    assert load_pickles(join_pickles([serialize((1,))]), 1) == [(1,)]


def test_moved_class_is_loaded_from_its_current_module(serialize):
    data = join_pickles([serialize(Position("input", 7))]).replace(b"zmr.task_context", b"zmr.inside")

    assert load_pickles(data, 1) == [Position("input", 7)]


@pytest.mark.parametrize("expected_count", [1, 3])
def test_value_count_mismatch_is_an_error(expected_count, serialize):
    with pytest.raises(ValueError):
        load_pickles(join_pickles(map(serialize, "ab")), expected_count)
