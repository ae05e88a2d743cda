"""End-to-end guarantees: deterministic output, Python key semantics, unchanged values and atomic commit."""

import dataclasses
import datetime
import json
import os
import pickle
import shutil
import zlib
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import zmr
from tests.support.cluster import read_part_files, run_zmr, write_file
from tests.support.oracle import group_pairs

SCALARS = (
    st.none()
    | st.booleans()
    | st.integers(-3, 3)
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text("abé\0", max_size=3)
    | st.binary(max_size=2)
    | st.dates()
)
KEYS = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3).map(tuple), max_leaves=4)
VALUES = st.recursive(
    SCALARS | st.datetimes() | st.decimals(allow_nan=False) | st.frozensets(st.integers(0, 5)),
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(st.integers(0, 3), inner),
    max_leaves=4,
)
LAYOUT_OPTIONS = st.fixed_dictionaries(
    {"split_size": st.sampled_from([150, 700, "64MB"]), "memory": st.sampled_from(["50KB", "512MB"])}
)


@st.composite
def draw_pair_files(draw):
    key_pool = draw(st.lists(KEYS, min_size=1, max_size=8))
    return draw(st.lists(st.lists(st.tuples(st.sampled_from(key_pool), VALUES), max_size=15), min_size=1, max_size=3))


def write_pair_files(files, directory):
    """Write each list of pairs in `files` as a file of hex-encoded pickles, and return `directory`."""
    directory.mkdir()
    for index, pairs in enumerate(files):
        (directory / f"{index}.txt").write_text("".join(pickle.dumps(pair).hex() + "\n" for pair in pairs))
    return directory


@pytest.fixture(scope="module")
def remote(healthy_cluster):
    with zmr.Cluster(**healthy_cluster.connection_options) as cluster:
        yield cluster


@settings(max_examples=30, phases=[Phase.generate])
@given(
    draw_pair_files(),
    st.integers(1, 4),
    st.lists(LAYOUT_OPTIONS, min_size=3, max_size=3),
    st.sampled_from(["zmr", "lines"]),
)
def test_all_execution_modes_write_identical_bytes_that_match_the_oracle(
    tmp_path_factory, embedded_cluster, remote, files, reducers, layout_options, write
):
    directory = tmp_path_factory.mktemp("job")
    format_group = repr if write == "lines" else lambda group: group
    job = zmr.Job(
        map=lambda line: [pickle.loads(bytes.fromhex(line))],
        reduce=lambda key, values: [format_group((key, list(values)))],
        reducers=reducers,
        write=write,
    )
    input_path = write_pair_files(files, directory / "in")

    embedded_cluster.run(job, input=input_path, output=directory / "embedded", **layout_options[0])
    report = remote.run(job, input=input_path, output=directory / "remote", **layout_options[1])
    zmr.run(job, input=input_path, output=directory / "sequential", sequential=True, **layout_options[2])

    part_files = read_part_files(directory / "remote")
    assert part_files == read_part_files(directory / "embedded") == read_part_files(directory / "sequential")
    assert sorted(os.listdir(directory / "remote")) == ["_SUCCESS", *part_files] and len(part_files) == reducers
    assert [(file.name, file.size, file.checksum) for file in report.files] == [
        (name, len(content), f"crc32:{zlib.crc32(content):08x}") for name, content in part_files.items()
    ]
    expected = [repr(group) for group in group_pairs(pair for pairs in files for pair in pairs)]
    records = [record if write == "lines" else repr(record) for record in zmr.read(directory / "remote")]
    assert sorted(records) == sorted(expected)
    ranks = [expected.index(record) for record in records]
    assert sum(later < earlier for earlier, later in pairwise(ranks)) < reducers
    assert report.counters.get("zmr.input_records", 0) == sum(map(len, files))


@settings(max_examples=10, phases=[Phase.generate])
@given(draw_pair_files(), LAYOUT_OPTIONS, LAYOUT_OPTIONS)
def test_key_order_is_preserved_across_stages_and_range_partitions(
    tmp_path_factory, embedded_cluster, remote, files, embedded_options, remote_options
):
    directory = tmp_path_factory.mktemp("job")
    job = zmr.Job(map=lambda line: [pickle.loads(bytes.fromhex(line))], reducers=0)
    job = job.then(partition="range", reducers=3, write="zmr")
    input_path = write_pair_files(files, directory / "in")

    embedded_cluster.run(job, input=input_path, output=directory / "embedded", **embedded_options)
    remote.run(job, input=input_path, output=directory / "remote", **remote_options)

    expected = [
        (key, value) for key, values in group_pairs(pair for pairs in files for pair in pairs) for value in values
    ]
    assert repr(list(zmr.read(directory / "embedded"))) == repr(list(zmr.read(directory / "remote"))) == repr(expected)


@settings(max_examples=10, phases=[Phase.generate])
@given(
    st.lists(st.tuples(st.sampled_from(["succeed", "fail"]), st.integers(1, 4), st.booleans()), min_size=2, max_size=4)
)
def test_output_directory_always_has_the_complete_output_of_the_last_successful_job(
    tmp_path_factory, embedded_cluster, history
):
    directory = tmp_path_factory.mktemp("job")
    input_path, output = write_file(directory / "in", "a\nb\nc\n"), directory / "out"
    committed_part_count, committed_records = 0, None
    for index, (outcome, reducers, overwrite) in enumerate(history):
        job = zmr.Job(map=lambda line: [({} if outcome == "fail" else line, index)], reducers=reducers)
        try:
            embedded_cluster.run(job, input=input_path, output=output, overwrite=overwrite)
        except zmr.JobFailed as failure:
            assert failure.report.failure.wrong_call == (committed_records is not None and not overwrite)
            assert outcome == "fail" or failure.report.failure.wrong_call
        else:
            assert outcome == "succeed" and (overwrite or committed_records is None)
            committed_part_count, committed_records = reducers, [[line, index] for line in "abc"]
        assert (output / "_SUCCESS").exists() == (committed_records is not None)
        assert len(list(output.glob("part-*"))) == committed_part_count
        assert committed_records is None or sorted(zmr.read(output)) == committed_records


