"""Error attribution, skipping, replay and progress in the record loop."""

import os
import resource
import sys
from contextlib import suppress

import pytest

import zmr
from tests.support.stage_harness import CorruptRecord, ListReader, ListSink, run_stage
from zmr import Job, spill
from zmr.errors import CorruptMapOutputError, FatalError, WorkerEnvironmentError, ZmrError
from zmr.executor.error_classification import RecordError
from zmr.model.tasks import BadRecord
from zmr.progress import ProgressTracker

INTEGERS = list(range(300))
LOOP_OPTIONS = [{}, {"track_records": True}]


def map_and_fail_on_142(value):
    zmr.count("calls")
    yield value, 1
    if value == 142:
        raise ValueError("invalid record")


def reduce_and_fail_on_142(key, values):
    return map_and_fail_on_142(key)


def emit_pair(value):
    yield value, 1


FAILING_JOBS = [
    (Job(map=map_and_fail_on_142), "in, record 142"),
    (Job(map=map_and_fail_on_142, reducers=0), "in, record 142"),
    (Job(map=emit_pair, reduce=reduce_and_fail_on_142), "key 142"),
]


@pytest.mark.parametrize("options", LOOP_OPTIONS)
@pytest.mark.parametrize(("job", "location"), FAILING_JOBS)
def test_exception_is_attributed_to_its_record(job, location, options):
    with pytest.raises(RecordError) as failure:
        run_stage(job, INTEGERS, **options)

    assert failure.value.record == BadRecord((0, 142), location, "ValueError: invalid record")
    assert isinstance(failure.value.__cause__, ValueError)
    assert not failure.value.fatal


@pytest.mark.parametrize(("job", "location"), FAILING_JOBS)
def test_skipped_record_contributes_no_output_and_no_counters(job, location):
    output = run_stage(job, INTEGERS, max_skipped_records=1)

    assert output.records == [(value, 1) for value in INTEGERS if value != 142]
    assert (output.counters["calls"], output.counters["zmr.skipped_records"]) == (299, 1)
    assert [(skipped.where, skipped.record, skipped.cause) for skipped in output.skipped] == [
        (location, "142", "ValueError: invalid record")
    ]


@pytest.mark.parametrize("function", [lambda _: next(iter(())), lambda _: sys.exit(0)])
def test_stop_iteration_and_system_exit_fail_the_record(function):
    with pytest.raises(RecordError, match="record 0"):
        run_stage(Job(map=function), INTEGERS)


def test_retry_receives_an_unmodified_record():
    failures = [OSError("transient")]

    def fail_once(record):
        yield record.pop("key"), 1
        if failures:
            raise failures.pop()

    output = run_stage(Job(map=fail_once), [{"key": "a"}], max_skipped_records=1)

    assert (output.records, output.skipped) == ([("a", 1)], [])


def test_large_output_of_a_failed_record_is_rolled_back():
    def emit_many_pairs(record):
        yield from ((record, value) for value in range(10_000))
        assert record != "bad"

    output = run_stage(
        Job(map=emit_many_pairs, combine=max), ["bad", "good"], max_skipped_records=1, memory_bytes=200_000
    )

    assert output.records == [("good", 9999)]


def test_exceeding_the_skip_limit_is_fatal():
    with pytest.raises(RecordError, match=r"record 2: .*--skip-bad-records 2") as failure:
        run_stage(Job(), [([], 0), CorruptRecord("?"), "scalar"], max_skipped_records=2)

    assert failure.value.fatal


@pytest.mark.parametrize(
    "map_field",
    [
        {"map": emit_pair},
        {"map_split": lambda records: ((record, 1) for record in records)},
        {"map_batch": lambda batch: {"key": batch["record"], "value": [1] * len(batch)}},
    ],
)
def test_undecodable_record_fails_or_is_skipped(map_field):
    records = [1, CorruptRecord("?"), 2]
    with pytest.raises(RecordError, match="record 1: ValueError: undecodable"):
        run_stage(Job(**map_field), records)

    output = run_stage(Job(**map_field), records, max_skipped_records=1)

    assert output.records == [(1, 1), (2, 1)]
    assert [skipped.record for skipped in output.skipped] == ["'?'"]


def test_record_in_records_to_skip_is_not_processed():
    output = run_stage(
        Job(map=map_and_fail_on_142, reducers=0),
        INTEGERS,
        records_to_skip=(BadRecord((0, 142), "location", "SIGSEGV"),),
        max_skipped_records=1,
    )

    assert len(output.records) == 299
    assert [(skipped.record, skipped.cause) for skipped in output.skipped] == [("142", "SIGSEGV")]


def test_replay_processes_only_one_record():
    assert run_stage(Job(map=map_and_fail_on_142, reducers=0), INTEGERS, replay_record_id=(0, 143)).records == [
        (143, 1)
    ]


