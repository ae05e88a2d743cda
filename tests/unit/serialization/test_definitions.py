"""Values whose classes or functions cannot be imported."""

import pickle
from collections import defaultdict

import pytest

import zmr
from zmr.serialization import definitions
from zmr.serialization.pickles import make_serializer
from zmr.serialization.value_pickler import ValuePickler, set_default_class_id


def make_class():
    class Visit:
        def __init__(self, number):
            self.number = number

    return Visit


@pytest.fixture
def pickled_by_value(monkeypatch):
    values, dump = [], ValuePickler.dump
    monkeypatch.setattr(ValuePickler, "dump", lambda self, value: values.append(value) or dump(self, value))
    yield values
    definitions.register_job_classes(())


def test_class_and_lambda_are_pickled_once(pickled_by_value):
    visit_class, serialize = make_class(), make_serializer()
    values = [(visit_class(number), defaultdict(lambda: 7, a=number)) for number in range(50)]

    copies = [pickle.loads(serialize(value)) for value in values]

    assert len(pickled_by_value) == 2
    assert [(type(visit), visit.number, counts["a"], counts["b"]) for visit, counts in copies] == [
        (visit_class, number, number, 7) for number in range(50)
    ]


def test_lambda_keeps_the_variables_that_it_had_when_it_was_serialized():
    serialize, items = make_serializer(), []
    pickles = []
    for value in (1, 1.0, True, items, items):
        items.append(0)
        pickles += [serialize(lambda: value), serialize(lambda default=value: default)]

    assert [repr(pickle.loads(data)()) for data in pickles[::2]] == ["1", "1.0", "True", str([0] * 4), str([0] * 5)]
    assert [pickle.loads(data)() for data in pickles[1::2]] == [1, 1, 1, [0] * 4, [0] * 5]


def test_job_class_is_a_reference_unless_the_pickle_is_portable(pickled_by_value):
    visit_class = make_class()
    visit_class.__qualname__ = "make_class.<locals>.UniqueVisit"
    set_default_class_id(visit_class, "unique-visit")
    definitions.register_job_classes({"tests"})

    data = make_serializer()(visit_class(1))

    assert not pickled_by_value
    assert type(pickle.loads(data)) is visit_class
    assert type(pickle.loads(data.replace(b"unique-visit", b"other-job-id"))) is visit_class
    assert b"get_job_class" not in make_serializer(is_portable=True)(visit_class(1))


def test_instances_of_a_local_class_pass_between_jobs_and_reach_the_client():
    with zmr.Cluster(slots=1):
        visit_class = make_class()
        groups = zmr.from_items(range(4)).map(lambda number: (number % 2, visit_class(number))).group_by_key().persist()
        assert groups.count() == 2

        visits = groups.flat_map(lambda pair: pair[1]).collect()

    assert {(type(visit), visit.number) for visit in visits} == {(visit_class, number) for number in range(4)}
