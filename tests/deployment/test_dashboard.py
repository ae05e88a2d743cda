"""The dashboard, the metrics and the health check."""

import asyncio
import json
import re
import socket
import subprocess
import urllib.error
import urllib.parse
import urllib.request

import msgspec
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support import PROJECT_DIRECTORY
from tests.support.browser import launch_chromium
from tests.support.cluster import (
    BIN_DIRECTORY,
    build_flags,
    run_zmr,
    start_zmr,
    wait_for_command,
    wait_until,
    write_file,
)
from tests.support.gated_job import GATED_JOB
from zmr.dashboard.timeline import build_timeline
from zmr.master.task_state import Attempt, SlotType, Task, Worker
from zmr.model.ids import TaskId, TaskType
from zmr.model.tasks import AttemptStatus
from zmr.protocol import client_messages
from zmr.protocol.worker_messages import RegisterWorker

MARKUP = "<img src=x onerror=alert(1)>"


class DashboardClient:
    """An HTTP client for the URL that `zmr page` prints."""

    def __init__(self, url):
        self.base_url, _, self.token = url.partition("#token=")

    @classmethod
    def from_cluster(cls, cluster):
        """Return a client for the dashboard of `cluster`."""
        return cls(cluster.send_request(client_messages.GetDashboardUrl(), client_messages.TextResponse).text)

    def fetch_status(self, path, token):
        """Return the HTTP status code of `path` when requested with `token`."""
        try:
            self.fetch_text(path, token)
        except urllib.error.HTTPError as error:
            return error.code
        return 200

    def fetch_text(self, path, token=None):
        """Return the response body of `path`."""
        headers = {"Authorization": f"Bearer {self.token if token is None else token}"}
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(urllib.request.Request(self.base_url + path, headers=headers)) as response:
            return response.read().decode()

    def fetch_metrics(self):
        """Return each sample's value, keyed by its name and sorted label values."""
        families = text_string_to_metric_families(self.fetch_text("metrics"))
        samples = [sample for family in families for sample in family.samples]
        return {(sample.name, *sorted(sample.labels.values())): sample.value for sample in samples}


def test_only_health_check_and_static_files_are_served_without_token(healthy_cluster):
    client = DashboardClient(run_zmr("page", **healthy_cluster.connection_options).stdout.strip())
    with socket.create_connection(("127.0.0.1", urllib.parse.urlsplit(client.base_url).port)) as connection:
        connection.sendall(b"\xff\0 malformed\r\n\r\n")
        assert b" 400 " in connection.recv(99)

    assert client.base_url.startswith("http://127.0.0.1:")
    assert client.token not in healthy_cluster.master.log_path.read_text()
    assert [client.fetch_status(path, "") for path in ("", "health", "dashboard.js")] == [200] * 3
    for path in ("metrics", "api/cluster", "api/job", "api/timeline", "api/log", "../server.py"):
        assert [client.fetch_status(path, token) for token in ("", client.token[:-1], "é")] == [401] * 3
    statuses = [client.fetch_status(path, client.token) for path in ("api/cluster", "api/job?job=none", "../server.py")]
    assert statuses == [200, 404, 404]


def test_dashboard_port_can_be_configured_or_disabled(healthy_cluster, start_cluster):
    used_address = healthy_cluster.master.wait_for_event("page.started")["address"]
    key_path = healthy_cluster.key_directory / "master.key"
    flags = build_flags(key=key_path, listen="127.0.0.1:0", page_listen=used_address)

    result = subprocess.run([BIN_DIRECTORY / "zmr-master", *flags], capture_output=True, text=True, timeout=60)

    assert result.returncode == 2
    assert f"listen on {used_address}" in result.stderr
    assert "disabled" in run_zmr("page", exit_status=2, **start_cluster(0, no_page=True).connection_options).stderr


def test_metrics_track_job_progress_and_are_all_documented(healthy_cluster, gated_job):
    client = DashboardClient.from_cluster(healthy_cluster)
    initial_metrics = client.fetch_metrics()
    gated_job.close_gates("map7")
    command = healthy_cluster.start_job(GATED_JOB, **gated_job.build_options())
    gated_job.wait_at_gate("map7")
    job_id = healthy_cluster.list_reports()[-1].id
    wait_until(lambda: client.fetch_metrics()["zmr_job_tasks", *sorted([job_id, "0", "map", "completed"])] == 7)
    running_metrics = client.fetch_metrics()
    gated_job.open_gates()
    wait_for_command(command)
    final_metrics = client.fetch_metrics()

    assert running_metrics["zmr_workers", "alive"] == 3
    assert running_metrics["zmr_slots_busy", "map"] == 1
    assert running_metrics[("zmr_jobs_running",)] == 1
    assert running_metrics["zmr_job_counter", job_id, "lines"] == 7
    assert final_metrics["zmr_jobs_ended_total", "done"] == initial_metrics["zmr_jobs_ended_total", "done"] + 1
    assert not any(job_id in series for series in final_metrics)
    documented = re.findall(r"^\| `(zmr_\w+)", (PROJECT_DIRECTORY / "docs/monitoring.md").read_text(), re.MULTILINE)
    assert set(documented) == {name for name, *_ in running_metrics if name.startswith("zmr_")}


