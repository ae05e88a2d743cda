"""What `cache_directory` reuses, what it must not reuse, and how it fails."""

import json
import operator
import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

import zmr
from tests.support.cache import list_cache_files, list_logical_counters, prune_cache
from tests.support.cluster import read_part_files, run_zmr, wait_until, write_file
from tests.support.store_fixtures import s3_client, s3_root  # noqa: F401

WORD_COUNT_SOURCE = """
import os, time, zmr
{prelude}

def split_line(line):
    with open({calls_path!r}, "a") as file:
        print(os.path.basename(zmr.position().path), file=file)
    for word in line.split():
        yield {key}, 1

def scale_count(pair):
    yield pair[0], {value}

job = zmr.Job(map=split_line, combine=sum).then(map=scale_count, combine=sum)
"""


class WordCount:
    """A job of two stages, whose map function logs the name of each file that it reads."""

    def __init__(self, directory, cluster):
        self.directory, self._cluster = directory, cluster
        self.logs, self.output, self.cache = directory / "logs", directory / "out", directory / "cache"
        for day in (1, 2):
            write_file(self.logs / f"{day}.txt", f"a b day{day}\n")
        self.write_job()

    def write_job(self, prelude="", key="word", value="pair[1]"):
        fields = {"prelude": prelude, "key": key, "value": value, "calls_path": str(self.directory / "calls")}
        self.path = self.directory / "job.py"
        self.path.write_text(WORD_COUNT_SOURCE.format(**fields))

    def run_job(self, **options):
        """Return the report, and set `mapped_files` and `counts`."""
        (self.directory / "calls").write_text("")
        defaults = {"input": self.logs, "output": self.output, "cache_directory": self.cache, "overwrite": True}
        report = self._cluster.run(self.path, **defaults | options)
        self.mapped_files = sorted((self.directory / "calls").read_text().split())
        self.counts = dict(zmr.read(report.output))
        return report


@pytest.fixture
def word_count(tmp_path, embedded_cluster):
    return WordCount(tmp_path, embedded_cluster)


def list_statuses(report):
    return [step.cache for step in report.steps]


def test_only_edited_stage_and_new_or_changed_files_run(word_count):
    first_report = word_count.run_job()
    first_parts = read_part_files(word_count.output)
    assert word_count.mapped_files == ["1.txt", "2.txt"]

    report = word_count.run_job()
    assert (list_statuses(report), word_count.mapped_files) == (["reused", "reused"], [])
    assert (read_part_files(word_count.output), report.counters) == (first_parts, first_report.counters)
    assert [step.maps.attempts + step.reducers.attempts for step in report.steps] == [0, 0]

    word_count.write_job(prelude="FACTOR = 10", value="pair[1] * FACTOR")
    assert list_statuses(word_count.run_job()) == ["reused", "the cache has no entry for its code and options"]
    assert word_count.counts == {"a": 20, "b": 20, "day1": 10, "day2": 10}

    write_file(word_count.logs / "0.txt", "a\n")
    write_file(word_count.logs / "2.txt", "c\n")
    report = word_count.run_job(reducers=3)
    assert (word_count.mapped_files, report.steps[0].maps.reused) == (["0.txt", "2.txt"], 1)
    assert word_count.counts == {"a": 20, "b": 10, "c": 10, "day1": 10}

    (word_count.logs / "0.txt").unlink()
    report = word_count.run_job(reducers=3)
    assert list_statuses(report) == ["its input is new or changed", "it reads stage 0, which is not reused"]
    assert (word_count.mapped_files, word_count.counts) == ([], {"a": 10, "b": 10, "c": 10, "day1": 10})


@pytest.mark.parametrize(
    ("prelude", "key"),
    [
        ("import string\nstring.digits = 'VALUE'\nimport string as other", "other.digits"),
        ("import string\ndef configure(text):\n    string.digits = text\nconfigure('VALUE')", "string.digits"),
        ("from helper_settings import TEXT\nimport string\nstring.digits = TEXT", "string.digits"),
        ("os.environ['CACHE_TEST_KEY'] = 'VALUE'", "os.environ['CACHE_TEST_KEY']"),
        ("HIDDEN = 'VALUE'", "globals()['HID' + 'DEN']"),
        ("import threading\nSTATE = threading.local()\nSTATE.key = 'VALUE'", "STATE.key"),
        (
            "class Key:\n    def get_text(self): return 'VALUE'\nimport pickle",
            "pickle.loads(b'cjob\\nKey\\n.')().get_text()",
        ),
    ],
    ids=[
        "library attribute",
        "setup function",
        "imported value",
        "variable",
        "reflection",
        "unpicklable",
        "unpickled class",
    ],
)
def test_edit_that_no_reference_shows_is_detected(word_count, prelude, key):
    for value in ("old", "new"):
        (word_count.directory / "helper_settings.py").write_text(f"TEXT = {value!r}")
        word_count.write_job(prelude.replace("VALUE", value), key)
        word_count.run_job()

        assert word_count.counts == {value: 6}


