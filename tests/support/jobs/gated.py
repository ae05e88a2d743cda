"""A job that a test can block at any record or key by creating a file. See `tests.support.gated_job`."""

import os
import posix
import random
import time
from pathlib import Path

import zmr

KEY_COUNT = 12


def generate_padding(item, size_bytes):
    """Return incompressible bytes that depend only on `item`, so that they have `size_bytes` on disk and in transit."""
    return random.Random(item).randbytes(size_bytes)


def pass_gate(gates, name):
    """Mark the gate `name` in the directory `gates` as reached, and wait while it is closed."""
    # A read through os.environ would add WORKER to the fingerprint, and other workers could not resume the job.
    worker_index = posix.environ.get(b"WORKER", b"").decode()
    (gates / f"reached-{name}-on-{worker_index}").write_text(str(os.getpid()))
    while (gates / f"closed-{name}").exists() or (gates / f"closed-{name}-on-{worker_index}").exists():
        time.sleep(0.01)


def job(
    gates: Path, random_keys: bool = False, sleep_seconds: float = 0.0, padding_bytes: int = 0, stage_count: int = 1
):
    """Return a job that groups 50 items for each input line by key. `gates` is the directory of the gate files."""

    def emit_items(line):
        map_index = int(line)
        pass_gate(gates, f"map{map_index}")
        time.sleep(sleep_seconds)
        zmr.count("lines")
        for item in range(map_index * 50, map_index * 50 + 50):
            key = random.randrange(KEY_COUNT) if random_keys else item % KEY_COUNT
            yield key, (item, generate_padding(item, padding_bytes))

    def collect_items(key, values):
        pass_gate(gates, f"reduce{key}")
        zmr.count("keys")
        yield key, [item for item, _ in values]

    def repartition_items(record):
        time.sleep(sleep_seconds)
        for item in record[1]:
            yield item % 5, (item, b"")

    pipeline = zmr.Job(map=emit_items, reduce=collect_items)
    for _ in range(stage_count - 1):
        pipeline = pipeline.then(map=repartition_items, reduce=collect_items)
    return pipeline
