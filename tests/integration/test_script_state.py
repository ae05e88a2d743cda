"""State that a script holds or changes: a job sees it as a sequential run does, or is rejected before it starts."""

import json
import os
import random
import subprocess
import sys

import pytest

import zmr
from tests.support.cluster import write_file

RECORD_COUNT = 300
LIBRARY = """
import datetime, functools, logging, os, random, threading, time

LOGGER = logging.getLogger(__name__)
LOADED_AT = time.time()
EXPIRES_AT = LOADED_AT + 60
YEAR = datetime.date.today().year
LOCK = threading.Lock()
MIN = 1
LIMIT = int(os.environ.get("ABSENT", 1))
OPTIONS = {"min": 1}
SLOW, FAST = object(), object()
MODE = SLOW
RANDOM = random.Random(1)
_connection = None
_cache = {}

class Settings:
    size = 1
    def __init__(self): self.lock, self.min = threading.Lock(), 1
    def get_size(self): return self.size

SETTINGS = Settings()

def set_limit(limit):
    global LIMIT
    LIMIT = limit

def set_year(year):
    global YEAR
    YEAR = year

@functools.singledispatch
def measure_size(value): return 1

def get_min(): return MIN
def get_limit(): return LIMIT
def get_option(options=OPTIONS): return options["min"]
def get_setting(): return SETTINGS.min
def is_fast(): return MODE is FAST
def call_get_min(): return get_min()
def draw_random(): return RANDOM.random()
def add_one(function): return functools.wraps(function)(lambda: function() + 1)

def get_cached_value(key):
    global _connection
    with LOCK:
        LOGGER.debug("loaded at %s, expires at %s", LOADED_AT, EXPIRES_AT)
        if _connection is None:
            _connection = threading.Lock()
        return _cache.setdefault(key, 2)
"""
# In each of these, compute_value() returns 2 in the script.
CHANGES = {
    "rebound_global": "lib.MIN = 2; compute_value = lib.get_min",
    "global_read_by_script_function": "lib.MIN = 2; compute_value = lambda: lib.MIN",
    "setattr": "setattr(lib, 'LIMIT', 2); compute_value = lib.get_limit",
    "new_global": "lib.EXTRA = 2; compute_value = lambda: lib.EXTRA",
    "setter_function": "lib.set_limit(2); compute_value = lib.get_limit",
    "mutated_default_argument": "lib.OPTIONS['min'] = 2; compute_value = lib.get_option",
    "class_attribute": "lib.Settings.size = 2; compute_value = lambda: lib.Settings().get_size()",
    "patched_method": "lib.Settings.get_size = lambda self: 2; compute_value = lambda: lib.Settings().get_size()",
    "attribute_next_to_lock": "lib.SETTINGS.min = 2; compute_value = lib.get_setting",
    "sentinel": "lib.MODE = lib.FAST; compute_value = lambda: 1 + lib.is_fast()",
    "patched_function": "lib.get_min = lambda: 2; compute_value = lib.call_get_min",
    "decorated_function": "lib.get_min = lib.add_one(lib.get_min); compute_value = lib.call_get_min",
    "replaced_timestamp": "lib.set_year(2); compute_value = lambda: lib.YEAR",
    "registered_overload": (
        "lib.measure_size.register(int, lambda value: 2); compute_value = lambda: lib.measure_size(0)"
    ),
    "task_sets_variable": "def compute_value():\n os.environ['A'] = '2'\n return 2\nsubmit_job(); os.getcwd()",
    "caches_and_timestamps": "lib.get_cached_value(1); compute_value = lambda: lib.get_cached_value(2)",
    "set_variable": "os.environ['ZMR_TEST_MIN'] = '2'; compute_value = lambda: int(os.environ.get('ZMR_TEST_MIN', 1))",
    "deleted_variable": "del os.environ['INHERITED']; compute_value = lambda: int(os.environ.get('INHERITED', 2))",
    "sys_path": (
        "sys.path.append(os.path.abspath('extra'))\ndef compute_value():\n import extra_lib\n return extra_lib.VALUE"
    ),
    "decimal_context": (
        "import decimal; decimal.getcontext().prec = 2; compute_value = lambda: decimal.getcontext().prec"
    ),
    "cache_in_script": "cache = {}; compute_value = lambda: cache.setdefault(1, 2) and cache[1]",
}
GENERATORS = {
    "global_method": "from random import random as compute_value",
    "global_python_method": "from random import uniform; compute_value = lambda: uniform(0, 1)",
    "numpy_global_method": "from numpy.random import rand as compute_value",
    "unseeded": "import random; rng = random.Random(); compute_value = lambda: rng.random()",
    "seeded": "import random; rng = random.Random(1); compute_value = rng.random",
    "numpy_seeded": "import numpy; rng = numpy.random.default_rng(1); compute_value = lambda: rng.random()",
    "numpy_legacy": "import numpy; rng = numpy.random.RandomState(1); compute_value = lambda: rng.rand()",
    "in_module": "compute_value = lib.draw_random",
}
CONSTANT_DRAWS = {
    "reseeded_for_each_record": (
        "import random; rng = random.Random(); compute_value = lambda: rng.seed(1) or rng.random()"
    ),
    "drawn_once": (
        "import functools, random; rng = random.Random(1); compute_value = functools.cache(lambda: rng.random())"
    ),
}
# The source, and the names that the error must contain.
REJECTED = {
    "lock": (
        "import threading; lock = threading.Lock()\ndef compute_value(): return lock",
        "variable lock",
        "compute_value",
    ),
    "nested_lock": (
        "import threading; pool = [threading.Lock()]\ndef get_pool(): return pool\ndef compute_value(): get_pool()",
        "pool",
        "get_pool",
    ),
    "class_lock": ("import threading\nclass compute_value:\n lock = threading.Lock()", "compute_value.lock"),
    "counter": (
        "import itertools; ids = itertools.count()\ndef compute_value(): return next(ids)",
        "ids",
        "compute_value",
    ),
    "iterator": ("ids = iter(range(999))\ndef compute_value(): return next(ids)", "ids", "compute_value"),
    "writable_file": (
        "log_file = open('log', 'w+')\ndef compute_value(): log_file.write('a')",
        "log_file",
        "compute_value",
    ),
    "module_lock": ("import threading; lib.MIN = threading.Lock(); compute_value = lib.get_min", "lib.MIN"),
    "appended_list": (
        "matches = []\ndef compute_value(): matches.append(1)\nsubmit_job(); print(matches)",
        "matches",
        "compute_value",
    ),
    "incremented_global": (
        "total = 0\ndef compute_value():\n global total\n total += 1\nsubmit_job(); print(total)",
        "total",
    ),
    "updated_dict": ("sums = {}\ndef compute_value(): sums[1] = sums.get(1, 0) + 1\nsubmit_job(); print(sums)", "sums"),
}
DRIVER = """
import json, os, pathlib, sys, zmr

def submit_job():
    job = zmr.Job(map=lambda _: [compute_value()], reducers=0)
    cluster.run(job, input="in", output=name, split_size=200, resume=True)

results = {}
os.environ["INHERITED"] = "1"
with zmr.Cluster(slots=2) as cluster:
    for name, source in json.load(sys.stdin).items():
        sys.modules.pop("lib", None)
        import lib
        try:
            exec(source)
            submit_job()
            results[name] = list(zmr.read(name))
        except Exception as error:
            results[name] = f"{type(error).__name__}: {error}"
pathlib.Path("results.json").write_text(json.dumps(results))
"""