def test_current_record_is_tracked_only_while_user_code_runs():
    progress, records_seen_by_sink = ProgressTracker(), []

    class RecordingSink(ListSink):
        def write_records(self, records):
            super().write_records(
                records_seen_by_sink.append(progress.get_current_record()) or record for record in records
            )

    job = Job(map=lambda _: [progress.get_current_record().record_id], reducers=0)
    output = run_stage(job, INTEGERS, track_records=True, progress=progress, make_sink=RecordingSink)

    assert output.records == [(0, value) for value in INTEGERS]
    assert set(records_seen_by_sink) == {None}


def test_each_record_and_key_counts_as_progress():
    progress = ProgressTracker()

    def emit_progress_count(key, values=None):
        progress.poll_callback()
        yield progress.progress_count, 0

    assert len(
        set(run_stage(Job(map=emit_progress_count, reduce=emit_progress_count), INTEGERS, progress=progress).records)
    ) == len(INTEGERS)


def test_unbounded_output_of_one_record_does_not_count_as_progress():
    progress, progress_counts = ProgressTracker(), []

    def emit_many_pairs(_):
        for value in range(80_000):
            if value % 10_000 == 0:  # A stall is detected only after two chunks.
                progress.poll_callback()
                progress_counts.append(progress.progress_count)
            yield value % 9, 1

    run_stage(
        Job(map=emit_many_pairs, combine=lambda values: sum(values)), [0], progress=progress, memory_bytes=200_000
    )

    assert progress_counts[1] == progress_counts[-1]


def test_sink_error_is_attributed_to_its_key():
    class RejectingSink(ListSink):
        def write_records(self, records):
            if ("b", 1) in records:
                raise FatalError("unsupported record")

    for job in (Job(), Job(reduce=lambda key, values: [(key, values[0])])):
        with pytest.raises(RecordError, match="key 'b': unsupported record") as failure:
            run_stage(job, [("a", 1), ("b", 1), ("c", 1)], make_sink=RejectingSink)
        assert failure.value.fatal


@pytest.mark.parametrize(
    ("job", "expected_note"),
    [
        (Job(map=emit_pair, combine=lambda values: 1 / 0), "in combine, for key 0"),
        (Job(map=emit_pair, partition=lambda key: 1 / key), "in the partition function, for key 0"),
        (Job(map_split=lambda records: ((0, 1 / (record - 5)) for record in records)), "after reading in, record 5"),
        (Job(map=emit_pair, reduce_batch=lambda table: 1 / 0), "from key 0 to key 0"),
    ],
)
def test_error_without_a_single_record_is_not_skipped_and_notes_its_location(job, expected_note):
    with pytest.raises(ZeroDivisionError) as failure:
        run_stage(job, [0, 0] if job.map else INTEGERS, max_skipped_records=9, reducer_count=2)

    assert expected_note in failure.value.__notes__[0]


def suppress_errors(records):
    with suppress(Exception):
        for record in records:
            yield record, 1


@pytest.mark.parametrize("job", [Job(map=emit_pair), Job(map=emit_pair, reducers=0), Job(map_split=suppress_errors)])
@pytest.mark.parametrize("options", [{}, {"max_skipped_records": 9}])
def test_reader_error_is_not_attributed_to_a_record(job, options):
    class FailingReader(ListReader):
        def read_blocks(self, file_range, *, arrow=False):
            yield next(super().read_blocks(file_range))
            raise FatalError("the file changed")

    with pytest.raises(ZmrError) as failure:
        run_stage(job, INTEGERS, make_reader=FailingReader, **options)

    assert type(failure.value) is FatalError


@pytest.mark.parametrize("options", [{}, {"max_skipped_records": 9}])
def test_user_code_cannot_suppress_a_scratch_error(options, monkeypatch):
    def corrupt_spill(key, values):
        monkeypatch.setattr(spill, "crc32", lambda data, checksum=0: 0)
        yield from suppress_errors(values)

    with pytest.raises(WorkerEnvironmentError, match="checksum"):
        run_stage(Job(reduce=corrupt_spill), [(0, value) for value in range(5000)], memory_bytes=100_000, **options)


def test_spill_write_failure_is_a_worker_environment_error(tmp_path):
    with pytest.raises(WorkerEnvironmentError, match="scratch directory"):
        run_stage(
            Job(map=emit_pair),
            INTEGERS * 50,
            memory_bytes=100_000,
            scratch_directory=str(tmp_path / "missing"),
            max_skipped_records=9,
        )


def test_corrupt_region_error_has_the_map_index():
    job = Job(map=emit_pair, reduce=reduce_and_fail_on_142)

    def truncate_second_map_output(paths):
        os.truncate(paths[1], 40)

    with pytest.raises(CorruptMapOutputError) as failure:
        run_stage(job, INTEGERS, map_count=2, max_skipped_records=9, before_reduce=truncate_second_map_output)

    assert failure.value.map_index == 1


def test_reduce_of_2000_maps_opens_few_files():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 16, limits[1]))
    try:
        output = run_stage(
            Job(combine=sum), [(value % 3, 1) for value in range(6000)], map_count=2000, memory_bytes=100_000
        )
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)

    assert output.records == [(0, 2000), (1, 2000), (2, 2000)]
    assert output.counters["zmr.reduce_spills"]
