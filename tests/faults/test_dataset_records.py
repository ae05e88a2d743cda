"""Bad records at each position in a graph of datasets are skipped and replayed, and stragglers get backups."""

import os
import shlex
import time
from functools import partial

import pytest
from task_probes import inject_fault, log_call

import zmr
from tests.support.cluster import run_zmr, write_file

BAD_NUMBER = 7
NUMBERS = list(range(20))
PAIRS = [(number, None) for number in NUMBERS]
OPERATORS = {
    "flat_map": lambda numbers: numbers.flat_map(lambda number: [number]),
    "sort_by": lambda numbers: numbers.sort_by(),
    "distinct": lambda numbers: numbers.distinct(),
    "group_by_key": lambda numbers: numbers.key_by(abs).group_by_key().keys(),
    "broadcast_join": lambda numbers: numbers.key_by(abs).join(zmr.from_items(PAIRS)).keys(),
    "merge_join": lambda numbers: numbers.key_by(abs).join(zmr.from_items(PAIRS), broadcast=False).keys(),
    "map_partitions": lambda numbers: numbers.map_partitions(list),
    "map_batches": lambda numbers: numbers.map_batches(list, batch_size=3, batch_format="list"),
    "pipe": lambda numbers: numbers.map(str).pipe("cat").map(int),
    "zip_with_index": lambda numbers: numbers.zip_with_index().keys(),
}
"""Each retains the numbers of its input."""


def build_dataset(name, fault_before=None, fault_after=None):
    """Return the numbers after the operator `name`, with a fault for 3 before it and for `BAD_NUMBER` after it."""
    numbers = zmr.from_items(NUMBERS)
    numbers = numbers.map(partial(inject_fault, fault_before, 3)) if fault_before else numbers
    return OPERATORS[name](numbers).map(partial(inject_fault, fault_after, BAD_NUMBER))


def check_skipping(cluster, output, name, fault, **options):
    sink = build_dataset(name, fault, fault).write_jsonl(output, lazy=True)

    report = cluster.run(sink, skip_bad_records=2, **options)

    assert sorted(zmr.read(output)) == [number for number in NUMBERS if number not in (3, BAD_NUMBER)]
    assert report.counters["zmr.skipped_records"] == 2
    assert report.skipped[0].record == "3" and str(BAD_NUMBER) in report.skipped[1].record


@pytest.mark.parametrize("name", OPERATORS)
def test_raising_records_are_skipped_before_and_after_operator(embedded_cluster, tmp_path, name):
    check_skipping(embedded_cluster, tmp_path / "out", name, "raise")


@pytest.mark.parametrize("name", ["distinct", "merge_join", "broadcast_join", "map_partitions", "map_batches", "pipe"])
def test_crashing_records_are_skipped_before_and_after_operator(embedded_cluster, tmp_path, name):
    check_skipping(embedded_cluster, tmp_path / "out", name, "crash")


def test_hanging_records_are_skipped_before_and_after_a_shuffle(embedded_cluster, tmp_path):
    check_skipping(embedded_cluster, tmp_path / "out", "sort_by", "hang", task_timeout="1s")


@pytest.mark.parametrize("name", ["group_by_key", "broadcast_join", "merge_join", "map_partitions", "pipe"])
def test_record_after_operator_is_replayed(tmp_path, name):
    with pytest.raises(zmr.JobFailed) as error_info:
        build_dataset(name, fault_after="raise").write_jsonl(tmp_path / "out", sequential=True)

    result = run_zmr(*shlex.split(error_info.value.report.failure.replay)[1:], exit_status=1)

    assert "injected error" in result.stderr and f"on the record {BAD_NUMBER}" in result.stderr
    assert not result.stdout


def test_resume_reuses_stages_of_a_job_with_a_persisted_dataset(embedded_cluster, tmp_path):
    lines = zmr.read_text(write_file(tmp_path / "in.txt", "".join(f"{number}\n" for number in NUMBERS)))
    numbers = lines.map(int).map(partial(log_call, tmp_path / "calls")).distinct().persist()
    sink = numbers.map(partial(inject_fault, "raise", BAD_NUMBER)).write_jsonl(tmp_path / "out", lazy=True)
    with pytest.raises(zmr.JobFailed, match="resume=True"):
        embedded_cluster.run(sink)

    report = embedded_cluster.run(sink, resume=True, skip_bad_records=1)

    assert report.outputs[0].record_count == len(NUMBERS) - 1
    assert embedded_cluster.run(numbers.write_jsonl(tmp_path / "all", lazy=True)).outputs[0].record_count == 20
    assert (tmp_path / "calls").stat().st_size == 20


def test_straggler_after_a_join_gets_a_backup(healthy_cluster, tmp_path):
    marker = tmp_path / "first-attempt"

    def hang_once(number):
        if number == BAD_NUMBER and not os.path.exists(marker):
            marker.touch()
            time.sleep(600)
        return number

    numbers = OPERATORS["broadcast_join"](zmr.from_items(NUMBERS)).map(hang_once)

    report = numbers.write_jsonl(tmp_path / "out", **healthy_cluster.connection_options)

    assert list(zmr.read(tmp_path / "out")) == NUMBERS and report.steps[-1].maps.backups
