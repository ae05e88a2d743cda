"""`zmr.run`, `zmr.Cluster` and `zmr.evaluate`, and the API that tasks call."""

import asyncio
import os
from functools import partial

import psutil
import pytest

import zmr
from tests.support.cluster import run_zmr, write_file


def test_run_works_inside_a_running_event_loop_and_leaves_no_process(tmp_path):
    async def run_cell():
        return zmr.run(zmr.Job(map=lambda line: [line.upper()], reducers=0), input=input_file, output=tmp_path / "out")

    input_file = write_file(tmp_path / "in", "a\nb\n")
    initial_children = psutil.Process().children()

    assert asyncio.run(run_cell()).state == "done"
    assert list(zmr.read(tmp_path / "out")) == ["A", "B"]
    assert set(psutil.Process().children()) <= set(initial_children)


def test_failure_is_raised_with_its_report_and_cluster_remains_usable(tmp_path, embedded_cluster):
    input_file = write_file(tmp_path / "in", "1\nx\n")

    with pytest.raises(zmr.JobFailed, match=r"in, line 2: ValueError") as failure:
        embedded_cluster.run(zmr.Job(map=lambda line: [(int(line), 1)]), input=input_file, output=tmp_path / "out")

    assert failure.value.report.state == "failed"
    with pytest.raises(zmr.UsageError, match="not finished"):
        zmr.read(tmp_path / "out")
    with pytest.raises(zmr.JobFailed, match="not finished"):
        embedded_cluster.run(zmr.Job(reducers=0), input=tmp_path / "out", output=tmp_path / "next")
    assert (
        embedded_cluster.run(zmr.Job(map=lambda line: [(line, 1)]), input=input_file, output=tmp_path / "out").state
        == "done"
    )


def test_chained_jobs_never_share_a_task_process(tmp_path, embedded_cluster):
    directory = write_file(tmp_path / "0/start.jsonl", "[1, []]\n").parent
    job = zmr.Job(read="jsonl", map=lambda record: [(record[0] * 2, [*record[1], os.getpid()])])
    for index in range(1, 5):
        embedded_cluster.run(job, input=directory, output=tmp_path / str(index))
        directory = tmp_path / str(index)

    [(value, pids)] = zmr.read(directory)
    assert value == 16 and len(set(pids)) == 4


def test_python_parameters_reach_a_job_file_unconverted(tmp_path, embedded_cluster):
    job = write_file(
        tmp_path / "job.py",
        """
        from __future__ import annotations
        import zmr

        def job(count, stop_words, label: str | None, separator: bytes, size: int) -> OnlyForTypeCheckers:
            return zmr.Job(map=lambda line: [(count, stop_words, label, separator, size)], reducers=0, write="zmr")
        """,
    )
    param = {"count": 3, "stop_words": {"the"}, "label": None, "separator": "abcd", "size": "7"}

    embedded_cluster.run(job, input=write_file(tmp_path / "in", "a\n"), output=tmp_path / "out", param=param)

    assert list(zmr.read(tmp_path / "out")) == [(3, {"the"}, None, b"abcd", 7)]


def test_scratch_directory_inside_the_input_is_not_read(tmp_path):
    directory = write_file(tmp_path / "in/a.txt", "a\n").parent

    zmr.run("zmr.examples.word_count", input=directory, output=tmp_path / "out", scratch=directory / "scratch")

    assert (tmp_path / "out/part-00000.tsv").read_text() == "a\t1\n"


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("sequential", [False, True])
def test_count_in_a_child_process_of_a_task_fails_the_job(tmp_path, embedded_cluster, sequential):
    def count_in_child_process(line):
        import multiprocessing

        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.map(zmr.count, ["lost"])

    run_job = partial(zmr.run, sequential=True) if sequential else embedded_cluster.run
    with pytest.raises(zmr.JobFailed, match="would be lost"):
        run_job(zmr.Job(map=count_in_child_process), input=write_file(tmp_path / "in", "a\n"), output=tmp_path / "out")


