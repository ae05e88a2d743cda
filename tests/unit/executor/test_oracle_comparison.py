"""Seeded random pairs, compared with the reference implementation in `oracle`."""

from operator import itemgetter
from random import Random

import pytest

from tests.support import oracle
from tests.support.stage_harness import run_stage
from zmr import Job

SEEDS = range(30)
INTEGER_FACTORIES = [
    lambda random: random.randint(-9, 9),
    lambda random: random.randrange(2**62, 2**64),
    lambda random: random.randrange(2**62),
    lambda random: random.random() < 0.5,
]
EXACT_FLOAT_FACTORIES = [lambda random: random.randint(-9, 9) / 4, lambda random: random.choice([0.0, -0.0, 1, 1.0])]


def list_values(key, values):
    yield key, list(values)


def choose_options(random):
    return {"map_count": random.choice([1, 2, 7]), "memory_bytes": random.choice([200_000, 1_000_000, 10**9])}


def format_records(records):
    """Return the repr of each record, which distinguishes `1` from `1.0` and a list from a tuple."""
    return list(map(repr, records))


@pytest.mark.parametrize("seed", SEEDS)
def test_parts_have_groups_in_key_order_and_values_in_input_order(seed):
    random = Random(seed)
    pairs = oracle.make_random_pairs(random)

    output = run_stage(Job(reduce=list_values), pairs, reducer_count=random.choice([1, 3]), **choose_options(random))

    expected = oracle.group_pairs(pairs)
    assert len(output.records) == len(expected)
    for part in output.parts:
        keys = {key for key, _ in part}
        assert format_records(part) == format_records(group for group in expected if group[0] in keys)


@pytest.mark.parametrize("seed", SEEDS)
def test_range_partitioned_output_is_globally_sorted(seed):
    random = Random(f"range {seed}")
    pairs = oracle.make_random_pairs(random)

    output = run_stage(Job(partition="range"), pairs, reducer_count=3, **choose_options(random))

    assert format_records(output.records) == format_records(
        (key, value) for key, values in oracle.group_pairs(pairs) for value in values
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_combiner_result_matches_the_oracle(seed):
    random = Random(f"combine {seed}")
    pairs = oracle.make_random_pairs(
        random, random.choice([INTEGER_FACTORIES, [INTEGER_FACTORIES[0], *EXACT_FLOAT_FACTORIES]])
    )
    combine = random.choice([sum, min, max, lambda values: values[-1]])

    output = run_stage(Job(combine=combine), pairs, **choose_options(random))

    assert format_records(output.records) == format_records(
        (key, combine(values)) for key, values in oracle.group_pairs(pairs)
    )


@pytest.mark.parametrize("seed", SEEDS[:12])
def test_join_sorts_the_values_of_each_input_separately(seed):
    random = Random(f"join {seed}")
    pairs = [(key, (random.randrange(3), index)) for index, (key, _) in enumerate(oracle.make_random_pairs(random))]
    inputs = {"left": pairs[::3], "empty": [], "right": pairs[1::3] + pairs[2::3]}

    def join_inputs(key, right, left, empty):
        yield key, list(left), list(empty), list(right)

    job = Job(map=dict.fromkeys(inputs), reduce=join_inputs, sort_values=lambda value: value[0])
    output = run_stage(job, inputs, **choose_options(random))

    tagged = oracle.group_pairs((key, (name, value)) for name, rows in inputs.items() for key, value in rows)
    assert format_records(output.records) == format_records(
        (key, *(sorted((value for source, value in values if source == name), key=itemgetter(0)) for name in inputs))
        for key, values in tagged
    )


@pytest.mark.parametrize("seed", SEEDS[:6])
def test_map_result_is_equal_with_tracking_and_skipping(seed):
    random = Random(f"modes {seed}")
    pairs = oracle.make_random_pairs(random)
    records = [pairs[:7], [], pairs[7:] * 5]
    job, memory_bytes = Job(map=iter), random.choice([300_000, 10**9])

    unguarded, tracked, skipping = (
        run_stage(job, records, reducer_count=2, memory_bytes=memory_bytes, **options)
        for options in ({}, {"track_records": True}, {"max_skipped_records": 1})
    )

    for output in (unguarded, tracked, skipping):
        output.map_outputs[0].counters.pop("zmr.map_spills", None)  # Buffering a record's pairs may spill too.
    assert unguarded.map_outputs == tracked.map_outputs == skipping.map_outputs
    assert format_records(unguarded.records) == format_records(skipping.records)


def test_early_serialization_of_a_value_does_not_change_the_map_digest():
    job = Job(map=lambda _: [(0, [1 << 400_000]), *((index, index) for index in range(9000))])

    unguarded, tracked = (
        run_stage(job, [0], reducer_count=2, memory_bytes=300_000, track_records=is_tracked)
        for is_tracked in (False, True)
    )

    assert unguarded.map_outputs[0].digest == tracked.map_outputs[0].digest
