"""A record that an Arrow batch or a Parquet column cannot store is named, and can be skipped."""

import json

import pytest

import zmr
from tests.support.format_harness import read_blocks, save_file

CASES = [
    pytest.param({"a": 1}, {"a": False}, id="bool"),
    pytest.param({"a": "x"}, {"a": "\udc80"}, id="surrogate"),
    pytest.param({"a": {"b": [1]}}, {"a": {"b": ["x"]}}, id="nested"),
    pytest.param({"a": 0.5}, {"a": 2**60}, id="inexact"),
    pytest.param({"a": 1}, {"a": 2**70}, id="overflow"),
]


def save_records(tmp_path, records):
    return save_file(tmp_path, "".join(f"{json.dumps(record)}\n" for record in records))


@pytest.mark.parametrize(
    ("valid", "invalid"), [*CASES, ({"a": 1}, {"\udc80": 1}), ({"a": 1}, {"b": {"\udc80": 1}}), ({"a": 1}, 5)]
)
@pytest.mark.parametrize("index", [0, 2])
def test_batch_omits_the_least_common_type(tmp_path, valid, invalid, index):
    records = [valid] * 3
    records.insert(index, invalid)
    [block] = read_blocks("jsonl", save_records(tmp_path, records), arrow=True)
    assert block.to_batch().to_pylist() == [valid] * 3
    assert list(block.decode_errors) == [index]


@pytest.mark.parametrize(
    ("options", "valid", "invalid"),
    [
        ({"map_batch": lambda batch: batch}, {"a": 1}, {"a": False}),
        ({"write": zmr.Parquet(by="day")}, {"a": 1, "day": "x"}, {"a": False, "day": "x"}),
        ({"write": zmr.Parquet(schema={"a": "int8"})}, {"a": 127}, {"a": 128}),
        *(({"write": "parquet", "map": lambda record: [record]}, *case.values) for case in CASES),
    ],
)
def test_job_names_and_skips_the_record(tmp_path, options, valid, invalid):
    path = save_records(tmp_path, [valid] * 30 + [invalid] + [valid] * 9)
    job = zmr.Job(read="jsonl", reducers=0, **options)
    with pytest.raises(zmr.JobFailed, match="input, line 31"):
        zmr.run(job, input=path, output=tmp_path / "failed", sequential=True)

    report = zmr.run(job, input=path, output=tmp_path / "output", skip_bad_records=1, sequential=True)

    assert list(zmr.read(tmp_path / "output")) == [valid] * 39
    assert [record.where for record in report.skipped] == [f"{path}, line 31"]
    assert report.counters["zmr.output_records"] == 39


def test_reduce_output_is_named_by_its_key(embedded_cluster, tmp_path):
    job = zmr.Job(
        map=lambda line: [(int(line), 1)],
        reduce=lambda key, _: [{"a": "text" if key == 30 else key}],
        reducers=1,
        write="parquet",
    )
    path = save_records(tmp_path, range(40))
    with pytest.raises(zmr.JobFailed, match="key 30"):
        embedded_cluster.run(job, input=path, output=tmp_path / "failed")

    embedded_cluster.run(job, input=path, output=tmp_path / "output", skip_bad_records=1)

    assert len(list(zmr.read(tmp_path / "output"))) == 39