def test_lookup_file_that_process_read_in_earlier_task_counts_for_later_task(word_count, tmp_path):
    prelude = f"import functools\nload_key = functools.cache(lambda: open({str(tmp_path / 'key')!r}).read())"
    word_count.write_job(prelude, "load_key()")
    for day in range(3, 7):
        write_file(word_count.logs / f"{day}.txt", "a\n")
    for value in ("old", "new"):
        (tmp_path / "key").write_text(value)
        report = word_count.run_job()

    assert word_count.counts == {"new": 10}
    assert report.steps[0].cache == f"the file {tmp_path}/key changed"


def test_shipped_file_and_resume_check_cover_reused_stages(word_count, tmp_path):
    word_count.write_job(key=f"open('key').read() + open({str(tmp_path / 'suffix')!r}).read()")
    (tmp_path / "suffix").write_text("!")
    for value in ("old", "new", "new"):
        (tmp_path / "key").write_text(value)
        report = word_count.run_job(file=tmp_path / "key")
        assert word_count.counts == {f"{value}!": 6}
    assert list_statuses(report) == ["reused", "reused"]

    (tmp_path / "suffix").write_text("?")
    with pytest.raises(zmr.ZmrError, match="suffix"):
        word_count.run_job(file=tmp_path / "key", overwrite=False, resume=True)


def test_seeded_generator_gives_uncached_result_after_file_is_added(word_count):
    word_count.write_job("import random\nGENERATOR = random.Random(1)", "GENERATOR.randrange(10**9)")
    word_count.run_job()
    write_file(word_count.logs / "0.txt", "a\n")
    word_count.run_job()
    cached_counts = word_count.counts

    assert list_statuses(word_count.run_job()) == ["reused", "reused"]
    word_count.run_job(cache_directory="")
    assert word_count.counts == cached_counts


def test_consumer_of_recomputed_nondeterministic_stage_runs_again(word_count):
    word_count.write_job(key="os.urandom(8).hex()")
    word_count.run_job()
    word_count.write_job(key="os.urandom(8).hex()", value="pair[1] * 2")
    word_count.run_job()
    for path in list_cache_files(word_count.cache, "data/*"):
        path.unlink()
    word_count.write_job(key="os.urandom(8).hex()", value="pair[1] * 3")
    report = word_count.run_job()
    keys = set(word_count.counts)
    assert report.steps[0].cache == "its cache entry is corrupt"
    assert any("is missing or corrupt" in hint for hint in report.hints)

    word_count.write_job(key="os.urandom(8).hex()")
    assert word_count.run_job().steps[0].cache == "reused"
    assert word_count.counts == dict.fromkeys(keys, 1)


def test_file_with_skipped_record_is_not_reused(word_count):
    word_count.write_job(key="1 // (word != 'day2')")
    word_count.run_job(skip_bad_records=1)
    report = word_count.run_job(skip_bad_records=1)
    assert (set(word_count.mapped_files), report.counters["zmr.skipped_records"]) == ({"2.txt"}, 1)

    with pytest.raises(zmr.JobFailed, match="ZeroDivisionError"):
        word_count.run_job()


def test_failed_job_leaves_earlier_stage_in_cache_and_resumes_after_restoring_it(word_count, tmp_path):
    word_count.write_job(value=f"1 // os.path.exists({str(tmp_path / 'fixed')!r})")
    for _ in range(2):
        with pytest.raises(zmr.JobFailed) as failure:
            word_count.run_job()
    assert failure.value.report.steps[0].cache == "reused"

    (tmp_path / "fixed").touch()
    word_count.run_job(overwrite=False, resume=True, cache_directory="")
    assert (word_count.mapped_files, len(word_count.counts)) == ([], 4)


