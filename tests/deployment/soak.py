"""Soak test: run many consecutive jobs on one real cluster, and check that the daemons' resource usage is stable."""

import signal
import sys
import tempfile
import urllib.request
from collections import Counter
from pathlib import Path

import psutil

from tests.support.cluster import Cluster, write_file
from zmr.client.job_handle import run_job
from zmr.client.session import Session
from zmr.client.submission import build_submission
from zmr.config import ClusterOptions, RunOptions
from zmr.master.state_machine import MAX_LISTED_JOBS
from zmr.protocol import client_messages
from zmr.worker.task_logs import MAX_FILES

MAX_GROWTH = {"MB": 8, "descriptors": 2, "processes": 0, "scratch files": 0}
"""The event log's ring buffers grow by about 5 MB in 1,000 jobs, until they reach their capacity."""
JOB_SOURCE = """
    import os, time, zmr

    def job(outcome: str):
        def split_words(line):
            if outcome == "raise":
                raise ValueError(line)
            if outcome == "crash":
                os.abort()
            if outcome == "cancel":
                time.sleep(60)
            print(line)
            for word in line.split():
                yield word, 1

        return zmr.Job(map=split_words, combine=sum, reducers=2)
    """
OUTCOMES = [*["finish"] * 7, "raise", "cancel", "crash"]
EXPECTED_STATES = {"finish": "done", "raise": "failed", "crash": "failed", "cancel": "cancelled"}


def _run_job_with_outcome(session, directory, outcome):
    paths = {"input": directory / "in.txt", "output": directory / "out"}
    options = RunOptions(**paths, overwrite=True, split_size_bytes=8, param={"outcome": outcome})
    submission = build_submission(str(directory / "job.py"), options)

    def handle_progress(report):
        if outcome == "cancel" and report.steps and report.steps[0].maps.running:
            session.send_request(client_messages.CancelJob(report.id), client_messages.ReportList)

    report = run_job(session, submission, handle_progress)
    assert report.state == EXPECTED_STATES[outcome], report
    return report


def _request_dashboard_endpoints(url, job_id):
    base_url, _, token = url.partition("#token=")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for path in ("metrics", "api/cluster", f"api/timeline?job={job_id}", f"api/log?job={job_id}&task=map-0-0"):
        opener.open(urllib.request.Request(base_url + path, headers={"Authorization": f"Bearer {token}"})).read()


def _measure_resource_usage(cluster):
    cluster.wait_until_clean()
    usage = {}
    for name, daemon in zip(("master", "worker 0", "worker 1"), (cluster.master, *cluster.workers), strict=True):
        root_process = psutil.Process(daemon.process.pid)
        processes = [root_process, *root_process.children(recursive=True)]
        usage[name, "MB"] = round(sum(process.memory_info().rss for process in processes) / 1e6, 1)
        usage[name, "descriptors"] = sum(process.num_fds() for process in processes)
        usage[name, "processes"] = len(processes)
        if daemon is not cluster.master:
            task_log_count = len(list(daemon.scratch.glob("*/printed-*")))
            assert task_log_count <= MAX_FILES, "the number of task logs must be bounded"
            usage[name, "scratch files"] = len(list(daemon.scratch.rglob("*"))) - task_log_count
    return usage


def run_soak_test(job_count):
    """Run `job_count` jobs. Return the exit status: 1 if any resource grew by more than `MAX_GROWTH`."""
    warm_up_count = MAX_LISTED_JOBS  # The list of finished jobs grows until it has this many.
    if job_count <= warm_up_count:
        sys.exit(f"JOBS must exceed {warm_up_count}, got {job_count}")
    state_counts = Counter()
    with tempfile.TemporaryDirectory() as path, Cluster(path, 2, max_tries=2, log_level="info") as cluster:
        directory = Path(path)
        write_file(directory / "job.py", JOB_SOURCE)
        write_file(directory / "in.txt", "one two\n" * 4)
        for job_index in range(1, job_count + 1):
            with Session(ClusterOptions(**cluster.connection_options)) as session:
                report = _run_job_with_outcome(session, directory, OUTCOMES[job_index % len(OUTCOMES)])
                if job_index % 25 == 0:
                    _request_dashboard_endpoints(session.get_dashboard_url(), report.id)
            state_counts[report.state] += 1
            if job_index % 100 == 0 or job_index == job_count:
                usage = _measure_resource_usage(cluster)
                print(job_index, ", ".join(f"{' '.join(key)} {value}" for key, value in usage.items()), flush=True)
            if job_index == warm_up_count:
                baseline = usage
    leaks = {key: (baseline[key], usage[key]) for key in usage if usage[key] - baseline[key] > MAX_GROWTH[key[1]]}
    print(dict(state_counts), f"growth since job {warm_up_count}: {leaks or 'none'}")
    return 1 if leaks else 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # KeyboardInterrupt also stops the daemons.
    sys.exit(run_soak_test(int(sys.argv[1]) if sys.argv[1:] else 1000))
