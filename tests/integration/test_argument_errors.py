"""A function with the wrong signature, or an option of the wrong type, is rejected before any job starts."""

import functools
import operator
import statistics
import subprocess
from pathlib import Path

import numpy as np
import pytest

import zmr
from tests.integration import WORD_COUNT
from tests.support.cluster import BIN_DIRECTORY, write_file
from zmr.protocol.keys import write_keys

JOIN = {"map": {"users": None, "orders": None}}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"map": lambda _, line: []}, "map(record)"),
        ({"map": {"users": lambda: None}}, "map(record)"),
        ({"map_split": lambda: None}, "map_split(records)"),
        ({"map_batch": lambda batch, size: []}, "map_batch(batch)"),
        ({"combine": lambda left, right: left + right}, "combine(values)"),
        ({"combine": operator.add}, "combine(values)"),
        ({"reduce": lambda values: []}, "reduce(key, values)"),
        ({"reduce": lambda key, values, *, scale: []}, "reduce(key, values)"),
        ({"reduce_batch": lambda key, table: []}, "reduce_batch(table)"),
        ({"sort_values": lambda left, right: left < right}, "sort_values(value)"),
        ({"partition": lambda key, count: 0}, "partition(key)"),
        (JOIN | {"reduce": lambda key, values: []}, "reduce(key, orders, users)"),
        (JOIN | {"reduce_batch": lambda table: []}, "reduce_batch(orders, users)"),
        ({"read": 5}, "read"),
        ({"write": ["csv"]}, "write"),
        ({"map": {"users": None, 1: None}}, "name"),
    ],
)
def test_job_rejects_a_field_and_names_the_expected_signature(fields, expected):
    with pytest.raises(zmr.UsageError) as error:
        zmr.Job(**fields)

    assert expected in str(error.value)


def test_job_accepts_builtins_partials_and_decorators_that_supply_arguments():
    def count_words(weight, line):
        return [(word, weight) for word in line.split()]

    decorated = functools.wraps(count_words)(lambda line: count_words(2, line))

    for function in (decorated, functools.partial(count_words, 2)):
        job = zmr.Job(map=function, combine=max, partition=str, sort_values=operator.neg)
        assert zmr.evaluate(job, ["a a"]) == [("a", 2)]
    assert zmr.evaluate(zmr.Job(map=str.split, reducers=0), ["a b"]) == ["a", "b"]


@pytest.mark.parametrize(
    "option",
    [
        {"input": [1, 2]},
        {"input": 5},
        {"input": {"users": 1}},
        {"output": {"a": "b"}},
        {"output": ["a"]},
        {"file": [None]},
        {"param": 5},
        {"env": [("A", "b")]},
        {"python": 3.14},
        {"reducers": "2"},
        {"slots": "2"},
        {"memory": None},
        {"task_timeout": [1]},
        {"skip_bad_records": None},
        {"master": ("localhost", 7070)},
        {"sequential": "no"},
    ],
    ids=str,
)
def test_run_rejects_an_option_of_the_wrong_type(tmp_path, option):
    [name] = option

    with pytest.raises(zmr.UsageError, match=f"^{name} must be"):
        zmr.run(zmr.Job(), **{"input": tmp_path / "in", "output": tmp_path / "out"} | option)


def test_run_requires_input(tmp_path):
    with pytest.raises(zmr.UsageError, match="input"):
        zmr.run(zmr.Job(), output=tmp_path / "out")


def test_run_accepts_an_iterator_of_paths_and_numpy_integers(tmp_path, embedded_cluster):
    directory = write_file(tmp_path / "in/a.txt", "a\n").parent
    job = zmr.Job(map=lambda line: [(line, 1)])

    embedded_cluster.run(job, input=Path(directory).glob("*.txt"), output=tmp_path / "out", reducers=np.int64(2))

    assert list(zmr.read(tmp_path / "out")) == [["a", 1]]


def test_cluster_run_rejects_an_option_of_the_wrong_type(tmp_path, embedded_cluster):
    with pytest.raises(zmr.UsageError, match="overwrite"):
        embedded_cluster.run(zmr.Job(), input=tmp_path / "in", output=tmp_path / "out", overwrite="yes")


@pytest.mark.parametrize(
    ("create_job", "message"),
    [
        (lambda: zmr.Job(map="words"), "map must be a function"),
        (lambda: zmr.Job(map=str, map_split=str), "either map or map_split"),
        (lambda: zmr.Job(reducers=0, reduce=str), "map-only"),
        (lambda: zmr.Job(reducers=-1), "reducers.*-1"),
        (lambda: zmr.Job(partition="sorted"), "'hash', 'range'"),
        (lambda: zmr.Job(write="csv").then(), "last stage"),
        (lambda: zmr.Job().then(read="csv"), "first stage"),
        (lambda: zmr.Job(map={"a-b": str}), "Python name"),
    ],
)
def test_job_constructor_rejects_inconsistent_fields(create_job, message):
    with pytest.raises(zmr.UsageError, match=message):
        create_job()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("zmr submit job.py --input a b --output out", "quote a glob"),
        ("zmr-worker --key worker.key", "--master is required"),
        ("zmr-worker --key worker.key --master 127.0.0.1:1 --advertise 127.0.0.1:2", "advertise takes a host"),
        ("zmr status --key client.key --master tcp://127.0.0.1:1", "write it as HOST:PORT"),
    ],
)
def test_invalid_command_line_reports_the_correct_usage(tmp_path, command, message):
    write_keys(tmp_path)
    program, *arguments = command.split()

    result = subprocess.run([BIN_DIRECTORY / program, *arguments], cwd=tmp_path, capture_output=True, text=True)

    assert result.returncode == 2 and message in result.stderr


def test_unknown_option_is_a_usage_error(embedded_cluster, paths):
    for run_job in (zmr.run, embedded_cluster.run):
        with pytest.raises(zmr.UsageError, match="no option 'reducer'"):
            run_job(WORD_COUNT, reducer=1, **paths)


@pytest.mark.parametrize("combine", [len, list, set, statistics.mean, np.mean, np.median])
def test_combiner_that_cannot_combine_its_results_is_rejected(combine):
    with pytest.raises(zmr.UsageError, match="its own results"):
        zmr.Job(combine=combine)