def test_prune_keeps_entries_of_running_job(word_count, tmp_path):
    gate = f"def wait_at_gate():\n    open({str(tmp_path / 'arrived')!r}, 'w').close()\n"
    gate += f"    while not os.path.exists({str(tmp_path / 'open')!r}):\n        time.sleep(0.02)\n    return 1"
    word_count.write_job(key="word.upper()")
    word_count.run_job()
    word_count.write_job(gate, value="wait_at_gate()")

    with ThreadPoolExecutor() as pool:
        future = pool.submit(word_count.run_job)
        try:
            wait_until((tmp_path / "arrived").exists)
            result = prune_cache(word_count.cache)
        finally:
            (tmp_path / "open").touch()
        future.result()

    assert (result.deleted_count, result.in_use_count) == (4, 3)
    assert list_statuses(word_count.run_job()) == ["reused", "reused"]


def test_unusable_cache_gives_hint_and_correct_result(word_count, tmp_path):
    (tmp_path / "file").touch()

    report = word_count.run_job(cache_directory=tmp_path / "file" / "cache")

    assert word_count.counts["a"] == 2
    assert [hint for hint in report.hints if hint.startswith(f"cannot write to the cache in {tmp_path}/file/cache")]
    with pytest.raises(zmr.ZmrError, match="outside the output directory"):
        word_count.run_job(cache_directory=word_count.output / "cache")


def test_cache_that_rejects_writes_still_supplies_several_outputs(word_count, embedded_cluster, tmp_path):
    def write_outputs():
        words = zmr.read_text(word_count.logs).flat_map(str.split)
        sinks = [
            words.write_text(tmp_path / "all", lazy=True),
            words.distinct().write_text(tmp_path / "set", lazy=True),
        ]
        report = embedded_cluster.run(sinks, cache_directory=word_count.cache, overwrite=True)
        return report, [read_part_files(sink.path) for sink in sinks]

    _, expected_parts = write_outputs()
    (word_count.cache / "_cache-v1/jobs").rename(tmp_path / "jobs")
    (word_count.cache / "_cache-v1/jobs").touch()  # Unlike permissions, this also stops root.

    report, parts = write_outputs()

    assert (set(list_statuses(report)), parts) == ({"reused"}, expected_parts)
    assert any(hint.startswith("cannot write to the cache") for hint in report.hints)


def test_cache_that_fills_up_during_task_stores_no_entry(word_count, tmp_path):
    prelude = """
from zmr.storage.local import _LocalUpload
def fail_in_cache(upload, data, write=_LocalUpload.write):
    if "/data/" in upload._file.name:
        raise OSError(28, "No space left on device")
    write(upload, data)
_LocalUpload.write = fail_in_cache
"""
    word_count.write_job(prelude)

    report = word_count.run_job()

    assert word_count.counts["a"] == 2
    assert any("No space left on device" in hint for hint in report.hints)
    assert list_cache_files(word_count.cache) == []


def test_entries_are_private_and_hold_no_variable(word_count):
    word_count.write_job(key="word + os.environ['CACHE_TEST_NAME'][:0]")
    word_count.run_job(env={"CACHE_TEST_NAME": "confidential", "DATABASE_PASSWORD": "hunter2"})
    root = word_count.cache / "_cache-v1"
    content = b"".join(path.read_bytes() for path in root.rglob("*") if path.is_file())

    assert stat.S_IMODE(root.stat().st_mode) == 0o700
    assert [text for text in (b"confidential", b"hunter2", b"CACHE_TEST_NAME") if text in content] == []

    os.chmod(root, 0o777)
    report = word_count.run_job(env={"CACHE_TEST_NAME": "confidential"})
    assert word_count.mapped_files == ["1.txt", "2.txt"]
    assert any("all users may write" in hint for hint in report.hints)


def test_concurrent_jobs_share_cache(word_count, embedded_cluster, tmp_path):
    def run_job(index):
        output = tmp_path / f"out-{index}"
        embedded_cluster.run(word_count.path, input=word_count.logs, output=output, cache_directory=word_count.cache)
        return read_part_files(output)

    with ThreadPoolExecutor() as pool:
        first_parts, second_parts = pool.map(run_job, range(2))
    word_count.run_job()

    assert first_parts == second_parts == read_part_files(word_count.output)
    assert word_count.mapped_files == []


