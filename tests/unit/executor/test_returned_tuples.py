"""A returned tuple that could be one output or several is an error."""

from collections import namedtuple

import pytest

import zmr

Row = namedtuple("Row", "fields")


@pytest.mark.parametrize(
    ("function_name", "job"),
    [
        ("map", zmr.Job(map=lambda record: ((record[0], record[1]), (record[2], 1)))),
        ("map", zmr.Job(map=lambda record: ((record[0], record[1]), [record[2], 1]))),
        ("map", zmr.Job(map=lambda record: ((1, 2), {"a": 1}, [3]), reducers=0)),
        ("map", zmr.Job(map=lambda record: Row(record), reducers=0)),
        ("map_split", zmr.Job(map_split=lambda records: ((1, 2), (3, 4)))),
        ("reduce", zmr.Job(map=lambda record: [(record, 1)], reduce=lambda key, values: (key, list(values)))),
    ],
)
def test_ambiguous_tuple_is_an_error(function_name, job):
    with pytest.raises(zmr.JobFailed, match=f"{function_name} must yield .* return a list"):
        zmr.evaluate(job, [("a", "b", "c")])


@pytest.mark.parametrize("pair_count", [0, 1, 3])
def test_tuple_that_cannot_be_a_pair_is_a_sequence_of_pairs(pair_count):
    pairs = tuple((index, "a") for index in range(pair_count))

    assert zmr.evaluate(zmr.Job(map=lambda _: pairs), [0]) == list(pairs)