def test_output_directory_that_is_the_input_is_rejected(tmp_path, embedded_cluster):
    input_path = write_file(tmp_path / "data/in", "a\n")
    (tmp_path / "link").symlink_to(input_path.parent)

    for output in (input_path.parent, tmp_path / "link"):
        with pytest.raises(zmr.JobFailed, match="input"):
            embedded_cluster.run(zmr.Job(reducers=0), input=input_path.parent, output=output, overwrite=True)

    assert os.listdir(input_path.parent) == ["in"]


def test_groups_and_set_order_do_not_depend_on_worker_hash_seeds(tmp_path, start_cluster):
    cluster = start_cluster(0)
    for seed in ("1", "2"):
        cluster.add_worker(environment={"PYTHONHASHSEED": seed})
    job = write_file(
        tmp_path / "job.py",
        """
        import zmr

        job = zmr.Job(
            map=lambda line: [("foo", line), (None, line), (("a", None), line)],
            reduce=lambda key, lines: [(key, len(lines), list(set(lines)))],
        )
        """,
    )
    options = {"input": write_file(tmp_path / "in", "".join(f"{index:02}\n" for index in range(20))), "reducers": 7}

    report = cluster.submit_job(job, output=tmp_path / "out", split_size="3B", **options).report
    run_zmr(
        "submit", job, output=tmp_path / "sequential", sequential=True, environment={"PYTHONHASHSEED": "3"}, **options
    )

    assert report["maps"] == 20 and len({event["worker"] for event in cluster.list_completed_tasks("map-")}) == 2
    assert [count for _, count, _ in zmr.read(tmp_path / "out")] == [20, 20, 20]
    assert read_part_files(tmp_path / "out") == read_part_files(tmp_path / "sequential")


@pytest.mark.parametrize("combine", [None, sum])
@pytest.mark.parametrize("memory", ["1KB", "512MB"])
def test_equal_keys_form_one_group_across_maps(tmp_path, remote, combine, memory):
    equal_keys = [1, 1.0, True, np.int64(1), 0.0, -0.0]
    job = zmr.Job(
        map=lambda line: [(equal_keys[int(line)], 1)],
        combine=combine,
        reduce=lambda key, values: [repr((key, sum(values)))],
    )
    input_path = write_file(tmp_path / "in", "0\n1\n2\n3\n4\n5\n")

    remote.run(job, input=input_path, output=tmp_path / "out", split_size=2, reducers=3, memory=memory)

    assert sorted(zmr.read(tmp_path / "out")) == ["(0.0, 2)", "(1, 4)"]


def test_numeric_keys_are_sorted_in_python_order_in_every_mode(tmp_path, embedded_cluster, remote):
    job = zmr.Job(map=lambda line: [(json.loads(line), None)], reduce=lambda key, _: [key], reducers=1)
    options = {
        "input": write_file(tmp_path / "in", "10\n9\n-1\n2.5\n300\n"),
        "split_size": 3,
        "output": tmp_path / "out",
    }

    for run in (embedded_cluster.run, remote.run, lambda job, **options: zmr.run(job, sequential=True, **options)):
        run(job, **options)
        assert list(zmr.read(tmp_path / "out")) == [-1, 2.5, 9, 10, 300]
        shutil.rmtree(tmp_path / "out")


def test_values_of_any_type_and_size_are_unchanged_by_a_remote_fetch(tmp_path, remote):
    @dataclasses.dataclass
    class Point:
        x: int

    def make_samples():
        small_values = [
            (1, 2),
            [1, 2],
            {1: 2},
            2**100,
            "\udc80",
            {3},
            datetime.datetime(2020, 1, 2),
            Point(1),
            Path("a"),
        ]
        return [*small_values, bytes(range(256)) * (120 * 2**12)]

    def compare_values(key, values):
        yield [
            (value == sample, type(value) is type(sample)) for value, sample in zip(values, make_samples(), strict=True)
        ]

    job = zmr.Job(map=lambda line: ((int(line), value) for value in make_samples()), reduce=compare_values, reducers=3)
    for key in range(3):  # Until the key's reducer is on a different worker from its map task.
        report = remote.run(job, input=write_file(tmp_path / "in", f"{key}\n"), output=tmp_path / "out", overwrite=True)
        assert list(zmr.read(tmp_path / "out")) == [[[True, True]] * 10]
        if report.locality.shuffle_on_rack > 120 * 2**20:
            return
    pytest.fail("no value crossed the network")


def test_datetime_fold_is_preserved():
    repeated_time = datetime.datetime(2024, 10, 27, 2, 30, fold=1)

    [(_, value)] = zmr.evaluate(zmr.Job(), [(1, (repeated_time, [repeated_time.time()]))])

    assert (value[0].fold, value[1][0].fold) == (1, 1)


def test_empty_input_files_produce_a_committed_empty_output(tmp_path, embedded_cluster):
    input_paths = [write_file(tmp_path / name, "") for name in ("a.txt", "b.txt")]

    report = embedded_cluster.run("zmr.examples.word_count", input=input_paths, output=tmp_path / "out", reducers=2)

    assert report.state == "done" and list(read_part_files(tmp_path / "out").values()) == [b"", b""]
