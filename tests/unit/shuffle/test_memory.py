"""Memory use and imports of the shuffle. Jobs run in a subprocess, so that only the engine is measured."""

import subprocess
import sys

import pytest

from zmr.shuffle.pair_encoder import INITIAL_CHUNK_PAIRS, iter_pair_batches

MEMORY_BYTES, OVERHEAD_BYTES = 24_000_000, 36_000_000
MEASUREMENT_SCRIPT = """
import zmr.shuffle.block_compression
from tests.support.stage_harness import run_stage
from zmr import Job

def read_peak_rss_bytes():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))

def count_values(key, values):
    yield sum(1 for _ in values)

if not {allow_compression}:
    zmr.shuffle.block_compression._is_compressible = lambda payload: False
zmr.shuffle.warm_up_libraries()
zmr.shuffle.configure_allocator({memory_bytes})
initial_rss_bytes = read_peak_rss_bytes()
output = run_stage({job}, [0], memory_bytes={memory_bytes}, {stage_options})
print(sum(output.records), read_peak_rss_bytes() - initial_rss_bytes)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("pair_expression", "pair_count", "job_options", "stage_options"),
    [
        pytest.param("(0, f'{index:100}')", 700_000, "", "", id="one hot key"),
        pytest.param("(0, f'{-index:500}')", 120_000, "sort_values=True", "max_skipped_records=1", id="sorted values"),
        pytest.param("(index % 50, bytes(1 if index < 5000 else 500_000))", 5200, "", "", id="growing values"),
        pytest.param("(f'{index:20000}', 0)", 4000, "combine=sum", "", id="long keys"),
        pytest.param("(str(index).rjust(1 if index < 5000 else 500_000), 0)", 5200, "", "", id="growing keys"),
        pytest.param("((index, bytes(1 if index < 5000 else 500_000).hex()), 0)", 5100, "", "", id="growing tuples"),
    ],
)
@pytest.mark.parametrize("allow_compression", [False, True], ids=["uncompressed", "compressed"])
def test_memory_is_bounded_when_the_output_of_one_record_exceeds_the_limit(
    pair_expression, pair_count, job_options, stage_options, allow_compression, pytestconfig
):
    job = f"Job(map=lambda _: ({pair_expression} for index in range({pair_count})), reduce=count_values, {job_options})"
    script = MEASUREMENT_SCRIPT.format(
        job=job, memory_bytes=MEMORY_BYTES, stage_options=stage_options, allow_compression=allow_compression
    )

    stdout = subprocess.check_output([sys.executable, "-c", script], cwd=pytestconfig.rootpath)

    value_count, rss_growth_bytes = map(int, stdout.split())
    assert value_count == pair_count
    assert rss_growth_bytes < MEMORY_BYTES + OVERHEAD_BYTES


def test_shuffle_does_not_import_pandas_or_start_threads(tmp_path, pytestconfig):
    (tmp_path / "pandas.py").write_text("raise SystemExit('pandas was imported')")
    script = f"""
import sys, psutil
sys.path.insert(0, {str(tmp_path)!r})
import zmr.shuffle
from tests.support.stage_harness import run_stage
from zmr import Job

thread_count = psutil.Process().num_threads()
zmr.shuffle.warm_up_libraries()
pairs = [((index / 2, "a", True), (index, None, [index], b"")) for index in range(3000)]
pairs += [(b"key", index or None) for index in range(3000)]
run_stage(Job(partition="range"), pairs, map_count=2, reducer_count=2, memory_bytes=1_000_000)
run_stage(Job(combine=sum), [(str(index % 9), index) for index in range(3000)], reducer_count=2)
assert psutil.Process().num_threads() == thread_count
"""
    subprocess.run([sys.executable, "-c", script], cwd=pytestconfig.rootpath, check=True)


@pytest.mark.parametrize(
    "make_pair",
    [lambda item: (item, 0), lambda item: (0, item), lambda item: [("a", item), 0], lambda item: (0, ("a", item))],
)
def test_large_integers_are_encoded_in_small_batches(make_pair):
    # The first integer is small, as a header record would be.
    batches = iter_pair_batches(make_pair(index << 2_000_000) for index in range(100))

    first_length, *later_lengths = map(len, batches)
    assert first_length == INITIAL_CHUNK_PAIRS and max(later_lengths) < 10