def test_datasets_of_script_are_reused_and_explained(word_count, tmp_path, monkeypatch):
    def count_words(suffix):
        words = zmr.read_text(word_count.logs).flat_map(str.split)
        return words.map(lambda word: (word + suffix, 1)).reduce_by_key(operator.add)

    def write_rows():
        rows = zmr.read_text(word_count.logs).map(lambda line: {"day": line[-1], "line": line})
        return rows.write_parquet(tmp_path / "rows", by="day", overwrite=True)

    monkeypatch.setenv("ZMR_CACHE_DIRECTORY", str(word_count.cache))
    with zmr.Cluster(slots=1):
        assert dict(count_words("!").collect())["a!"] == 2
        assert "reused from the cache" in count_words("!").explain()
        assert dict(count_words("?").collect())["a?"] == 2
        write_rows()
        write_file(word_count.logs / "0.txt", "day1\n")
        explanation = count_words("!").explain()
        report = write_rows()

    assert "not reused, because its input is new or changed; 2 of 3 map tasks are reused" in explanation
    assert (report.steps[0].maps.reused, list_logical_counters(report)["zmr.output_records"]) == (2, 3)
    assert [row["line"] for row in zmr.read(tmp_path / "rows")] == ["day1", "a b day1", "a b day2"]


def test_files_are_mapped_again_only_if_broadcast_side_changed(word_count, embedded_cluster, tmp_path):
    def run_join():
        labels = zmr.read_text(tmp_path / "labels").map(lambda line: tuple(line.split()))
        rows = zmr.read_text(word_count.logs).map(lambda line: (line[0], line)).join(labels).values()
        sink = rows.map(" ".join).write_text(word_count.output, lazy=True)
        report = embedded_cluster.run([sink], cache_directory=word_count.cache, overwrite=True)
        return report.steps[-1].maps.reused, list(zmr.read(word_count.output))

    write_file(tmp_path / "labels", "a old\n")
    run_join()
    (word_count.logs / "2.txt").unlink()
    assert run_join() == (1, ["a b day1 old"])

    write_file(tmp_path / "labels", "a new\n")
    assert run_join() == (0, ["a b day1 new"])


def test_commands_plan_list_and_prune(word_count):
    word_count.write_job(key="os.environ['CACHE_TEST_KEY']")
    options = {"environment": {"ZMR_CACHE_DIRECTORY": str(word_count.cache), "CACHE_TEST_KEY": "old"}}
    job_options = {"input": word_count.logs, "slots": 1, **options}
    run_zmr("submit", word_count.path, output=word_count.output, **job_options)

    groups = json.loads(run_zmr("cache", "list", "--json", **options).stdout)
    assert sorted((group["type"], group["entry_count"]) for group in groups) == [
        ("map tasks", 2),
        ("stage", 1),
        ("stage", 1),
    ]
    settings_path = write_file(word_count.cache.parent / "settings.toml", f'cache-directory = "{word_count.cache}"')
    assert len(json.loads(run_zmr("cache", "list", "--json", config=settings_path).stdout)) == len(groups)
    assert "Stage 1: reused" in run_zmr("plan", word_count.path, **job_options).stdout
    options["environment"]["CACHE_TEST_KEY"] = "new"
    assert "variable CACHE_TEST_KEY changed" in run_zmr("plan", word_count.path, **job_options).stdout
    assert prune_cache(word_count.cache, max_bytes=10**9, max_age_seconds=3600).deleted_count == 0
    assert "Entries deleted: 4" in run_zmr("cache", "prune", max_age="0s", **options).stdout
    assert list_cache_files(word_count.cache) == []


@pytest.mark.services
def test_cache_and_output_on_s3(word_count, s3_root):  # noqa: F811
    options = {"cache_directory": f"{s3_root}/cache", "output": f"{s3_root}/out"}
    word_count.run_job(**options)
    write_file(word_count.logs / "3.txt", "a\n")
    word_count.run_job(**options)
    assert word_count.mapped_files == ["3.txt"]

    report = word_count.run_job(**options)
    assert (list_statuses(report), report.hints, word_count.counts["a"]) == (["reused", "reused"], [], 3)
    result = prune_cache(options["cache_directory"])
    assert (result.deleted_count, result.kept_bytes) == (7, 0)
