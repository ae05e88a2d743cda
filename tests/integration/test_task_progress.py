"""The estimate of how much of its input a running task has processed."""

import asyncio
import gzip
import hashlib
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import zmr
from zmr import progress
from zmr.master.progress_sampler import MAX_SAMPLED_WORKERS, ProgressSampler
from zmr.model.ids import TaskId, TaskType
from zmr.protocol.worker_messages import TaskProgressResponse

RECORD_COUNT = 40_000
LINES = [hashlib.sha256(str(index).encode()).hexdigest() for index in range(RECORD_COUNT)]
TEXT = "".join(f"{line}\n" for line in LINES).encode()


def read_file(path):
    if path.suffix == ".parquet":
        pq.write_table(pa.table({"first": LINES, "second": LINES}), path)
        return zmr.read_parquet(path)
    path.write_bytes(gzip.compress(TEXT, 1) if path.suffix == ".gz" else TEXT)
    return zmr.read_text(path)


SOURCES = {
    "text": lambda directory: read_file(directory / "in.txt"),
    "gzip": lambda directory: read_file(directory / "in.txt.gz"),
    "parquet": lambda directory: read_file(directory / "in.parquet"),
    "items": lambda directory: zmr.from_items(LINES),
    "reduce": lambda directory: zmr.from_items(LINES).count_by_value(),
}


@pytest.mark.parametrize("source", SOURCES)
def test_estimate_follows_the_current_record(source, tmp_path, monkeypatch):
    estimators = []

    class RecordedInputProgress(progress.InputProgress):
        def __init__(self):
            super().__init__()
            estimators.append(self)

    monkeypatch.setattr(progress, "InputProgress", RecordedInputProgress)
    monkeypatch.setattr(progress, "get_estimate", lambda: estimators[-1].estimate_fraction(), raising=False)
    dataset = SOURCES[source](tmp_path).map(lambda _: progress.get_estimate())

    estimates = dataset.collect(sequential=True, split_size="1GB", reducers=1)

    assert estimates == sorted(estimates)
    tolerance = 0.3 if source == "gzip" else 0.1  # The decompressor reads a third of this small file ahead.
    assert estimates[:: RECORD_COUNT // 4] == pytest.approx([0, 0.25, 0.5, 0.75], abs=tolerance)


def test_master_samples_a_fixed_number_of_workers_and_tolerates_missing_responses():
    async def sample_attempts():
        requests, result = {}, asyncio.Future()
        sampler = ProgressSampler(requests.__setitem__)
        attempts = [SimpleNamespace(worker=SimpleNamespace(id=f"worker-{index}")) for index in range(2000)]
        sampler.start_sample("job", attempts, result.set_result)
        for (worker_id, request), fraction in zip(requests.items(), [0.25, 0.75], strict=False):
            task_fractions = [(TaskId("job", 3, TaskType.MAP, 0), fraction)]
            sampler.handle_response(worker_id, TaskProgressResponse(request.request_id, task_fractions))
        return len(requests), (await result).fractions

    assert asyncio.run(sample_attempts()) == (MAX_SAMPLED_WORKERS, {"map": {3: 0.5}})
