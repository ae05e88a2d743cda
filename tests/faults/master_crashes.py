"""Kills the master of a real cluster at random moments: python -m tests.faults.master_crashes RUNS [SEED]

Each run is one job with `overwrite=True`. It must succeed without any action of its client, produce the output of the
sequential run, and repeat no map or reduce task that a master had accepted.
"""

import contextlib
import os
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import zmr
from tests.support.cluster import TIMEOUT_SECONDS, Cluster, find_free_port, read_part_files
from tests.support.gated_job import GATED_JOB, GatedJob
from zmr.storage import read_report

MAP_COUNT = 6
REDUCER_COUNT = 3
_EVENTS_PER_STAGE = 2 * (MAP_COUNT + REDUCER_COUNT + 2)
"""About how many lines a master logs for one stage: two for each task."""


class MasterCrashRunner:
    """Runs jobs through `client`, and kills the master of `cluster` during each."""

    def __init__(self, cluster, client, gated_job, seed):
        self._cluster, self._client, self._gated_job = cluster, client, gated_job
        self._random = random.Random(seed)
        self._expected_outputs = {}
        self.crash_counts = Counter()
        """By the type of the last task that the killed master had started."""

    def run_job(self):
        """Run one job with one or two crashes, and verify its result."""
        stage_count = self._random.choice([1, 2])
        options = self._gated_job.build_options(reducers=REDUCER_COUNT, stage_count=stage_count)
        options["backups"] = not options.pop("no_backups")
        masters = [self._cluster.master]
        first_event_index = len(masters[0].read_events())
        with ThreadPoolExecutor(1) as executor:
            future = executor.submit(self._client.run, GATED_JOB, overwrite=True, progress=False, **options)
            for _ in range(self._random.choice([1, 1, 2])):
                self._wait_for_log_lines(self._random.randrange(stage_count * _EVENTS_PER_STAGE + 2), future)
                self._cluster.restart_master()
                masters.append(self._cluster.master)
            report = future.result()
        event_lists = [master.read_events() for master in masters]
        del event_lists[0][:first_event_index]
        self._check_task_events(event_lists)
        self._check_output(report, stage_count)

    def _wait_for_log_lines(self, line_count, future):
        """Poll more often than `wait_until` does, since a task takes only a few milliseconds."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        with self._cluster.master.log_path.open("rb") as log_file:
            log_file.seek(0, os.SEEK_END)
            while line_count > 0 and not future.done():
                assert time.monotonic() < deadline, "the job makes no progress"
                line_count -= log_file.read().count(b"\n")
                time.sleep(0.002)
        time.sleep(self._random.uniform(0, 0.01))

    def _check_task_events(self, event_lists):
        completed_tasks = set()
        for events in event_lists:
            last_phase = "submission"
            for event in events:
                if event["event"] == "task.started":
                    assert event["task"] not in completed_tasks, f"{event['task']} ran again after it completed"
                    last_phase = event["task"].partition("-")[0]
                elif event["event"] == "task.succeeded" and event["task"].startswith(("map", "reduce")):
                    completed_tasks.add(event["task"])
                elif event["event"] == "job.done":
                    last_phase = "end of the job"
            if events is not event_lists[-1]:
                self.crash_counts[last_phase] += 1

    def _check_output(self, report, stage_count):
        gated_job, output_directory = self._gated_job, self._gated_job.output
        if stage_count not in self._expected_outputs:
            settings = {"reducers": REDUCER_COUNT, "stage_count": stage_count}
            self._expected_outputs[stage_count] = gated_job.run_sequentially(**settings)
        assert read_part_files(output_directory) == self._expected_outputs[stage_count]
        assert (report.counters["lines"], report.counters["keys"]) == (MAP_COUNT, 12 + 5 * (stage_count - 1))
        assert read_report(str(output_directory)).id == report.id == self._cluster.list_reports()[-1].id
        assert sorted(os.listdir(output_directory)) == ["_SUCCESS", *self._expected_outputs[stage_count]]


def run_jobs(directory, run_count, seed, report_progress=lambda _: None):
    """Run `run_count` jobs on one cluster in `directory`, and return the number of crashes by phase."""
    # Workers try to reconnect at least once a second.
    settings = {"listen": f"127.0.0.1:{find_free_port()}", "heartbeat": "500ms", "resume_wait": "1500ms"}
    with (
        Cluster(directory / "cluster", 2, **settings) as cluster,
        contextlib.closing(zmr.Cluster(**cluster.connection_options)) as client,
    ):
        runner = MasterCrashRunner(cluster, client, GatedJob(directory, MAP_COUNT), seed)
        cluster.list_reports()
        for run_index in range(run_count):
            runner.run_job()
            report_progress(f"run {run_index + 1} of {run_count} passed")
    return runner.crash_counts


def main():
    """Run the command in `sys.argv`."""
    run_count, seed = int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0
    directory = Path(tempfile.mkdtemp(prefix="zmr-master-crashes-"))
    print(f"Logs are in {directory}, which is retained if a run fails")
    crash_counts = run_jobs(directory, run_count, seed, partial(print, flush=True))
    shutil.rmtree(directory)
    print("Crashes, by the last phase that had started:")
    for phase, count in crash_counts.most_common():
        print(f"{count:5}  {phase}")


if __name__ == "__main__":
    main()
