"""Variables that both a job and its caller use: a lost update is rejected, and an unrelated variable is not."""

import subprocess
import sys

import pytest

from tests.support.cluster import write_file

LIBRARY = """
import collections

RESULTS = []
TOTALS = collections.Counter()
CACHE = {}
call_count = 0

def collect(record):
    global call_count
    call_count += 1
    RESULTS.append(record)
    TOTALS[record] += 1
    yield CACHE.setdefault(record, record)
"""
SCRIPT = """
import dataclasses, itertools, types, typing
import lib, zmr
from lib import RESULTS as imported_results

run_ids = itertools.count()

def run_id():
    return next(run_ids)

{setup}
try:
    zmr.run(zmr.Job(map={function}, reducers=0), input="in", output="out", slots=1)
    print(list(zmr.read("out")))
except zmr.UsageError as error:
    print("UsageError", error)
{teardown}
"""


def run_script(tmp_path, function, setup="", teardown=""):
    write_file(tmp_path / "lib.py", LIBRARY)
    write_file(tmp_path / "in", "a\n")
    source = SCRIPT.format(function=function, setup=setup, teardown=teardown)
    command = [sys.executable, write_file(tmp_path / "script.py", source)]
    return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True, timeout=60).stdout


@pytest.mark.parametrize(
    ("function", "expression", "name"),
    [
        ("lib.collect", "lib.RESULTS", "RESULTS"),
        ("lib.collect", "lib.TOTALS.most_common()", "TOTALS"),
        ("lib.collect", "lib.call_count", "call_count"),
        ("lib.collect", "imported_results", "RESULTS"),
        ("lambda record: lib.RESULTS.append(record)", "lib.RESULTS", "RESULTS"),
    ],
)
def test_reading_a_module_variable_that_tasks_update_is_rejected(tmp_path, function, expression, name):
    stdout = run_script(tmp_path, function, teardown=f"len([{expression}])")

    assert stdout.startswith("UsageError")
    assert name in stdout


def test_module_variable_that_the_script_only_resets_is_accepted(tmp_path):
    teardown = "lib.CACHE.clear(); lib.call_count = 0; other = types.SimpleNamespace(RESULTS=1); len([other.RESULTS])"

    assert run_script(tmp_path, "lib.collect", setup="len(lib.RESULTS)", teardown=teardown) == "['a']\n"


def test_iterator_of_a_function_that_the_job_never_calls_is_accepted(tmp_path):
    setup = """
@dataclasses.dataclass
class Row:
    run_id: NotImportedAtRunTime

def convert_record(record):
    yield {"run_id": Row(record).run_id}
"""

    assert run_script(tmp_path, "convert_record", setup) == "[{'run_id': 'a'}]\n"


def test_dataclass_with_a_function_as_a_default_does_not_change_the_fingerprint(tmp_path):
    source = """
        import dataclasses, zmr

        def normalize(text):
            return text.upper()

        @dataclasses.dataclass
        class Options:
            function: object = normalize
            stop_words: frozenset = frozenset("bcdefgh")

        job = zmr.Job(map=lambda line: [Options().function(line)], reducers=0)
        print(zmr.run(job, input="in", output="out", resume=True, sequential=True).fingerprint)
    """
    write_file(tmp_path / "in", "a\n")
    command = [sys.executable, write_file(tmp_path / "script.py", source)]

    fingerprints = [subprocess.check_output(command, cwd=tmp_path, timeout=60) for _ in range(2)]

    assert fingerprints[0] == fingerprints[1]


CONNECTION_LIBRARY = """
import concurrent.futures, sqlite3

POOL = concurrent.futures.ThreadPoolExecutor(1)

class Client:
    _shared_connection = None

    def __init__(self):
        self.connection = None

    @classmethod
    def get_shared_connection(cls):
        if cls._shared_connection is None:
            cls._shared_connection = sqlite3.connect(":memory:")
        return cls._shared_connection

    def query_length(self, text):
        self.connection = self.connection or sqlite3.connect(":memory:")
        return self.connection.execute("select length(?)", [text]).fetchone()[0]

CLIENT = Client()

def measure_length(record):
    Client.get_shared_connection()
    yield CLIENT.query_length(POOL.submit(str, record).result())
"""


def test_connections_that_the_script_created_on_first_use_are_recreated_by_tasks(tmp_path):
    write_file(tmp_path / "database.py", CONNECTION_LIBRARY)
    setup = "import database; list(database.measure_length('abc'))"

    assert run_script(tmp_path, "database.measure_length", setup) == "[1]\n"


def test_connection_that_the_script_assigned_is_rejected(tmp_path):
    write_file(tmp_path / "database.py", CONNECTION_LIBRARY)
    setup = "import database, sqlite3; database.CLIENT.connection = sqlite3.connect('other.db')"

    stdout = run_script(tmp_path, "database.measure_length", setup)

    assert stdout.startswith("UsageError")
    assert "database.CLIENT.connection" in stdout


@pytest.mark.parametrize(("method", "expected_prefix"), [("predict", "['a']"), ("fit_and_predict", "UsageError")])
def test_update_in_a_method_is_rejected_only_if_the_job_calls_that_method(tmp_path, method, expected_prefix):
    setup = """
history = []

class Model:
    def fit(self):
        history.append(1)

    def predict(self, record):
        return [record]

    def fit_and_predict(self, record):
        self.fit()
        return [record]
"""

    assert run_script(tmp_path, f"Model().{method}", setup, "len(history)").startswith(expected_prefix)
