"""A branching pipeline on real processes: failure, replay, resume and record limits."""

import re
import shlex
from collections import Counter

import pytest

import zmr
from tests.support.cluster import run_zmr

NUMBERS = range(40)


def build_sinks(directory):
    """Return two outputs of one shuffle. The second fails while the file `fail` exists, after the first is complete."""

    def parse_line(line):
        with open(directory / "calls", "a") as calls:
            calls.write(f"{line}\n")
        return int(line) % 4, int(line)

    def check_total(pair):
        if pair[0] == 3 and (directory / "fail").exists():
            raise ValueError("injected failure")
        return pair

    totals = zmr.read_text(directory / "in").map(parse_line).reduce_by_key(lambda left, right: left + right)
    counts = totals.map(lambda pair: (pair[0] % 2, 1)).reduce_by_key(lambda left, right: left + right)
    checked = totals.map(lambda pair: (pair[0] % 2, pair)).join(counts).values().keys().map(check_total)
    return [
        counts.write_jsonl(directory / "counts", lazy=True),
        checked.write_jsonl(directory / "checked", lazy=True),
    ]


@pytest.fixture
def failed_report(tmp_path, embedded_cluster):
    (tmp_path / "in").write_text("".join(f"{number}\n" for number in NUMBERS))
    (tmp_path / "fail").touch()
    with pytest.raises(zmr.JobFailed, match="injected failure") as failure:
        embedded_cluster.run(build_sinks(tmp_path))
    return failure.value.report


def count_calls_per_record(directory):
    return set(Counter((directory / "calls").read_text().split()).values())


def check_outputs(directory, keys=range(4)):
    assert sorted(zmr.read(directory / "counts")) == [[0, 2], [1, 2]]
    assert sorted(zmr.read(directory / "checked")) == [[key, sum(NUMBERS[key::4])] for key in keys]
    assert not list(directory.glob("*/_temporary"))


def test_resume_does_not_rerun_completed_stages(tmp_path, embedded_cluster, failed_report):
    (tmp_path / "fail").unlink()

    embedded_cluster.run(build_sinks(tmp_path), resume=True)

    check_outputs(tmp_path)
    assert count_calls_per_record(tmp_path) == {1}


def test_resume_reruns_stage_whose_intermediate_is_lost(tmp_path, embedded_cluster, failed_report):
    (tmp_path / "fail").unlink()
    next(tmp_path.glob("counts/_temporary/run-*/stage-0/*part-*")).unlink()

    embedded_cluster.run(build_sinks(tmp_path), resume=True)

    check_outputs(tmp_path)
    assert count_calls_per_record(tmp_path) == {2}


def test_record_of_a_later_stage_is_replayed_and_skipped(tmp_path, embedded_cluster, failed_report):
    _, *arguments = shlex.split(failed_report.failure.replay)
    assert re.fullmatch(r"(map|reduce)-[1-9]-\d+", arguments[2])
    assert "injected failure" in run_zmr(*arguments, exit_status=1).stderr

    report = embedded_cluster.run(build_sinks(tmp_path), resume=True, skip_bad_records=1)

    assert len(report.skipped) == 1
    check_outputs(tmp_path, range(3))


def test_limit_ignores_bad_record_in_a_split_that_it_does_not_need(tmp_path, embedded_cluster):
    (tmp_path / "in").write_text("001\n002\nbad\n004\n005\n006\n")
    numbers = zmr.read_text(tmp_path / "in").map(int)

    embedded_cluster.run([numbers.limit(2).write_jsonl(tmp_path / "two", lazy=True)], split_size=4)

    assert list(zmr.read(tmp_path / "two")) == [1, 2]
    with pytest.raises(zmr.JobFailed, match="'bad'"):
        embedded_cluster.run([numbers.limit(3).write_jsonl(tmp_path / "three", lazy=True)], split_size=4)
