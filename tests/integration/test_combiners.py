"""A combiner whose result depends on how often it runs is rejected, and every other combiner is accepted."""

import dataclasses
import datetime
import functools
import heapq
import math
import operator
import random
from collections import Counter
from decimal import Decimal
from itertools import chain

import numpy as np
import pytest

import zmr

INTEGERS = [1, 1, 1, 1000]
FLOATS = [1e16, 0.1, -1e16, 0.2, 0.3, 1 / 3]


@dataclasses.dataclass
class Moments:
    count: int
    mean: float


def merge_moments(values):
    count = sum(value.count for value in values)
    return Moments(count, sum(value.count * value.mean for value in values) / count)


def extend_first_value(values):
    for value in values[1:]:
        values[0].extend(value)
    return values[0]


def evaluate_combiner(combine, values):
    return zmr.evaluate(zmr.Job(combine=combine), [("key", value) for value in values])


INVALID_COMBINERS = {
    "mean": (lambda values: sum(values) / len(values), INTEGERS),
    "mean of two": (lambda values: sum(values) / len(values), [1, 2]),
    "mean of timestamps": (lambda values: sum(values) / len(values), [1.7e9, 1.7e9 + 60, 1.7e9 + 600]),
    "mean in a tuple": (lambda values: (sum(value[0] for value in values) / len(values),), [(1,), (2,), (9,)]),
    "mean of arrays": (lambda values: sum(values) / len(values), [np.array([1.0, 2.0]), np.array([3.0, 9.0])]),
    "count": (lambda values: len(values), INTEGERS),
    "count of one": (lambda values: len(values), [1]),
    "distinct count": (lambda values: len(set(values)), [5, 6, 7, 8]),
    "median": (lambda values: sorted(values)[len(values) // 2], [1, 2, 3, 4, 5]),
    "sum of squares": (lambda values: sum(value * value for value in values), [1, 2, 3]),
    "range": (lambda values: max(values) - min(values), [10, 20, 50]),
    "list": (lambda values: list(values), INTEGERS),
    "set": (lambda values: set(values), INTEGERS),
}

VALID_COMBINERS = {
    "float sum": (lambda values: functools.reduce(operator.add, values), FLOATS),
    "exact float sum": (math.fsum, FLOATS),
    "float product": (math.prod, [0.1, 0.7, 1e9, 3.3]),
    "float32 sum": (lambda values: sum(values), [np.float32([0.1 * index, 1e4]) for index in range(9)]),
    "sum with NaN": (lambda values: sum(values), [1.0, math.nan, 2.0]),
    "decimal sum": (lambda values: sum(values), [Decimal(1) / 3, Decimal(10**9) / 7, Decimal(5)]),
    "total and count": (lambda values: tuple(map(sum, zip(*values, strict=True))), [(0.1, 1), (0.7, 1), (5.0, 1)]),
    "weighted mean": (merge_moments, [Moments(1, 0.1), Moments(2, 0.7), Moments(7, 1 / 3)]),
    "top-k": (lambda values: heapq.nlargest(2, chain(*values)), [[3], [9], [1], [7]]),
    "union": (lambda values: set().union(*values), [{1}, {2}, {1, 3}]),
    "union as a list": (lambda values: list(set(chain(*values))), [[8 * index] for index in range(12, 0, -1)]),
    "union as text": (lambda values: " ".join(set(" ".join(values).split())), list("abcdefghijkl")),
    "counter": (lambda values: sum(values, Counter()), [Counter("ab"), Counter("bc")]),
    "in place": (extend_first_value, [[1], [2], [3], [4]]),
    "latest": (lambda values: max(values), [datetime.date(2024, 1, day) for day in (3, 9, 1)]),
    "first": (lambda values: values[0], INTEGERS),
}


@pytest.mark.parametrize("name", INVALID_COMBINERS)
def test_evaluate_rejects_an_invalid_combiner(name):
    with pytest.raises(zmr.JobFailed, match=r"combine .* key 'key'"):
        evaluate_combiner(*INVALID_COMBINERS[name])


@pytest.mark.parametrize("name", VALID_COMBINERS)
def test_valid_combiner_result_equals_one_call_on_all_values(name):
    combine, values = VALID_COMBINERS[name]

    ((_, result),) = evaluate_combiner(combine, values)

    if name.startswith("union as"):
        assert sorted(result) == sorted(combine(values))
    else:
        assert repr(result) == repr(combine(values))


def test_random_sampling_combiner_is_accepted():
    def sample_two(values):
        population = list(chain(*values))
        return random.sample(population, min(2, len(population)))

    ((_, sample),) = evaluate_combiner(sample_two, [[index] for index in range(20)])

    assert len(set(sample)) == 2


def test_seeded_sampling_combiner_is_accepted():
    def sample_two(values):
        population = list(chain(*values))
        return random.Random(0).sample(population, min(2, len(population)))

    ((_, sample),) = evaluate_combiner(sample_two, [[index] for index in range(20)])

    assert set(sample) == set(random.Random(0).sample(range(20), 2))


def test_mean_is_rejected_when_the_first_groups_are_constant():
    pairs = [(key, 5) for key in range(20) for _ in range(3)] + [(20, 1), (20, 9)]
    job = zmr.Job(combine=lambda values: sum(values) / len(values), reduce=lambda key, values: [(key, values[0])])

    with pytest.raises(zmr.JobFailed, match="key 20"):
        zmr.evaluate(job, pairs)


@pytest.mark.parametrize("split_size", ["2B", "1MB"])
def test_run_rejects_a_mean_at_every_split_size(embedded_cluster, tmp_path, split_size):
    (tmp_path / "input").write_text("1\n1\n1\n1000\n")
    job = zmr.Job(map=lambda line: [("key", int(line))], combine=lambda values: sum(values) / len(values))

    with pytest.raises(zmr.JobFailed, match=r"combine .* 250\.75") as failure:
        embedded_cluster.run(job, input=tmp_path / "input", output=tmp_path / "output", split_size=split_size)

    assert failure.value.report.failure.wrong_call


def test_verification_does_not_change_counters(embedded_cluster, tmp_path):
    def count_and_add(values):
        zmr.count("merged", len(values) - 1)
        return sum(values)

    (tmp_path / "input").write_text("a\n" * 10)
    job = zmr.Job(map=lambda line: [(line, 1)], combine=count_and_add)

    report = embedded_cluster.run(job, input=tmp_path / "input", output=tmp_path / "output")

    assert report.counters["merged"] == 9
