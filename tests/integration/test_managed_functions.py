"""Classes and `async def` as functions, `batch_size`, and skipping inside batches."""

import asyncio
import os
import threading
from collections import Counter

import pytest

import zmr
from tests.support.cluster import wait_until


def define_model(log_directory):
    """Return a class that logs its construction and closing in a file for each process."""

    class Model:
        def __init__(self):
            self.thread_id = threading.get_ident()
            self.log_event("constructed")

        def __call__(self, argument):
            assert threading.get_ident() == self.thread_id
            return [number * 2 for number in argument] if isinstance(argument, list) else argument * 2

        def close(self):
            assert threading.get_ident() == self.thread_id
            self.log_event("closed")

        def log_event(self, event):
            with open(f"{log_directory}/{os.getpid()}", "a") as file:
                print(event, file=file)

    return Model


async def parse_number(text):
    zmr.count("calls")
    await asyncio.sleep(0.001 * (len(text) % 3))
    return int(text)


@pytest.mark.parametrize("sequential", [False, True])
@pytest.mark.parametrize("takes_batches", [False, True])
def test_class_is_constructed_and_closed_once_in_each_process(embedded_cluster, tmp_path, takes_batches, sequential):
    numbers, model = zmr.from_items(range(100)), define_model(str(tmp_path))
    doubled = numbers.map_batches(model, batch_size=7, batch_format="list") if takes_batches else numbers.map(model)

    assert doubled.collect(split_size=30, sequential=sequential) == list(range(0, 200, 2))

    wait_until(lambda: {path.read_text() for path in tmp_path.iterdir()} == {"constructed\nclosed\n"})
    assert len(list(tmp_path.iterdir())) < 8, "processes run several of the tasks"


def test_class_without_call_method_converts_records():
    assert zmr.from_items(["1"]).map(int).map(float).collect(sequential=True) == [1.0]


def test_constructor_error_is_not_attributed_to_a_record():
    class Model:
        def __init__(self):
            raise OSError("no weights")

        def __call__(self, record):
            return record

    with pytest.raises(zmr.JobFailed, match=r"no weights.*constructing .*Model") as failure:
        zmr.from_items([1]).map(Model).collect(sequential=True, skip_bad_records=5)

    assert not failure.value.report.skipped


def test_construction_may_exceed_the_task_timeout(embedded_cluster):
    class Model:
        def __init__(self):
            threading.Event().wait(2)

        def __call__(self, record):
            return record

    assert zmr.from_items([1]).map(Model).collect(task_timeout="1s") == [1]


def test_class_that_needs_arguments_is_refused():
    class Model:
        def __init__(self, path): ...
        def __call__(self, record): ...

    with pytest.raises(zmr.UsageError, match=r"constructs Model.*'path'"):
        zmr.from_items([1]).map(Model)
    with pytest.raises(zmr.UsageError, match=r"constructs Model.*'path'"):
        zmr.Job(map=Model)


def test_async_calls_reach_their_limit_and_keep_the_order():
    class Client:
        def __init__(self):
            self.barrier, self.running_count = asyncio.Barrier(5), 0

        async def __call__(self, number):
            self.running_count += 1
            observed_count = self.running_count
            await self.barrier.wait()
            await asyncio.sleep(0.001 * (number % 3))
            self.running_count -= 1
            return number, observed_count

    # The second operator's input is a stream, and the first's crosses a block boundary.
    numbers = zmr.from_items(range(1050)).repartition(1).map(str).map(parse_number)
    outputs = numbers.map(Client, max_concurrent_calls=5).collect(sequential=True)

    assert [number for number, _ in outputs] == list(range(1050))
    assert max(observed_count for _, observed_count in outputs) == 5


def test_each_operator_takes_async_functions():
    async def repeat_twice(number):
        yield number
        yield number

    async def is_odd(number):
        return number % 2

    async def add_one(numbers):
        return [number + 1 for number in numbers]

    pairs = zmr.from_items([("a", "1"), ("b", "2"), ("c", "3")]).map_values(parse_number)
    numbers = pairs.values().filter(is_odd).flat_map(repeat_twice)

    assert numbers.map_batches(add_one, batch_size=3, batch_format="list").collect(sequential=True) == [2, 2, 4, 4]


def test_async_failure_names_its_line_and_is_skipped_with_its_counts(tmp_path):
    (path := tmp_path / "numbers.txt").write_text("1\n22\nx\n4\n")
    numbers = zmr.read_text(path).map(parse_number)

    with pytest.raises(zmr.JobFailed, match=r"numbers.txt, line 3: ValueError.*map\(parse_number\)"):
        numbers.collect(sequential=True)
    report = numbers.write_jsonl(tmp_path / "output", skip_bad_records=1, sequential=True)

    assert list(zmr.read(report.output)) == [1, 22, 4]
    assert (report.counters["calls"], report.skipped[0].record) == (3, "'x'")


def test_async_call_that_hangs_is_skipped(embedded_cluster):
    async def wait_on_two(number):
        if number == 2:
            await asyncio.Event().wait()
        return number

    numbers = zmr.from_items(range(4)).repartition(1).map(wait_on_two)

    assert numbers.collect(task_timeout="1s", skip_bad_records=1) == [0, 1, 3]


def test_job_takes_classes_and_async_functions():
    async def emit_pair(text):
        yield await parse_number(text) % 2, 1

    class Reducer:
        def __call__(self, key, values):
            yield key, len(values)

    job = zmr.Job(map=emit_pair, max_concurrent_calls=2, reduce=Reducer)

    assert zmr.evaluate(job, ["1", "2", "3"]) == [(0, 1), (1, 2)]


def test_job_batches_have_batch_size_records():
    job = zmr.Job(map_batch=lambda batch: {"length": [len(batch)]}, batch_size=4, reducers=0)

    assert Counter(row["length"] for row in zmr.evaluate(job, range(10))) == {4: 2, 2: 1}


@pytest.mark.parametrize("is_class", [False, True])
def test_only_the_bad_records_of_a_batch_are_skipped(tmp_path, is_class):
    def parse_in_place(rows):
        for row in rows:
            zmr.count("rows")
            row["value"] = int(row["value"].strip())
        return rows

    class Parser:
        def __call__(self, rows):
            return parse_in_place(rows)

    rows = zmr.from_items({"value": text} for text in ["0", "1", "x", "3", "4", "5", "y"]).repartition(1)
    parsed = rows.map_batches(Parser if is_class else parse_in_place, batch_size=4, batch_format="list")
    report = parsed.write_jsonl(tmp_path / "output", skip_bad_records=2, sequential=True)

    assert [row["value"] for row in zmr.read(report.output)] == [0, 1, 3, 4, 5]
    assert [skipped.record for skipped in report.skipped] == ["{'value': 'x'}", "{'value': 'y'}"]
    assert report.counters["rows"] == 5