def test_embedded_cluster_serves_dashboard_with_page_flag(gated_job):
    gated_job.close_gates("map0")
    command = start_zmr("submit", GATED_JOB, page=True, slots=1, **gated_job.build_options())
    client = DashboardClient(command.stderr.readline().split()[-1])
    gated_job.wait_at_gate("map0")

    (job,) = json.loads(client.fetch_text("api/cluster"))["jobs"]
    (lane,) = json.loads(client.fetch_text(f"api/timeline?job={job['id']}"))["lanes"]
    gated_job.open_gates()

    wait_for_command(command)
    statuses = [(bar["taskName"], bar["status"]) for bar in lane["bars"]]
    assert statuses == [("plan-0-0", "succeeded"), ("map-0-0", "running")]


@pytest.mark.parametrize(("worker_count", "slot_count"), [(2000, 2), (30, 64), (1, 1)])
def test_timeline_of_160_000_tasks_is_bounded_shows_anomalies_and_yields_to_event_loop(worker_count, slot_count):
    registration = RegisterWorker("host", "", "", slot_count)
    workers = [Worker(f"w{index}", registration, (), 0.0) for index in range(worker_count)]
    attempts = []
    for index in range(160_000):
        start = 100.0 + 8 * (index // (worker_count * slot_count))
        task, worker = Task(TaskId("job", 0, TaskType.MAP, index)), workers[index % worker_count]
        attempts.append(Attempt(task, 1, worker, SlotType.MAP, False, start, start + 8, AttemptStatus.SUCCEEDED))
    attempts[77_777].finished_at += 60
    attempts[99_999].status = AttemptStatus.CRASHED

    async def build_and_count_yields():
        build_task, yield_count = asyncio.create_task(build_timeline(attempts, 100.0, 0.0)), 0
        while not build_task.done():
            await asyncio.sleep(0)
            yield_count += 1
        return build_task.result(), yield_count

    timeline, yield_count = asyncio.run(build_and_count_yields())

    bars = [bar for lane in timeline.lanes for bar in lane.bars]
    visible_ids = {lane.worker_id for lane in timeline.lanes}
    anomalies = {bar.task_name: bar.anomaly for bar in bars if bar.anomaly}
    assert anomalies == {"map-0-77777": "straggler", "map-0-99999": "failed"}
    assert sum(bar.attempt_count for bar in bars) == sum(attempt.worker.id in visible_ids for attempt in attempts)
    assert len(msgspec.json.encode(timeline)) < 600_000
    assert yield_count >= 160


@pytest.mark.services
def test_browser_prompts_for_token_and_shows_lost_worker_and_straggler(start_cluster, gated_job, tmp_path):
    from playwright.sync_api import expect

    expect.set_options(timeout=60_000)
    cluster, requested_urls, errors = start_cluster(3), [], []
    client = DashboardClient.from_cluster(cluster)
    with launch_chromium() as browser:
        page = browser.new_page()
        page.on("request", lambda request: requested_urls.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(client.base_url)
        page.fill("#token", "invalid")
        page.click("button")
        expect(page.locator("#connection-status")).to_have_text("unauthorized")
        page.fill("#token", client.token)
        page.click("button")
        expect(page.locator("#cluster")).to_contain_text("3 workers")

        gated_job.close_gates("map3")
        command = cluster.start_job(GATED_JOB, **gated_job.build_options())
        cluster.workers[gated_job.wait_at_gate("map3")].kill_process()
        expect(page.locator(".lane.dead .bar.lost")).to_have_attribute("data-task", "map-0-3")
        expect(page.locator("#workers .badge.dead")).to_have_count(1)
        expect(page.locator("#phases")).to_contain_text("7 of 8")
        gated_job.open_gates()
        wait_for_command(command)
        expect(page.locator("#heading .badge")).to_have_text("done")
        expect(page.locator(".bar.rerun[data-task=map-0-3]")).to_have_count(1)
        expect(page.locator(".histogram div")).to_have_count(4)

        source = f"""
            import os, time, zmr

            def delay_first_attempt(line):
                print({MARKUP!r})
                zmr.count({MARKUP!r})
                if line == "005" and not os.path.exists({str(tmp_path / "marker")!r}):
                    os.mkdir({str(tmp_path / "marker")!r})
                    time.sleep(100)
                yield {MARKUP!r}, 1

            job = zmr.Job(map=delay_first_attempt, combine=sum)
            """
        job_path = write_file(tmp_path / f"{MARKUP}.py", source)
        cluster.submit_job(job_path, input=tmp_path / "in.txt", output=tmp_path / MARKUP, split_size="4B")
        expect(page.locator(".bar.straggler[data-task=map-0-5]")).to_have_count(1)
        expect(page.locator("#heading .badge")).to_have_text("done")
        page.click(".bar.backup[data-task=map-0-5]")
        expect(page.locator("#log")).to_contain_text("task.backed_up")
        for selector in ("#log pre >> nth=0", "h1", "#jobs", "#counters", "#partitions"):
            expect(page.locator(selector)).to_contain_text(MARKUP)
        assert not page.locator("img").count()

        cluster.master.kill_process()
        expect(page.locator("#connection-status")).to_have_text("unreachable")
    assert not errors
    assert all(url.startswith(client.base_url) for url in requested_urls)
