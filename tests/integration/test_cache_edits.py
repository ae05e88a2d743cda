"""After any sequence of edits, a run with the cache has the records and the counters of a run without it."""

import random
import threading
from contextlib import contextmanager, nullcontext

import pytest

import zmr
from tests.support.cache import list_cache_files, list_logical_counters, prune_cache

COMMON_SOURCE = """
import functools, operator, os
import zmr
import helper

MODULUS = {modulus}

@functools.cache
def load_weights():
    return [int(word) for word in open({lookup_path!r}).read().split()]

def make_parser(offset):
    def parse_line(line):
        number = int(line)
        zmr.count("odd", number % 2)
        zmr.count(os.path.basename(zmr.position().path))
        yield number % MODULUS, helper.scale(number) + load_weights()[number % 3] + offset + {map_term}
    return parse_line

def replace_key(pair):
    zmr.count("total", pair[1])
    yield pair[0] % 3, pair[1] + int(os.environ.get("CACHE_TEST_BONUS", 0))

def format_total(key, total):
    return {{"key": key, "total": total * {last_factor}}}
"""
JOB_SOURCE = """
def job(offset: int, logs: str, output: str):
    first = zmr.Job(map=make_parser(offset), combine=sum)
    return first.then(map=replace_key, reduce=lambda key, values: [format_total(key, sum(values))])
"""
DATASET_SOURCE = """
def job(offset: int, logs: str, output: str):
    pairs = zmr.read_text(logs).flat_map(make_parser(offset))
    totals = pairs.reduce_by_key(operator.add).flat_map(replace_key).reduce_by_key(operator.add)
    joined = zmr.read_text(logs).map(lambda line: (int(line) % 3, int(line))).join(totals)
    return [joined.map(lambda row: format_total(row[1][0], row[1][1])).write_jsonl(output, lazy=True)]
"""


class Project:
    """A job file with a helper, a lookup file and input files. Each `edit_*` method changes one of them."""

    def __init__(self, directory, job_source, generator, monkeypatch):
        self.directory, self._job_source = directory, job_source
        self._generator, self._monkeypatch = generator, monkeypatch
        self.cache_directory, self._logs = directory / "cache", directory / "logs"
        self._values = {"modulus": 7, "map_term": 0, "last_factor": 1, "offset": 0}
        self.should_prune = False
        self._logs.mkdir()
        for edit in (self.edit_helper, self.edit_lookup_file, *[self.edit_by_adding_input] * 3):
            edit()

    def _draw_number(self):
        return self._generator.randrange(2, 1000)

    def _choose_input(self):
        return self._generator.choice(sorted(self._logs.iterdir()))

    def _write_input(self, path):
        path.write_text("".join(f"{self._draw_number():03}\n" for _ in range(20)))

    def edit_map_function(self):
        self._values["map_term"] = self._draw_number()

    def edit_last_function(self):
        self._values["last_factor"] = self._draw_number()

    def edit_global_value(self):
        self._values["modulus"] = 3 + self._draw_number() % 9

    def edit_captured_parameter(self):
        self._values["offset"] = self._draw_number()

    def edit_helper(self):
        (self.directory / "helper.py").write_text(f"def scale(number):\n    return number * {self._draw_number()}\n")

    def edit_lookup_file(self):
        (self.directory / "weights").write_text(" ".join(str(self._draw_number()) for _ in range(3)))

    def edit_variable(self):
        self._monkeypatch.setenv("CACHE_TEST_BONUS", str(self._draw_number()))

    def edit_by_adding_input(self):
        self._write_input(self._logs / f"{self._generator.random()}.txt")

    def edit_by_changing_input(self):
        self._write_input(self._choose_input())

    def edit_by_renaming_input(self):
        self._choose_input().rename(self._logs / f"{self._generator.random()}.txt")

    def edit_by_removing_input(self):
        self._choose_input().unlink()

    def edit_by_corrupting_entries(self):
        for path in list_cache_files(self.cache_directory):
            if self._generator.random() < 0.4 and (data := bytearray(path.read_bytes())):
                data[self._generator.randrange(len(data))] ^= 1
                path.write_bytes(data)

    def edit_by_pruning(self):
        self.should_prune = True

    def run_job(self, cluster, **options):
        source = COMMON_SOURCE.format(lookup_path=str(self.directory / "weights"), **self._values)
        (self.directory / "job.py").write_text(source + self._job_source)
        paths = {"input": self._logs, "output": self.directory / "out"}
        param = {"offset": str(self._values["offset"]), "logs": str(paths["input"]), "output": str(paths["output"])}
        options |= paths if self._job_source is JOB_SOURCE else {}
        return cluster.run(self.directory / "job.py", param=param, overwrite=True, **options)

    def read_result(self, report):
        return list(zmr.read(self.directory / "out")), list_logical_counters(report)


@contextmanager
def prune_repeatedly(cache_directory):
    has_ended, errors = threading.Event(), []

    def prune_until_end():
        try:
            while not has_ended.wait(0.05):
                prune_cache(cache_directory)
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=prune_until_end)
    thread.start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()
    assert errors == []


@pytest.mark.parametrize(("job_source", "seed"), [(JOB_SOURCE, 1), (DATASET_SOURCE, 2)], ids=["job", "dataset"])
def test_cached_result_equals_uncached_result_after_each_edit(
    embedded_cluster, tmp_path, monkeypatch, job_source, seed
):
    generator = random.Random(seed)
    project = Project(tmp_path, job_source, generator, monkeypatch)
    edit_names = [name for name in vars(Project) if name.startswith("edit_")]
    generator.shuffle(edit_names)
    project.run_job(embedded_cluster, cache_directory=project.cache_directory)
    reused_count = 0

    for name in edit_names:
        project.should_prune = False
        getattr(project, name)()
        with prune_repeatedly(project.cache_directory) if project.should_prune else nullcontext():
            report = project.run_job(embedded_cluster, cache_directory=project.cache_directory)
        cached_result = project.read_result(report)

        assert cached_result == project.read_result(project.run_job(embedded_cluster)), name
        assert cached_result[0]
        reused_count += any(step.maps.reused for step in report.steps)
    assert reused_count >= 4
