"""Random graphs of datasets match a plain Python model in content and order, with any execution options.

`DATASET_EXAMPLES=500` runs more seeds, and `DATASET_EXAMPLES=200:300` a range of them.
"""

import contextlib
import os
from functools import reduce
from unittest import mock

import pytest
import record_functions as functions

import zmr
from tests.support.dataset_model import JOIN_TYPES, GraphBuilder, join_pairs
from zmr.executor.join import Joiner

SEEDS = range(*map(int, os.environ.get("DATASET_EXAMPLES", "30").split(":")))
SEQUENTIAL_EXAMPLES_PER_CLUSTER_EXAMPLE = 4
SLOT_COUNTS = (1, 3, 5)


@pytest.fixture(scope="module")
def clusters():
    """An embedded cluster for each of `SLOT_COUNTS`."""
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(contextlib.closing(zmr.Cluster(slots=count))) for count in SLOT_COUNTS]


def assert_same_records(actual, expected):
    """Compare by `repr`, since `==` does not distinguish 1 from True, or a named tuple from a tuple."""
    actual_texts, expected_texts = (list(map(repr, functions.normalize_record(side))) for side in (actual, expected))
    for index, (actual_text, expected_text) in enumerate(zip(actual_texts, expected_texts, strict=False)):
        if actual_text != expected_text:
            pytest.fail(f"record {index} is {actual_text[:300]}, but expected {expected_text[:300]}")
    assert len(actual_texts) == len(expected_texts)


def check_collect(builder, model, options):
    assert_same_records(model.dataset.collect(**options), model.records)


def check_iter_records(builder, model, options):
    assert_same_records(list(model.dataset.iter_records(**options)), model.records)


def check_take(builder, model, options):
    record_count = builder.random.choice([0, 1, len(model.records) // 2, len(model.records) + 1])
    assert_same_records(model.dataset.take(record_count, **options), model.records[:record_count])


def check_count(builder, model, options):
    assert model.dataset.count(**options) == len(model.records)


def check_sum(builder, model, options):
    expected = sum(map(functions.compute_checksum, model.records))
    assert model.dataset.map(functions.compute_checksum).sum(**options) == expected


def check_reduce(builder, model, options):
    lines = model.dataset.map(functions.make_line).union(zmr.from_items(["end"]))
    assert lines.reduce(str.__add__, **options) == reduce(
        str.__add__, [*map(functions.make_line, model.records), "end"]
    )


def check_top(builder, model, options):
    expected = sorted(model.records, key=functions.compute_rank, reverse=True)[:7]
    assert_same_records(model.dataset.top(7, functions.compute_rank, **options), expected)


def check_to_arrow(builder, model, options):
    table = model.dataset.map(functions.make_row).to_arrow(**options)
    assert table.to_pylist() == list(map(functions.make_row, model.records))


def check_explain(builder, model, options):
    assert "stage " in model.dataset.explain(analyze=builder.random.random() < 0.5, **options)
    check_collect(builder, model, options)


def check_outputs(builder, model, options):
    """Write `model` and up to two other datasets in one job."""
    sinks, expected_outputs = [], []
    for index, output in enumerate([model, *builder.random.choices(builder.models, k=builder.random.randrange(3))]):
        path = builder.directory / f"output-{len(builder.history)}-{index}"
        match builder.random.choice(["zmr", "zmr", "text", "jsonl", "parquet"]):
            case "zmr":
                sinks.append(output.dataset.write_records(path, "zmr", lazy=True))
                expected_outputs.append(output.records)
            case name:
                convert_record = functions.make_line if name == "text" else functions.make_row
                sinks.append(getattr(output.dataset.map(convert_record), f"write_{name}")(path, lazy=True))
                expected_outputs.append(list(map(convert_record, output.records)))

    report = zmr.run(sinks, **options)

    assert [output.record_count for output in report.outputs] == list(map(len, expected_outputs))
    for sink, expected in zip(sinks, expected_outputs, strict=True):
        assert_same_records(list(zmr.read(sink.path)), expected)


CHECKS = [
    *(check_collect, check_outputs) * 4,
    *(check_take, check_take, check_iter_records, check_count, check_sum, check_reduce, check_top),
    *(check_to_arrow, check_explain),
]


def draw_options(builder):
    """Return execution options, none of which may affect a result."""
    choose = builder.random.choice
    size_bytes = max(len(repr(model.records)) for model in builder.models)
    return {
        "split_size": choose([None, None, size_bytes // 3 + 1, size_bytes // 8 + 50]),
        "reducers": choose([None, None, 1, 2, 5]),
        "memory": choose(["512MB", "1MB", "64KB"]),
        "skip_bad_records": choose([0, 0, 0, 1]),
    }


def check_random_graph(seed, directory, **fixed_options):
    """Alternately extend a graph and run an action, so that later actions read persisted datasets."""
    builder = GraphBuilder(seed, directory)
    for _ in range(builder.random.randint(1, 3)):
        builder.add_source()
    try:
        for _ in range(2):
            for _ in range(builder.random.randint(1, 5)):
                builder.add_operator()
            check_action, options = builder.random.choice(CHECKS), draw_options(builder) | fixed_options
            builder.history.append(f"{check_action.__name__} with {options}")
            check_action(builder, builder.models[-1], options)
            builder.random.choice(builder.models).dataset.unpersist()
    finally:
        print("\n".join(builder.history))


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph_matches_model(seed, tmp_path, request, monkeypatch):
    cluster_index, remainder = divmod(seed, SEQUENTIAL_EXAMPLES_PER_CLUSTER_EXAMPLE + 1)
    if remainder:
        check_random_graph(seed, tmp_path, sequential=True)
    else:
        cluster = request.getfixturevalue("clusters")[cluster_index % len(SLOT_COUNTS)]
        monkeypatch.setattr("zmr.api.action_context.find_entered_cluster", lambda: cluster)
        check_random_graph(seed, tmp_path)


@pytest.mark.parametrize("how", JOIN_TYPES)
def test_merge_join_with_hot_key_matches_model(how):
    few_pairs = [(number % 4, number) for number in range(8)]
    skewed_pairs = [(1 if number % 10 else number, f"{number:600}") for number in range(100)]
    left, right = (skewed_pairs, few_pairs) if how == "right" else (few_pairs, skewed_pairs)
    joined = zmr.from_items(left).join(zmr.from_items(right), how, broadcast=False)

    with mock.patch.object(Joiner, "_join_with_hot_key", autospec=True, side_effect=Joiner._join_with_hot_key) as spy:
        records = joined.collect(sequential=True, memory="64KB", reducers=2)

    assert spy.called
    assert_same_records(records, join_pairs(left, right, how))
