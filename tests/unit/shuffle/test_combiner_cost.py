"""The work of a combiner whose result grows with the group is not quadratic."""

import pytest

import zmr
from tests.support.stage_harness import run_stage
from zmr.graph import functions
from zmr.shuffle.combiner import Combiner

VALUE_COUNT = 8000
MAX_COPIED_ITEMS = 150 * VALUE_COUNT


def test_union_of_a_spilled_group_does_not_copy_the_result_for_each_block():
    sizes = []

    def merge_sets(sets):
        sizes.extend(map(len, sets))
        return set().union(*sets)

    pairs = [("hot", {number}) for number in range(VALUE_COUNT)]
    output = run_stage(zmr.Job(combine=merge_sets), pairs, map_count=400, memory_bytes=100_000)

    assert output.records == [("hot", set(range(VALUE_COUNT)))]
    assert sum(sizes) < 15 * VALUE_COUNT


@pytest.mark.parametrize("is_fold", [False, True])
def test_list_concatenation_keeps_the_order_and_copies_few_items(is_fold):
    sizes = []

    def concatenate(left, right):
        sizes.append(len(left) + len(right))
        return left + right

    values = [[number] for number in range(VALUE_COUNT)]
    if is_fold:
        result = functions.fold_values([], concatenate, concatenate, values)
    else:
        result = functions.merge_values(concatenate, values)

    assert result == list(range(VALUE_COUNT))
    assert sum(sizes) < MAX_COPIED_ITEMS


def test_float_sum_is_compensated_and_encodes_no_python_results(monkeypatch):
    monkeypatch.delattr(Combiner, "_map_groups")
    pairs = [(key, value) for value in (1e100, 0.5, -1e100) for key in range(3)]

    assert run_stage(zmr.Job(combine=sum), pairs).records == [(0, 0.5), (1, 0.5), (2, 0.5)]
