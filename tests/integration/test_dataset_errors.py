"""Bad input to a dataset gets an error that names the operator, the line that created it and the record."""

import operator
import re

import pytest
from record_functions import raise_stop_iteration, raise_value_error

import zmr
from tests.support.cluster import write_file

NUMBERS = zmr.from_items(range(10))
PAIRS = NUMBERS.key_by(lambda number: number % 3)
TEXT_PAIRS = zmr.from_items([("a", 1), ("b", 2)])
LOCATION = r"at test_dataset_errors\.py:\d+"


def get_failure(dataset, **options):
    with pytest.raises(zmr.JobFailed) as error_info:
        dataset.collect(sequential=True, **options)
    return error_info.value.report.failure


@pytest.mark.parametrize(
    ("name", "apply_operator"),
    [
        ("reduce_by_key(max)", lambda dataset: dataset.reduce_by_key(max)),
        ("group_by_key", lambda dataset: dataset.group_by_key()),
        ("map_values(str)", lambda dataset: dataset.map_values(str)),
        ("keys", lambda dataset: dataset.keys()),
        ("cogroup", lambda dataset: TEXT_PAIRS.cogroup(dataset)),
        ("join", lambda dataset: dataset.join(TEXT_PAIRS)),
        ("join", lambda dataset: TEXT_PAIRS.join(dataset)),
    ],
)
def test_non_pair_is_reported_with_operator_line_and_record(name, apply_operator):
    message = get_failure(apply_operator(zmr.from_items([("a", 1), "xy"]))).message

    location = f"test_dataset_errors.py:{apply_operator.__code__.co_firstlineno}"
    assert message.startswith(f"the items, record 2: {name} at {location} needs (key, value) records, not 'xy'")


@pytest.mark.parametrize(
    ("dataset", "expected"),
    [
        (NUMBERS.key_by(lambda number: [number]).group_by_key(), "record 1: a key cannot be of type list.*in group_by"),
        (NUMBERS.sort_by(lambda number: {}), "record 1: a key cannot be of type dict.*in sort_by"),
        (zmr.from_items([1, 2, [3], 4]).distinct(), "record 3: a record must be a valid key.*in distinct"),
        (
            zmr.from_items([1, float("nan"), *range(500)]).count_by_value(),
            "^the record nan is not a valid key.*in count_by_value.* at or before the items",
        ),
    ],
)
def test_invalid_key_is_reported_with_operator_and_record(dataset, expected):
    message = get_failure(dataset).message

    assert re.search(expected, message) and re.search(LOCATION, message)


@pytest.mark.parametrize("how", ["inner", "right", "outer", "anti"])
@pytest.mark.parametrize("broadcast", [True, False])
def test_join_without_common_key_type_names_each_side(how, broadcast):
    message = get_failure(PAIRS.join(TEXT_PAIRS, how, broadcast=broadcast)).message

    assert re.search(f"{LOCATION}: the left side has number keys, but the right side has str keys", message)


@pytest.mark.parametrize("first", [PAIRS, PAIRS.reduce_by_key(max)], ids=["shuffled", "partitioned"])
def test_cogroup_without_common_key_type_fails(first):
    message = get_failure(first.cogroup(TEXT_PAIRS), reducers=3).message

    assert re.search(f"cogroup {LOCATION}: dataset 1 has number keys, but dataset 2 has str keys", message)


@pytest.mark.parametrize(
    ("function", "cause"),
    [(raise_value_error, "ValueError: injected error"), (raise_stop_iteration, "the function raised StopIteration")],
)
@pytest.mark.parametrize(
    ("name", "record"),
    [
        ("map", "on the record (0, 0)"),
        ("filter", "on the record (0, 0)"),
        ("sort_by", "on the record (0, 0)"),
        ("map_partitions", "outside its records"),
        ("map_batches", "starts at the record (0, 0)"),
        ("reduce_by_key", "for key 0"),
        ("group_by_key", "for key 0"),
    ],
)
def test_exception_is_reported_with_operator_record_and_only_user_frames(function, cause, name, record):
    failure = get_failure(getattr(PAIRS, name)(function))

    assert cause in failure.message and record in failure.message
    assert re.search(rf"{name}\S* {LOCATION}", failure.message)
    assert function.__name__ in failure.detail and "executor" not in failure.detail