def test_position_returns_the_file_and_offset_of_each_record(tmp_path, embedded_cluster):
    input_file = write_file(tmp_path / "in", "ab\né\n\nz")

    embedded_cluster.run(
        zmr.Job(map=lambda _: [zmr.position()], reducers=0), input=input_file, output=tmp_path / "out", split_size=2
    )

    assert list(zmr.read(tmp_path / "out")) == [[str(input_file), offset] for offset in (0, 3, 6, 7)]


def build_join_job(parse_user_id):
    return zmr.Job(
        read={"users": "csv", "orders": "jsonl"},
        map={
            "users": lambda user: [(parse_user_id(user["id"]), user["name"])],
            "orders": lambda order: [(order["user"], order["quantity"])],
        },
        reduce=lambda key, users, orders: [(name, sum(orders)) for name in users],
    )


def test_join_takes_named_inputs_and_rejects_incompatible_key_types(tmp_path, embedded_cluster):
    users = write_file(tmp_path / "users.csv", "id,name\n42,Ada\n7,Bo\n")
    orders = write_file(tmp_path / "orders.jsonl", '{"user": 42, "quantity": 1}\n{"user": 42, "quantity": 2}\n')
    options = {"input": {"users": users, "orders": orders}, "output": tmp_path / "out", "overwrite": True}

    embedded_cluster.run(build_join_job(int), **options)

    assert list(zmr.read(tmp_path / "out")) == [["Bo", 0], ["Ada", 3]]
    with pytest.raises(zmr.JobFailed, match="orders has number keys, but users has str keys"):
        embedded_cluster.run(build_join_job(str), **options)
    with pytest.raises(zmr.JobFailed, match="orders"):
        embedded_cluster.run(build_join_job(int), **options | {"input": {"users": users}})


def test_evaluate_runs_stages_and_joins_on_records_in_memory():
    word_count = zmr.Job(map=lambda line: [(word, 1) for word in line.split()], combine=sum, reducers=3)
    job = word_count.then(map=lambda pair: [pair[::-1]], reduce=lambda count, words: [(count, {*words})], write="csv")

    assert zmr.evaluate(job, ["a b", "c a"]) == [(1, {"b", "c"}), (2, {"a"})]
    assert zmr.evaluate(job, []) == []
    assert zmr.evaluate(build_join_job(int), {"users": [{"id": "1", "name": "Ada"}], "orders": []}) == [("Ada", 0)]


def test_evaluate_runs_in_this_process_and_propagates_exceptions():
    received_records = []

    def emit_key(record):
        received_records.append(record)
        yield record["key"], 1

    with pytest.raises(KeyError, match="key"):
        zmr.evaluate(zmr.Job(map=emit_key), [{"key": 1}, {}])
    assert received_records == [{"key": 1}, {}]
    with pytest.raises(zmr.JobFailed, match="list"):
        zmr.evaluate(zmr.Job(map=emit_key), [{"key": []}])


def test_counters_exclude_map_calls_during_sampling(tmp_path):
    def count_call(line):
        zmr.count("calls")
        yield line, None

    (tmp_path / "in.txt").write_text("".join(f"{index}\n" for index in range(500)))
    job = zmr.Job(map=count_call, partition="range", reducers=3)

    assert zmr.run(job, input=tmp_path / "in.txt", output=tmp_path / "out", sequential=True).counters["calls"] == 500


def test_evaluate_accepts_a_function_that_returns_the_job():
    assert zmr.evaluate(lambda: zmr.Job(combine=sum), [("a", 1), ("a", 2)]) == [("a", 3)]


def test_slow_writer_that_makes_progress_does_not_time_out(tmp_path, paths):
    source = """
        import time, zmr
        class SlowWriter:
            extension = ".bin"
            def write(self, stream, records):
                for _ in range(40 if list(records) else 0):
                    stream.write(bytes(300_000))
                    time.sleep(0.1)
        job = zmr.Job(reducers=0, write=SlowWriter())
    """

    report = run_zmr("submit", write_file(tmp_path / "job.py", source), task_timeout="2s", json=True, **paths).report

    assert report["seconds"] > 4 and report["steps"][0]["maps"]["attempts"] == 1