@pytest.fixture(scope="module")
def script_results(tmp_path_factory):
    """One script runs every source, as the cells of a notebook, so that only one cluster is started."""
    directory = tmp_path_factory.mktemp("script")
    write_file(directory / "in", "a\n" * RECORD_COUNT)
    write_file(directory / "code/lib.py", LIBRARY)
    write_file(directory / "extra/extra_lib.py", "VALUE = 2")
    sources = CHANGES | GENERATORS | CONSTANT_DRAWS | {name: source for name, (source, *_) in REJECTED.items()}
    command = [sys.executable, write_file(directory / "code/script.py", DRIVER)]
    subprocess.run(command, cwd=directory, input=json.dumps(sources), text=True, check=True)
    return json.loads((directory / "results.json").read_text())


@pytest.mark.parametrize("name", CHANGES)
def test_tasks_see_what_the_script_changed(script_results, name):
    assert script_results[name] == [2] * RECORD_COUNT


@pytest.mark.parametrize("name", GENERATORS)
def test_tasks_draw_distinct_random_numbers(script_results, name):
    assert len(set(script_results[name])) == RECORD_COUNT


@pytest.mark.parametrize("name", CONSTANT_DRAWS)
def test_random_constant_is_equal_in_all_tasks(script_results, name):
    assert script_results[name] == [random.Random(1).random()] * RECORD_COUNT