def test_error_in_builtin_has_no_engine_traceback():
    with pytest.raises(
        zmr.JobFailed, match=rf"TypeError.*in sum {LOCATION}, after reading the items, record 3"
    ) as info:
        zmr.from_items([1, 2, "x"]).sum(sequential=True)

    assert not info.value.report.failure.detail


@pytest.mark.parametrize(("name", "argument"), [("top", 2), ("reduce", operator.add)])
def test_error_in_merge_of_partitions_names_the_action(name, argument):
    with pytest.raises(TypeError, match=rf"in {name}\S* {LOCATION}, while merging partial results up to 'x'"):
        getattr(zmr.from_items([1, "x"]).repartition(2), name)(argument, sequential=True)


def test_captured_dataset_suggests_join_or_collect():
    pairs = TEXT_PAIRS

    with pytest.raises(zmr.UsageError, match=f"variable pairs.*from_items {LOCATION}.*capture its result$"):
        NUMBERS.map(lambda number: pairs.count()).collect(sequential=True)


def test_failed_action_suggests_neither_replay_nor_resume():
    dataset = NUMBERS.map(lambda number: 1 // (number % 5))

    for failure in get_failure(dataset), get_failure(dataset, skip_bad_records=1, split_size=5):
        assert "replay" not in str(failure) and "resume" not in str(failure) and "skip_bad_records=1" in str(failure)


def test_skip_suggestion_after_sort_refers_to_one_record():
    assert "To skip this record," in get_failure(NUMBERS.sort_by().map(raise_value_error)).advice


@pytest.fixture
def lines(tmp_path):
    return zmr.read_text(write_file(tmp_path / "in.txt", "".join(f"{number:04}\n" for number in range(5000))))


@pytest.mark.parametrize(
    "apply_operator",
    [
        lambda lines: lines.key_by(len).join(zmr.from_items([(4, None)])),
        lambda lines: lines.map_batches(list, batch_format="list"),
        lambda lines: lines.map_partitions(list),
        lambda lines: lines.pipe("cat"),
        lambda lines: lines.zip_with_index(),
        lambda lines: lines.distinct(),
    ],
)
def test_position_raises_where_the_input_record_is_unknown(lines, apply_operator):
    assert "zmr.position()" in get_failure(apply_operator(lines).map(lambda _: zmr.position())).message


def test_position_is_exact_before_operators_that_read_ahead(lines):
    offsets = lines.map(lambda line: (len(line), zmr.position().offset)).join(zmr.from_items([(4, None)]))
    batches = offsets.map_batches(list, batch_size=7, batch_format="list").map_partitions(iter)

    records = batches.map(lambda record: record[1][0]).sort_by().collect(sequential=True)

    assert records == list(range(0, 25_000, 5))


def test_position_works_in_sampled_sort(lines, tmp_path):
    offsets = lines.map(lambda _: -zmr.position().offset).sort_by()

    report = offsets.write_jsonl(tmp_path / "out", reducers=2, slots=1)

    assert min(file.size for file in report.files) > 5000


def test_position_in_later_stage_of_a_job_is_unique(tmp_path):
    job = zmr.Job(map=lambda _: [(number, None) for number in range(10_000)], reduce=lambda key, _: [key])
    job = job.then(map=lambda _: [zmr.position()], reducers=0, write="zmr")

    zmr.run(job, input=write_file(tmp_path / "in.txt", "x\n"), output=tmp_path / "out", sequential=True)

    assert len(set(zmr.read(tmp_path / "out"))) == 10_000


def test_zero_reducers_names_the_operator_that_shuffles():
    assert re.match(f"reducers=0 .* group_by_key {LOCATION}", get_failure(PAIRS.group_by_key(), reducers=0).message)


def test_unknown_option_lists_the_options_of_the_method():
    with pytest.raises(zmr.UsageError, match=f"read_text {LOCATION} has no option 'encodng'. Its options .*encoding"):
        zmr.read_text("in.txt", encodng="latin-1")
    with pytest.raises(zmr.UsageError, match=f"write_jsonl {LOCATION} has no option 'compresion'.*compression"):
        NUMBERS.write_jsonl("out", compresion="gzip")


def test_reduce_refuses_a_function_whose_result_depends_on_the_partitions():
    numbers = zmr.from_items([9, 5, 2, 1]).repartition(2)

    with pytest.raises(zmr.UsageError, match=r"reduce at test_dataset_errors.py:\d+ must not depend"):
        numbers.reduce(lambda left, right: left - right, sequential=True)
