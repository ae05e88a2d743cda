"""Memory and open files are bounded for large and skewed jobs, and skew is reported."""

import gzip
import json

import pytest

import zmr
from tests.support.cluster import run_zmr, write_file

OVERHEAD_BYTES = 130_000_000
"""The memory that Python, NumPy and Arrow use without any data."""
JOB_PREAMBLE = """
    import random, resource, zmr

    def get_peak_bytes():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
"""


def test_five_million_values_of_one_key_respect_the_memory_limit(tmp_path):
    source = f"""{JOB_PREAMBLE}
    def emit_million_values(line):
        for _ in range(1_000_000):
            yield "key", random.randbytes(50).hex()

    def measure_values(key, values):
        yield len(values), sum(map(len, values)), get_peak_bytes()

    job = zmr.Job(map=emit_million_values, reduce=measure_values)
    """
    options = {"input": write_file(tmp_path / "in", "x\n" * 5), "output": tmp_path / "out"}

    report = run_zmr(
        "submit", write_file(tmp_path / "job.py", source), memory="128MB", slots=1, json=True, **options
    ).report

    [(value_count, character_count, peak_bytes)] = zmr.read(tmp_path / "out")
    assert (value_count, character_count) == (5_000_000, 500_000_000)
    assert peak_bytes < 128_000_000 + OVERHEAD_BYTES
    assert report["counters"]["zmr.map_spills"] and report["counters"]["zmr.reduce_spills"]


def test_job_with_2000_maps_runs_with_256_file_descriptors(tmp_path, start_cluster):
    cluster = start_cluster(0, dead_after="30s")
    for _ in range(2):
        cluster.add_worker(prefix=["prlimit", "--nofile=256"])
    input_path = write_file(tmp_path / "in", "".join(f"{index % 10}\n" for index in range(2000)))

    report = cluster.submit_job(
        "zmr.examples.word_count", input=input_path, output=tmp_path / "out", split_size=2, reducers=1
    ).report

    assert report["maps"] == 2000
    assert (tmp_path / "out/part-00000.tsv").read_text() == "".join(f"{digit}\t200\n" for digit in range(10))


@pytest.mark.parametrize("file_name", ["events.jsonl", "events.jsonl.gz"])
def test_gigabyte_file_is_counted_exactly_in_bounded_memory(tmp_path, file_name):
    block = (json.dumps({"kind": "a", "text": "x" * 974}) + "\n").encode() * 10_000
    block, uncompressed_bytes = (gzip.compress(block) if file_name.endswith(".gz") else block), len(block)
    with open(tmp_path / file_name, "wb") as file:
        file.writelines([block] * 100)
    source = f"""{JOB_PREAMBLE}
    def count_events(events):
        yield "count", sum(1 for _ in events)
        yield "peak", get_peak_bytes()

    def aggregate_values(key, values):
        yield sum(values) if key == "count" else max(values)

    job = zmr.Job(read="jsonl", map_split=count_events, reduce=aggregate_values)
    """
    options = {"input": tmp_path / file_name, "output": tmp_path / "out", "reducers": 1}

    report = run_zmr("submit", write_file(tmp_path / "job.py", source), memory="256MB", json=True, **options).report

    (tmp_path / file_name).unlink()
    event_count, peak_bytes = zmr.read(tmp_path / "out")
    assert event_count == 1_000_000 and uncompressed_bytes * 100 >= 999_000_000
    assert peak_bytes < 256_000_000 + OVERHEAD_BYTES
    assert report["maps"] == 1 if file_name.endswith(".gz") else report["maps"] >= 16


def test_report_warns_about_a_skewed_key(tmp_path, embedded_cluster):
    job = zmr.Job(
        map=lambda line: [("hot", "x" * 1000)] * 300 + [(line, "x")],
        reduce=lambda key, values: [len(values)],
        reducers=4,
    )

    report = embedded_cluster.run(
        job, input=write_file(tmp_path / "in", "".join(f"{index}\n" for index in range(100))), output=tmp_path / "out"
    )

    assert (report.heaviest_keys[0].key, report.heaviest_keys[0].values) == ("'hot'", 30_000)
    assert max(report.steps[0].partition_bytes) > 25_000_000
    assert len(report.hints) == 1 and "'hot'" in report.hints[0]


def test_skew_is_measured_before_compression_and_traffic_after(tmp_path, embedded_cluster):
    def emit_skewed_pairs(line):
        return [("hot", "x" * 1000)] * 300 + [(f"{line}-{index}", "y" * 1000) for index in range(60)]

    input_path = write_file(tmp_path / "in", "".join(f"{index}\n" for index in range(100)))

    report = embedded_cluster.run(
        zmr.Job(map=emit_skewed_pairs, reduce=lambda key, values: [len(values)], reducers=4),
        input=input_path,
        output=tmp_path / "out",
    )

    assert report.counters["zmr.shuffle_bytes"] < 2_000_000
    assert report.locality.shuffle_on_worker == pytest.approx(report.counters["zmr.shuffle_bytes"], rel=0.1)
    assert max(report.steps[0].partition_bytes) > 25_000_000
    assert len(report.hints) == 1 and "'hot'" in report.hints[0]