@pytest.mark.parametrize("name", REJECTED)
def test_variable_that_tasks_cannot_share_is_named_in_a_usage_error(script_results, name):
    message = script_results[name]

    assert message[:11] == "UsageError:"
    assert all(expected in message for expected in REJECTED[name][1:]), message


def test_job_file_with_a_global_seed_draws_distinct_and_reproducible_numbers(tmp_path, embedded_cluster):
    source = "import random, zmr\nrandom.seed(1)\njob = zmr.Job(map=lambda _: [random.random()], reducers=0)"
    job, input_file = write_file(tmp_path / "job.py", source), write_file(tmp_path / "in", "a\n" * RECORD_COUNT)

    for name in ("first", "second"):
        embedded_cluster.run(job, input=input_file, output=tmp_path / name, split_size=100)

    assert len(set(zmr.read(tmp_path / "first"))) == RECORD_COUNT
    assert list(zmr.read(tmp_path / "first")) == list(zmr.read(tmp_path / "second"))


def test_resume_ignores_timestamps_and_caches_but_not_changed_settings(tmp_path):
    write_file(tmp_path / "in", "a\n")
    write_file(tmp_path / "lib.py", LIBRARY)
    script = write_file(
        tmp_path / "script.py",
        """
        import json, lib, os, string, sys, zmr
        lib.MIN = int(sys.argv[1])
        string.digits = "patched"
        lib.get_cached_value(os.getpid())
        job = zmr.Job(map=lambda _: [[lib.get_min(), lib.get_cached_value(1), string.digits]], reducers=0)
        print(zmr.run(job, input="in", output="out", resume=True).id, *zmr.read("out"))
        """,
    )

    first_run, second_run, changed_run = (
        subprocess.run([sys.executable, script, minimum], cwd=tmp_path, capture_output=True, text=True)
        for minimum in "223"
    )

    assert first_run.stdout.endswith(" [2, 2, 'patched']\n"), first_run.stderr
    assert second_run.stdout == first_run.stdout, second_run.stderr
    assert "JobFailed" in changed_run.stderr


def test_remote_cluster_receives_only_the_variables_that_the_job_names(tmp_path, healthy_cluster, monkeypatch):
    monkeypatch.setenv("SCRIPT_SETTING", "2")
    monkeypatch.setenv("UNRELATED_SECRET", "secret-value")
    job = zmr.Job(map=lambda _: [[os.environ.get("SCRIPT_SETTING"), "secret-value" in os.environ.values()]], reducers=0)

    zmr.run(
        job, input=write_file(tmp_path / "in", "a\n"), output=tmp_path / "out", **healthy_cluster.connection_options
    )

    assert list(zmr.read(tmp_path / "out")) == [["2", False]]
