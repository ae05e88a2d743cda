"""References that are shared within one value are preserved by the shuffle, later stages and the `zmr` format."""

import dataclasses
import datetime
import pickle
from collections import OrderedDict

import numpy as np
import pytest

import zmr
from zmr.serialization.pickles import make_serializer

TEXT = "x" * 20_000


@dataclasses.dataclass
class Box:
    item: object


class CustomState:
    def __init__(self, item):
        self.item = item

    def __reduce__(self):
        return CustomState, (self.item,)


def copy_string(text):
    return text[:1] + text[1:]


def test_shuffle_and_next_stage_preserve_a_shared_list():
    def make_pairs(_):
        shared = [1]
        yield "key", {"a": shared, "b": [shared]}

    def is_shared(value):
        return value["a"] is value["b"][0]

    job = zmr.Job(map=make_pairs, reduce=lambda key, values: [(is_shared(values[0]), values[0])])
    job = job.then(map=lambda record: [(record[0], is_shared(record[1]), record[1])], reducers=0)

    ((in_reduce, in_next_stage, value),) = zmr.evaluate(job, [0])

    assert (in_reduce, in_next_stage, is_shared(value)) == (True, True, True)


@pytest.mark.parametrize(
    "value",
    [
        [{"id": index, "text": TEXT} for index in range(500)],
        [{TEXT: index} for index in range(500)],
        [TEXT] * 500,
        dict.fromkeys(range(500), TEXT.encode()),
        [Box(TEXT) for _ in range(500)],
        [tuple(range(5000))] * 500,
        [np.zeros(2500).tobytes()] * 500,
    ],
    ids=["dict values", "dict keys", "list", "bytes", "attributes", "tuples", "list of bytes"],
)
def test_shared_object_is_serialized_once(value):
    data = make_serializer()(value)

    assert len(data) < 3 * len(TEXT)
    assert pickle.loads(data) == value


@pytest.mark.parametrize("shared", [[], {}, set(), bytearray(b"a"), Box(1), np.zeros(2), ([],)], ids=repr)
@pytest.mark.parametrize(
    ("wrap_item", "unwrap_item"),
    [
        (lambda item: item, lambda item: item),
        (Box, lambda box: box.item),
        (CustomState, lambda state: state.item),
        (lambda item: OrderedDict(a=item), lambda mapping: mapping["a"]),
    ],
)
def test_identity_is_preserved(shared, wrap_item, unwrap_item):
    first, second = pickle.loads(make_serializer()((shared, wrap_item(shared))))

    assert first is unwrap_item(second)


def test_nested_sharing_does_not_grow_exponentially():
    value = ("leaf",)
    for _ in range(18):
        value = (value, value)

    assert len(make_serializer()(value)) < 1000


@pytest.mark.parametrize("shared_list", [None, [1]])
@pytest.mark.parametrize(
    "make_item",
    [
        lambda: copy_string("word"),
        lambda: copy_string(TEXT),
        lambda: (copy_string("word"), 1),
        lambda: datetime.datetime(2020, 1, 2, tzinfo=datetime.timezone(datetime.timedelta(hours=1))),
    ],
)
def test_bytes_do_not_depend_on_the_identity_of_immutable_objects(make_item, shared_list):
    serialize = make_serializer()
    same_objects, equal_objects = [make_item()] * 3, [make_item() for _ in range(3)]

    assert serialize([shared_list, shared_list, same_objects]) == serialize([shared_list, shared_list, equal_objects])


def test_nested_dict_is_captured_at_the_yield():
    def make_pairs(_):
        record = {"tags": [], "details": {"count": 0, "history": []}}
        for index in range(1, 3):
            record["tags"].append(index)
            record["details"]["count"] = index
            record["details"]["history"].append("a")
            yield index, record

    assert zmr.evaluate(zmr.Job(map=make_pairs), [0]) == [
        (1, {"tags": [1], "details": {"count": 1, "history": ["a"]}}),
        (2, {"tags": [1, 2], "details": {"count": 2, "history": ["a", "a"]}}),
    ]


def test_shuffle_preserves_references_within_a_small_dict():
    shared, cyclic = [1], {}
    cyclic["self"] = cyclic
    job = zmr.Job(map=lambda _: [(0, {"a": shared, "b": {"c": shared}}), (1, cyclic)])

    (_, shared_result), (_, cyclic_result) = zmr.evaluate(job, [0])

    assert shared_result["a"] is shared_result["b"]["c"]
    assert cyclic_result["self"] is cyclic_result
