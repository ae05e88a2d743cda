"""Complete jobs with their input and output on each remote store."""

import gzip
import json
from collections import Counter

import pytest

import zmr
from tests.support.cluster import run_zmr
from tests.support.store_fixtures import REMOTE_STORES, read_files, write_files

WORDS = [f"word{index * index % 23}" for index in range(3000)]
TEXT = "".join(f"{word}\n" for word in WORDS).encode()


@pytest.fixture(params=REMOTE_STORES)
def root(request):
    root = request.getfixturevalue(f"{request.param}_root")
    write_files(root, {"in/plain.txt": TEXT, "in/more/compressed.txt.gz": gzip.compress(TEXT), "in/empty.txt": b""})
    return root


def test_two_stage_job_writes_parquet_that_next_job_reads(root, tmp_path):
    count_job = zmr.Job(map=lambda word: [(word, 1)], combine=sum)
    job = count_job.then(reduce=lambda word, counts: [{"word": word, "count": counts[0]}], reducers=14, write="parquet")
    copy_job = zmr.Job(read="parquet", map=lambda row: [(row["word"], row["count"])], reducers=0)

    with zmr.Cluster(slots=2) as cluster:  # A new cluster, so that workers inherit the store's settings.
        report = cluster.run(job, input=f"{root}/in", output=f"{root}/counts", split_size="5KB")
        cluster.run(copy_job, input=f"{root}/counts", output=tmp_path / "copy")

    expected = Counter(WORDS * 2)
    assert read_files(f"{root}/counts").keys() == {"_SUCCESS", *(file.name for file in report.files)}
    assert {row["word"]: row["count"] for row in zmr.read(f"{root}/counts")} == expected
    assert dict(zmr.read(tmp_path / "copy")) == expected


@pytest.mark.services
def test_failed_job_is_resumed_from_command_line(root, tmp_path):
    (tmp_path / "job.py").write_text(
        "import os, zmr\n"
        f"FAILURE_FLAG = '{tmp_path}/fail'\n"
        "def count_word(word, counts):\n"
        "    assert word != 'word1' or not os.path.exists(FAILURE_FLAG)\n"
        "    yield word, len(counts)\n"
        "job = zmr.Job(map=lambda word: [(word, 1)], reduce=count_word, reducers=8)\n"
    )
    options = {"input": f"{root}/in/*.txt", "output": f"{root}/out", "json": True, "slots": 1}
    (tmp_path / "fail").touch()
    run_zmr("submit", tmp_path / "job.py", exit_status=1, **options)
    (tmp_path / "fail").unlink()

    report = run_zmr("submit", tmp_path / "job.py", resume=True, **options).report

    assert report["steps"][0]["reducers"]["reused"] > 0
    assert dict(map(json.loads, run_zmr("cat", f"{root}/out").stdout.splitlines())) == Counter(WORDS)
